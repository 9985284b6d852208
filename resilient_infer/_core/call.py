"""One call, from its first attempt to its ending.

A driver loops: `advance`, send the attempt that it returns, and otherwise sleep until `wake_at`, a
`Wake` or the end of an attempt, which goes to `Cluster.report`. It stops once `ending` is set.
This class keeps the books. Its subclasses decide where attempts go.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import inf
from typing import Any

from .._records import Attempt as AttemptRecord, AttemptKind, Outcome, Reason
from ..policy import Policy
from .cluster import Cluster
from .events import CallFailed, Resent
from .latency import Latency, size_class
from .state import Attempt, Standing
from .terms import CallSpec, Ending, Kind, Verdict

MAX_HISTORY = 64  # a long wait makes a free attempt every second or so; the first and last halves are kept


class Call(ABC):
    _began = inf
    is_waiting = False

    def __init__(self, cluster: Cluster, spec: CallSpec, policy: Policy, deadline: float) -> None:
        self.cluster, self.spec, self.policy, self.deadline = cluster, spec, policy, deadline
        self.model = model = cluster.model(spec.model, spec.version)
        self.owner: Any = None  # the driver's own
        self.wake_at = deadline
        self.ending: Ending | None = None
        self.live: list[Attempt] = []
        self.history: list[AttemptRecord] = []
        self.reply: object = None  # the failure to show if the call ends without an answer
        self.latency: Latency | None = None
        if spec.kind is Kind.INFER:
            size = size_class(spec.size)
            self.latency = model.latencies.get(size) or model.latencies.setdefault(size, Latency())
        self.runs_model = spec.kind in (Kind.INFER, Kind.STREAM)
        if self.runs_model:
            cluster.roster.has_inferred = True
            idempotent = policy.idempotent if spec.idempotent is None else spec.idempotent
            self.resendable = idempotent and spec.sequence is None and not spec.at_home
        else:
            self.resendable = spec.kind is not Kind.CONTROL
        cluster.call_began(model)

    @property
    def may_copy(self) -> bool:
        return self.resendable and self.cluster.roster.has_peers

    def advance(self, now: float) -> Attempt | None:
        """The attempt to send now, if any."""
        if self.ending is not None:
            return None
        if now >= self.deadline:
            self.expire(now)
            return None
        self.wake_at = self.deadline
        if now < self._began:
            self._began = now
        if self.model.membership != self.cluster.roster.changes:
            self.cluster.roster.update(self.model)
        return self._decide(now)

    def commit(self, attempt: Attempt, now: float) -> bool:
        raise NotImplementedError

    def expire(self, now: float) -> None:
        if self.ending is None:
            # A call that was only waiting has a better explanation than its deadline.
            self.give_up(Reason.DEADLINE, now, reply=None if self.live else self._last_cause())

    def cancel(self, reason: Reason, now: float) -> bool:
        if self.ending is not None:
            return False
        self.give_up(reason, now, reply=None)
        return True

    @abstractmethod
    def _decide(self, now: float) -> Attempt | None: ...

    @abstractmethod
    def attempt_ended(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None: ...

    @abstractmethod
    def attempt_written_off(self, attempt: Attempt, verdict: Verdict, now: float) -> None:
        """The cluster has aborted an attempt that it no longer expects to end."""

    def attempt_stuck(self, attempt: Attempt, now: float) -> None:
        attempt.stuck = True

    def _ended(self, winner: Attempt | None, reason: Reason | None, now: float) -> None:  # noqa: B027
        """Release what a subclass holds."""

    def _send(self, standing: Standing, kind: AttemptKind, now: float) -> Attempt:
        cluster = self.cluster
        attempt = Attempt(self, standing, kind, now)
        if standing.node.is_fronted:
            attempt.route = cluster.roster.route(standing.node, self.spec, self.resendable, now)
        if self.policy.max_in_flight or cluster.wire.cancel_harms_server:
            attempt.spared_for = cluster.reprieve(attempt, self.policy)
        if cluster.wire.hears_out_misses and self.deadline < inf and not attempt.spared_for:
            attempt.spared_for, attempt.ends_on_cancel = cluster.reprieve_for_miss(attempt, self.policy), True
        if self.is_waiting:
            cluster.waiters.leave(self)
        cluster.begin(attempt)
        self.live.append(attempt)
        if kind != "first":
            cluster.effects.append(Resent(cluster.target, self.model.label, standing.node.address, kind))
        return attempt

    def _record(self, attempt: Attempt, outcome: Outcome, now: float) -> None:
        self.live.remove(attempt)
        if attempt.latency is not None and outcome in (Outcome.DEADLINE, Outcome.BUSY):
            limit = attempt.standing.limit
            if outcome is Outcome.BUSY:
                limit.refused(now)
            else:
                limit.missed(attempt.started, max(now - self._began, 1e-6), attempt.latency.quickest, now)
            self.model.note_limit(limit)
        if len(self.history) >= MAX_HISTORY:
            del self.history[MAX_HISTORY // 2]
        self.history.append(AttemptRecord(attempt.node.address, attempt.kind, now - attempt.started, outcome))

    def _candidates(self) -> Sequence[Standing]:
        home = self.cluster.roster.home_for(self.spec)
        return self.model.standings if home is None else [home.standing(self.model)]

    def _last_cause(self) -> object:
        if self.reply is not None:
            return self.reply
        healths = [health for each in self._candidates() for health in (each.node.health, each.health)]
        latest = max((health for health in healths if health.reply), key=lambda h: h.since, default=None)
        return self.cluster.lookup_failure if latest is None else latest.reply

    def _answer(self, winner: Attempt | None, reply: object, now: float) -> None:
        for loser in self.live:
            if loser is not winner:
                self.cluster.drop_loser(loser, self.policy.cancel_losers, now)
        self.live.clear()
        ending = Ending(None, reply, (), winner.node.address, now - winner.started) if winner else Ending(None, reply)
        self._end(ending, winner, now)

    def give_up(self, reason: Reason, now: float, *, reply: object) -> None:
        outcome = Outcome.DEADLINE if reason is Reason.DEADLINE else Outcome.CANCELLED
        for attempt in list(self.live):
            self._record(attempt, outcome, now)
            if outcome is Outcome.CANCELLED and attempt.ends_on_cancel:
                self.cluster.abort(attempt, now)
            else:
                self.cluster.drop_unwanted(attempt, now)
        attempts = tuple(self.history)
        self.cluster.effects.append(CallFailed(self.cluster.target, self.model.label, reason, attempts))
        self._end(Ending(reason, reply, attempts), None, now)

    def _end(self, ending: Ending, winner: Attempt | None, now: float) -> None:
        self.ending, self.wake_at = ending, inf
        if self.is_waiting:
            self.cluster.waiters.leave(self)
        self._ended(winner, ending.reason, now)
        self.cluster.call_ended(self.model, now)
