"""Whether one more call would queue on a server, by how long calls have taken behind that many others.

Source: TCP Vegas, which also reads a queue from a delay above the least.
"""

from __future__ import annotations

from .weights import blend

LONGER_BY = 1.2  # than a call alone; the fifth call on four instances waits about a quarter of its time
DEEPEST = 64  # calls ahead; deeper queues count as this one
FORGOTTEN_AFTER = 200  # samples, since a depth that is avoided would otherwise never be measured again


class Queueing:
    def __init__(self) -> None:
        self._by_depth: dict[int, tuple[float, int]] = {}  # the average duration, and the number of its last sample
        self._samples = 0

    def record(self, duration: float, ahead: int) -> None:
        self._samples += 1
        # A new average starts from that of a call alone, so that one slow call proves little.
        before = self._average(ahead) or self._average(0) or duration
        self._by_depth[min(ahead, DEEPEST)] = blend(before, duration), self._samples

    def is_likely(self, ahead: int) -> bool:
        return ahead > 0 and 0 in self._by_depth and self._average(ahead) > LONGER_BY * self._average(0)

    def _average(self, ahead: int) -> float:
        """0 if it is not known."""
        average, number = self._by_depth.get(min(ahead, DEEPEST), (0.0, 0))
        return average if not ahead or self._samples - number < FORGOTTEN_AFTER else 0.0
