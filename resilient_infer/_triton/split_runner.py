"""Makes the calls of a `Split`, from a thread or on asyncio."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from .._cancel import CancelToken
from .._core.terms import Ending
from .._protocols.triton_batches import Batch
from .._records import Reason
from .._runtime.request import Request
from .._runtime.session import Session
from .._runtime.tasks import TaskDriver, cancel_and_wait
from .._runtime.threads import ThreadDriver
from .._threads import elastic_pool
from .._transport.base import Reply
from .group import Group
from .splitting import Split


class SplitRunner:
    def __init__(self, session: Session, request: Request, batch: Batch) -> None:
        self._session, self._request, self._split = session, request, Split(session, request, batch)
        self._group: Group[range] = Group()

    def run(self, token: CancelToken | None = None) -> Ending:
        split, group = self._split, self._group
        with group.until_left(token):
            if split.is_sent_whole:  # as most calls are, which then cost no more than without splitting
                ((taken, request),) = split.requests()
                driver = ThreadDriver(self._session, request)
                group.add(taken, driver)
                group.put(taken, driver.run(token))
            while split.ending is None:
                for taken, request in split.requests():
                    group.start(taken, ThreadDriver(self._session, request))
                self._collect(None if split.ending is None else 0)
        return split.ending

    def start(self, done: Callable[[Ending], object]) -> None:
        """The first call starts on this thread, so that it keeps its place among the caller's others."""
        if not self._split.is_sent_whole:
            self._go_on(done)
            return
        ((taken, request),) = self._split.requests()

        def ended(ending: Ending) -> None:
            self._group.put(taken, ending)
            self._collect(0)
            self._go_on(done)

        driver = ThreadDriver(self._session, request)
        self._group.add(taken, driver)
        driver.start(ended)

    async def run_async(self) -> Ending:
        split = self._split
        if split.is_sent_whole:
            ((taken, request),) = split.requests()
            split.ended(taken, await TaskDriver(self._session, request).run())
        running: dict[asyncio.Task[Ending], range] = {}
        try:
            while split.ending is None:
                for taken, request in split.requests():
                    running[asyncio.create_task(TaskDriver(self._session, request).run())] = taken
                if split.ending is None:
                    ended, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                    for task in ended:
                        split.ended(running.pop(task), task.result())
        finally:
            await cancel_and_wait(running)
        return split.ending

    def cancel(self) -> bool:
        self._group.cancel()
        return self._split.ending is None

    def time_left(self) -> float | None:
        return self._split.time_left()

    def _collect(self, timeout: float | None) -> None:
        for taken, ending, _ in self._group.take(timeout):
            self._split.ended(taken, ending)

    def _go_on(self, done: Callable[[Ending], object]) -> None:
        """On a thread of its own, since cutting and joining take time, and the caller's plugin may block."""
        if self._split.ending is not None:
            done(self._split.ending)
            return
        try:
            elastic_pool.run(lambda: done(self._request.in_context(self._run_for_nobody)))
        except RuntimeError as error:  # no thread to be had
            done(_raised(error))

    def _run_for_nobody(self) -> Ending:
        try:
            return self.run()
        except Exception as error:  # such as a `MemoryError`; the caller must hear of it
            return _raised(error)


def _raised(error: Exception) -> Ending:
    return Ending(Reason.CALLER_ERROR, Reply("", raised=error))
