"""The addresses that a target has, and the nodes among which its calls are spread.

Those members are the listed replicas, or a subset of many, or the lanes to a single address.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from math import inf
from random import Random

from .affinity import Affinity
from .effects import Disconnect, Effect
from .health import Trouble
from .lanes import LIFETIME, Lanes
from .ledger import Ledger
from .state import IDLE_AFTER, Model, Node, Peer, Standing, latest
from .subset import LEAST, Subset
from .terms import CallSpec, Front, Kind, Route, Wire

# Behind a balancer a failed probe may have met another server, so home is not given up at the first.
HOME_GRACE = 3.0
WARY_FOR = 60.0  # after a setback; about as long as a balancer can take to drop a server


class Roster:
    def __init__(
        self, front: Front, wire: Wire, effects: list[Effect], ledger: Ledger, affinity: Affinity, random: Random
    ) -> None:
        self._front, self._wire, self._effects = front, wire, effects
        self._ledger, self._affinity, self._random = ledger, affinity, random
        self._subset = Subset(random)
        self._lane_numbers = itertools.count(1)
        self._listed: set[str] = set()
        self._home_out_since = self._home_due = inf
        self.addresses: Sequence[str] = ()
        self.leaving: Sequence[str] = ()
        self.nodes: dict[Route, Node] = {}  # members, and others while they have work
        self.members: list[Node] = []
        self.changes = 0
        self.lanes: Lanes | None = None
        self.has_inferred = False  # whether any call has been to run a model
        self.has_peers = False  # whether a second attempt can be expected to reach another server
        self.ever_answered = False
        self.setback_at = -inf

    # Membership

    def set(self, addresses: Sequence[str], leaving: Sequence[str] = ()) -> None:
        if not addresses:
            addresses, leaving = leaving, ()
        if {*addresses} == {*self.addresses} and {*leaving} == {*self.leaving}:
            return
        self.addresses, self.leaving = tuple(dict.fromkeys(addresses)), tuple(leaving[:LEAST])
        self._listed = {*addresses, *leaving}
        for node in self.nodes.values():
            node.is_listed = node.address in self._listed and not node.route.number
        former, self.lanes = self.lanes, None
        if former is not None:
            former.home.is_fronted = False
        is_declared = self._front is Front.BALANCER
        if addresses and (is_declared or (self._front is Front.POSSIBLE and len(self._listed) == 1)):
            home = former.home if former and former.home.is_listed else self.node(self.addresses[0])
            home.is_fronted = True
            self.lanes = Lanes(self.addresses, home, is_declared, self._wire, self._new_lane, self._random)
            home.forget_ailments()
        self._update_members()

    def _update_members(self) -> None:
        for node in self.members:
            node.is_member = False
        if self.lanes is not None:
            self.members = list(self.lanes.open)
        else:
            self.members = [self._draft(address) for address in self._subset.choose(self.addresses)]
        for node in self.members:
            node.is_member = True
        self.has_peers = self.lanes.is_declared if self.lanes else len(self.members) > 1
        self.changes += 1

    def _draft(self, address: str) -> Node:
        is_new = Route(address) not in self.nodes
        node = self.node(address)
        if is_new and self.ever_answered:
            node.health.start_ramp()
            self._ledger.owe_settings(node)
        return node

    def _new_lane(self, address: str, peer: Peer) -> Node:
        route = Route(address, next(self._lane_numbers))
        lane = self.nodes[route] = Node(route, peer)
        lane.is_fronted = True
        return lane

    def node(self, address: str) -> Node:
        """Behind one address, that is home."""
        if self.lanes is not None and address in self._listed:
            return self.lanes.home
        route = Route(address)
        node = self.nodes.get(route)
        if node is None:
            node = self.nodes[route] = Node(route, Peer())
            node.is_listed = address in self._listed
        node.used_at = inf  # the next tick puts the time to it
        return node

    def everyone(self) -> list[Node]:
        """Each server that can be told apart, for changes that must reach them all."""
        return [self.lanes.home] if self.lanes else [self.node(address) for address in self.addresses]

    def update(self, model: Model) -> None:
        if model.membership != self.changes:
            model.membership = self.changes
            model.standings = [node.standing(model) for node in self.members]

    def spread(self, model: Model, calls: int, now: float) -> None:
        """A call is about to choose among the members, of which there may be too few."""
        if self.lanes.widen(model, now) if self.lanes else calls > LEAST and self._subset.grow(calls):
            self._update_members()
            self.update(model)

    def reserves(self, model: Model) -> list[Standing]:
        """For a call that no member can serve."""
        if self.lanes is not None:  # a model may have been loaded there as part of an ensemble
            return [self.lanes.home.standing(model)] if self._ledger.holds_state else []
        return [self.node(address).standing(model) for address in self.leaving]

    def tick(self, calls: int, now: float, *, in_use: bool) -> None:
        for node in list(self.nodes.values()):
            node.used_at = min(node.used_at, now)
            if not self._is_needed(node) and now - max(node.answered_at, node.used_at) > IDLE_AFTER:
                del self.nodes[node.route]
                self._ledger.forget_node(node)
                self._effects.append(Disconnect(node.route))
        if not in_use:
            return
        if self.lanes is not None:
            self._tend_home(self.lanes.home, now)
            has_changed = self.lanes.tend(now, by_age=not self.is_only_managed)
        else:
            has_changed = self._subset.shrink(calls, now) or self._bench_one(now)
        if has_changed:
            self._update_members()

    @property
    def is_only_managed(self) -> bool:
        """Probably one server, asked for anything but inference. Triton has one thread for those calls and probes."""
        return not (self.has_peers or self.has_inferred)

    def _is_needed(self, node: Node) -> bool:
        if node.is_member or node.attempts or node.probing or node.is_home:
            return True
        if self.lanes is not None and self.lanes.is_successor(node):
            return True
        return node.is_listed and (node.is_fronted or self._ledger.is_restoring(node))

    def _bench_one(self, now: float) -> bool:
        """One at a time, so that an outage of the whole cluster is no storm of connections."""
        for node in self.members if self._subset.has_spares else ():
            ailing = (each.model for each in latest(node.ailing))
            if node.health.trouble or any(model.was_seen and model.is_wanted(now) for model in ailing):
                self._subset.bench(node.address)
                return True
        return False

    # One address

    def home_for(self, spec: CallSpec) -> Node | None:
        """Home, if this call has to go there."""
        if self.lanes is None:
            return None
        ledger = self._ledger
        needs_home = spec.sequence is not None or spec.at_home or spec.kind is Kind.CONTROL or spec.subject
        if needs_home or (ledger.entries and (spec.kind is Kind.QUERY or ledger.is_ours(spec.model))):
            return self.lanes.home
        return None

    def keeper(self, node: Node) -> Node:
        """The node through which this one's server is given state."""
        return self.lanes.home if self.lanes and node.is_fronted else node

    def route(self, node: Node, spec: CallSpec, resendable: bool, now: float) -> Route:
        lanes = self.lanes
        if lanes is None or not self._wire.pools_sockets:
            return node.route
        if node is not lanes.home:
            must_vet = not resendable or now - self.setback_at < WARY_FOR
            return node.route if spec.kind is Kind.CHECK else lanes.route_to(node, must_vet=must_vet)
        seat = 0
        if spec.sequence is not None:
            key = (spec.model, spec.sequence.id)
            seat = self._affinity.seat(key, wants_first=self._ledger.holds_state, shares_first=self.is_serial)
        return Route(node.address, 0, seat, must_vet=spec.kind is not Kind.CHECK)

    @property
    def is_serial(self) -> bool:
        """Whether home takes one call at a time, since a second socket would lead away from its state."""
        return self._front is Front.BALANCER and self._wire.pools_sockets and self._ledger.holds_state

    def kept_route(self) -> Route | None:
        """The connection that must stay open, since another may reach another server."""
        has_state = self.lanes is not None and (self._ledger.holds_state or len(self._affinity))
        return self.lanes.home.route if self.lanes and has_state else None

    def disconnect(self, node: Node, trouble: Trouble) -> None:
        """A node could not be reached, or has been silent."""
        if not node.is_fronted or (trouble is Trouble.UNREACHABLE and not self._wire.pools_sockets):
            self._effects.append(Disconnect(node.route))
        elif trouble is Trouble.UNREACHABLE:
            # The server may be waiting for our old sockets to close. A silent lane is replaced instead.
            kept = self.kept_route()
            lanes = [each for each in self.nodes.values() if each.is_fronted] if not node.route.number else [node]
            self._effects.extend(Disconnect(each.route) for each in lanes if each.route != kept)

    def _tend_home(self, home: Node, now: float) -> None:
        is_out = home.health.state(now) == "out"
        self._home_out_since = min(self._home_out_since, now) if is_out else inf
        self._home_due = min(self._home_due, now + LIFETIME[1])
        is_old = now >= self._home_due and not (home.attempts or self.kept_route())
        if is_old or now - self._home_out_since >= HOME_GRACE:
            self._home_out_since = self._home_due = inf
            self._effects.append(Disconnect(home.route))
