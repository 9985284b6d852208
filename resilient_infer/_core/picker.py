"""Which replica gets a call: the one with the fewest in flight, weighted by how slow it has been.

All replicas of a small cluster are compared. The weight stays at 1 until a replica is clearly
slower than its peers, because reacting to every sample punishes a replica for one large request.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from statistics import median_low

from .health import Trouble
from .state import Attempt, Model, Standing

SAMPLE_WEIGHT = 0.25  # about four samples move the average
CLEARLY_SLOWER = 2.0  # times the median replica
FADE = 30  # calls per replica after which half of a slow reputation is forgotten, so it is tried again
# A replica that fails at once would look idle, and draw most of the traffic. From its third error in a row
# each one doubles its weight, up to 32. That halves after every ten answers per replica.
ERRORS_FORGIVEN, ERROR_DOUBLINGS, ERROR_FADE = 2, 5, 10
MOST_COMPARED = 32  # in a larger cluster, a stretch that moves on with each call
REFRESH_EVERY = 16  # successes between medians, which cost a pass over the cluster


def pick(model: Model, candidates: Sequence[Standing], now: float) -> Standing | None:
    """The best of those that are in good health and have room."""
    best, least = None, inf
    count = len(candidates)
    for offset in range(model.cursor, model.cursor + count):
        if best is not None and offset - model.cursor >= MOST_COMPARED:
            model.cursor += MOST_COMPARED
            break
        standing = candidates[offset % count]
        own, shared = standing.health, standing.node.health
        if not (own.unlimited and shared.unlimited) and (standing.trouble or not standing.has_room(now)):
            continue
        cost = _cost(model, standing, now)
        if cost < least:
            best, least = standing, cost
    model.cursor += 1
    return best


def pick_trial(candidates: Sequence[Standing], now: float) -> Standing | None:
    """A replica that is out, and due to be tried."""
    for standing in candidates:
        if (standing.health.trouble or standing.node.health.trouble) and standing.has_room(now):
            return standing
    return None


def pick_if_pressed(candidates: Sequence[Standing], now: float) -> Standing | None:
    """A replica that is on its way back, for a call that would otherwise wait."""
    return pick_last_resort(
        [
            standing
            for standing in candidates
            if standing.is_worth_waiting_for
            and standing.node.health.has_room_if_pressed(now)
            and standing.health.has_room_if_pressed(now)
        ]
    )


def pick_last_resort(candidates: Sequence[Standing]) -> Standing | None:
    """The least bad, whatever its health."""
    return min(candidates, key=lambda each: (severity(each), len(each.node.attempts)), default=None)


def proven_lanes(candidates: list[Standing], since: float) -> list[Standing]:
    """Any lane may lead to the server that let a call down. One that has given a result since is less likely to."""
    return [each for each in candidates if each.node.is_fronted and each.replied_at > since] or candidates


def severity(standing: Standing) -> int:
    troubles: list[Trouble | None] = [standing.node.health.trouble, standing.health.trouble]
    return max(trouble.value if trouble else 0 for trouble in troubles)


def lateness(standing: Standing, now: float) -> float:
    """Above 1 if the oldest attempt there has become slow."""
    for attempt in standing.attempts:
        if attempt.latency is not None and attempt.latency.slow is not None:
            return (now - attempt.started) / attempt.latency.slow
        break
    return 0.0


def record_duration(attempt: Attempt, duration: float) -> None:
    assert attempt.latency is not None
    standing, node, model = attempt.standing, attempt.node, attempt.standing.model
    limit = standing.limit
    attempt.latency.record(duration, is_queued=limit.running > 0 and attempt.started + duration < limit.until)
    node.latency = (duration or 1e-6) if node.latency is None else _blend(node.latency, duration)
    delay = duration / (attempt.latency.usual or 1.0)
    standing.delay = _blend(standing.delay, delay)
    standing.pace = _blend(standing.pace, delay / (attempt.ahead + 1))
    standing.measured_at = model.successes
    if model.successes % REFRESH_EVERY == 0:
        measured = [each for each in model.standings if each.measured_at >= 0] or [standing]
        model.typical_delay = median_low([each.delay for each in measured])
        model.typical_pace = median_low([each.pace for each in measured])


def _blend(average: float, sample: float) -> float:
    """A geometric average, which one stall cannot dominate."""
    blended: float = average * ((sample or 1e-6) / average) ** SAMPLE_WEIGHT
    return blended


def _cost(model: Model, standing: Standing, now: float) -> float:
    weight = 1.0
    if standing.delay > CLEARLY_SLOWER * model.typical_delay:
        # Both must be high: a long line raises only the delay, a batching server's short one only the pace.
        slowness = min(standing.delay / model.typical_delay, standing.pace / model.typical_pace)
        if slowness > CLEARLY_SLOWER:
            age = (model.successes - standing.measured_at) / (FADE * max(len(model.standings), 1))
            faded = slowness * 0.5**age
            weight = faded if faded > CLEARLY_SLOWER else 1.0
    if standing.attempts:
        weight = max(weight, lateness(standing, now))
    if standing.errors > ERRORS_FORGIVEN:
        halvings = (model.successes - standing.erred_at) / (ERROR_FADE * max(len(model.standings), 1))
        weight = max(weight, 2 ** (min(standing.errors - ERRORS_FORGIVEN, ERROR_DOUBLINGS) - halvings))
    return (len(standing.node.attempts) + 1) * weight
