"""The settings that users choose."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache, partial
from typing import Any, cast

import tenacity

from ._settings import kinds, sources
from ._settings.terms import Settings

__all__ = ["Policy"]

# A full queue drains in a few service times, and jitter keeps rejected callers from returning together.
_DEFAULT_BACKOFF = tenacity.wait_random_exponential(multiplier=0.1, max=1.0)


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What the client may do to complete a call. Durations are in seconds."""

    #: The deadline of a call that gives none. None, as in tritonclient, since only the user knows what a model needs.
    timeout: float | None = None
    #: Once no replica has been usable for this long, calls fail at once until one is back. None: they wait, which
    #: makes a restart invisible, and holds a thread of the caller's for each.
    fail_fast_after: float | None = None
    #: Whether an inference that may have run can be run again. Nearly all models are pure functions.
    idempotent: bool = True
    #: Whether a slow call gets a copy on another replica. A budget keeps the extra load small.
    hedging: bool = True
    #: Whether the attempt that loses a hedge is cancelled. None: only on servers known to survive it.
    cancel_losers: bool | None = None
    #: How many error replies end a call. A third try rarely succeeds where two did not, a fourth less.
    max_attempts: int = 3
    #: The pause before returning to a busy replica: any tenacity wait strategy.
    backoff: Callable[[tenacity.RetryCallState], float] = _DEFAULT_BACKOFF
    #: How old an outage may get before calls without a deadline stop waiting. None: 120 s, or 10 s for
    #: a target that has never answered.
    max_wait: float | None = None
    #: How many calls may wait out an outage or an overload at once. Each holds its request in memory.
    max_waiters: int = 10_000
    #: How many inferences this process may have on one replica; further calls queue here. None: no fixed
    #: limit, which keeps a batching server full. Set 1 for a server that takes one request at a time.
    max_in_flight: int | None = None
    #: Whether `unload_model` may unload, from several replicas, a model that this process did not load.
    #: Off, because code that unloads a model to repair one GPU would empty the fleet.
    unload_any_model: bool = False
    #: Whether a stream of tokens that is cut goes on from another replica. Never for a model that is not idempotent.
    resume_streams: bool = True
    #: Whether the turns of a conversation with a language model prefer one replica, which has their prefix cached.
    prefix_affinity: bool = True
    #: Whether an `infer` of more rows than its model's `max_batch_size` is cut into parts. Off, because only the user
    #: knows that the rows are independent.
    split_batches: bool = False
    #: Settings that differ for some models, such as `{"billing": {"idempotent": False}}`.
    models: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name in kinds.KINDS:
            kinds.check(name, getattr(self, name))
        if not isinstance(self.models, Mapping):
            raise TypeError(f"models must be a mapping from model names to settings, not {self.models!r}")
        if not callable(self.backoff):
            raise TypeError(f"backoff must be a tenacity wait strategy, not {self.backoff!r}")
        by_model = {name: self._overridden(name, settings) for name, settings in self.models.items()}
        object.__setattr__(self, "models", {name: dict(settings) for name, settings in self.models.items()})
        object.__setattr__(self, "_by_model", by_model)

    @classmethod
    def from_env(cls) -> Policy:
        """The policy of a client that is given none.

        Each setting comes from the variable `RESILIENT_INFER_<SETTING>`, or else from the TOML file that
        `RESILIENT_INFER_CONFIG` names, or else is the default. Raises `ValueError` for a bad one.
        """
        return _made_from(cast(Any, cls), sources.in_force())  # to mypy, this class is not hashable

    def _overridden(self, name: object, settings: object) -> Policy:
        if not isinstance(name, str) or not isinstance(settings, Mapping):
            raise TypeError(
                f"models must map a name to a dict of settings, such as {{'m': {{'hedging': False}}}}, "
                f"not {name!r} to {settings!r}"
            )
        known = [setting.name for setting in fields(self) if setting.name != "models"]
        for setting in settings:
            if setting not in known:
                raise ValueError(f"models[{name!r}] has no setting {setting!r}; use {', '.join(known)}")
        try:
            return replace(self, models={}, **settings)
        except (TypeError, ValueError) as error:
            raise type(error)(f"models[{name!r}]: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the defaults, since a copy of the default back-off would not equal it."""
        chosen = {each.name: value for each in fields(self) if (value := getattr(self, each.name)) is not each.default}
        return partial(type(self), **chosen), ()

    def _for_model(self, name: str) -> Policy:
        by_model: dict[str, Policy] = self.__dict__["_by_model"]
        return by_model.get(name, self)


def _check_argument(policy: object) -> None:
    if policy is not None and not isinstance(policy, Policy):
        raise TypeError(f"policy must be a resilient_infer.Policy, not {policy!r}")


@lru_cache(maxsize=1)
def _made_from(kind: type[Policy], settings: Settings) -> Policy:
    chosen: dict[str, Any] = {name: each.value for name, each in settings.policy.items()}
    models = {model: {name: each.value for name, each in table.items()} for model, table in settings.models.items()}
    return kind(**chosen, models=models)
