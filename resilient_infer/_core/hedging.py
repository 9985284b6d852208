"""When a late call gets a copy, and what that costs. Source: Dean and Barroso's "The Tail at Scale".

Hedges are paid for. A rescue is free, unless the silence that it answers may be only a server at work. Each model has
two budgets, as in gRPC's retry throttling. `all_copies` keeps the extra executions under a tenth. `lost_copies` is
charged for useless work: for a copy that loses, and for one that takes long, since the request itself may be long.

    slow attempt      Hedging a busy cluster makes its tail several times worse, so the copy goes only to an idle
                      server, and needs a token from each budget.
    stalled attempt   The copy may go to a busy server too. It has credit in both budgets if another copy has just
                      beaten the same stall, or if this is the call's last chance.

`lost_copies` also gives credit for time: a little once an attempt is clearly slow, and more once it has far outlasted
the longest calls of its kind.
"""

from __future__ import annotations

from collections.abc import Sequence

from . import balancer, lateness
from .balancer import History
from .budget import CAPACITY, MOST_WASTE
from .endpoints import Attempt, Candidate, Model

COPY_COST = 1.1  # a little over a token, which leaves room under the tenth for what goes on credit
LOSER_COST = 10.0  # a copy that loses was pure load; successes alone pay for one in a hundred calls
# Hedging pays its way where two copies in three win. On a fleet that is only busy, about half do.
WINNER_EARNS = LOSER_COST / 2
# Noise makes calls just slow, and their copies lose. That must not leave a stall without a copy, so an attempt that has
# taken this many times as long may overdraw by two losers. It is well short of what a long copy costs.
CLEARLY_SLOW, OVERDRAFT = 1.5, 2 * LOSER_COST
MOST_DEBT = 10 * CAPACITY  # so that hedging resumes within a thousand calls of a stall, however many it held
LAST_CHANCE = 5 * lateness.LONGEST_CALL  # for a call without a deadline; any other's is at half its time
RECHECK_LEAST = 0.005  # how often, at most, a withheld hedge is considered again

NO_BUDGET = "the hedge budget is spent"


class Hedge:
    """The paid copy of one call."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._first: Attempt | None = None
        self.attempt: Attempt | None = None
        self.withheld = ""  # why it was not sent when it was last considered

    def choose(self, first: Attempt, free: Sequence[Candidate], deadline: float, now: float) -> Candidate | None:
        """Where the copy of a slow attempt goes. If there is to be none just now, `withheld` says why."""
        assert first.latency is not None and first.latency.usual is not None
        if not can_afford(first, deadline, now):
            self.withheld = NO_BUDGET
            return None
        is_stalled = now >= lateness.stalls_at(first)
        fit = [each for each in free if _may_take_copy(each, first, is_stalled, now)]
        candidate = balancer.choose(self._model, fit, now, history=lambda each: _history(each, first))
        if candidate is None:
            self.withheld = "no other replica is free"
        elif deadline - now < first.latency.usual * _latencies_needed(candidate, is_stalled):
            self.withheld, candidate = "too little of the deadline is left", None
        return candidate

    def sent(self, copy: Attempt, first: Attempt) -> None:
        self.attempt, self._first = copy, first
        self._model.all_copies.withdraw(COPY_COST, most_debt=MOST_DEBT)
        self._model.lost_copies.withdraw(most_debt=MOST_DEBT)  # until it has won, to limit how many are at stake

    def refused(self) -> None:
        """The copy did not run, so it costs nothing and may be sent elsewhere."""
        self.attempt = None
        self._model.all_copies.deposit(COPY_COST)
        self._model.lost_copies.deposit(1)

    def settle(self, winner: Attempt | None, now: float) -> None:
        if self.attempt is None or self._first is None:
            return
        # Where the request itself is long, the copy often wins by luck. So it pays for its time even then: a token for
        # each usual latency, the first of which was taken when it was sent. A loser may well run as long as the first.
        budget, usual = self._model.lost_copies, self.attempt.usual
        has_lost = winner is None or winner is self._first
        took = now - (self._first if has_lost else self.attempt).started
        work = min(MOST_WASTE, took / usual) if usual else 1.0
        if has_lost:
            budget.withdraw(max(LOSER_COST, work) - 1, most_debt=MOST_DEBT)
        else:
            budget.withdraw(work - 1, most_debt=MOST_DEBT)
            budget.deposit(WINNER_EARNS)
            self._first.candidate.mark_outrun()


def can_afford(first: Attempt, deadline: float, now: float) -> bool:
    model, latency, age = first.candidate.model, first.latency, now - first.started
    credit = OVERDRAFT if latency is not None and age > CLEARLY_SLOW * latency.slow else 0.0
    if now < lateness.stalls_at(first):
        return model.all_copies.allows() and model.lost_copies.allows(credit=credit)
    is_outrun, is_last_chance = first.candidate.is_outrun, now >= last_chance_at(first, deadline)
    # A call that is long by nature looks stalled too, until it has taken far longer than any other.
    if is_outrun or is_last_chance or latency is None or age > 2 * latency.longest:
        credit = MOST_DEBT - LOSER_COST  # so that even the deepest debt withholds it for only a hundred successes
    if not model.lost_copies.allows(credit=credit):
        return False
    # On a server that runs one request at a time, a whole queue stalls behind each long one. So there the credit
    # has a limit, until the stall has lasted longer than a request may take.
    server = first.connection.liveness.server
    is_routine = server is not None and not server.answers_while_busy and age < lateness.LONGEST_CALL
    is_unlimited = (is_outrun and not is_routine) or is_last_chance
    return is_unlimited or model.all_copies.allows(credit=CAPACITY if is_outrun else 0.0)


def last_chance_at(first: Attempt, deadline: float) -> float:
    return first.started + min(LAST_CHANCE, (deadline - first.started) / 2)


def may_be_needless(stuck: Attempt) -> bool:
    """A rescue is free, but it is paid for as a hedge if the silence may be only a server at work."""
    liveness = stuck.connection.liveness
    return liveness.is_silent and liveness.may_be_working and stuck.runs_model and stuck.output is None


def recheck_at(first: Attempt, now: float) -> float:
    soon, stalls_at = now + max(RECHECK_LEAST, (now - first.started) / 4), lateness.stalls_at(first)
    return min(soon, stalls_at) if now < stalls_at else soon


def _may_take_copy(candidate: Candidate, first: Attempt, is_stalled: bool, now: float) -> bool:
    connection = candidate.connection
    is_elsewhere = connection.backend is not first.connection.backend and connection.tier <= first.connection.tier
    if not is_elsewhere or candidate.cause is not None or not candidate.has_room(now):
        return False
    if not is_stalled:
        return not connection.attempts
    # If every server has stalled under load, sending it all again would only make that worse.
    return lateness.overdue(candidate, now) <= 1 or candidate.succeeded_at > (first.started + now) / 2


def _history(candidate: Candidate, first: Attempt) -> History:
    is_related = candidate.connection.endpoint is first.connection.endpoint and candidate.succeeded_at < first.started
    return History.RELATED if is_related else History.UNTRIED


def _latencies_needed(candidate: Candidate, is_stalled: bool) -> int:
    """How much time a copy needs before the deadline, which cancels it. Some servers do not survive that."""
    server = candidate.connection.liveness.server
    if server is not None and server.survives_cancel:
        return 1
    return 2 if is_stalled else 4  # a stalled call has no other chance
