"""HTTP on asyncio: connecting, sending a request, and handing over its reply."""

from __future__ import annotations

import asyncio
import ipaddress
import socket
import sys
from typing import Any

from .base import Headers, Reply, Sent
from .http_async_socket import AsyncSocket
from .http_exchange import BadBody, Request
from .http_origin import Origin, ipv4_first
from .http_reply import ReplyBuilder
from .http_stack import ProtocolStack
from .http_terms import Receive, TooLarge, socket_path, split_address
from .http_upload import AsyncUpload
from .streamed import Streamed

if sys.version_info >= (3, 11):
    from asyncio import timeout as time_limit
else:
    from async_timeout import timeout as time_limit


class AsyncSocketLink:
    """One socket at a time, which a request opens if there is none."""

    _stack: ProtocolStack

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._socket: AsyncSocket | None = None

    def is_alive(self) -> bool:
        return self._socket is not None and self._socket.is_alive()

    async def close(self) -> None:
        if self._socket is not None:
            self._socket.close()

    async def exchange(self, message: Any, headers: Headers, timeout: float | None, sent: Sent | None) -> Reply:
        message, receive = (message.request, message.receive) if isinstance(message, Streamed) else (message, None)
        builder = ReplyBuilder(self._origin.settings, receive is not None)
        return await self._send(self._origin.request_for(message, headers), builder, receive, timeout, sent)

    async def _send(
        self, request: Request, builder: ReplyBuilder, receive: Receive | None, timeout: float | None, sent: Sent | None
    ) -> Reply:
        origin, reply, sock = self._origin, None, self._socket
        is_connected = is_old = sock is not None and sock.is_open
        has_begun = is_whole = False
        pump = None
        try:
            while reply is None:
                try:
                    if sock is None or not is_connected:
                        async with time_limit(origin.time_to_connect(timeout, request.timeouts)):
                            sock = await self._open()
                        is_connected = True
                    if not has_begun:
                        has_begun = True
                        sock.begin(self._stack.exchange(request, builder), builder, sent, request.timeouts)
                        if isinstance(request.upload, AsyncUpload):
                            pump = asyncio.create_task(request.upload.pump(sock.write))
                    if timeout is None or request.body is not None:
                        reply = await sock.step()
                    else:  # the runtime cancels a call at its deadline, but knows nothing of a ping
                        async with time_limit(timeout):
                            reply = await sock.step()
                    is_whole = reply is not None
                except (OSError, TooLarge, asyncio.TimeoutError) as error:
                    is_bare = type(error) is asyncio.TimeoutError
                    cause = TimeoutError("timed out") if is_bare else error
                    reply = origin.failure(cause, builder, is_connected, timeout)
                if receive is not None:  # also after a failure, for the pieces that came before it
                    reply = await self._hand_over(builder, receive) or reply
        finally:
            if pump is not None:
                pump.cancel()
            if not is_whole and self._socket is not None:
                self._socket.close()
        if not (is_old or builder.status) and origin.may_have_refused_certificate(reply):
            return await asyncio.to_thread(origin.explain, request, reply, timeout)
        return reply

    async def _hand_over(self, builder: ReplyBuilder, receive: Receive) -> Reply | None:
        """Returns how the exchange ends, if it ends here."""
        try:
            for piece in builder.pieces():
                if isinstance(ending := await receive(piece), Reply):
                    return ending
        except BadBody as error:
            return self._origin.failure(error, builder, True, None)
        return None

    async def _open(self) -> AsyncSocket:
        loop, plain = asyncio.get_running_loop(), await _connect(self._origin.first_hop)
        self._socket = sock = AsyncSocket(plain)
        self._stack = ProtocolStack(self._origin)
        create = loop.create_connection if socket_path(self._origin.first_hop) is None else loop.create_unix_connection
        await create(lambda: sock, sock=plain)
        for handshake in self._stack.handshakes():
            sock.begin(handshake)
            await sock.step()
        return sock


async def _connect(address: str) -> socket.socket:
    if (path := socket_path(address)) is not None:
        return await _connect_to(socket.socket(socket.AF_UNIX), path)
    host, port = split_address(address)
    first_error = None
    for peer in await _addresses_of(host, port):
        try:
            family = socket.AF_INET6 if ":" in peer else socket.AF_INET
            return await _connect_to(socket.socket(family, proto=socket.IPPROTO_TCP), (peer, port))
        except OSError as error:
            first_error = first_error or error
    raise first_error or OSError(f"{host} has no address")


async def _connect_to(sock: socket.socket, peer: str | tuple[str, int]) -> socket.socket:
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        await asyncio.get_running_loop().sock_connect(sock, peer)
    except BaseException:
        sock.close()
        raise
    return sock


async def _addresses_of(host: str, port: int) -> list[str]:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        records = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        return [record[4][0] for record in ipv4_first(records)]
    return [host]
