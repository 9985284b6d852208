"""When to probe. A healthy replica that answers its calls is asked once, for its name and version."""

from __future__ import annotations

from collections.abc import Iterable
from math import inf
from random import Random

from .effects import Probe
from .health import Trouble
from .roster import Roster
from .state import Node, Standing, latest
from .terms import Wire

# With the next two, a frozen replica is noticed in 1.5 s, which leaves half of a 3 s deadline.
PROBE_TIMEOUT = 1.0
# How long calls may go unanswered before a probe asks why: half the usual latency, within these bounds.
QUIET_LEAST, QUIET_MOST = 0.3, 5.0
# Pauses between probes of a replica in trouble. The longest bounds how late its return is noticed.
PAUSE_LEAST, PAUSE_MOST = 0.1, 0.5
PAUSE_MISSING = 2.0  # replicas may lack a model for good, so that is checked less often
# For the whole target, so that many workers and many replicas do not add up to a storm.
RATE, BURST = 5.0, 10.0
DRAIN_CHECK_EVERY = 1.0  # where old connections hide a drain; the server cannot exit until we notice
ROLL_CALL_LASTS = 0.3  # unless it is called again


class Prober:
    def __init__(self, random: Random, wire: Wire) -> None:
        self._wire = wire
        self._random = random
        self._tokens = BURST
        self._refilled_at = -inf
        self._roll_call_since = -inf
        self._roll_call_until = -inf

    def call_roll(self, nodes: Iterable[Node], since: float, now: float) -> bool:
        """Ask those that have not been reached since then to show that they are there. True if that is new."""
        is_new = since > self._roll_call_since or now > self._roll_call_until
        self._roll_call_since = max(self._roll_call_since, since)
        self._roll_call_until = now + ROLL_CALL_LASTS
        for node in nodes:
            node.awaited_until = self._roll_call_until
        return is_new

    def due(self, roster: Roster, now: float) -> list[Probe]:
        self._tokens = min(BURST, self._tokens + RATE * (now - self._refilled_at))
        self._refilled_at = now
        wanted = [
            (urgency, node)
            for node in roster.nodes.values()
            if not node.probing and (urgency := self._urgency(node, roster, now)) is not None
        ]
        # Urgency is a head start in seconds, so that nothing starves.
        wanted.sort(key=lambda each: max(each[1].probed_at, now - 60) - each[0])
        chosen = wanted[: int(self._tokens)]
        self._tokens -= len(chosen)
        return [self._begin(node, now) for _, node in chosen]

    def _urgency(self, node: Node, roster: Roster, now: float) -> float | None:
        since = self._roll_call_since
        # A node that is out is probed at its own pace. Any other may have no probe coming but this one.
        unheard = now <= node.awaited_until and node.reached_at < since and node.health.state(now) != "out"
        if node.suspect or (unheard and now - node.probed_at >= self._gap(node, since)):
            return 120.0
        rested = now - node.probed_at
        if rested > _pause(node, now) and (node.is_member or node.is_listed or node.attempts or node.is_home):
            return 0.0
        if node.health.trouble is not None or rested < QUIET_LEAST:
            return None
        if node.is_fronted and self._wire.pools_sockets:
            # A probe says nothing about the sockets of a lane, so one check stands for them all.
            checks = self._wire.hides_drain and roster.ever_answered and not node.route.number
            return 0.0 if checks and rested >= DRAIN_CHECK_EVERY else None
        has_others = len(roster.nodes) > 1
        # There is probably no other server behind a plain address, so a call must be overdue to cost a probe.
        share = 0.5 if roster.has_peers or not node.is_fronted else 3
        quiet = QUIET_MOST if roster.is_only_managed else max(QUIET_LEAST, share * (node.latency or 0))
        if has_others and now - node.unanswered_since > min(QUIET_MOST, quiet):
            return 60.0
        has_answered = node.answered_at > -inf
        if self._wire.hides_drain and rested >= DRAIN_CHECK_EVERY and has_answered:
            return 0.0
        wants_name = node.server is None and node.is_member and (has_answered or not node.is_fronted)
        return 0.0 if has_others and wants_name and not roster.is_only_managed else None

    @staticmethod
    def _gap(node: Node, since: float) -> float:
        return 0.0 if node.probed_at < since else PAUSE_LEAST

    def _begin(self, node: Node, now: float) -> Probe:
        node.probing, node.suspect, node.probed_at = True, False, now
        longer = min(PAUSE_MOST, max(PAUSE_LEAST, 2 * node.probe_pause))
        node.probe_pause = longer * (1 - 0.2 * self._random.random())
        return Probe(node, _next_model(node, now), node.server is None, now, self._wire.hides_drain)


def _pause(node: Node, now: float) -> float:
    """Between probes for the sake of its troubles. Infinite if it has none that a probe could end."""
    # A lane that has answered needs only its trial, and may wait long for a call.
    if node.health.trouble is not None and not (node.is_fronted and node.health.state(now) == "recovering"):
        return node.probe_pause
    wanted = [each for each in latest(node.ailing) if each.model.is_wanted(now)]
    if not all(_is_missing(each) for each in wanted):
        return node.probe_pause
    return PAUSE_MISSING if any(each.model.was_seen for each in wanted) else inf


def _next_model(node: Node, now: float) -> Standing | None:
    """The absent models of a replica take turns."""
    for standing in latest(node.ailing):
        is_absent = standing.health.trouble is Trouble.NOT_READY or (_is_missing(standing) and standing.model.was_seen)
        if is_absent and standing.model.is_wanted(now):
            node.ailing[standing] = node.ailing.pop(standing)
            return standing
    return None


def _is_missing(standing: Standing) -> bool:
    return standing.health.trouble is Trouble.MISSING
