"""What the thread and asyncio drivers share: one call's dealings with the core."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import replace
from math import inf
from typing import Any

import tenacity

from .._cancel import CancelToken
from .._core.call import Call
from .._core.calls import new_call
from .._core.plans import Question
from .._core.state import Attempt
from .._core.terms import Verdict
from .._protocols.base import FAULT, NOT_SENT
from .._records import Outcome, Reason
from .._threads import start_thread
from .._transport.base import Headers, Reply
from .pool import Slot
from .request import Request, deadline_after, time_until
from .session import Session

_log = logging.getLogger("resilient_infer")


class CallRunner(ABC):
    call: Call
    token: CancelToken | None = None

    def __init__(self, session: Session, request: Request) -> None:
        self.session, self.request = session, request
        self.runtime = session.runtime if request.host is None else session.runtime_for(request.host)
        self._rejections = 0
        self._deadline = deadline_after(request.timeout)
        self.watch = request.origin and request.origin.watch(self.runtime.target, self.runtime.transport, request.spec)

    @abstractmethod
    def wake(self) -> None:
        """Have the call advanced soon. Called from any thread."""

    def assist(self) -> None:
        """Like `wake`, while the driver is blocked in an attempt."""
        self.wake()

    def cancelled_by(self, token: CancelToken) -> AbstractContextManager[None]:
        """Enter this before `begin`."""
        self.token = token
        return token._watched_by(self.cancel)

    def begin(self, *, can_block: bool) -> Attempt | None:
        return self.runtime.decide(self._begin, can_block)

    def _begin(self, can_block: bool, now: float) -> Attempt | None:
        session = self.session
        self.call = call = new_call(
            self.runtime.cluster, self.request.spec, session.policy, self._deadline, can_block=can_block
        )
        call.owner = self
        session.runners.add(self)
        if session.closed:
            call.cancel(Reason.CLOSED, now)
        elif self.token is not None and self.token.cancelled:
            call.cancel(Reason.CANCELLED, now)
        return call.advance(now)

    def advance(self) -> Attempt | None:
        return self.runtime.decide(self.call.advance)

    def cancel(self, reason: Reason = Reason.CANCELLED) -> bool:
        cancelled = (
            hasattr(self, "call") and not self.runtime.is_inherited and self.runtime.decide(self.call.cancel, reason)
        )
        if cancelled:
            self.wake()
        return cancelled

    def close(self) -> None:
        """Let go of the call, so that its request is freed without waiting for the garbage collector."""
        self.session.runners.discard(self)
        if hasattr(self, "call"):
            self.call.owner = None
            if self.watch is not None:
                self.watch.ended(self.call)

    def headers_for(self, attempt: Attempt) -> Headers:
        headers, watch = self.request.headers(), self.watch
        return headers if watch is None else watch.attempt_began(self.call, attempt, self.request.message, headers)

    def time_left(self, until: float | None = None) -> float | None:
        return time_until(self._deadline if until is None else until)

    def time_limit(self, attempt: Attempt) -> float | None:
        """For the transport. A deadline on the wire is a cancellation, so an attempt that is to run on has none."""
        return None if attempt.spared_for or self._deadline == inf else time_until(self._deadline)

    def report(self, attempt: Attempt, reply: Reply | None, slot: Slot[Any] | None = None) -> None:
        """An attempt has ended. `reply` is None if it was cancelled from outside."""
        verdict = self._classify(reply)
        attempt.handle = None
        if attempt.watch is not None:
            attempt.watch.ended(attempt, verdict, reply)
        if slot is not None:
            # A new connection is tried at once, where one that has failed would be backing off.
            slot.pool.release(attempt, slot, replace=verdict.outcome is Outcome.NOT_SENT)
        if verdict.needs_check and not attempt.resendable:
            if start_thread("probe", self._check_refusal, attempt, verdict, reply, slot):
                return
            verdict = replace(verdict, may_have_run=True)
        self._settle(attempt, verdict, reply)

    def _settle(self, attempt: Attempt, verdict: Verdict, reply: Reply | None) -> None:
        self.runtime.decide(self.runtime.cluster.report, attempt, verdict, reply)
        self.wake()

    def _check_refusal(self, attempt: Attempt, verdict: Verdict, reply: Reply, slot: Slot[Any] | None) -> None:
        """Asks the server whether the model is ready. If it is, the refusal was the model's own, so it has run."""
        runtime, spec, is_serving = self.runtime, self.request.spec, None
        try:
            question = runtime.protocol.question(Question.MODEL_READY, spec.model, spec.version)
            answer = runtime.monitor.ask(attempt.route, slot, self.request.headers(), question)
            is_serving = runtime.protocol.is_serving(spec, answer)
        except Exception:
            _log.debug("%s: could not check a refusal of %s", runtime.target.label, attempt.node.address, exc_info=True)
        if is_serving is not False:
            verdict = FAULT if is_serving else replace(verdict, may_have_run=True)
        self._settle(attempt, verdict, reply)

    def _classify(self, reply: Reply | None) -> Verdict:
        if reply is None:
            return Verdict(Outcome.CANCELLED)
        if reply.raised is not None:
            return Verdict(Outcome.CALLER_ERROR)
        if reply.is_unsent:
            return NOT_SENT
        verdict = self.runtime.protocol.classify(self.request.spec, self.request.message, reply)
        if verdict.outcome is Outcome.BUSY and not verdict.retry_after:
            return replace(verdict, retry_after=self._backoff())
        return verdict

    def _backoff(self) -> float:
        self._rejections += 1
        state = tenacity.RetryCallState(tenacity.Retrying(), None, (), {})
        state.attempt_number = self._rejections
        try:
            return float(self.call.policy.backoff(state))
        except Exception:
            _log.exception("the policy's backoff raised, so the call does not return to this replica")
            return inf
