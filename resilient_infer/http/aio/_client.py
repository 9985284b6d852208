"""The asyncio HTTP client."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from ssl import SSLContext, create_default_context
from typing import Any

from tritonclient.http import InferInput, InferRequestedOutput, InferResult
from tritonclient.http.aio import InferenceServerClient as StockClient

from ..._client_base import AsyncClientBase
from ..._core.affinity import Affinity
from ..._core.terms import Ending
from ..._runtime.request import checked_timeout
from ..._transport.http import HttpSettings
from ..._transport.tls import TlsConfig, build_context, follow
from ..._triton import dispatch
from ...discovery._target import Url, parse_url
from ...policy import Policy
from .._common import MAX_RESPONSE_SIZE, STOCK_TIMEOUT, HttpClientBase, body_limit, open_session, refuse_web_page
from .._names import check_segments
from .._result import Response
from ._errors import as_aiohttp_error


class _Response:
    """A whole reply, with the parts of aiohttp's response that stock reads."""

    def __init__(self, response: Response) -> None:
        self.whole, self.status = response, response.status_code
        self.headers = response  # for its `get`, which ignores case

    async def read(self) -> bytes:
        return bytes(self.whole.body)


@check_segments
class InferenceServerClient(HttpClientBase, AsyncClientBase, StockClient):
    """`tritonclient.http.aio.InferenceServerClient` for a fleet of replicas. It is tied to no event loop.

    `url` may also be a list of addresses, or a name with several. The other arguments are stock's.
    """

    def __init__(
        self,
        url: Url,
        verbose: bool = False,
        conn_limit: int = 100,
        conn_timeout: float | None = STOCK_TIMEOUT,
        ssl: bool = False,
        ssl_context: SSLContext | bool | None = None,
        max_response_size: int = MAX_RESPONSE_SIZE,
        *,
        policy: Policy | None = None,
    ) -> None:
        if not isinstance(ssl_context, SSLContext | bool | None):
            raise TypeError(f"ssl_context must be an ssl.SSLContext, a bool or None, not {ssl_context!r}")
        self._time_limit = checked_timeout("conn_timeout", conn_timeout) or None  # to aiohttp, 0 is no limit
        destination, tls = parse_url(url, http=True, tls=ssl), None
        if destination.tls:
            tls = ssl_context if isinstance(ssl_context, SSLContext) else _default_context(ssl_context is not False)
        settings = HttpSettings(
            tls_identity=tls, max_connections=conn_limit or 0, max_body=body_limit(max_response_size)
        )
        self._set_up(open_session(destination, settings, None if tls is None else lambda: tls, policy), verbose)
        self._max_response_size, self._uses_tls = max_response_size, destination.tls

    async def infer(
        self,
        model_name: str,
        inputs: Sequence[InferInput],
        model_version: str = "",
        outputs: Sequence[InferRequestedOutput] | None = None,
        request_id: str = "",
        sequence_id: int | str = 0,
        sequence_start: bool = False,
        sequence_end: bool = False,
        priority: int = 0,
        timeout: int | None = None,
        headers: Mapping[str, Any] | None = None,
        query_params: Mapping[str, Any] | None = None,
        request_compression_algorithm: str | None = None,
        response_compression_algorithm: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        *,
        affinity: Affinity = None,
    ) -> InferResult:
        """Run an inference. The constructor's `conn_timeout` covers all waiting and every attempt."""
        path, body, sent = self._encode_inference(
            model_name, inputs, model_version, outputs, request_id, sequence_id, sequence_start, sequence_end,
            priority, timeout, headers, request_compression_algorithm, response_compression_algorithm, parameters,
            affinity, whole=getattr(self._post, "__func__", None) is not _own_post,
        )  # fmt: skip
        response = await self._post(request_uri=path, request_body=body, headers=sent, query_params=query_params)
        return self._to_result(response.whole)

    async def _get(self, request_uri: str, headers: Any, query_params: Any) -> _Response:
        return await self._run("GET", request_uri, None, headers, query_params)

    async def _post(self, request_uri: str, request_body: str | bytes, headers: Any, query_params: Any) -> _Response:
        return await self._run("POST", request_uri, request_body, headers, query_params)

    async def _run(self, method: str, path: str, body: str | bytes | None, headers: Any, query: Any) -> _Response:
        if self._resilient_session.closed:
            raise RuntimeError("Session is closed")
        request = self._prepare(method, path, body, headers, query)
        if self._time_limit in (None, STOCK_TIMEOUT):
            request.apply_default_timeout(self._resilient_session.policy)
            request.timeout = request.timeout or self._time_limit
        else:
            request.timeout, request.spec.has_own_timeout = self._time_limit, True
        ending = await dispatch.run_async(self._resilient_session, request)
        return _Response(refuse_web_page(request, self._conclude(ending, self._native_error)))

    def _native_error(self, ending: Ending) -> Exception | None:
        runtime = self._resilient_session.runtime
        address = ending.attempts[-1].replica if ending.attempts else runtime.target.label
        return as_aiohttp_error(ending, address, self._uses_tls)


_own_post = InferenceServerClient._post  # whatever wraps or replaces it expects the whole body


def _default_context(verify: bool) -> SSLContext:
    return follow(TlsConfig(verifies=verify, factory=create_default_context), build_context)()
