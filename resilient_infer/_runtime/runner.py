"""Runs one call: asks the core for attempts, and tells it how each one went.

An attempt has a head (its headers and its request), a body of zero or more items, and a close (a `Reply`). The one item
of a unary call comes with the close. A driver, in `threads` or `tasks`, adds how to send and how to wait.
"""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

import tenacity

from .._core.call import Call
from .._core.endpoints import Attempt
from .._core.terms import Ending, Progress, Question, Route, Verdict
from .._protocols.base import FAULT, NO_DESCRIPTOR, NOT_SENT, SUCCESS, doubted, proven
from .._records import Outcome, Reason
from .._threads import start_thread
from .._transport import descriptors
from .._transport.base import SHORTEST_WAIT, Cancel, Headers, Reply, Sent
from .._triton.core.new_call import new_call
from .._triton.core.terms import TritonSpec
from .body import Body
from .diagnosis import LIST_TIMEOUT
from .pool import Slot
from .request import Request, deadline_after, time_until
from .session import Session

_log = logging.getLogger("resilient_infer")


class CallRunner(ABC):
    call: Call
    _blocked_in: Attempt | None = None  # the attempt inside which the caller waits
    _cancelled_early: Reason | None = None
    _cancel_timer: Cancel | None = None
    _stepping: AbstractContextManager[object] = nullcontext()  # a lock, where two threads could step at once
    _is_starting = False
    _rejections = 0
    _sent_headers: Headers = ()
    _lacking: Route | None = None  # where the model was last said to be unknown
    last_error_reply: Reply | None = None  # of a server or a proxy, as against a failure of the connection

    def __init__(self, session: Session, request: Request, body: Body | None = None) -> None:
        """With a `body`, the reply is read item by item."""
        self.session, self.request, self.body = session, request, body
        self.runtime = runtime = session.runtime if request.host is None else session.runtime_for(request.host)
        if request.timeout is None:
            request.apply_default_timeout(session.policy)
        self._deadline = inf if request.timeout is None else deadline_after(request.timeout)
        self._done: list[Callable[[Ending], object]] = []
        self.watch = request.origin and request.origin.watch(runtime.target, runtime.transport, request.spec)

    # What a driver adds

    @abstractmethod
    def send(self, attempt: Attempt) -> None:
        """Get the attempt under way, and return without waiting for its reply."""

    @abstractmethod
    def _send_soon(self, attempt: Attempt) -> None:
        """`send` for `_step`, which runs on a thread or a loop that other calls need too."""

    @abstractmethod
    def _step_soon(self) -> None:
        """Called from any thread."""

    @abstractmethod
    def _step_at(self, when: float) -> Cancel: ...

    # The call

    def start(self, done: Callable[[Ending], object]) -> None:
        """Runs the call with nobody waiting in it. `done` is called exactly once, on any thread, and must not block."""
        self._done.append(done)
        try:
            self._is_starting = True
            if (attempt := self.runtime.decide(self._begin)) is not None:
                self.send(attempt)
            self._is_starting = False
            self._step()
        except BaseException:
            self.cancel()
            raise

    def _begin(self, now: float) -> Attempt | None:
        session = self.session
        self.call = call = new_call(self.runtime.triton, self.request.spec, session.policy, self._deadline, now)
        call.owner = self
        session.runners.add(self)
        if reason := Reason.CLOSED if session.closed else self._cancelled_early:
            call.cancel(reason, now)
        return call.advance(now)

    def wake(self) -> None:
        """Have the call advanced soon. Called from any thread."""
        if self.call.ending is not None:
            self._finish(self.call.ending)
        elif not self._is_starting:
            self._step_soon()

    def _step(self) -> None:
        call = self.call
        with self._stepping:
            while (attempt := self.runtime.decide(call.advance)) is not None:
                self._send_soon(attempt)
            if self._cancel_timer is not None:
                self._cancel_timer()
            self._cancel_timer = None if (wake_at := call.wake_at) == inf else self._step_at(wake_at)
        if call.ending is not None:
            self._finish(call.ending)

    def cancel(self, reason: Reason = Reason.CANCELLED) -> bool:
        self._cancelled_early = reason  # for `_begin`, which may not have run yet
        if self.runtime.is_inherited or not self.runtime.decide(self._cancel, reason):
            return False
        self.wake()
        return True

    def _cancel(self, reason: Reason, now: float) -> bool:
        return hasattr(self, "call") and self.call.cancel(reason, now)

    def _finish(self, ending: Ending) -> None:
        if (attempt := self._blocked_in) is not None:
            self.runtime.abort(attempt)  # the core might let it run on, but only its end frees the caller
        if (cancel_timer := self._cancel_timer) is not None:  # `_step` may have set it after `close`
            cancel_timer()
        try:
            done = self._done.pop()  # atomic, so one thread gets it
        except IndexError:
            return
        self.close()
        if not (
            self._lacking
            and self._may_list_models(ending)
            and start_thread("probe", self.request.in_context, lambda: done(self._list_models(ending)))
        ):
            done(ending)

    def close(self) -> None:
        """Let go of the call, so that its request is freed without waiting for the garbage collector."""
        self.session.runners.discard(self)
        if (cancel_timer := self._cancel_timer) is not None:
            cancel_timer()
        if hasattr(self, "call"):
            self.call.owner = None
            if self.watch is not None:
                self.watch.ended(self.call)

    def time_left(self) -> float | None:
        return time_until(self._deadline)

    # An attempt

    def head(self, attempt: Attempt) -> tuple[Headers, float | None, Sent | None]:
        """The headers, the time limit and `sent` for the transport. This runs the caller's plugin, which may block."""
        self._sent_headers = headers = self.request.headers()
        if self.watch is not None:
            headers = self.watch.attempt_began(self.call, attempt, self.request.message, headers)
        # A time limit on the wire is a cancellation, so an attempt that is to run on has none.
        limit = None if self._deadline == inf or attempt.spared_for else time_until(self.call.deadline)
        return headers, limit, self.when_sent(attempt) if attempt.is_sending else None

    def when_sent(self, attempt: Attempt) -> Sent:
        return partial(self.runtime.decide, self.runtime.cluster.request_sent, attempt)

    def commit(self, attempt: Attempt) -> bool:
        """Whether an item of this attempt may be delivered. The first attempt to ask is the only one that may."""
        return self.call.ending is None and self.runtime.decide(self.call.commit, attempt)

    def may_deliver(self, attempt: Attempt, is_resumable: bool) -> bool:
        return self.runtime.decide(self.call.deliver, attempt) if is_resumable else self.commit(attempt)

    def report(self, attempt: Attempt, reply: Reply | None, slot: Slot[Any] | None = None) -> None:
        """An attempt has closed. `reply` is None if it was cancelled from outside."""
        runtime = self.runtime
        if reply is None or reply.raised is not None or reply.is_unsent:
            verdict = _own_verdict(reply)
        else:
            verdict = runtime.protocol.classify(self.request.spec, self.request.message, reply)
        has_failed = verdict is not SUCCESS  # which is quicker than looking at each of its fields
        if has_failed and reply is not None and reply.status.isdigit() and not (reply.native or reply.is_unsent):
            self.last_error_reply = reply
        is_unreachable = has_failed and verdict.outcome is Outcome.NOT_SENT
        if is_unreachable and verdict.progress is Progress.NOT_RUN and reply is not None and descriptors.ran_out(reply):
            # The sockets that a pool has are then all that it can get, so it must not be replaced.
            verdict, is_unreachable = NO_DESCRIPTOR, not runtime.transport.wire.pools_sockets
        if has_failed and verdict.outcome is Outcome.BUSY and not verdict.retry_after:
            verdict = replace(verdict, retry_after=self._backoff())
        attempt.handle = None
        if attempt.watch is not None:
            attempt.watch.ended(attempt, verdict, reply)
        if slot is not None:
            # A new connection is tried at once, where one that has failed would be backing off.
            slot.pool.release(attempt, slot, replace=is_unreachable)
        is_callers_own = self._blocked_in is attempt
        if is_callers_own:
            self._blocked_in = None
        if has_failed and reply is not None:
            if verdict.outcome is Outcome.UNKNOWN_MODEL:
                self._lacking = attempt.route
            if verdict.progress is Progress.UNCONFIRMED and not attempt.resendable:
                if start_thread("probe", self.request.in_context, self._check_refusal, attempt, verdict, reply, slot):
                    return
                verdict = doubted(verdict)
            is_doubted = runtime.diagnosis.doubts_port(attempt.route, reply, verdict)
            if is_doubted and start_thread("probe", self._check_port, attempt, verdict, reply):
                return
        runtime.decide(runtime.cluster.report, attempt, verdict, reply)
        if not is_callers_own:  # or the caller is about to look for itself
            self.wake()

    def _check_port(self, attempt: Attempt, verdict: Verdict, reply: Reply) -> None:
        try:
            verdict, reply = self.runtime.diagnosis.with_port_checked(attempt.route, reply, verdict)
        finally:
            self.runtime.decide(self.runtime.cluster.report, attempt, verdict, reply)
            self.wake()

    def _check_refusal(self, attempt: Attempt, verdict: Verdict, reply: Reply, slot: Slot[Any] | None) -> None:
        """Asks the server whether the model is ready. If it is, the refusal was the model's own, so it has run."""
        runtime, spec, is_serving = self.runtime, self.request.spec, None
        try:
            question = runtime.protocol.question(Question.MODEL_READY, spec.model, spec.version)
            answer = runtime.prober.ask(attempt.route, slot, self.request.headers(), question)
            is_serving = runtime.protocol.is_serving(spec, answer)
        except Exception:
            address = attempt.route.address
            _log.debug("%s: could not check a refusal of %s", runtime.target.label, address, exc_info=True)
        verdict = doubted(verdict) if is_serving is None else FAULT if is_serving else proven(verdict)
        runtime.decide(runtime.cluster.report, attempt, verdict, reply)
        self.wake()

    def _may_list_models(self, ending: Ending) -> bool:
        """Whether its error should say which models there are. A job or a shared stream must not wait for that."""
        if ending.reason is not Reason.UNKNOWN_MODEL or self.call.model.was_seen or self.request.spec.bulk is not None:
            return False
        return self.runtime.protocol.lists_models and TritonSpec.of(self.request.spec).stream is None

    def _list_models(self, ending: Ending) -> Ending:
        runtime, route = self.runtime, self._lacking
        if route is None or not isinstance(ending.reply, Reply):
            return ending
        deadline = min(self._deadline, deadline_after(LIST_TIMEOUT))
        try:
            headers = self._sent_headers
            advice = runtime.diagnosis.on_models(
                route,
                headers,
                lambda message: runtime.prober.ask(
                    route, None, headers, message, time_until(deadline) or SHORTEST_WAIT
                ),
            )
        except Exception:
            _log.debug("%s: could not list the models of %s", runtime.target.label, route.address, exc_info=True)
            return ending
        return replace(ending, reply=replace(ending.reply, advice=advice))

    def _backoff(self) -> float:
        self._rejections += 1
        state = tenacity.RetryCallState(tenacity.Retrying(), None, (), {})
        state.attempt_number = self._rejections
        try:
            return float(self.call.policy.backoff(state))
        except Exception:
            _log.exception("the policy's backoff raised, so the call does not return to this replica")
            return inf


def _own_verdict(reply: Reply | None) -> Verdict:
    """On an attempt that no server has judged."""
    if reply is None:
        return Verdict(Outcome.CANCELLED)
    return NOT_SENT if reply.raised is None else Verdict(Outcome.CALLER_ERROR)


def keep_handle(attempt: Attempt, cancel: Cancel) -> None:
    """Gives the core's `Abort` the means to end the attempt. Either may have come before there was a means."""
    attempt.handle = cancel
    if attempt.aborted:
        cancel()
    if attempt.finished:
        attempt.handle = None
