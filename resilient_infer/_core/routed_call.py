"""A call that any suitable replica may answer: where it goes, when it waits, and when it stops."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from math import inf

from .._records import AttemptKind, Outcome, Reason
from . import admission, hedging, picker, waiting
from .call import Call
from .cluster import MAX_ABANDONED
from .events import HedgeWithheld
from .health import Trouble
from .resending import Setbacks
from .state import Attempt, Standing
from .terms import REFUSALS, Verdict


class RoutedCall(Call):
    _setbacks: Setbacks | None = None
    _hedge: hedging.Hedge | None = None
    _reply_is_refusal = True

    # What happened

    def attempt_ended(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        if verdict.outcome is Outcome.SUCCESS:
            self.cluster.judge.attempt_ended(attempt, verdict, reply, now)
            self._answer(attempt, reply, now)
            return
        verdict = self.cluster.judge.refine(attempt, verdict, now)
        self.cluster.judge.attempt_ended(attempt, verdict, reply, now)
        self._failed(attempt, verdict, reply, now)

    def attempt_written_off(self, attempt: Attempt, verdict: Verdict, now: float) -> None:
        self._failed(attempt, verdict, None, now)
        if self._setbacks is not None:
            self._setbacks.lost_at = min(self._setbacks.lost_at, attempt.started)

    def attempt_stuck(self, attempt: Attempt, now: float) -> None:
        super().attempt_stuck(attempt, now)
        self._troubles().add_loss(attempt.node, attempt.started)

    def _failed(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        outcome = verdict.outcome
        self._record(attempt, outcome, now)
        self._troubles().add(attempt, verdict, reply, now)
        if verdict.is_bad_tls and not self.cluster.roster.has_peers:
            self._troubles().halt(Reason.CALLER_ERROR)
        # A refusal explains less than a failure of the request itself, so it does not replace one.
        if self._reply_is_refusal or outcome not in REFUSALS:
            self.reply, self._reply_is_refusal = reply, outcome in REFUSALS
        if self._hedge is not None and self._hedge.attempt is attempt:
            self._hedge.copy_failed(outcome)

    def _troubles(self) -> Setbacks:
        if self._setbacks is None:
            self._setbacks = Setbacks(self.policy.max_attempts)
        return self._setbacks

    def _ended(self, winner: Attempt | None, reason: Reason | None, now: float) -> None:
        model, setbacks = self.model, self._setbacks
        if winner is not None:
            model.retries.earn()
            model.hedges.earn()
        if self._hedge is not None:
            self._hedge.call_ended(winner)
        if setbacks is not None and setbacks.fault is not None:
            standing, started, reply = setbacks.fault
            if winner is not None:
                self.cluster.judge.blame(standing, started, reply, now)
            if setbacks.has_loan:
                model.retries.close_loan(refund=winner is not None)
                self.cluster.waiters.nudge(model)

    # What to do next

    def _decide(self, now: float) -> Attempt | None:
        for attempt in self.live:
            if not attempt.stuck:
                return self._consider_hedge(attempt, now)
        setbacks, roster = self._setbacks, self.cluster.roster
        candidates, is_limited = self._candidates(), admission.is_limited(self, now)
        if is_limited and admission.is_behind_others(self, candidates):
            return self._queue(candidates, now)
        # After a fault or a full queue, another connection would most likely only add to that server's load.
        if candidates is self.model.standings and not (setbacks and setbacks.owes_token and not roster.has_peers):
            roster.spread(self.model, self.cluster.calls, now)
            candidates = self.model.standings
        if setbacks is None:
            free = admission.with_slot(self, candidates, now) if is_limited else candidates
            standing = self._choose_first(self._worth_the_risk(free, now), now)
            if standing is not None:
                return self._send(standing, "first", now)
            setbacks = self._troubles()
        if setbacks.stop is None:
            return self._resend(setbacks, self._with_reserves(candidates), now)
        if not (self.live and setbacks.stop is Reason.LOST_TWICE):  # a stuck attempt may yet answer
            self._fail(setbacks.stop, now)
        return None

    def _with_reserves(self, candidates: Sequence[Standing]) -> Sequence[Standing]:
        if candidates is not self.model.standings or any(each.trouble is None for each in candidates):
            return candidates
        return [*candidates, *self.cluster.roster.reserves(self.model)]

    def _worth_the_risk(self, candidates: Sequence[Standing], now: float) -> Sequence[Standing]:
        """A refusal is no proof if the model is ready by the time of its check, so a probe takes that risk."""
        if self.resendable or not self.runs_model:
            return candidates
        return [each for each in candidates if not self.cluster.judge.is_unready(each, now)]

    def _choose_first(self, candidates: Sequence[Standing], now: float) -> Standing | None:
        # Trials come first, or a replica that has recovered would never be noticed.
        return picker.pick_trial(candidates, now) or picker.pick(self.model, candidates, now)

    def _pick(self, candidates: Sequence[Standing], now: float) -> Standing | None:
        return picker.pick(self.model, candidates, now)

    def _resend(self, setbacks: Setbacks, everyone: Sequence[Standing], now: float) -> Attempt | None:
        stuck_on = [attempt.node for attempt in self.live]
        candidates = [each for each in everyone if setbacks.allows(each) and each.node not in stuck_on]
        rested = [each for each in candidates if setbacks.has_rested(each, now)]
        free = admission.with_slot(self, rested, now)
        group = self._best_group(setbacks, list(self._worth_the_risk(free, now)), candidates, now)
        # A connection that has said nothing since the loss may be dead too, and a second loss is final.
        heard = group
        if setbacks.lost_at > -inf:
            group = picker.proven_lanes(group, setbacks.lost_since)
            heard = [each for each in group if setbacks.has_heard_from(each.node)]
        standing = self._pick(heard, now) or picker.pick_last_resort(heard)
        if standing is not None:
            return self._pay_and_send(setbacks, standing, now)
        if group:
            self.cluster.call_roll((each.node for each in candidates), setbacks.lost_at, now)
            return self._wait(setbacks, candidates, "an answer", now)
        if len(free) < len(rested):
            return self._queue(self._candidates(), now)
        if len(rested) < len(candidates):
            return self._stay_away(setbacks, candidates, everyone, now)
        if setbacks.met_bad_tls and not any(each.trouble is None for each in candidates):
            self._fail(Reason.CALLER_ERROR, now)
        elif setbacks.fault is not None:
            if any(each.trouble is None for each in candidates):
                return self._wait(setbacks, candidates, "room", now)
            self._fail(Reason.NO_RETRY_LEFT, now)
        elif setbacks.met_unknown_model and not _may_turn_up(setbacks, everyone):
            self._fail(Reason.UNKNOWN_MODEL, now)
        else:
            return self._wait(setbacks, candidates, self._awaited(candidates, everyone), now)
        return None

    def _stay_away(
        self, setbacks: Setbacks, candidates: list[Standing], everyone: Sequence[Standing], now: float
    ) -> Attempt | None:
        """Until a replica that has asked for a pause may be tried again."""
        attempt = None
        if setbacks.owes_token:  # a busy replica is no outage
            self.cluster.waiters.leave(self)
        else:
            attempt = self._wait(setbacks, candidates, self._awaited(candidates, everyone), now)
        if self.ending is None:
            self.wake_at = min(self.wake_at, *(at for at in setbacks.busy_until.values() if at > now))
        return attempt

    def _awaited(self, candidates: list[Standing], everyone: Sequence[Standing]) -> Hashable:
        """Members change with each tick of a large cluster's outage. A line named after them would wake in full."""
        is_any = len(candidates) == len(everyone) and self._candidates() is self.model.standings
        return "any member" if is_any else tuple(candidates)

    def _best_group(
        self, setbacks: Setbacks, rested: list[Standing], candidates: list[Standing], now: float
    ) -> list[Standing]:
        """The most promising replicas that may be sent to now."""
        with_room = [each for each in rested if each.has_room(now)]
        healthy = [each for each in with_room if each.trouble is None]
        untried = [each for each in healthy if each.node not in setbacks.tried]
        if untried or healthy or with_room:
            return untried or healthy or with_room
        returning = picker.pick_if_pressed(rested, now)
        if returning is not None:
            return [returning]
        hopeful = [each for each in candidates if each.is_worth_waiting_for]
        if any(each.trouble is None for each in hopeful):
            return []
        broken = [each for each in rested if not each.is_worth_waiting_for]
        # An attempt on a silent replica ends only when connecting times out, so one is enough.
        broken = [
            each
            for each in broken
            if each.node.health.trouble is not Trouble.SILENT or not (hopeful or each.node in setbacks.tried)
        ]
        if any(each.has_had_model for each in hopeful):
            broken = [each for each in broken if each.node not in setbacks.tried]
        fresh = [each for each in broken if each.node not in setbacks.tried]
        least_bad = picker.pick_last_resort(fresh or broken)
        return [] if least_bad is None else [least_bad]

    def _pay_and_send(self, setbacks: Setbacks, standing: Standing, now: float) -> Attempt | None:
        budget = self.model.retries
        if setbacks.owes_token:
            as_loan = setbacks.fault is not None and not setbacks.has_loan
            if not budget.spend(as_loan=as_loan):
                if as_loan and budget.on_loan:
                    return self._wait(setbacks, [], "a refund", now)
                self._fail(Reason.BUDGET, now)
                return None
            setbacks.owes_token = False
            setbacks.has_loan |= as_loan
        elif setbacks.met_unknown_model and _is_missing(standing, now) and not budget.spend(as_loan=False):
            missing = (each for each in (standing, *self.model.standings) if _is_missing(each, now))
            setbacks.ruled_out.update((each.node, now) for each in missing)
            return self._resend(setbacks, self._with_reserves(self._candidates()), now)
        return self._send(standing, self._next_kind(), now)

    def _next_kind(self) -> AttemptKind:
        return "rescue" if self.live else "retry" if self.history else "first"

    def _wait(self, setbacks: Setbacks, candidates: list[Standing], awaited: Hashable, now: float) -> Attempt | None:
        cluster = self.cluster
        if cluster.is_refused and not candidates and not self.live:
            self.give_up(Reason.BAD_TARGET, now, reply=cluster.lookup_failure)
            return None
        limit = self.policy.max_wait
        if limit is None:
            limit = waiting.MAX_WAIT if cluster.roster.ever_answered else waiting.MAX_WAIT_UNPROVEN
        if not cluster.is_resolved:
            limit = max(limit, waiting.MAX_WAIT_UNPROVEN)
        newcomer = self not in cluster.waiters
        began = waiting.outage_start(self.model, limit, now, newcomer=newcomer)
        setbacks.outage_began = min(setbacks.outage_began, began)
        setbacks.began_waiting = min(setbacks.began_waiting, now)
        patience_ends = setbacks.began_waiting + self.spec.wait_limit
        if not self.spec.patient:
            patience_ends = min(patience_ends, setbacks.outage_began + limit)
        if not self.live:
            if now >= patience_ends:
                return self._stop_waiting(setbacks, candidates, now)
            self.wake_at = min(self.deadline, patience_ends)
        self._join(awaited, now)
        return None

    def _join(self, awaited: Hashable, now: float) -> None:
        waiters = self.cluster.waiters
        if self not in waiters and len(waiters) >= self.policy.max_waiters and not self.live:
            self.give_up(Reason.TOO_MANY_WAITERS, now, reply=None)
        else:
            waiters.join(self, waiting.Line(self.model, awaited))

    def _queue(self, candidates: Sequence[Standing], now: float) -> Attempt | None:
        """This is no outage, so only the deadline ends it."""
        too_late = admission.too_late_at(self, candidates, now)
        if now >= too_late:
            self.give_up(Reason.OVERLOAD, now, reply=None)
            return None
        self.wake_at = min(too_late, admission.look_again_at(candidates, now))
        self._join(admission.turn(self, candidates), now)
        return None

    # Giving up

    def _stop_waiting(self, setbacks: Setbacks, candidates: list[Standing], now: float) -> Attempt | None:
        # What is known of the cluster may be stale, so no call fails without having tried.
        chances = [
            each
            for each in admission.with_slot(self, candidates, now)
            if not self.history
            or (each.trouble is None and each.node not in setbacks.tried and setbacks.has_rested(each, now))
        ]
        standing = picker.pick_last_resort(chances)
        if standing is not None and not setbacks.owes_token:
            return self._send(standing, self._next_kind(), now)
        self._fail(Reason.BUDGET if setbacks.owes_token else Reason.OUTAGE, now)
        return None

    def _fail(self, reason: Reason, now: float) -> None:
        self.give_up(reason, now, reply=self.reply if self.history else self._last_cause())

    def _consider_hedge(self, first: Attempt, now: float) -> Attempt | None:
        hedge, setbacks = self._hedge, self._setbacks
        if not (self.resendable and self.policy.hedging) or len(self.live) > 1:
            return None
        if (hedge and hedge.attempt) or (setbacks and (setbacks.stop or setbacks.lost_at > -inf)):
            return None
        roster = self.cluster.roster
        if not roster.has_peers or roster.home_for(self.spec) or (setbacks and (setbacks.fault or setbacks.busy_until)):
            return None
        due = hedging.due_at(first)
        if now >= due and self.cluster.abandoned < MAX_ABANDONED:
            hedge = self._hedge = hedge or hedging.Hedge(self.model)
            reported = hedge.withheld
            roster.spread(self.model, self.cluster.calls, now)
            free = admission.with_slot(self, self.model.standings, now)
            others = [each for each in free if each is not first.standing]
            standing = hedge.choose(first, others, self.deadline, now)
            if standing is not None:
                hedge.attempt = self._send(standing, "hedge", now)
                return hedge.attempt
            if not reported:
                self.cluster.effects.append(HedgeWithheld(self.cluster.target, self.model.label, hedge.withheld))
        self.wake_at = min(self.deadline, due if now < due else hedging.recheck_at(first, now))
        return None


def _is_missing(standing: Standing, now: float) -> bool:
    """It has said lately that it lacks the model."""
    return standing.trouble is Trouble.MISSING and not standing.has_room(now)


def _may_turn_up(setbacks: Setbacks, everyone: Sequence[Standing]) -> bool:
    """Whether a replica that cannot be asked just now is likely to have the model."""
    return any(setbacks.allows(each) and (each.has_had_model or each.trouble is None) for each in everyone)
