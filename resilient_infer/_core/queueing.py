"""Whether one more call would queue on a server, by how long calls have taken behind that many others.

Source: TCP Vegas, which also reads a queue from a delay above the least.
"""

from __future__ import annotations

from math import exp, log

from .weights import blend

LONGER_BY = 1.2  # than a call alone; the fifth call on four instances waits about a quarter of its time
SPREADS = 2.0  # and by this many times what calls alone differ by, or chance would pass for a queue
SPREAD_WEIGHT = 0.1
DEEPEST = 64  # calls ahead; deeper queues count as this one
FORGOTTEN_AFTER = 200  # samples, since a depth that is avoided would otherwise never be measured again


class Queueing:
    def __init__(self) -> None:
        self._by_depth: dict[int, tuple[float, int]] = {}  # the average duration, and the number of its last sample
        self._samples = 0
        self._spread = 0.0  # the mean deviation of the logarithm

    def record(self, duration: float, ahead: int) -> None:
        self._samples += 1
        # A new average starts from that of a call alone, so that one slow call proves little.
        before = self._average(ahead) or self._average(0) or duration
        if not ahead:
            self._spread += SPREAD_WEIGHT * (abs(log(duration / before)) - self._spread)
        self._by_depth[min(ahead, DEEPEST)] = blend(before, duration), self._samples

    def is_likely(self, ahead: int) -> bool:
        least = max(LONGER_BY, exp(SPREADS * self._spread)) * self._average(0)
        return ahead > 0 and 0 < least < self._average(ahead)

    def _average(self, ahead: int) -> float:
        """0 if it is not known."""
        average, number = self._by_depth.get(min(ahead, DEEPEST), (0.0, 0))
        return average if not ahead or self._samples - number < FORGOTTEN_AFTER else 0.0
