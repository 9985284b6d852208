"""The sync HTTP client."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf
from ssl import SSLContext
from types import SimpleNamespace
from typing import Any

import geventhttpclient.response
from geventhttpclient.response import HTTPConnectionClosed
from tritonclient.http import InferInput, InferRequestedOutput, InferResult
from tritonclient.http._client import InferenceServerClient as StockClient

from .._codec.decoder import Decoder
from .._core.affinity import Affinity
from .._core.terms import Ending, Kind
from .._failures import OUT_OF_TIME
from .._forks import PerProcess
from .._runtime.request import Request, checked_timeout
from .._transport.base import Reply
from .._transport.http import BROKEN, HttpSettings
from .._transport.http_exchange import BadReply
from .._triton import dispatch
from ..discovery._target import Url, parse_url
from ..policy import Policy
from . import _tls
from ._background import Backlog, InferAsyncRequest, Pending
from ._common import (
    MAX_RESPONSE_SIZE,
    STOCK_TIMEOUT,
    HttpClientBase,
    body_limit,
    open_session,
    refuse_web_page,
)
from ._names import check_segments
from ._result import Response

_PoolClosed = getattr(geventhttpclient, "PoolClosedError", RuntimeError)  # from 2.7, and a RuntimeError too
# Stock's arrays are writable if its HTTP library hands it a bytearray, as the older releases do.
_STOCK_ARRAYS_ARE_WRITABLE = isinstance(getattr(geventhttpclient.response, "copy", bytes)(bytearray()), bytearray)


@check_segments
class InferenceServerClient(HttpClientBase, StockClient):
    """`tritonclient.http.InferenceServerClient` for a fleet of replicas. Safe to share between threads.

    `url` may also be a list of addresses, or a name with several. The other arguments are stock's.
    """

    _decoder = Decoder(like_stock=True, writable=_STOCK_ARRAYS_ARE_WRITABLE)

    def __init__(
        self,
        url: Url,
        verbose: bool = False,
        concurrency: int = 1,
        connection_timeout: float | None = STOCK_TIMEOUT,
        network_timeout: float | None = STOCK_TIMEOUT,
        max_greenlets: int | None = None,
        ssl: bool = False,
        ssl_options: Mapping[str, Any] | None = None,
        ssl_context_factory: Callable[..., SSLContext] | None = None,
        insecure: bool = False,
        max_response_size: int = MAX_RESPONSE_SIZE,
        *,
        policy: Policy | None = None,
    ) -> None:
        if not isinstance(concurrency, int) or concurrency < 1:
            raise ValueError(f"concurrency must be a whole number of at least 1, not {concurrency!r}")
        destination = parse_url(url, http=True, tls=ssl)
        options = dict(ssl_options or {})
        settings = HttpSettings(
            server_name=options.get("server_hostname"),
            implied_ports=(80, 443),  # as in stock, whatever the scheme
            tls_identity=(repr(sorted(options.items())), ssl_context_factory, insecure) if destination.tls else None,
            connect_timeout=checked_timeout("connection_timeout", connection_timeout),
            read_timeout=checked_timeout("network_timeout", network_timeout),
            max_body=body_limit(max_response_size),
        )
        tls = _tls.follow_options(options, ssl_context_factory, insecure) if destination.tls else None
        session = open_session(destination, settings, tls, policy)
        self._set_up(session, verbose)
        self._max_response_size = max_response_size
        self._wait_limit = None if connection_timeout == STOCK_TIMEOUT else settings.connect_timeout
        self._reply_limit = settings.read_timeout or inf
        self._backlog = PerProcess(partial(Backlog, session, concurrency, max_greenlets))
        # Libraries read the timeouts back from where stock keeps them.
        timeouts = SimpleNamespace(connection_timeout=connection_timeout, network_timeout=network_timeout)
        self._client_stub: Any = SimpleNamespace(_connection_pool=timeouts)

    def __del__(self) -> None:
        # Stock closes here. Ours need not, and must not: a finaliser can run while any lock is held.
        pass

    def close(self) -> None:
        """Wait for the requests of `async_infer`, and close."""
        self._backlog().join()
        self._resilient_session.close()

    def infer(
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
        """Run an inference."""
        path, body, sent = self._encode_inference(
            model_name, inputs, model_version, outputs, request_id, sequence_id, sequence_start, sequence_end,
            priority, timeout, headers, request_compression_algorithm, response_compression_algorithm, parameters,
            affinity, whole=getattr(self._post, "__func__", None) is not _own_post,
        )  # fmt: skip
        return self._to_result(self._post(request_uri=path, request_body=body, headers=sent, query_params=query_params))

    def async_infer(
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
    ) -> InferAsyncRequest:
        """Start an inference. Up to `concurrency` run at once on each replica, and the rest queue."""
        path, body, sent = self._encode_inference(
            model_name, inputs, model_version, outputs, request_id, sequence_id, sequence_start, sequence_end,
            priority, timeout, headers, request_compression_algorithm, response_compression_algorithm, parameters,
            affinity, whole=False,
        )  # fmt: skip
        pending = Pending(lambda ending: self._to_result(self._conclude(ending, _native_error)))
        self._backlog().submit(self._request("POST", path, body, sent, query_params), pending)
        if self._verbose:
            print(f"Sent request '{request_id}'" if request_id else "Sent request")
        return InferAsyncRequest(pending, self._verbose, self._max_response_size)

    def _get(self, request_uri: str, headers: Any, query_params: Any) -> Response:
        return self._run(self._request("GET", request_uri, None, headers, query_params))

    def _post(self, request_uri: str, request_body: str | bytes, headers: Any, query_params: Any) -> Response:
        return self._run(self._request("POST", request_uri, request_body, headers, query_params))

    def _request(self, method: str, path: str, body: str | bytes | None, headers: Any, query_params: Any) -> Request:
        if self._resilient_session.closed:
            raise _PoolClosed("connection pool closed")
        request = self._prepare(method, path, body, headers, query_params)
        request.spec.reply_limit = self._reply_limit
        if self._wait_limit is not None:
            request.spec.has_own_timeout, request.spec.wait_limit = True, self._wait_limit
        if request.spec.kind is Kind.CHECK and self._reply_limit not in (inf, STOCK_TIMEOUT):
            request.spec.has_own_timeout = True
        return request

    def _run(self, request: Request) -> Response:
        return refuse_web_page(
            request, self._conclude(dispatch.for_threads(self._resilient_session, request).run(), _native_error)
        )


_own_post = InferenceServerClient._post  # whatever wraps or replaces it expects the whole body


def _native_error(ending: Ending) -> Exception | None:
    reply = ending.reply
    if not isinstance(reply, Reply):
        return TimeoutError() if ending.reason in OUT_OF_TIME else ConnectionError()
    if reply.status != BROKEN:
        return reply.native
    return HTTPConnectionClosed(reply.message if isinstance(reply.native, BadReply) else "connection closed.")
