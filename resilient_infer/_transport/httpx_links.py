"""HTTP under the native client. Each link is an httpx transport with one connection, since httpx's own pool is slow."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import socket
import ssl
from collections.abc import AsyncGenerator, Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar, cast

import httpx

from .. import _forks
from .._core.terms import Route
from .base import Headers, Reply
from .http import HttpTransport
from .http_pool import AsyncPooledConnection, Hold, PooledConnection
from .http_terms import BROKEN, NOT_CONNECTED, HttpSettings, Sent, TooLarge, host_of, request_headers, socket_path
from .http_wire import PIECE
from .httpx_exchange import Exchange
from .httpx_taps import AsyncTap, Tap

T = TypeVar("T", Tap, AsyncTap)

_ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=None)  # the pool decides when it expires
_CONNECTED = ("connect_tcp.complete", "connect_unix_socket.complete", "start_tls.complete")
_RESPONSE_CLOSED = ("http11.response_closed.complete", "http2.response_closed.complete")


@dataclass(frozen=True)
class HttpxOptions:
    auth: Any = None
    proxy: Any = None
    http2: bool = False


class HttpxTransport(HttpTransport):
    def __init__(
        self, settings: HttpSettings, tls: Callable[[], ssl.SSLContext] | None, options: HttpxOptions | None = None
    ) -> None:
        super().__init__(settings, tls)
        self.options = options or HttpxOptions()
        self.is_proxied = self.options.proxy is not None

    @property
    def identity(self) -> Hashable:
        auth = self.options.auth
        return (
            super().identity,
            auth if isinstance(auth, Hashable) else id(auth),
            self.options.proxy,
            self.options.http2,
        )

    def connect(self, route: Route) -> PooledConnection:
        return PooledConnection(route, self.settings, partial(_Link, self, route.address))

    def connect_async(self, route: Route) -> AsyncPooledConnection:
        return AsyncPooledConnection(route, self.settings, partial(_AsyncLink, self, route.address))


@functools.cache
def _unused_context(has_auth: bool) -> ssl.SSLContext:
    """httpx would load its authorities for each link. Without TLS only an auth flow needs them, to fetch tokens."""
    return httpx.create_ssl_context() if has_auth else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class _BaseLink(Generic[T]):
    def __init__(self, transport: HttpxTransport, address: str, kind: Any, client: Any, on_reply: Any) -> None:
        self._transport, options, path = transport, transport.options, socket_path(address)
        self._address, self._defaults = address, transport.default_headers(address)
        host = address if path is None else host_of(address, transport.settings)
        origin = f"{'https' if transport.tls else 'http'}://{host}"
        self._url = f"{origin}{transport.settings.base_path}/"
        self._extensions = {"sni_hostname": transport.server_name(address)} if transport.tls else {}
        self._wire = kind(
            verify=transport.tls() if transport.tls else _unused_context(options.auth is not None),
            http2=options.http2,
            limits=_ONE_CONNECTION,
            proxy=options.proxy,
            uds=path,
            socket_options=[(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)],
        )
        # A client adds to the cost of each request, and is needed only to run an auth flow.
        self._client = options.auth and client(
            transport=self._wire, auth=options.auth, trust_env=False, event_hooks={"response": [on_reply]}
        )
        self._tap: T | None = None
        self._exchange: Exchange | None = None
        self._has_connected = False  # during the latest exchange

    def is_alive(self) -> bool:
        """httpx would reconnect by itself, to a server that has not been vetted and with certificates that are old."""
        return self._tap is not None and self._tap.is_alive()

    def _begin(
        self, message: Any, headers: Headers, timeout: float | None, trace: Any
    ) -> tuple[Exchange, httpx.Request]:
        self._exchange = exchange = Exchange(
            message, timeout, self._transport.connect_timeout, self._transport.settings.max_body
        )
        sent, self._has_connected = exchange.message, False
        if self._tap is not None:
            self._tap.exchange = exchange
        request = httpx.Request(
            sent.method,
            self._url + sent.path,
            headers=cast(Any, request_headers(self._defaults, headers)),
            content=sent.body,
            extensions={**self._extensions, "timeout": exchange.timeouts(), "trace": trace},
        )
        if self._transport.options.http2 and sent.body is not None and len(sent.body) >= PIECE:
            request.stream = httpx.ByteStream(cast(bytes, memoryview(sent.body)))  # or each frame copies all the rest
        return exchange, request

    def _end(self) -> None:
        self._exchange = None
        if self._tap is not None:
            self._tap.exchange = None

    def _note_reply(self, response: httpx.Response) -> None:
        """An auth flow sees replies that we do not, some of them from its source of tokens."""
        if self._exchange is not None and response.request.url.netloc == httpx.URL(self._url).netloc:
            self._exchange.is_answered = True

    def _failure(self, exchange: Exchange, error: Exception, request: httpx.Request) -> Reply:
        reply = exchange.failure(error, request)
        is_refused = reply.status == NOT_CONNECTED and self._tap is not None and self._tap.is_refused
        return replace(reply, is_unsent=True) if is_refused else reply

    def _may_be_refused(self, exchange: Exchange, reply: Reply) -> bool:
        """Whether the server may have hung up on our certificate. Behind a proxy there is no way to ask."""
        transport, error = self._transport, reply.native
        if error is None or isinstance(error, httpx.TimeoutException) or reply.status not in (BROKEN, NOT_CONNECTED):
            return False
        is_unproven = self._has_connected and not (exchange.is_answered or reply.is_unsent)
        return is_unproven and not transport.is_proxied and transport.may_explain(self._address, error)

    def _is_done_with(self, event: str, info: dict[str, Any]) -> bool:
        """Whether to close the connection now, before an auth flow can send another request on it."""
        if self._tap is None:
            return False
        self._tap.follow(event, info)
        return event in _RESPONSE_CLOSED and self._tap.is_spent


class _Link(_BaseLink[Tap]):
    def __init__(self, transport: HttpxTransport, address: str) -> None:
        super().__init__(transport, address, httpx.HTTPTransport, httpx.Client, self._note_reply)

    def exchange(self, message: Any, headers: Headers, timeout: float | None, hold: Hold, sent: Sent | None) -> Reply:
        exchange, request = self._begin(message, headers, timeout, partial(self._trace, hold))
        exchange.sent = sent
        try:
            if hold.cancelled:
                raise ConnectionAbortedError("cancelled")
            self._hand_over(hold)
            got = self._client.send(request, stream=True) if self._client else self._wire.handle_request(request)
            with contextlib.closing(got) as response:
                exchange.take_head(response)
                for whole in _pieces(exchange, response):
                    if ending := message.receive(whole):
                        return cast(Reply, ending)
                return exchange.reply(response)
        except (httpx.RequestError, ssl.SSLError, ConnectionAbortedError, TooLarge) as error:
            reply = self._failure(exchange, error, request)
        finally:
            hold.take(None)
            self._end()
        if not hold.cancelled and self._may_be_refused(exchange, reply):
            return self._transport.explain(self._address, exchange.message, reply, timeout)
        return reply

    def _trace(self, hold: Hold, event: str, info: dict[str, Any]) -> None:
        if event.endswith(_CONNECTED):
            self._tap, self._has_connected = Tap(info["return_value"], self._exchange), True
            self._hand_over(hold)
        elif self._is_done_with(event, info):
            hold.take(None)
            self._wire.close()

    def _hand_over(self, hold: Hold) -> None:
        hold.take(None if self._tap is None else self._tap.socket)

    def close(self) -> None:
        self._wire.close()
        if (tap := self._tap) is not None:
            self._tap = None
            tap.stream.close()  # httpx does not know of one that was cancelled as it connected


class _AsyncLink(_BaseLink[AsyncTap]):
    def __init__(self, transport: HttpxTransport, address: str) -> None:
        super().__init__(transport, address, httpx.AsyncHTTPTransport, httpx.AsyncClient, self._on_reply)

    async def _on_reply(self, response: httpx.Response) -> None:
        self._note_reply(response)

    async def exchange(self, message: Any, headers: Headers, timeout: float | None, sent: Sent | None) -> Reply:
        exchange, request = self._begin(message, headers, timeout, self._trace)
        exchange.sent = sent
        self._cancels = _cancels_requested()
        try:
            got = self._client.send(request, stream=True) if self._client else self._wire.handle_async_request(request)
            async with contextlib.aclosing(await got) as response:
                exchange.take_head(response)
                async with contextlib.aclosing(_async_pieces(exchange, response)) as pieces:
                    async for whole in pieces:
                        if ending := await message.receive(whole):
                            return cast(Reply, ending)
                return exchange.reply(response)
        except (httpx.RequestError, ssl.SSLError, TooLarge) as error:
            reply = self._failure(exchange, error, request)
        finally:
            self._end()
        if self._may_be_refused(exchange, reply):
            return await asyncio.to_thread(self._transport.explain, self._address, exchange.message, reply, timeout)
        return reply

    async def _trace(self, event: str, info: dict[str, Any]) -> None:
        if event.endswith(_CONNECTED):
            self._tap, self._has_connected = AsyncTap(info["return_value"], self._exchange), True
            _forks.sockets.add(self)
            if _cancels_requested() > self._cancels:  # anyio took it for one of its own, as it connected
                raise asyncio.CancelledError
        elif self._is_done_with(event, info):
            await self._hang_up()

    def fileno(self) -> int:
        sock = None if self._tap is None else self._tap.socket
        return -1 if sock is None else int(sock.fileno())

    async def _hang_up(self) -> None:
        if self._tap is not None:
            await self._tap.stop_upload()
        await self._wire.aclose()

    async def close(self) -> None:
        await self._hang_up()
        if (tap := self._tap) is not None:
            await tap.stream.aclose()  # httpx does not know of one that was cancelled as it connected
            self._tap = None


def _pieces(exchange: Exchange, response: httpx.Response) -> Iterator[bytes]:
    """Reads the body to its end, and yields only for a stream."""
    for raw in response.iter_bytes() if response.is_stream_consumed else response.iter_raw():
        yield from exchange.take(raw)
        if exchange.has_enough:
            break
    yield from exchange.take_end()


async def _async_pieces(exchange: Exchange, response: httpx.Response) -> AsyncGenerator[bytes, None]:
    body: Any = response.aiter_bytes() if response.is_stream_consumed else response.aiter_raw()
    async with contextlib.aclosing(body):
        async for raw in body:
            for whole in exchange.take(raw):
                yield whole
            if exchange.has_enough:
                break
    for whole in exchange.take_end():
        yield whole


def _cancels_requested() -> int:
    """Of the current task. Python 3.10 does not count them."""
    count: Callable[[], int] = getattr(asyncio.current_task(), "cancelling", int)
    return count()
