"""Tells the log of one target's failed calls: of the first at once, and then in a summary now and then."""

from __future__ import annotations

import logging
import threading
from collections import Counter
from math import inf

from .._core.effects import CountFailure
from .._core.events import brief
from .._records import Reason
from .event_log import EXAMPLES, MAX_NAME

_log = logging.getLogger("resilient_infer")

EVERY = 10.0  # often enough to follow an outage, and seldom enough for one that lasts all night


class FailureLog:
    def __init__(self, target: str) -> None:
        self._target = brief(target)
        self._lock = threading.Lock()
        self._reasons: Counter[Reason] = Counter()
        self._models: dict[str, None] = {}  # one more than is shown, which tells that there are others
        self._due_at = -inf

    def add(self, failure: CountFailure, now: float) -> None:
        with self._lock:
            self._reasons[failure.reason] += 1
            if failure.model and len(self._models) <= EXAMPLES:
                self._models[failure.model] = None
        self.catch_up(now)

    def catch_up(self, now: float, *, is_last_chance: bool = False) -> None:
        with self._lock:
            if not self._reasons or (now < self._due_at and not is_last_chance):
                return
            reasons, models = self._reasons, list(self._models)
            self._reasons, self._models, self._due_at = Counter(), {}, now + EVERY
        total = sum(reasons.values())
        names = ", ".join(repr(each[:MAX_NAME]) for each in models[:EXAMPLES]) + ", ..." * (len(models) > EXAMPLES)
        why = "; ".join(f"{reason.value} ({count})" for reason, count in reasons.most_common())
        _log.warning(
            "%s: %d call%s%s failed: %s", self._target, total, "s" * (total > 1), names and f" to {names}", why
        )
