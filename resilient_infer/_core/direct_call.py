"""One try at one replica, as part of a plan."""

from __future__ import annotations

from .._records import Outcome, Reason
from .call import Call
from .resending import FINAL
from .state import Attempt
from .terms import Verdict


class DirectCall(Call):
    def _decide(self, now: float) -> Attempt | None:
        if self.live:
            return None
        assert self.spec.address is not None
        node = self.cluster.roster.node(self.spec.address)
        attempt = self._send(node.standing(self.model), "first", now)
        # The plan can deliver this later, so a frozen replica need not be waited for. But a silence that
        # begins during a load may be the load's own doing.
        attempt.resendable = not self.spec.is_load or node.silent_since <= now
        return attempt

    def attempt_ended(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        self.cluster.judge.attempt_ended(attempt, verdict, reply, now)
        if verdict.outcome is Outcome.SUCCESS:
            self._answer(attempt, reply, now)
            return
        self._record(attempt, verdict.outcome, now)
        self.give_up(FINAL.get(verdict.outcome, Reason.NO_RETRY_LEFT), now, reply=reply)

    def attempt_written_off(self, attempt: Attempt, verdict: Verdict, now: float) -> None:
        self._record(attempt, verdict.outcome, now)
        self.give_up(Reason.NO_RETRY_LEFT, now, reply=None)
