"""Which endpoint holds each sequence. Source: rendezvous hashing (Thaler and Ravishankar, 1998)."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

from ..._core.subset import LEAST
from ..._core.terms import Route

# Sequences that are never ended would pile up, and keep their connections open. A server drops an idle sequence after
# a second by default, and seldom after more than minutes. One that we forget too early is found again by its hash.
MAX_IDLE_SEQUENCES = 100_000
EXPIRES_AFTER = 3600.0

MAX_SOCKETS = 256  # each open sequence keeps one, where sockets may lead to different servers; further ones share

SequenceKey = tuple[str, int | str]


class Pin:
    """Where a sequence lives."""

    __slots__ = ("address", "is_confirmed", "is_lost", "last", "priority", "socket", "used_at")

    def __init__(self, *, is_lost: bool) -> None:
        self.address: str | None = None
        self.priority = 0  # of the part that has the address
        self.is_confirmed = False  # until then the address is only a guess
        self.is_lost = is_lost
        self.socket: int | None = None
        self.last: Any = None  # the newest step that has not ended
        self.used_at = 0.0

    def sent_to(self, route: Route) -> None:
        self.address, self.priority, self.is_lost = route.address, route.priority, False

    def confirm(self) -> None:
        self.is_confirmed = True

    def guessed_wrong(self) -> None:
        self.address = None

    def lose(self) -> None:
        self.is_lost = True

    def set_last(self, step: object) -> None:
        self.last = step


class Pins:
    def __init__(self) -> None:
        self.open: OrderedDict[SequenceKey, Pin] = OrderedDict()  # least recently used first
        # A lost sequence outlives its pin, since a server that still holds it would answer with a step missing.
        self._lost: OrderedDict[SequenceKey, None] = OrderedDict()
        self._sockets: dict[int, Pin] = {}

    def pin(self, key: SequenceKey, now: float) -> Pin:
        pin = self.open.get(key)
        if pin is None:
            pin = self.open[key] = Pin(is_lost=key in self._lost)
            self._lost.pop(key, None)
        pin.used_at = now
        self.open.move_to_end(key)
        return pin

    def socket(self, key: SequenceKey, *, wants_first: bool, shares_first: bool) -> int:
        """The socket for a sequence, where each may reach another server. The first leads to other state too."""
        pin = self.open[key]
        if pin.socket is None:
            free = (each for each in range(0 if wants_first else 1, MAX_SOCKETS) if each not in self._sockets)
            pin.socket = 0 if shares_first else next(free, 1 + _rank(key, "")[0] % (MAX_SOCKETS - 1))
            self._sockets.setdefault(pin.socket, pin)
        return pin.socket

    def forget(self, key: SequenceKey) -> None:
        pin = self.open.pop(key)
        if pin.socket is not None and self._sockets.get(pin.socket) is pin:
            del self._sockets[pin.socket]
        if pin.is_lost:
            self._lost[key] = None
            if len(self._lost) > MAX_IDLE_SEQUENCES:
                self._lost.popitem(last=False)

    def expire(self, now: float) -> None:
        excess, expired = len(self.open) - MAX_IDLE_SEQUENCES, list[SequenceKey]()
        for key, pin in self.open.items():
            if len(expired) >= excess and now - pin.used_at < EXPIRES_AFTER:
                break
            if pin.last is None:
                expired.append(key)
        for key in expired:
            self.forget(key)


def by_hash(key: SequenceKey, addresses: Sequence[str]) -> list[str]:
    """The best addresses, in an order that every process agrees on, so that a sequence can span processes."""
    return sorted(addresses, key=lambda address: _rank(key, address))[:LEAST]


def _rank(key: SequenceKey, address: str) -> bytes:
    return blake2b(repr((key, address)).encode(), digest_size=8).digest()
