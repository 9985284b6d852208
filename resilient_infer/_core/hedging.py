"""When a slow call gets its one copy, and what that costs.

Hedging a busy cluster makes its tail several times worse, so an ordinary hedge goes only to an idle
replica, and one that loses is expensive. A call on a replica that has stopped replying altogether
may go to a busy replica too, on credit.
"""

from __future__ import annotations

from math import inf

from .._records import Outcome
from . import picker
from .state import Attempt, Model, Standing
from .terms import REFUSALS

STALL_FACTOR = 10  # times the usual latency without any reply: well beyond natural variation
HURRIED_FACTOR = 4  # the least instead, where that would take over half the time until the deadline
STALL_LEAST = 0.25  # shorter silences can be the client's own scheduler or garbage collector
QUEUE_FACTOR = 3  # times what the replica should need for all that it has in line
RECHECK_LEAST = 0.005  # how often, at most, a withheld hedge is considered again

NO_BUDGET = "the hedge budget is spent"


class Hedge:
    """The hedge of one call."""

    __slots__ = ("_for_stall", "_model", "attempt", "withheld")

    def __init__(self, model: Model) -> None:
        self._model = model
        self._for_stall = False
        self.attempt: Attempt | None = None
        self.withheld = ""

    def choose(self, first: Attempt, others: list[Standing], deadline: float, now: float) -> Standing | None:
        """Pay for a copy of a slow attempt and say where it goes, or set `withheld`."""
        assert first.latency is not None and first.latency.usual is not None
        stalled = now >= _stalls_at(first)
        if not self._model.hedges.allows(on_credit=stalled):
            self.withheld = NO_BUDGET
            return None
        others = picker.proven_lanes(others, first.started)
        if stalled:
            fit = [each for each in others if picker.lateness(each, now) <= 1 or _replies(each, first)]
        else:
            fit = [each for each in others if not each.node.attempts]
        standing = picker.pick(self._model, fit, now)
        if standing is None:
            self.withheld = "no other replica is free"
            return None
        if deadline - now < first.latency.usual * _latencies_needed(standing, stalled=stalled):
            self.withheld = "too little of the deadline is left"
            return None
        self._model.hedges.spend()
        self._for_stall = stalled
        return standing

    def copy_failed(self, outcome: Outcome) -> None:
        if outcome in REFUSALS:
            self._model.hedges.refund()
            self.attempt = None

    def call_ended(self, winner: Attempt | None) -> None:
        if self.attempt is None:
            return
        if winner is not self.attempt:
            self._model.hedges.charge_loss()
        elif self._for_stall:
            self._model.hedges.refund()


def due_at(attempt: Attempt) -> float:
    """When a copy is first worth considering."""
    latency = attempt.latency
    if latency is None or latency.usual is None:
        return inf
    return _stalls_at(attempt) if latency.slow is None else attempt.started + latency.slow


def recheck_at(attempt: Attempt, now: float) -> float:
    soon, stalls_at = now + max(RECHECK_LEAST, (now - attempt.started) / 4), _stalls_at(attempt)
    return min(soon, stalls_at) if now < stalls_at else soon


def _latencies_needed(standing: Standing, *, stalled: bool) -> int:
    """Before the deadline, which cancels the copy too. Some servers do not survive that."""
    if (server := standing.node.server) is not None and server.survives_cancel:
        return 1
    return 2 if stalled else 4  # a stalled call has no other chance


def _stalls_at(attempt: Attempt) -> float:
    assert attempt.latency is not None and attempt.latency.usual is not None
    standing, usual = attempt.standing, attempt.latency.usual
    allowed = inf if attempt.call is None else attempt.call.deadline - attempt.started
    for_queue = QUEUE_FACTOR * min(standing.pace, 1.0) * len(standing.attempts) * usual
    patience = max(STALL_LEAST, for_queue, HURRIED_FACTOR * usual, min(STALL_FACTOR * usual, allowed / 2))
    return max(attempt.started, standing.replied_at) + patience


def _replies(standing: Standing, since: Attempt) -> bool:
    return standing.replied_at > since.started
