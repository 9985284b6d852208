"""A port that can refuse, cut or freeze connections as a process would."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import threading
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
HOST = "127.0.0.1"

# Serves one connection. It must wait for the event, which is clear during a freeze, before it reads or writes.
Handler = Callable[[socket.socket, asyncio.Event], Coroutine[Any, Any, None]]


class Network:
    """The one thread that runs all the ports of a fleet."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="fake fleet", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class Port:
    def __init__(self) -> None:
        self._socket = _reserve(0)
        self.number: int = self._socket.getsockname()[1]
        self._acceptor: asyncio.Task[None] | None = None
        self._connections: set[asyncio.Task[None]] = set()
        self._thawed = asyncio.Event()

    async def open(self, handler: Handler) -> None:
        self._thawed.set()
        self._socket.listen(1024)
        self._acceptor = asyncio.create_task(self._accept(handler))

    async def refuse(self) -> None:
        """Stop listening. The number stays reserved, so that nothing else takes it."""
        if self._acceptor is not None:
            self._acceptor.cancel()
            await asyncio.wait([self._acceptor])
            self._acceptor = None
            self._socket.close()
            self._socket = _reserve(self.number)

    async def cut(self, grace: float = 0.0) -> None:
        await self.refuse()
        if self._connections and grace:
            await asyncio.wait(self._connections, timeout=grace)
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def set_frozen(self, frozen: bool) -> None:
        if frozen:
            self._thawed.clear()
        else:
            self._thawed.set()

    def release(self) -> None:
        self._socket.close()

    async def _accept(self, handler: Handler) -> None:
        loop = asyncio.get_running_loop()
        waiting = asyncio.Event()
        loop.add_reader(self._socket, waiting.set)
        try:
            while await waiting.wait():
                waiting.clear()
                with contextlib.suppress(OSError):
                    self._begin(self._socket.accept()[0], handler)
        finally:
            loop.remove_reader(self._socket)

    def _begin(self, client: socket.socket, handler: Handler) -> None:
        connection = asyncio.create_task(self._serve(_prepared(client), handler))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        connection.add_done_callback(lambda _: self._close(client))

    def _close(self, client: socket.socket) -> None:
        """Bytes that have only just arrived would turn the close into a reset, and so change the client's error."""
        if self._thawed.is_set():  # a frozen process does leave them unread
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_WR)
        client.close()

    async def _serve(self, client: socket.socket, handler: Handler) -> None:
        with contextlib.suppress(OSError):
            await handler(client, self._thawed)


def relay_to(upstream: int) -> Handler:
    return partial(_relay, upstream)


async def _relay(upstream: int, client: socket.socket, thawed: asyncio.Event) -> None:
    with _prepared(socket.socket()) as server:
        await asyncio.get_running_loop().sock_connect(server, (HOST, upstream))
        pumps = [asyncio.create_task(_pump(*ends, thawed)) for ends in ((client, server), (server, client))]
        try:
            await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for pump in pumps:
                pump.cancel()
            await asyncio.gather(*pumps, return_exceptions=True)


async def _pump(source: socket.socket, sink: socket.socket, thawed: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()
    while True:
        data = await loop.sock_recv(source, 1 << 18)
        await thawed.wait()
        if not data:
            return
        await loop.sock_sendall(sink, data)


def _prepared(sock: socket.socket) -> socket.socket:
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def _reserve(number: int) -> socket.socket:
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.setblocking(False)
    reserved.bind((HOST, number))
    return reserved
