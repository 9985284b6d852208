"""Calls that are tied to a server by a stream, by shared memory or by a model that this process has loaded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import Any

from ..._core.breaker import Cause
from ..._core.call import Call
from ..._core.endpoints import Attempt, Candidate, Connection
from ..._core.lateness import LONGEST_CALL
from ..._core.outliers import NOT_LOADED
from ..._core.retries import FINAL
from ..._core.routed_call import RoutedCall
from ..._core.terms import Kind, Progress, Scope, Verdict
from ..._records import AttemptKind, Outcome, Reason
from ...policy import Policy
from .state import TritonState
from .terms import TritonSpec, UnknownRegion

_RELOADING = Verdict(Outcome.NOT_READY, Progress.NOT_RUN, Scope.MODEL, True, "the model is being loaded again")
_REGISTERING = replace(_RELOADING, why="shared memory is being registered again")


class TritonCall(RoutedCall):
    spec: TritonSpec

    def __init__(self, state: TritonState, spec: TritonSpec, policy: Policy, deadline: float, now: float) -> None:
        super().__init__(state.cluster, spec, policy, deadline, now)
        self._state = state
        self._has_affinity = spec.stream is not None or spec.sequence is not None or spec.uses_shared_memory

    @property
    def may_copy(self) -> bool:
        return super().may_copy and self._tied() is None

    def take_predecessor(self) -> Any:
        """The driver of an unanswered step that the attempt just made must be behind on the wire, if any."""
        return None

    # Where it may go

    def _is_limited(self, now: float) -> bool:
        return super()._is_limited(now) or self._is_serial(self.cluster.membership.dedicated)

    def _tied(self) -> list[Candidate] | None:
        """The only candidates that will do, in order of preference. None if any will."""
        spec, state, membership = self.spec, self._state, self.cluster.membership
        if spec.uses_shared_memory and state.shared_memory_at is not None:
            return [state.shared_memory_at.candidate(self.model)]
        if not membership.all_dedicated:
            return None
        changes_state = spec.uses_shared_memory or spec.kind is Kind.CONTROL or spec.subject
        needs_state = changes_state or (state.entries and (spec.kind is Kind.QUERY or state.is_ours(spec.model)))
        if needs_state and membership.dedicated is not None:
            return [membership.dedicated.candidate(self.model)]
        # A stream leaves a connection that has been replaced only once nothing is outstanding there.
        own = membership.connections.get(spec.stream.route) if spec.stream and spec.stream.route else None
        if own is not None and own.attempts and own not in membership.members and not own.candidate(self.model).cause:
            return [own.candidate(self.model)]
        return None

    @property
    def _is_tied(self) -> bool:
        return self._tied() is not None

    def _candidates(self) -> Sequence[Candidate]:
        tied = self._tied()
        return super()._candidates() if tied is None else tied

    def _choices(self, now: float) -> Sequence[Candidate]:
        if (tied := self._tied()) is not None:
            return tied
        choices, dedicated = super()._choices(now), self.cluster.membership.dedicated
        if dedicated is not None and self._state.holds_state and all(each.cause for each in choices):
            return [*choices, dedicated.candidate(self.model)]  # the model may be part of an ensemble loaded there
        return choices

    def _affinity(self, candidate: Candidate) -> int | None:
        stream = self.spec.stream
        if stream is not None and candidate.connection.route == stream.route:
            return -1
        if not self.spec.uses_shared_memory:
            return None
        # Shared memory goes to the first endpoint that will do, so that every process takes the same.
        members = self.cluster.membership.members
        return members.index(candidate.connection) if candidate.connection in members else 0

    def _is_serial(self, connection: Connection | None) -> bool:
        """Whether it takes one call at a time, since a second socket would lead away from our state."""
        cluster = self.cluster
        is_balanced = (
            connection is not None and connection is cluster.membership.dedicated and cluster.membership.has_peers
        )
        return is_balanced and cluster.wire.pools_sockets and self._state.holds_state

    def _is_held(self, candidate: Candidate, now: float) -> bool:
        is_taken = candidate.connection.attempts and self._is_serial(candidate.connection)
        return is_taken or super()._is_held(candidate, now)

    def _send(self, candidate: Candidate, kind: AttemptKind, now: float) -> Attempt:
        if self.spec.stream is not None:
            self.spec.stream.move_to(candidate.connection.route)
        return super()._send(candidate, kind, now)

    # What its replies mean, given what this process has done to the server

    def _interpret(self, attempt: Attempt, verdict: Verdict, now: float) -> Verdict:
        state, connection, name = self._state, attempt.connection, self.spec.model
        if isinstance(verdict, UnknownRegion):
            return _REGISTERING if state.claim_regions(connection, attempt.started) else verdict
        if verdict.progress is Progress.NOT_RUN or attempt.resendable:
            if verdict.outcome is Outcome.UNKNOWN_MODEL and state.claim_model(connection, name, attempt.started):
                return _RELOADING
            if verdict.outcome is Outcome.NOT_READY and state.is_unloaded(name):
                return NOT_LOADED
        return super()._interpret(attempt, verdict, now)

    def _ended(self, winner: Attempt | None, now: float) -> None:
        super()._ended(winner, now)
        if not self._state.entries:
            return
        if winner is not None and self.runs_model:
            self._state.model_served(self.spec.model, winner.started)
        elif self.ending is not None and self.ending.reason is Reason.UNKNOWN_MODEL:
            candidates = self._candidates()
            if all(each.cause is Cause.MISSING and each.breaker.why == NOT_LOADED.why for each in candidates):
                self._state.model_withdrawn(self.spec.model)


class DirectCall(Call):
    """One try at one endpoint, as part of a plan."""

    spec: TritonSpec
    _is_counted = False
    _gives_up_at = inf
    _patience = 0.0

    def attempt_ended(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        if verdict.outcome is Outcome.SUCCESS:
            self.cluster.outliers.succeeded(attempt, now, is_awaited=True)
            self._answer(attempt, reply, now)
            return
        self.cluster.learn(attempt, verdict, reply, now)
        self._record(attempt, verdict.outcome, now)
        self._give_up(FINAL.get(verdict.outcome, Reason.NO_RETRY_LEFT), reply, now)

    def _decide(self, now: float) -> Attempt | None:
        assert self.spec.address is not None
        if not self.live:
            membership, priority = self.cluster.membership, self.spec.priority
            connection = (membership if priority is None else membership.parts[priority]).connection(self.spec.address)
            # A silence that has begun already cannot be the request's own doing.
            if not connection.liveness.is_silent or self.spec.patience == inf:
                self._patience = self.spec.patience
            return self._send(connection.candidate(self.model), "first", now)
        (attempt,) = self.live
        if not attempt.is_stuck:
            self._gives_up_at = inf
            return None
        self._gives_up_at = min(self._gives_up_at, now + self._patience)
        if now < self._gives_up_at:
            self._wake_by(self._gives_up_at)
            return None
        # The plan goes on without this endpoint, and makes the change there later. The attempt itself is not cut off.
        self._record(attempt, Outcome.LOST, now)
        attempt.spare(LONGEST_CALL)
        self.cluster.cancellation.call_gave_up(attempt, now, is_cancelled=False)
        self._give_up(Reason.NO_RETRY_LEFT, None, now)
        return None
