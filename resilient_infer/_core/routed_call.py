"""A call that any suitable endpoint may answer: where each attempt goes, when the call waits, and when it stops.

It joins the mechanisms. `retries` says what the call's failures allow, `admission` which endpoints have a slot,
`balancer` which of those is best, and `hedging` whether a slow attempt gets a copy. When every live attempt is stuck,
the next is chosen as a retry would be, and is called a rescue. The stuck ones run on, and the first answer wins.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from math import inf

from .._records import AttemptKind, Outcome, Reason
from . import admission, affinity, balancer, fail_fast, hedging, lateness, outages, probing
from .balancer import History
from .breaker import Cause
from .call import Call
from .cancellation import MAX_ABANDONED
from .endpoints import Attempt, Candidate
from .events import HedgeWithheld
from .retries import Retries
from .terms import SHORTEST_DURATION, Scope, Verdict


class RoutedCall(Call):
    # Most calls need none of these.
    _retries: Retries | None = None
    _hedge: hedging.Hedge | None = None
    _waiting_since = _outage_began = inf
    _was_offered = False
    # What a subclass may choose.
    _may_shed = True
    _has_affinity = False

    # What happened

    def attempt_ended(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        cluster = self.cluster
        if verdict.outcome is Outcome.SUCCESS:
            cluster.outliers.succeeded(attempt, now, is_awaited=True)
            if self.spec.affinity is not None and attempt.latency is not None:
                attempt.latency.queueing.record((now - attempt.started) or SHORTEST_DURATION, attempt.ahead)
            if cluster.outages.current:
                cluster.outages.ended(self.model)
            self._answer(attempt, reply, now)
        else:
            verdict = self._interpret(attempt, verdict, now)
            cluster.learn(attempt, verdict, reply, now)
            self._failed(attempt, verdict, reply, now)

    def _interpret(self, attempt: Attempt, verdict: Verdict, now: float) -> Verdict:
        return self.cluster.outliers.interpret(attempt, verdict, now)

    def _failed(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        self._record(attempt, verdict.outcome, now)
        self.cluster.waiters.leave(self)  # it may have been waiting to rescue this attempt
        retries = self._failures()
        retries.add(attempt, verdict, reply, now)
        if retries.met_rejecting_endpoint and not self.cluster.membership.has_peers:
            retries.halt(Reason.CALLER_ERROR)
        if not verdict.is_refusal or verdict.scope is Scope.QUEUE:
            self._waiting_since = self._outage_began = inf  # it got through, so what it waited for is over
        elif self._hedge is not None and self._hedge.attempt is attempt:
            self._hedge.refused()

    def _failures(self) -> Retries:
        if self._retries is None:
            self._retries = Retries(self.cluster, self.model, self.policy.max_attempts, self._waits_for_room_until())
        return self._retries

    def _waits_for_room_until(self) -> float:
        """A call of a bulk job waits out a full queue for as long as it would an outage."""
        if self.spec.bulk is None:
            return -inf
        return inf if self.spec.has_own_timeout else self.began + self._max_wait()

    def _max_wait(self) -> float:
        has_answered, is_resolved = self.cluster.membership.has_answered, self.cluster.lookups.is_resolved
        return outages.max_wait(self.policy.max_wait, has_answered=has_answered, is_resolved=is_resolved)

    def _ended(self, winner: Attempt | None, now: float) -> None:
        if self._hedge is not None:
            self._hedge.settle(winner, now)
        if (retries := self._retries) is not None:
            if retries.fault is not None and winner is not None:
                self.cluster.outliers.blame(*retries.fault, now)
            if retries.settle(winner):
                self.cluster.waiters.wake(self.model)

    def _start_afresh(self, winner: Attempt, now: float) -> None:
        """For a call that goes on after an attempt has won."""
        RoutedCall._ended(self, winner, now)
        self._hedge = self._retries = None
        self._waiting_since = self._outage_began = inf

    # What to do next

    def _decide(self, now: float) -> Attempt | None:
        for attempt in self.live:
            # The mark is as old as the last tick, and the server may have answered something since.
            if not (attempt.is_stuck and attempt.resendable and lateness.is_stuck(attempt, now)):
                self.cluster.waiters.leave(self)
                return self._consider_hedge(attempt, now)
        is_limited = self._is_limited(now)
        if is_limited and not self._was_offered:
            self._was_offered = True
            admission.offer(self, self._candidates(), now)
        if is_limited and admission.is_behind_others(self, self._candidates(), now):
            self.cluster.waiters.wake(self.model)  # its offer may have made room for the first in line
            return self._queue(self._candidates(), now)
        if self._retries is None and not self.live:
            candidates = self._choose_among(now)
            if self.policy.fail_fast_after is not None and self._fails_fast(candidates, now):
                return self._fail(Reason.OUTAGE, now)
            held = self._held(candidates, now) if is_limited or not self.resendable else ()
            places = self._places(candidates, now) if self._has_affinity or self.spec.affinity else None
            best = balancer.choose(self.model, candidates, now, affinity=places, held=held)
            if best is not None:
                return self._send(best, "first", now)
        return self._try_again(self._failures(), now)

    @property
    def _is_tied(self) -> bool:
        """Whether only one endpoint will do. Such a call says nothing of where the others should go."""
        return False

    def _choose_among(self, now: float) -> Sequence[Candidate]:
        """`_choices`, of the primary or the standby that is to take this call. All of them if none can."""
        membership, choices = self.cluster.membership, self._choices(now)
        if not membership.has_standbys or self._is_tied:
            return choices
        has_faulted = self._retries is not None and self._retries.fault is not None
        while not (narrowed := membership.narrow(self.model, choices, has_faulted, now)):
            if not membership.add_standby(now):
                return choices
            choices = self._choices(now)
        return narrowed

    def _fails_fast(self, candidates: Sequence[Candidate], now: float) -> bool:
        cluster, after = self.cluster, self.policy.fail_fast_after
        if after is None or any(each.cause is None for each in candidates) or not cluster.lookups.is_resolved:
            return False
        began = cluster.outages.began(self.model, self._max_wait(), now, is_newcomer=not self.is_waiting)
        if now < (due := fail_fast.begins_at(began, after, max(cluster.resumed_at, cluster.membership.grew_at))):
            self._wake_by(due)
            return False
        # An attempt that is stuck runs on, since that is a guess. A bad target has a better explanation.
        has_hope = fail_fast.has_hope(candidates, now, awaits_probes=self.runs_model and not self.resendable)
        return not (self.live or cluster.lookups.is_misconfigured or has_hope)

    def _choices(self, now: float) -> Sequence[Candidate]:
        """Like `_candidates`, for a call that is about to choose, which may add to them."""
        membership, key = self.cluster.membership, self.spec.affinity
        candidates = membership.candidates(self.model, now)
        return candidates if key is None else affinity.with_preferred(key, self.model, candidates, membership)

    def _places(self, candidates: Sequence[Candidate], now: float) -> Callable[[Candidate], int | None] | None:
        if self._has_affinity:
            return self._affinity
        key = self.spec.affinity
        return None if key is None else affinity.places(key, candidates, self.latency, now).get

    def _affinity(self, candidate: Candidate) -> int | None:
        """The candidate's place in the order that this call prefers, if it has one."""
        return None

    def _is_limited(self, now: float) -> bool:
        """False if `_is_held` would hold nothing back, which is nearly always."""
        return now < self.model.limited_until or admission.has_fixed_limit(self, now)

    def _is_held(self, candidate: Candidate, now: float) -> bool:
        return admission.is_held(self, candidate, now, may_shed=self._may_shed)

    def _held(self, candidates: Sequence[Candidate], now: float) -> set[Candidate]:
        """The candidates that cannot take this call just now, whatever their health."""
        held = {each for each in candidates if self._is_held(each, now)}
        if self._retries is not None:
            held.update(each for each in candidates if self._retries.is_paused(each, now))
        if self.runs_model and not self.resendable:
            # A refusal fails such a call if the model is ready by the time it is checked. Probes take that risk.
            held.update(each for each in candidates if probing.would_refuse(each, now))
        return held

    def _try_again(self, retries: Retries, now: float) -> Attempt | None:
        cluster = self.cluster
        for attempt in self.live:
            retries.add_stuck(attempt)
        if retries.stop is not None:
            return self._fail(retries.stop, now)
        if self.live and not retries.may_rescue():
            return self._fail(Reason.NO_RETRY_LEFT, now)
        # After a fault or a full queue, a new connection to the same server would only add to its load.
        everyone = (
            self._candidates() if retries.met_error and not cluster.membership.has_peers else self._choose_among(now)
        )
        if retries.fault is None and self._fails_fast(everyone, now):
            return self._fail(Reason.OUTAGE, now)
        allowed = [each for each in everyone if retries.allows(each, now) and self._could_rescue(each, now)]
        unconfirmed = set()
        if retries.lost_generation >= 0:  # a connection that has said nothing since may be dead too
            unconfirmed = {
                each for each in allowed if not each.connection.liveness.is_confirmed(retries.lost_generation)
            }
        held = self._held(allowed, now)
        best = balancer.choose(
            self.model,
            allowed,
            now,
            history=retries.history,
            affinity=self._places(allowed, now),
            held=held,
            unconfirmed=unconfirmed,
        )
        if best is None:
            return self._wait_or_fail(retries, everyone, allowed, now)
        if best in unconfirmed:
            others = [each for each in allowed if each in unconfirmed and each.cause is None]
            for each in (best, *others[: int(probing.RESERVE)]):
                cluster.prober.probe_now(each.connection, None, retries.lost_generation, now)
            return self._wait(allowed, ("an answer", self._line_key(everyone, allowed)), now)
        if best.connection.route.priority < retries.least_priority:
            return self._fail(Reason.LOST_TWICE, now)
        if not retries.can_pay():
            return self._wait([], "a refund", now) if retries.may_get_refund() else self._fail(Reason.BUDGET, now)
        doubtful = next(filter(hedging.may_be_needless, self.live), None)
        return self._resend(best, now) if doubtful is None else self._rescue_as_hedge(doubtful, best, now)

    def _rescue_as_hedge(self, doubtful: Attempt, candidate: Candidate, now: float) -> Attempt | None:
        """The stuck attempt's server may only be at work, so its copy is paid for from the hedge budgets."""
        if not hedging.can_afford(doubtful, self.deadline, now):
            if now < (last_chance := hedging.last_chance_at(doubtful, self.deadline)):
                self._wake_by(last_chance)
            return self._wait([], doubtful.connection, now)
        if self._hedge is not None:
            self._hedge.settle(None, now)  # its copy has failed
        self._hedge = hedging.Hedge(self.model)
        self._hedge.sent(attempt := self._resend(candidate, now), doubtful)
        return attempt

    def _could_rescue(self, candidate: Candidate, now: float) -> bool:
        """Whether a rescue there could help. On the same server it helps only if the connection is what failed."""
        if self.live and candidate.cause is not None and not (candidate.cause.is_transient or candidate.has_room(now)):
            return False  # a last resort is no better than where the call is
        for attempt in self.live:
            stuck = attempt.connection
            if candidate.connection is stuck:
                return False
            if candidate.connection.backend is stuck.backend and stuck.breaker.cause is None:
                return False
        return True

    def _resend(self, candidate: Candidate, now: float) -> Attempt:
        kind: AttemptKind = "rescue" if self.live else "retry" if self.history else "first"
        attempt = self._send(candidate, kind, now)
        self._failures().pay(attempt, now)
        return attempt

    def _consider_hedge(self, first: Attempt, now: float) -> Attempt | None:
        cluster, retries, hedge = self.cluster, self._retries, self._hedge
        if not (self.policy.hedging and first.resendable and self.may_copy) or len(self.live) > 1:
            return None
        if (hedge is not None and hedge.attempt is not None) or (retries is not None and not retries.allows_hedge):
            return None
        if now < (due := lateness.slow_at(first)):
            # Until its model has answered once, it cannot be told when a call is slow.
            is_known = first.latency is None or first.usual is not None
            self._wake_by(due if is_known else hedging.recheck_at(first, now) + lateness.STALL_LEAST)
            return None
        if len(cluster.cancellation.abandoned) < MAX_ABANDONED:
            hedge = self._hedge = hedge or hedging.Hedge(self.model)
            was_withheld = hedge.withheld
            free = [each for each in self._choose_among(now) if not self._is_held(each, now)]
            if (candidate := hedge.choose(first, free, self.deadline, now)) is not None:
                hedge.sent(attempt := self._send(candidate, "hedge", now), first)
                return attempt
            if not was_withheld:
                cluster.effects.append(HedgeWithheld(cluster.target, self.model.label, hedge.withheld))
        self._wake_by(hedging.recheck_at(first, now))
        return None

    # When there is nowhere to go

    def _wait_or_fail(
        self, retries: Retries, everyone: Sequence[Candidate], allowed: list[Candidate], now: float
    ) -> Attempt | None:
        paused = [each for each in allowed if retries.is_paused(each, now)]
        if any(self._is_held(each, now) for each in allowed if each not in paused):
            return self._queue(everyone, now)
        awaited = (self._line_key(everyone, allowed), tuple(paused))
        if paused:
            self._wake_by(min(retries.paused_until[each.connection.backend] for each in paused))
            if retries.met_error:  # a full queue is no outage, so `max_wait` does not apply
                self._join(awaited, now)
                return None
        elif not any(each.cause is None for each in allowed):
            if retries.fault is not None:
                return self._fail(Reason.NO_RETRY_LEFT, now)
            if retries.met_rejecting_endpoint:
                return self._fail(Reason.CALLER_ERROR, now)
            if retries.lacks_socket:
                return self._fail(Reason.NO_DESCRIPTORS, now)
            may_turn_up = any(each.hosted.was_seen and each.cause is not Cause.MISSING for each in allowed)
            if retries.met_unknown_model and not may_turn_up:
                return self._fail(Reason.UNKNOWN_MODEL, now)
        # The others may be back too, but this call is not about to try them.
        if self._fails_fast([each for each in everyone if each.cause is None or each.cause.is_transient], now):
            return self._fail(Reason.OUTAGE, now)
        return self._wait(allowed, awaited, now)

    def _line_key(self, everyone: Sequence[Candidate], allowed: list[Candidate]) -> Hashable:
        """None if any member will do, so that a change of members does not move every waiter to a new line."""
        return None if len(allowed) == len(everyone) and everyone is self.model.candidates else tuple(allowed)

    def _queue(self, candidates: Sequence[Candidate], now: float) -> Attempt | None:
        """Waits for a slot. That is no outage, so `max_wait` does not end it."""
        too_late = admission.too_late_at(self, candidates, now) if self._may_shed else self.deadline
        gives_up_at = inf if self.history or self.live else self.began + self.spec.queue_limit
        if now >= gives_up_at:
            self._give_up(Reason.OVERLOAD, None, now)
            return None
        is_untimed = self.spec.queues_untimed and not self.live and any(each.cause is None for each in candidates)
        if now < too_late or (is_untimed and not self.history):
            self._wake_by(min(too_late, gives_up_at))
            if is_untimed:
                self._stop_clock(now)
            is_counted = not admission.is_own_queue(self, candidates, now)
            self._join(admission.slot(self, candidates, now), now, is_counted=is_counted)
            return None
        fails_at, reason = admission.shedding(self, candidates, now)
        if now < fails_at:
            self._wake_by(fails_at)
            self._join(("the end of a limit", self.limit_class), now)
        else:
            self._give_up(reason, None, now)
        return None

    def _wait(self, allowed: list[Candidate], awaited: Hashable, now: float) -> Attempt | None:
        """Waits out an outage."""
        cluster, lookups = self.cluster, self.cluster.lookups
        if not self.live:
            if lookups.is_misconfigured and not allowed:
                self._give_up(Reason.BAD_TARGET, lookups.failure, now)
                return None
            limit = self._max_wait()
            began = cluster.outages.began(self.model, limit, now, is_newcomer=not self.is_waiting)
            self._outage_began, self._waiting_since = min(self._outage_began, began), min(self._waiting_since, now)
            ends = min(
                self._waiting_since + self.spec.wait_limit,
                inf if self.spec.has_own_timeout else self._outage_began + limit,
            )
            if now >= ends:
                return self._stop_waiting(allowed, now)
            self._wake_by(ends)
        self._join(awaited, now)
        return None

    def _stop_waiting(self, allowed: list[Candidate], now: float) -> Attempt | None:
        """What is known of the cluster may be stale, so no call fails without having tried."""
        retries = self._failures()
        if retries.owes_token:
            return self._fail(Reason.BUDGET, now)
        chances = [each for each in allowed if not self._is_held(each, now) and not retries.is_paused(each, now)]
        if self.history:
            chances = [each for each in chances if each.cause is None and retries.history(each) is not History.TRIED]
        chances = [each for each in chances if each.connection.route.priority >= retries.least_priority]
        best = balancer.choose(self.model, chances, now, history=retries.history, may_wait=False)
        return self._fail(Reason.OUTAGE, now) if best is None else self._resend(best, now)

    def _last_cause(self) -> object:
        own = None if self._retries is None else self._retries.reply
        return super()._last_cause() if own is None else own

    def _fail(self, reason: Reason, now: float) -> Attempt | None:
        """Returns None, as the attempt to send."""
        # That an attempt is stuck is a guess, so it is waited for. Only a copy's own answer can take its place.
        if self.live and (not self._failures().is_judged or any(map(hedging.may_be_needless, self.live))):
            self._join(reason, now)
            return None
        self._give_up(reason, self._failures().reply if self.history else self._last_cause(), now)
        return None
