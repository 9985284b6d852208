"""Whether an endpoint may be given one more call, and how long a call queues here for its turn.

Two limits apply: the policy's `max_in_flight`, and the `Limiter` of each model on each endpoint. Source: shedding by
deadline in "Site Reliability Engineering", chapter 22. A call that could not be answered in time is not sent.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from .call import Call
from .endpoints import Candidate
from .waiting import Slot

# Under `max_in_flight` alone the queue is here and not at the server, so a call needs little more than its usual time.
FIXED_MARGIN = 1.25


def free_at(call: Call, candidate: Candidate, now: float, *, may_shed: bool) -> float:
    """When the call may be sent there. Infinite if an attempt has to end first."""
    cap, hosted = call.policy.max_in_flight, candidate.hosted
    if cap is not None and call.runs_model and candidate.connection.backend.running >= cap:
        return inf
    if may_shed and call.latency is not None and now < hosted.limiter.active_until:
        return hosted.limiter.free_at(hosted.in_flight, call.deadline, now)
    return now


def slot(call: Call, candidates: Sequence[Candidate]) -> Slot:
    """Names the queue for this call."""
    is_tied = candidates is not call.model.candidates and len(candidates) == 1
    cap = call.policy.max_in_flight
    is_shared = cap is not None or is_tied or call.latency is None
    return Slot(cap, candidates[0].connection if is_tied else None, None if is_shared else call.model)


def is_behind_others(call: Call, candidates: Sequence[Candidate]) -> bool:
    """Without this, a caller that has just been answered would take the slot again, ahead of those who wait."""
    queued = call.cluster.waiters.queued
    return bool(queued) and not (call.history or call.live or call.is_waiting) and slot(call, candidates) in queued


def too_late_at(call: Call, candidates: Sequence[Candidate], now: float) -> float:
    if call.latency is None or call.live:
        return call.deadline
    if now >= call.model.limited_until:
        return call.deadline - FIXED_MARGIN * call.latency.at_least
    healthy = [each for each in candidates if each.cause is None] or candidates
    return call.deadline - min((each.hosted.limiter.time_needed() for each in healthy), default=0.0)
