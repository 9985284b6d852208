"""The asyncio side of HTTP/1.1 under the drop-ins."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import socket
import sys
from collections import deque
from typing import Any, cast

from .. import _forks
from .base import Headers, Reply
from .http import HttpTransport, ipv4_first
from .http_socket import is_readable
from .http_terms import MAX_ERROR_BODY, HttpMessage, Sent, TooLarge, request_headers, socket_path, split_address
from .http_wire import PIECE, ReplyReader, asks_to_close, encode_request

if sys.version_info >= (3, 11):
    from asyncio import timeout as time_limit
else:
    from async_timeout import timeout as time_limit

WRITE_SIZE = 1024 * 1024  # a transport copies what the socket does not take at once, so it gets little at a time


class _ReadToTheEnd(socket.socket):
    """When a write fails, asyncio drops what is unread, such as the refusal that a server sent before it hung up.

    So here that write is first put off for a few turns of the loop, each of which reads. uvloop calls neither method.
    """

    _turns_left = MAX_ERROR_BODY // PIECE

    def send(self, *args: Any) -> int:
        try:
            return super().send(*args)
        except ConnectionError as error:
            raise self._put_off(error) from None

    def sendmsg(self, *args: Any) -> int:
        try:
            return super().sendmsg(*args)
        except ConnectionError as error:
            raise self._put_off(error) from None

    def _put_off(self, error: OSError) -> OSError:
        self._turns_left -= 1
        return error if self._turns_left < 0 else BlockingIOError()


class _Socket(asyncio.BufferedProtocol):
    def __init__(self) -> None:
        self._scratch = memoryview(b"")
        self._transport: asyncio.Transport | None = None
        self._unsent: deque[bytes | memoryview] = deque()
        self._is_paused = False
        self._sent: Sent | None = None
        self._awaited: tuple[ReplyReader, asyncio.Future[Reply | Exception]] | None = None

    @property
    def is_open(self) -> bool:
        return self._transport is not None

    def fileno(self) -> int:
        return -1 if self._transport is None else int(self._transport.get_extra_info("socket").fileno())

    def is_alive(self) -> bool:
        if self._transport is None or self._transport.is_closing():
            return False
        return not is_readable(self._transport.get_extra_info("socket"))  # a busy loop may not have seen the close

    async def exchange(self, request: list[bytes], max_body: int, sent: Sent | None) -> Reply:
        if self._transport is None:
            raise ConnectionResetError("the server closed the connection before the request")
        ended: asyncio.Future[Reply | Exception] = asyncio.get_running_loop().create_future()
        reader = ReplyReader(self._scratch, max_body)
        self._awaited, self._sent = (reader, ended), sent
        self._unsent.extend(request)
        self._write()
        if isinstance(ending := await ended, Reply):
            return ending
        if refusal := reader.salvage():
            return refusal
        raise ending

    def close(self) -> None:
        transport, self._transport = self._transport, None
        self._unsent.clear()
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._end(ConnectionAbortedError("the connection was closed"))
            if transport is not None:
                transport.abort()

    def _end(self, ending: Reply | Exception) -> None:
        awaited, self._awaited = self._awaited, None
        if awaited is not None and not awaited[1].done():
            awaited[1].set_result(ending)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._scratch = cast(asyncio.Transport, transport), memoryview(bytearray(PIECE))
        self._transport.set_write_buffer_limits(0)
        _forks.sockets.add(self)

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self._write()

    def _write(self) -> None:
        unsent = self._unsent
        while unsent and not self._is_paused and self._transport is not None and not self._transport.is_closing():
            part = unsent.popleft()
            if len(part) > WRITE_SIZE:
                unsent.appendleft(memoryview(part)[WRITE_SIZE:])
            self._transport.write(memoryview(part)[:WRITE_SIZE])
        if self._sent and self._awaited and not (unsent or self._is_paused):
            self._sent()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._scratch if self._awaited is None else self._awaited[0].buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._awaited is None:  # nobody asked for this
            self.close()
        elif nbytes:
            self._read(self._awaited[0], nbytes)

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        if exc is not None:
            self._end(exc)
        elif self._awaited is not None:
            self._read(self._awaited[0], 0)
        self._transport = None
        self._unsent.clear()

    def _read(self, reader: ReplyReader, count: int) -> None:
        try:
            reply = reader.received(count)
        except (ConnectionError, TooLarge, MemoryError) as error:
            self._end(error)
        else:
            if reply is None:
                return
            self._end(reply)
        is_sent = not self._unsent and self._transport is not None and not self._transport.get_write_buffer_size()
        if count and not (reader.is_reusable and is_sent):
            self.close()


class AsyncSocketLink:
    def __init__(self, transport: HttpTransport, address: str) -> None:
        self._transport, self._settings, self._address = transport, transport.settings, address
        self._defaults = transport.default_headers(address)
        self._socket = _Socket()  # a closed one, until the first request

    def is_alive(self) -> bool:
        return self._socket.is_alive()

    async def exchange(self, message: HttpMessage, headers: Headers, timeout: float | None, sent: Sent | None) -> Reply:
        transport, settings = self._transport, self._settings
        request = encode_request(message, request_headers(self._defaults, headers), settings.base_path)
        is_connected = is_old = self._socket.is_open
        try:
            if not is_old:
                async with time_limit(transport.time_to_connect(timeout)):
                    await self._open()
                is_connected = True
            if timeout is None or message.body is not None:  # the driver cancels a call at its deadline, but no ping
                return await self._socket.exchange(request, settings.max_body, sent)
            async with time_limit(timeout):
                return await self._socket.exchange(request, settings.max_body, sent)
        except (OSError, TooLarge, asyncio.TimeoutError) as error:
            self._socket.close()
            cause = TimeoutError("timed out") if isinstance(error, asyncio.TimeoutError) else error
            reply = transport.failure(cause, is_connected, timeout)
        except BaseException:
            self._socket.close()
            raise
        finally:
            if asks_to_close(headers):
                self._socket.close()
        if not is_old and transport.may_explain_reply(self._address, reply):
            return await asyncio.to_thread(transport.explain, self._address, message, reply, timeout)
        return reply

    async def _open(self) -> None:
        if (path := socket_path(self._address)) is not None:
            await self._connect(_ReadToTheEnd(socket.AF_UNIX), path)
            return
        host, port = split_address(self._address)
        first_error = None
        for address in await _addresses_of(host, port):
            try:
                family = socket.AF_INET6 if ":" in address else socket.AF_INET
                await self._connect(_ReadToTheEnd(family, proto=socket.IPPROTO_TCP), (address, port))
            except OSError as error:
                first_error = first_error or error
            else:
                return
        raise first_error or OSError(f"{host} has no address")

    async def _connect(self, sock: socket.socket, address: str | tuple[str, int]) -> None:
        loop, transport = asyncio.get_running_loop(), self._transport
        tls: dict[str, Any] = {}
        try:
            if transport.tls is not None:
                tls = {"ssl": transport.tls(), "server_hostname": transport.server_name(self._address)}
            sock.setblocking(False)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            await loop.sock_connect(sock, address)
        except BaseException:
            sock.close()
            raise
        create = loop.create_unix_connection if isinstance(address, str) else loop.create_connection
        await create(self._new_socket, sock=sock, **tls)

    def _new_socket(self) -> _Socket:
        self._socket = _Socket()
        return self._socket

    async def close(self) -> None:
        self._socket.close()


async def _addresses_of(host: str, port: int) -> list[str]:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        records = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        return [record[4][0] for record in ipv4_first(records)]
    return [host]
