"""What a call does after a failure. A resend is charged for the server work that it may repeat.

not sent, not ready   elsewhere, or wait; free
unknown model         each other replica once; free unless it has said so already
busy                  elsewhere, or back off; on the budget
lost                  once more, if idempotent, to a replica that has answered since; free
fault                 once more, if idempotent, elsewhere; on the budget
bad TLS               each other replica once; free
anything else         the call fails

A call that is not idempotent stops at any failure which does not prove that it did not run.
"""

from __future__ import annotations

from math import inf

from .._records import Outcome, Reason
from .state import Attempt, Node, Peer, Standing
from .terms import REFUSALS, Verdict


class Setbacks:
    """The failures of one call so far, and what they rule out."""

    def __init__(self, max_attempts: int) -> None:
        self._max_attempts = max_attempts
        self._errors = 0
        self._losses = 0
        self._lost_by_proxy = False
        self.stop: Reason | None = None  # set once no further attempt is allowed
        self.tried: set[Node] = set()
        self.ruled_out: dict[Node, float] = {}  # unless the model is seen there after this time
        self.busy_until: dict[Peer, float] = {}
        self.lost_at = -inf
        self.lost_since = inf  # when the lost attempt was sent
        self.outage_began = inf
        self.began_waiting = inf
        self.met_unknown_model = False
        self.met_bad_tls = False
        self.owes_token = False
        self.has_loan = False
        self.fault: tuple[Standing, float, object] | None = None  # where, when sent, and the reply

    def add(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        outcome, node = verdict.outcome, attempt.node
        self.tried.add(node)
        if outcome is Outcome.LOST:
            self.lost_since, self._lost_by_proxy = attempt.started, verdict.by_proxy
        if outcome not in REFUSALS:  # whatever it waited for is over
            self.outage_began = self.began_waiting = inf
        if outcome is Outcome.BUSY or verdict.retry_after:
            self.busy_until[node.peer] = now + verdict.retry_after
        if (outcome in (Outcome.LOST, Outcome.FAULT) or verdict.may_have_run) and not attempt.resendable:
            self.halt(Reason.NOT_IDEMPOTENT)
        elif verdict.is_bad_tls:
            self.met_bad_tls = True
            self.ruled_out[node] = inf
        elif outcome is Outcome.UNKNOWN_MODEL:
            self.met_unknown_model = True
            self.ruled_out[node] = now
        elif outcome is Outcome.BUSY:
            self._add_error(forbidden=verdict.retry_after == inf)
        elif outcome is Outcome.LOST:
            if not attempt.stuck:
                self.add_loss(node, now)
        elif outcome is Outcome.FAULT:
            self.ruled_out[node] = inf
            self._add_error(forbidden=self.fault is not None)
            if self.fault is None:
                self.fault = (attempt.standing, attempt.started, reply)
        elif outcome not in (Outcome.NOT_SENT, Outcome.NOT_READY):
            self.stop = FINAL[outcome]

    def allows(self, standing: Standing) -> bool:
        return standing.node not in self.ruled_out or standing.found_at > self.ruled_out[standing.node]

    def has_rested(self, standing: Standing, now: float) -> bool:
        return self.busy_until.get(standing.node.peer, -inf) <= now

    def has_heard_from(self, node: Node) -> bool:
        """Since the loss. Behind a proxy an earlier call's answer will not do: a stopping server still gives those."""
        return (node.reached_at if self._lost_by_proxy else node.answered_at) >= self.lost_at and not node.in_doubt

    def add_loss(self, node: Node, since: float) -> None:
        self.tried.add(node)
        self.lost_at = since
        self._losses += 1
        if self._losses > 1:
            self.halt(Reason.LOST_TWICE)

    def _add_error(self, *, forbidden: bool) -> None:
        self._errors += 1
        self.owes_token = True
        if forbidden or self._errors >= self._max_attempts:
            self.halt(Reason.NO_RETRY_LEFT)

    def halt(self, reason: Reason) -> None:
        self.stop = self.stop or reason


FINAL = {
    Outcome.CALLER_ERROR: Reason.CALLER_ERROR,
    Outcome.DEADLINE: Reason.DEADLINE,
    Outcome.CANCELLED: Reason.CANCELLED,
}
