"""The protocols that are spoken on one socket: any proxy's, any TLS, and a version of HTTP."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from .http1 import Http1Exchange
from .http_exchange import PIECE, Exchange, Request
from .http_origin import Origin
from .http_proxy import open_tunnel
from .http_reply import ReplyBuilder
from .http_tls import Encrypted, TlsHandshake, TlsSession
from .tls import name_of


class ProtocolStack:
    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._scratch = memoryview(bytearray(PIECE))
        self._sessions: list[TlsSession] = []  # the innermost comes first
        self._new_exchange: Callable[[Request, ReplyBuilder, memoryview], Exchange] = Http1Exchange

    def handshakes(self) -> Iterator[Exchange]:
        """What a new socket must go through before its first request. Each must end before the next is taken."""
        origin, proxy = self._origin, self._origin.settings.proxy
        if proxy is not None and proxy.tls is not None:
            yield from self._secure(TlsSession(proxy.tls, name_of(proxy.address)))
        if proxy is not None and origin.is_tunnelled:
            yield from map(self._encrypted, open_tunnel(proxy, origin.address, self._scratch))
        if origin.has_tls:
            session = TlsSession(origin.tls_context(), origin.server_name)
            yield from self._secure(session)
            self.agree_on(session.tls.selected_alpn_protocol())

    def agree_on(self, protocol: str | None) -> None:
        """Takes the server's choice from the TLS handshake."""
        if protocol == "h2" and self._origin.settings.alpn:
            from .http2 import Http2Connection, Http2Exchange  # h2 is an optional dependency

            self._new_exchange = partial(Http2Exchange, Http2Connection())

    def exchange(self, request: Request, reply: ReplyBuilder) -> Exchange:
        return self._encrypted(self._new_exchange(request, reply, self._scratch))

    def _secure(self, session: TlsSession) -> Iterator[Exchange]:
        yield self._encrypted(TlsHandshake(session))
        self._sessions.insert(0, session)

    def _encrypted(self, exchange: Exchange) -> Exchange:
        for session in self._sessions:
            exchange = Encrypted(session, exchange)
        return exchange
