"""The driver for asyncio. An attempt that may be raced, or outlive its call, is a task. Any other is simply awaited."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Coroutine
from functools import partial
from typing import Any

from .._core.state import Attempt
from .._core.terms import Ending
from .._transport.base import Reply
from .request import Request
from .runner import CallRunner
from .session import Session

# Interrupting an await means cancelling the caller's task, and only since 3.11 can that be taken back.
_CAN_INTERRUPT = sys.version_info >= (3, 11)
CANCEL_AGAIN_AFTER = 0.25  # ample for a clean-up that is under way


class _TaskRunner(CallRunner):
    _woken: asyncio.Future[None] | None = None
    _awaited: Attempt | None = None
    _interrupted = _is_woken = False

    def __init__(self, session: Session, request: Request) -> None:
        super().__init__(session, request)
        self._pool = self.runtime.loop_pool()
        self._tasks: list[tuple[Attempt, asyncio.Task[None]]] = []

    def wake(self) -> None:
        if self._awaited is None:
            self._pool.call_soon(self._set_woken)

    def assist(self) -> None:
        self._pool.post(self._send_copy)

    def _send_copy(self) -> None:
        if self._awaited is not None and (attempt := self.advance()) is not None:
            self._send(attempt)

    def _set_woken(self) -> None:
        self._is_woken = True
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)

    async def run(self) -> Ending:
        try:
            attempt = self.begin(can_block=_CAN_INTERRUPT)
            call = self.call
            while True:
                if attempt is not None and attempt.blocking:
                    await self._await(attempt)
                elif attempt is not None:
                    self._send(attempt)
                elif call.ending is None:
                    await self._sleep(self.time_left(call.wake_at))
                if call.ending is not None:
                    return call.ending
                attempt = self.advance()
        except BaseException as error:
            self.cancel()
            if isinstance(error, GeneratorExit):  # collected without its loop, so it cannot wait
                self._tasks.clear()
            raise
        finally:
            self.close()
            unwinding = [task for attempt, task in self._tasks if attempt.aborted and not task.done()]
            self._tasks.clear()
            if unwinding:
                await asyncio.wait(unwinding)

    async def _sleep(self, timeout: float | None) -> None:
        if not self._is_woken:
            loop = self._pool.loop
            self._woken = loop.create_future()
            timer = None if timeout is None else loop.call_later(timeout, self._set_woken)
            try:
                await self._woken
            finally:
                if timer is not None:
                    timer.cancel()
        self._is_woken = False

    async def _await(self, attempt: Attempt) -> None:
        pool, left = self._pool, self.time_left()
        task: Any = asyncio.current_task(pool.loop)
        cancels = task.cancelling()
        timer = None if left is None else pool.loop.call_later(left, self._expire)
        self._awaited, attempt.handle = attempt, partial(pool.post, self._interrupt, attempt, task)
        try:
            if not attempt.aborted:
                await self._attempt(attempt)
        except asyncio.CancelledError:
            if not self._interrupted or task.cancelling() > cancels + 1:
                raise
        finally:
            self._awaited = attempt.handle = None
            if self._interrupted:
                self._interrupted = False
                task.uncancel()
            if timer is not None:
                timer.cancel()

    def _interrupt(self, attempt: Attempt, task: asyncio.Task[Any]) -> None:
        if self._awaited is attempt and not self._interrupted:
            self._interrupted = task.cancel()

    def _expire(self) -> None:
        self.runtime.decide(self.call.expire)

    def _send(self, attempt: Attempt) -> None:
        task = self._pool.spawn(self._attempt(attempt))
        self._tasks = [entry for entry in self._tasks if not entry[1].done()]
        self._tasks.append((attempt, task))
        attempt.handle = partial(self._pool.call_soon, _insist_on_cancel, task)
        if attempt.aborted:
            task.cancel()

    async def _attempt(self, attempt: Attempt) -> None:
        request, pool, slot = self.request, self._pool, None
        try:
            headers = self.headers_for(attempt)
            slot = pool.acquire(attempt, attempt.route)
            reply = await slot.connection.call(request.message, headers, self.time_limit(attempt))
        except asyncio.CancelledError:
            if self._awaited is attempt and not self._interrupted:
                self.cancel()  # the caller's own doing
            self.report(attempt, None, slot)
            raise
        except Exception as error:
            reply = Reply("", raised=error)
        self.report(attempt, reply, slot)


def _insist_on_cancel(task: asyncio.Task[None]) -> None:
    """anyio, beneath httpx, swallows a cancel that coincides with one of its own as it connects."""
    if task.cancel():
        timer = task.get_loop().call_later(CANCEL_AGAIN_AFTER, _insist_on_cancel, task)
        task.add_done_callback(lambda _: timer.cancel())


def run(session: Session, request: Request) -> Coroutine[Any, Any, Ending]:
    return _TaskRunner(session, request).run()
