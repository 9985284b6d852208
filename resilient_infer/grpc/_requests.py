"""Builds what the runtime sends, from the arguments of a client and of its methods."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from tritonclient.grpc import MAX_GRPC_MESSAGE_SIZE, KeepAliveOptions

from .._codec.v2_grpc import Raw, request_parts
from .._plugins import PluginHeaders
from .._protocols import triton_grpc
from .._runtime.opening import open_grpc
from .._runtime.request import Request, checked_timeout
from .._runtime.session import Session
from .._transport.base import Headers
from .._transport.grpc import GrpcMessage, TlsFiles
from ..discovery._target import Url, parse_url
from ..policy import Policy
from ._input import InferInput

Path = str | os.PathLike[str]

NO_HEADERS = PluginHeaders(None, None)
# A stub that the caller has wrapped takes only gRPC's arguments, so the key reaches our channel in this way.
stub_affinity: ContextVar[bytes | None] = ContextVar("stub_affinity", default=None)


def open_session(
    url: Url,
    ssl: bool,
    tls_files: tuple[Path | None, Path | None, Path | None],
    creds: grpc.ChannelCredentials | None,
    keepalive: KeepAliveOptions | None,
    channel_args: Sequence[tuple[str, Any]] | None,
    policy: Policy | None,
) -> Session:
    target, _, ssl = parse_url(url, http=False, tls=ssl or bool(creds))
    options: dict[str, Any] = {
        "grpc.max_send_message_length": MAX_GRPC_MESSAGE_SIZE,
        "grpc.max_receive_message_length": MAX_GRPC_MESSAGE_SIZE,
    }
    if keepalive is not None or channel_args is None:
        keepalive = keepalive or KeepAliveOptions()
        options |= {
            "grpc.keepalive_time_ms": keepalive.keepalive_time_ms,
            "grpc.keepalive_timeout_ms": keepalive.keepalive_timeout_ms,
            "grpc.keepalive_permit_without_calls": keepalive.keepalive_permit_without_calls,
            "grpc.http2.max_pings_without_data": keepalive.http2_max_pings_without_data,
        }
    options |= _checked(channel_args or ())
    security: grpc.ChannelCredentials | TlsFiles | None = creds
    if ssl and not creds:
        security = TlsFiles(*(None if path is None else os.path.abspath(path) for path in tls_files))
    return Session(*open_grpc(target, options, security), triton_grpc.TritonGrpc(), policy)


def _checked(channel_args: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """Channels are made only for the first call, so this raises the errors that stock's constructor would."""
    options = {}
    for pair in channel_args:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str | bytes)):
            raise ValueError(f"channel_args must be a list of (name, value) pairs, but holds {pair!r}")
        name, value = pair
        if not (isinstance(value, str | bytes) or hasattr(value, "__int__")):
            raise TypeError(f"the channel argument {name!r} must be an int, str or bytes, not {value!r}")
        options[name.decode() if isinstance(name, bytes) else name] = value
    return options


@dataclass(slots=True)
class Inference:
    model: str
    version: str
    head: bytes  # a `ModelInferRequest` without its raw contents
    contents: list[Raw]
    large: tuple[InferInput, int] | None  # an input that is worth holding only once, and its place in `contents`
    timeout: float | None
    metadata: Any
    compression: grpc.Compression
    affinity: bytes | None

    def share_large(self, body: bytes) -> None:
        """Moves the large input into the request, unless it would then keep much more alive than it holds."""
        assert self.large is not None
        owner, index = self.large
        content, end = self.contents[index], sum(map(len, request_parts(self.head, self.contents[: index + 1])))
        if 2 * len(content) > len(body):
            owner._share(content, memoryview(body)[end - len(content) : end])
            self.contents.clear()

    def whole(self) -> dict[str, Any]:
        """The arguments that stock gives to its stub."""
        request = triton_grpc.parse_request(self.head)
        request.raw_input_contents.extend(map(bytes, self.contents))
        return {"request": request, "metadata": self.metadata, "timeout": self.timeout, "compression": self.compression}


class Method:
    """One method of the stub."""

    closed_error: Callable[[], Exception]

    def __init__(self, session: Session, name: str, encode: Any, decode: Any) -> None:
        self.session, self.name, self.encode, self.decode = session, name, encode, decode

    def prepare(
        self,
        request: Any,
        timeout: float | None = None,
        metadata: Any = None,
        credentials: grpc.CallCredentials | None = None,
        wait_for_ready: bool | None = None,  # calls wait for a replica in any case
        compression: grpc.Compression | None = None,
    ) -> Request:
        self.require_open()
        seconds, headers = checked_timeout("client_timeout", timeout), header_source(metadata)
        body = self.encode(request) if self.encode else request
        spec = triton_grpc.describe(self.name, request, len(body))
        spec.has_own_timeout, spec.affinity = seconds is not None, stub_affinity.get()
        return Request(spec, GrpcMessage(self.name, body, compression, credentials, True), headers, seconds)

    def prepare_inference(self, inference: Inference) -> Request:
        """The same as `prepare` would give, without the copies of the tensors that protobuf would make."""
        self.require_open()
        body = b"".join(request_parts(inference.head, inference.contents))
        if inference.large is not None:
            inference.share_large(body)
        spec = triton_grpc.describe_encoded(inference.model, inference.version, inference.head, len(body))
        spec.affinity = inference.affinity
        if (seconds := inference.timeout) is not None:
            seconds, spec.has_own_timeout = checked_timeout("client_timeout", seconds), True
        message = GrpcMessage(self.name, body, inference.compression)
        headers = tuple if inference.metadata is NO_HEADERS else header_source(inference.metadata)
        return Request(spec, message, headers, seconds)

    def require_open(self) -> None:
        if self.session.closed:
            raise type(self).closed_error()


def header_source(metadata: Any) -> Callable[[], Headers]:
    if isinstance(metadata, PluginHeaders):
        return metadata
    return partial(tuple, tuple(metadata.items() if isinstance(metadata, Mapping) else metadata or ()))
