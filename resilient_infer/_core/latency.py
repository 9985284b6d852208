"""How long a model usually takes. Windows count samples, so 1 ms and 60 s models are treated alike."""

from __future__ import annotations

from bisect import bisect
from collections import deque
from math import inf

WINDOW = 500  # enough for 25 samples above p95
SETTLED = 20  # the fewest samples that have a p95
# Sorting the window costs about 20 us, so it is spread over this many calls.
REFRESH_EVERY = 32


def size_class(size: int) -> int:
    """Requests within a factor of four share a class, so that a large one is not taken for a slow one."""
    return (size | 1023).bit_length() + 1 >> 1


class Latency:
    """Recent durations of one model, for one size of request."""

    __slots__ = ("_recorded", "_samples", "hedge_saving", "quickest", "slow", "usual")

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=WINDOW)
        self._recorded = 0
        self.usual: float | None = None
        self.slow: float | None = None  # longer than this is worth a hedge
        self.hedge_saving = inf  # of hedging, for the average call
        self.quickest = 0.0

    def record(self, duration: float, *, is_queued: bool) -> None:
        """`is_queued` if the replica is overloaded and has other calls of ours."""
        self._samples.append(duration or 1e-6)  # a coarse clock can read zero
        self._recorded += 1
        if self._recorded > SETTLED and self._recorded % REFRESH_EVERY:
            return
        ordered = sorted(self._samples)
        count = len(ordered)
        self.usual = ordered[count // 2]
        # A lasting queue fills the whole window, and must not pass for the model's own time.
        if not (is_queued and ordered[0] > self.quickest > 0):
            self.quickest = ordered[0]
        if count >= SETTLED:
            # Alone, p95 would copy one call in twenty however tight the distribution.
            self.slow = max(ordered[(count - 1) * 95 // 100], 2 * self.usual)
            # The slowest in a hundred count for no more than the rest, since they may be only a warm-up.
            longest, with_hedge = ordered[count * 99 // 100], self.slow + self.usual
            helped = ordered[bisect(ordered, with_hedge) :]
            self.hedge_saving = sum(min(each, longest) - with_hedge for each in helped) / count
