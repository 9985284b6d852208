"""`is_server_ready` and its kin: ask each endpoint until one says yes, and never wait for an outage.

Source: the staggered attempts of Happy Eyeballs (RFC 8305).
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from .._records import Outcome, Reason
from . import balancer
from .balancer import History
from .breaker import Cause
from .call import Call
from .endpoints import Attempt, Backend, Candidate, Connection
from .terms import Finding, Scope, Verdict

STAGGER = 0.25  # these calls take milliseconds, so the next endpoint is asked after this long
TIMEOUT = 4.0  # for a check that is given none: enough to get past a dozen frozen endpoints
# A server can say that a model is ready while its workers are dead, and only a call can show that they are back. A
# service that is not ready gets no calls, so failures are held against the server for only this long.
FAILURE_HOLDS = 10.0


class HealthCheck(Call):
    """The protocol reads "yes" as a success, and "no" as a failure with `is_answer` set."""

    _is_counted = False
    _asked: frozenset[Connection] = frozenset()
    _no: object = None
    _failure: object = None
    _is_rejected = False
    _reason = Reason.OUTAGE  # if no endpoint answers

    def attempt_ended(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        cluster, outcome = self.cluster, verdict.outcome
        is_undelivered = verdict.scope in (Scope.CONNECTION, Scope.ENDPOINT, Scope.PROCESS)
        if is_undelivered:
            cluster.learn(attempt, verdict, reply, now)
        elif outcome is Outcome.SUCCESS or verdict.is_answer:
            cluster.prober.reached(attempt.connection, attempt.generation, now)
        if outcome is Outcome.SUCCESS:
            cluster.prober.found(attempt.candidate, Finding.READY, now)
            cluster.waiters.wake_all()
            self._answer(attempt, reply, now)
            return
        self._record(attempt, outcome, now)
        if verdict.is_answer:
            self._no = reply
        elif not self._is_rejected:
            # Another server may accept our TLS settings, and another connection to the same one would not.
            may_differ = is_undelivered and cluster.membership.has_peers
            self._failure, self._is_rejected = reply, outcome is Outcome.CALLER_ERROR and not may_differ
            if outcome is Outcome.CALLER_ERROR:
                self._reason = Reason.CALLER_ERROR
            elif verdict.scope is Scope.PROCESS:
                self._reason = Reason.NO_DESCRIPTORS

    def expire(self, now: float) -> None:
        if self.ending is None and self._no is not None:
            self._answer(None, self._no, now)
        super().expire(now)

    def _last_cause(self) -> object:
        return super()._last_cause() if self._failure is None else self._failure

    def _decide(self, now: float) -> Attempt | None:
        membership = self.cluster.membership
        # A stuck attempt is waited for only if no other endpoint has given an answer.
        has_answer = self._no is not None or self._is_rejected
        pending = [each for each in self.live if not (each.is_stuck and has_answer)]
        unasked = self._unasked(now)
        if (unasked or len(membership.active_parts) < len(membership.parts)) and not self._is_rejected:
            # An endpoint that is only slow is no reason to wake a standby.
            is_stuck = all(each.is_stuck for each in pending)
            patience = STAGGER if unasked or is_stuck else min(TIMEOUT, self.timeout) / 2
            if pending and now < (due := pending[-1].started + patience):
                self._wake_by(due)
                return None
            while not unasked and membership.add_standby(now):
                unasked = self._unasked(now)
            if unasked:
                return self._ask_one_of(unasked, now)
        if not (self.cluster.lookups.is_resolved or self._is_rejected):
            self.cluster.waiters.join(self, self.model, "a lookup")
            return None
        if pending:
            return None
        if self._no is not None:
            self._answer(None, self._no, now)
        else:
            self._give_up(self._reason, self._last_cause(), now)
        return None

    def _unasked(self, now: float) -> list[Candidate]:
        candidates, leaving = self._candidates(), self.cluster.membership.leaving
        failing = _failing(candidates, now) if self.spec.heeds_failures else ()
        return [
            each
            for each in candidates
            if not (each.connection in self._asked or each.connection.route.address in leaving)
            and each.connection.backend not in failing
        ]

    def _ask_one_of(self, unasked: list[Candidate], now: float) -> Attempt:
        """A standby is asked only after every healthy endpoint before it."""
        last = min((each.connection.route.priority for each in unasked if each.cause is None), default=inf)
        allowed = [each for each in unasked if each.connection.route.priority <= last]
        best = balancer.choose(self.model, allowed, now, history=lambda _: History.UNTRIED, may_wait=False)
        assert best is not None
        self._asked |= {best.connection}
        self.cluster.membership.mark_needed(best.connection, now)
        return self._send(best, "retry" if self.history or self.live else "first", now)


def _failing(candidates: Sequence[Candidate], now: float) -> set[Backend]:
    """The servers that have failed the model lately, on any connection, and not answered a call since."""
    failed_at: dict[Backend, float] = {}
    for each in candidates:
        backend, when = each.connection.backend, each.breaker.ejected_at
        if when > failed_at.get(backend, now - FAILURE_HOLDS) and _hides_failure(each):
            failed_at[backend] = when
    working = {
        each.connection.backend
        for each in candidates
        if each.succeeded_at > failed_at.get(each.connection.backend, inf)
    }
    return failed_at.keys() - working


def _hides_failure(candidate: Candidate) -> bool:
    """A server that has itself said that the model is not ready, or not there, is believed when it says otherwise."""
    breaker = candidate.breaker
    if breaker.cause is Cause.NOT_READY:
        return candidate.hosted.denied_at < breaker.since
    return breaker.cause in (Cause.FAILING, Cause.WORKER_DIED)
