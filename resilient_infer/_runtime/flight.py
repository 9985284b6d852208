"""What the thread and asyncio drivers share: one call's dealings with the core."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any

import tenacity

from .. import _telemetry
from .._cancel import CancelToken
from .._core.call import Call
from .._core.calls import new_call
from .._core.plans import Question
from .._core.state import Attempt
from .._core.terms import CallSpec, Verdict
from .._protocols.base import FAULT, NOT_SENT
from .._records import Outcome, Reason
from .._threads import start_thread
from .._transport.base import Headers, Reply
from .pool import Slot
from .session import Session

if TYPE_CHECKING:
    from .._telemetry.calls import Origin

_log = logging.getLogger("resilient_infer")
# Transports overflow on larger timeouts, and nobody means them literally.
_FOREVER = 1e8


@dataclass(slots=True)
class Request:
    """Encoded once, and sent as it is by every attempt."""

    spec: CallSpec
    message: Any
    headers: Callable[[], Headers]  # called for each attempt, so that tokens can rotate
    timeout: float | None  # for the whole call
    origin: Origin | None = field(default_factory=_telemetry.origin)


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


class Flight(ABC):
    call: Call
    token: CancelToken | None = None

    def __init__(self, session: Session, request: Request) -> None:
        self.session, self.request = session, request
        self.hub = session.hub
        self._rejections = 0
        self._deadline = deadline_after(request.timeout)
        self.watch = request.origin and request.origin.watch(self.hub.target, self.hub.transport, request.spec)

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
        return self.hub.decide(self._begin, can_block)

    def _begin(self, can_block: bool, now: float) -> Attempt | None:
        session = self.session
        self.call = call = new_call(
            self.hub.cluster, self.request.spec, session.policy, self._deadline, can_block=can_block
        )
        call.owner = self
        session.flights.add(self)
        if session.closed:
            call.cancel(Reason.CLOSED, now)
        elif self.token is not None and self.token.cancelled:
            call.cancel(Reason.CANCELLED, now)
        return call.advance(now)

    def advance(self) -> Attempt | None:
        return self.hub.decide(self.call.advance)

    def cancel(self, reason: Reason = Reason.CANCELLED) -> bool:
        cancelled = hasattr(self, "call") and not self.hub.is_inherited and self.hub.decide(self.call.cancel, reason)
        if cancelled:
            self.wake()
        return cancelled

    def land(self) -> None:
        """Let go of the call, so that its request is freed without waiting for the garbage collector."""
        self.session.flights.discard(self)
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
        self.hub.decide(self.hub.cluster.report, attempt, verdict, reply)
        self.wake()

    def _check_refusal(self, attempt: Attempt, verdict: Verdict, reply: Reply, slot: Slot[Any] | None) -> None:
        """Asks the server whether the model is ready. If it is, the refusal was the model's own, so it has run."""
        hub, spec, is_serving = self.hub, self.request.spec, None
        try:
            question = hub.protocol.question(Question.MODEL_READY, spec.model, spec.version)
            answer = hub.monitor.ask(attempt.route, slot, self.request.headers(), question)
            is_serving = hub.protocol.is_serving(spec, answer)
        except Exception:
            _log.debug("%s: could not check a refusal of %s", hub.target.label, attempt.node.address, exc_info=True)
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
        verdict = self.hub.protocol.classify(self.request.spec, self.request.message, reply)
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
