"""Runs a plan: an operation such as `load_model`, which takes several calls under one deadline."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from time import monotonic

from .._cancel import CancelToken
from .._core.endpoints import Connection
from .._core.terms import CallSpec, Ending, Kind, Question
from .._records import Reason
from .._runtime.cluster_runtime import ClusterRuntime
from .._runtime.loop_pool import LoopPool
from .._runtime.request import Request, deadline_after, time_until
from .._runtime.session import Session
from .._runtime.tasks import TaskDriver
from .._runtime.threads import ThreadDriver
from .._threads import require_thread, start_thread
from .._transport.base import Reply
from ..policy import Policy
from .core import plans
from .core.terms import Needless, TritonSpec
from .group import Group

_log = logging.getLogger("resilient_infer")


class PlanRunner:
    def __init__(self, session: Session, request: Request, plan: plans.Plan) -> None:
        self._session, self._request, self._plan = session, request, plan
        self._runtime = session.runtime_for(request.host)
        self._deadline = deadline_after(request.timeout)
        self._steps: list[plans.Step] = []
        self._endings: list[Ending] = []
        self._group: Group[int] = Group()

    @classmethod
    def of(cls, session: Session, request: Request) -> PlanRunner:
        runtime = session.runtime_for(request.host)
        request.apply_default_timeout(session.policy)
        runtime.restore = partial(start_thread, "restore", _restore, runtime)
        return cls(
            session,
            request,
            plans.plan_for(runtime.triton, TritonSpec.of(request.spec), session.policy, request, monotonic),
        )

    def run(self, token: CancelToken | None = None) -> Ending:
        if token is not None:
            with token._watched_by(self.cancel):
                return Ending(Reason.CANCELLED, None) if token.cancelled else self.run()
        endings: list[Ending] | None = None
        try:
            while not self._group.is_cancelled and (requests := self._advance(endings)) is not None:
                endings = self._run_together(requests)
        except BaseException:
            self.cancel()
            raise
        return Ending(Reason.CANCELLED, None) if self._group.is_cancelled else self._result()

    def start(self, done: Callable[[Ending], object]) -> None:
        require_thread("plan", self._request.in_context, lambda: done(self.run()))

    async def run_async(self) -> Ending:
        endings: list[Ending] | None = None
        while (requests := self._advance(endings)) is not None:
            endings = list(await asyncio.gather(*(TaskDriver(self._session, each).run() for each in requests)))
        return self._result()

    def cancel(self) -> bool:
        self._group.cancel()
        return True

    def time_left(self) -> float | None:
        return time_until(self._deadline)

    def _run_together(self, requests: list[Request]) -> list[Ending]:
        for index, request in enumerate(requests):
            self._group.start(index, ThreadDriver(self._session, request))
        endings: dict[int, Ending] = {}
        while len(endings) < len(requests):
            endings.update((index, ending) for index, ending, _ in self._group.take(None))
        return [endings[index] for index in range(len(requests))]

    def _advance(self, endings: list[Ending] | None) -> list[Request] | None:
        """The calls to make next, or None at the end."""
        if endings is not None:
            endings = [self._read(step, ending) for step, ending in zip(self._steps, endings, strict=True)]
        try:
            self._steps = self._runtime.decide(
                lambda now: next(self._plan) if endings is None else self._plan.send(endings)
            )
        except StopIteration as stop:
            self._endings = stop.value
            return None
        return [self._request_for(step) for step in self._steps]

    def _request_for(self, step: plans.Step) -> Request:
        own = replace(self._request, spec=step.spec, timeout=self.time_left())
        if isinstance(step.request, Request):  # the caller's, or an earlier one that a replica has missed
            return replace(step.request, spec=own.spec, timeout=own.timeout, origin=own.origin)
        assert isinstance(step.request, Question)
        return replace(own, message=self._runtime.protocol.question(step.request, step.spec.subject))

    def _read(self, step: plans.Step, ending: Ending) -> Ending:
        if isinstance(step.request, Question) and ending.reason is None and isinstance(ending.reply, Reply):
            return replace(ending, reply=self._runtime.protocol.answer(step.request, ending.reply))
        if ending.reason is None and isinstance(ending.reply, Reply) and ending.reply.status != "OK":
            return Needless(*(getattr(ending, each.name) for each in fields(ending)))
        return ending

    def _result(self) -> Ending:
        spec = TritonSpec.of(self._request.spec)
        if len(self._endings) > 1:
            replies = [ending.reply for ending in self._endings if isinstance(ending.reply, Reply)]
            return replace(self._endings[0], reply=self._runtime.protocol.merge(spec, replies))
        return self._endings[0] if self._endings else Ending(None, None)


def _restore(runtime: ClusterRuntime, connection: Connection) -> None:
    """Gives a replica the models, settings and shared memory that this process has set up and it lacks."""
    route, session = connection.route, Session(runtime.target, runtime.transport, runtime.protocol, Policy())
    try:
        request = Request(CallSpec(Kind.CONTROL), None, runtime.headers_for_probe, None, runtime.host)
        runner = PlanRunner(session, request, plans.restore(runtime.triton, connection, monotonic))
        is_dedicated = connection in runtime.cluster.membership.all_dedicated
        slot = runtime.connections.slot_in_use(route) if is_dedicated else None
        if slot is not None and isinstance(slot.pool, LoopPool):  # another connection may reach another server
            slot.pool.run_from_thread(runner.run_async, None)
        else:
            runner.run()
    except TimeoutError:
        _log.debug("%s: the event loop stopped while %s was being restored", runtime.target.label, route.address)
    except Exception:
        _log.exception("%s: could not restore the state of %s", runtime.target.label, route.address)
    finally:
        runtime.decide(runtime.triton.restore_ended, connection)
        session.close()
