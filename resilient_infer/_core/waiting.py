"""Calls that have nowhere to go yet. Source: gRPC's wait-for-ready, with a bounded queue.

Calls that wait for the same thing form a line. A change wakes one call of the line, and that call wakes the next if
it gets through, so the work is linear in the number of waiters.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from .effects import Effect, Wake
from .endpoints import Caller, Model

# With thousands of models waiting, waking them all at each change would cost more than serving them. So a change
# wakes this many, in rotation, and each that gets through wakes two more.
MODELS_WOKEN = 256
LINES_OFFERED = 4  # a free slot goes to several lines, since the first may be unable to use that endpoint


class Slot(NamedTuple):
    """What a call awaits when its endpoints are well, but have all that they may be given."""

    cap: int | None
    at: object  # the connection that the call is tied to, if any
    model: Model | None  # None if all models share the slots
    limit_class: Hashable  # set while a limit holds calls of that class alone


_Key = tuple[Model, Hashable]


class _Line:
    """A call that is woken and cannot go on keeps its place."""

    def __init__(self) -> None:
        self.places: dict[Caller, int] = {}
        self._numbers = itertools.count()
        self._asleep: dict[int, Caller] = {}
        self._order: list[int] = []  # a heap of the places in `_asleep`, and of some that have been left

    def rest(self, call: Caller) -> None:
        place = self.places.setdefault(call, next(self._numbers))
        if place not in self._asleep:
            self._asleep[place] = call
            heapq.heappush(self._order, place)

    def remove(self, call: Caller) -> None:
        self._asleep.pop(self.places.pop(call), None)
        if len(self._order) > 2 * len(self.places):
            self._order = sorted(self._asleep)

    def wake_first(self, effects: list[Effect]) -> None:
        # Calls that were woken already are skipped, so that one which is slow to respond holds up no other.
        while self._order:
            if (call := self._asleep.pop(heapq.heappop(self._order), None)) is not None:
                effects.append(Wake(call))
                return


class Waiters:
    def __init__(self, effects: list[Effect]) -> None:
        self._effects = effects
        self._lines: OrderedDict[Model, dict[Hashable, _Line]] = OrderedDict()
        self._slot_lines: OrderedDict[_Key, _Line] = OrderedDict()  # the one that was last served is last
        self.calls: dict[Caller, _Key] = {}
        self.queued: Counter[Hashable] = Counter()  # how many calls await each `Slot`
        self.counted: set[Caller] = set()  # those that `Policy.max_waiters` bounds

    def models(self) -> Iterable[Model]:
        """Some of those that have waiting calls. Each gets its turn."""
        return itertools.islice(self._lines, MODELS_WOKEN)

    def join(self, call: Caller, model: Model, awaited: Hashable, *, is_counted: bool = True) -> None:
        """A call that was in this line already keeps its place."""
        key = (model, awaited)
        if self.calls.get(call) != key:
            self.leave(call)
            self.calls[call] = key
            line = self._lines.setdefault(model, {}).setdefault(awaited, _Line())
            if isinstance(awaited, Slot):
                self.queued[awaited] += 1
                self._slot_lines[key] = line
        self._lines[model][awaited].rest(call)
        (self.counted.add if is_counted else self.counted.discard)(call)

    def leave(self, call: Caller) -> None:
        key = self.calls.pop(call, None)
        if key is None:
            return
        self.counted.discard(call)
        model, awaited = key
        lines = self._lines[model]
        line = lines[awaited]
        line.remove(call)
        if isinstance(awaited, Slot):
            self.queued[awaited] -= 1
            if not self.queued[awaited]:
                del self.queued[awaited]
            self._lines.move_to_end(model)  # so that models take turns at an endpoint
            self._slot_lines.move_to_end(key)
        if line.places:
            line.wake_first(self._effects)
            return
        del lines[awaited]
        if not lines:
            del self._lines[model]
        if self._slot_lines.pop(key, None) is None and len(self._lines) > MODELS_WOKEN:
            self._wake_in_rotation(2)

    def wake(self, model: Model) -> None:
        if model in self._lines:
            for line in self._lines[model].values():
                line.wake_first(self._effects)

    def wake_all(self) -> None:
        self._wake_in_rotation(min(len(self._lines), MODELS_WOKEN))

    def offer_slot(self) -> None:
        for line in itertools.islice(self._slot_lines.values(), LINES_OFFERED):
            line.wake_first(self._effects)

    def _wake_in_rotation(self, count: int) -> None:
        for _ in range(count):
            model = next(iter(self._lines))
            self._lines.move_to_end(model)
            self.wake(model)
