"""Membership for a primary and its standbys, and which of them takes each model's calls.

Source: gRPC's priority policy (gRFC A56), which also starts a standby only when those before it have failed.

Each part has a membership of its own. A standby is dormant until a call needs it: it is looked up, but it has no
members here, so nothing connects to it or probes it.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import inf
from random import Random

from .breaker import Cause
from .effects import Disconnect, Effect
from .endpoints import Candidate, Connection, Model
from .events import FailedOver
from .membership import Membership
from .outliers import STRIKES
from .terms import Kind, Route, Wire

# Calls stay on a standby until a better part has looked well for this long, so that one which keeps crashing does not
# pull them back and forth. With a probe's delay, a part that is really back has its calls well within ten seconds.
HOLD_DOWN = 5.0
DORMANT_AFTER = HOLD_DOWN  # without a call; any sooner, and calls that are held down would find their standby gone


@dataclass(slots=True)
class _InUse:
    """Which part takes one model's calls."""

    priority: int = 0
    since: float = -inf
    held_until: float = -inf


class FailoverMembership(Membership):
    has_standbys = True

    def __init__(
        self,
        target: str,
        labels: Sequence[str],
        parts: Sequence[Membership],
        wire: Wire,
        effects: list[Effect],
        random: Random,
    ) -> None:
        super().__init__(wire, effects, random)
        self._target, self._labels, self._parts = target, labels, parts
        self._needed_at = [inf]  # for each part that is not dormant
        self._in_use: dict[Model, _InUse] = {}
        self.connections = ChainMap(*(part.connections for part in parts))
        self.has_peers, self.grew_at = True, -inf
        self.addresses, self.leaving, self.listed, self.members = (), (), set(), []
        for part in parts:
            part.on_change(self._gather)

    # Which part takes a call

    def narrow(self, model: Model, choices: Sequence[Candidate], has_faulted: bool, now: float) -> list[Candidate]:
        healthy = {each.connection.route.priority for each in choices if each.cause is None}
        if not healthy:
            self._mark_needed_up_to(len(self._parts), now)
            return []
        in_use = self._in_use.get(model) or self._in_use.setdefault(model, _InUse())
        first, last = self._span(model, in_use, choices, healthy, now)
        if has_faulted and all(_keeps_raising(each) for each in choices if each.connection.route.priority <= last):
            # Only an answer from elsewhere can show that the replicas are to blame, and not the requests.
            if not (later := [each for each in healthy if each > last]):
                return []
            first = last = min(later)
        self._mark_needed_up_to(last, now)
        return [each for each in choices if first <= each.connection.route.priority <= last]

    def _span(
        self, model: Model, in_use: _InUse, choices: Sequence[Candidate], healthy: set[int], now: float
    ) -> tuple[int, int]:
        """The first and the last part that a call may go to. Those before the last are ejected, and may get a trial."""
        if in_use.priority and in_use.priority in healthy:
            better = (each for each in choices if each.connection.route.priority < in_use.priority)
            if all("out" in (each.connection.breaker.state(now), each.breaker.state(now)) for each in better):
                in_use.held_until = now + HOLD_DOWN
            if now < in_use.held_until:
                return in_use.priority, in_use.priority
        best = min(healthy)
        if best > in_use.priority:
            self._move(model, in_use, best, now)
            in_use.held_until = now + HOLD_DOWN
        elif best < in_use.priority and any(
            each.succeeded_at > in_use.since for each in choices if each.connection.route.priority == best
        ):  # an endpoint that is new counts as healthy, so only an answer shows that its part is back
            self._move(model, in_use, best, now)
        return 0, best

    def _move(self, model: Model, in_use: _InUse, priority: int, now: float) -> None:
        in_use.priority, in_use.since, in_use.held_until = priority, now, -inf
        if model.name:
            self._effects.append(FailedOver(self._target, model.label, self._labels[priority], priority))

    def add_standby(self, now: float) -> bool:
        if len(self._needed_at) == len(self._parts):
            return False
        self._needed_at.append(now)
        self.grew_at = now
        self._gather()
        return True

    def mark_needed(self, connection: Connection, now: float) -> None:
        self._mark_needed_up_to(connection.route.priority, now)

    def _mark_needed_up_to(self, last: int, now: float) -> None:
        for priority in range(1, min(last + 1, len(self._needed_at))):
            self._needed_at[priority] = now

    def tick(self, calls: int, now: float) -> None:
        while now - self._needed_at[-1] > DORMANT_AFTER:
            self._needed_at.pop()
            self._gather()
            dormant = self._parts[len(self._needed_at)].connections.values()
            self._effects.extend(Disconnect(each.route) for each in dormant if not self._holds_state(each))
        for part in self.active_parts:
            part.tick(calls, now)

    def forget(self, model: Model) -> None:
        super().forget(model)
        self._in_use.pop(model, None)

    def _gather(self) -> None:
        active = self.active_parts
        self.members = [each for part in active for each in part.members]
        self.addresses = tuple(dict.fromkeys(each for part in active for each in part.addresses))
        self.leaving = tuple(each for part in active for each in part.leaving)
        self.listed = {each for part in self._parts for each in part.listed}

    # The rest is passed on to the parts

    @property
    def parts(self) -> Sequence[Membership]:
        return self._parts

    @property
    def active_parts(self) -> Sequence[Membership]:
        return self._parts[: len(self._needed_at)]

    @property
    def has_answered(self) -> bool:
        return any(part.has_answered for part in self._parts)

    @property
    def all_dedicated(self) -> Sequence[Connection]:
        return [each for part in self._parts for each in part.all_dedicated]

    def keep_while(self, holds_state: Callable[[Connection], bool]) -> None:
        super().keep_while(holds_state)
        for part in self._parts:
            part.keep_while(holds_state)

    def connection(self, address: str) -> Connection:
        listing = [part for part in self._parts if address in part.listed]
        knowing = (part for part in self._parts if address in part.endpoints)
        return (listing[0] if listing else next(knowing, self._parts[0])).connection(address)

    def candidates(self, model: Model, now: float) -> list[Candidate]:
        in_use, active = self._in_use.get(model), self.active_parts
        active[min(0 if in_use is None else in_use.priority, len(active) - 1)].candidates(model, now)  # it may grow
        return model.candidates_on(self.members)

    def route_for(self, connection: Connection, kind: Kind, resendable: bool, now: float) -> Route:
        return self._part_of(connection).route_for(connection, kind, resendable, now)

    def probe_route(self, connection: Connection) -> Route | None:
        return self._part_of(connection).probe_route(connection)

    def watched(self) -> Iterable[Connection]:
        for priority, part in enumerate(self._parts):
            yield from (each for each in part.watched() if priority < len(self._needed_at) or each.attempts)

    def represented_by(self, connection: Connection) -> Sequence[Connection]:
        return self._part_of(connection).represented_by(connection)

    def is_on_probation(self, connection: Connection) -> bool:
        return self._part_of(connection).is_on_probation(connection)

    def failed(self, connection: Connection, cause: Cause | None, now: float) -> None:
        self._part_of(connection).failed(connection, cause, now)

    def close_unused(self, now: float) -> None:
        for part in self._parts:
            part.close_unused(now)

    def _part_of(self, connection: Connection) -> Membership:
        return self._parts[connection.route.priority]


def _keeps_raising(candidate: Candidate) -> bool:
    return candidate.cause is not None or candidate.errors.count >= STRIKES
