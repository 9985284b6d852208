"""What a cluster is made of, and the counts of what is in flight there.

    Endpoint -- has one or more -- Connection -- is taken to reach a -- Backend
        |                              |
    HostedModel                    Candidate -- Attempt
        '------- are per Model --------'

These classes decide nothing. They keep counts, and pass each result on to the mechanisms that they hold, such as
`Breaker` and `Latency`, which have modules of their own.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Sequence
from math import inf
from statistics import median_low
from typing import Any, Protocol

from .._records import AttemptKind
from .breaker import Breaker, Cause
from .budget import CAPACITY, FIRST_COPIES, MOST_WASTE, Budget
from .latency import Latency
from .limits import Limits, Ticket
from .liveness import Liveness
from .output import Output
from .terms import SHORTEST_DURATION, Finding, Route, Verdict
from .weights import Errors, Slowness, blend

# Probes and lookups stop this long after the last call, so that a fleet can scale to zero.
IDLE_AFTER = 3.0
# A tick looks at only this many of a connection's failing models, so that its cost is bounded. Calls try the others.
MODELS_A_TICK = 64
MEDIANS_EVERY = 16  # successes; finding the median endpoint costs a pass over them all
# The runtime reports when a request of this many bytes has been sent. A smaller one can fit in the socket's buffer,
# so the report would say little, and over gRPC it costs half a millisecond.
LARGE_REQUEST = 4 << 20


class Endpoint:
    """One address: a server, or a balancer."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.latency: float | None = None  # a moving average over all models
        # What users were told is out, and the breaker that took it out. The key is a model's label, or None for all.
        self.out: dict[str | None, Breaker] = {}
        self.hosted: dict[Model, HostedModel] = {}
        self.times_unreachable = 0  # after each, its server is taken to have restarted
        self.awaited = 0  # attempts that have yet to deliver anything

    def was_unreachable(self) -> None:
        self.times_unreachable += 1

    def went_out(self, label: str | None, breaker: Breaker) -> None:
        self.out[label] = breaker

    def came_back(self, label: str | None) -> None:
        del self.out[label]


class Backend:
    """The server that a connection is taken to reach. Connections that share one are no alternative to each other."""

    def __init__(self) -> None:
        self.running = 0  # attempts that run a model


class Connection:
    def __init__(self, endpoint: Endpoint, backend: Backend, route: Route, *, probes_reach_server: bool = True) -> None:
        """`probes_reach_server` is False where a probe may reach another server than the calls do."""
        self.endpoint, self.backend, self.route = endpoint, backend, route
        self.probes_reach_server = probes_reach_server
        self.tier = 0  # a connection is used only while no lower tier has a healthy one
        self.breaker = Breaker()
        self.liveness = Liveness()
        self.attempts: dict[Attempt, None] = {}  # oldest first
        self.candidates: dict[Model, Candidate] = {}
        self.failing: dict[Candidate, None] = {}  # those that are ejected, or whose last reply was an error
        self.has_run_model = False
        # What several models agree on is held against the whole connection.
        self.errors = Errors()
        self.blamed_models: set[Model] = set()  # since its last successful inference
        self._last_to_err: Model | None = None

    def candidate(self, model: Model) -> Candidate:
        candidate = self.candidates.get(model)
        if candidate is None:
            candidate = self.candidates[model] = Candidate(self, model)
        return candidate

    def latest_failing(self, now: float) -> list[Candidate]:
        latest = itertools.islice(reversed(self.failing), MODELS_A_TICK)
        return [each for each in latest if each.model.usage.is_recent(now)]

    def quiet_for(self, now: float) -> float:
        """For how long it has owed an answer, and given none."""
        asked_at = min(self.liveness.ignored_since, next((each.started for each in self.attempts), inf))
        return now - max(asked_at, self.liveness.answered_at)

    def set_tier(self, tier: int) -> None:
        self.tier = tier

    def take_over_from(self, other: Connection, now: float) -> None:
        """A new connection may well reach the same server, so it must not clear that server's record."""
        if other.breaker.cause is not Cause.SILENT:
            self.breaker = other.breaker
        for theirs in reversed(other.latest_failing(now)):
            if theirs.breaker.cause is not None:
                ours = self.candidate(theirs.model)
                ours.breaker, self.failing[ours] = theirs.breaker, None

    def forget(self, model: Model) -> None:
        if (candidate := self.candidates.pop(model, None)) is not None:
            self.failing.pop(candidate, None)
        self.blamed_models.discard(model)
        self.endpoint.hosted.pop(model, None)
        self.endpoint.out.pop(model.label, None)


class Usage:
    """The calls of one model, or of a whole cluster."""

    __slots__ = ("awaited", "calls", "ended_at", "rounds")

    def __init__(self) -> None:
        self.calls = 0  # under way
        self.awaited = 0  # as an endpoint's, and counted for a whole cluster alone
        self.ended_at = -inf
        self.rounds = 0.0  # successful inferences for each connection, which is the clock by which weights fade

    def is_recent(self, now: float) -> bool:
        return self.calls > 0 or now - self.ended_at < IDLE_AFTER


class Model:
    """One model and version, across the cluster. Calls that name no model share the one without a name."""

    def __init__(self, name: str, version: str, turn: int, shared: Usage) -> None:
        self.name, self.version = name, version
        self.label = f"{name}/{version}" if version else name
        self.turns = itertools.count(turn)  # the balancer breaks ties in turn
        self.retries = Budget(CAPACITY)
        self.all_copies, self.lost_copies = Budget(FIRST_COPIES), Budget(CAPACITY, MOST_WASTE)  # see `hedging`
        self.candidates: list[Candidate] = []  # on the connections that were members when it was last called
        self.usage, self.cluster_usage = Usage(), shared
        self.was_seen = False  # a name that no endpoint has ever had is probably a typo
        self.limited_until = -inf  # on any endpoint
        self.typical_delay = self.typical_pace = 1.0  # of the median candidate
        self.members: Sequence[Connection] = ()
        self._latencies: dict[int, Latency] = {}
        self._samples = 0

    def candidates_on(self, members: Sequence[Connection]) -> list[Candidate]:
        if members is not self.members:
            self.members, self.candidates = members, [each.candidate(self) for each in members]
        return self.candidates

    def call_began(self, size: int) -> Latency:
        """Returns the latency of such calls. Each size has its own, so that a large request is not taken for slow."""
        self.usage.calls += 1
        self.cluster_usage.calls += 1
        size_class = ((size | 1023).bit_length() + 1) // 2  # within a factor of four
        return self._latencies.get(size_class) or self._latencies.setdefault(size_class, Latency())

    def call_ended(self, now: float, *, is_answered: bool) -> None:
        self.usage.calls -= 1
        self.cluster_usage.calls -= 1
        self.usage.ended_at = self.cluster_usage.ended_at = now
        for budget in (self.retries, self.all_copies, self.lost_copies) if is_answered else ():
            if budget.tokens < CAPACITY:
                budget.deposit()

    def _find_typical(self, candidates: Iterable[Candidate]) -> None:
        if measured := [each.slowness for each in candidates if each.slowness.measured_at is not None]:
            self.typical_delay = median_low([each.delay for each in measured])
            self.typical_pace = median_low([each.pace for each in measured])


class HostedModel:
    """One model on one endpoint, over all its connections."""

    def __init__(self) -> None:
        self.limits = Limits()
        self.in_flight = 0  # timed inferences, abandoned ones too
        self.was_seen = False
        self.finding: Finding | None = None  # of the last probe
        self.found_at = self.refused_at = -inf
        self.denied_at = -inf  # when a probe last found the model not ready

    def found(self, finding: Finding, now: float) -> None:
        self.finding, self.found_at = finding, now
        if finding is Finding.NOT_READY:
            self.denied_at = now

    def refused(self, now: float) -> None:
        self.refused_at = now


class Candidate:
    """One model on one connection, which is what the balancer chooses among."""

    def __init__(self, connection: Connection, model: Model) -> None:
        self.connection, self.model = connection, model
        hosted = connection.endpoint.hosted
        self.hosted = hosted.get(model) or hosted.setdefault(model, HostedModel())
        self.breaker = Breaker()
        self.slowness, self.errors = Slowness(), Errors()
        self.attempts: dict[Attempt, None] = {}  # oldest first
        self.succeeded_at = -inf
        self.is_outrun = False  # since its last success, a copy has beaten an attempt here
        self.blames = 0  # faults in a row that another endpoint did not repeat

    @property
    def cause(self) -> Cause | None:
        """Why it is ejected, with its connection or by itself."""
        return self.connection.breaker.cause or self.breaker.cause

    def has_room(self, now: float) -> bool:
        return self.connection.breaker.has_room(now) and self.breaker.has_room(now)

    def mark_seen(self) -> None:
        self.hosted.was_seen = self.model.was_seen = True

    def mark_failing(self) -> None:
        failing = self.connection.failing
        failing.pop(self, None)  # so that it moves to the end
        failing[self] = None

    def mark_working(self) -> None:
        self.connection.failing.pop(self, None)

    def record_error(self) -> None:
        self.errors.record_error(self.model.usage.rounds)
        self.mark_failing()
        self.record_against_connection()

    def record_against_connection(self) -> None:
        """One model that fails again and again says nothing about the others, so only a change of model counts."""
        connection = self.connection
        if connection._last_to_err is not self.model:
            connection._last_to_err = self.model
            connection.errors.record_error(self.model.cluster_usage.rounds)

    def mark_outrun(self) -> None:
        self.is_outrun = True

    def record_blame(self) -> None:
        self.blames += 1
        self.connection.blamed_models.add(self.model)

    def forgive(self, now: float) -> None:
        """The server's process has been replaced."""
        self.blames, self.errors = 0, Errors()
        self.connection.blamed_models.discard(self.model)
        self.breaker.forgive(now)


class Caller(Protocol):
    """What the rest of the core needs of a `Call`."""

    owner: Any
    deadline: float
    timeout: float
    limit_class: Hashable
    wake_at: float

    def attempt_ended(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None: ...


class Attempt:
    """One request on its way to one endpoint. It counts as load from its creation until `finish`."""

    # Most attempts never change these, so they cost nothing to set up.
    is_stuck = is_committed = aborted = finished = False
    _is_awaited = True
    output: Output | None = None  # once it has given some that another attempt could go on from
    spared_for = 0.0  # how long it runs on when its caller has gone; 0 if it is cancelled then
    _ticket: Ticket | None = None
    handle: Any = None  # the driver's own
    watch: Any = None  # telemetry's own

    def __init__(
        self,
        call: Caller,
        candidate: Candidate,
        route: Route,
        kind: AttemptKind,
        latency: Latency | None,
        size: int,
        generation: int,
        now: float,
        *,
        runs_model: bool,
        resendable: bool,
    ) -> None:
        """`latency` is None for an attempt that is not timed."""
        self.call: Caller | None = call  # None once nobody waits for it
        self.candidate, self.route, self.kind, self.latency, self.size = candidate, route, kind, latency, size
        self.connection = connection = candidate.connection
        self.generation, self.started = generation, now
        self.runs_model, self.resendable = runs_model, resendable
        self.is_sending = size >= LARGE_REQUEST
        self.sent_at = inf if self.is_sending else now
        self.ahead = len(connection.attempts)
        self.is_trial = False
        if not (connection.breaker.is_unrestricted and candidate.breaker.is_unrestricted):
            self.is_trial = candidate.cause is not None
            connection.breaker.admit(self, now)
            candidate.breaker.admit(self, now)
        connection.attempts[self] = candidate.attempts[self] = None
        connection.endpoint.awaited += 1
        candidate.model.cluster_usage.awaited += 1
        if runs_model:
            connection.has_run_model = True
            connection.backend.running += 1
            candidate.hosted.in_flight += latency is not None
        if (limit_class := call.limit_class) is not None:
            self._ticket = candidate.hosted.limits.sent(self, limit_class, call.timeout, now)

    @property
    def usual(self) -> float | None:
        """How long such an attempt usually takes. None if it is not timed, or none has been yet."""
        return None if self.latency is None else self.latency.usual

    def spare(self, seconds: float) -> None:
        self.spared_for = seconds

    def keep_to_socket(self, socket: int) -> None:
        self.route = self.route._replace(socket=socket)

    def mark_sent(self, now: float) -> None:
        self.is_sending, self.sent_at = False, now

    def mark_stuck(self, is_stuck: bool) -> None:
        self.is_stuck = is_stuck

    def mark_committed(self) -> None:
        self.is_committed, self.resendable, self.is_stuck = True, False, False
        self._stop_awaiting()

    def mark_output(self, now: float) -> None:
        """Only the wait for the first is timed, since the rest takes as long as the answer is."""
        if self.output is None:
            self.candidate.hosted.in_flight -= self.latency is not None
            self.output, self.latency = Output(now - self.started, now), None
            self._stop_awaiting()
        self.output.arrived(now)
        self.is_stuck = False

    def mark_paused(self, is_paused: bool, now: float) -> None:
        """Its reply is not being read, because the caller has yet to take what came before."""
        if self.output is not None:
            self.output.pause(is_paused, now)

    def mark_aborted(self) -> None:
        self.aborted = True
        self.connection.liveness.ignored(self.started)

    def abandon(self) -> None:
        self.call = None

    def finish(self) -> None:
        connection, candidate = self.connection, self.candidate
        self.finished, self.call = True, None
        del connection.attempts[self], candidate.attempts[self]
        self._stop_awaiting()
        if self.runs_model:
            connection.backend.running -= 1
            candidate.hosted.in_flight -= self.latency is not None
        if self._ticket is not None:
            candidate.hosted.limits.finished(self, self._ticket)
        if connection.breaker.admitted or candidate.breaker.admitted:
            connection.breaker.release(self)
            candidate.breaker.release(self)

    def record_success(self, now: float, *, is_awaited: bool) -> None:
        """For an attempt that ran a model."""
        candidate, connection, model = self.candidate, self.connection, self.candidate.model
        candidate.succeeded_at, candidate.blames, candidate.is_outrun = now, 0, False
        share = 1 / (len(model.candidates) or 1)
        model.usage.rounds += share
        model.cluster_usage.rounds += share
        if candidate.errors.count:
            candidate.errors.record_success(model.usage.rounds)
        if connection.errors.count or connection.blamed_models:
            connection.errors.record_success(model.cluster_usage.rounds)
            connection.blamed_models.clear()
            connection._last_to_err = None
        if self.latency is not None:
            if is_awaited:
                hosted = candidate.hosted
                hosted.limits.answered(self._ticket, self.started, hosted.in_flight, self.latency, now)
                if now < model.limited_until:
                    self._note_limits()
            self.record_duration(now)

    def record_duration(self, now: float) -> None:
        assert self.latency is not None
        candidate, endpoint, model = self.candidate, self.connection.endpoint, self.candidate.model
        duration = (now - self.started) or SHORTEST_DURATION
        is_limited = now < model.limited_until and now < candidate.hosted.limits.active_until(self._ticket)
        self.latency.record(duration, is_queued=is_limited and candidate.hosted.in_flight > 0)
        endpoint.latency = blend(endpoint.latency or duration, duration)
        candidate.slowness.record(duration / (self.latency.usual or duration), self.ahead, model.usage.rounds)
        model._samples += 1
        if model._samples % MEDIANS_EVERY == 0:
            model._find_typical(model.candidates)

    def record_miss(self, now: float) -> None:
        if self.latency is not None and self._ticket is not None:
            self.candidate.hosted.limits.missed(self, self._ticket, self.started, self.latency, now)
            self._note_limits()

    def record_refusal(self, now: float, *, is_full: bool) -> None:
        if self.latency is not None:
            hosted = self.candidate.hosted
            hosted.limits.refusal_limit.refused(hosted.in_flight, self.latency, now, is_full=is_full)
            self._note_limits()

    def _stop_awaiting(self) -> None:
        self.connection.endpoint.awaited -= self._is_awaited
        self.candidate.model.cluster_usage.awaited -= self._is_awaited
        self._is_awaited = False

    def _note_limits(self) -> None:
        model = self.candidate.model
        model.limited_until = max(model.limited_until, self.candidate.hosted.limits.active_until(self._ticket))
