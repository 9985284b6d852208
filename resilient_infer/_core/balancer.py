"""The one ranking that chooses where every first attempt, retry, copy and stream goes.

Source: Envoy's weighted least request, with its priority levels as tiers and its panic mode as the last resort.

    1. tier       a higher tier counts only while the lower ones have nothing healthy
    2. grade      healthy, then due for a trial, then on its way back, then broken; some grades mean "wait"
    3. history    what this call has not tried yet
    4. affinity   where the call would like to go
    5. cost       attempts in flight, times a weight for being slow, late or failing
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from enum import IntEnum, auto
from math import inf

from . import lateness
from .breaker import Cause
from .endpoints import Candidate, Model
from .weights import CLEARLY_SLOWER, ERRORS_FORGIVEN

MOST_COMPARED = 32  # in a larger cluster, a window that moves on with each call


class History(IntEnum):
    """What a call's earlier attempts say about a candidate."""

    UNTRIED = auto()
    RELATED = auto()  # another connection to an endpoint that failed the call, which may reach the same server
    TRIED = auto()


class _Grade(IntEnum):
    READY = auto()
    TRIAL = auto()  # ejected, and due to be tried
    RETURNING = auto()  # beyond its slow start, for a call that would otherwise wait
    FULL = auto()  # wait: healthy, but it cannot take the call yet
    BROKEN = auto()  # ejected for a cause that does not pass, so there is no point in waiting for it
    AWAY = auto()  # wait: ejected for a cause that passes, and it has had the model
    BROKEN_AND_TRIED = auto()
    AWAY_AND_UNKNOWN = auto()  # wait: like AWAY, but it may not have the model
    SILENT = auto()
    USELESS = auto()  # wait


_WAIT = (_Grade.FULL, _Grade.AWAY, _Grade.AWAY_AND_UNKNOWN, _Grade.USELESS)
# A rank is (grade, history, place by affinity, whether it is unconfirmed, cause of ejection), and the least wins. It
# is a plain tuple because every call makes several. This is the rank of a healthy candidate for a first attempt.
_PLAIN = (_Grade.READY, History.UNTRIED, inf, False, 0)
_BEFORE_HEALTHY = -1  # in the place of a cause, which is 0 for a healthy candidate


def choose(
    model: Model,
    candidates: Sequence[Candidate],
    now: float,
    *,
    history: Callable[[Candidate], History] | None = None,
    affinity: Callable[[Candidate], int | None] | None = None,
    held: Container[Candidate] = (),
    unconfirmed: Container[Candidate] = (),
    may_wait: bool = True,
) -> Candidate | None:
    """The best candidate, or None if the call had better wait. `candidates` are in order of tier.

    `history` is None for a first attempt. `affinity` gives a candidate's place in the call's order of preference, if it
    has one. `held` candidates cannot take this call yet, and `unconfirmed` ones lose a tie.
    """
    if candidates and candidates[-1].connection.tier:
        lowest = min((each.connection.tier for each in candidates if each.cause is None), default=inf)
        candidates = [each for each in candidates if each.connection.tier <= lowest]
    is_plain = history is None and not held
    best, best_rank, best_cost = None, _PLAIN, inf
    count, turn = len(candidates), next(model.turns)
    for offset in range(count):
        if offset >= MOST_COMPARED and affinity is None and best_rank[0] is _Grade.READY:
            break
        candidate = candidates[(turn + offset) % count]
        if is_plain and candidate.breaker.is_unrestricted and candidate.connection.breaker.is_unrestricted:
            place = None if affinity is None else affinity(candidate)
            rank = _PLAIN if place is None else (_Grade.READY, History.UNTRIED, place, False, 0)
        else:
            tried = History.UNTRIED if history is None else history(candidate)
            place = None if affinity is None else affinity(candidate)
            grade, cause = _grade(candidate, tried, now, is_held=candidate in held), int(candidate.cause or 0)
            if grade is _Grade.TRIAL and history is None:
                # A first attempt goes to a trial before anything else, or a recovery would never be noticed.
                # But an error reply can leave a trial undecided, so after several it competes by cost.
                is_erring = candidate.errors.weight(model.usage.rounds) > 2
                grade, cause = _Grade.READY, 0 if is_erring else _BEFORE_HEALTHY
            if place is not None and candidate not in held and _keeps_affinity(candidate, history is None, now):
                grade = _Grade.READY
            rank = (grade, tried, inf if place is None else place, candidate in unconfirmed, cause)
        if best is None or rank < best_rank or (best_cost > 1 and rank == best_rank):  # no cost is below 1
            cost = cost_of(candidate, now)
            if cost < best_cost or rank < best_rank:
                best, best_rank, best_cost = candidate, rank, cost
    return None if may_wait and best_rank[0] in _WAIT else best


def _grade(candidate: Candidate, tried: History, now: float, *, is_held: bool) -> _Grade:
    cause = candidate.cause
    if not is_held and candidate.has_room(now):
        return _Grade.READY if cause is None else _Grade.TRIAL
    if cause is None or cause.is_transient:
        breakers = (candidate.connection.breaker, candidate.breaker)
        if not is_held and all(each.has_room_if_pressed(now) for each in breakers):
            return _Grade.RETURNING
        if cause is None:
            return _Grade.FULL
        return _Grade.AWAY if candidate.hosted.was_seen else _Grade.AWAY_AND_UNKNOWN
    if is_held:
        return _Grade.USELESS
    if cause is Cause.SILENT:  # an attempt there ends only when connecting times out, so one is enough
        return _Grade.USELESS if tried is History.TRIED else _Grade.SILENT
    return _Grade.BROKEN_AND_TRIED if tried is History.TRIED else _Grade.BROKEN


def _keeps_affinity(candidate: Candidate, is_first: bool, now: float) -> bool:
    """Affinity yields to an ejection but not to slow start, which would scatter calls that belong together."""
    return candidate.cause is None or (is_first and candidate.has_room(now))


def cost_of(candidate: Candidate, now: float) -> float:
    model, connection, weight = candidate.model, candidate.connection, 1.0
    if candidate.slowness.delay > CLEARLY_SLOWER * model.typical_delay:
        weight = candidate.slowness.weight(model.typical_delay, model.typical_pace, model.usage.rounds)
    if candidate.attempts:
        weight = max(weight, lateness.overdue(candidate, now))
    if candidate.errors.count > ERRORS_FORGIVEN:
        weight = max(weight, candidate.errors.weight(model.usage.rounds))
    if connection.errors.count > ERRORS_FORGIVEN:
        weight = max(weight, connection.errors.weight(model.cluster_usage.rounds))
    return (len(connection.attempts) + 1) * weight
