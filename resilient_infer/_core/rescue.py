"""Attempts that wait on a replica which is known to be broken.

Slowness alone is left to hedging. Here there is other evidence, so the copy is free, like the resend
of a lost call.
"""

from __future__ import annotations

from .health import Trouble
from .hedging import STALL_FACTOR
from .state import Attempt, Standing

# A trial goes where trouble is expected, so it gets little patience: a few times the usual latency.
TRIAL_FACTOR = 3
PATIENCE_LEAST = 0.5  # leaves time to connect
# A brief call has no hedge armed. It gets a copy once its model has given no result for this long.
STALLED_LEAST = 1.5
# A call that must not be repeated is failed after this much silence, instead of hanging for good.
WRITE_OFF_AFTER = 30.0


def is_hopeless(attempt: Attempt, now: float) -> bool:
    silence = now - max(attempt.node.silent_since, attempt.started)
    return silence >= WRITE_OFF_AFTER and bool(_heard_from(attempt))


def is_stuck(attempt: Attempt, now: float) -> bool:
    node, standing = attempt.node, attempt.standing
    if node.silent_since <= now:
        return bool(_heard_from(attempt))
    if not any(each is not standing and _can_take_over(each, now) for each in standing.model.standings):
        return False
    usual = attempt.latency.usual if attempt.latency is not None else None
    if node.health.trouble is Trouble.UNREACHABLE and attempt.started < node.health.since:
        # A server that refuses connections may be finishing its calls, or its host may be gone without a reset.
        patience = WRITE_OFF_AFTER if usual is None else max(PATIENCE_LEAST, STALL_FACTOR * usual)
        return attempt.runs_model and now - max(attempt.started, node.answered_at) > patience
    if all(each.node.peer is node.peer for each in standing.model.standings):
        return False  # a copy would only join the same queue
    worker_died = standing.health.trouble is Trouble.WORKER_DIED
    if worker_died and attempt.runs_model and attempt.started < standing.health.since:
        return True  # a dead worker takes a second to fail each request in its queue
    if not attempt.is_trial or standing.trouble is None or attempt.latency is None:
        return False
    if usual is None and not worker_died:
        return False
    return now - attempt.started > max(PATIENCE_LEAST, TRIAL_FACTOR * (usual or 0.0))


def has_stalled(attempt: Attempt, now: float) -> bool:
    standing = attempt.standing
    since = max(attempt.started, standing.replied_at)
    usual = (attempt.latency and attempt.latency.usual) or 1.0
    is_quick = usual < min(0.2, 0.01 * (1 + attempt.ahead // 4)) and attempt.kind == "first" and not attempt.is_trial
    if not (is_quick and attempt.call and attempt.call.policy.hedging) or now - since < STALLED_LEAST:
        return False
    # If every replica has stalled under load, sending it all again would only make that worse.
    others = [each for each in standing.model.standings if each.node.peer is not attempt.node.peer]
    return any(
        each.trouble is None and (each.replied_at > now - STALLED_LEAST / 2 or not each.attempts) for each in others
    )


def _heard_from(attempt: Attempt) -> list[Standing]:
    """Unless another replica answers, the silence may be on our side."""
    return [each for each in attempt.standing.model.standings if each.node.answered_at > attempt.node.silent_since]


def _can_take_over(standing: Standing, now: float) -> bool:
    return standing.trouble is None or (standing.is_worth_waiting_for and standing.has_room(now))
