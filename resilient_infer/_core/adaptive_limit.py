"""A `Limiter`: how many inferences of one model an endpoint is given while it is overloaded.

A server that runs abandoned work collapses once its queue is longer than the deadline: every answer comes too
late. Only sending less cures that. There is no limit until answers have slowed and then a run of calls misses its
deadline, or calls are turned away as too many. A stall, costly requests or too short a deadline are no evidence.

The limit then steers by how long answers take, which every process sees alike, so that they need not know of
each other. After each answer, the limit is multiplied by (aim / duration) ** (GAIN / limit), where the aim is a share
of the deadline. Each miss cuts it. A limit that only refusals have set grows by a little with each answer instead.

Source: none. The algorithm is our own, and its constants were chosen in simulation.
"""

from __future__ import annotations

from collections import deque
from math import exp, inf, log, sqrt

from .latency import SETTLED
from .limiter import Drop

RUN = 4  # setbacks in a row before there is a limit; one less if the queue was seen to grow
CHANCE = 1e-5  # a model that often misses needs a longer run: one that is this unlikely
MEMORY = 30  # calls over which misses and noise are averaged
SLOW = 0.4  # the share of the deadline that the last answer must have taken
QUEUED = 1.25  # times the model's quickest answer; anything faster has not waited
# A queue that grows slowly raises the quickest answer with it. It shows once answers take this share of the
# deadline, and this many times the best ever.
BRINK, GROWN = 0.9, 2
AIM = 0.35  # the share of the deadline that an answer should take, at first
# What a miss leaves of the limit. At first a backlog has to drain, so it is cut deeper.
FIRST_CUT, CUT = 0.25, 0.6
RELAX, TIGHTEN = 0.005, 0.15  # the aim rises with each round of answers, and falls back with each miss
FAIRNESS = 0.15  # a process with a small limit aims this much higher, so that it is not crowded out
GAIN = 0.45  # the part of the distance to the aim that one round of answers makes up
MOST_GROWTH = 0.3  # of that distance, as a logarithm; overshooting costs more than waiting
NOISE = 0.5  # answers that differ much from one to the next owe that to their requests, not to a queue
FUTILE = 3  # a limit that has been steered this many times smaller, with answers no quicker, has no queue to cure
GROW = 0.05  # for each answer, where only refusals tell of the queue; about one call in twenty is then refused
PATIENT = 2  # a call with this many times the time of the one that missed is not what the limit is for
LEAST = 0.05  # below 1 a limit is a pause between calls, since many processes may share one worker
# A limit that no longer binds, or whose slots all hang, ends after this many answers' time, or seconds.
HOLDS, HOLDS_AT_LEAST = 10, 2.0
MARGIN = 2.2  # a call needs this many times what it is likely to take; sent later, it would too often miss


class AdaptiveLimit:
    def __init__(self) -> None:
        self.active_until = self._next_at = self._cut_at = -inf
        self._size, self._aim = inf, AIM
        self._allowed = inf  # the time that the last call to miss its deadline had; infinite after refusals alone
        self._best = inf
        self._recent: deque[float] = deque(maxlen=3)
        self._misses = self._refusals = 0  # in a row
        self._missed = self._missed_before = 0.0  # the share of calls; also as it was before this run
        self._noise = 0.0
        self._steered_from = (0.0, 0.0)  # the size and the duration when the limit last grew or did any good
        self._in_time = 0

    def free_at(self, in_flight: int, deadline: float, now: float) -> float:
        if in_flight + 1 > max(self._size, 1):
            return inf
        # A patient call will not be abandoned, so a pause would spare the server nothing.
        return now if self._is_patient(deadline - now) else self._next_at

    def time_needed(self) -> float:
        return MARGIN * self._expected()

    def dropped(self, drop: Drop, sent_at: float, waited: float, quickest: float, in_flight: int, now: float) -> None:
        self._refusals += drop is Drop.OVERLOADED
        if drop is Drop.MISSED:
            self._missed_deadline(sent_at, max(waited, 1e-6), quickest, in_flight, now)
        elif drop is Drop.FULL or now < self.active_until or self._refusals >= RUN:
            self._filled(in_flight, now)

    def reset(self) -> None:
        self.active_until = self._next_at = -inf
        self._recent.clear()

    def _is_patient(self, time_left: float) -> bool:
        return time_left > PATIENT * self._allowed

    def _expected(self) -> float:
        """How long a call sent now is likely to take."""
        return sum(self._recent) / len(self._recent) if self._recent else 0.0

    def answered(self, duration: float, quickest: float, in_flight: int, deadline: float | None, now: float) -> None:
        recent, duration = self._recent, duration or 1e-6
        if recent and self._missed:
            self._noise += (abs(log(duration / recent[-1])) - self._noise) / 8
        recent.append(duration)
        if duration < self._best:
            self._best = duration
        if deadline is None:
            return
        self._misses = self._refusals = 0
        self._in_time += 1
        self._missed -= self._missed / MEMORY
        if now >= self.active_until or 2 * (in_flight + 1) <= self._size:
            return
        if self._is_patient(deadline - now):
            return  # or patient calls would keep up a limit whose aim they need not meet, and perhaps cannot
        if duration < QUEUED * quickest and (self._in_time >= SETTLED or self._allowed == inf):
            size = self._size  # there is no queue, so long pauses shrink fastest
            self._size = size + 1 if size >= 1 else max(size * exp(MOST_GROWTH), CUT * sqrt(size))
        elif self._allowed == inf:
            self._size += GROW
        else:
            self._aim += RELAX / max(self._size, 1)
            self._steer(duration, quickest)
            if self._is_futile(duration):
                self.reset()
                return
        self._hold(now)

    def _missed_deadline(self, sent_at: float, allowed: float, quickest: float, in_flight: int, now: float) -> None:
        if allowed <= quickest and self._in_time >= SETTLED:
            return  # an idle server would have missed it too
        self._misses += 1
        if self._misses == 1:
            self._missed_before = self._missed
        self._missed += (1 - self._missed) / MEMORY
        if now >= self.active_until or self._allowed == inf:
            if not self._is_overloaded(allowed, quickest):
                return
            self._size, self._aim, self._cut_at = inf, AIM, -inf
        if sent_at >= self._cut_at:  # an earlier attempt says nothing about the limit as it is now
            cut = FIRST_CUT if self._size == inf else CUT
            self._size = max(LEAST, cut * min(self._size, in_flight + 1))
            self._allowed, self._cut_at = allowed, now
            self._aim, self._steered_from = max(AIM, self._aim - TIGHTEN), (0.0, 0.0)
        self._hold(now)

    def _is_overloaded(self, allowed: float, quickest: float) -> bool:
        recent = self._recent
        if not recent or recent[-1] < SLOW * allowed:
            return False
        may_have_crept = recent[-1] >= max(BRINK * allowed, GROWN * self._best)
        is_quickest_known = self._in_time >= SETTLED and not may_have_crept
        if recent[-1] < QUEUED * quickest and (is_quickest_known or quickest >= allowed):
            return False  # the model is slow by itself
        run = RUN - 1 if min(recent) >= SLOW * allowed and list(recent) == sorted(recent) else RUN
        return self._misses >= run and self._missed_before**self._misses < CHANCE

    def _filled(self, in_flight: int, now: float) -> None:
        """The endpoint takes no more than it has."""
        if now >= self.active_until:
            self._size = self._allowed = inf
        self._size = max(min(self._size, 1), min(self._size, in_flight + 1) - 1)
        self._hold(now)

    def _steer(self, duration: float, quickest: float) -> None:
        aim = (self._aim + FAIRNESS / (1 + self._size)) * self._allowed
        if self._in_time >= SETTLED:  # until then even the quickest may have queued
            aim = max(aim, QUEUED * min(quickest, self._allowed))
        error = min(MOST_GROWTH, log(aim / duration) + NOISE * self._noise)
        self._size = max(LEAST, self._size * exp(GAIN * error / max(self._size, 1)))

    def _is_futile(self, duration: float) -> bool:
        size, before = self._steered_from
        if self._size > size or duration * QUEUED < before:
            self._steered_from = self._size, duration
            return False
        return self._size * FUTILE < size

    def _hold(self, now: float) -> None:
        self._next_at = now + min(self._expected(), self._allowed) * (1 / self._size - 1)
        self.active_until = max(now, self._next_at) + max(HOLDS_AT_LEAST, HOLDS * self._expected())
