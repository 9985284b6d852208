"""Everything that a process knows about one target, and the counts of what it has sent there."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from math import inf
from random import Random
from typing import TYPE_CHECKING

from .._records import Outcome, Replica
from ..policy import Policy
from . import picker, rescue
from .affinity import Affinity
from .effects import Abort, Attend, Effect, LookUp, Probe, Wake
from .events import LookupFailed
from .health import Trouble
from .judge import Judge
from .ledger import Ledger
from .probing import Prober
from .roster import Roster
from .snapshot import snapshot
from .state import GLANCE, IDLE_AFTER, Attempt, Model, Node
from .terms import Front, Listing, ProbeResult, Verdict, Wire
from .waiting import Waiters

if TYPE_CHECKING:
    from .call import Call

TICK = 0.1  # small beside the probe timeout, which dominates how soon trouble is noticed
LOOKUP_EVERY = 5.0  # the shortest TTL that cluster DNS uses
LOOKUP_AFTER_FAILURE = 1.0
# An attempt that nobody waits for is cancelled after this long, or ten usual latencies if that is more.
ABANDONED_LIFETIME = 60.0
SPARED_LIFETIME = 300.0  # where a cancel does harm: well beyond TorchServe's own limit of 120 s
MAX_ABANDONED = 1024  # each holds its request in memory
MAX_MODELS = 20_000  # twice what a large ModelMesh serves; idle ones are forgotten beyond it

_WRITTEN_OFF = Verdict(Outcome.LOST, "it stopped answering")


class Cluster:
    def __init__(
        self,
        target: str,
        addresses: Sequence[str] | None,
        wire: Wire,
        random: Random,
        front: Front = Front.NONE,
        lookup_every: float | None = None,
    ) -> None:
        """`addresses` is None for a target that has to be looked up."""
        self.target = target
        self.effects: list[Effect] = []
        self.wire = wire
        self.ledger = Ledger(self.effects)
        self.affinity = Affinity()
        self.roster = Roster(front, wire, self.effects, self.ledger, self.affinity, random)
        self.judge = Judge(target, self.effects, self.ledger, self.roster, wire, random)
        self.waiters = Waiters(target, self.effects)
        self.calls = 0
        self.abandoned = 0
        self.used_at = -inf
        self.is_resolved = addresses is not None
        self.is_refused = False  # there is no address, for a reason that waiting will not cure
        self.lookup_failure: object = None
        self._lookup_problem = ""
        self._lookup_every = lookup_every or LOOKUP_EVERY
        self._random = random
        self._prober = Prober(random, wire)
        self._models: OrderedDict[tuple[str, str], Model] = OrderedDict()
        self._attended = False
        self._looked_up_at = -inf if addresses is None else inf
        self.roster.set(addresses or ())

    def looked_up(self, listing: Listing, failure: object, now: float) -> None:
        """`failure` is the reply for calls that find no address."""
        self._looked_up_at, self.is_resolved, self.lookup_failure = now, True, failure
        if listing.is_doubtful and listing.addresses == ():
            self.roster.set([each.address for each in self.snapshot(now) if each.state == "up"])
        elif listing.addresses is not None:
            self.roster.set(listing.addresses, listing.leaving)
        self.is_refused = listing.is_refusal and not self.roster.members
        if listing.problem and listing.problem != self._lookup_problem:
            self.effects.append(LookupFailed(self.target, "", listing.problem))
        self._lookup_problem = listing.problem
        self.waiters.nudge_all()

    def model(self, name: str, version: str) -> Model:
        model = self._models.get((name, version))
        if model is None:
            for _ in range(min(2, len(self._models) + 1 - MAX_MODELS)):  # two, to shrink after all were in use
                self._forget_a_model()
            model = self._models[name, version] = Model(name, version, self._random.randrange(1 << 16))
        return model

    def _forget_a_model(self) -> None:
        for _ in range(min(len(self._models), GLANCE)):
            key, model = next(iter(self._models.items()))
            self._models.move_to_end(key)
            if not model.calls and not any(standing.attempts for standing in model.standings):
                del self._models[key]
                self.judge.forget(model)
                for node in self.roster.nodes.values():
                    if (standing := node.standings.pop(model, None)) is not None:
                        node.ailing.pop(standing, None)
                        node.erring.pop(standing, None)
                return

    # Counting

    def call_began(self, model: Model) -> None:
        self.calls += 1
        model.calls += 1
        if not self._attended:
            self._attended, self.is_refused = True, False  # it may have been put right since
            self.effects.append(Attend())

    def left_unattended(self, now: float) -> None:
        """No ticks will come, so the next call has to ask again."""
        self._attended = False

    def call_ended(self, model: Model, now: float) -> None:
        self.calls -= 1
        model.calls -= 1
        self.used_at = model.used_at = now

    def begin(self, attempt: Attempt) -> None:
        node, standing, now = attempt.node, attempt.standing, attempt.started
        node.attempts[attempt] = standing.attempts[attempt] = None
        node.peer.running += attempt.runs_model
        standing.limit.running += attempt.latency is not None
        if not (node.health.unlimited and standing.health.unlimited):
            node.health.admit(attempt, now)
            standing.health.admit(attempt, now)
        if now < node.unanswered_since:
            node.unanswered_since = now

    def finish(self, attempt: Attempt) -> None:
        node, standing = attempt.node, attempt.standing
        del node.attempts[attempt], standing.attempts[attempt]
        node.peer.running -= attempt.runs_model
        standing.limit.running -= attempt.latency is not None
        node.health.release(attempt)
        standing.health.release(attempt)
        self.abandoned -= attempt.call is None
        attempt.finished, attempt.call = True, None
        if self.waiters.queued:
            self.waiters.offer_slot()

    def report(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        """An attempt came to its end. Any but the first report of it is ignored."""
        if attempt.finished or attempt.aborted:
            return
        call = attempt.call
        outcome = verdict.outcome
        if outcome is Outcome.DEADLINE:
            if call is None:
                self.judge.abandoned_expired(attempt, now)
            self._let_go(attempt, now)
        else:
            self.finish(attempt)
        if outcome is Outcome.SUCCESS and (latency := attempt.latency) is not None:
            standing, deadline = attempt.standing, None if call is None else call.deadline
            standing.limit.answered(now - attempt.started, latency.quickest, deadline, now)
            standing.model.note_limit(standing.limit)
        if call is not None:
            call.attempt_ended(attempt, verdict, reply, now)
        elif attempt.latency is not None:
            self.judge.attempt_ended(attempt, verdict, reply, now)
        if self.waiters:
            self.waiters.nudge(attempt.standing.model)

    def request_sent(self, attempt: Attempt, now: float) -> None:
        attempt.is_sending = False

    def abort(self, attempt: Attempt, now: float) -> None:
        self.effects.append(Abort(attempt))
        self._let_go(attempt, now)

    def _let_go(self, attempt: Attempt, now: float) -> None:
        attempt.aborted = True
        usual = attempt.latency.usual if attempt.latency is not None else None
        if self.wire.cancel_stops_work or usual is None or attempt.call is None:
            self.finish(attempt)
        else:
            # The server does not notice, so the attempt is load for as long as it is likely to run.
            # Scaling that by the attempts ahead would feed on itself, and the usual latency includes a queue.
            self._abandon(attempt, now + usual)

    def _abandon(self, attempt: Attempt, until: float) -> None:
        attempt.call, attempt.expires = None, until
        self.abandoned += 1

    def drop_unwanted(self, attempt: Attempt, now: float) -> None:
        """The call has been cancelled, or its deadline has passed."""
        if attempt.spared_for and self.abandoned < MAX_ABANDONED:
            self._abandon(attempt, now + attempt.spared_for)
        else:
            self.abort(attempt, now)

    def reprieve(self, attempt: Attempt, policy: Policy) -> float:
        """How long an attempt is to run on after its caller has gone, or 0 if it is to be cancelled."""
        if policy.cancel_losers or not attempt.runs_model:
            return 0.0
        if self.wire.cancel_harms_server:
            return SPARED_LIFETIME
        # A server that takes one request at a time is still busy with it, and only its reply says until when.
        server = attempt.node.server or self.judge.last_server
        must_be_seen_out = policy.max_in_flight and not (server and server.answers_while_busy)
        return _lifetime(attempt) if must_be_seen_out and attempt.latency is not None else 0.0

    @staticmethod
    def reprieve_for_miss(attempt: Attempt, policy: Policy) -> float:
        return 0.0 if policy.cancel_losers or attempt.latency is None else _lifetime(attempt)

    def drop_loser(self, attempt: Attempt, cancel: bool | None, now: float) -> None:
        """Another attempt has answered the call."""
        if attempt.spared_for:
            self.drop_unwanted(attempt, now)
            return
        if cancel is None:
            server = attempt.node.server
            is_safe = server is not None and server.survives_cancel and self.wire.cancel_stops_work
            # A trial runs on, or its replica would never be judged.
            cancel = is_safe and not attempt.is_trial
        if cancel or attempt.latency is None or self.abandoned >= MAX_ABANDONED:
            if attempt.latency is not None and attempt.kind == "first":
                picker.record_duration(attempt, now - attempt.started)  # or slowness would go unseen
            self.abort(attempt, now)
        else:
            self._abandon(attempt, now + _lifetime(attempt))

    # Watching

    def call_roll(self, nodes: Iterable[Node], since: float, now: float) -> None:
        if self._prober.call_roll(nodes, since, now):
            self.effects.append(Attend())

    def probed(self, probe: Probe, result: ProbeResult | None, now: float) -> None:
        """`result` is None if the probe could not be sent."""
        probe.node.probing = False
        if result is None:
            probe.node.in_doubt = False
        else:
            self.judge.probe_ended(probe, result, now)
        self.waiters.nudge_all()
        if any(node.silent_since <= now and node.attempts for node in self.roster.nodes.values()):
            self.effects.append(Attend())
        if probe.node.replaces is not None and not probe.node.is_member:
            self.effects.append(Attend())

    def tick(self, now: float) -> bool:
        """Do what depends on time alone. False once there is nothing to watch."""
        roster = self.roster
        in_use = self.calls > 0 or now - self.used_at < IDLE_AFTER
        roster.tick(self.calls, now, in_use=in_use)
        for node in list(roster.nodes.values()):
            if node.attempts:
                self._watch(node, now)
        if in_use:
            self.effects.extend(self._prober.due(roster, now))
            self._look_up_if_due(now)
            self.ledger.restore_if_due(now)
            self.waiters.report_long_outages(self._lookup_problem, now)
            self.waiters.nudge_all()
        self._attended = in_use
        return in_use or self.abandoned > 0

    def _look_up_if_due(self, now: float) -> None:
        doubtful = self.judge.failed_at > self._looked_up_at or self.lookup_failure or self.waiters
        if now - self._looked_up_at >= min(self._lookup_every, LOOKUP_AFTER_FAILURE if doubtful else inf):
            self._looked_up_at = now
            self.effects.append(LookUp())

    def _watch(self, node: Node, now: float) -> None:
        is_overdue = now - next(iter(node.attempts)).started > rescue.STALLED_LEAST
        if node.health.trouble is None and not (node.ailing or self.abandoned or is_overdue):
            return
        if node.health.trouble is Trouble.SILENT and node.silent_since <= now:
            heard = any(other.answered_at > node.silent_since for other in self.roster.members)
            if not heard:
                self.call_roll(self.roster.members, node.silent_since, now)
        for attempt in list(node.attempts):
            if attempt.finished:
                continue
            call = attempt.call
            if call is None:
                if now >= attempt.expires:
                    self.judge.abandoned_expired(attempt, now)
                    self.abort(attempt, now)
                continue
            if self.judge.may_explain_silence(attempt, now):
                continue
            self.roster.update(attempt.standing.model)
            self._rescue(attempt, call, now)

    def _rescue(self, attempt: Attempt, call: Call, now: float) -> None:
        may_copy = attempt.resendable and not attempt.stuck
        is_stuck = may_copy and rescue.is_stuck(attempt, now)
        if rescue.is_hopeless(attempt, now) or (is_stuck and call.spec.address is not None):
            self.abort(attempt, now)
            call.attempt_written_off(attempt, _WRITTEN_OFF, now)
            self.effects.append(Wake(call))
        elif is_stuck:
            call.attempt_stuck(attempt, now)
            self.effects.append(Wake(call))
        elif attempt.stuck or (may_copy and len(call.live) == 1 and rescue.has_stalled(attempt, now)):
            # It may be only slow, so it is not cut off unless the copy wins. Ticks stand in for its driver's timer.
            if not attempt.stuck:
                call.attempt_stuck(attempt, now)
            self.effects.append(Wake(call))

    def snapshot(self, now: float) -> tuple[Replica, ...]:
        return snapshot(self.roster, now)


def _lifetime(attempt: Attempt) -> float:
    return max(ABANDONED_LIFETIME, 10 * ((attempt.latency and attempt.latency.usual) or 0.0))
