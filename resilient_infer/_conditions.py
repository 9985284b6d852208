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
        self._waiting: set[threading.Lock] = set()  # each is held until its thread is to wake

    def notify(self) -> None:
        """Waits for no lock, so a finaliser may call it."""
        for woken in self._waiting.copy():
            try:  # noqa: SIM105 (`suppress` would cost three more function calls for each item of a stream)
                woken.release()
            except RuntimeError:  # it has been woken already
                pass

    def wait_for(self, predicate: Predicate) -> None:
        if predicate():
            return
        woken, span = threading.Lock(), _signals.span() or -1
        woken.acquire()
        try:
            self._waiting.add(woken)
            while not predicate():
                woken.acquire(True, span)
        finally:
            self._waiting.discard(woken)


class TaskCondition:
    def __init__(self, on_loop: Callable[[Callable[[], None]], None]) -> None:
        """`on_loop` has a function run on the event loop, from any thread."""
        self._on_loop = on_loop
        self._waiting: dict[asyncio.Future[None], Predicate] = {}

    def notify(self) -> None:
        if self._waiting:
            self._on_loop(self._wake)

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
