"""The connections to one address, which may be a balancer that ties each of them to a server.

Each lane is a node, judged like a replica. It is replaced when it is old, so that new servers get calls,
and sooner when its server is in trouble. A replaced lane finishes what it carries. All lanes may reach the
same server, so whatever leaves state behind uses one further connection: home.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf
from random import Random

from .health import Trouble
from .state import Model, Node, Peer, Standing, latest
from .terms import Route, Wire

# The least and the most lanes. A declared balancer has one for a hedge, and is likely to have more servers.
PLAIN, DECLARED = (1, 8), (2, 16)
SECOND_OPINIONS = 3  # lanes opened for a model that none of them serves; more would only slow a typo down
LIFETIME = (10.0, 20.0)  # new servers have their share well within an autoscaler's next decision
REPLACE_EVERY = 1.0  # for lanes in trouble, since they may all lead to the one server that there is
RETRY_AFTER = 2.0  # when a replacement did not answer
ERRORS_TO_REPLACE = 3  # in a row; fewer can be the fault of the requests


class Lanes:
    def __init__(
        self,
        addresses: Sequence[str],
        home: Node,
        is_declared: bool,
        wire: Wire,
        new_lane: Callable[[str, Peer], Node],
        random: Random,
    ) -> None:
        self.addresses, self.home, self.is_declared = addresses, home, is_declared
        self._wire, self._new_lane, self._random = wire, new_lane, random
        self._least, self._most = DECLARED if is_declared else PLAIN
        self._turn = random.randrange(len(addresses))
        self._due: dict[Node, float] = {}
        self._successors: dict[Node, Node] = {}
        self._all_needed_at = self._replaced_at = -inf
        self.open = [self._make() for _ in range(self._least)]
        for lane in self.open:
            lane.take_over_from(home)

    def _make(self) -> Node:
        self._turn += 1
        address = self.addresses[self._turn % len(self.addresses)]
        return self._new_lane(address, Peer() if self.is_declared else self.home.peer)

    def widen(self, model: Model, now: float) -> bool:
        """Open a lane if none is free for a call to this model. True if one was opened."""
        usable = idle = 0
        for standing in model.standings:
            if standing.trouble is None:
                usable += 1
                idle += not standing.node.attempts
        if idle > 1:
            return False
        self._all_needed_at = now
        if idle or len(self.open) >= (self._most if usable else SECOND_OPINIONS):
            return False
        if not usable and any(lane.health.trouble for lane in self.open):
            return False  # probes are trying new connections already
        lane = self._make()
        if not all(each.health.unlimited for each in self.open):
            lane.health.start_ramp()
        if not all(each.health.unlimited for each in model.standings):
            lane.standing(model).health.start_ramp()
        self.open.append(lane)
        return True

    def tend(self, now: float, *, by_age: bool) -> bool:
        """Replace and close lanes. True if the open ones have changed."""
        before = list(self.open)
        for lane in before:
            due = self._due.setdefault(lane, now + self._random.uniform(*LIFETIME))
            if lane in self._successors:
                self._follow_up(lane, now)
            elif now >= due and len(self.open) > self._least and now - self._all_needed_at > LIFETIME[0]:
                self._close(lane)
            elif now >= due and by_age and lane.health.state(now) != "out":
                self._replace(lane, now)
        if now - self._replaced_at >= REPLACE_EVERY:
            troubled = [lane for lane in self.open if lane not in self._successors and _is_troubled(lane, now)]
            if troubled:
                self._replaced_at = now
                self._replace(min(troubled, key=lambda lane: lane.route.number), now)
        return self.open != before

    def is_successor(self, node: Node) -> bool:
        return node in self._successors.values()

    def _replace(self, lane: Node, now: float) -> None:
        successor = self._make()
        if self._wire.pools_sockets:  # each new socket has to prove itself anyway
            self._swap(lane, successor, now)
        else:  # the old connection works, so it is kept until the new one has answered a probe
            successor.suspect, successor.replaces = True, lane.route
            self._successors[lane] = successor

    def _follow_up(self, lane: Node, now: float) -> None:
        successor = self._successors[lane]
        if successor.answered_at > -inf:
            self._swap(lane, self._successors.pop(lane), now)
        elif not (successor.suspect or successor.probing):
            del self._successors[lane]
            self._due[lane] = max(self._due[lane], now + RETRY_AFTER)

    def _swap(self, lane: Node, successor: Node, now: float) -> None:
        successor.take_over_from(lane, now)
        self._close(lane)
        self.open.append(successor)

    def _close(self, lane: Node) -> None:
        self.open.remove(lane)
        self._due.pop(lane, None)

    def route_to(self, lane: Node, *, must_vet: bool) -> Route:
        return Route(lane.address, lane.route.number, None, True) if must_vet or self.is_declared else lane.route


def _is_troubled(lane: Node, now: float) -> bool:
    """Whether another server would do better. A lane that cannot be reached connects anew by itself."""
    if lane.health.trouble is not None:
        return lane.health.trouble is Trouble.SILENT and lane.health.state(now) == "out"
    if lane.suspect or lane.probing:
        return False  # calls may be waiting for what the probe finds
    return any(_lets_calls_down(each, now) for each in (*latest(lane.ailing), *latest(lane.erring)))


def _lets_calls_down(standing: Standing, now: float) -> bool:
    model = standing.model
    if not (model.is_wanted(now) and model.was_seen):
        return False
    return standing.health.state(now) == "out" or standing.errors >= ERRORS_TO_REPLACE
