"""Wraps a transport with what depends on the replica: its key, and the encoding that it takes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from .._core.terms import CallSpec, Kind, Route, Wire
from .._protocols.v2 import V2Grpc
from .._records import Outcome
from .._runtime.request import deadline_after, time_until
from .._transport.base import Cancel, Headers, Reply, Sent, Transport, host_in
from .._transport.http_terms import BAD_TLS, BROKEN, NOT_CONNECTED, TIMED_OUT
from .dialects import Choice, Dialects, ServerKey, Step
from .headers import checked, merge

Keys: TypeAlias = Mapping[str, str] | Callable[[str], str | None]

_UNANSWERED = (NOT_CONNECTED, BROKEN, BAD_TLS, TIMED_OUT, "UNAVAILABLE", "CANCELLED", "DEADLINE_EXCEEDED", "")
_SIGNS_OF_CHANGE = (NOT_CONNECTED, BROKEN, "415", "422")


class NativeTransport:
    def __init__(self, inner: Transport, wire: Wire, keys: Keys | None) -> None:
        self.inner, self.wire, self.keys = inner, wire, keys
        self.writes_hold_caller, self.cancels_on_own_socket = inner.writes_hold_caller, inner.cancels_on_own_socket
        self.starts_thread_when_idle = inner.starts_thread_when_idle
        self.dialects = Dialects()

    @property
    def identity(self) -> Hashable:
        # The registry keeps the transport, and with it the keys, so their id is not reused.
        return "native", self.inner.identity, id(self.keys) if isinstance(self.keys, Mapping) else self.keys

    def connect(self, route: Route) -> _Connection:
        return _Connection(self, route.address, self.inner.connect(route))

    def connect_async(self, route: Route) -> _AsyncConnection:
        return _AsyncConnection(self, route.address, self.inner.connect_async(route))

    def is_direct(self, route: Route) -> bool:
        return self.inner.is_direct(route)

    def unreachable(self, message: str) -> Reply:
        return self.inner.unreachable(message)


class _Wrapper:
    def __init__(self, transport: NativeTransport, address: str, inner: Any) -> None:
        self._transport, self._dialects, self._address, self._inner = transport, transport.dialects, address, inner

    def _begin(self, message: Any, headers: Headers) -> Step | Reply:
        """What to send first, or how the attempt ends."""
        if (keys := self._transport.keys) is not None:
            key = keys.get(self._address) if isinstance(keys, Mapping) else keys(self._address)
            if key is None:  # a new replica's key may be on its way, so the call goes elsewhere or waits
                return replace(
                    self._transport.unreachable(f"replica_keys has no key for {self._address}"), is_unsent=True
                )
            headers = merge(headers, checked({"authorization": f"Bearer {key}"}))
        if not isinstance(message, Choice):
            return Step(message, headers)
        server = self._address, host_in(headers) if headers else None
        if (dialect := self._dialects.get(server)) is not None:
            step = message.encoded_for(dialect)
        else:
            step = Step(message.question, then=partial(self._learn, server, message))
        return _with_headers(headers, step) if headers or step.then else step

    def _learn(self, server: ServerKey, choice: Choice, answer: Reply) -> Step:
        return choice.encoded_for(self._dialects.learn(server, choice, answer))

    def _noted(self, reply: Reply) -> Reply:
        if reply.status in _SIGNS_OF_CHANGE:
            self._dialects.forget(self._address)
        return reply


def _with_headers(headers: Headers, step: Step) -> Step:
    """That step and those after it with the attempt's headers. A question that gets no answer ends the attempt."""
    then = step.then and partial(_after_question, headers, step.then)
    return Step(step.message, merge(headers, step.headers) if step.headers else headers, then)


def _after_question(headers: Headers, then: Callable[[Reply], Step | Reply], answer: Reply) -> Step | Reply:
    if answer.status in _UNANSWERED and not _refuses_only_the_question(answer):
        return replace(answer, is_unsent=True) if answer.status == BROKEN else answer
    step = then(answer)
    return step if isinstance(step, Reply) else _with_headers(headers, step)


def _refuses_only_the_question(answer: Reply) -> bool:
    """Triton or a gateway may take inferences and withhold metadata, with the status of an outage."""
    if answer.status != "UNAVAILABLE":
        return False
    verdict = V2Grpc().classify(CallSpec(Kind.QUERY), None, answer)
    return verdict.outcome in (Outcome.FAULT, Outcome.CALLER_ERROR) and not verdict.is_refusal


def _sent_for(step: Step, sent: Sent | None) -> Sent | None:
    """The caller wants to hear that its request has left, and not of the questions that come before it."""
    return None if step.then else sent


class _Connection(_Wrapper):
    @property
    def is_torn(self) -> bool:
        return bool(self._inner.is_torn)

    def call(
        self,
        message: Any,
        headers: Headers,
        timeout: float | None,
        offer: Callable[[Cancel], None] | None = None,
        sent: Sent | None = None,
    ) -> Reply:
        deadline, step = deadline_after(timeout), self._begin(message, headers)
        while isinstance(step, Step):
            reply = self._inner.call(step.message, step.headers, time_until(deadline), offer, _sent_for(step, sent))
            step = step.then(reply) if step.then else self._noted(reply)
        return step

    def start(
        self,
        message: Any,
        headers: Headers,
        timeout: float | None,
        done: Callable[[Reply], None],
        sent: Sent | None = None,
    ) -> Cancel:
        started = _Started(self, timeout, done, sent)
        started.send(self._begin(message, headers))
        return started.cancel

    def close(self) -> None:
        self._inner.close()


class _Started:
    """A call that does not block, and may have to ask questions first."""

    def __init__(
        self, via: _Connection, timeout: float | None, done: Callable[[Reply], None], sent: Sent | None
    ) -> None:
        self._via, self._done, self._sent = via, done, sent
        self._deadline = deadline_after(timeout)
        self._cancels: list[Cancel] = []
        self._is_cancelled = False

    def send(self, step: Step | Reply) -> None:
        if isinstance(step, Reply) or self._is_cancelled:
            self._finish(step if isinstance(step, Reply) else Reply("CANCELLED"))
            return
        done = partial(self._answered, step.then) if step.then else self._finish
        self._cancels.append(
            self._via._inner.start(
                step.message, step.headers, time_until(self._deadline), done, _sent_for(step, self._sent)
            )
        )
        if self._is_cancelled:
            self.cancel()

    def cancel(self) -> None:
        self._is_cancelled = True
        for cancel in self._cancels.copy():
            cancel()

    def _answered(self, then: Callable[[Reply], Step | Reply], answer: Reply) -> None:
        try:
            self.send(then(answer))
        except Exception as error:
            self._finish(Reply("", raised=error))

    def _finish(self, reply: Reply) -> None:
        self._cancels.clear()
        self._done(self._via._noted(reply))


class _AsyncConnection(_Wrapper):
    async def call(self, message: Any, headers: Headers, timeout: float | None, sent: Sent | None = None) -> Reply:
        deadline, step = deadline_after(timeout), self._begin(message, headers)
        while isinstance(step, Step):
            reply = await self._inner.call(step.message, step.headers, time_until(deadline), _sent_for(step, sent))
            step = step.then(reply) if step.then else self._noted(reply)
        return step

    async def close(self) -> None:
        await self._inner.close()
