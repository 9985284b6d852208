"""Keeps each name that goes into a path to one segment of it."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

from tritonclient.utils import raise_error

from .._protocols.paths import is_segment

Class = TypeVar("Class", bound=type)

_IN_PATHS = ("model_name", "model_version", "name", "region_name")
_VERSION = re.compile(r"[\w.+-]*", re.ASCII)  # stock does not escape a version


def check_segment(argument: str, value: object) -> None:
    text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    is_bad_version = argument == "model_version" and not _VERSION.fullmatch(text)
    if is_bad_version or not is_segment(text):
        raise_error(f"{argument} must be one segment of a path, which {value!r} is not")


def check_segments(client: Class) -> Class:
    """For the inherited methods, which build their own paths."""
    for name, method in inspect.getmembers(client, inspect.isfunction):
        if method.__module__.startswith("tritonclient."):
            arguments = enumerate(inspect.signature(method).parameters)
            if places := {argument: index for index, argument in arguments if argument in _IN_PATHS}:
                setattr(client, name, _checking(method, places))
    return client


def _checking(method: Callable[..., Any], places: dict[str, int]) -> Callable[..., Any]:
    def checked(*args: Any, **kwargs: Any) -> Any:
        for argument, index in places.items():
            check_segment(argument, args[index] if index < len(args) else kwargs.get(argument, ""))
        return method(*args, **kwargs)

    async def checked_async(*args: Any, **kwargs: Any) -> Any:
        return await checked(*args, **kwargs)

    return functools.wraps(method)(checked_async if inspect.iscoroutinefunction(method) else checked)
