"""The way in for every call. Most are one runner; one with a scope is a plan of several."""

from __future__ import annotations

import asyncio
import logging
import queue
from collections.abc import Callable
from dataclasses import replace
from time import monotonic
from typing import Protocol

from .. import _signals
from .._core import plans
from .._core.state import Node
from .._core.terms import CallSpec, Ending, Kind, Scope
from .._records import Reason
from .._threads import require_thread
from .._transport.base import Reply
from ..policy import Policy
from . import tasks, threads
from .cluster_runtime import ClusterRuntime
from .loop_pool import LoopPool
from .request import Request, deadline_after, time_until
from .session import Session

_log = logging.getLogger("resilient_infer")


class Background(Protocol):
    def start(self) -> None: ...

    def cancel(self) -> bool: ...

    def time_left(self) -> float | None: ...


def run(session: Session, request: Request) -> Ending:
    if request.spec.scope is None:
        return threads.run(session, request)
    return _Run.of(session, request).in_this_thread()


async def run_async(session: Session, request: Request) -> Ending:
    if request.spec.scope is None:
        return await tasks.run(session, request)
    return await _Run.of(session, request).in_this_task()


def background(session: Session, request: Request, done: Callable[[Ending], None]) -> Background:
    """`done` is called exactly once, on any thread, and must not block."""
    if request.spec.scope is None:
        return threads.BackgroundRunner(session, request, done)
    return _BackgroundRun(_Run.of(session, request), done)


def restore(runtime: ClusterRuntime, node: Node) -> None:
    session = Session(runtime.target, runtime.transport, runtime.protocol, Policy())
    try:
        request = Request(CallSpec(Kind.CONTROL), None, runtime.headers_for_probe, None, runtime.host)
        plan = _Run(session, request, plans.restore(runtime.cluster, node, monotonic))
        slot = runtime.slot_in_use(node.route) if node.is_fronted else None
        if slot is not None and isinstance(slot.pool, LoopPool):  # another connection may reach another server
            slot.pool.run_from_thread(plan.in_this_task, None)
        else:
            plan.in_this_thread()
    except TimeoutError:
        _log.debug("%s: the event loop stopped while %s was being restored", runtime.target.label, node.address)
    except Exception:
        _log.exception("%s: could not restore the state of %s", runtime.target.label, node.address)
    finally:
        runtime.decide(runtime.cluster.ledger.restore_ended, node)
        session.close()


class _Run:
    """One run of a plan, under one deadline."""

    def __init__(self, session: Session, request: Request, plan: plans.Plan) -> None:
        self._session, self._request, self._plan = session, request, plan
        self._runtime = session.runtime_for(request.host)
        self._deadline = deadline_after(request.timeout)
        self._legs: list[plans.Leg] = []
        self._endings: list[Ending] = []
        self._runners: list[threads.BackgroundRunner] = []
        self._cancelled = False

    @classmethod
    def of(cls, session: Session, request: Request) -> _Run:
        cluster = session.runtime_for(request.host).cluster
        return cls(session, request, plans.plan_for(cluster, request.spec, session.policy, request, monotonic))

    def time_left(self) -> float | None:
        return time_until(self._deadline)

    def step(self, endings: list[Ending] | None) -> list[Request] | None:
        """The calls to make next, or None at the end."""
        if endings is not None:
            endings = [self._read(leg, ending) for leg, ending in zip(self._legs, endings, strict=True)]
        try:
            self._legs = self._runtime.decide(
                lambda now: next(self._plan) if endings is None else self._plan.send(endings)
            )
        except StopIteration as stop:
            self._endings = stop.value
            return None
        return [self._request_for(leg) for leg in self._legs]

    def _request_for(self, leg: plans.Leg) -> Request:
        if isinstance(leg.request, Request):
            return replace(leg.request, spec=leg.spec, timeout=self.time_left(), origin=self._request.origin)
        assert isinstance(leg.request, plans.Question)
        message = self._runtime.protocol.question(leg.request, leg.spec.subject)
        return replace(self._request, spec=leg.spec, message=message, timeout=self.time_left())

    def _read(self, leg: plans.Leg, ending: Ending) -> Ending:
        if isinstance(leg.request, plans.Question) and ending.reason is None and isinstance(ending.reply, Reply):
            return replace(ending, reply=self._runtime.protocol.answer(leg.request, ending.reply))
        return ending

    def result(self) -> Ending:
        spec = self._request.spec
        if spec.scope is Scope.MERGE and len(self._endings) > 1:
            replies = [ending.reply for ending in self._endings if isinstance(ending.reply, Reply)]
            return Ending(None, self._runtime.protocol.merge(spec, replies))
        return self._endings[0] if self._endings else Ending(None, None)

    async def in_this_task(self) -> Ending:
        endings: list[Ending] | None = None
        while (requests := self.step(endings)) is not None:
            endings = list(await asyncio.gather(*(tasks.run(self._session, each) for each in requests)))
        return self.result()

    def in_this_thread(self) -> Ending:
        endings: list[Ending] | None = None
        try:
            while not self._cancelled and (requests := self.step(endings)) is not None:
                endings = self._together(requests)
        except BaseException:
            self.cancel()
            raise
        return Ending(Reason.CANCELLED, None) if self._cancelled else self.result()

    def _together(self, requests: list[Request]) -> list[Ending]:
        boxes: list[queue.SimpleQueue[Ending]] = [queue.SimpleQueue() for _ in requests]
        for request, box in zip(requests, boxes, strict=True):
            runner = threads.BackgroundRunner(self._session, request, box.put)
            self._runners.append(runner)
            runner.start()
        if self._cancelled:
            self.cancel()
        return [_signals.take(box) for box in boxes]

    def cancel(self) -> None:
        self._cancelled = True
        for runner in self._runners:
            runner.cancel()


class _BackgroundRun:
    def __init__(self, plan: _Run, done: Callable[[Ending], None]) -> None:
        self._plan, self._done = plan, done

    def start(self) -> None:
        require_thread("plan", lambda: self._done(self._plan.in_this_thread()))

    def cancel(self) -> bool:
        self._plan.cancel()
        return True

    def time_left(self) -> float | None:
        return self._plan.time_left()
