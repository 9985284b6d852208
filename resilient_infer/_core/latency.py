"""How long a model usually takes: percentiles of a sliding window, as in Finagle's backup requests.

A call is slow if it is an outlier by Tukey's fences, which are set by the quartiles. A high percentile would need many
samples, and is itself a stall wherever stalls are common. A multiple of the median would copy calls that only queue.

The window counts samples, not seconds, so that 1 ms and 60 s models are treated alike. Failures are not recorded.
"""

from __future__ import annotations

from bisect import bisect
from collections import deque
from itertools import islice
from math import inf

from .queueing import Queueing

WINDOW = 500  # enough for five samples of what one call in a hundred meets
SETTLED = 20  # the fewest samples that say anything of the extremes
# Interquartile ranges above the upper quartile. Tukey's fences are at 1.5 and 3. At 2, many processes copy enough to
# harm a busy fleet, and at 3 the copy of a stalled call waits longer than it needs to.
FENCE = 2.5
EARLY_LEAST = 0.025  # seconds; a few samples of a quick model do not show the delays of a scheduler, which are shorter
SORT_EVERY = 32  # sorting the window costs about 20 us, so that is spread over this many calls


class Latency:
    """Recent durations of one model, for one size of request."""

    __slots__ = ("_recorded", "_samples", "hedge_saving", "queueing", "quickest", "slow", "usual")

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=WINDOW)
        self._recorded = 0
        self.usual: float | None = None  # the median
        self.slow = inf  # an attempt that takes longer than this is worth a hedge
        self.hedge_saving = inf  # what hedging would save the average call, for a driver that weighs the cost
        self.quickest = 0.0
        self.queueing = Queueing()  # only calls with an affinity key need it, so only they record there

    @property
    def at_least(self) -> float:
        """A low estimate for the next call. One slow answer, as from a model that warms up, does not count."""
        if self.usual is None or len(self._samples) < 2:
            return 0.0
        return min(self.usual, *islice(reversed(self._samples), 3))

    @property
    def longest(self) -> float:
        return max(self._samples, default=0.0)

    def record(self, duration: float, *, is_queued: bool) -> None:
        """`is_queued` says that the endpoint is known to be overloaded."""
        self._samples.append(duration)
        self._recorded += 1
        if duration < self.quickest:
            self.quickest = duration
        if self._recorded > SETTLED and self._recorded % SORT_EVERY:
            return
        ordered = sorted(self._samples)
        count = len(ordered)
        self.usual = ordered[count // 2]
        # A lasting queue fills the whole window, and must not pass for the model's own time.
        if not (is_queued and ordered[0] > self.quickest > 0):
            self.quickest = ordered[0]
        lower, upper = ordered[(count - 1) // 4], ordered[(count - 1) * 3 // 4]
        # A copy takes the usual time too, so an earlier one could gain little, however tight the distribution.
        self.slow = max(upper + FENCE * (upper - lower), 2 * self.usual, EARLY_LEAST * (count < SETTLED))
        if count >= SETTLED:
            # The slowest in a hundred count for no more than the rest, since they may be only a warm-up.
            longest, with_hedge = ordered[count * 99 // 100], self.slow + self.usual
            helped = ordered[bisect(ordered, with_hedge) :]
            self.hedge_saving = sum(min(each, longest) - with_hedge for each in helped) / count
