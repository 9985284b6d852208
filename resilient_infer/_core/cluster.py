"""Everything behind one target. It joins the mechanisms, and is what the runtime reports to."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from math import inf
from random import Random

from .._records import Outcome, Replica
from . import lateness
from .cancellation import Cancellation
from .effects import Effect, Probe, StartTicks, Wake
from .endpoints import MODELS_A_TICK, Attempt, Connection, Model, Usage
from .outages import Outages
from .outliers import OutlierDetector
from .parts import Part, build
from .probing import Prober
from .snapshot import snapshot
from .sockets import SocketLimit
from .terms import Listing, ProbeResult, Scope, Verdict, Wire
from .waiting import Waiters

TICK = 0.1  # small beside the probe timeout, which dominates how soon trouble is noticed
# While all calls are streams that flow, only a new silence is to be watched for, and that is given seconds anyway.
# Ten ticks a second would cost a third as much CPU as the tokens of a slow stream do.
STREAMING_TICK = 0.5
# A driver need not keep a timer for a hedge, since a tick wakes a call that has stalled. That comes this late so that a
# dead worker's error, which takes a second, arrives first and ejects it.
REMIND_AFTER = 1.5
MAX_MODELS = 20_000  # twice what the largest model meshes serve; beyond it, idle models are forgotten


class Cluster:
    def __init__(self, target: str, parts: Sequence[Part], wire: Wire, random: Random) -> None:
        """`parts` is one plain target, or a primary and its standbys."""
        self.target, self.wire = target, wire
        self.effects: list[Effect] = []
        membership, self.lookups = build(target, parts, wire, self.effects, random)
        self.membership = membership
        self.outliers = OutlierDetector(target, membership, self.lookups, self.effects, random)
        self.prober = Prober(membership, self.outliers, wire, self.effects, random)
        self.waiters = Waiters(self.effects)
        self.outages = Outages(target, self.effects)
        self.cancellation = Cancellation(wire, self.waiters, self.effects)
        self.models: OrderedDict[tuple[str, str], Model] = OrderedDict()
        self.usage = Usage()
        self.sockets = SocketLimit(target, wire, self.usage, self.effects)
        self.is_ticking = False
        self.resumed_at = -inf
        self.next_tick_in = TICK
        self._random = random

    # What calls report

    def add_model(self, name: str, version: str) -> Model:
        for _ in range(min(2, len(self.models) + 1 - MAX_MODELS)):  # two, so that it shrinks after all were in use
            self._forget_an_idle_model()
        model = Model(name, version, self._random.randrange(1 << 16), self.usage)
        self.models[name, version] = model
        return model

    def resume(self, now: float) -> None:
        """A call is made while no ticks are coming."""
        self.is_ticking, self.resumed_at = True, now
        self.lookups.resume(now)
        self.effects.append(StartTicks())

    def learn(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        """Draws the lessons of a failure that hold for other calls too."""
        connection, candidate, cause = attempt.connection, attempt.candidate, attempt.candidate.breaker.cause
        if verdict.scope is Scope.PROCESS:
            self.sockets.ran_out(connection.endpoint, now)
            return
        self.outliers.failed(attempt, verdict, reply, now)
        if verdict.scope in (Scope.QUEUE, Scope.REQUEST_OR_MODEL) and candidate.cause is None:
            self.outages.ended(candidate.model)
        if candidate.breaker.cause is not cause and verdict.is_refusal and verdict.waiting_helps:
            # The model may be gone for good, which only a probe can tell the calls that would wait for it.
            self.prober.probe_now(connection, candidate, candidate.breaker.generation, now)
        elif connection.liveness.needs_probe and connection.breaker.cause is None:
            self.prober.probe_now(connection, None, connection.liveness.doubted_generation, now)

    # What the runtime reports

    def report(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        """An attempt came to its end. Any but the first report of it is ignored."""
        if attempt.finished or attempt.aborted:
            return
        call, model = attempt.call, attempt.candidate.model
        if verdict.outcome is Outcome.DEADLINE:
            if call is None:
                self.outliers.loser_expired(attempt, now)
            self.cancellation.cut_off(attempt, now)
        elif call is None:
            self.cancellation.finish(attempt)
        else:
            attempt.finish()
        if call is not None:
            call.attempt_ended(attempt, verdict, reply, now)
        elif attempt.latency is not None and verdict.outcome is Outcome.SUCCESS:
            self.outliers.succeeded(attempt, now, is_awaited=False)
        elif attempt.latency is not None:
            self.learn(attempt, verdict, reply, now)
        if self.waiters.calls:
            self.waiters.offer_slot()
            self.waiters.wake(model)

    def request_sent(self, attempt: Attempt, now: float) -> None:
        """The last byte of a large request has been written."""
        attempt.mark_sent(now)
        if attempt.call is not None and attempt.resendable and self.membership.has_peers:
            self.effects.append(Wake(attempt.call))  # it can now tell when a hedge is due

    def abort(self, attempt: Attempt, now: float) -> None:
        """The runtime cannot let this attempt run on, though its call has ended."""
        if not (attempt.finished or attempt.aborted):
            self.cancellation.abort_loser(attempt, now)

    def probed(self, probe: Probe, result: ProbeResult | None, now: float) -> None:
        """`result` is None if the probe could not be sent."""
        self.prober.ended(probe, result, now)
        self._wake_late_calls(probe.connection, now)
        self.waiters.wake_all()

    def looked_up(self, priority: int, listing: Listing, failure: object, now: float) -> None:
        """`failure` is the reply for calls that find no address."""
        self.lookups.answered(priority, listing, failure, now)
        self.waiters.wake_all()

    def listing_confirmed(self, priority: int, now: float) -> None:
        """The answer to `LookUp` from a source that is being watched, and has nothing new."""
        self.lookups.confirmed(priority)
        self.waiters.wake_all()

    def tick(self, now: float) -> bool:
        """Does what depends on time alone. False once there is nothing left to watch."""
        for attempt in [each for each, until in self.cancellation.abandoned.items() if now >= until]:
            self.outliers.loser_expired(attempt, now)
            self.cancellation.abort(attempt, now)
        self.membership.close_unused(now)
        self.is_ticking = self.usage.is_recent(now)
        if self.is_ticking:
            self.membership.tick(self.usage.calls, now)
            self.lookups.tick(now, has_waiters=bool(self.waiters.calls))
            self.prober.tick(now)
            for connection in self.membership.connections.values():
                self._wake_late_calls(connection, now)
            self.outages.report(self.waiters.models(), self.lookups.problem, now)
            self.waiters.wake_all()
        self.next_tick_in = STREAMING_TICK if self._has_only_flowing_streams(now) else TICK
        return self.is_ticking or bool(self.cancellation.abandoned)

    def ticks_failed(self, now: float) -> None:
        """No ticks will come, so the next call has to ask for them again."""
        self.is_ticking = False

    def count_healthy(self, name: str, version: str, now: float) -> int:
        """The endpoints that are not known to fail a model, without the standbys of those."""
        model, members = self.models.get((name, version)), self.membership.members
        candidates = () if model is None else model.candidates_on(members)
        healthy = [each.connection for each in candidates if not (each.cause or each.connection.tier)]
        return len({each.endpoint for each in healthy if each.route.priority == healthy[0].route.priority})

    def snapshot(self, now: float) -> tuple[Replica, ...]:
        return snapshot(self.membership, now)

    def _has_only_flowing_streams(self, now: float) -> bool:
        flowing = 0
        for connection in self.membership.connections.values() if self.usage.calls else ():
            for attempt in connection.attempts:
                if attempt.output is None or now - attempt.output.silent_since > lateness.QUIET_LEAST:
                    return False
                flowing += 1
        return 0 < flowing == self.usage.calls

    def _wake_late_calls(self, connection: Connection, now: float) -> None:
        """Wakes calls whose attempts have become stuck, and those that have stalled and are overdue to be advanced."""
        has_bad_news = connection.breaker.cause is not None or bool(connection.failing)
        for attempt in connection.attempts:
            if not has_bad_news and not attempt.is_stuck and now - attempt.started < lateness.STALL_LEAST:
                return  # the rest are younger still
            if (call := attempt.call) is None or attempt.is_committed:
                continue
            is_stuck = lateness.is_stuck(attempt, now)
            is_overdue = (
                attempt.resendable and call.wake_at + REMIND_AFTER <= now and now >= lateness.stalls_at(attempt)
            )
            if is_overdue or is_stuck is not attempt.is_stuck:
                attempt.mark_stuck(is_stuck)
                self.effects.append(Wake(call))

    def _forget_an_idle_model(self) -> None:
        for _ in range(min(len(self.models), MODELS_A_TICK)):
            key, model = next(iter(self.models.items()))
            self.models.move_to_end(key)
            if not model.usage.calls and not any(each.attempts for each in model.candidates):
                del self.models[key]
                self.outages.ended(model)
                self.membership.forget(model)
                return
