"""One server as its sockets see it, blocking or asyncio: how to reach and address it, and what an error amounts to."""

from __future__ import annotations

import re
import socket
import ssl
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from math import inf
from typing import Any

from .base import CONNECT_TIMEOUT, Headers, Reply, Source
from .http_exchange import BadReply, Request, StreamRefused
from .http_proxy import ProxyRefusal
from .http_reply import ReplyBuilder
from .http_terms import (
    BAD_TLS,
    BROKEN,
    NOT_CONNECTED,
    TIMED_OUT,
    TOO_LARGE,
    HttpMessage,
    HttpSettings,
    Timeouts,
    TooLarge,
    default_headers,
    default_port,
    host_of,
    request_headers,
    socket_path,
    split_address,
)
from .tls import name_of
from .tls_refusal import find_refusal, is_bad_tls

_PATH = re.compile(r"[!-~]*")


class Origin:
    def __init__(self, address: str, settings: HttpSettings, tls: Callable[[], ssl.SSLContext] | None) -> None:
        self.settings, self.has_tls, self._tls = settings, tls is not None, tls
        self.first_hop = address if settings.proxy is None else settings.proxy.address
        # A URL or a proxy needs a host and a port, which a Unix socket does not have.
        self.address = address if socket_path(address) is None else f"localhost:{default_port(has_tls=self.has_tls)}"
        self.url = f"{'https' if self.has_tls else 'http'}://{self.address}"
        self.server_name = settings.server_name or name_of(host_of(address, settings))
        # An HTTP proxy is given plain requests to pass on. Everything else goes through a tunnel.
        self.is_tunnelled = settings.proxy is not None and (self.has_tls or settings.proxy.is_socks)
        self.default_headers = default_headers(address, settings, has_tls=self.has_tls)
        self._connect_timeout = min(CONNECT_TIMEOUT, settings.connect_timeout or CONNECT_TIMEOUT)

    def time_to_connect(self, timeout: float | None, timeouts: Timeouts | None) -> float:
        return min(timeout or inf, (timeouts and timeouts.connect) or inf, self._connect_timeout)

    def tls_context(self) -> ssl.SSLContext:
        """For one new socket, since certificates can rotate."""
        assert self._tls is not None
        context = self._tls()
        if self.settings.alpn:  # each time, as the user may share the context with a library that sets its own
            context.set_alpn_protocols(self.settings.alpn)
        return context

    def request_for(self, message: HttpMessage, headers: Headers) -> Request:
        body = None if message.body is None else (message.body, *message.attachments)
        request = self.request(message.method, f"{self.settings.base_path}/{message.path}", headers, body)
        request.upload, request.timeouts = message.upload, message.timeouts
        return request

    def request(self, method: str, path: str, headers: Headers, body: Sequence[bytes] | None) -> Request:
        """Raises `ValueError` for a path or a header that could add a line."""
        if not _PATH.fullmatch(path):
            raise ValueError("the path of a request must be ASCII without spaces or control characters")
        fields = request_headers(self.default_headers, headers)
        if (proxy := self.settings.proxy) is not None and not self.is_tunnelled:
            given = {name.lower() for name, _ in fields}
            path, fields = self.url + path, fields + [each for each in proxy.headers if each[0].lower() not in given]
        for name, value in headers:
            if name.lower() == "connection" and "close" in str(value).lower():
                return Request(method, path, fields, body, asks_to_close=True)
        return Request(method, path, fields, body)

    def failure(self, error: Exception, so_far: ReplyBuilder, is_connected: bool, timeout: float | None) -> Reply:
        if isinstance(error, TooLarge):
            return _failure(TOO_LARGE, error)
        if isinstance(error, StreamRefused):
            return replace(_failure(NOT_CONNECTED, error), is_unsent=True)
        if isinstance(error, ProxyRefusal) and error.status.startswith("4"):  # waiting would not change its mind
            return _failure(error.status, error)
        if not so_far.status and is_bad_tls(error, is_connected=is_connected):
            return _failure(BAD_TLS, error)
        # Running into the caller's own limit while connecting is silence, not a refusal.
        is_limited = is_connected or (timeout is not None and timeout < self._connect_timeout)
        if is_limited and isinstance(error, TimeoutError):
            return _failure(TIMED_OUT, error)
        return so_far.salvage() or _failure(BROKEN if is_connected else NOT_CONNECTED, error)

    def may_have_refused_certificate(self, reply: Reply) -> bool:
        """Given how a new socket failed. There is no way to ask through a proxy or a Unix socket."""
        has_another_cause = BadReply | StreamRefused | ConnectionRefusedError | TimeoutError | socket.gaierror
        is_silent_break = reply.status in (BROKEN, NOT_CONNECTED) and not isinstance(reply.native, has_another_cause)
        return is_silent_break and self.has_tls and self.first_hop == self.address

    def explain(self, request: Request, reply: Reply, timeout: float | None) -> Reply:
        """Says so if the server refuses our certificate. Blocks, for a second at most."""
        refusal = find_refusal(split_address(self.address), self.server_name, self.tls_context(), timeout)
        if refusal is None:
            return reply
        # That was said on another connection, so it does not prove what became of a request on this one.
        source = Source.IN_DOUBT if reply.status == BROKEN and request.method != "GET" else None
        return replace(_failure(BAD_TLS, ssl.SSLError(ssl.SSL_ERROR_SSL, refusal)), source=source)


def _failure(status: str, error: Exception) -> Reply:
    error.__traceback__ = error.__context__ = error.__cause__ = None  # they would keep the request alive
    return Reply(status, message=str(error) or type(error).__name__, native=error)


def ipv4_first(records: Iterable[Any]) -> list[Any]:
    """Model servers listen on IPv4 by default, and an IPv6 address that drops packets would use up the timeout."""
    return sorted(records, key=lambda record: record[0] != socket.AF_INET)
