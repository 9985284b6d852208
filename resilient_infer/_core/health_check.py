"""`is_server_ready` and its kin: ask each replica until one says yes, and never wait for an outage."""

from __future__ import annotations

from .._records import Outcome, Reason
from . import picker
from .call import Call
from .state import Attempt, Node
from .terms import Finding, Verdict
from .waiting import Line

STAGGER = 0.25  # these calls take milliseconds, so the next replica is asked after this long


class HealthCheck(Call):
    """The protocol reads "yes" as SUCCESS, and "no" as NOT_READY with `is_answer` set."""

    _asked: frozenset[Node] = frozenset()
    _no: object = None
    _rejected = _met_bad_tls = False

    def attempt_ended(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        judge, outcome = self.cluster.judge, verdict.outcome
        if outcome in (Outcome.NOT_SENT, Outcome.LOST):
            judge.attempt_ended(attempt, verdict, reply, now)
        elif outcome in (Outcome.SUCCESS, Outcome.NOT_READY):
            judge.reachable(attempt.node, attempt.started, now)
        if outcome is Outcome.SUCCESS:
            judge.model_found(attempt.standing, Finding.READY, now)
            self.cluster.waiters.nudge_all()
            self._answer(attempt, reply, now)
            return
        self._record(attempt, outcome, now)
        if verdict.is_answer:
            self._no = reply
        elif not self._rejected:
            self.reply, self._rejected = reply, outcome is Outcome.CALLER_ERROR and not verdict.is_bad_tls
            self._met_bad_tls |= verdict.is_bad_tls

    def attempt_written_off(self, attempt: Attempt, verdict: Verdict, now: float) -> None:
        self._record(attempt, verdict.outcome, now)

    def advance(self, now: float) -> Attempt | None:
        if self.ending is None and now >= self.deadline and self._no is not None:
            self._answer(None, self._no, now)
        return super().advance(now)

    def _decide(self, now: float) -> Attempt | None:
        if not self.cluster.is_resolved:
            self.cluster.waiters.join(self, Line(self.model, "a lookup"))
            return None
        pending = [attempt for attempt in self.live if not attempt.stuck]
        standing = picker.pick_last_resort([s for s in self._candidates() if s.node not in self._asked])
        if standing is not None and not self._rejected:
            due = pending[-1].started + STAGGER if pending else now
            if now >= due:
                self._asked |= {standing.node}
                return self._send(standing, "retry" if self.history or self.live else "first", now)
            self.wake_at = min(self.deadline, due)
        elif pending:
            pass
        elif self._no is not None:
            self._answer(None, self._no, now)
        else:
            reason = Reason.CALLER_ERROR if self._rejected or self._met_bad_tls else Reason.OUTAGE
            self.give_up(reason, now, reply=self._last_cause())
        return None
