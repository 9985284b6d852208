"""What a call may do after a failure. Source: gRPC's transparent and throttled retries (gRFC A6).

A retry is charged for the work that it may make a server repeat.

    refused, and waiting helps      elsewhere, or wait; free
    refused, and it does not        each other endpoint once; free, unless that one has said the same already
    the queue is full               elsewhere, or after a pause; on the budget, unless the call is part of a bulk job
    we have no descriptor left      when a socket there comes free, or elsewhere; free
    lost                            once more, to a connection that has answered since; free
    the model raised                once more, elsewhere; on the budget, with a refund if that one answers
    the same, and waiting helps     as above, or at the same place after a pause
    the request is to blame         the call fails

A call that is not idempotent stops at any failure without proof that it did not run.
"""

from __future__ import annotations

from math import inf

from .._records import Outcome, Reason
from .balancer import History
from .breaker import Cause
from .cluster import Cluster
from .endpoints import Attempt, Backend, Candidate, Connection, Endpoint, Model
from .lateness import STALL_LEAST
from .terms import Progress, Scope, Verdict

# A request that is lost twice may be what kills the servers. A loss that something else explains does not count, but
# only one is excused, in case the explanation is wrong.
MAX_LOSSES = 2
MAX_RESCUES = 2  # for the same reason: the request may be what freezes them
SHORTEST_KEEP_ALIVE = 2.0  # servers and proxies may drop a connection that has been idle for this long

FINAL = {
    Outcome.CALLER_ERROR: Reason.CALLER_ERROR,
    Outcome.DEADLINE: Reason.DEADLINE,
    Outcome.CANCELLED: Reason.CANCELLED,
}


class Retries:
    """The failures of one call so far, and what they rule out."""

    def __init__(self, cluster: Cluster, model: Model, max_attempts: int, waits_for_room_until: float) -> None:
        self._cluster, self._model, self._max_attempts = cluster, model, max_attempts
        self._waits_for_room_until, self._waits_for_room = waits_for_room_until, False
        self._errors = self._losses = self._rescues = 0
        self._has_excused_loss = False
        self._tried: set[Connection] = set()
        self._ruled_out: set[Connection] = set()
        self._lacking: set[Connection] = set()  # they said that they do not have the model
        self._lost_on: dict[Endpoint, float] = {}  # and when the lost attempt was sent
        self._stuck: set[Attempt] = set()
        self._reply_explains_little = True
        self._has_loan = False
        self.stop: Reason | None = None  # set once no further attempt is allowed
        self.reply: object = None  # the failure that explains most
        self.paused_until: dict[Backend, float] = {}
        self.lost_generation = -1  # the next attempt needs a connection that has answered since this generation
        self.least_priority = 0  # the call goes on only if the parts before this one have failed as a whole
        self.owes_token = False
        self.fault: tuple[Attempt, object] | None = None  # the first, with its reply
        self.met_rejecting_endpoint = False  # such as one whose TLS settings do not agree with ours
        self.lacks_socket = False  # for a connection where none is about to come free

    @property
    def met_error(self) -> bool:
        """Whether the last reply was a fault or a full queue, and so came from a server that is there."""
        return self.owes_token or self._waits_for_room

    @property
    def met_unknown_model(self) -> bool:
        return bool(self._lacking)

    @property
    def is_judged(self) -> bool:
        """Whether a model or a server has looked at the request, and turned it down."""
        return self.fault is not None or self.stop is Reason.CALLER_ERROR

    @property
    def allows_hedge(self) -> bool:
        """Only refusals leave that open. After anything else the call has had its second execution."""
        return not (self.stop or self.lost_generation >= 0 or self.fault or self.paused_until)

    def add(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        connection, scope = attempt.connection, verdict.scope
        self._tried.add(connection)
        if attempt.kind == "rescue" and verdict.is_refusal:
            self._rescues -= 1  # it did not run, so it froze nothing
        # A refusal explains less than a failure of the request itself, so it does not replace one.
        explains_little = (
            verdict.is_refusal and scope is not Scope.QUEUE and verdict.outcome is not Outcome.CALLER_ERROR
        )
        if self._reply_explains_little or not explains_little:
            self.reply, self._reply_explains_little = reply, explains_little
        if scope is Scope.QUEUE or verdict.retry_after:
            self.paused_until[connection.backend] = now + verdict.retry_after
        # Output that was delivered must not be repeated, unless the request never left in the first place.
        may_repeat = attempt.resendable or verdict.progress is Progress.NOT_RUN
        if scope is Scope.REQUEST:
            self.stop = FINAL.get(verdict.outcome, Reason.NO_RETRY_LEFT)
        elif not may_repeat or (attempt.is_committed and verdict.outcome is not Outcome.NOT_SENT):
            self.halt(Reason.NOT_IDEMPOTENT)
        elif scope is Scope.PROCESS:
            if not connection.endpoint.awaited:
                self._ruled_out.add(connection)
                self.lacks_socket = True
        elif scope is Scope.QUEUE and now < self._waits_for_room_until and verdict.retry_after < inf:
            self._waits_for_room = True
        elif scope is Scope.QUEUE:
            self._add_error(is_last=verdict.retry_after == inf)
        elif scope is Scope.REQUEST_OR_MODEL:
            if not verdict.waiting_helps:
                self._ruled_out.add(connection)
            self._add_error(is_last=self.fault is not None)
            self.fault = self.fault or (attempt, reply)
        elif not verdict.is_refusal:
            self._add_loss(attempt, verdict, now)
        elif not verdict.waiting_helps and scope is Scope.MODEL:
            self._lacking.add(connection)
        elif not verdict.waiting_helps:
            self._ruled_out.add(connection)
            self.met_rejecting_endpoint = True

    def add_stuck(self, attempt: Attempt) -> None:
        if attempt not in self._stuck:
            self._stuck.add(attempt)
            self._tried.add(attempt.connection)
            self._doubt_others(attempt)

    def halt(self, reason: Reason, *, overrides: bool = False) -> None:
        self.stop = reason if overrides else self.stop or reason

    # Where the next attempt may go

    def allows(self, candidate: Candidate, now: float) -> bool:
        if candidate.connection in self._ruled_out:
            return False
        breaker = candidate.breaker
        if candidate.connection in self._lacking and breaker.cause is Cause.MISSING:
            return breaker.has_passed_probe  # a probe has found the model there since
        return not self._asks_again(candidate, now) or self._model.retries.allows()

    def history(self, candidate: Candidate) -> History:
        if candidate.connection in self._tried:
            return History.TRIED
        sent_at = self._lost_on.get(candidate.connection.endpoint, -inf)
        return History.RELATED if candidate.succeeded_at < sent_at else History.UNTRIED

    def is_paused(self, candidate: Candidate, now: float) -> bool:
        return self.paused_until.get(candidate.connection.backend, -inf) > now

    def may_rescue(self) -> bool:
        return self._rescues < MAX_RESCUES

    # Paying for it

    def can_pay(self) -> bool:
        return not self.owes_token or self._model.retries.allows()

    def may_get_refund(self) -> bool:
        """Whether a call that cannot pay should wait for the tokens that other calls have on loan."""
        return self.fault is not None and not self._has_loan and self._model.retries.on_loan > 0

    def pay(self, attempt: Attempt, now: float) -> None:
        self._rescues += attempt.kind == "rescue"
        if self.owes_token and self.fault is not None and not self._has_loan:
            self._model.retries.lend()
            self._has_loan = True
        elif self.owes_token or self._asks_again(attempt.candidate, now):
            self._model.retries.withdraw()
        self.owes_token = self._waits_for_room = False

    def settle(self, winner: Attempt | None) -> bool:
        """True if there was a loan. An answer from elsewhere shows one bad endpoint and no outage, so it is free."""
        if self._has_loan:
            self._model.retries.close_loan(refund=winner is not None)
        return self._has_loan

    def _asks_again(self, candidate: Candidate, now: float) -> bool:
        """Whether it has said lately that it lacks the model, and another endpoint has just told this call the same."""
        return bool(self._lacking) and candidate.cause is Cause.MISSING and candidate.breaker.state(now) == "out"

    def _add_error(self, *, is_last: bool) -> None:
        self._errors += 1
        self.owes_token = True
        if is_last or self._errors >= self._max_attempts:
            self.halt(Reason.NO_RETRY_LEFT)

    def _add_loss(self, attempt: Attempt, verdict: Verdict, now: float) -> None:
        if attempt.output is None:  # or its server has shown that it can take the request
            self._losses += 1
            self._has_excused_loss |= self._is_explained(attempt, verdict, now)
        self._doubt_others(attempt)
        if self._losses - self._has_excused_loss < MAX_LOSSES:
            return
        priority = attempt.route.priority
        if self._has_excused_loss or priority + 1 == len(self._cluster.membership.parts):
            self.halt(Reason.LOST_TWICE)
        else:  # the loss of a whole primary, as of a zone, takes its replicas within moments of each other
            self._has_excused_loss, self.least_priority = True, priority + 1

    def _is_explained(self, attempt: Attempt, verdict: Verdict, now: float) -> bool:
        """Whether something other than the request accounts for its loss."""
        if verdict.scope is Scope.MODEL:
            # Another request had found the worker dead: earlier, on a server that does not restart it, or while this
            # one was in its queue. That is an excuse only while there is a better place to go.
            was_dead = not verdict.waiting_helps if attempt.is_trial else attempt.is_stuck
            is_news = attempt.connection.endpoint not in self._lost_on or attempt in self._stuck
            return was_dead and is_news and any(each.cause is None for each in self._model.candidates)
        is_unlisted = attempt.route.address not in self._cluster.membership.addresses
        is_announced = verdict.waiting_helps or is_unlisted or _began_to_refuse(attempt, now)
        return is_announced or attempt in self._stuck or _was_idle(attempt, now)

    def _doubt_others(self, attempt: Attempt) -> None:
        """Whatever happened to this attempt may have happened to other connections too, or to our own network."""
        self.lost_generation = self._cluster.outliers.generation
        self._lost_on[attempt.connection.endpoint] = attempt.started


def _began_to_refuse(attempt: Attempt, now: float) -> bool:
    """Whether the server stopped taking calls while it held this one, as it does when it is told to stop."""
    for breaker in (attempt.connection.breaker, attempt.candidate.breaker):
        # A crash refuses connections too, but at the very moment of the loss.
        has_closed_its_port = breaker.cause is Cause.UNREACHABLE and now - breaker.since > STALL_LEAST
        if (has_closed_its_port or breaker.cause is Cause.NOT_READY) and attempt.started < breaker.since:
            return True
    return False


def _was_idle(attempt: Attempt, now: float) -> bool:
    """A connection that died while it was idle is reset within a round trip of its next use."""
    liveness = attempt.connection.liveness
    was_idle = liveness.answers > 0 and attempt.started - liveness.answered_at > SHORTEST_KEEP_ALIVE
    return was_idle and now - attempt.started < STALL_LEAST
