"""Whether a replica may be given one more call, and how long a call waits here for its turn."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from .call import Call
from .state import Standing
from .waiting import Turn

# A call waits while it has this many times what it is likely to take. Sent later, it would too often miss.
MARGIN = 2.2
FIXED_MARGIN = 1.25  # under a fixed limit alone, where the queue is here and not at the server


def is_limited(call: Call, now: float) -> bool:
    roster, has_cap = call.cluster.roster, call.policy.max_in_flight is not None and call.runs_model
    return has_cap or now < call.model.limited_until or (roster.lanes is not None and roster.is_serial)


def _adapts(call: Call, now: float) -> bool:
    # A step that was turned away would cost its whole sequence.
    return now < call.model.limited_until and call.latency is not None and call.spec.sequence is None


def with_slot(call: Call, candidates: Sequence[Standing], now: float) -> list[Standing]:
    roster, cap, adapts = (
        call.cluster.roster,
        (call.runs_model and call.policy.max_in_flight) or inf,
        _adapts(call, now),
    )
    serial = roster.lanes.home if roster.lanes and roster.is_serial else None
    return [
        each
        for each in candidates
        if each.node.peer.running < cap
        and not (each.node is serial and each.node.attempts)
        and (not adapts or each.limit.has_slot(call.deadline, now))
    ]


def turn(call: Call, candidates: Sequence[Standing]) -> Turn:
    is_tied = candidates is not call.model.standings and len(candidates) == 1
    cap = call.policy.max_in_flight
    return Turn(
        cap, candidates[0].node if is_tied else None, None if cap or is_tied or call.latency is None else call.model
    )


def is_behind_others(call: Call, candidates: Sequence[Standing]) -> bool:
    """Otherwise a caller that has just been answered would take the slot again, ahead of those who wait."""
    waiters = call.cluster.waiters
    if not waiters.queued or call.history or call.is_waiting:
        return False
    return turn(call, candidates) in waiters.queued


def too_late_at(call: Call, candidates: Sequence[Standing], now: float) -> float:
    if call.latency is None or call.spec.sequence is not None or call.live:
        return call.deadline
    working = [each for each in candidates if each.trouble is None] or candidates
    if _adapts(call, now):
        return call.deadline - MARGIN * min((each.limit.expected for each in working), default=0.0)
    lately = min((each.limit.at_least for each in working), default=0.0)  # perhaps for requests of another size
    return call.deadline - FIXED_MARGIN * min(lately, call.latency.usual or 0.0)


def look_again_at(candidates: Sequence[Standing], now: float) -> float:
    """When a pause between calls ends. Any other slot comes with the end of an attempt."""
    return min((each.limit.next_at for each in candidates if each.limit.next_at > now), default=inf)
