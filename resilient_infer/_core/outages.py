"""How long calls wait for a model that no endpoint can serve, and telling the user that they do.

Calls share the outage's age, so that once it has lasted too long, later calls do not each wait in full.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from .effects import Effect
from .endpoints import Model
from .events import Waiting

MAX_WAIT = 120.0  # covers a pod that has to be scheduled and load its model
MAX_WAIT_UNPROVEN = 10.0  # a target that has never answered is more likely a typo than an outage
REPORT_AFTER = 1.0  # shorter waits are routine during a restart


@dataclass(slots=True)
class _Outage:
    began: float
    seen_at: float
    is_reported: bool = False


def max_wait(chosen: float | None, *, has_answered: bool, is_resolved: bool) -> float:
    limit = chosen if chosen is not None else MAX_WAIT if has_answered else MAX_WAIT_UNPROVEN
    return limit if is_resolved else max(limit, MAX_WAIT_UNPROVEN)  # the first lookup is no outage


class Outages:
    def __init__(self, target: str, effects: list[Effect]) -> None:
        self._target, self._effects = target, effects
        self.current: dict[Model, _Outage] = {}

    def began(self, model: Model, limit: float, now: float, *, is_newcomer: bool) -> float:
        """When the outage that a call has run into began."""
        outage = self.current.get(model)
        # After a quiet spell nothing says that this is still the same outage.
        if outage is None or (is_newcomer and now - outage.seen_at > max(limit, MAX_WAIT_UNPROVEN)):
            outage = self.current[model] = _Outage(now, now)
        outage.seen_at = now
        return outage.began

    def ended(self, model: Model) -> None:
        self.current.pop(model, None)

    def report(self, awaited: Iterable[Model], lookup_problem: str, now: float) -> None:
        for model in awaited:
            outage = self.current.get(model)
            if outage is not None and now - outage.began > REPORT_AFTER and not outage.is_reported:
                outage.is_reported = True
                states = (
                    f"{each.connection.route.address}: {each.connection.breaker.why or each.breaker.why or 'up'}"
                    for each in model.candidates
                )
                why = "; ".join(dict.fromkeys(states)) or lookup_problem or "the target has no addresses"
                self._effects.append(Waiting(self._target, model.label, why))
