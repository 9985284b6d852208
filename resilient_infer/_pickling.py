"""A client pickles as its settings: the arguments of its constructor, its policy and its plugin."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator, MappingView
from inspect import signature
from types import FunctionType, MappingProxyType, ModuleType
from typing import TYPE_CHECKING, Any

from ._runtime.session import Session
from .policy import Policy

# A client goes on reading this argument after it is made, so it is not copied.
_LIVE = "replica_keys"
# Dask, Ray and Spark can pickle these where `pickle` cannot, so they are left for the real pickler to judge.
_UP_TO_THE_PICKLER = (FunctionType, type, ModuleType, MappingProxyType, MappingView, io.TextIOBase)
_ADVICE = {
    "ChannelCredentials": "give the paths of the certificate files instead",
    "SSLContext": "give the paths of the certificate files instead, where this client takes them",
}


class PicklesAsSettings:
    _resilient_session: Session
    _resilient_arguments: tuple[tuple[Any, ...], dict[str, Any]]

    # A type checker would take `__new__` for the constructor's signature.
    if not TYPE_CHECKING:

        def __new__(cls, /, *args, **kwargs):
            """Records the arguments here and not in `__init__`, so that those of a subclass are recorded too."""
            self = super().__new__(cls)
            named = {name: value if name == _LIVE else _as_it_is_now(value) for name, value in kwargs.items()}
            self._resilient_arguments = tuple(map(_as_it_is_now, args)), named
            return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        kind = type(self)
        if hasattr(kind, "__setstate__") or kind.__reduce__ is not object.__reduce__:
            # A subclass that defines its own pickling keeps it.
            return super().__reduce_ex__(protocol)
        for name, value in self._named_settings():
            _check(self, name, value)
        # The plugin goes in as state and not as an argument, since it may refer to its client.
        state = (None, {"_plugin": vars(self)["_plugin"]}) if "_plugin" in vars(self) else None
        return _rebuild, (kind, *self._resilient_arguments, self._resilient_session.policy), state

    def __copy__(self) -> Any:
        twin = _rebuild(type(self), *self._resilient_arguments, self._resilient_session.policy)
        if "_plugin" in vars(self):
            twin._plugin = vars(self)["_plugin"]
        return twin

    def _named_settings(self) -> Iterator[tuple[str, object]]:
        args, kwargs = self._resilient_arguments
        _, *positional = signature(type(self).__init__).bind_partial(self, *args).arguments.items()
        yield from ((f"argument {name!r}", value) for name, value in (*positional, *kwargs.items()))
        yield "policy", self._resilient_session.policy
        yield "plugin", vars(self).get("_plugin")


def _as_it_is_now(value: Any) -> Any:
    return value.copy() if type(value) in (list, dict) else value


def _rebuild(kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any], policy: Policy) -> Any:
    client = kind(*args, **kwargs)
    # The policy may have come from `patch`, which this process need not have called.
    client._resilient_session.policy = policy
    return client


class _Trial(pickle.Pickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.advice = "make the client where it is used"

    def persistent_id(self, value: object) -> int | None:
        self.advice = _ADVICE.get(type(value).__name__, self.advice)
        return 0 if isinstance(value, (PicklesAsSettings, *_UP_TO_THE_PICKLER)) else None


def _check(client: object, name: str, value: object) -> None:
    trial = _Trial()
    try:
        trial.dump(value)
    except Exception as error:
        what = f"its {name}, of type {type(value).__name__}"
        raise TypeError(
            f"this {type(client).__name__} cannot be pickled because of {what} ({error}); {trial.advice}"
        ) from None
