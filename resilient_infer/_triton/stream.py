"""A caller's stream of requests and responses, for threads and asyncio alike.

Each request is a call of the core, which keeps the stream on one replica for as long as that works. Attempts share a
`WireStream`, which is opened on demand and closed when it is idle. A request that is stuck may have attempts on two of
them, and only the first to respond is heard.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from math import inf
from time import monotonic

from .._core.endpoints import Attempt
from .._core.terms import CallSpec, Ending, Kind, Route
from .._protocols.base import ANY_STATUS
from .._records import Outcome, Reason
from .._runtime.request import Request, deadline_after
from .._runtime.runner import keep_handle
from .._runtime.session import Session
from .._runtime.workers import Worker, scheduler
from .._transport.base import Duplex, Headers, Reply
from .core.terms import AWAY, StreamPin, TritonSpec
from .stream_order import Delivery, Order
from .stream_request import Response, StreamRequest
from .wire_stream import Pending, WireStream

IDLE_AFTER = 1.0  # an open stream keeps a stopping Triton from exiting, and opening another costs no round trip
ASK_AFTER = 0.1  # by when most decoupled models have sent a second response, which saves asking about them

_OVERTAKING = Reply("CANCELLED", message="the stream broke before the previous step was answered")


class Stream:
    def __init__(
        self,
        session: Session,
        headers: Callable[[], Headers],
        timeout: float | None,
        open_duplex: Callable[[WireStream, Headers], Duplex],
        decode: Callable[[bytes], Response],
        deliver: Callable[[Delivery], None],
        ask_if_decoupled: Callable[[CallSpec, Callable[[bool | None], None]], None],
    ) -> None:
        """`open_duplex` and `deliver` are called under a lock, and must not block."""
        self._session, self._runtime = session, session.runtime
        self._headers, self._open_duplex, self._decode, self._deliver = headers, open_duplex, decode, deliver
        self._ask_if_decoupled = ask_if_decoupled
        self._pin = StreamPin()
        self._lock = threading.Lock()
        self._sender = Worker("stream sender")  # for what may run the caller's plugin
        self._wires: dict[Route, WireStream] = {}  # the latest to each route
        self._last_used: WireStream | None = None
        self._requests: dict[StreamRequest, None] = {}
        self._silent: set[StreamRequest] = set()  # those of them that may yet be sent, or sent again
        self._order = Order(deliver)
        self._is_finishing = False
        self.decoupled = self._order.decoupled
        self.kept_bytes = 0  # of the requests, each of which is kept until it is answered
        self.has_ended = False
        self._deadline = deadline_after(timeout)
        self._timer = None
        if self._deadline < inf:
            self._timer = scheduler.submit(partial(self.cancel, Reason.DEADLINE), self._deadline)
        session.runners.add(self)

    def __len__(self) -> int:
        return len(self._requests)

    @property
    def is_inherited(self) -> bool:
        return self._runtime.is_inherited

    def is_written(self) -> bool:
        """Whether the wire keeps up with the requests. One that the stream has left holds nothing back."""
        wire = self._last_used
        return self.has_ended or wire is None or wire.is_retired or wire.duplex.has_room()

    def awaits_replica(self) -> bool:
        return any(hasattr(request, "call") and request.call.is_waiting for request in self._requests.copy())

    # The caller's side

    def submit(self, spec: TritonSpec, body: bytes, request_id: str, context: object) -> None:
        spec.stream, spec.has_own_timeout = self._pin, self._deadline < inf
        timeout = inf if spec.has_own_timeout else None  # the stream keeps its own time
        encoded = Request(spec, body, self._headers, timeout)
        request = StreamRequest(self._session, encoded, request_id, context, self._place, self._sender)
        with self._lock:
            if self.has_ended:
                return
            self._requests[request] = None
            self._silent.add(request)
            self._order.add(request, spec.model)
            self.kept_bytes += spec.size
        request.start(partial(self._request_ended, request))

    def finish(self) -> None:
        """End once every request has been answered."""
        with self._lock:
            self._is_finishing = True
            self._wind_down()

    def _wind_down(self) -> None:
        if self._is_finishing and not self._requests:
            self._end(None)
        elif self._is_finishing and not self._silent:
            # Nothing more can be sent. The server ends its side once it has done, even if no response says so.
            for wire in self._wires.values():
                if wire.may_hide_end and not wire.is_half_closed:
                    wire.half_close()

    def cancel(self, reason: Reason = Reason.CANCELLED, reply: Reply | None = None) -> bool:
        if self._runtime.is_inherited:
            return False
        with self._lock:
            if self.has_ended:
                return False
            requests = list(self._requests)
            for request in requests:  # the caller still gets what had arrived, as far as that leaves no gap
                if (last := request.last_response) is not None:
                    failure = Ending(reason, _as_reply(last), tuple(request.call.history)) if last.error else None
                    self._order.offer(request, Delivery(request.context, last, failure))
            self._end(Ending(reason, reply))
        for request in requests:
            request.cancel(reason)
        return True

    def _end(self, failure: Ending | None) -> None:
        if self.has_ended:
            return
        self.has_ended = True
        self._session.runners.discard(self)
        if self._timer is not None:
            scheduler.cancel(self._timer)
        for wire in self._wires.values():
            if not wire.is_retired:
                wire.close_if_idle()
        self._deliver(Delivery(None, None, failure))

    def _request_ended(self, request: StreamRequest, ending: Ending) -> None:
        body = ending.reply.body if isinstance(ending.reply, Reply) else None
        response, failure = body if isinstance(body, Response) else None, None if ending.reason is None else ending
        spec = request.request.spec
        with self._lock:
            self._requests.pop(request, None)
            self._silent.discard(request)
            self.kept_bytes -= spec.size
            if self.has_ended:
                return
            if ending.reason is Reason.SEQUENCE_LOST and request.sequence is not None:
                for wire in self._wires.values():
                    wire.open_sequences.discard((spec.model, request.sequence.id))
            self._order.offer(request, Delivery(request.context, response, failure) if response or failure else None)
            self._wind_down()

    # Sending

    def _place(self, request: StreamRequest, attempt: Attempt) -> None:
        follows = request.call.take_predecessor()
        pending, headers = Pending(request, attempt), None
        while True:
            with self._lock:
                wire = self._wire_for(request, attempt.route)
                # A step must not reach the server without the one before it.
                is_overtaking = follows is not None and follows.unanswered_on not in (None, wire)
                may_send = not (is_overtaking or request.has_dropped(attempt))
                if may_send and wire is None and headers is not None:
                    wire = self._open(attempt.route, headers)
                if may_send and wire is not None:
                    twins, self._last_used = wire.send(pending), wire
                    self._silent.difference_update(twin.owner for twin in twins)
                    break
            if not may_send:
                request.report(attempt, _OVERTAKING if is_overtaking else None)
                return
            headers = self._headers()  # the caller's plugin, so not under the lock
        keep_handle(attempt, partial(self._withdraw, wire, pending))
        for twin in twins:  # a resend could repeat a response that was taken for the other's
            twin.owner.commit(twin.attempt)
        if request.sequence is not None:
            self._runtime.decide(request.call.placed, attempt)

    def _wire_for(self, request: StreamRequest, route: Route) -> WireStream | None:
        wire = self._wires.get(route)
        if wire is not None and wire.would_confuse(request):
            wire.is_retired = True
        return None if wire is None or wire.is_retired else wire

    def _open(self, route: Route, headers: Headers) -> WireStream:
        wire = WireStream(self, route, headers)
        wire.duplex = self._open_duplex(wire, headers)
        self._wires[route] = wire
        return wire

    def _withdraw(self, wire: WireStream, pending: Pending) -> None:
        with self._lock:
            if pending in wire.pending:
                wire.wanted.discard(pending)
                self._rest(wire)

    def _rest(self, wire: WireStream) -> None:
        """Closes the wire stream, now or soon, if nobody waits for a response on it."""
        if wire.wanted:
            return
        if wire.pending:
            wire.cancel()
        elif wire.is_retired or self.has_ended:
            wire.close_if_idle()
        else:
            wire.set_timer(partial(self._idled, wire), IDLE_AFTER)

    def _idled(self, wire: WireStream) -> None:
        with self._lock:
            if not wire.open_sequences:
                wire.close_if_idle()
                if not self._requests:
                    self._pin.move_to(None)

    # Receiving

    def received(self, wire: WireStream, body: bytes) -> None:
        try:
            response = self._decode(body)
        except ValueError as error:  # nothing after it could be trusted either
            self.cancel(Reason.NO_RETRY_LEFT, Reply("INTERNAL", message=str(error)))
            return
        with self._lock:
            pending = wire.match(response)
            if pending is not None:
                self._note(wire, pending, response)
            elif not self.has_ended:
                self._deliver(Delivery(self, response, None))
            self._rest(wire)
        if pending is not None and response.is_final:
            pending.owner.report(pending.attempt, _as_reply(response))
        elif pending is not None:
            self._received_part(wire, pending, response)

    def _note(self, wire: WireStream, pending: Pending, response: Response) -> None:
        request = pending.owner
        response.is_final |= wire.answers_once.get(request.model_and_version, False)
        for each in wire.out_of_turn(pending, response):
            if not each.is_dropped:
                self._order.exempt(each.owner)
        if pending.parts:
            self._order.exempt_model(request.request.spec.model)
        if response.is_final:
            if not pending.is_dropped:
                request.last_response = response
            wire.remove(pending)
        if request.call.policy.max_in_flight:
            # An unread request keeps its slot, which the caller may be waiting for instead of reading.
            response.size = 0

    def _received_part(self, wire: WireStream, pending: Pending, response: Response) -> None:
        request = pending.owner
        is_committed = request.commit(pending.attempt)
        with self._lock:
            if is_committed and not self.has_ended:
                request.last_response = None  # it can only be another attempt's
                self._order.offer(request, Delivery(request.context, response, None))
                self._silent.discard(request)
                self._wind_down()
            pending.parts += 1
            self._doubt(wire, pending)
        if wire.answers_once.get(request.model_and_version):  # that was learnt just now
            self._learn(wire, request.request.spec, False)

    def wire_ended(self, wire: WireStream, reply: Reply) -> None:
        with self._lock:
            wire.is_retired = True
            if self._wires.get(wire.route) is wire:
                del self._wires[wire.route]
            if self._last_used is wire:
                self._last_used = None
            wire.set_timer(None)
            unanswered, slot = list(wire.pending), wire.slot
            wire.pending.clear()
        if slot is not None:
            slot.pool.release(wire, slot)
        is_complete = reply.status == "OK" and wire.is_half_closed
        if reply.status == "OK":
            reply = Reply("CANCELLED", message="the server ended the stream without answering")
        if not all(pending.is_dropped for pending in unanswered):
            self._end_if_rejected(wire, reply)
        for pending in unanswered:
            is_answered = is_complete and (pending.parts == 1 or pending.has_twin)
            pending.owner.report(pending.attempt, Reply("OK") if is_answered else reply)

    def _end_if_rejected(self, wire: WireStream, reply: Reply) -> None:
        verdict = self._runtime.protocol.classify(CallSpec(Kind.STREAM), None, reply)
        may_differ = verdict.is_refusal and self._runtime.cluster.membership.has_peers
        if verdict.outcome is Outcome.CALLER_ERROR and not may_differ:
            self.cancel(Reason.CALLER_ERROR, reply)  # an expired token, say: no replica would do better
        elif wire.ends_on_error and verdict.outcome not in (*AWAY, Outcome.CALLER_ERROR):
            self.cancel(Reason.NO_RETRY_LEFT, reply)

    # A model that is not decoupled may send its one response and then the final flag, which Triton drops.
    # So after a response that is not marked as the last, the server is asked which kind of model it is.

    def _doubt(self, wire: WireStream, pending: Pending) -> None:
        request, address = pending.owner, pending.attempt.route.address
        model, version = request.model_and_version
        if model not in self.decoupled and (model, version) not in wire.answers_once:
            wire.answers_once[model, version] = False
            query = TritonSpec(Kind.QUERY, model, version, address=None if request.may_change_server else address)
            ask = partial(request.request.in_context, self._ask_about, wire, query)
            self._sender.submit(ask, monotonic() + ASK_AFTER)

    def _ask_about(self, wire: WireStream, spec: CallSpec) -> None:
        with self._lock:
            wire.may_hide_end |= any(pending.has_twin for pending in wire.pending)
            self._wind_down()
        if not self.has_ended and spec.model not in self.decoupled:
            self._ask_if_decoupled(spec, partial(self._learn, wire, spec))

    def _learn(self, wire: WireStream, spec: CallSpec, is_decoupled: bool | None) -> None:
        key = spec.model, spec.version
        with self._lock:
            if self.has_ended:
                return
            if is_decoupled is not False:
                wire.may_hide_end |= is_decoupled is None
                self._order.exempt_model(spec.model)
                self._wind_down()
                return
            wire.answers_once[key] = True
            answered = [each for each in wire.pending if each.parts and each.owner.model_and_version == key]
            for pending in answered:
                wire.remove(pending)
            if answered:
                self._rest(wire)
        for pending in answered:
            pending.owner.report(pending.attempt, Reply("OK"))


def _as_reply(response: Response) -> Reply:
    return Reply(ANY_STATUS if response.error else "OK", response, response.error, source=response.source)
