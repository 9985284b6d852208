"""The pace at which one attempt's output arrives."""

from __future__ import annotations

from math import inf


class Output:
    __slots__ = ("first_took", "longest_gap", "silent_since")

    def __init__(self, first_took: float, now: float) -> None:
        self.first_took = first_took
        self.longest_gap = 0.0
        self.silent_since = now  # infinite while we are not listening

    def arrived(self, now: float) -> None:
        self.longest_gap, self.silent_since = max(self.longest_gap, now - self.silent_since), now

    def pause(self, is_paused: bool, now: float) -> None:
        self.silent_since = inf if is_paused else now
