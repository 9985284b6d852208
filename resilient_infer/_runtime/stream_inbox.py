"""The responses that a stream's caller has yet to take. While there are too many, the wire is not read."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from .._records import Reason
from .stream_order import Delivery

MAX_UNREAD = 4 << 20  # bytes; about what gRPC's own flow control lets through to a client that does not read
OVERHEAD = 1 << 10  # what a response takes in memory beyond its bytes on the wire


class Inbox:
    """One thread at a time may put, and one may take. `changed` wakes whoever waits, and must not block."""

    def __init__(self, changed: Callable[[], object]) -> None:
        self._changed = changed
        self._deliveries: deque[Delivery] = deque()
        self._put = self._taken = 0
        self._is_dropped = False
        self.end: Delivery | None = None

    def put(self, delivery: Delivery) -> None:
        if delivery.context is None:
            self.end = delivery
        elif not self._is_dropped:
            self._put += _weight(delivery)
            self._deliveries.append(delivery)
        self._changed()

    def take(self) -> Delivery | None:
        """The end comes last, and for good. As in gRPC, a cancel discards what was not taken."""
        end = self.end  # first, since responses come before it
        if not self._deliveries or (end and end.failure and end.failure.reason is Reason.CANCELLED):
            return end
        delivery = self._deliveries.popleft()
        self._taken += _weight(delivery)
        self._changed()
        return delivery

    def has_news(self) -> bool:
        return bool(self._deliveries) or self.end is not None

    def has_room(self) -> bool:
        return self._put - self._taken < MAX_UNREAD or self._is_dropped or self.end is not None

    def drop(self) -> None:
        """Nobody is left to take anything, so the requests run to their ends unheard."""
        self._is_dropped = True
        self._changed()


def _weight(delivery: Delivery) -> int:
    return OVERHEAD + delivery.item.size if delivery.item is not None and delivery.item.size else 0
