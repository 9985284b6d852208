"""What replies and probes say about a replica. Real replies outrank probes."""

from __future__ import annotations

from dataclasses import replace
from math import inf
from random import Random

from .._records import Outcome, ReplicaState
from . import picker
from .effects import Attend, Effect, Probe
from .events import ReplicaChanged
from .health import LONGEST_EJECTION, PASSING, Health, Trouble
from .ledger import Ledger
from .roster import Roster
from .state import Attempt, Model, Node, Standing, note
from .terms import Finding, ProbeResult, Server, Verdict, Wire

# Two failures in a row can be chance. With three, a bad replica gets under 1% of first attempts.
STRIKES = 3
# Triton has one text for a model that is loading and one that is gone, and a probe tells which. Its
# word holds this long, so that calls to a model that is gone fail at once.
MISSING_HOLDS = 1.0
# A probe's word that a model is not ready holds this long, which covers its wait for a turn among other probes.
UNREADY_HOLDS = 3.0
# A server whose probes queue behind its work is silent only after this many times the work in line.
BUSY_SILENCE_FACTOR = 10
BUSY_SILENCE_UNMEASURED = 60.0  # the slowest model that the defaults are meant for

_UNANSWERED = (Outcome.NOT_SENT, Outcome.LOST, Outcome.DEADLINE, Outcome.CANCELLED)
_WORKS = "it answered a call"
_ABSENT = (Trouble.NOT_READY, Trouble.MISSING)


class Judge:
    def __init__(
        self, target: str, effects: list[Effect], ledger: Ledger, roster: Roster, wire: Wire, random: Random
    ) -> None:
        self._ledger, self._roster, self._wire = ledger, roster, wire
        self._target = target
        self._effects = effects
        self._random = random
        self._said_out: set[tuple[str, str]] = set()  # addresses with lanes, and models
        self.last_server: Server | None = None  # the best guess for a replica that has not been asked
        self.failed_at = -inf  # the last sign that the list of addresses may be out of date

    def attempt_ended(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        node, outcome = attempt.node, verdict.outcome
        if outcome is Outcome.SUCCESS and attempt.runs_model and self._is_all_well(attempt.standing):
            self._answered(node, attempt.started, now)
            node.losses, node.replied_at = 0, now
            self._inference_succeeded(attempt, now)
        elif outcome is Outcome.NOT_SENT:
            self._unreachable(node, verdict.why, reply, attempt.started, now)
        elif verdict.is_bad_tls:
            self._eject(node, None, Trouble.FAILING, verdict.why, reply, attempt.started, now)
        elif outcome is Outcome.LOST and not verdict.worker_died:
            self._connection_lost(attempt, verdict, reply, now)
        elif outcome not in _UNANSWERED or verdict.worker_died:
            self._answered(node, attempt.started, now)
            node.losses, node.replied_at = 0, now
            if not node.health.unlimited:
                self._readmit(node, None, attempt.started)
            self._model_replied(attempt, verdict, reply, now)
            if self._said_out and node.is_fronted and node.health.trouble is None:
                self._announce(node, None, "up", _WORKS)
                if outcome is Outcome.SUCCESS and attempt.standing.trouble is None:
                    self._announce(node, attempt.standing, "up", _WORKS)

    def _is_all_well(self, standing: Standing) -> bool:
        """Nearly always, so a success then skips what could only bring a replica back."""
        is_known = standing.has_had_model and standing.model.outage_since is None
        return is_known and standing.health.unlimited and standing.node.health.unlimited and not self._said_out

    def _connection_lost(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        node = attempt.node
        if attempt.started < node.lost_at:
            return  # one broken connection loses every call on it
        node.lost_at, node.server, node.in_doubt = now, None, True
        node.losses += 1
        self.failed_at = self._roster.setback_at = now
        self._suspect(node)
        if node.losses >= STRIKES and node.health.trouble is not Trouble.SILENT:
            self._eject(node, None, Trouble.FAILING, verdict.why, reply, attempt.started, now)

    def _model_replied(self, attempt: Attempt, verdict: Verdict, reply: object, now: float) -> None:
        standing, outcome = attempt.standing, verdict.outcome
        health, ran = standing.health, attempt.runs_model
        if ran and outcome in (Outcome.BUSY, Outcome.FAULT):
            standing.errors += 1
            standing.erred_at = standing.model.successes
            note(attempt.node.erring, standing)
        if verdict.may_be_full and attempt.latency is not None and standing.limit.running and not standing.trouble:
            # It holds other calls, and ejecting it would leave it idle just when it is needed most. If it has no
            # workers it refuses those too, and the last refusal ejects it.
            standing.limit.filled(now)
            standing.model.note_limit(standing.limit)
            return
        trouble = None
        if outcome is Outcome.NOT_READY:
            standing.has_had_model = standing.model.was_seen = True
            trouble = Trouble.NOT_READY
        elif outcome is Outcome.UNKNOWN_MODEL:
            trouble = Trouble.MISSING
        elif verdict.worker_died:
            trouble = Trouble.WORKER_DIED
        elif outcome is Outcome.FAULT and health.trouble in (Trouble.FAILING, Trouble.WORKER_DIED):
            trouble = health.trouble
        if trouble is not None:
            self._eject(attempt.node, standing, trouble, verdict.why, reply, attempt.started, now)
            return
        if outcome is Outcome.SUCCESS:
            standing.has_had_model = standing.model.was_seen = True
            if ran:
                self._inference_succeeded(attempt, now)
        # Any other reply shows that the model is there, but only an inference shows that it works.
        works = ran and outcome is Outcome.SUCCESS
        present = outcome is not Outcome.CALLER_ERROR and health.trouble in (None, *_ABSENT)
        if works or present:
            standing.model.outage_since = None
            if not health.unlimited:
                self._readmit(attempt.node, standing, attempt.started)

    def _inference_succeeded(self, attempt: Attempt, now: float) -> None:
        standing, model = attempt.standing, attempt.standing.model
        if standing.errors:
            attempt.node.erring.pop(standing, None)
        standing.blames = standing.errors = 0
        standing.replied_at = standing.found_at = now
        if self._ledger.entries:
            self._ledger.model_served(model.name, attempt.started)
        if attempt.latency is not None:
            model.successes += 1
            picker.record_duration(attempt, now - attempt.started)

    def blame(self, standing: Standing, started: float, reply: object, now: float) -> None:
        """Another replica answered the request that this one failed."""
        standing.blames += 1
        if standing.blames >= STRIKES:
            why = "it fails requests that other replicas answer"
            self._eject(standing.node, standing, Trouble.FAILING, why, reply, started, now)

    def abandoned_expired(self, attempt: Attempt, now: float) -> None:
        """A model that hangs, or is slow to fail, gives no other sign than losers that run out of time."""
        is_loser = attempt.kind == "first" and not (attempt.aborted or attempt.spared_for)
        gave_no_result_lately = attempt.standing.replied_at < (attempt.started + now) / 2
        if is_loser and gave_no_result_lately and attempt.node.health.trouble is None:
            self.blame(attempt.standing, attempt.started, None, now)

    def probe_ended(self, probe: Probe, result: ProbeResult, now: float) -> None:
        node, finding = probe.node, result.finding
        node.in_doubt &= probe.started < node.lost_at
        if finding is Finding.UNREACHABLE:
            self._unreachable(node, "it cannot be reached", result.reply, probe.started, now)
        elif finding is Finding.SILENT:
            self._unanswered(probe, now)
        elif probe.started >= node.health.since:
            if probe.started >= node.lost_at:
                node.server = result.server or node.server
                self.last_server = result.server or self.last_server
            self.reachable(node, probe.started, now)
            if probe.standing is not None and probe.started >= probe.standing.health.since:
                self.model_found(probe.standing, finding, now)

    def reachable(self, node: Node, started: float, now: float) -> None:
        """A probe or a health method was answered."""
        self._answered(node, started, now)
        if node.health.trouble is Trouble.UNREACHABLE:
            node.health.invite(now)
        if node.is_fronted and not node.route.number and node.health.state(now) == "recovering":
            node.health.record_success()  # home may never get a call that could be its trial

    def model_found(self, standing: Standing, finding: Finding, now: float) -> None:
        health = standing.health
        if finding is Finding.READY:
            standing.missing_at, standing.found_at = -inf, now
            if health.trouble in _ABSENT:
                health.invite(now)
        elif finding is Finding.NOT_READY and health.trouble is Trouble.NOT_READY:
            standing.unready_at = now
        elif finding is Finding.MISSING and health.trouble is Trouble.NOT_READY:
            if self._ledger.is_restoring(standing.node):
                return
            for each in _alike(standing):
                each.missing_at = now
                if each.health.trouble is Trouble.NOT_READY:
                    self._eject(
                        each.node, each, Trouble.MISSING, "the model is not loaded", each.health.reply, now, now
                    )
            if all(each.health.trouble is Trouble.MISSING for each in standing.model.standings):
                self._ledger.model_withdrawn(standing.model.name)

    def is_unready(self, standing: Standing, now: float) -> bool:
        """Whether probes say that a trial would be refused. They may be wrong, so a refusal must be recent too."""
        if standing.trouble not in PASSING:
            return False
        alike = _alike(standing)
        said_at, refused_at = max(each.unready_at for each in alike), max(each.health.since for each in alike)
        return said_at > max(standing.found_at, now - UNREADY_HOLDS) and now - refused_at < LONGEST_EJECTION

    def model_installed(self, node: Node, name: str | None, now: float) -> None:
        """This process has just put a model on a replica, or with no name, shared memory."""
        for standing in node.ailing:
            if name in (None, standing.model.name):
                self.model_found(standing, Finding.READY, now)

    def refine(self, attempt: Attempt, verdict: Verdict, now: float) -> Verdict:
        """Correct a verdict by what probes have found, and by what this process has done to the cluster."""
        standing = attempt.standing
        node, name, ledger = standing.node, standing.model.name, self._ledger
        if verdict.may_have_run and not attempt.resendable:
            # No correction may turn it into a refusal, and its record must not say that it was never sent.
            return replace(verdict, outcome=Outcome.LOST) if verdict.outcome is Outcome.NOT_SENT else verdict
        if verdict.outcome is Outcome.NOT_READY:
            if now - max(each.missing_at for each in _alike(standing)) < MISSING_HOLDS or ledger.is_unloaded(name):
                return Verdict(Outcome.UNKNOWN_MODEL, "the model is not loaded")
        elif verdict.outcome is Outcome.UNKNOWN_MODEL:
            if ledger.claim_model(self._roster.keeper(node), name, attempt.started):
                return Verdict(Outcome.NOT_READY, "the model is being loaded again")
        elif verdict.region_unknown and ledger.claim_regions(node, attempt.started):
            return Verdict(Outcome.NOT_READY, "shared memory is being registered again")
        return verdict

    def forget(self, model: Model) -> None:
        if self._said_out:
            self._said_out -= {(node.address, model.label) for node in self._roster.nodes.values()}

    def _answered(self, node: Node, started: float, now: float) -> None:
        self._roster.ever_answered = True
        node.answered_at = now
        if started > node.reached_at:
            node.reached_at = started
        node.unanswered_since = now if node.attempts else inf
        if node.health.trouble is Trouble.SILENT:
            node.health.invite(now)
            node.silent_since = inf

    def _unanswered(self, probe: Probe, now: float) -> None:
        node = probe.node
        if node.answered_at >= probe.started or _may_be_busy(node, node.server or self.last_server, now):
            return
        if not (node.is_fronted and self._wire.pools_sockets):  # there the probe had a socket of its own
            node.silent_since = min(node.silent_since, probe.started)
        elif node.route.number:
            return
        self.failed_at = now
        self._eject(node, None, Trouble.SILENT, "it answers neither calls nor probes", None, now, now)
        self._roster.disconnect(node, Trouble.SILENT)

    def may_explain_silence(self, attempt: Attempt, now: float) -> bool:
        """A slow request among quick ones can block its server. Other calls avoid that server, but this one stays."""
        node, latency = attempt.node, attempt.latency
        server = node.server or self.last_server
        if latency is None or not attempt.started <= node.silent_since <= now or (server and server.answers_while_busy):
            return False
        patience = BUSY_SILENCE_FACTOR * latency.usual if latency.usual else BUSY_SILENCE_UNMEASURED
        return now - attempt.started < patience

    def _unreachable(self, node: Node, why: str, reply: object, started: float, now: float) -> None:
        if self._eject(node, None, Trouble.UNREACHABLE, why, reply, started, now):
            # Whatever answers here next is a new process, perhaps of another version.
            self.failed_at = now
            node.server, node.silent_since, node.unanswered_since = None, inf, inf
            self._roster.disconnect(node, Trouble.UNREACHABLE)
            self._ledger.owe_settings(self._roster.keeper(node))
            for standing in node.ailing:
                standing.blames = standing.errors = 0
                standing.health.forgive(now)

    def _suspect(self, node: Node) -> None:
        node.suspect = True
        self._effects.append(Attend())

    def _eject(
        self,
        node: Node,
        standing: Standing | None,
        trouble: Trouble,
        why: str,
        reply: object,
        started: float,
        now: float,
    ) -> bool:
        health = _health(node, standing)
        if started < health.since:
            return False  # it was sent before the last ejection, so it is no news
        if health.trouble is not trouble:
            node.probe_pause = 0.0
            self._announce(node, standing, "out", why)
            if trouble is Trouble.NOT_READY:
                self._suspect(node)
        self._roster.setback_at = now
        if standing is None:
            for attempt in node.attempts:
                attempt.standing.limit.lift()
        health.eject(trouble, why, reply, now, self._random)
        if standing is not None:
            note(node.ailing, standing)
        return True

    def _readmit(self, node: Node, standing: Standing | None, started: float) -> None:
        health = _health(node, standing)
        if started < health.since:
            return  # a draining server still finishes the calls that it took earlier
        if health.trouble is not None:
            self._announce(node, standing, "up", _WORKS)
        health.record_success()
        if standing is not None:
            node.ailing.pop(standing, None)

    def _announce(self, node: Node, standing: Standing | None, state: ReplicaState, why: str) -> None:
        label = standing.model.label if standing else ""
        key = (node.address, label)
        if node.is_fronted:  # the lanes to an address speak with one voice
            is_idle_lane = node.route.number and not (node.is_member or node.attempts)
            if (key in self._said_out) == (state == "out") or (is_idle_lane and state == "out"):
                return
            self._said_out ^= {key}
        else:
            self._said_out.discard(key)
        self._effects.append(ReplicaChanged(self._target, label, node.address, state, why))


def _alike(standing: Standing) -> list[Standing]:
    """The model on every connection that is taken to reach the same server."""
    if not standing.node.is_fronted:
        return [standing]
    others = (each for each in standing.model.standings if each is not standing)
    return [standing, *(each for each in others if each.node.peer is standing.node.peer)]


def _health(node: Node, standing: Standing | None) -> Health:
    return node.health if standing is None else standing.health


def _may_be_busy(node: Node, server: Server | None, now: float) -> bool:
    if server is not None and server.answers_while_busy:
        return False
    patience = BUSY_SILENCE_UNMEASURED
    if node.latency is not None:
        patience = BUSY_SILENCE_FACTOR * node.latency * max(node.peer.running, 1)
    return now - node.unanswered_since < patience
