"""What the sync and asyncio clients share."""

from __future__ import annotations

import gzip
import inspect
import ssl
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tritonclient.http import InferInput, InferRequestedOutput, InferResult
from tritonclient.http._client import InferenceServerClient as StockClient
from tritonclient.http._utils import _get_query_string
from tritonclient.utils import raise_error

from .._client_base import ClientBase
from .._codec.decoder import DROP_IN
from .._codec.errors import Malformed
from .._core.affinity import Affinity, key_for
from .._core.terms import CallSpec, Ending, Kind
from .._failures import stock_decoding_error, stock_http_error
from .._plugins import PluginHeaders
from .._protocols import triton_http
from .._protocols.paths import inference_path
from .._runtime.opening import open_target
from .._runtime.request import Request
from .._runtime.session import Session
from .._transport.base import Reply, host_in
from .._transport.http import HttpMessage, HttpSettings, HttpTransport
from .._transport.http_terms import MAX_BODY, header_value, is_web_page, status_code
from .._triton.core.terms import SequenceStep, TritonSpec
from ..discovery._target import Destination, Target
from ..policy import Policy
from ._names import check_segment
from ._result import Response, Result

STOCK_TIMEOUT = 60.0
# Stock's limit for a reply once it is decompressed. Older releases have none.
MAX_RESPONSE_SIZE = 32 * 1024 * 1024 if "max_response_size" in inspect.signature(InferResult).parameters else MAX_BODY

_COMPRESSORS: dict[str | None, Callable[[bytes], bytes]] = {"gzip": gzip.compress, "deflate": zlib.compress}


def open_session(
    destination: Destination, settings: HttpSettings, tls: Callable[[], ssl.SSLContext] | None, policy: Policy | None
) -> Session:
    target, base_path, _ = destination

    def open_plain(target: Target) -> tuple[Target, HttpTransport]:
        return target, HttpTransport(replace(settings, base_path=base_path, authority=target.authority), tls)

    return Session(*open_target(target, open_plain), triton_http.TritonHttp(), policy)


def body_limit(max_response_size: object) -> int:
    return max(MAX_BODY, max_response_size) if isinstance(max_response_size, int) else MAX_BODY


class InferenceHeaders(dict[str, Any]):
    """Tells `_post`, which subclasses may wrap, what the body holds."""

    spec: CallSpec
    attachments: Sequence[bytes] = ()  # the tensors, unless they are in the body


class _Outline:
    """An input without its contents, which stock would copy into the body."""

    __slots__ = ("content", "tensor")

    def __init__(self, given: InferInput) -> None:
        self.tensor, self.content = given._get_tensor(), given._get_binary_data()

    def _get_tensor(self) -> Any:
        return self.tensor

    def _get_binary_data(self) -> bytes | None:
        return None if self.content is None else b""


class HttpClientBase(ClientBase):
    _max_response_size: int
    _decoder = DROP_IN
    _validate_headers: Callable[[Any], None]

    def _encode_inference(
        self,
        model_name: str,
        inputs: Sequence[InferInput],
        model_version: str,
        outputs: Sequence[InferRequestedOutput] | None,
        request_id: str,
        sequence_id: int | str,
        sequence_start: bool,
        sequence_end: bool,
        priority: int,
        timeout: int | None,
        headers: Mapping[str, Any] | None,
        request_compression: str | None,
        response_compression: str | None,
        parameters: Mapping[str, Any] | None,
        affinity: Affinity,
        *,
        whole: bool,
    ) -> tuple[str, bytes, InferenceHeaders]:
        """The path, body and headers. Unless `whole`, the tensors are attached to the headers, to save a copy."""
        outlines = [_Outline(each) for each in inputs]
        body, json_size = StockClient.generate_request_body(
            outlines, outputs, request_id, sequence_id, sequence_start, sequence_end, priority, timeout, parameters
        )
        if type(model_version) is not str:
            raise_error("model version must be a string")
        check_segment("model_name", model_name)
        if model_version:
            check_segment("model_version", model_version)
        body = _as_bytes(body)
        contents = [_snapshot(each.content) for each in outlines if each.content is not None]
        sent = InferenceHeaders(headers or ())
        sent.spec = CallSpec(Kind.INFER, model_name, model_version, len(body) + sum(map(len, contents)))
        if affinity is not None:
            sent.spec.affinity = key_for(affinity)
        if whole or self._verbose or request_compression in _COMPRESSORS:
            body = b"".join([body, *contents])
        else:
            sent.attachments = contents
        if sequence_id not in (0, "", None):
            step = SequenceStep(sequence_id, bool(sequence_start), bool(sequence_end))
            sent.spec = replace(TritonSpec.of(sent.spec), sequence=step)
        for tensor in [each.tensor for each in outlines] + [each._get_tensor() for each in outputs or ()]:
            if "shared_memory_region" in tensor.get("parameters", ()):
                sent.spec = replace(TritonSpec.of(sent.spec), uses_shared_memory=True)
        if request_compression in _COMPRESSORS:
            sent["Content-Encoding"] = request_compression
            body = _COMPRESSORS[request_compression](body)
        if response_compression in _COMPRESSORS:
            sent["Accept-Encoding"] = response_compression
        if json_size is not None:
            sent["Inference-Header-Content-Length"] = json_size
        return inference_path(model_name, model_version), body, sent

    def _prepare(
        self,
        method: str,
        path: str,
        body: str | bytes | None,
        headers: Mapping[str, Any] | None,
        query_params: Mapping[str, Any] | None,
    ) -> Request:
        source = PluginHeaders(self._plugin, headers)
        self._validate_headers(dict(source))
        # Check the headers now, since the call may have to wait for a replica before they are sent.
        host = None
        for name, value in source:
            header_value(name, value)
            if name.lower() == "host":
                host = host_in(source)
        if self._plugin is not None:
            self._share_plugin_with_probes(host)
        if isinstance(headers, InferenceHeaders):
            spec, attachments = headers.spec, headers.attachments
        else:
            spec, attachments = triton_http.describe(method, path), ()
        if query_params is not None:
            path += "?" + _get_query_string(query_params)
        if self._verbose:
            print(f"{method} {path}, headers {dict(source)}" + ("" if body is None else f"\n{body!r}"))
        message = HttpMessage(method, path, None if body is None else _as_bytes(body), attachments)
        if spec.kind is Kind.INFER:
            message.inference_headers = source
        return Request(spec, message, source, None, host)

    def _conclude(self, ending: Ending, library_error: Callable[[Ending], Exception | None]) -> Response:
        reply = ending.reply
        response = Response(reply) if isinstance(reply, Reply) and status_code(reply) else None
        if self._verbose and response is not None:
            print(response)
        if response is None or ending.reason is not None:
            raise stock_http_error(ending, library_error)
        return response

    def _to_result(self, response: Any) -> InferResult:
        return Result(response, self._verbose, self._max_response_size, self._decoder)


def _as_bytes(body: str | bytes) -> bytes:
    return body.encode() if isinstance(body, str) else body


def _snapshot(content: Any) -> bytes:
    return content if type(content) is bytes else bytes(memoryview(content))


def refuse_web_page(request: Request, response: Response) -> Response:
    """A gateway's sign-in or maintenance page, with status 200, must not pass for a model that has been loaded."""
    if is_web_page(response.body) and request.spec.kind is not Kind.CHECK:
        raise stock_decoding_error(Malformed("it is a web page; does the url lead to a model server?"))
    return response
