"""The connections to a cluster. One that is replaced stays open until its last user has left."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import Generic, TypeVar

from .._core.terms import Route

C = TypeVar("C")


class Slot(Generic[C]):
    __slots__ = ("connection", "is_current", "pool", "route", "used_at", "users")

    def __init__(self, pool: Pool[C], route: Route, connection: C) -> None:
        self.pool, self.route, self.connection = pool, route, connection
        self.users: set[object] = set()
        self.used_at = monotonic()
        self.is_current = True  # until it is replaced


class Pool(Generic[C]):
    def __init__(self, connect: Callable[[Route], C], dispose: Callable[[C], None]) -> None:
        """`dispose` must not block: it is called from the transport's own callbacks."""
        self._connect, self._dispose = connect, dispose
        self._lock = threading.Lock()
        self._current: dict[Route, Slot[C]] = {}

    def acquire(self, user: object, route: Route) -> Slot[C]:
        with self._lock:
            slot = self._current.get(route)
            if slot is not None:
                slot.users.add(user)
                slot.used_at = monotonic()
                return slot
        fresh = Slot(self, route, self._connect(route))  # outside the lock, since it may read certificates
        with self._lock:
            slot = self._current.setdefault(route, fresh)
            slot.users.add(user)
        if slot is not fresh:
            self._dispose(fresh.connection)
        return slot

    def release(self, user: object, slot: Slot[C], *, replace: bool = False) -> None:
        """Safe to repeat."""
        with self._lock:
            if user not in slot.users:
                return
            slot.users.remove(user)
            if replace and slot.is_current:
                self._retire(slot.route)
            if slot.is_current or slot.users:
                return
        self._dispose(slot.connection)

    @contextlib.contextmanager
    def using(self, route: Route) -> Iterator[C]:
        slot = self.acquire(user := object(), route)
        try:
            yield slot.connection
        finally:
            self.release(user, slot)

    def slots(self, route: Route) -> list[Slot[C]]:
        """The present connections of one route, whichever socket they keep to."""
        with self._lock:
            return [slot for key, slot in self._current.items() if _is_on(key, route)]

    def replace(self, route: Route | None = None, *, but: Sequence[Route] = ()) -> None:
        """Stop using the present connections of one route, or of all."""
        with self._lock:
            keys = [key for key in self._current if route is None or _is_on(key, route)]
            keys = [key for key in keys if not any(_is_on(key, kept) for kept in but)]
            unused = [slot for key in keys if not (slot := self._retire(key)).users]
        for slot in unused:
            self._dispose(slot.connection)

    def _retire(self, route: Route) -> Slot[C]:
        self._current[route].is_current = False
        return self._current.pop(route)


def _is_on(route: Route, other: Route) -> bool:
    return (route.address, route.number, route.priority) == (other.address, other.number, other.priority)
