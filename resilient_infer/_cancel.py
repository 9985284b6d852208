"""How one thread ends the calls of another."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator


class CancelToken:
    """Pass it as `cancel=` to any number of sync calls. Once fired it stays fired, and later calls send nothing."""

    def __init__(self) -> None:
        self._cancelled = False
        self._watchers: dict[object, Callable[[], object]] = {}

    @property
    def cancelled(self) -> bool:
        return self._cancelled

    def cancel(self) -> None:
        """End the calls that hold this token. Any thread may call it."""
        self._cancelled = True
        for watcher in self._watchers.copy().values():
            watcher()

    @contextlib.contextmanager
    def _watched_by(self, watcher: Callable[[], object]) -> Iterator[None]:
        """`watcher` may be called more than once, or never if the token has fired already. So check `cancelled` too."""
        key = object()
        self._watchers[key] = watcher
        try:
            yield
        finally:
            del self._watchers[key]
