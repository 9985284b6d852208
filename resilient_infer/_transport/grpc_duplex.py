"""Bidirectional gRPC streams of bytes, read by a thread or by a task."""

from __future__ import annotations

import asyncio
import queue
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Protocol

import grpc

from .._conditions import TaskCondition, ThreadCondition
from .._threads import require_thread
from .base import Headers, Reply, Sent
from .grpc_async import free_call
from .grpc_terms import GrpcMessage, failure

MAX_UNWRITTEN = 1 << 18  # bytes; enough that gRPC always has the next request at hand


class Listener(Protocol):
    def received(self, body: bytes) -> None: ...

    def ended(self, reply: Reply) -> None:
        """Called exactly once, after everything that was received."""


class _Backlog:
    """Counts what gRPC has yet to take. It takes a request once flow control has let the last one through."""

    def __init__(self, changed: Callable[[], object]) -> None:
        self._changed = changed
        self._sent = self._taken = 0
        self._is_done = False

    def has_room(self) -> bool:
        return self._sent - self._taken < MAX_UNWRITTEN

    def _note_taken(self, body: bytes) -> None:
        self._taken += len(body)
        self._changed()

    def _note_done(self, call: object) -> None:
        """A reader that is held back must go on, or nobody would learn that the server has gone."""
        self._is_done = True
        self._changed()


class ThreadDuplex(_Backlog):
    """Reads only while `may_read`, and looks again when `condition` is notified, as it is when room is made."""

    def __init__(
        self,
        connection: Any,
        message: GrpcMessage,
        headers: Headers,
        listener: Listener,
        condition: ThreadCondition,
        may_read: Callable[[], bool],
    ) -> None:
        super().__init__(condition.notify)
        self._outbox: queue.SimpleQueue[tuple[bytes, Sent | None] | None] = queue.SimpleQueue()
        self._connection = connection
        self._call = _invoke(connection, message, headers, self._requests())
        self._call.add_done_callback(self._note_done)
        require_thread("stream reader", self._read, listener, condition, may_read)

    def send(self, body: bytes, sent: Sent | None) -> None:
        self._sent += len(body)
        self._outbox.put((body, sent))

    def finish(self) -> None:
        self._outbox.put(None)

    def cancel(self) -> None:
        self._call.cancel()
        self._note_done(self._call)

    def _requests(self) -> Iterator[bytes]:
        while (request := self._outbox.get()) is not None:
            body, sent = request
            self._note_taken(body)
            yield body
            if sent is not None:
                sent()

    def _read(self, listener: Listener, condition: ThreadCondition, may_read: Callable[[], bool]) -> None:
        reply = Reply("CANCELLED")
        try:
            for body in self._call:
                listener.received(body)
                condition.wait_for(lambda: may_read() or self._is_done)
            reply = Reply("OK")
        except grpc.RpcError as error:
            reply = self._connection.explained(failure(error))
        finally:
            self.finish()  # frees gRPC's thread that waits for requests
            listener.ended(reply)
            self._changed()


class Loop(Protocol):
    loop: asyncio.AbstractEventLoop

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]: ...

    def post(self, function: Callable[..., object], *args: object) -> None: ...


class TaskDuplex(_Backlog):
    """As `ThreadDuplex`. May be made and used on any thread. `connect` is called on the loop."""

    def __init__(
        self,
        loop: Loop,
        connect: Callable[[], Any],
        message: GrpcMessage,
        headers: Headers,
        listener: Listener,
        condition: TaskCondition,
        may_read: Callable[[], bool],
    ) -> None:
        super().__init__(condition.notify)
        self._post, self._condition, self._may_read = loop.post, condition, may_read
        self._outbox: asyncio.Queue[tuple[bytes, Sent | None] | None] = asyncio.Queue()
        self._reply = Reply("CANCELLED")
        self._post(self._start, loop, connect, message, headers, listener)

    def send(self, body: bytes, sent: Sent | None) -> None:
        self._sent += len(body)
        self._post(self._outbox.put_nowait, (body, sent))

    def finish(self) -> None:
        self._post(self._outbox.put_nowait, None)

    def cancel(self) -> None:
        self._post(lambda: self._task.cancel())

    def _start(
        self, loop: Loop, connect: Callable[[], Any], message: GrpcMessage, headers: Headers, listener: Listener
    ) -> None:
        self._task = loop.spawn(self._read(connect, message, headers, listener))
        self._task.add_done_callback(lambda _: listener.ended(self._reply))
        self._task.add_done_callback(lambda _: self._changed())

    async def _requests(self) -> AsyncIterator[bytes]:
        while (request := await self._outbox.get()) is not None:
            body, sent = request
            self._note_taken(body)
            yield body
            if sent is not None:
                sent()

    async def _read(
        self, connect: Callable[[], Any], message: GrpcMessage, headers: Headers, listener: Listener
    ) -> None:
        call = status = None
        try:
            connection = connect()
            call = _invoke(connection, message, headers, self._requests())
            async for body in call:
                listener.received(body)
                if status is None and not self._may_read():
                    # The call's own callbacks would keep it in a cycle, and so its socket open.
                    status = asyncio.ensure_future(call.code())
                    status.add_done_callback(self._note_done)
                await self._condition.wait_for(lambda: self._may_read() or self._is_done)
            self._reply = Reply("OK")
        except grpc.RpcError as error:
            self._reply = await connection.explained(failure(error))
        except asyncio.CancelledError as cancel:
            free_call(cancel)  # not raised again: the task ends anyway, and would keep the traceback and so the call
        except Exception as error:
            self._reply = Reply("", raised=error)
        finally:
            self._outbox.put_nowait(None)
            if call is not None:
                call.cancel()


def _invoke(connection: Any, message: GrpcMessage, headers: Headers, requests: object) -> Any:
    return connection.channel.stream_stream(message.method)(
        requests, metadata=headers, credentials=message.credentials, compression=message.compression
    )
