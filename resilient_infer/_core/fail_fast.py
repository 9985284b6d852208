"""When calls stop waiting out an outage, if the policy has `fail_fast_after`.

Source: the open state of Nygard's circuit breaker ("Release It!"). Probes and single trials go on, and end it.
"""

from __future__ import annotations

from collections.abc import Iterable

from .breaker import Cause
from .endpoints import Candidate

# Nothing is probed while no calls are made, so after a pause calls wait this long for news. That is ample for a probe
# of a server that is back.
WAIT_AFTER_PAUSE = 0.25


def begins_at(outage_began: float, after: float, resumed_at: float) -> float:
    return max(outage_began + after, resumed_at + WAIT_AFTER_PAUSE)


def has_hope(candidates: Iterable[Candidate], now: float) -> bool:
    """Whether a call should go on as usual, since one of these may be back."""
    return any(_may_be_back(each, now) for each in candidates)


def _may_be_back(candidate: Candidate, now: float) -> bool:
    cause = candidate.cause
    if cause is None or cause is Cause.MISSING:  # that a model is missing is told at once, and explains more
        return True
    if cause.is_transient or cause is Cause.SILENT:
        ejected = [each for each in (candidate.connection.breaker, candidate.breaker) if each.cause is not None]
        return all(each.has_passed_probe or each.has_room_if_pressed(now) for each in ejected)
    return not candidate.attempts  # no probe can tell that a model works again, so one call at a time finds out
