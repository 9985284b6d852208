"""HTTP on a blocking socket: connecting, sending a request, and handing over its reply."""

from __future__ import annotations

import contextlib
import socket
import ssl
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from .base import Headers, Reply, Sent
from .http_exchange import BadBody, Request
from .http_origin import Origin, ipv4_first
from .http_pool import Hold
from .http_reply import ReplyBuilder
from .http_socket import Transfer, is_readable
from .http_stack import ProtocolStack
from .http_terms import Receive, TooLarge, socket_path, split_address
from .streamed import Streamed


class SocketLink:
    """One socket at a time, which a request opens if there is none."""

    _stack: ProtocolStack

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._socket: socket.socket | None = None

    def is_alive(self) -> bool:
        sock = self._socket
        if sock is None or is_readable(sock):  # the server has closed it, or says more than it was asked
            return False
        return not (isinstance(sock, ssl.SSLSocket) and sock.pending())

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def exchange(self, message: Any, headers: Headers, timeout: float | None, hold: Hold, sent: Sent | None) -> Reply:
        message, streamed = (message.request, message) if isinstance(message, Streamed) else (message, None)
        builder = ReplyBuilder(self._origin.settings, streamed is not None)
        return self._send(self._origin.request_for(message, headers), builder, streamed, timeout, hold, sent)

    def _send(
        self,
        request: Request,
        builder: ReplyBuilder,
        streamed: Streamed | None,
        timeout: float | None,
        hold: Hold,
        sent: Sent | None,
    ) -> Reply:
        origin, deadline = self._origin, inf if timeout is None else monotonic() + timeout
        is_new, transfer, reply = self._socket is None, None, None
        is_connected = False
        try:
            while reply is None:
                try:
                    if transfer is None:
                        sock = self._socket or self._open(origin.time_to_connect(timeout, request.timeouts), hold)
                        hold.take(sock)
                        is_connected, exchange = True, self._stack.exchange(request, builder)
                        transfer = Transfer(
                            sock, exchange, deadline, origin.settings.read_timeout, sent, request.timeouts
                        )
                    reply = transfer.step()
                except (OSError, TooLarge) as error:
                    reply, transfer = origin.failure(error, builder, is_connected, timeout), None
                if streamed is not None:  # also after a failure, for the pieces that came before it
                    reply = self._hand_over(builder, streamed.receive) or reply
                    if reply is None and transfer is not None and streamed.lend is not None:
                        reply = streamed.lend(partial(self._read_on, transfer, builder, streamed.receive, timeout))
        finally:
            hold.take(None)
            if transfer is None or not transfer.is_reusable:
                self.close()
        if is_new and not (hold.cancelled or builder.status) and origin.may_have_refused_certificate(reply):
            return origin.explain(request, reply, timeout)
        return reply

    def _read_on(
        self, transfer: Transfer, builder: ReplyBuilder, receive: Receive, timeout: float | None
    ) -> Reply | None:
        try:
            reply = transfer.step()
        except (OSError, TooLarge) as error:
            reply = self._origin.failure(error, builder, True, timeout)
        return self._hand_over(builder, receive) or reply

    def _hand_over(self, builder: ReplyBuilder, receive: Receive) -> Reply | None:
        """Returns how the exchange ends, if it ends here."""
        try:
            return next(filter(None, map(receive, builder.pieces())), None)
        except BadBody as error:
            return self._origin.failure(error, builder, True, None)

    def _open(self, timeout: float, hold: Hold) -> socket.socket:
        origin, self._stack = self._origin, ProtocolStack(self._origin)
        self._socket = sock = _connect(origin.first_hop, timeout, hold)
        if origin.has_tls and origin.settings.proxy is None:
            # Stock calls `wrap_socket`, so a user's context may rely on that. It also spares a copy.
            context, name = origin.tls_context(), origin.server_name
            self._socket = sock = context.wrap_socket(sock, server_hostname=name, do_handshake_on_connect=False)
            hold.take(sock)
            sock.do_handshake()
            self._stack.agree_on(sock.selected_alpn_protocol())
            return sock
        hold.take(sock)
        deadline = monotonic() + timeout
        for handshake in self._stack.handshakes():
            transfer = Transfer(sock, handshake, deadline, None, None)
            while transfer.step() is None:
                pass
        return sock


def _connect(address: str, timeout: float, hold: Hold) -> socket.socket:
    if (path := socket_path(address)) is not None:
        return _connect_to(socket.AF_UNIX, path, timeout, hold)
    host, port = split_address(address)
    first_error = None
    for family, _, _, _, peer in ipv4_first(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)):
        try:
            return _connect_to(family, peer, timeout, hold)
        except OSError as error:
            first_error = first_error or error
    raise first_error or OSError(f"{host} has no address")


def _connect_to(family: int, peer: Any, timeout: float, hold: Hold) -> socket.socket:
    with contextlib.ExitStack() as unless_connected:
        sock = unless_connected.enter_context(socket.socket(family))
        sock.settimeout(timeout)
        hold.take(sock)  # on Linux, shutting a socket down also ends its wait to connect
        sock.connect(peer)
        if not isinstance(peer, str):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        unless_connected.pop_all()
        return sock
