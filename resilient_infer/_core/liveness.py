"""What has been heard from the server at the end of one connection.

Generation numbers tell fresh news from stale, as a logical clock does (Lamport, 1978). The cluster's generation rises
with each piece of bad news, and every attempt and probe carries the generation in which it was sent.
"""

from __future__ import annotations

from math import inf

from .terms import Server


class Liveness:
    def __init__(self) -> None:
        self.server: Server | None = None  # unknown until a probe has asked
        self.answers = 0  # to calls and probes alike
        self.answered_at = -inf
        self.heard_generation = -1  # the newest generation from which it has answered something
        self.doubted_generation = -1  # it should be probed until it answers something from this generation
        self.ignored_since = inf  # the first probe or cut-off attempt that has gone unanswered since its last answer
        self.losses = 0  # of the connection, with no reply to a call in between
        self.failed_probes = 0
        self.is_silent = False  # it answers neither calls nor probes
        self.may_be_working = False  # the silence may be only a long request that holds up the probes

    @property
    def needs_probe(self) -> bool:
        return self.heard_generation < self.doubted_generation

    def is_confirmed(self, generation: int) -> bool:
        """Whether it has answered something sent in that generation or later, and since its own last loss."""
        return self.heard_generation >= max(generation, self.doubted_generation)

    def ignored(self, sent_at: float) -> None:
        if sent_at >= self.answered_at:
            self.ignored_since = min(self.ignored_since, sent_at)

    def answered(self, generation: int, now: float, *, to_call: bool) -> None:
        self.answers += 1
        self.answered_at, self.ignored_since, self.is_silent = now, inf, False
        if generation > self.heard_generation:
            self.heard_generation = generation
        if to_call:
            self.losses = 0

    def identified(self, server: Server) -> None:
        self.server = server

    def require_probe(self) -> None:
        self.doubted_generation = self.heard_generation + 1

    def lost(self, generation: int) -> None:
        """The connection broke. Whatever answers next may be a new process, perhaps of another version."""
        self.doubted_generation, self.server = generation, None
        self.losses += 1

    def unreachable(self) -> None:
        self.server, self.is_silent, self.ignored_since = None, False, inf

    def probe_failed(self) -> None:
        self.failed_probes += 1

    def fell_silent(self, *, may_be_working: bool) -> None:
        self.is_silent, self.may_be_working = True, may_be_working
