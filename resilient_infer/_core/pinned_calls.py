"""Calls that are tied to a replica by shared memory, a stream or a sequence. None of them is hedged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._records import AttemptKind, Outcome, Reason
from ..policy import Policy
from . import admission, picker
from .affinity import by_hash
from .cluster import Cluster
from .effects import Wake
from .resending import Setbacks
from .routed_call import RoutedCall
from .state import Attempt, Standing
from .terms import REFUSALS, CallSpec, Verdict

# On a stream, steps follow each other without waiting for answers, since a decoupled model may answer
# none until the last. Only a start is given this long to be refused, after which it could not move.
START_HOLDS = 0.25

_JUDGED = (Outcome.CALLER_ERROR, Outcome.FAULT, Outcome.BUSY)


class PinnedCall(RoutedCall):
    _committed = False
    follows: Any = None  # the driver of an unanswered step, which this one must be behind on the wire

    def commit(self, attempt: Attempt, now: float) -> bool:
        """Output of this attempt is about to be delivered, so nothing may repeat it. False if it is too late."""
        if attempt not in self.live:
            return False
        for other in [each for each in self.live if each is not attempt]:
            self.live.remove(other)
            self.cluster.drop_loser(other, self.policy.cancel_losers, now)
        attempt.stuck = False
        self._committed, attempt.resendable = True, False
        return True

    def placed(self, attempt: Attempt, now: float) -> None:
        """The attempt has taken its place on the stream."""

    def _candidates(self) -> Sequence[Standing]:
        home = self.cluster.ledger.home
        if self.spec.at_home and home is not None:
            return [home.standing(self.model)]
        candidates, stream = super()._candidates(), self.spec.stream
        if stream is not None and stream.route is not None and candidates is self.model.standings:
            # A stream leaves a lane that has been replaced, or home, only once nothing is outstanding.
            node = self.cluster.roster.nodes.get(stream.route)
            if node is not None and node.is_fronted and not node.is_member and node.attempts:
                standing = node.standing(self.model)
                return [standing] if standing.trouble is None else candidates
        return candidates

    def _choose_first(self, candidates: Sequence[Standing], now: float) -> Standing | None:
        usable = [each for each in candidates if not each.is_out(now)]
        if self._is_ordered():
            return self._on_stream(usable) or next((each for each in usable if _admits(each, now)), None)
        return self._on_stream(usable) or super()._choose_first(candidates, now)

    def _pick(self, candidates: Sequence[Standing], now: float) -> Standing | None:
        if self._is_ordered():
            return self._on_stream(candidates) or min(candidates, key=picker.severity, default=None)
        return self._on_stream(candidates) or super()._pick(candidates, now)

    def _best_group(
        self, setbacks: Setbacks, rested: list[Standing], candidates: list[Standing], now: float
    ) -> list[Standing]:
        """A stream that has moved stays, even if another replica is the first to show that it is there."""
        group = super()._best_group(setbacks, rested, candidates, now)
        own = self._on_stream(group)
        return [own] if own is not None and own.trouble is None and own.node not in setbacks.tried else group

    def _is_ordered(self) -> bool:
        """Whether to take the first candidate that will do, so that every process takes the same."""
        return self.spec.at_home

    def _on_stream(self, candidates: Sequence[Standing]) -> Standing | None:
        stream = self.spec.stream
        return next((each for each in candidates if each.node.route == stream.route), None) if stream else None

    def _send(self, standing: Standing, kind: AttemptKind, now: float) -> Attempt:
        if self.spec.stream is not None:
            self.spec.stream.route = standing.node.route
        self._committed = False
        return super()._send(standing, kind, now)

    def _failed(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        super()._failed(attempt, verdict, reply, now)
        if self._committed and verdict.outcome is not Outcome.NOT_SENT:
            self._troubles().halt(Reason.NOT_IDEMPOTENT)


class SequenceCall(PinnedCall):
    """One step of a sequence. Steps are sent in the order in which they were made."""

    def __init__(self, cluster: Cluster, spec: CallSpec, policy: Policy, deadline: float) -> None:
        super().__init__(cluster, spec, policy, deadline)
        assert spec.sequence is not None
        self._step = spec.sequence
        self._key = (spec.model, spec.sequence.id)
        self._pin = pin = cluster.affinity.pin(self._key)
        self._placed_at: float | None = None
        self._after_gap = False
        self._ahead: SequenceCall | None = pin.last
        self._behind: SequenceCall | None = None
        if pin.last is not None:
            pin.last._behind = self
        pin.last = self

    def placed(self, attempt: Attempt, now: float) -> None:
        if not attempt.finished:
            self._placed_at = now
            if self._behind is not None:
                self.cluster.effects.append(Wake(self._behind))

    def _decide(self, now: float) -> Attempt | None:
        pin = self._pin
        if not self.live and not self.history and not self._is_next(now):
            return None
        if not self._step.start and not self.live:
            pin.lost |= self._after_gap
            if pin.lost:
                self._fail(Reason.SEQUENCE_LOST, now)
                return None
            if pin.address is not None and not self.history:
                # Only that replica can answer, so its health does not matter.
                held = self._candidates()
                is_free = admission.with_slot(self, held, now) and not admission.is_behind_others(self, held)
                return self._send(held[0], "first", now) if is_free else self._queue(held, now)
        return super()._decide(now)

    def _is_next(self, now: float) -> bool:
        ahead = self._ahead
        if ahead is None:
            return True
        if self._step.start or ahead._placed_at is None or ahead.spec.stream is not self.spec.stream:
            return False
        due = ahead._placed_at + (0.0 if self._pin.confirmed and not ahead._step.start else START_HOLDS)
        if now < due:
            self.wake_at = min(self.deadline, due)
        return now >= due

    def _is_ordered(self) -> bool:
        return True

    def _candidates(self) -> Sequence[Standing]:
        roster, home = self.cluster.roster, self.cluster.ledger.home
        if self._pin.address is not None and not self._step.start:
            return [roster.node(self._pin.address).standing(self.model)]
        if home is not None and (self.spec.at_home or (home.is_listed and home.health.trouble is None)):
            return [home.standing(self.model)]  # later steps may use shared memory
        if roster.lanes is not None:
            return [roster.lanes.home.standing(self.model)]
        return [roster.node(address).standing(self.model) for address in by_hash(self._key, roster.addresses)]

    def _send(self, standing: Standing, kind: AttemptKind, now: float) -> Attempt:
        pin = self._pin
        pin.address, pin.lost = standing.node.address, False
        pin.confirmed |= self._step.start
        self.follows = None if self._ahead is None else self._ahead.owner
        return super()._send(standing, kind, now)

    def _failed(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        super()._failed(attempt, verdict, reply, now)
        pin, setbacks, self._placed_at = self._pin, self._troubles(), None
        is_followed = self._behind is not None and bool(self._behind.live or self._behind.history)
        missed = verdict.outcome in REFUSALS or verdict.sequence_unknown
        is_under_way = is_followed or (pin.confirmed and not self._step.start)
        if verdict.outcome is Outcome.LOST or (missed and (is_under_way or verdict.may_have_run)):
            # Even if the replica is still there, later steps would give totals that lack this one.
            pin.lost, setbacks.stop = True, Reason.SEQUENCE_LOST
        elif is_followed:
            setbacks.halt(Reason.NO_RETRY_LEFT)  # a retry would be out of order
        elif missed and not self._step.start:
            pin.address = None  # another process started it, if anyone did

    def _ended(self, winner: Attempt | None, reason: Reason | None, now: float) -> None:
        super()._ended(winner, reason, now)
        pin, ahead, behind = self._pin, self._ahead, self._behind
        self._ahead = self._behind = None
        if winner is not None:
            pin.confirmed = True
        if ahead is not None:
            ahead._behind = behind
        if behind is not None:
            behind._ahead = ahead
            # Unless the server judged this step, the next would give a total that silently lacks it.
            is_judged = winner is not None or (bool(self.history) and self.history[-1].outcome in _JUDGED)
            behind._after_gap |= not is_judged
            self.cluster.effects.append(Wake(behind))
            return
        pin.last = ahead
        has_ended = self._step.end and winner is not None
        if ahead is None and (has_ended or (pin.address is None and not pin.lost)):
            self.cluster.affinity.forget(self._key)


def _admits(standing: Standing, now: float) -> bool:
    return standing.trouble is None or standing.has_room(now)
