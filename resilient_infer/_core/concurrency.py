"""How many requests of a job are in flight: enough to keep the fleet full, and not many more.

Source: hill climbing on throughput, as in the thread pool of .NET, with the start-up and the floor of TCP's BBR.
A limiter that only watches latency would starve a dynamic batcher, whose batches take longer as they fill.

Each level is tried on some requests, and compared with the one before by the elasticity of throughput: 1 if twice as
many requests in flight give twice the answers, and 0 if they only wait twice as long. Throughput comes from Little's
law, since a batcher's answers arrive in bursts that are hard to count.

    start     the level rises quickly until a queue stands
    cruise    it stays
    probe     less is tried. If that costs throughput the level rises, and otherwise it falls
    climb     after a large rise, it goes on rising for as long as that pays

A full queue or a missed deadline cuts the level at once. All levels are for one endpoint, so that the total follows the
size of the fleet without having to be found again.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from math import exp, inf, log
from typing import NamedTuple

from .deadline_limit import SPREAD
from .terms import SHORTEST_DURATION, Ending

START_GROWTH, CLIMB = 8.0, 4.0  # in one step; a batcher of 64 is full after one batch
PROBED = 2 / 3  # of the level; a deeper probe would cost a batcher more than it tells
LEAST_CHANGE = 1.25  # two levels that are closer than this differ mostly by noise
HARMLESS_WAIT = 0.02  # seconds; a queue this short is always allowed, and hides the client's own delays
# So is one of this many times the model's own time. A batcher may close two batches ahead of the one that runs, however
# small they are, and fills them only if a further one waits. The wait is also bounded in seconds, because a job that
# starts beside others takes their queue for the model's time.
WAIT_ALLOWED, LONGEST_WAIT_ALLOWED = 4, 2.0
# The least elasticity that is worth more load. A batcher is about that far from what endless batches would give.
WORTHWHILE = 0.07
# Beside other jobs, more load always wins a larger share. So the bar rises with the wait, and is halfway to 1 at this
# many seconds plus the model's own time.
PATIENCE = 3.0
SHARE_OF_TIMEOUT = 0.5  # that an attempt may take, which leaves time for a retry
# An overload puts a ceiling at this share of the load that met it. As in TCP's CUBIC, that rises slowly and then fast.
CUT = 0.7
DOUBLES_AFTER = 3.0  # seconds, plus the wait that is allowed
LONGEST_TRIAL = 8.0  # seconds, after which one round will do; a long queue is what most needs a new level
ENOUGH_ENDED = 0.9  # of a level's requests; the slowest are not waited for


class _Phase(Enum):
    """Each is tried on this many rounds of its level, at least this many requests, and for this many seconds."""

    START = 1, 1, 0.0
    CLIMB = 1, 8, 0.1
    CRUISE = 4, 24, 0.4
    PROBE = 1, 8, 0.15


class _Point(NamedTuple):
    load: float  # requests in flight for each endpoint
    latency: float
    on_wire: float  # the part of that which the attempt that answered took

    def load_for(self, latency: float) -> float:
        """If every further request only queues."""
        return self.load * latency / self.latency


@dataclass(slots=True)
class _Trial:
    phase: _Phase
    began: float = inf
    is_open: bool = True  # to more requests
    sent: int = 0
    ended: int = 0
    answered: int = 0
    highest_load: float = 0.0
    quickest: float = inf
    quickest_when_full: float = inf
    # Sums, over the requests that were answered.
    load: float = 0.0
    latency: float = 0.0
    on_wire: float = 0.0

    def record(self, load: float, latency: float, on_wire: float, *, is_full: bool) -> None:
        self.answered += 1
        self.load, self.latency, self.on_wire = self.load + load, self.latency + latency, self.on_wire + on_wire
        self.quickest = min(self.quickest, latency)
        if is_full:
            self.quickest_when_full = min(self.quickest_when_full, latency)

    def mean(self) -> _Point:
        return _Point(self.load / self.answered, self.latency / self.answered, self.on_wire / self.answered)


class Ticket(NamedTuple):
    trial: _Trial
    is_measured: bool
    load: float
    sent_at: float


class Concurrency:
    def __init__(self, timeout: float | None) -> None:
        self._longest = inf if timeout is None else SHARE_OF_TIMEOUT * timeout
        self._level = START_GROWTH if timeout is None else 1.0  # a timeout may be too short for any queue
        self._cut_to = self._quickest = inf
        self._cut_at = 0.0
        self._trial = _Trial(_Phase.START)
        self._last: _Point | None = None

    def limit(self, endpoints: int) -> int:
        level = self._level * PROBED if self._trial.phase is _Phase.PROBE else self._level
        return round(max(level, 1) * endpoints)

    def sent(self, in_flight: int, endpoints: int, now: float) -> Ticket:
        """`in_flight` includes this request."""
        trial, load = self._trial, in_flight / endpoints
        ticket = Ticket(trial, trial.is_open, load, now)
        if trial.is_open:
            rounds, fewest, seconds = trial.phase.value
            trial.sent += 1
            trial.began, trial.highest_load = min(trial.began, now), max(trial.highest_load, load)
            rounds = rounds if now < trial.began + LONGEST_TRIAL else 1
            trial.is_open = trial.sent < max(rounds * self.limit(endpoints), fewest) or now < trial.began + seconds
        return ticket

    def ended(self, ticket: Ticket, ending: Ending, now: float) -> None:
        if (trial := ticket.trial) is not self._trial:
            return  # it tells of a level that has been left
        if ending.met_overload:
            self._level = self._cut_to = max(1, CUT * min(self._level, ticket.load))
            self._cut_at = now
            self._trial, self._last = _Trial(_Phase.CRUISE), None
        elif ticket.is_measured:
            trial.ended += 1
            if ending.reason is None:
                latency, on_wire = max(now - ticket.sent_at, SHORTEST_DURATION), max(ending.duration, SHORTEST_DURATION)
                trial.record(ticket.load, latency, on_wire, is_full=2 * ticket.load > self._level)
            if not trial.is_open and trial.ended >= ENOUGH_ENDED * trial.sent:
                self._trial = _Trial(self._conclude(trial, now) if trial.answered else trial.phase)

    def _conclude(self, trial: _Trial, now: float) -> _Phase:
        """Sets the next level, and returns its phase."""
        phase, level, point = trial.phase, self._level, trial.mean()
        # The first requests queue behind each other, so there the mean is not the model's own time.
        self._quickest = min(self._quickest, trial.quickest if self._quickest == inf else point.latency)
        is_starting = phase is _Phase.START and trial.quickest_when_full < SPREAD * self._quickest + HARMLESS_WAIT
        wanted = level * START_GROWTH if is_starting else self._wanted(phase, point)
        if phase is _Phase.PROBE:
            point = self._last or point  # the level itself says more of its bounds than its probe does
        floor = point.load_for(self._quickest + self._allowed_wait)
        in_time = point.load * self._longest / point.on_wire
        doublings = ((now - self._cut_at) / (DOUBLES_AFTER + self._allowed_wait)) ** 2
        ceiling = self._cut_to * exp(log(2) * min(doublings, 30))
        # A level that a slow producer or consumer leaves unused has not been shown to do any good.
        most = min(ceiling, in_time, START_GROWTH * trial.highest_load)
        self._level, self._last = max(1, min(max(wanted, floor), most)), point
        if self._level < LEAST_CHANGE * level:
            return _Phase.PROBE if phase is _Phase.CRUISE else _Phase.CRUISE
        return _Phase.START if is_starting else _Phase.CLIMB

    def _wanted(self, phase: _Phase, point: _Point) -> float:
        if phase is _Phase.CRUISE:
            return self._level
        last = self._last or point
        gain = self._gain(last, point)
        if phase is _Phase.PROBE:
            return self._level * exp(log(2) * gain)
        # A step that was for nothing is mostly taken back.
        wanted = self._level * exp(log(CLIMB) * gain) if gain >= 0 else min(self._level, 2 * last.load)
        # The steps of the start are so large that the last one overshoots.
        return min(wanted, point.load_for(self._quickest + LONGEST_WAIT_ALLOWED)) if phase is _Phase.START else wanted

    @property
    def _allowed_wait(self) -> float:
        return HARMLESS_WAIT + min(WAIT_ALLOWED * self._quickest, LONGEST_WAIT_ALLOWED)

    def _gain(self, last: _Point, point: _Point) -> float:
        """By how much the elasticity between two levels clears the bar. 0 if they are too close to tell."""
        if abs(change := log(point.load / last.load)) < log(LEAST_CHANGE):
            return 0.0
        elasticity = 1 - log(point.latency / last.latency) / change
        wait = max(point.latency, last.latency) - self._quickest - self._allowed_wait
        excess = (max(wait, 0) / (PATIENCE + self._quickest)) ** 2
        return min(max(elasticity, -WORTHWHILE), 1) - (WORTHWHILE + excess) / (1 + excess)
