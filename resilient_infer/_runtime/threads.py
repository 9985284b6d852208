"""The driver for threads. A call runs in its caller's thread, or in the background with a callback."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable
from functools import partial
from math import inf

from .. import _signals
from .._cancel import CancelToken
from .._core.state import Attempt
from .._core.terms import Ending
from .._transport.base import Cancel, Reply
from .request import Request
from .runner import CallRunner
from .session import Session
from .workers import Timer, scheduler


class _ThreadedRunner(CallRunner):
    def _send(self, attempt: Attempt) -> None:
        request, runtime, slot = self.request, self.runtime, None
        try:
            headers = self.headers_for(attempt)
            by_closing = attempt.blocking and runtime.transport.closes_to_cancel
            if by_closing and len(runtime.clients) > 1 and not attempt.is_brief:
                attempt.blocking = by_closing = False  # other clients would keep the connection open
            expendable = (
                by_closing
                and attempt.resendable
                and (attempt.route.number > 0 or len(runtime.cluster.roster.addresses) > 1)
            )
            slot = runtime.pool.acquire(attempt, attempt.route, expendable=expendable)
            if by_closing:
                attempt.handle = partial(runtime.pool.release, attempt, slot, replace=True)
            if attempt.aborted:
                runtime.pool.release(attempt, slot)
            elif attempt.blocking:
                offer = partial(keep_handle, attempt)
                self.report(
                    attempt, slot.connection.call(request.message, headers, self.time_limit(attempt), offer), slot
                )
            else:
                done = partial(self.report, attempt, slot=slot)
                keep_handle(attempt, slot.connection.start(request.message, headers, self.time_limit(attempt), done))
        except Exception as error:
            if slot is not None and slot.connection.is_torn:
                runtime.pool.release(attempt, slot, replace=True)
            self.report(attempt, Reply("", raised=error), slot)
        except BaseException:  # Ctrl-C
            if slot is not None and (attempt.blocking or attempt.handle is None):
                # A request that got under way without a handle can be ended only by closing its connection.
                runtime.pool.release(attempt, slot, replace=not attempt.blocking or slot.connection.is_torn)
            raise


def keep_handle(attempt: Attempt, cancel: Cancel) -> None:
    attempt.handle = cancel
    if attempt.aborted:
        cancel()
    if attempt.finished:
        attempt.handle = None


class _ForegroundRunner(_ThreadedRunner):
    def __init__(self, session: Session, request: Request) -> None:
        super().__init__(session, request)
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()

    def wake(self) -> None:
        self._wakes.put(None)

    def assist(self) -> None:
        scheduler.submit(self._send_copy)

    def _send_copy(self) -> None:
        if (attempt := self.advance()) is not None:
            self._send(attempt)
        self.wake()

    def run(self) -> Ending:
        try:
            attempt = self.begin(can_block=self.token is None)
            call = self.call
            while True:
                if attempt is not None:
                    self._send(attempt)
                elif call.ending is None:
                    with contextlib.suppress(queue.Empty):
                        _signals.take(self._wakes, self.time_left(call.wake_at))
                if call.ending is not None:
                    return call.ending
                attempt = self.advance()
        except BaseException:
            self.cancel()
            raise
        finally:
            self.close()


def run(session: Session, request: Request, cancel: CancelToken | None = None) -> Ending:
    runner = _ForegroundRunner(session, request)
    if cancel is None:
        return runner.run()
    with runner.cancelled_by(cancel):
        return runner.run()


class BackgroundRunner(_ThreadedRunner):
    """Calls `done` exactly once, on any thread. `done` must not block."""

    def __init__(self, session: Session, request: Request, done: Callable[[Ending], None]) -> None:
        super().__init__(session, request)
        self._done = [done]
        self._stepping = threading.Lock()
        self._timer: Timer | None = None

    def start(self) -> None:
        """Makes the first attempt in the caller's thread."""
        try:
            with self._stepping:
                self._drive(self.begin(can_block=False))
        except BaseException:
            self.cancel()
            raise
        self._finish_if_ended()

    def wake(self) -> None:
        if not self._finish_if_ended():
            scheduler.submit(self._step)

    def _step(self) -> None:
        with self._stepping:
            self._drive(self.advance())
        self._finish_if_ended()

    def _drive(self, attempt: Attempt | None) -> None:
        while attempt is not None:
            self._send(attempt)
            attempt = self.advance()
        self._clear_timer()
        if (wake_at := self.call.wake_at) < inf:
            self._timer = scheduler.submit(self._step, wake_at)

    def _clear_timer(self) -> None:
        if (timer := self._timer) is not None:
            scheduler.cancel(timer)

    def _finish_if_ended(self) -> bool:
        ending = self.call.ending
        if ending is None:
            return False
        self._clear_timer()
        try:
            done = self._done.pop()  # atomic, so one thread gets it
        except IndexError:
            return True
        self.close()
        done(ending)
        return True
