"""Which endpoints and connections exist: one connection to each listed address, or to a subset of many.

Source: the subchannel list of a gRPC load-balancing policy. A connection that is no longer a member finishes its calls.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, MutableMapping, Sequence
from math import inf
from random import Random

from .breaker import Cause
from .effects import Disconnect, Effect
from .endpoints import Backend, Candidate, Connection, Endpoint, Model
from .subset import LEAST, Subset
from .terms import Kind, Route, Wire

LINGER = 2.0  # an unused connection is closed after this long, which is before ticks stop
LEAVING_TIER = 1


class Membership:
    has_standbys = False
    grew_at = -inf  # when a standby was last made active

    def __init__(self, wire: Wire, effects: list[Effect], random: Random, priority: int = 0) -> None:
        self._wire, self._effects, self._random, self.priority = wire, effects, random, priority
        self._changed: Callable[[], None] = lambda: None
        self._subset = Subset(random)
        self._unused_since: dict[Connection, float] = {}
        self._holds_state: Callable[[Connection], bool] = lambda connection: False
        self._has_answered = False
        self.addresses: Sequence[str] = ()
        self.leaving: Sequence[str] = ()
        self.listed: set[str] = set()
        self.endpoints: dict[str, Endpoint] = {}
        self.connections: MutableMapping[Route, Connection] = {}  # the members, and others while they are in use
        self.members: list[Connection] = []  # in order of tier; a change makes a new list
        self.has_peers = False  # whether a second attempt can be expected to reach another server

    @property
    def has_answered(self) -> bool:
        """Whether any server of this cluster ever has."""
        return self._has_answered or any(each.liveness.answers for each in self.connections.values())

    @property
    def dedicated(self) -> Connection | None:
        """The connection for calls that leave state on a server, if the members may change servers."""
        return None

    @property
    def all_dedicated(self) -> Sequence[Connection]:
        """Such connections of all its parts."""
        return ()

    @property
    def parts(self) -> Sequence[Membership]:
        """Those of a primary and its standbys. A plain target is its own only part."""
        return (self,)

    @property
    def active_parts(self) -> Sequence[Membership]:
        """Without the standbys that no call has needed lately. `members` and `addresses` are those of these."""
        return (self,)

    def add_standby(self, now: float) -> bool:
        """Makes the next standby active. False if there is none."""
        return False

    def mark_needed(self, connection: Connection, now: float) -> None:
        """Keeps its part active."""

    def narrow(self, model: Model, choices: Sequence[Candidate], has_faulted: bool, now: float) -> list[Candidate]:
        """Those of the part that is to take a call. Empty if the call should try a further standby."""
        return list(choices)

    def on_change(self, changed: Callable[[], None]) -> None:
        self._changed = changed

    def keep_while(self, holds_state: Callable[[Connection], bool]) -> None:
        """A connection stays open for as long as `holds_state` says so."""
        self._holds_state = holds_state

    def set(self, addresses: Sequence[str], leaving: Sequence[str] = ()) -> None:
        if not addresses:
            addresses, leaving = leaving, ()
        if {*addresses} != {*self.addresses} or {*leaving} != {*self.leaving}:
            self.addresses, self.leaving = tuple(dict.fromkeys(addresses)), tuple(leaving[:LEAST])
            self.listed = {*addresses, *leaving}
            self._update_members()

    def connection(self, address: str) -> Connection:
        """The lasting connection to an address, whether or not it is a member."""
        route = Route(address, priority=self.priority)
        connection = self.connections.get(route) or self._add(route, Backend())
        self._unused_since.pop(connection, None)
        return connection

    def candidates(self, model: Model, now: float) -> list[Candidate]:
        """For a call that is about to choose. More members are added if the calls under way need them."""
        if (calls := model.cluster_usage.calls) > LEAST and self._subset.grow(calls, now):
            self._update_members()
        return model.candidates if model.members is self.members else model.candidates_on(self.members)

    def route_for(self, connection: Connection, kind: Kind, resendable: bool, now: float) -> Route:
        return connection.route

    def probe_route(self, connection: Connection) -> Route | None:
        """The route whose transport a probe must share. None if any transport reaches the same server."""
        return None

    def watched(self) -> Iterable[Connection]:
        """The connections that are worth probing."""
        return self.connections.values()

    def represented_by(self, connection: Connection) -> Sequence[Connection]:
        """The members that cannot be probed themselves, and for which this connection is."""
        return ()

    def is_on_probation(self, connection: Connection) -> bool:
        """Whether it has yet to carry calls, so that its failure says nothing about its endpoint."""
        return False

    def failed(self, connection: Connection, cause: Cause | None, now: float) -> None:
        """A connection, or a model on it, was ejected. With no cause, the connection broke."""
        if cause in (Cause.UNREACHABLE, Cause.SILENT):
            # A new transport tries at once, where the old one would back off or may be half dead.
            self._effects.append(Disconnect(connection.route))

    def tick(self, calls: int, now: float) -> None:
        if self._subset.shrink(calls, now) or self._swap_one_for_a_spare(now):
            self._update_members()

    def forget(self, model: Model) -> None:
        for connection in self.connections.values():
            connection.forget(model)

    def close_unused(self, now: float) -> None:
        self._has_answered = self.has_answered
        members = {*self.members}
        for connection in list(self.connections.values()):
            if connection in members or self._is_needed(connection):
                self._unused_since.pop(connection, None)
            elif now - self._unused_since.setdefault(connection, now) > LINGER:
                del self.connections[connection.route], self._unused_since[connection]
                self._effects.append(Disconnect(connection.route))
                if not any(each.endpoint is connection.endpoint for each in self.connections.values()):
                    del self.endpoints[connection.route.address]

    def _is_needed(self, connection: Connection) -> bool:
        return bool(connection.attempts) or self._holds_state(connection)

    def _add(self, route: Route, backend: Backend, *, probes_reach_server: bool = True) -> Connection:
        endpoint = self.endpoints.setdefault(route.address, Endpoint(route.address))
        connection = Connection(endpoint, backend, route, probes_reach_server=probes_reach_server)
        self.connections[route] = connection
        return connection

    def _update_members(self) -> None:
        self.members = self._choose_members()
        self.has_peers = len({each.backend for each in self.members if not each.tier}) > 1
        self._changed()

    def _choose_members(self) -> list[Connection]:
        is_running, members = self.has_answered, []
        for tier, addresses in ((0, self._subset.choose(self.addresses)), (LEAVING_TIER, self.leaving)):
            for address in addresses:
                is_new = Route(address, priority=self.priority) not in self.connections
                members.append(connection := self.connection(address))
                connection.set_tier(tier)
                if is_new and is_running:  # a server that has just started may be cold
                    connection.breaker.start_slowly()
        return members

    def _swap_one_for_a_spare(self, now: float) -> bool:
        """One at a time, so that an outage of the whole cluster is no storm of connections."""
        for connection in self.members if self._subset.has_spares else ():
            has_ejected_model = any(each.cause and each.model.was_seen for each in connection.latest_failing(now))
            if not connection.tier and (connection.breaker.cause or has_ejected_model):
                self._subset.move_to_back(connection.route.address)
                return True
        return False


NewMembership = Callable[[Wire, list[Effect], Random, int], Membership]
