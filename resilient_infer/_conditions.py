"""Waiting until something is true, for threads and for asyncio. `notify` may be called on any thread.

What is waited for is read without a lock, and must take none. Whoever changes it notifies afterwards.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable

from . import _signals

Predicate = Callable[[], bool]


class ThreadCondition:
    def __init__(self) -> None:
        self._condition = threading.Condition()  # its lock is re-entrant, so a finaliser may notify

    def notify(self) -> None:
        with self._condition:
            self._condition.notify_all()

    def wait_for(self, predicate: Predicate) -> None:
        if not predicate():
            with self._condition:
                while not predicate():
                    self._condition.wait(_signals.span())


class TaskCondition:
    def __init__(self, post: Callable[[Callable[[], None]], None]) -> None:
        """`post` schedules a function on the event loop, from any thread."""
        self._post = post
        self._waiting: dict[asyncio.Future[None], Predicate] = {}

    def notify(self) -> None:
        if any(predicate() for predicate in self._waiting.copy().values()):
            self._post(self._wake)

    def _wake(self) -> None:
        for woken, predicate in self._waiting.items():
            if not woken.done() and predicate():
                woken.set_result(None)

    async def wait_for(self, predicate: Predicate, timeout: float | None = None) -> bool:
        """False if the time ran out."""
        if predicate():
            return True
        woken = asyncio.get_running_loop().create_future()
        self._waiting[woken] = predicate
        try:
            if not predicate():  # another thread may have notified before there was anyone to wake
                await (woken if timeout is None else asyncio.wait([woken], timeout=timeout))
        finally:
            del self._waiting[woken]
        return predicate()


Condition = ThreadCondition | TaskCondition
