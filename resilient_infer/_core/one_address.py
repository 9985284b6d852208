"""Membership for a target with one address, which may be a balancer that ties each connection to a server.

Source: gRPC's maximum connection age (gRFC A9), applied from the client's side.

Such an endpoint gets several connections, and the rest of the core judges each like any other. A connection is
replaced when it is old, so that new servers get calls, and sooner when its server is in trouble. Calls that leave
state behind need one server throughout, so they get a further connection, which is dedicated to them.
The rest of the core sees only the methods of `Membership`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from functools import partial
from math import inf
from random import Random

from .breaker import Cause
from .effects import Disconnect, Effect
from .endpoints import Backend, Candidate, Connection, Model
from .membership import LEAVING_TIER, Membership, NewMembership
from .terms import Kind, Route, Wire
from .weights import ERRORS_FORGIVEN

# The least and the most connections. A declared balancer has one for a hedge, and is likely to have more servers.
PLAIN, DECLARED = (1, 8), (2, 16)
SECOND_OPINIONS = 3  # connections opened for a model that none of them serves; more would only slow a typo down
LIFETIME = (10.0, 20.0)  # new servers then have their share well before an autoscaler's next decision
REPLACE_EVERY = 1.0  # for connections in trouble, since they may all lead to the only server there is
DEDICATED_GRACE = 3.0  # a failed probe may have met another server, so state is not given up at the first
VET_FOR = 60.0  # after a failure; about as long as a balancer can take to drop a server


class Front(Enum):
    """What stands at a target's address, if it has only one."""

    NONE = auto()  # the server itself
    POSSIBLE = auto()  # one server, or a balancer
    BALANCER = auto()  # the user has said that there are several servers behind it


def membership_for(front: Front, fixed: Sequence[str] | None) -> NewMembership:
    """`fixed` is the addresses of a target that lists them itself."""
    never_applies = front is Front.NONE or (front is Front.POSSIBLE and len(fixed or ()) > 1)
    return Membership if never_applies else partial(OneAddress, is_declared=front is Front.BALANCER)


class OneAddress(Membership):
    """While a name that is no declared balancer has several addresses, this behaves as its base class does."""

    def __init__(self, wire: Wire, effects: list[Effect], random: Random, priority: int, *, is_declared: bool) -> None:
        super().__init__(wire, effects, random, priority)
        self._is_declared = is_declared
        self._least, self._most = DECLARED if is_declared else PLAIN
        self._numbers = itertools.count(1)
        self._first_turn = random.randrange(1 << 16)  # among the addresses of a declared balancer
        self._dedicated: Connection | None = None
        self._open: list[Connection] = []
        self._expires: dict[Connection, float] = {}
        self._successors: dict[Connection, Connection] = {}
        self._all_needed_at = self._replaced_at = self._failed_at = -inf
        self._dedicated_out_since = inf

    @property
    def dedicated(self) -> Connection | None:
        return self._dedicated

    @property
    def all_dedicated(self) -> Sequence[Connection]:
        return () if self._dedicated is None else (self._dedicated,)

    def connection(self, address: str) -> Connection:
        return self._dedicated if self._dedicated and address in self.listed else super().connection(address)

    def candidates(self, model: Model, now: float) -> list[Candidate]:
        if self._dedicated is None:
            return super().candidates(model, now)
        candidates, healthy, idle = model.candidates_on(self.members), 0, 0
        for each in candidates:
            if each.breaker.cause is None and each.connection.breaker.cause is None:
                healthy += 1
                idle += not each.connection.attempts
        if idle <= 1:
            self._all_needed_at = now
        if idle or len(self._open) >= (self._most if healthy else SECOND_OPINIONS):
            return candidates
        if not healthy and any(each.breaker.cause for each in self._open):
            return candidates  # probes are trying new connections already
        added = self._connect()
        # It may reach the same server as the others, so it must not get around their slow start.
        if not all(each.breaker.is_unrestricted for each in self._open):
            added.breaker.start_slowly()
        if not all(each.breaker.is_unrestricted for each in candidates):
            added.candidate(model).breaker.start_slowly()
        self._open.append(added)
        self._update_members()
        return model.candidates_on(self.members)

    def route_for(self, connection: Connection, kind: Kind, resendable: bool, now: float) -> Route:
        """A balancer accepts a socket even if its server is gone, and a request on it would then count as lost."""
        route = connection.route
        if self._dedicated is None or not self._wire.pools_sockets:
            return route
        must_vet = kind is not Kind.CHECK  # a health method is its own test
        if connection is self._dedicated:
            return Route(route.address, route.number, 0, must_vet, route.priority)
        is_at_risk = self._is_declared or not resendable or now - self._failed_at < VET_FOR
        return Route(route.address, route.number, None, True, route.priority) if must_vet and is_at_risk else route

    def probe_route(self, connection: Connection) -> Route | None:
        replaced = (old for old, successor in self._successors.items() if successor is connection)
        return None if self._dedicated is None else next(replaced, connection).route

    def watched(self) -> Iterable[Connection]:
        if self._dedicated is None:
            return (each for each in self.connections.values() if each.attempts or not each.route.number)
        return (each for each in self.connections.values() if each in self._open or self._is_needed(each))

    def represented_by(self, connection: Connection) -> Sequence[Connection]:
        return list(self._open) if connection is self._dedicated and self._wire.pools_sockets else ()

    def is_on_probation(self, connection: Connection) -> bool:
        return connection in self._successors.values()

    def failed(self, connection: Connection, cause: Cause | None, now: float) -> None:
        self._failed_at = now
        if self._dedicated is None:
            super().failed(connection, cause, now)
        elif cause is Cause.UNREACHABLE and not self._wire.pools_sockets:
            self._effects.append(Disconnect(connection.route))
        elif cause is Cause.UNREACHABLE:
            # Probes of the dedicated connection stand for all. A stopping server may wait for our sockets to close.
            affected = self.connections.values() if connection is self._dedicated else [connection]
            self._effects.extend(Disconnect(each.route) for each in affected if not self._holds_state(each))

    def tick(self, calls: int, now: float) -> None:
        if self._dedicated is None:
            super().tick(calls, now)
            return
        self._renew_dedicated(self._dedicated, now)
        before = list(self._open)
        for connection in before:
            self._renew_by_age(connection, now)
        # A new connection to a balancer that is silent as a whole would only pass for healthy.
        is_silent = self._wire.pools_sockets and all(each.liveness.is_silent for each in (self._dedicated, *before))
        if now - self._replaced_at >= REPLACE_EVERY and not is_silent:
            troubled = [each for each in self._open if each not in self._successors and _is_in_trouble(each, now)]
            if troubled:
                self._replaced_at = now
                self._replace(troubled[0], now)
        if self._open != before:
            self._update_members()

    def _is_needed(self, connection: Connection) -> bool:
        return super()._is_needed(connection) or connection is self._dedicated or self.is_on_probation(connection)

    def _choose_members(self) -> list[Connection]:
        has_one_address = bool(self.addresses) and (self._is_declared or len(self.listed) == 1)
        if not has_one_address or (self._dedicated and self._dedicated.route.address not in self.listed):
            self._dedicated, self._open, self._expires, self._successors = None, [], {}, {}
        if not has_one_address:
            return super()._choose_members()
        if self._dedicated is None:
            self._dedicated = self.connection(self.addresses[0])
            self._dedicated.set_tier(LEAVING_TIER)
        for gone in [each for each in self._open if each.route.address not in self.listed]:
            self._close(gone)
        while len(self._open) < self._least:
            self._open.append(self._connect())
        return list(self._open)

    def _connect(self) -> Connection:
        assert self._dedicated is not None
        number = next(self._numbers)
        address = self.addresses[(self._first_turn + number) % len(self.addresses)]
        backend = Backend() if self._is_declared else self._dedicated.backend
        route = Route(address, number, priority=self.priority)
        return self._add(route, backend, probes_reach_server=not self._wire.pools_sockets)

    def _has_expired(self, connection: Connection, now: float) -> bool:
        if connection not in self._expires:
            self._expires[connection] = now + self._random.uniform(*LIFETIME)
        return now >= self._expires[connection]

    def _renew_by_age(self, connection: Connection, now: float) -> None:
        if (successor := self._successors.get(connection)) is not None:
            if successor.liveness.answers:
                self._swap(connection, successor, now)
            elif successor.liveness.failed_probes:
                del self._successors[connection]
                self._expires[connection] = max(self._expires.get(connection, now), now + 2 * REPLACE_EVERY)
        elif self._has_expired(connection, now):
            if len(self._open) > self._least and now - self._all_needed_at > LIFETIME[0]:
                self._close(connection)
            elif connection.has_run_model and connection.breaker.state(now) != "out":
                self._replace(connection, now)

    def _renew_dedicated(self, dedicated: Connection, now: float) -> None:
        is_out = dedicated.breaker.state(now) == "out"
        self._dedicated_out_since = min(self._dedicated_out_since, now) if is_out else inf
        is_free = self._has_expired(dedicated, now) and not (dedicated.attempts or self._holds_state(dedicated))
        if is_free or now - self._dedicated_out_since >= DEDICATED_GRACE:
            self._dedicated_out_since = inf
            del self._expires[dedicated]
            self._effects.append(Disconnect(dedicated.route))

    def _replace(self, connection: Connection, now: float) -> None:
        successor = self._connect()
        if self._wire.pools_sockets:  # its sockets are vetted one by one, as they are opened
            self._swap(connection, successor, now)
        else:  # the old connection may work, so it is kept until the new one has answered a probe
            successor.liveness.require_probe()
            self._successors[connection] = successor

    def _swap(self, connection: Connection, successor: Connection, now: float) -> None:
        successor.take_over_from(connection, now)
        self._close(connection)
        self._open.append(successor)

    def _close(self, connection: Connection) -> None:
        self._open.remove(connection)
        self._expires.pop(connection, None)
        self._successors.pop(connection, None)


def _is_in_trouble(connection: Connection, now: float) -> bool:
    """Whether another server would do better. A connection that cannot be reached connects anew by itself."""
    if connection.breaker.cause is not None:
        return connection.breaker.cause is not Cause.UNREACHABLE and connection.breaker.state(now) == "out"
    return any(
        each.model.was_seen and (each.breaker.state(now) == "out" or each.errors.count > ERRORS_FORGIVEN)
        for each in connection.latest_failing(now)
    )
