"""What a facade hands to the runtime, and the arithmetic of its timeout."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from .. import _telemetry
from .._core import health_check
from .._core.terms import CallSpec, Kind
from .._transport.base import Headers
from ..policy import Policy

if TYPE_CHECKING:
    from .._telemetry.calls import Origin

T = TypeVar("T")

# Transports overflow on larger timeouts, and nobody means them literally.
_FOREVER = 1e8


@dataclass(slots=True)
class Request:
    """Encoded once, and sent as it is by every attempt."""

    spec: CallSpec
    message: Any
    headers: Callable[[], Headers]  # called for each attempt, so that tokens can rotate
    timeout: float | None  # for the whole call
    host: str | None = None  # the Host header, if the caller gives one
    refresh: Callable[[], Awaitable[None]] | None = None  # on asyncio, awaited right before each use of `headers`
    origin: Origin | None = field(default_factory=_telemetry.origin)
    context: Context = field(default_factory=copy_context)

    def apply_default_timeout(self, policy: Policy) -> None:
        """For a call that gives none. A change to a server is exempt, since loading a model can take many minutes."""
        spec = self.spec
        if self.timeout is not None or spec.kind is Kind.CONTROL:
            return
        timeout = policy._for_model(spec.model).timeout
        if spec.kind is Kind.CHECK and not spec.has_own_timeout:
            timeout = min(timeout or inf, health_check.TIMEOUT)
        if timeout is not None:
            self.timeout, spec.has_own_timeout = timeout, True

    def in_context(self, work: Callable[..., T], *args: Any) -> T:
        """For a thread or task of ours: plugins are to see the caller's context variables in every attempt."""
        return self.context.copy().run(work, *args)  # a copy, since two threads cannot be in one context


def checked_timeout(name: str, timeout: Any) -> float | None:
    if timeout is None:
        return None
    if not hasattr(timeout, "__float__") or timeout != timeout:  # NaN is not equal to itself
        raise TypeError(f"{name} must be a number of seconds or None, not {timeout!r}")
    return min(float(timeout), 2 * _FOREVER)


def deadline_after(timeout: float | None) -> float:
    return inf if timeout is None or timeout > _FOREVER else monotonic() + timeout


def time_until(deadline: float) -> float | None:
    return None if deadline == inf else min(_FOREVER, max(0.0, deadline - monotonic()))
