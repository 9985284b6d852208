"""Whether an endpoint may be given one more call, and how long a call queues here for its turn.

Two limits are fixed: the policy's `max_in_flight`, and the `SocketLimit`. Two follow overload: each model's
`RefusalLimit` and `DeadlineLimit` on each endpoint.

Source: shedding by deadline in "Site Reliability Engineering", chapter 22. A call that could not be answered in time is
not sent.
"""

from __future__ import annotations

from collections.abc import Sequence

from .._records import Reason
from . import lateness
from .breaker import Cause
from .call import Call
from .deadline_limit import DeadlineLimit
from .endpoints import Candidate
from .waiting import Slot

# Without a `DeadlineLimit` the queue is here and not at the server, so a call needs little more than its usual time.
FIXED_MARGIN = 1.25


def offer(call: Call, candidates: Sequence[Candidate], now: float) -> None:
    """Once for each call."""
    for limit in _deadline_limits(call, candidates, now):
        limit.offered(now)


def has_fixed_limit(call: Call, now: float) -> bool:
    return call.policy.max_in_flight is not None or call.cluster.sockets.may_hold(now)


def is_own_queue(call: Call, candidates: Sequence[Candidate], now: float) -> bool:
    """Whether the queue is only the caller's own doing: it stands behind a fixed limit, and it moves."""
    # A short silence proves nothing, since starting thousands of tasks keeps this process from reading its replies.
    working = (each for each in candidates if each.cause in (None, Cause.SILENT))
    newest = (next(reversed(each.connection.attempts), None) for each in working)
    return has_fixed_limit(call, now) and any(
        each is None or now < lateness.stalls_at(each) + lateness.LONGEST_CALL for each in newest
    )


def is_held(call: Call, candidate: Candidate, now: float, *, may_shed: bool) -> bool:
    cap, hosted = call.policy.max_in_flight, candidate.hosted
    if cap is not None and call.runs_model and candidate.connection.backend.running >= cap:
        return True
    if call.cluster.sockets.is_full(candidate.connection.endpoint, now):
        return True
    if not may_shed or call.latency is None:
        return False
    refusal_limit = hosted.limits.refusal_limit
    if now < refusal_limit.active_until and hosted.in_flight + 1 > refusal_limit.size:
        return True
    limit = _deadline_limit(call, candidate, now)
    return limit is not None and not (limit.has_room(call.timeout, now) and now < _last_chance(call, limit))


def slot(call: Call, candidates: Sequence[Candidate], now: float) -> Slot:
    """Names the queue for this call. A patient call must not queue behind urgent ones that a limit holds."""
    is_tied = candidates is not call.model.candidates and len(candidates) == 1
    cap = call.policy.max_in_flight
    is_shared = cap is not None or is_tied or call.latency is None
    limit_class = call.limit_class if _deadline_limits(call, candidates, now) else None
    return Slot(cap, candidates[0].connection if is_tied else None, None if is_shared else call.model, limit_class)


def is_behind_others(call: Call, candidates: Sequence[Candidate], now: float) -> bool:
    """Without this, a caller that has just been answered would take the slot again, ahead of those who wait."""
    queued, is_new = call.cluster.waiters.queued, not (call.history or call.live or call.is_waiting)
    return bool(queued) and is_new and slot(call, candidates, now) in queued


def too_late_at(call: Call, candidates: Sequence[Candidate], now: float) -> float:
    """When the call has to leave its queue."""
    if call.latency is None or call.live:
        return call.deadline
    healthy = [each for each in candidates if each.cause is None] or candidates
    if healthy and all(_deadline_limit(call, each, now) for each in healthy):
        # The earliest, or a call that one endpoint will not take would keep the fresher calls behind it from there.
        return min(_last_chance(call, limit) for limit in _deadline_limits(call, healthy, now))
    return call.deadline - FIXED_MARGIN * call.latency.at_least


def shedding(call: Call, candidates: Sequence[Candidate], now: float) -> tuple[float, Reason]:
    """When and why a call fails that has had to leave its queue."""
    limits = _deadline_limits(call, candidates, now)
    if not limits:
        return now, Reason.OVERLOAD
    if not any(limit.has_seen_queue for limit in limits):
        return call.began + call.timeout, Reason.DEADLINE
    # Not at once, or a loop would race through its input and fail it all. The limit may also lift meanwhile.
    return call.began + call.timeout / 2, Reason.OVERLOAD


def _deadline_limit(call: Call, candidate: Candidate, now: float) -> DeadlineLimit | None:
    limit = candidate.hosted.limits.deadline_limits.get(call.limit_class)
    return limit if limit is not None and now < limit.active_until else None


def _deadline_limits(call: Call, candidates: Sequence[Candidate], now: float) -> set[DeadlineLimit]:
    return {limit for each in candidates if (limit := _deadline_limit(call, each, now)) is not None}


def _last_chance(call: Call, limit: DeadlineLimit) -> float:
    return call.began + call.timeout - limit.time_needed(call.timeout)
