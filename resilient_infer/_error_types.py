"""Errors that also pass for those that tritonclient raises, so that its users' checks go on working."""

from __future__ import annotations

import functools
from typing import Any

from tritonclient.utils import InferenceServerException

from .errors import InferenceError, SequenceLostError


class MalformedReplyError(InferenceError, ValueError):
    """For most replies that cannot be decoded, tritonclient lets a `ValueError` of NumPy or its JSON parser through."""


class NoDataError(MalformedReplyError, KeyError):
    """For an output without data, tritonclient raises `KeyError`."""


def also_of_type(error: InferenceError, other: Exception) -> InferenceError:
    """The same error, of a type that also derives from that of `other`, and with its attributes."""
    errno, strerror = getattr(other, "errno", None), getattr(other, "strerror", None)
    combined = _blank(type(error), type(other), other.args, errno, strerror)
    vars(combined).update(vars(other) | vars(error))
    return combined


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
