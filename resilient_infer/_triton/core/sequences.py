"""The steps of a sequence, which go to one server in the order in which they were made."""

from __future__ import annotations

from typing import Any

from ..._core import admission
from ..._core.effects import Wake
from ..._core.endpoints import Attempt, Candidate
from ..._core.terms import Progress, Scope, Verdict
from ..._records import AttemptKind, Outcome, Reason
from ...policy import Policy
from .calls import TritonCall
from .pins import by_hash
from .state import TritonState
from .terms import TritonSpec, UnknownSequence

# On a stream, steps follow each other without waiting for answers, since a decoupled model may answer
# none until the last. Only a start is given this long to be refused, after which it could not move.
START_HOLDS = 0.25

_JUDGED = (Outcome.CALLER_ERROR, Outcome.FAULT, Outcome.BUSY)  # the server saw the step, and turned it down


class SequenceCall(TritonCall):
    _may_shed = False  # a step that was turned away would cost its whole sequence

    def __init__(self, state: TritonState, spec: TritonSpec, policy: Policy, deadline: float, now: float) -> None:
        assert spec.sequence is not None
        self._step, self._key = spec.sequence, (spec.model, spec.sequence.id)
        self._pin = pin = state.pins.pin(self._key, now)  # first, since nothing is counted yet if it raises
        super().__init__(state, spec, policy, deadline, now)
        self._order: dict[Candidate, int] = {}
        self._placed_at: float | None = None
        self._after_gap = False
        self._predecessor: Any = None
        self._ahead: SequenceCall | None = pin.last
        self._behind: SequenceCall | None = None
        if self._ahead is not None:
            self._ahead._behind = self
        pin.set_last(self)

    def take_predecessor(self) -> Any:
        predecessor, self._predecessor = self._predecessor, None  # or each step would keep all earlier ones alive
        return predecessor

    def placed(self, attempt: Attempt, now: float) -> None:
        """The attempt has taken its place on a stream, so the next step may follow it."""
        if not attempt.finished:
            self._placed_at = now
            if self._behind is not None:
                self.cluster.effects.append(Wake(self._behind))

    def _decide(self, now: float) -> Attempt | None:
        pin = self._pin
        if not self.live and not self.history and not self._is_next(now):
            return None
        if not self._step.start and not self.live:
            if self._after_gap:
                pin.lose()
            if pin.is_lost:
                return self._fail(Reason.SEQUENCE_LOST, now)
            if pin.address is not None and not self.history:
                # Only that server can answer, so its health does not matter.
                holder = self._candidates()
                is_free = not (self._is_held(holder[0], now) or admission.is_behind_others(self, holder, now))
                return self._send(holder[0], "first", now) if is_free else self._queue(holder, now)
        return super()._decide(now)

    def _is_next(self, now: float) -> bool:
        ahead = self._ahead
        if ahead is None:
            return True
        if self._step.start or ahead._placed_at is None or ahead.spec.stream is not self.spec.stream:
            return False
        due = ahead._placed_at + (0.0 if self._pin.is_confirmed and not ahead._step.start else START_HOLDS)
        if now < due:
            self._wake_by(due)
        return now >= due

    def _tied(self) -> list[Candidate]:
        membership, memory = self.cluster.membership, self._state.shared_memory_at
        if self._pin.address is not None and not self._step.start:
            connections = [membership.parts[self._pin.priority].connection(self._pin.address)]
        elif memory is not None and (
            self.spec.uses_shared_memory or (memory.route.address in membership.listed and not memory.breaker.cause)
        ):
            connections = [memory]  # later steps may use shared memory
        elif membership.dedicated is not None:
            connections = [membership.dedicated]
        else:
            parts = membership.active_parts
            connections = [part.connection(each) for part in parts for each in by_hash(self._key, part.addresses)]
        self._order = {each.candidate(self.model): place for place, each in enumerate(connections)}
        return list(self._order)

    @property
    def _is_tied(self) -> bool:
        return len(tied := self._tied()) == 1 and (
            tied[0].connection is self._state.shared_memory_at
            or (self._pin.address is not None and not self._step.start)
        )

    def _affinity(self, candidate: Candidate) -> int | None:
        stream = self.spec.stream
        return -1 if stream is not None and candidate.connection.route == stream.route else self._order[candidate]

    def _send(self, candidate: Candidate, kind: AttemptKind, now: float) -> Attempt:
        self._pin.sent_to(candidate.connection.route)
        if self._step.start:
            self._pin.confirm()
        self._predecessor = None if self._ahead is None else self._ahead.owner
        attempt, state = super()._send(candidate, kind, now), self._state
        if attempt.route.socket is not None:
            is_serial = self._is_serial(candidate.connection)
            attempt.keep_to_socket(state.pins.socket(self._key, wants_first=state.holds_state, shares_first=is_serial))
        return attempt

    def _failed(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        super()._failed(attempt, verdict, reply, now)
        pin, retries, self._placed_at = self._pin, self._failures(), None
        is_followed = self._behind is not None and bool(self._behind.live or self._behind.history)
        lacks_room = verdict.scope in (Scope.QUEUE, Scope.PROCESS)
        is_refused = verdict.is_refusal and not lacks_room and verdict.outcome not in _JUDGED
        is_missed = is_refused or isinstance(verdict, UnknownSequence)
        is_under_way = is_followed or (pin.is_confirmed and not self._step.start)
        may_have_run = verdict.progress is Progress.LOST or (is_refused and verdict.progress is not Progress.NOT_RUN)
        if may_have_run or (is_missed and is_under_way):
            # Even if the server is still there, later steps would give totals that lack this one.
            pin.lose()
            retries.halt(Reason.SEQUENCE_LOST, overrides=True)
        elif is_followed:
            retries.halt(Reason.NO_RETRY_LEFT)  # a retry would be out of order
        elif is_missed and not self._step.start:
            pin.guessed_wrong()  # another process started it, if anyone did

    def _ended(self, winner: Attempt | None, now: float) -> None:
        super()._ended(winner, now)
        pin, ahead, behind = self._pin, self._ahead, self._behind
        self._ahead = self._behind = None
        if winner is not None:
            pin.confirm()
        if ahead is not None:
            ahead._behind = behind
        if behind is not None:
            behind._ahead = ahead
            # Unless the server judged this step, the next would give a total that silently lacks it.
            is_judged = winner is not None or (bool(self.history) and self.history[-1].outcome in _JUDGED)
            behind._after_gap |= not is_judged
            self.cluster.effects.append(Wake(behind))
            return
        pin.set_last(ahead)
        has_ended = self._step.end and winner is not None
        if ahead is None and (has_ended or (pin.address is None and not pin.is_lost)):
            self._state.pins.forget(self._key)
