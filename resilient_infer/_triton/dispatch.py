"""The way in for the unary calls of every client. Most are one call of the core, and a few are made of several."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any, Protocol

from .._cancel import CancelToken
from .._codec.rows import count_rows
from .._core.terms import Ending, Kind
from .._protocols.triton_batches import batch_of
from .._runtime.request import Request
from .._runtime.session import Session
from .._runtime.tasks import TaskDriver
from .._runtime.threads import ThreadDriver
from .core.terms import TritonSpec
from .group import Startable
from .plan_runner import PlanRunner
from .split_runner import SplitRunner


class Runner(Startable, Protocol):
    def run(self, token: CancelToken | None = None) -> Ending: ...

    def time_left(self) -> float | None: ...


def for_threads(session: Session, request: Request) -> Runner:
    return _plan_runner(session, request) or for_inference(session, request)


def for_inference(session: Session, request: Request) -> SplitRunner | ThreadDriver:
    """Also for anything else that is known not to be a plan."""
    return _split_runner(session, request) or ThreadDriver(session, request)


def run_async(session: Session, request: Request) -> Coroutine[Any, Any, Ending]:
    runner = _plan_runner(session, request) or _split_runner(session, request)
    return TaskDriver(session, request).run() if runner is None else runner.run_async()


def _plan_runner(session: Session, request: Request) -> PlanRunner | None:
    is_plan = isinstance(request.spec, TritonSpec) and request.spec.operation is not None
    return PlanRunner.of(session, request) if is_plan else None


def _split_runner(session: Session, request: Request) -> SplitRunner | None:
    spec, policy = request.spec, session.policy
    if not (policy._for_model(spec.model) if policy.models else policy).split_batches or spec.kind is not Kind.INFER:
        return None
    batch = batch_of(request.message)
    return None if batch is None or count_rows(batch.inputs) <= 1 else SplitRunner(session, request, batch)
