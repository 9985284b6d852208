"""When calls stop waiting out an outage, if the policy has `fail_fast_after`.

Source: the open state of Nygard's circuit breaker ("Release It!"). Probes and single trials go on, and end it.
"""

from __future__ import annotations

from collections.abc import Sequence

from .breaker import Cause
from .endpoints import Candidate
from .probing import would_refuse

# Nothing is probed while no calls are made, nor is a dormant standby. So after such a pause calls wait this long for
# news, which is ample for a probe of a server that is back.
WAIT_AFTER_PAUSE = 0.25


def begins_at(outage_began: float, after: float, resumed_at: float) -> float:
    return max(outage_began + after, resumed_at + WAIT_AFTER_PAUSE)


def has_hope(candidates: Sequence[Candidate], now: float, *, awaits_probes: bool) -> bool:
    """Whether a call should go on as usual. One that `awaits_probes` is never sent to find out if a model is ready."""
    others = [each for each in candidates if each.cause is not Cause.MISSING]
    if len(others) < len(candidates) and not any(each.hosted.was_seen for each in others):
        return True  # it will be told at once that the model is unknown, which explains more
    return any(_may_be_back(each, now) and not (awaits_probes and would_refuse(each, now)) for each in candidates)


def _may_be_back(candidate: Candidate, now: float) -> bool:
    cause = candidate.cause
    if cause is None:
        return True
    if cause.is_transient or cause in (Cause.SILENT, Cause.MISSING):
        ejected = [each for each in (candidate.connection.breaker, candidate.breaker) if each.cause is not None]
        return all(each.has_passed_probe or each.has_room_if_pressed(now) for each in ejected)
    return not candidate.attempts  # no probe can tell that a model works again, so one call at a time finds out
