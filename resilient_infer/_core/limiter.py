"""The interface of a concurrency limiter, after the `Limit` of Netflix's concurrency-limits.

There is one limiter for each model on each endpoint. `adaptive_limit` has the algorithm, and `admission` applies it.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import Protocol


class Drop(Enum):
    """A sign of overload."""

    MISSED = auto()  # the deadline passed first
    OVERLOADED = auto()  # the server says that it has too much to do
    FULL = auto()  # like OVERLOADED, and the server is known to take no more than it has


class Limiter(Protocol):
    """`in_flight` counts abandoned inferences too. `quickest` is the model's own time, or 0 if that is not known."""

    @property
    def active_until(self) -> float:
        """From this time on it holds back nothing, and is not asked."""

    def free_at(self, in_flight: int, deadline: float, now: float) -> float:
        """When a call with this deadline may be sent. Infinite if an attempt has to end first."""

    def time_needed(self) -> float:
        """A queued call is shed once less than this is left of its deadline."""

    def answered(self, duration: float, quickest: float, in_flight: int, deadline: float | None, now: float) -> None:
        """`deadline` is None if nobody waited for the answer any more."""

    def dropped(self, drop: Drop, sent_at: float, waited: float, quickest: float, in_flight: int, now: float) -> None:
        """`waited` is the time since the call was made."""

    def reset(self) -> None:
        """What was learnt is of a server that has gone."""
