"""One call, from its first attempt to its ending. Source: the state machines of h11, which do no I/O either.

A driver loops: `advance`, send the attempt that it returns, and otherwise sleep until `wake_at`, a `Wake` or the end of
an attempt, which goes to `Cluster.report`. It stops once `ending` is set.

This class keeps the books. Its subclasses decide where attempts go.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import replace
from math import inf, log2
from typing import Any

from .._records import Attempt as AttemptRecord, AttemptKind, Outcome, Reason
from ..policy import Policy
from .cluster import Cluster
from .effects import CountFailure
from .endpoints import Attempt, Candidate
from .events import CallFailed, Resent
from .terms import WITHDRAWN, CallSpec, Ending, Kind, Verdict

MAX_HISTORY = 64  # a long wait makes a free attempt every second or so; the first and last halves are kept

_OF_OVERLOAD = (Outcome.BUSY, Outcome.DEADLINE)
_CALLERS_OWN = (Reason.CALLER_ERROR, *WITHDRAWN)


class Call(ABC):
    owner: Any = None  # the driver's own
    ending: Ending | None = None
    # Timed calls share a limit if their sizes are alike and their timeouts are within a factor of two. So urgent calls
    # do not hold up patient ones, nor large calls small ones. None for a call that is under no such limit.
    limit_class: Hashable = None
    source = Ending(None, None)  # who gave the output of a stream, as if the call had ended with the first of it
    _clock_stopped_at = inf
    _is_counted = True  # whether its failure is one that the caller sees

    def __init__(self, cluster: Cluster, spec: CallSpec, policy: Policy, deadline: float, now: float) -> None:
        self.cluster, self.spec, self.policy = cluster, spec, policy
        self.began, self.deadline, self.wake_at = now, deadline, deadline
        self.model = cluster.models.get((spec.model, spec.version)) or cluster.add_model(spec.model, spec.version)
        latency = self.model.call_began(spec.size)
        if not cluster.is_ticking:
            cluster.resume(now)
        self.live: list[Attempt] = []
        self.history: list[AttemptRecord] = []  # of the attempts that failed
        self.latency = latency if spec.kind is Kind.INFER or spec.kind is Kind.GENERATE else None
        self.timeout = timeout = spec.reply_limit if deadline == inf else deadline - now
        if self.latency is not None and 0 < timeout < inf:
            self.limit_class = (latency, round(log2(timeout)))
        self.runs_model = self.latency is not None or spec.kind is Kind.STREAM
        if self.runs_model:
            self.resendable = spec.is_idempotent(policy)
        else:
            self.resendable = bool(spec.idempotent) if spec.kind is Kind.REQUEST else spec.kind is not Kind.CONTROL

    @property
    def is_waiting(self) -> bool:
        return self in self.cluster.waiters.calls

    @property
    def may_copy(self) -> bool:
        """Whether it is worth being ready to send a second attempt while the first is live."""
        return self.resendable and self.cluster.membership.has_peers

    def advance(self, now: float) -> Attempt | None:
        """The attempt to send now, if any."""
        if self.ending is not None:
            return None
        if self._clock_stopped_at < inf:
            stopped_for, self._clock_stopped_at = now - self._clock_stopped_at, inf
            self.began, self.deadline = self.began + stopped_for, self.deadline + stopped_for
        if now >= self.deadline:
            self.expire(now)
            return None
        self.wake_at = self.deadline
        if now < (stale_until := self.cluster.lookups.stale_until) and now - self.began < self.deadline - now:
            # Half of its time at most is spent on waiting for a fresh list of addresses.
            self._wake_by(min(stale_until, (self.began + self.deadline) / 2 + 1e-6))
            self.cluster.waiters.join(self, self.model, "a lookup")
            return None
        return self._decide(now)

    def commit(self, attempt: Attempt, now: float) -> bool:
        """Output of this attempt is about to be delivered, so it wins and is not repeated. False if it is too late."""
        if attempt.call is not self or attempt.aborted:
            return False
        if not attempt.is_committed:
            attempt.mark_committed()
            self._note_source(attempt, now)
            self._drop_all_but(attempt, now)
            self.cluster.waiters.leave(self)
        return True

    def deliver(self, attempt: Attempt, now: float) -> bool:
        """Like `commit`, for output that another attempt could go on from. Only some calls make use of that."""
        return self.commit(attempt, now)

    def expire(self, now: float) -> None:
        if self.ending is None:
            # A call that was only waiting has a better explanation than its deadline.
            self._give_up(Reason.DEADLINE, None if self.live else self._last_cause(), now)

    def cancel(self, reason: Reason, now: float) -> bool:
        if self.ending is not None:
            return False
        self._give_up(reason, None, now)
        return True

    @abstractmethod
    def attempt_ended(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None: ...

    @abstractmethod
    def _decide(self, now: float) -> Attempt | None:
        """Sends an attempt, ends the call, or says what to wait for."""

    def _ended(self, winner: Attempt | None, now: float) -> None:  # noqa: B027
        """Releases what a subclass holds."""

    def _candidates(self) -> Sequence[Candidate]:
        return self.model.candidates_on(self.cluster.membership.members)

    def _send(self, candidate: Candidate, kind: AttemptKind, now: float) -> Attempt:
        cluster, wire = self.cluster, self.cluster.wire
        attempt = Attempt(
            self,
            candidate,
            cluster.membership.route_for(candidate.connection, self.spec.kind, self.resendable, now),
            kind,
            self.latency,
            self.spec.size,
            cluster.outliers.generation,
            now,
            runs_model=self.runs_model,
            resendable=self.resendable,
        )
        if self.policy.max_in_flight or wire.cancel_harms_server or wire.awaits_late_replies:
            server = cluster.prober.server_of(candidate.connection)
            attempt.spare(cluster.cancellation.grace(attempt, self.policy, server, has_deadline=self.deadline < inf))
        if cluster.waiters.calls:
            cluster.waiters.leave(self)
        if kind != "first":
            cluster.effects.append(Resent(cluster.target, self.model.label, attempt.route.address, kind))
        self.live.append(attempt)
        self.wake_at = now  # the next `advance` says when a copy is due
        return attempt

    def _stop_timing(self) -> None:
        self.latency = self.limit_class = None

    def _stop_clock(self, now: float) -> None:
        """The time until it is next advanced does not count against its timeout."""
        self._clock_stopped_at, self.wake_at = now, inf

    def _wake_by(self, when: float) -> None:
        self.wake_at = min(self.wake_at, when)

    def _join(self, awaited: Hashable, now: float, *, is_counted: bool = True) -> None:
        """Waits in the line of calls that await the same thing. `is_counted` is towards the policy's `max_waiters`."""
        waiters, is_counted = self.cluster.waiters, is_counted and self.spec.bulk is None
        if is_counted and len(waiters.counted) >= self.policy.max_waiters and not (self.is_waiting or self.live):
            self._give_up(Reason.TOO_MANY_WAITERS, None, now)
        else:
            waiters.join(self, self.model, awaited, is_counted=is_counted)

    def _record(self, attempt: Attempt, outcome: Outcome, now: float) -> None:
        self.live.remove(attempt)
        if outcome is Outcome.DEADLINE:
            attempt.record_miss(now)
        if len(self.history) >= MAX_HISTORY:
            del self.history[MAX_HISTORY // 2]
        self.history.append(_record_of(attempt, outcome, now))

    def _last_cause(self) -> object:
        """The failure to raise if the call ends without an answer."""
        breakers = [breaker for each in self._candidates() for breaker in (each.connection.breaker, each.breaker)]
        latest = max((each for each in breakers if each.reply), key=lambda each: each.generation, default=None)
        return self.cluster.lookups.failure if latest is None else latest.reply

    def _drop_all_but(self, winner: Attempt | None, now: float) -> None:
        for loser in self.live:
            if loser is not winner:
                self.cluster.cancellation.lost_race(loser, self.policy, now)
        self.live = [] if winner is None else [winner]

    def _answer(self, winner: Attempt | None, reply: object, now: float) -> None:
        ending = Ending(None, reply) if winner is None else self._answered_by(winner, reply, now)
        if winner is None or len(self.live) > 1:
            self._drop_all_but(winner, now)
        self._end(ending, winner, now)

    def _note_source(self, attempt: Attempt, now: float) -> None:
        self.source = self._answered_by(attempt, None, now)

    def _answered_by(self, winner: Attempt, reply: object, now: float) -> Ending:
        others: tuple[AttemptRecord, ...] = ()
        if self.history or len(self.live) > 1:
            losers = (each for each in self.live if each is not winner)
            others = (*self.history, *(_record_of(each, Outcome.CANCELLED, now) for each in losers))
        route = winner.route
        return Ending(None, reply, (), route.address, now - winner.started, False, winner.kind, others, route.priority)

    def _give_up(self, reason: Reason, reply: object, now: float) -> None:
        is_cancelled = reason is not Reason.DEADLINE
        for attempt in list(self.live):
            self._record(attempt, Outcome.CANCELLED if is_cancelled else Outcome.DEADLINE, now)
            if self.spec.bulk is not None and self.spec.bulk.has_failed:
                self.cluster.cancellation.spare_as_loser(attempt, self.policy)
            self.cluster.cancellation.call_gave_up(attempt, now, is_cancelled=is_cancelled)
        attempts = tuple(self.history)
        self.cluster.effects.append(CallFailed(self.cluster.target, self.model.label, reason, attempts))
        if self._is_counted and reason not in _CALLERS_OWN:
            self.cluster.effects.append(CountFailure(self.model.label, reason))
        self._end(Ending(reason, reply, attempts), None, now)

    def _end(self, ending: Ending, winner: Attempt | None, now: float) -> None:
        if self.history:
            ending = replace(ending, met_overload=any(each.outcome in _OF_OVERLOAD for each in self.history))
        self.ending, self.wake_at = ending, inf
        self.live.clear()
        if self.cluster.waiters.calls:
            self.cluster.waiters.leave(self)
        self._ended(winner, now)
        self.model.call_ended(now, is_answered=winner is not None)


def _record_of(attempt: Attempt, outcome: Outcome, now: float) -> AttemptRecord:
    return AttemptRecord(attempt.route.address, attempt.kind, now - attempt.started, outcome)
