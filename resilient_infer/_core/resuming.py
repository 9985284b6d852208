"""A stream that another attempt can take over in the middle. Source: the request migration of NVIDIA Dynamo.

Until its first output it is like any call: timed, hedged and retried. That output wins the race, and counts as a
success. From then on, an attempt that is lost is followed by a retry, and one that stalls is raced by a rescue.
Whichever gives output next is kept, and the others are cancelled. It is the driver's business that a later attempt goes
on from where the earlier one stopped.
"""

from __future__ import annotations

from dataclasses import replace

from .._records import Outcome, Reason
from ..policy import Policy
from .cluster import Cluster
from .endpoints import Attempt, Candidate
from .routed_call import RoutedCall
from .terms import CallSpec, Verdict

# Enough for a long stream to be cut again and again by a rolling restart. There has to be a limit, since the request
# may be what stops the servers.
MAX_RESUMPTIONS = 5


class ResumableCall(RoutedCall):
    first_output_at: float | None = None
    resumptions = 0
    _source: Attempt | None = None  # of the latest output
    _has_loan = False

    def __init__(self, cluster: Cluster, spec: CallSpec, policy: Policy, deadline: float, now: float) -> None:
        if policy.cancel_losers is None:  # a loser would otherwise generate a whole answer
            policy = replace(policy, cancel_losers=True, models={})
        super().__init__(cluster, spec, policy, deadline, now)

    def commit(self, attempt: Attempt, now: float) -> bool:
        return self.deliver(attempt, now) and super().commit(attempt, now)

    def deliver(self, attempt: Attempt, now: float) -> bool:
        if attempt.call is not self or attempt.aborted:
            return False
        if attempt is not self._source or self._retries is not None:
            self._keep(attempt, now)
        attempt.mark_output(now)
        attempt.connection.liveness.answered(attempt.generation, now, to_call=True)
        return True

    def _keep(self, attempt: Attempt, now: float) -> None:
        """It has won a race, or has no rival."""
        is_new = attempt is not self._source
        if is_new:
            self._note_source(attempt, now)
            self.cluster.outliers.succeeded(attempt, now, is_awaited=True)
            self.cluster.outages.ended(self.model)
            self.cluster.waiters.wake(self.model)  # the success may have made room
        self._drop_all_but(attempt, now)
        self._close_loan(is_refunded=is_new)
        self._start_afresh(attempt, now)
        self.cluster.waiters.leave(self)
        if self._source is None:
            self.first_output_at = now
            self._stop_timing()
        elif is_new:
            self.resumptions += 1
        self._source = attempt

    def _failed(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        super()._failed(attempt, verdict, reply, now)
        if attempt is self._source and verdict.outcome is Outcome.LOST:
            attempt.candidate.record_error()  # its first output was taken for a success
        if self.resumptions >= MAX_RESUMPTIONS:
            self._failures().halt(Reason.NO_RETRY_LEFT)

    def _could_rescue(self, candidate: Candidate, now: float) -> bool:
        if self.live and self.resumptions >= MAX_RESUMPTIONS:
            return False
        return super()._could_rescue(candidate, now) and (not self._is_only_stalled or self.model.retries.allows())

    def _resend(self, candidate: Candidate, now: float) -> Attempt:
        if self._is_only_stalled and not self._has_loan:
            self._has_loan = True
            self.model.retries.lend()
        return super()._resend(candidate, now)

    @property
    def _is_only_stalled(self) -> bool:
        """An overloaded server pauses streams too, so without other bad news a rescue borrows from the retry budget."""
        source = self._source
        return source is not None and source in self.live and source.candidate.cause is None

    def _close_loan(self, *, is_refunded: bool) -> None:
        if self._has_loan:
            self._has_loan = False
            self.model.retries.close_loan(refund=is_refunded)

    def _ended(self, winner: Attempt | None, now: float) -> None:
        self._close_loan(is_refunded=winner is not None and winner is not self._source)
        super()._ended(winner, now)
        if winner is not None and self._source not in (None, winner):
            self.resumptions += 1  # it had only the end of the stream to add

    def _fail(self, reason: Reason, now: float) -> Attempt | None:
        """A copy that cannot take over says nothing of the stream itself, which may yet go on."""
        if self._source not in self.live:
            return super()._fail(reason, now)
        self._join(reason, now)
        return None
