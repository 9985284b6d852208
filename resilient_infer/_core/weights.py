"""The weights by which the balancer avoids what has been slow, or has been failing.

Sources: the moving average of latency in Finagle's EWMA balancer, and the error penalty of gRPC's weighted round robin.

Both weights stay at 1 until the difference is clear, since reacting to every sample would punish an endpoint for one
large or bad request. Both fade as other endpoints succeed, so that what is avoided is tried again. Their clock is
therefore `rounds`: the successes so far, divided by the number of connections.
"""

from __future__ import annotations

SAMPLE_WEIGHT = 0.25  # about four samples move an average
CLEARLY_SLOWER = 2.0  # times the median endpoint
SLOWNESS_HALF_LIFE = 30  # rounds

# An endpoint that fails at once looks idle, and would draw most of the traffic. So each error beyond the first few
# doubles its weight, up to 32.
ERRORS_FORGIVEN, MOST_ERRORS = 2, 7
ERROR_HALF_LIFE = 10  # rounds
KEPT_AFTER_SUCCESS = 0.8  # of the errors, so that an endpoint which fails every other call is avoided too


def blend(average: float, sample: float) -> float:
    """A geometric moving average, which one stall cannot dominate."""
    blended: float = average * (sample / average) ** SAMPLE_WEIGHT
    return blended


class Slowness:
    """Durations as multiples of the model's usual one."""

    __slots__ = ("delay", "measured_at", "pace")

    def __init__(self) -> None:
        self.delay = 1.0
        self.pace = 1.0  # the delay for each request that was in flight there
        self.measured_at: float | None = None

    def record(self, delay: float, ahead: int, rounds: float) -> None:
        self.delay, self.pace = blend(self.delay, delay), blend(self.pace, delay / (ahead + 1))
        self.measured_at = rounds

    def weight(self, typical_delay: float, typical_pace: float, rounds: float) -> float:
        # Both must be high, since a long queue raises only the delay, and a half-empty batch only the pace.
        slowness = min(self.delay / typical_delay, self.pace / typical_pace)
        faded: float = slowness * 0.5 ** ((rounds - (self.measured_at or 0.0)) / SLOWNESS_HALF_LIFE)
        return faded if faded > CLEARLY_SLOWER else 1.0


class Errors:
    """Recent error replies, whatever their status and whoever was to blame."""

    __slots__ = ("_erred_at", "count")

    def __init__(self) -> None:
        self.count = 0.0
        self._erred_at = 0.0

    def record_error(self, rounds: float) -> None:
        self.count, self._erred_at = min(MOST_ERRORS, self.count + 1), rounds

    def record_success(self, rounds: float) -> None:
        self.count, self._erred_at = max(0.0, KEPT_AFTER_SUCCESS * self._faded(rounds)), rounds

    def weight(self, rounds: float) -> float:
        return max(1.0, 2.0 ** (self._faded(rounds) - ERRORS_FORGIVEN))

    def _faded(self, rounds: float) -> float:
        return self.count - (rounds - self._erred_at) / ERROR_HALF_LIFE
