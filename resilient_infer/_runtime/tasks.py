"""The driver for asyncio. An attempt that may be raced, or outlive its call, is a task. Any other is simply awaited."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Reversible
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from .._core.endpoints import Attempt
from .._core.terms import Ending
from .._transport.base import AsyncConnection, Cancel, Headers, Reply, Sent
from .._transport.cancelling import insist_on_cancel
from .._transport.streamed import Streamed
from .blocking import should_block
from .body import Body, Subrequest
from .request import Request
from .runner import CallRunner, keep_handle
from .session import Session

# Interrupting an await means cancelling the caller's task, and only since 3.11 can that be taken back.
_CAN_INTERRUPT = sys.version_info >= (3, 11)
CANCEL_AGAIN_AFTER = 0.25  # ample for a clean-up that is under way


class TaskDriver(CallRunner):
    """Made on the event loop that is to run the call."""

    _is_interrupted = False
    _refreshing: tuple[Attempt, ...] = ()  # those that await their headers

    def __init__(self, session: Session, request: Request, body: Body | None = None) -> None:
        super().__init__(session, request, body)
        self._pool = self.runtime.connections.loop_pool()
        self._tasks: dict[asyncio.Task[None], Attempt] = {}

    async def run(self) -> Ending:
        try:
            attempt = self.runtime.decide(self._begin)
            call = self.call
            if attempt is not None and _CAN_INTERRUPT and should_block(call, attempt):
                await self._block_in(attempt)
            elif attempt is not None:
                self.send(attempt)
            if call.ending is None:
                ended: asyncio.Future[Ending] = self._pool.loop.create_future()
                self._done.append(partial(self._pool.call_soon, _resolve, ended))
                self._step()
                return await ended
            if self._lacking and self._may_list_models(call.ending):
                return await asyncio.to_thread(self._list_models, call.ending)
            return call.ending
        except BaseException as error:
            self.cancel()
            if isinstance(error, GeneratorExit):  # it is collected without its loop, so it cannot wait
                self._tasks = {}
            raise
        finally:
            self.close()
            if self._tasks:
                await self.unwound()

    def close(self) -> None:
        super().close()
        for attempt in self._refreshing:  # it has not been sent, so there is no reason to let it run on
            self.runtime.abort(attempt)

    async def unwound(self) -> None:
        """Waits until the attempts that were aborted have cleaned up."""
        if unwinding := [task for task, attempt in self._tasks.items() if attempt.aborted and not task.done()]:
            await asyncio.wait(unwinding)

    async def _block_in(self, attempt: Attempt) -> None:
        task: Any = asyncio.current_task(self._pool.loop)
        cancels = task.cancelling()
        self._blocked_in, attempt.handle = attempt, partial(self._pool.post, self._interrupt, attempt, task)
        deadline = None if self._deadline == inf else self._pool.loop.call_later(self.time_left() or 0, self._step)
        try:
            await self._exchange(attempt)
        except asyncio.CancelledError:
            if not self._is_interrupted or task.cancelling() > cancels + 1:
                raise
        finally:
            self._blocked_in = attempt.handle = None
            if self._is_interrupted:
                task.uncancel()
            if deadline is not None:
                deadline.cancel()

    def _interrupt(self, attempt: Attempt, task: asyncio.Task[Any]) -> None:
        if self._blocked_in is attempt and not self._is_interrupted:
            self._is_interrupted = task.cancel()

    def _step_soon(self) -> None:
        self._pool.post(self._step)

    def _step_at(self, when: float) -> Cancel:
        return partial(self._pool.call_soon, self._pool.loop.call_later(when - monotonic(), self._step).cancel)

    def send(self, attempt: Attempt) -> None:
        task = self.request.in_context(self._pool.spawn, self._exchange(attempt))
        self._tasks[task] = attempt
        task.add_done_callback(self._tasks.pop)
        keep_handle(attempt, partial(self._pool.call_soon, insist_on_cancel, task, CANCEL_AGAIN_AFTER))

    _send_soon = send

    async def _exchange(self, attempt: Attempt) -> None:
        slot = reply = None
        try:
            if self.request.refresh is not None:
                self._refreshing = (*self._refreshing, attempt)
                await self.request.refresh()
                self._refreshing = tuple(each for each in self._refreshing if each is not attempt)
            headers, limit, sent = self.head(attempt)
            if self.call.ending is None and not attempt.aborted:
                slot = self._pool.acquire(attempt, attempt.route)
                if self.body is None:
                    reply = await slot.connection.call(self.request.message, headers, limit, sent)
                else:
                    reply = await self._read(self.body, attempt, slot.connection, headers, sent)
        except asyncio.CancelledError:
            if self._blocked_in is attempt and not self._is_interrupted:
                self.cancel()  # the caller's own doing
            self.report(attempt, None, slot)
            raise
        except Exception as error:
            reply = Reply("", raised=error)
        self.report(attempt, reply, slot)

    async def _read(
        self, body: Body, attempt: Attempt, connection: AsyncConnection, headers: Headers, sent: Sent | None
    ) -> Reply:
        reader, may_deliver = body.new_reader(), partial(self.may_deliver, attempt)

        async def receive(piece: Any) -> Reply | None:
            if (ending := body.receive(reader, may_deliver, piece)) is None and not body.inbox.has_room():
                self.runtime.decide(attempt.mark_paused, True)
                await body.wait_for_room()
                self.runtime.decide(attempt.mark_paused, False)
            return ending

        step: Subrequest | Reply = reader.begin(self.request.message)
        while isinstance(step, Subrequest):
            message = Streamed(step.message, receive) if step.is_streamed else step.message
            step = reader.end(await connection.call(message, headers, step.timeout, sent))
        return step


async def cancel_and_wait(tasks: Reversible[asyncio.Task[Any]]) -> None:
    """The latest first, or each call that ends would make room for one that has not been sent."""
    if cancelled := [task for task in reversed(tasks) if task.cancel()]:
        await asyncio.wait(cancelled)


def _resolve(ended: asyncio.Future[Ending], ending: Ending) -> None:
    if not ended.done():  # or the caller has been cancelled
        ended.set_result(ending)
