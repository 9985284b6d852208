"""Runs exchanges on an asyncio socket, one after another."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from math import inf
from typing import cast

from .. import _forks
from .base import Reply, Sent
from .http_exchange import Exchange
from .http_reply import ReplyBuilder
from .http_socket import is_readable
from .http_terms import Timeouts, TooLarge, WriteTimedOut

WRITE_SIZE = 1024 * 1024  # a transport copies what the socket does not take at once, so it gets little at a time


class AsyncSocket(asyncio.BufferedProtocol):
    """It closes itself when an exchange leaves it unfit for another."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._transport: asyncio.Transport | None = None
        self._exchange: Exchange | None = None
        self._builder: ReplyBuilder | None = None
        self._ending: Reply | Exception | None = None  # if it came while nobody was waiting
        self._waiter: asyncio.Future[Reply | Exception | None] | None = None
        self._unsent: bytes | memoryview = b""
        self._sent: Sent | None = None
        self._timeouts: Timeouts | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._due = self._timer_due = inf  # when the wait ends, and when the timer does
        self._is_sent = self._is_writing_paused = self._is_reading_paused = False

    @property
    def is_open(self) -> bool:
        return self._transport is not None

    def fileno(self) -> int:
        return -1 if self._transport is None else self._socket.fileno()

    def is_alive(self) -> bool:
        if self._transport is None or self._transport.is_closing():
            return False
        return not is_readable(self._socket)  # a busy loop may not have seen the close

    def begin(
        self,
        exchange: Exchange,
        builder: ReplyBuilder | None = None,
        sent: Sent | None = None,
        timeouts: Timeouts | None = None,
    ) -> None:
        if self._transport is None:
            raise ConnectionResetError("the server closed the connection before the request")
        self._exchange, self._builder, self._sent, self._is_sent = exchange, builder, sent, False
        self._timeouts = timeouts
        self.write()

    async def step(self) -> Reply | None:
        """Waits for the reply, or returns None once a streamed one has pieces. Raises what has ended the exchange."""
        ending, self._ending = self._ending, None
        if ending is None and not (self._builder is not None and self._builder.has_pieces):
            if self._is_reading_paused and self._transport is not None:
                self._is_reading_paused = False
                self._transport.resume_reading()
            self._waiter = asyncio.get_running_loop().create_future()
            if self._timeouts is not None:
                self._restart_timer()
            ending = await self._waiter
        if isinstance(ending, Exception):
            raise ending
        return ending

    def close(self) -> None:
        transport, self._transport = self._transport, None
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._end(ConnectionAbortedError("the connection was closed"))
            if transport is not None:
                transport.abort()

    def _end(self, ending: Reply | Exception) -> None:
        if self._exchange is not None:
            self._exchange = self._builder = self._sent = None
            self._unsent = b""
            self._stop_timer()
            if not self._wake(ending):
                self._ending = ending

    def _wake(self, ending: Reply | Exception | None = None) -> bool:
        waiter, self._waiter = self._waiter, None
        if waiter is None or waiter.done():
            return False
        waiter.set_result(ending)
        return True

    def _restart_timer(self) -> None:
        """It runs only while somebody waits for the server: not for a slow reader, nor for the source of an upload."""
        waiter, timeouts, self._due = self._waiter, self._timeouts, inf
        if waiter is None or timeouts is None or not (self._is_writing_paused or self._is_sent):
            return
        if (limit := timeouts.write if self._is_writing_paused else timeouts.read) is not None:
            self._due = waiter.get_loop().time() + limit
            # A timer that is too early is left to find that out, which spares a new one for each piece of a stream.
            if self._timer is None or self._due < self._timer_due:
                self._start_timer(waiter.get_loop())

    def _start_timer(self, loop: asyncio.AbstractEventLoop) -> None:
        self._stop_timer()
        self._timer, self._timer_due = loop.call_at(self._due, self._time_out), self._due

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _time_out(self) -> None:
        self._timer = None
        if self._waiter is None or self._due == inf:
            return
        if self._due > self._timer_due:
            self._start_timer(self._waiter.get_loop())
        else:
            self._end((WriteTimedOut if self._is_writing_paused else TimeoutError)("timed out"))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(0)  # so writing is paused for just as long as anything is unwritten
        _forks.sockets.add(self)

    def pause_writing(self) -> None:
        self._is_writing_paused = True

    def resume_writing(self) -> None:
        self._is_writing_paused = False
        self.write()

    def write(self) -> None:
        self._write()
        if self._timeouts is not None:
            self._restart_timer()

    def _write(self) -> None:
        exchange, transport = self._exchange, self._transport
        if exchange is None or transport is None:
            return
        while not (self._is_writing_paused or transport.is_closing()):
            try:
                unsent = self._unsent or exchange.outgoing()
            except Exception as error:  # from TLS, or an upload
                self._end(error)
                self.close()
                return
            if not unsent:
                self._is_sent = not exchange.has_more
                if self._is_sent and (sent := self._sent) is not None:
                    self._sent = None
                    sent()
                return
            self._unsent = memoryview(unsent)[WRITE_SIZE:] if len(unsent) > WRITE_SIZE else b""
            transport.write(memoryview(unsent)[:WRITE_SIZE])

    def get_buffer(self, sizehint: int) -> memoryview:
        return memoryview(bytearray(1)) if self._exchange is None else self._exchange.buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._exchange is None:  # nobody asked for this
            self.close()
        elif nbytes:
            self._read(self._exchange, nbytes)

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        if exc is not None:
            # When a write fails, the loop stops reading, though a server may have sent its refusal before it hung up.
            with contextlib.suppress(OSError):
                while self._exchange is not None and (count := self._socket.recv_into(self._exchange.buffer)):
                    self._read(self._exchange, count)
            self._end(exc)
        elif self._exchange is not None:
            self._read(self._exchange, 0)

    def _read(self, exchange: Exchange, count: int) -> None:
        try:
            reply = exchange.received(count)
        except (OSError, TooLarge, MemoryError) as error:
            self._end(error)
            self.close()
            return
        if reply is not None:
            is_reusable = exchange.is_reusable and self._is_sent and not self._unsent
            self._end(reply)
            if not is_reusable:
                self.close()
            return
        self.write()
        # While the reader is still busy with earlier pieces, the kernel's flow control is left to hold the server back.
        if self._builder is not None and self._builder.has_pieces and not self._wake() and self._transport is not None:
            self._is_reading_paused = True
            self._transport.pause_reading()
