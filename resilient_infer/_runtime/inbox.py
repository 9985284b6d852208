"""The items that a caller has yet to take. While there are too many, the wire is not read, so the sender waits."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Inbox(Generic[T]):
    """One thread at a time may put, and one may take."""

    def __init__(self, capacity: int, changed: Callable[[], object]) -> None:
        """`changed` wakes whoever waits for news or for room, and must not block."""
        self._capacity, self._changed = capacity, changed
        self._items: deque[tuple[T, int]] = deque()
        self._put = self._taken = 0  # two totals, so that each has one writer
        self._is_discarding = False
        self.end: T | None = None

    def put(self, item: T, weight: int = 1) -> None:
        if not self._is_discarding:
            self._put += weight
            self._items.append((item, weight))
            self._changed()

    def close(self, end: T, *, discard: bool) -> None:
        """`end` is taken after the last item, and as often as it is asked for."""
        self._is_discarding |= discard
        self.end = end
        self._changed()

    def discard(self) -> None:
        """Nobody is left to take anything, so the sender may run to its end unheard."""
        self._is_discarding = True
        self._changed()

    def take(self) -> T | None:
        """None if there is no news."""
        end = self.end  # read first, since every item is put before it
        if not self._items or self._is_discarding:
            return end
        item, weight = self._items.popleft()
        self._taken += weight
        self._changed()
        return item

    def has_news(self) -> bool:
        return self.end is not None or (bool(self._items) and not self._is_discarding)

    def has_room(self) -> bool:
        return self._put - self._taken < self._capacity or self._is_discarding or self.end is not None
