"""One gRPC stream to one replica, and which request each response on it belongs to."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass
from time import monotonic
from typing import Any, Protocol

from .._core.endpoints import Attempt
from .._core.terms import Route
from .._runtime.pool import Slot
from .._runtime.workers import Timer, scheduler
from .._transport.base import Duplex, Headers, Reply
from .core.pins import MAX_IDLE_SEQUENCES, SequenceKey
from .stream_request import Response, StreamRequest

CLOSE_WITHIN = 5.0  # for the server to close its side, which a frozen one never does


@dataclass(eq=False, slots=True)
class Pending:
    """An attempt that has yet to get its last response."""

    owner: StreamRequest
    attempt: Attempt
    parts: int = 0  # its responses that were not marked as its last
    has_twin: bool = False  # another request has had the same id, so either may have got the other's responses

    @property
    def is_dropped(self) -> bool:
        return self.owner.has_dropped(self.attempt)


class Receiver(Protocol):
    @property
    def decoupled(self) -> Container[str]: ...

    def received(self, wire: WireStream, body: bytes) -> None: ...

    def wire_ended(self, wire: WireStream, reply: Reply) -> None: ...


class WireStream:
    """Guarded by the lock of the caller's stream."""

    duplex: Duplex

    def __init__(self, receiver: Receiver, route: Route, headers: Headers) -> None:
        self._receiver, self.route = receiver, route
        self.ends_on_error = ("triton_grpc_error", "true") in headers  # Triton then ends it with a model's status
        self.slot: Slot[Any] | None = None
        self.is_retired = False  # it takes no more requests
        self.is_half_closed = False
        self.may_hide_end = False  # a request may be over without a response that says so
        self.pending: dict[Pending, None] = {}  # in the order of sending
        self.wanted: set[Pending] = set()  # a single request cannot be cancelled, so an aborted one is only ignored
        self.answers_once: dict[tuple[str, str], bool] = {}  # by model and version, from when that is first in doubt
        self.open_sequences: set[SequenceKey] = set()  # behind one address, where the next stream may lead elsewhere
        self._by_id: dict[str, deque[Pending]] = {}
        self._unanswered: dict[Pending, None] = {}
        self._timer: Timer | None = None

    def would_confuse(self, request: StreamRequest) -> bool:
        """Whether the request could get responses that are meant for a dropped attempt, or the other way round."""
        twins = self._by_id.get(request.id)
        return twins is not None and (request.is_copied or twins[-1].owner.is_copied or twins[-1].attempt.aborted)

    def send(self, pending: Pending) -> list[Pending]:
        """Returns the attempts whose responses cannot be told apart from now on, if any."""
        request, attempt, spec = pending.owner, pending.attempt, pending.owner.request.spec
        if request.sequence is not None and request.may_change_server:
            if request.sequence.end:
                self.open_sequences.discard((spec.model, request.sequence.id))
            elif len(self.open_sequences) < MAX_IDLE_SEQUENCES:
                self.open_sequences.add((spec.model, request.sequence.id))
        request.unanswered_on, request.last_response = self, None
        twins = self._by_id.setdefault(request.id, deque())
        twins.append(pending)
        self.pending[pending] = self._unanswered[pending] = None
        self.wanted.add(pending)
        self.duplex.send(request.request.message, request.when_sent(attempt) if attempt.is_sending else None)
        if len(twins) == 1:
            return []
        twins[-2].has_twin = pending.has_twin = True
        return [twins[-2], pending]

    def match(self, response: Response) -> Pending | None:
        """The attempt that a response belongs to."""
        twins = self._by_id.get(response.id)
        if not twins:
            return next(iter(self.pending), None)  # a server may not echo ids
        return next((each for each in twins if self._may_get(each, response)), twins[0])

    def _may_get(self, pending: Pending, response: Response) -> bool:
        model = pending.owner.request.spec.model
        if not response.model:
            return not (pending.parts and response.error)
        # A model that answers once, and does not mark the response as its last, has moved on to the next request.
        may_be_over = pending.parts and not response.is_final and model not in self._receiver.decoupled
        return response.model == model and not may_be_over

    def out_of_turn(self, pending: Pending, response: Response) -> list[Pending]:
        """The attempts that this response shows to be answered in no order."""
        if pending not in self._unanswered:
            return []
        overtaken = []
        while (earlier := next(iter(self._unanswered))) is not pending:
            if not response.is_final:
                overtaken = [pending]
                break
            del self._unanswered[earlier]
            overtaken.append(earlier)
        del self._unanswered[pending]
        return overtaken

    def remove(self, pending: Pending) -> None:
        """It has had its last response."""
        request = pending.owner
        del self.pending[pending]
        self.wanted.discard(pending)
        twins = self._by_id[request.id]
        twins.remove(pending)
        if not twins:
            del self._by_id[request.id]
        if request.unanswered_on is self:
            request.unanswered_on = None

    def cancel(self) -> None:
        self.is_retired = True
        self.duplex.cancel()

    def half_close(self) -> None:
        self.is_retired = self.is_half_closed = True
        self.duplex.finish()

    def close_if_idle(self) -> None:
        if not self.pending:
            self.half_close()
            self.set_timer(self.duplex.cancel, CLOSE_WITHIN)

    def set_timer(self, job: Callable[[], object] | None, delay: float = 0.0) -> None:
        if self._timer is not None:
            scheduler.cancel(self._timer)
        self._timer = None if job is None else scheduler.submit(job, monotonic() + delay)

    def received(self, body: bytes) -> None:
        self._receiver.received(self, body)

    def ended(self, reply: Reply) -> None:
        self._receiver.wire_ended(self, reply)
