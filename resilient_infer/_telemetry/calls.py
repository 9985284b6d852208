"""Follows one call: a span for it, a span for each of its attempts, and their durations."""

from __future__ import annotations

import threading
from dataclasses import replace
from time import monotonic, time_ns
from typing import Any, NamedTuple

from opentelemetry import context, propagate, trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, Status, StatusCode

from .._core.call import Call
from .._core.endpoints import Attempt
from .._core.events import brief
from .._core.resuming import ResumableCall
from .._core.terms import WITHDRAWN, CallSpec, Ending, Verdict
from .._records import Outcome, Reason
from .._transport.base import Headers, Reply, Transport
from .._transport.failover import FailoverTransport
from ..discovery._target import Target
from . import names, wire
from .harmless import harmless
from .metrics import LEAST_WAIT, Labels, Metrics

_NO_ERRORS = (None, *WITHDRAWN)


class Origin(NamedTuple):
    """The caller's place in its trace. It is noted in the caller's thread, since another may start the call."""

    tracer: trace.Tracer | None
    metrics: Metrics
    context: Context

    def watch(self, target: Target, transport: Transport, spec: CallSpec) -> CallWatch:
        return CallWatch(self, target, transport, spec)

    @harmless
    def adopt(self) -> None:
        """For a thread of ours that makes calls in the caller's name."""
        context.attach(self.context)


class CallWatch:
    """Its methods may be called from any thread, and never raise."""

    def __init__(self, origin: Origin, target: Target, transport: Transport, spec: CallSpec) -> None:
        self._origin, self._target, self._transport, self._spec = origin, target, transport, spec
        self._operation = spec.task or spec.kind.name.lower()
        # The conventions have the provider name the protocol that the client speaks, whoever serves it.
        self._task = {names.GEN_AI_TASK: spec.task, names.GEN_AI_PROVIDER: "openai"} if spec.task else {}
        self._lock = threading.RLock()  # a signal handler may cancel the call
        self._started_ns = time_ns()
        self._started = self._idle_since = monotonic()
        self._waited = 0.0
        self._attempts = self._running = 0
        self._kinds_by_answer: dict[int, str] = {}
        self._call: Call | None = None
        self._ending: Ending | None = None
        self._span: Span | None = None
        self._parent: Context | None = None  # of the attempts, once the span has been started

    # Attempts

    def attempt_began(self, call: Call, attempt: Attempt, message: object, headers: Headers) -> Headers:
        """Returns the headers to send."""
        with self._lock:
            if self._ending is None:
                self._call = call
            if not self._running:
                self._waited += max(0.0, attempt.started - self._idle_since)
            resends, self._attempts, self._running = self._attempts, self._attempts + 1, self._running + 1
            self._open(headers)
        span = self._open_attempt(attempt, message, resends)
        attempt.watch = watch = AttemptWatch(self, span, is_http=wire.is_http(message))
        if attempt.aborted:
            # It was aborted before it had a watch, so nobody else will report its end.
            watch.ended(attempt, None, None)
            return headers
        return (span and self._with_context(span, headers)) or headers

    @harmless
    def _open_attempt(self, attempt: Attempt, message: object, resends: int) -> Span | None:
        tracer, address = self._origin.tracer, attempt.route.address
        if tracer is None or self._span is None:
            return None
        target, transport = self._target, getattr(self._transport, "inner", self._transport)
        if isinstance(transport, FailoverTransport):
            target, transport = target.parts[attempt.route.priority], transport.parts[attempt.route.priority]
        name, attributes = wire.describe_request(transport, target.authority, address, message, resends)
        attributes |= self._subject() | {names.REPLICA: address, names.KIND: attempt.kind}
        return tracer.start_span(name, self._parent, SpanKind.CLIENT, attributes)

    @harmless
    def _with_context(self, span: Span, headers: Headers) -> Headers:
        # Triton traces every request that carries a context, whatever its flags say.
        if not span.get_span_context().trace_flags.sampled:
            return headers
        ours: dict[str, str] = {}
        propagate.inject(ours, trace.set_span_in_context(span, self._parent))
        ours = {name.lower(): value for name, value in ours.items()}
        replaced = {*ours, *names.TRACE_HEADERS} if names.TRACE_HEADERS[0] in ours else ours
        return (*(pair for pair in headers if pair[0].lower() not in replaced), *ours.items())

    def attempt_ended(self, attempt: Attempt, outcome: Outcome, reply: Reply | None) -> None:
        now, succeeded = monotonic(), outcome is Outcome.SUCCESS
        with self._lock:
            self._running, self._idle_since = self._running - 1, now
            if succeeded:
                self._kinds_by_answer[id(reply)] = attempt.kind
        labels = self._labels(exists=succeeded or attempt.candidate.model.was_seen)
        labels |= {names.OPERATION: self._operation, names.KIND: attempt.kind, names.OUTCOME: outcome.name.lower()}
        self._origin.metrics.attempt_ended(labels, attempt.route.address, now - attempt.started)

    @property
    def ending(self) -> Ending | None:
        call = self._call
        return self._ending if call is None else call.ending

    # The call

    @harmless
    def _open(self, headers: Headers) -> None:
        """Put off until the first headers are known, since a caller with no span may name its trace in them."""
        tracer, parent = self._origin.tracer, self._origin.context
        if tracer is None or self._parent is not None:
            return
        self._parent = parent
        if headers and not trace.get_current_span(parent).get_span_context().is_valid:
            given = {name.lower(): value for name, value in headers if isinstance(value, str)}
            parent = trace.set_span_in_context(trace.get_current_span(propagate.extract(given)), parent)
        name = f"{self._operation} {self._spec.model}".rstrip()
        attributes = self._subject() | {names.OPERATION: self._operation}
        if self._task:
            attributes |= self._task | ({names.GEN_AI_MODEL: self._spec.model} if self._spec.model else {})
        self._span = tracer.start_span(name, parent, SpanKind.INTERNAL, attributes, start_time=self._started_ns)
        self._parent = trace.set_span_in_context(self._span, parent)

    def ended(self, call: Call) -> None:
        now, ending = monotonic(), call.ending or Ending(Reason.CANCELLED, None)
        with self._lock:
            if self._ending is not None:
                return
            # An attempt that runs on must not keep the answer in memory.
            self._ending, self._call = replace(ending, reply=None), None
            was_cut_short = ending.attempts and ending.attempts[-1].outcome in (Outcome.CANCELLED, Outcome.DEADLINE)
            if ending.reason is not None and not (self._running or was_cut_short):
                self._waited += now - self._idle_since
            self._open(())
        reason = ending.reason
        result = {names.OPERATION: self._operation, names.OUTCOME: (reason or Outcome.SUCCESS).name.lower()}
        if reason not in _NO_ERRORS:
            result[names.ERROR_TYPE] = result[names.OUTCOME]
        by_hedge = reason is None and self._kinds_by_answer.get(id(ending.reply)) == "hedge"
        labels = self._labels(exists=call.model.was_seen)
        self._origin.metrics.call_ended(labels, result, now - self._started, self._waited, by_hedge=by_hedge)
        facts: dict[str, Any] = result | {names.ATTEMPT_COUNT: self._attempts}
        if isinstance(call, ResumableCall) and call.first_output_at is not None:
            first_took = call.first_output_at - self._started
            self._origin.metrics.stream_ended(labels, self._task, first_took, call.resumptions)
            facts |= {names.GEN_AI_FIRST_CHUNK: first_took, names.RESUMPTION_COUNT: call.resumptions}
        if self._span is not None:
            facts |= {names.WAITED: self._waited} if self._waited >= LEAST_WAIT else {}
            facts |= {names.REPLICA: ending.address} if ending.address else {}
            _close(self._span, facts, reason.value if reason and reason not in _NO_ERRORS else None)

    def _subject(self) -> Labels:
        given = {names.MODEL: self._spec.model, names.MODEL_VERSION: self._spec.version}
        return {names.TARGET: brief(self._target.label)} | {name: value for name, value in given.items() if value}

    def _labels(self, *, exists: bool) -> Labels:
        return self._origin.metrics.labels(self._target.label, self._spec.model, exists=exists)


class AttemptWatch:
    def __init__(self, call: CallWatch, span: Span | None, *, is_http: bool) -> None:
        self._unended = [(call, span)]
        self._is_http = is_http

    def ended(self, attempt: Attempt, verdict: Verdict | None, reply: Reply | None) -> None:
        """Only the first report counts. There is no verdict on an attempt that the core has aborted."""
        try:
            call, span = self._unended.pop()  # atomic, so one thread gets it
        except IndexError:
            return
        ending = call.ending
        if verdict is None or attempt.aborted:
            verdict, reply, is_abandoned = Verdict(_aborted_as(ending)), None, False
        else:
            is_abandoned = ending is not None
        outcome = verdict.outcome
        call.attempt_ended(attempt, outcome, reply)
        if span is None:
            return
        facts = wire.status_of(reply, is_http=self._is_http) | {names.OUTCOME: outcome.name.lower()}
        is_error = not (outcome in (Outcome.SUCCESS, Outcome.CANCELLED) or verdict.is_answer or is_abandoned)
        if is_error:
            facts[names.ERROR_TYPE] = wire.error_type(reply, is_http=self._is_http) or facts[names.OUTCOME]
        if is_abandoned:
            facts[names.ABANDONED] = True
        _close(span, facts, (verdict.why or outcome.value) if is_error else None)


def _aborted_as(ending: Ending | None) -> Outcome:
    """The call's own failure, or else a cancel in favour of another attempt."""
    return ending.attempts[-1].outcome if ending is not None and ending.attempts else Outcome.CANCELLED


@harmless
def _close(span: Span, attributes: dict[str, Any], problem: str | None) -> None:
    """`problem` is in our own words, since a server's may quote the request."""
    try:
        span.set_attributes(attributes)
        if problem is not None:
            span.set_status(Status(StatusCode.ERROR, problem))
    finally:
        span.end()
