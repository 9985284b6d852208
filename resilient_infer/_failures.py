"""Builds the error for a call that failed, for every kind of client."""

from __future__ import annotations

import functools
from typing import Any

from tritonclient.utils import InferenceServerException

from ._codec.errors import Malformed, NoData
from ._core.terms import Ending
from ._records import Reason
from .errors import InferenceError, SequenceLostError

SHED = (Reason.TOO_MANY_WAITERS, Reason.OVERLOAD)  # turned away here, to spare the fleet or this process

_ADVICE = {
    Reason.TOO_MANY_WAITERS: "no replica is available, and Policy.max_waiters calls are waiting already",
    Reason.OVERLOAD: "overloaded: the replicas are too busy to answer before the deadline, so the call was not sent",
    Reason.NOT_ALLOWED: (
        "unload_model would take a model that this process did not load off every replica; "
        "pass policy=Policy(unload_any_model=True) if that is meant, or use a client for one replica"
    ),
}


def own_words(reason: Reason) -> str:
    """The message for a call on which no server had the last word."""
    return _ADVICE.get(reason) or f"no reply: {reason.value}"


def make_error(
    ending: Ending, message: str, status: str | None, debug: str | None = None, *, native: Exception | None = None
) -> InferenceError:
    """With `native`, the error is also of that exception's type, as stock's HTTP clients would raise it."""
    reason = ending.reason or Reason.NO_RETRY_LEFT
    kind = SequenceLostError if reason is Reason.SEQUENCE_LOST else InferenceError
    if native is None:
        return kind(message, status, debug, reason=reason, attempts=ending.attempts)
    error = _blank(kind, type(native), native.args, getattr(native, "errno", None), getattr(native, "strerror", None))
    vars(error).update(vars(native))
    kind.__init__(error, message, status, debug, reason=reason, attempts=ending.attempts)
    return error


class MalformedReplyError(InferenceError, ValueError):
    """In most of these cases, tritonclient lets a `ValueError` of NumPy or of its JSON parser through."""


class _NoDataError(MalformedReplyError, KeyError):
    """In this case, tritonclient raises `KeyError`."""


def stock_decoding_error(problem: Malformed) -> InferenceError:
    """What a drop-in raises for a reply that cannot be decoded."""
    kind = _NoDataError if isinstance(problem, NoData) else MalformedReplyError
    return kind(f"the reply cannot be used: {problem}", reason=Reason.NO_RETRY_LEFT)


def for_callback(error: Exception) -> Exception:
    """The same error, of a type that equals stock's. Programs tell it from a result by comparing the two types."""
    kind: Any = type(error)
    if kind is InferenceError or kind is SequenceLostError:
        error.__class__ = _like_stock(kind)
    return error


class _EqualsStock(type):
    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__ or other is InferenceServerException

    def __hash__(cls) -> int:
        return hash(InferenceServerException)


@functools.cache
def _like_stock(kind: Any) -> Any:
    def reduce(error: Any) -> tuple[Any, ...]:
        return _blank_for_callback, (kind,), vars(error)

    return _EqualsStock(kind.__name__, (kind,), {"__reduce__": reduce, "__module__": kind.__module__})


def _blank_for_callback(kind: type[InferenceError]) -> Exception:
    return for_callback(kind(None))


def _blank(
    kind: type[InferenceError], native: type[Exception], args: tuple[Any, ...], errno: int | None, strerror: str | None
) -> InferenceError:
    bases: tuple[Any, Any] = (kind, native)
    both = _both(*bases)
    error = (OSError if issubclass(native, OSError) else Exception).__new__(both)
    error.args = args
    if isinstance(error, OSError):
        error.errno, error.strerror = errno, strerror
    return error


@functools.cache
def _both(kind: Any, native: Any) -> type[InferenceError]:
    def reduce(error: Any) -> tuple[Any, ...]:
        # Libraries put connections and parsers into their errors, which cannot leave the process.
        args = tuple(item if isinstance(item, str | int | None) else str(item) for item in error.args)
        return (
            _blank,
            (kind, native, args, getattr(error, "errno", None), getattr(error, "strerror", None)),
            vars(error),
        )

    return type(native.__name__, (kind, native), {"__reduce__": reduce, "__module__": kind.__module__})
