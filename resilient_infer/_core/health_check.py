"""`is_server_ready` and its kin: ask each endpoint until one says yes, and never wait for an outage.

Source: the staggered attempts of Happy Eyeballs (RFC 8305).
"""

from __future__ import annotations

from .._records import Outcome, Reason
from . import balancer
from .balancer import History
from .call import Call
from .endpoints import Attempt, Connection
from .terms import Finding, Scope, Verdict

STAGGER = 0.25  # these calls take milliseconds, so the next endpoint is asked after this long


class HealthCheck(Call):
    """The protocol reads "yes" as a success, and "no" as a failure with `is_answer` set."""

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
            self._failure, self._is_rejected = reply, outcome is Outcome.CALLER_ERROR and not is_undelivered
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
        if not self.cluster.lookups.is_resolved:
            self.cluster.waiters.join(self, self.model, "a lookup")
            return None
        # A stuck attempt is waited for only if no other endpoint has given an answer.
        has_answer = self._no is not None or self._is_rejected
        pending = [each for each in self.live if not (each.is_stuck and has_answer)]
        leaving = self.cluster.membership.leaving
        unasked = [
            each
            for each in self._candidates()
            if each.connection not in self._asked and each.connection.route.address not in leaving
        ]
        if unasked and not self._is_rejected:
            if pending and now < (due := pending[-1].started + STAGGER):
                self._wake_by(due)
                return None
            best = balancer.choose(self.model, unasked, now, history=lambda _: History.UNTRIED, may_wait=False)
            assert best is not None
            self._asked |= {best.connection}
            return self._send(best, "retry" if self.history or self.live else "first", now)
        if pending:
            return None
        if self._no is not None:
            self._answer(None, self._no, now)
        else:
            self._give_up(self._reason, self._last_cause(), now)
        return None
