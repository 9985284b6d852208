"""Keeps the failures of an SDK, a sampler or an exporter from calls."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_log = logging.getLogger("resilient_infer")
# Each type of error is logged once, since what fails for one call fails for all.
_reported: set[type] = set()


def harmless(function: Callable[P, T]) -> Callable[P, T | None]:
    """The function returns None where it would raise."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if type(error) not in _reported:
                _reported.add(type(error))
                _log.exception("OpenTelemetry raised, so spans or metrics are missing; this is logged once")
            return None

    return guarded
