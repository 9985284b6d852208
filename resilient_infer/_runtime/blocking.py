"""Whether a caller waits inside an attempt, or stays free to send a copy of it.

Waiting inside is cheaper: a thread makes a blocking call, and a task awaits the transport without a second task.
Such a caller keeps no timer for a hedge, and gets a copy only when the core's tick finds its attempt stalled.
"""

from __future__ import annotations

from .._core.call import Call
from .._core.endpoints import Attempt

COST_OF_STAYING_FREE = 0.0003  # seconds of CPU, for a sync gRPC call
# Beside a call longer than this, that cost is little. A shorter call pays it only if hedges would save it more.
BRIEF = 0.010
# A call that is slow only for the line ahead of it counts as brief up to here: no replica is idle to take a copy.
BRIEF_IN_LINE = 0.2


def should_block(call: Call, attempt: Attempt) -> bool:
    if attempt.spared_for or len(call.live) > 1 or call.spec.bulk is not None:
        return False  # the caller must be able to leave while this attempt runs on
    if not call.may_copy:
        return True
    if call.history:
        return False
    return is_brief(attempt) or (not call.policy.hedging and _may_be_ended_by_rescue(call, attempt))


def _may_be_ended_by_rescue(call: Call, attempt: Attempt) -> bool:
    """Without hedges the only copy is a rescue. If that wins, the caller is freed by cancelling this attempt."""
    return attempt.usual is not None and not attempt.is_trial and call.policy.cancel_losers is not False


def is_brief(attempt: Attempt) -> bool:
    latency = attempt.latency
    if latency is None or latency.usual is None or attempt.is_trial:
        return False
    scale = 1 + attempt.ahead // 4
    is_quick = latency.usual < BRIEF * scale and latency.usual < BRIEF_IN_LINE
    return is_quick and latency.hedge_saving < COST_OF_STAYING_FREE * scale
