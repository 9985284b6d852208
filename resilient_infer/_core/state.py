"""What is remembered about replicas, models and the attempts in flight."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from math import inf
from typing import TYPE_CHECKING, Any

from .._records import AttemptKind
from .budget import HedgeBudget, RetryBudget
from .health import PASSING, Health, Trouble
from .latency import Latency
from .limit import Limit
from .terms import Route, Server

if TYPE_CHECKING:
    from .call import Call


# Probes and lookups stop this long after the last call, so that a cluster can scale to zero.
IDLE_AFTER = 3.0
# Of a replica's models in trouble, a tick looks at this many, the latest to fail. Calls try the others.
GLANCE = 64


def note(standings: dict[Standing, None], standing: Standing) -> None:
    """Adds it, and sees that it is among the `latest`."""
    if len(standings) > GLANCE:
        standings.pop(standing, None)
    standings[standing] = None


def latest(standings: dict[Standing, None]) -> Iterable[Standing]:
    return standings if len(standings) <= GLANCE else reversed([*islice(reversed(standings), GLANCE)])


class Peer:
    """What may be one server. The lanes to a plain address share one; any other node has its own."""

    __slots__ = ("running",)

    def __init__(self) -> None:
        self.running = 0  # attempts that run a model


class Node:
    """One replica, or one lane to an address that may have several behind it."""

    def __init__(self, route: Route, peer: Peer) -> None:
        self.route, self.address, self.peer = route, route.address, peer
        self.is_member = False  # any other node only finishes what it holds, or takes calls that are tied to it
        self.is_listed = False
        self.is_fronted = False  # a lane, or their home
        self.replaces: Route | None = None
        self.used_at = -inf
        self.health = Health()
        self.server: Server | None = None
        self.attempts: dict[Attempt, None] = {}
        self.standings: dict[Model, Standing] = {}
        self.ailing: dict[Standing, None] = {}  # those of its standings that are in trouble
        self.erring: dict[Standing, None] = {}  # those whose last reply was an error
        self.latency: float | None = None
        self.replied_at = -inf  # to a call, where `answered_at` counts probes too
        self.answered_at = -inf
        self.reached_at = -inf  # when the latest request that it has answered was sent
        self.unanswered_since = inf  # when it was first asked something after its last answer
        self.silent_since = inf  # when the probe that it ignored was sent
        self.lost_at = -inf
        self.losses = 0  # of connections, with no reply to a call in between
        self.probing = False
        self.probed_at = -inf
        self.probe_pause = 0.0  # until the next probe, while it is in trouble
        self.suspect = False  # wants a probe at once
        self.awaited_until = -inf  # a roll call wants to hear from it
        self.in_doubt = False  # it lost a call, and no probe has looked into that yet
        self.is_home = False

    def standing(self, model: Model) -> Standing:
        standing = self.standings.get(model)
        if standing is None:
            standing = self.standings[model] = Standing(self, model)
        return standing

    def take_over_from(self, other: Node, now: float = -inf) -> None:
        """A new connection may well reach the same server, so it must not clear that server's record."""
        self.latency, self.replied_at = other.latency, other.replied_at
        if other.health.trouble is not Trouble.SILENT:
            self.health = other.health.copy()
        for theirs in other.ailing:
            if theirs.model.is_wanted(now):
                ours = self.standing(theirs.model)
                ours.health = theirs.health.copy()
                ours.missing_at, ours.unready_at = theirs.missing_at, theirs.unready_at
                self.ailing[ours] = None

    def forget_ailments(self) -> None:
        for standing in self.ailing:
            standing.health = Health()
        self.ailing.clear()


class Model:
    """One model and version, across the cluster. Calls that name no model share the one without a name."""

    def __init__(self, name: str, version: str, cursor: int) -> None:
        self.name, self.version = name, version
        self.label = f"{name}/{version}" if version else name
        self.standings: list[Standing] = []  # on the current members
        self.membership = -1  # the cluster's count of changes when `standings` was made
        self.latencies: dict[int, Latency] = {}
        self.limited_until = -inf  # on any replica
        self.front_limit = Limit()  # lanes come and go, so they share one
        self.retries = RetryBudget()
        self.hedges = HedgeBudget()
        self.calls = 0
        self.used_at = -inf
        self.was_seen = False  # a name that no replica has ever had is probably a typo
        self.cursor = cursor  # breaks ties between replicas in turn
        self.successes = 0
        self.typical_delay = self.typical_pace = 1.0
        self.outage_since: float | None = None
        self.outage_seen_at = -inf
        self.outage_reported = False

    def note_limit(self, limit: Limit) -> None:
        if limit.until > self.limited_until:
            self.limited_until = limit.until

    def is_wanted(self, now: float) -> bool:
        return self.calls > 0 or now - self.used_at < IDLE_AFTER


class Standing:
    """One model on one address."""

    def __init__(self, node: Node, model: Model) -> None:
        self.node, self.model = node, model
        self.health = Health()
        self.limit = model.front_limit if node.is_fronted else Limit()
        self.attempts: dict[Attempt, None] = {}  # oldest first
        self.has_had_model = node.is_fronted and model.was_seen
        self.missing_at = -inf  # when a probe last found the model neither there nor on its way
        self.unready_at = -inf  # when a probe last found it on its way
        self.replied_at = -inf
        self.blames = 0  # faults in a row that another replica did not repeat
        self.errors = 0  # error replies in a row, whoever was to blame
        self.erred_at = 0  # the model's count of successes at the last of them
        self.found_at = -inf  # when the model was last seen to be there
        # Averages relative to the model's usual latency; `pace` is per request that was in line.
        self.delay = self.pace = 1.0
        self.measured_at = -1  # the model's count of successes at the last sample

    @property
    def trouble(self) -> Trouble | None:
        return self.node.health.trouble or self.health.trouble

    @property
    def is_worth_waiting_for(self) -> bool:
        return self.trouble is None or self.trouble in PASSING

    def is_out(self, now: float) -> bool:
        return "out" in (self.node.health.state(now), self.health.state(now))

    def has_room(self, now: float) -> bool:
        return self.node.health.has_room(now) and self.health.has_room(now)


class Attempt:
    """One request on its way to one replica. It is counted from `Cluster.begin` to `Cluster.finish`."""

    __slots__ = (
        "aborted",
        "ahead",
        "call",
        "ends_on_cancel",
        "expires",
        "finished",
        "handle",
        "is_sending",
        "is_trial",
        "kind",
        "latency",
        "node",
        "resendable",
        "route",
        "runs_model",
        "spared_for",
        "standing",
        "started",
        "stuck",
        "watch",
    )

    def __init__(self, call: Call, standing: Standing, kind: AttemptKind, now: float) -> None:
        self.call: Call | None = call  # None once nobody waits for it
        self.standing, self.node = standing, standing.node
        self.route = standing.node.route
        self.kind = kind
        self.started = now
        self.latency = call.latency  # None unless it is timed
        self.runs_model = call.runs_model
        self.resendable = call.resendable
        self.ahead = len(standing.node.attempts)
        self.is_trial = (standing.node.health.trouble or standing.health.trouble) is not None
        self.is_sending = call.spec.size >= 1 << 20
        self.stuck = False  # presumed lost, though it may still answer
        self.spared_for = 0.0  # how long it runs on when its caller has gone
        self.ends_on_cancel = False  # it is spared only its deadline
        self.expires = inf
        self.finished = False
        self.aborted = False
        self.handle: Any = None  # the driver's own
        self.watch: Any = None  # telemetry's own
