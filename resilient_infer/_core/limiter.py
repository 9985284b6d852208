"""The interface of a concurrency limiter, after the `Limit` of Netflix's concurrency-limits.

There is one limiter for each model on each endpoint. `adaptive_limit` has the algorithm, and `admission` applies it.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple, Protocol


class Signal(Enum):
    ANSWERED = auto()
    MISSED = auto()  # the deadline passed first
    REFUSED = auto()  # the server says that it has too much to do
    FULL = auto()  # like REFUSED, and the server is known to take no more than it has


class Sample(NamedTuple):
    """The end of one inference."""

    signal: Signal
    sent_at: float
    in_flight: int  # the inferences that remain there, abandoned ones too
    quickest: float  # the model's own time for a request of this size, or 0 if that is not known
    began: float  # when the call was made
    deadline: float | None  # of the call; None if nobody waited for this attempt any more


class Limiter(Protocol):
    @property
    def active_until(self) -> float:
        """From this time on it holds back nothing, and is not asked."""

    def free_at(self, in_flight: int, deadline: float, now: float) -> float:
        """When a call with this deadline may be sent. Infinite if an attempt has to end first."""

    def time_needed(self) -> float:
        """A queued call is shed once less than this is left of its deadline."""

    def record(self, sample: Sample, now: float) -> None: ...

    def reset(self) -> None:
        """What was learnt is of a server that has gone."""
