"""Active health checking: when a connection is probed, and what the result means.

Source: Envoy's active health checks, but sent only when there is a question. A server is probed once for its name and
version, while it is ejected, after a loss, when its calls go unanswered, and each second on a wire that hides a drain.
A probe can allow a trial, but only a real call ends an ejection.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from random import Random

from . import lateness
from .breaker import ABSENT, JITTER, LONGEST_EJECTION, Cause
from .effects import Effect, Probe
from .endpoints import Candidate, Connection
from .membership import Membership
from .outliers import NOT_LOADED, OutlierDetector
from .terms import Finding, ProbeResult, Server, Wire

PROBE_TIMEOUT = 1.0  # far longer than a healthy server takes, and short enough to leave a 3 s call time for a rescue
PAUSE = 0.5  # between probes of what is ejected, which bounds how late its return is noticed
PAUSE_IF_URGENT = 0.1  # while a call waits for the answer
PAUSE_IF_MISSING = 2.0  # an endpoint may lack a model for good, so that is checked less often
DRAIN_CHECK_EVERY = 1.0  # where old connections hide a drain; the server cannot exit until we notice
# A token bucket for the whole cluster, so that many processes and many endpoints do not add up to a storm.
# Routine probes leave the reserve to those that a call is waiting for.
RATE, BURST, RESERVE = 5.0, 10.0, 3.0
NOT_READY_HOLDS = 3.0  # how long that finding is believed, which covers the next probe's wait for a token


@dataclass(slots=True)
class _Schedule:
    is_running: bool = False
    sent_at: float = -inf
    generation: int = -1  # of the last probe
    count: int = 0
    jitter: float = 1.0


class Prober:
    def __init__(
        self, membership: Membership, outliers: OutlierDetector, wire: Wire, effects: list[Effect], random: Random
    ) -> None:
        self._membership, self._outliers, self._wire = membership, outliers, wire
        self._effects, self._random = effects, random
        self._schedules: dict[Connection, _Schedule] = {}
        self._tokens, self._refilled_at = BURST, -inf
        self._last_server: Server | None = None

    def server_of(self, connection: Connection) -> Server | None:
        """What is known of its server. The best guess for one that has not been asked is that it is like the others."""
        return connection.liveness.server or self._last_server

    # When to probe

    def probe_now(self, connection: Connection, candidate: Candidate | None, generation: int, now: float) -> None:
        """A call needs to know how it has been since that generation. If no probe can go now, the call asks again."""
        schedule = self._schedule(connection)
        has_rested = schedule.generation < generation or now - schedule.sent_at >= PAUSE_IF_URGENT
        if has_rested and not schedule.is_running and self._take_token(0, now):
            self._send(connection, candidate, now)

    def tick(self, now: float) -> None:
        known, has_answered = self._membership.connections, self._membership.has_answered
        self._schedules = {key: each for key, each in self._schedules.items() if known.get(key.route) is key}
        due = []
        for connection in self._membership.watched():
            schedule = self._schedule(connection)
            if schedule.is_running:
                continue
            rested = now - schedule.sent_at
            if rested >= PAUSE_IF_URGENT and self._is_urgent(connection, rested, now):
                due.append((0.0, schedule.sent_at, connection))
            elif rested > self._pause(connection, has_answered, now) * schedule.jitter:
                due.append((RESERVE, schedule.sent_at, connection))
        # Within each kind, the connection that was probed longest ago goes first, so that none starves.
        for reserve, _, connection in sorted(due, key=lambda each: each[:2]):
            if self._take_token(reserve, now):
                self._send(connection, None, now)

    def _is_urgent(self, connection: Connection, rested: float, now: float) -> bool:
        if connection.breaker.state(now) == "out":
            return False
        if connection.liveness.needs_probe:
            return True
        return (
            connection.probes_reach_server
            and rested >= lateness.QUIET_LEAST
            and len(self._membership.connections) > 1
            and lateness.is_quiet(connection, now, has_peers=self._membership.has_peers)
        )

    def _pause(self, connection: Connection, has_answered: bool, now: float) -> float:
        """Between routine probes. Infinite if there is nothing to ask."""
        if connection.breaker.state(now) == "out":
            return PAUSE
        if connection.breaker.cause is not None and self._membership.has_standbys:
            return PAUSE  # its trial may be held back, and it must stay well meanwhile
        pause = inf
        for each in connection.latest_failing(now):
            if each.breaker.cause is Cause.MISSING:
                pause = PAUSE_IF_MISSING if each.model.was_seen else pause
            elif each.breaker.cause is not None:
                return PAUSE
        if not connection.probes_reach_server:
            return pause
        if self._wire.hides_drain and has_answered:
            return DRAIN_CHECK_EVERY
        return min(pause, PAUSE) if self._needs_name(connection) else pause

    def _needs_name(self, connection: Connection) -> bool:
        """What a server is matters only for hedges and rescues, which need somewhere else to go."""
        membership = self._membership
        if connection.liveness.server is not None or connection.tier or len(membership.connections) == 1:
            return False
        return membership.has_peers or (connection.has_run_model and connection.liveness.answers > 0)

    def _schedule(self, connection: Connection) -> _Schedule:
        return self._schedules.get(connection) or self._schedules.setdefault(connection, _Schedule())

    def _take_token(self, reserve: float, now: float) -> bool:
        self._tokens, self._refilled_at = min(BURST, self._tokens + RATE * (now - self._refilled_at)), now
        if self._tokens < reserve + 1:
            return False
        self._tokens -= 1
        return True

    def _send(self, connection: Connection, candidate: Candidate | None, now: float) -> None:
        schedule, liveness, generation = self._schedule(connection), connection.liveness, self._outliers.generation
        schedule.is_running, schedule.sent_at, schedule.generation = True, now, generation
        schedule.count += 1
        liveness.ignored(now)  # until it is answered
        schedule.jitter = 1 - JITTER * self._random.random()
        if candidate is None and (absent := [each for each in connection.latest_failing(now) if _is_absent(each)]):
            candidate = absent[schedule.count % len(absent)]
        identify, is_fresh = liveness.server is None, self._wire.hides_drain
        like = self._membership.probe_route(connection)
        self._effects.append(Probe(connection, candidate, identify, is_fresh, like, generation, liveness.answers))

    # What the result means

    def ended(self, probe: Probe, result: ProbeResult | None, now: float) -> None:
        """`result` is None if the probe could not be sent."""
        connection, liveness = probe.connection, probe.connection.liveness
        self._schedule(connection).is_running = False
        if result is None or result.finding in (Finding.UNREACHABLE, Finding.SILENT):
            liveness.probe_failed()
            if result is None or self._membership.is_on_probation(connection):
                return
            if result.finding is Finding.UNREACHABLE:
                self._outliers.unreachable(connection, "it cannot be reached", result.reply, probe.generation, now)
            elif liveness.answers == probe.answers and connection.probes_reach_server:
                self._unanswered(connection, now)
        elif probe.generation >= connection.breaker.generation:
            if result.server is not None and probe.generation >= liveness.doubted_generation:
                liveness.identified(result.server)
                self._last_server = result.server
            self.reached(connection, probe.generation, now)
            if probe.candidate is not None and probe.generation >= probe.candidate.breaker.generation:
                self.found(probe.candidate, result.finding, now)

    def reached(self, connection: Connection, generation: int, now: float) -> None:
        """A probe or a health method was answered."""
        connection.liveness.answered(generation, now, to_call=False)
        if connection.breaker.cause in (Cause.UNREACHABLE, Cause.SILENT):
            connection.breaker.allow_trial(now)

    def found(self, candidate: Candidate, finding: Finding, now: float) -> None:
        breaker = candidate.breaker
        if finding is Finding.READY or breaker.cause is Cause.NOT_READY:
            candidate.hosted.found(finding, now)
        if finding is Finding.READY and breaker.cause in ABSENT:
            breaker.allow_trial(now)
        elif finding is Finding.MISSING and breaker.cause is Cause.NOT_READY:
            # The finding holds for every connection to that server.
            for each in (candidate, *candidate.model.candidates):
                if each.connection.backend is candidate.connection.backend and each.breaker.cause is Cause.NOT_READY:
                    reply, generation = each.breaker.reply, self._outliers.generation
                    self._outliers.eject(each.connection, each, Cause.MISSING, NOT_LOADED.why, reply, generation, now)

    def _unanswered(self, connection: Connection, now: float) -> None:
        server = self.server_of(connection)
        blocks = server is None or not server.answers_while_busy
        was_silent = connection.liveness.is_silent
        for each in (connection, *self._also_silent(connection, now)):
            if not lateness.is_silence_explained(each, now, work_blocks_probes=blocks) or not (
                each is connection or each.attempts
            ):
                each.liveness.fell_silent(may_be_working=blocks or lateness.longest_upload(each) > PROBE_TIMEOUT)
                why, generation = "it answers neither calls nor probes", self._outliers.generation
                self._outliers.eject(each, None, Cause.SILENT, why, None, generation, now)
        if connection.liveness.is_silent and not was_silent:
            # Other connections to that address may reach the same server, and should not each cost a call to find out.
            for each in self._membership.members:
                if each.endpoint is connection.endpoint and each.probes_reach_server and each.breaker.cause is None:
                    each.liveness.require_probe()

    def _also_silent(self, connection: Connection, now: float) -> Sequence[Connection]:
        """A balancer as a whole is silent if probes in a row and all its calls are."""
        if not connection.liveness.is_silent:
            return ()
        others, since = self._membership.represented_by(connection), now - connection.quiet_for(now)
        return others if all(each.liveness.answered_at < since for each in others) else ()


def would_refuse(candidate: Candidate, now: float) -> bool:
    """Whether probes say that its model is not ready. They may be wrong, so a recent refusal is needed too."""
    cause, hosted = candidate.cause, candidate.hosted
    if cause is None or not cause.is_transient or hosted.finding is not Finding.NOT_READY:
        return False
    return now - hosted.found_at < NOT_READY_HOLDS and now - hosted.refused_at < LONGEST_EJECTION


def _is_absent(candidate: Candidate) -> bool:
    cause = candidate.breaker.cause
    return cause is Cause.NOT_READY or (cause is Cause.MISSING and candidate.model.was_seen)
