"""The stream of the asyncio client."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from functools import partial
from typing import Any

import grpc.aio

from ..._conditions import TaskCondition
from ..._core.terms import WITHDRAWN
from ..._records import Reason
from ..._runtime.inbox import Inbox
from ..._runtime.loop_pool import LoopPool
from ..._transport.base import Duplex, Headers, Reply
from ..._transport.grpc import GrpcMessage
from ..._transport.grpc_duplex import TaskDuplex
from ..._triton.stream import Stream
from ..._triton.stream_order import Delivery
from ..._triton.wire_stream import WireStream
from .._endings import AioRpc, Concluded
from .._requests import Method
from .._result import InferResult
from .._stream_codec import StreamCall, new_inbox, result_and_error, submit

# Each request is kept until it is answered, so that it can be sent again. Triton reads without limit, so flow control
# alone would let an endless source outrun that.
MAX_UNANSWERED, MAX_UNANSWERED_BYTES = 4096, 256 << 20
# A model may answer none until it has them all, and a caller may read none until it has sent them all. So the limits
# are raised by as much again each time that this long passes without an answer.
RAISE_LIMITS_AFTER = 1.0


class Responses(StreamCall):
    """What the stub's `ModelStreamInfer` returns."""

    def __init__(self, method: Method, requests: AsyncIterable[Any] | Iterable[Any], **options: Any) -> None:
        super().__init__(method, **options)
        pool = method.session.runtime.connections.loop_pool()
        self._condition = condition = TaskCondition(pool.call_soon)
        inbox = new_inbox(condition.notify)
        self._open(partial(_open_duplex, pool, self._message, condition, inbox), inbox)
        writer = pool.spawn(_Writer(self._stream, condition).write(requests))
        pool.spawn(_cancel_at_end(writer, condition, inbox))

    async def _take(self) -> Delivery:
        while (delivery := self._inbox.take()) is None:
            await self._condition.wait_for(self._inbox.has_news)
        return delivery

    def __aiter__(self) -> Responses:
        return self

    async def __anext__(self) -> Any:
        response = await self.read()
        if response is grpc.aio.EOF:
            raise StopAsyncIteration
        return response

    async def read(self) -> Any:
        try:
            while (delivery := await self._take()).context is not None:
                if (response := self._response(delivery)) is not None:
                    return response
        except asyncio.CancelledError:
            self.cancel()
            raise
        if delivery.failure is None:
            return grpc.aio.EOF
        if delivery.failure.reason in WITHDRAWN:
            raise asyncio.CancelledError  # as in stock
        concluded = Concluded(delivery.failure, None)
        concluded.raise_local_error()
        raise AioRpc(concluded)


class _Writer:
    def __init__(self, stream: Stream, condition: TaskCondition) -> None:
        self._stream, self._condition = stream, condition
        self._scale = 1  # of the limits

    async def write(self, requests: AsyncIterable[Any] | Iterable[Any]) -> None:
        try:
            async for request in requests if isinstance(requests, AsyncIterable) else _iterate(requests):
                submit(self._stream, request)
                await asyncio.sleep(0)
                await self._wait_for_room()
        except Exception as error:
            self._stream.cancel(Reason.CALLER_ERROR, Reply("", raised=error))
        except asyncio.CancelledError:
            self._stream.cancel()
            raise
        self._stream.finish()

    async def _wait_for_room(self) -> None:
        stream = self._stream
        await self._condition.wait_for(stream.is_written)
        while not self._is_within(self._scale):
            was = len(stream)
            if await self._condition.wait_for(partial(self._has_fewer, was), RAISE_LIMITS_AFTER):
                self._scale = 1
            elif not stream.awaits_replica():
                self._scale += 1

    def _has_fewer(self, than: int) -> bool:
        return len(self._stream) < than

    def _is_within(self, scale: int) -> bool:
        return len(self._stream) < scale * MAX_UNANSWERED and self._stream.kept_bytes < scale * MAX_UNANSWERED_BYTES


def _open_duplex(
    pool: LoopPool,
    message: GrpcMessage,
    condition: TaskCondition,
    inbox: Inbox[Delivery],
    wire: WireStream,
    headers: Headers,
) -> Duplex:
    def connect() -> object:
        wire.slot = pool.acquire(wire, wire.route)
        return wire.slot.connection

    return TaskDuplex(pool, connect, message, headers, wire, condition, inbox.has_room)


async def _cancel_at_end(writer: asyncio.Task[None], condition: TaskCondition, inbox: Inbox[Delivery]) -> None:
    """The writer may be waiting for the caller's next request."""
    writer.add_done_callback(lambda _: condition.notify())
    await condition.wait_for(lambda: inbox.end is not None or writer.done())
    writer.cancel()


async def _iterate(items: Iterable[Any]) -> AsyncIterator[Any]:
    for item in items:
        yield item


class Results:
    """Yields `(result, error)` for each response."""

    def __init__(self, call: Any, verbose: bool) -> None:
        self._grpc_call, self._verbose = call, verbose

    def __aiter__(self) -> Results:
        return self

    async def __anext__(self) -> tuple[InferResult | None, Exception | None]:
        response = await anext(aiter(self._grpc_call))
        if self._verbose:
            print(response)
        return result_and_error(self._grpc_call, response)

    def cancel(self) -> bool:
        return bool(self._grpc_call.cancel())
