"""HTTP/1.1 under the drop-ins, and its sync side."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import partial
from math import inf
from time import monotonic
from typing import Any, cast
from weakref import WeakValueDictionary

from .._core.terms import Route, Wire
from .base import CONNECT_TIMEOUT, AsyncConnection, Headers, Reply, Source
from .http_pool import AsyncPooledConnection, Hold, PooledConnection
from .http_socket import HUNG_UP, Upload, is_readable
from .http_terms import (
    BAD_TLS as BAD_TLS,
    BROKEN as BROKEN,
    NOT_CONNECTED as NOT_CONNECTED,
    TIMED_OUT as TIMED_OUT,
    TOO_LARGE,
    HttpMessage as HttpMessage,
    HttpSettings as HttpSettings,
    Sent,
    TooLarge,
    default_headers,
    failure,
    host_of,
    is_bad_tls,
    request_headers,
    socket_path,
    split_address,
)
from .http_wire import PIECE, BadReply, ReplyReader, asks_to_close, encode_request
from .tls import name_of
from .tls_refusal import find_refusal

# A limit on each wait lets a reply drip for ever. So a reply that has begun gets this many waits, and then must have
# averaged this many bytes a second, which is less than any working network gives.
WAITS_OF_GRACE = 10
SLOWEST_RATE = 1000


class HttpTransport:
    wire = Wire(cancel_stops_work=False, hides_drain=True, pools_sockets=True)
    closes_to_cancel = False
    is_proxied = False

    def __init__(self, settings: HttpSettings, tls: Callable[[], ssl.SSLContext] | None) -> None:
        """`tls` is called for each new socket, so that certificates can rotate."""
        self.settings, self.tls = settings, tls
        self._limits: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    @property
    def identity(self) -> Hashable:
        return self.settings, self.tls is not None

    @property
    def connect_timeout(self) -> float:
        return min(CONNECT_TIMEOUT, self.settings.connect_timeout or CONNECT_TIMEOUT)

    def time_to_connect(self, timeout: float | None) -> float:
        return min(timeout or self.connect_timeout, self.connect_timeout)

    def failure(self, error: Exception, is_connected: bool, timeout: float | None) -> Reply:
        if isinstance(error, TooLarge):
            return failure(TOO_LARGE, error)
        if is_bad_tls(error, is_connected=is_connected):
            return failure(BAD_TLS, error)
        # Running into the caller's own limit while connecting is silence, not a refusal.
        is_limited = is_connected or (timeout is not None and timeout < self.connect_timeout)
        if is_limited and isinstance(error, TimeoutError):
            return failure(TIMED_OUT, error)
        return failure(BROKEN if is_connected else NOT_CONNECTED, error)

    def default_headers(self, address: str) -> dict[str, tuple[str, bytes]]:
        return default_headers(address, self.settings, has_tls=self.tls is not None)

    def server_name(self, address: str) -> str:
        return self.settings.server_name or name_of(host_of(address, self.settings))

    def may_explain(self, address: str, error: BaseException) -> bool:
        is_refused_or_silent = isinstance(error, ConnectionRefusedError | TimeoutError | socket.gaierror)
        return self.tls is not None and not is_refused_or_silent and socket_path(address) is None

    def may_explain_reply(self, address: str, reply: Reply) -> bool:
        error = reply.native
        is_silent_break = reply.status in (BROKEN, NOT_CONNECTED) and not isinstance(error, BadReply)
        return is_silent_break and error is not None and self.may_explain(address, error)

    def explain(self, address: str, message: HttpMessage, reply: Reply, timeout: float | None) -> Reply:
        """For a new socket that broke: says so if the server refuses our certificate. Blocks, for a second at most."""
        assert self.tls is not None
        refusal = find_refusal(split_address(address), self.server_name(address), self.tls(), timeout)
        if refusal is None:
            return reply
        # That was said on another connection, so it does not prove what became of a request on this one.
        source = Source.IN_DOUBT if reply.status == BROKEN and message.method != "GET" else None
        return replace(failure(BAD_TLS, ssl.SSLError(ssl.SSL_ERROR_SSL, refusal)), source=source)

    def connect(self, route: Route) -> PooledConnection:
        return PooledConnection(route, self.settings, partial(_SocketLink, self, route.address))

    def connect_async(self, route: Route) -> AsyncConnection:
        from .http_async import AsyncSocketLink  # it imports this module

        limit = None
        if most := self.settings.max_connections:
            limit = self._limits.setdefault((asyncio.get_running_loop(), route.address), asyncio.Semaphore(most))
        return AsyncPooledConnection(route, self.settings, partial(AsyncSocketLink, self, route.address), limit)

    def unreachable(self, message: str) -> Reply:
        return Reply(NOT_CONNECTED, message=message, native=socket.gaierror(socket.EAI_NONAME, message))


class _SocketLink:
    def __init__(self, transport: HttpTransport, address: str) -> None:
        self._transport, self._settings, self._address = transport, transport.settings, address
        self._defaults = transport.default_headers(address)
        self._socket: socket.socket | None = None
        self._scratch = memoryview(bytearray(PIECE))

    def is_alive(self) -> bool:
        sock = self._socket
        if sock is None or is_readable(sock):  # the server has closed it, or says more than it was asked
            return False
        return self._transport.tls is None or not cast(ssl.SSLSocket, sock).pending()

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def exchange(
        self, message: HttpMessage, headers: Headers, timeout: float | None, hold: Hold, sent: Sent | None
    ) -> Reply:
        transport, settings = self._transport, self._settings
        request = encode_request(message, request_headers(self._defaults, headers), settings.base_path)
        reader = ReplyReader(self._scratch, settings.max_body)
        deadline = inf if timeout is None else monotonic() + timeout
        is_new, is_connected, is_sent = self._socket is None, False, False
        try:
            sock = self._socket or self._open(timeout, hold)
            hold.take(sock)
            is_connected = True
            if len(request) == 1 and len(request[0]) < PIECE:
                is_sent = self._send(sock, request[0], deadline)
            else:
                upload = Upload(request)
                if early := self._upload(sock, upload, reader, deadline):
                    return early
                is_sent = upload.is_complete
            if is_sent and sent:
                sent()
            return self._receive(sock, reader, deadline)
        except (OSError, TooLarge) as error:
            reply = transport.failure(error, is_connected, timeout)
            if reply.status == BROKEN and (refusal := reader.salvage()):
                return refusal
            if is_new and not hold.cancelled and transport.may_explain_reply(self._address, reply):
                return transport.explain(self._address, message, reply, timeout)
            return reply
        finally:
            hold.take(None)
            if not (is_sent and reader.is_reusable) or asks_to_close(headers):
                self.close()

    def _send(self, sock: socket.socket, request: bytes, deadline: float) -> bool:
        self._limit_wait(sock, deadline)
        try:
            sock.sendall(request)
        except HUNG_UP:
            return False
        return True

    def _upload(self, sock: socket.socket, upload: Upload, reader: ReplyReader, deadline: float) -> Reply | None:
        """Returns the reply if it is whole before the request is."""
        while (
            heard := upload.send(sock, min(PIECE, len(reader.buffer)), lambda: self._patience(deadline))
        ) is not None:
            reader.buffer[: len(heard)] = heard
            if reply := reader.received(len(heard)):
                return reply
        return None

    def _receive(self, sock: socket.socket, reader: ReplyReader, deadline: float) -> Reply:
        patience, due = self._settings.read_timeout, None
        while True:
            self._limit_wait(sock, deadline)
            count = sock.recv_into(reader.buffer)
            if (reply := reader.received(count)) is not None:
                return reply
            if patience:
                now = monotonic()
                due = (due or now + WAITS_OF_GRACE * patience) + count / SLOWEST_RATE
                if now > due:
                    raise TimeoutError(f"timed out: the reply arrives at less than {SLOWEST_RATE} bytes a second")

    def _patience(self, deadline: float) -> float | None:
        if deadline == inf:
            return self._settings.read_timeout
        if (left := deadline - monotonic()) <= 0:
            raise TimeoutError("timed out")
        return left

    def _limit_wait(self, sock: socket.socket, deadline: float) -> None:
        if (limit := self._patience(deadline)) != sock.gettimeout():
            sock.settimeout(limit)

    def _open(self, timeout: float | None, hold: Hold) -> socket.socket:
        transport = self._transport
        limit = transport.time_to_connect(timeout)
        if (path := socket_path(self._address)) is None:
            self._socket = sock = _connect(*split_address(self._address), limit)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        else:
            self._socket = sock = socket.socket(socket.AF_UNIX)
            sock.settimeout(limit)
            sock.connect(path)
        if transport.tls is not None:
            name = transport.server_name(self._address)
            self._socket = sock = transport.tls().wrap_socket(sock, server_hostname=name, do_handshake_on_connect=False)
            hold.take(sock)
            sock.do_handshake()
        return sock


def ipv4_first(records: Iterable[Any]) -> list[Any]:
    """Model servers listen on IPv4 by default, and an IPv6 address that drops packets would use up the timeout."""
    return sorted(records, key=lambda record: record[0] != socket.AF_INET)


def _connect(host: str, port: int, timeout: float) -> socket.socket:
    first_error = None
    for family, kind, protocol, _, address in ipv4_first(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)):
        try:
            with contextlib.ExitStack() as unless_connected:
                sock = unless_connected.enter_context(socket.socket(family, kind, protocol))
                sock.settimeout(timeout)
                sock.connect(address)
                unless_connected.pop_all()
                return sock
        except OSError as error:
            first_error = first_error or error
    raise first_error or OSError(f"{host} has no address")
