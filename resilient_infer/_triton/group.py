"""Calls that one thread starts, and then waits for together."""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from typing import Generic, Protocol, TypeVar

from .. import _forks, _signals
from .._cancel import CancelToken
from .._core.terms import Ending

K = TypeVar("K")


class Startable(Protocol):
    def start(self, done: Callable[[Ending], object]) -> None:
        """`done` is called exactly once, on any thread, and must not block."""

    def cancel(self) -> bool: ...


class Group(Generic[K]):
    """Each call has a key. Only `cancel` may be called from another thread."""

    def __init__(self) -> None:
        self._running: dict[K, Startable] = {}
        self._ended: queue.SimpleQueue[tuple[K, Ending, float]] = queue.SimpleQueue()
        self._generation = _forks.generation
        self.is_cancelled = False

    def start(self, key: K, runner: Startable) -> None:
        self.add(key, runner)
        runner.start(partial(self.put, key))

    def add(self, key: K, runner: Startable) -> None:
        """For a call that its owner runs, and whose ending it gives to `put`."""
        self._running[key] = runner
        if self.is_cancelled:
            runner.cancel()

    def put(self, key: K, ending: Ending) -> None:
        self._ended.put((key, ending, monotonic()))

    def take(self, timeout: float | None) -> Iterator[tuple[K, Ending, float]]:
        """The calls that have ended, and when. It waits for the first of them."""
        _forks.require_own(self._generation)
        while timeout != 0 or not self._ended.empty():
            try:
                ended = _signals.take(self._ended, timeout)
            except queue.Empty:
                return
            del self._running[ended[0]]
            yield ended
            timeout = 0

    def cancel(self) -> None:
        """Also the calls that are yet to start."""
        self.is_cancelled = True
        # The latest first, or each that ends would make room for one that has not been sent.
        for runner in reversed(self._running.copy().values()):
            runner.cancel()

    @contextlib.contextmanager
    def until_left(self, token: CancelToken | None) -> Iterator[None]:
        """Leaving the block cancels what is still running, and so does the token."""
        with contextlib.nullcontext() if token is None else token._watched_by(self.cancel):
            try:
                if token is not None and token.cancelled:
                    self.cancel()
                yield
            finally:
                self.cancel()
