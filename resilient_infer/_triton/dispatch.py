"""The way in for every call of the drop-ins. Most are one call of the core, and a few are a plan of several."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from .._core.terms import Ending
from .._runtime.request import Request
from .._runtime.session import Session
from .._runtime.tasks import TaskDriver
from .._runtime.threads import ThreadDriver
from .core.terms import TritonSpec
from .plan_runner import PlanRunner


class Runner(Protocol):
    def run(self) -> Ending: ...

    def start(self, done: Callable[[Ending], object]) -> None:
        """`done` is called exactly once, on any thread, and must not block."""

    def cancel(self) -> bool: ...

    def time_left(self) -> float | None: ...


def for_threads(session: Session, request: Request) -> Runner:
    return PlanRunner.of(session, request) if _is_plan(request) else ThreadDriver(session, request)


def run_async(session: Session, request: Request) -> Coroutine[Any, Any, Ending]:
    return PlanRunner.of(session, request).run_async() if _is_plan(request) else TaskDriver(session, request).run()


def _is_plan(request: Request) -> bool:
    return isinstance(request.spec, TritonSpec) and request.spec.operation is not None
