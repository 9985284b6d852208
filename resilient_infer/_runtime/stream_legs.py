"""The part of a stream that runs to one replica, and which request each response on it belongs to."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._core.affinity import MAX_IDLE_SEQUENCES, SequenceKey
from .._core.state import Attempt
from .._core.terms import Route
from .._transport.base import Duplex, Headers, Reply, Source
from .pool import Slot
from .workers import Timer

if TYPE_CHECKING:
    from .streams import Entry, Stream


@dataclass(slots=True)
class Item:
    """One response, as far as the runtime must understand it."""

    id: str
    is_final: bool
    error: str
    payload: Any
    source: Source = Source.FRONT_END  # of the error
    model: str = ""  # Triton names none in an error of its front end
    size: int = 0  # the bytes that count against what may go unread


@dataclass(eq=False, slots=True)
class Sent:
    entry: Entry
    attempt: Attempt
    parts: int = 0  # its responses that were not marked as its last
    has_twin: bool = False  # another request has had the same id, so either may have got the other's responses


class Leg:
    """Guarded by its stream's lock."""

    duplex: Duplex

    def __init__(self, stream: Stream, route: Route, headers: Headers) -> None:
        self._stream, self.route = stream, route
        self.ends_on_error = ("triton_grpc_error", "true") in headers  # Triton then ends it with a model's status
        self.slot: Slot[Any] | None = None
        self.timer: Timer | None = None
        self.is_half_closed = False
        self.may_hide_end = False  # a request may be over without a response that says so
        self.pending: dict[Sent, None] = {}  # in the order of sending
        self.wanted: set[Sent] = set()  # a single request cannot be cancelled, so the others are only ignored
        self.answers_once: dict[tuple[str, str], bool] = {}  # by model and version, from when that is first in doubt
        self.open_sequences: set[SequenceKey] = set()  # behind one address, where the next leg may lead elsewhere
        self._by_id: dict[str, deque[Sent]] = {}
        self._unanswered: dict[Sent, None] = {}

    def add(self, sent: Sent) -> list[Sent]:
        """Returns the requests whose responses cannot be told apart from now on, if any."""
        spec = sent.entry.request.spec
        if spec.sequence is not None and sent.attempt.node.is_fronted:
            if spec.sequence.end:
                self.open_sequences.discard((spec.model, spec.sequence.id))
            elif len(self.open_sequences) < MAX_IDLE_SEQUENCES:
                self.open_sequences.add((spec.model, spec.sequence.id))
        twins = self._by_id.setdefault(sent.entry.id, deque())
        twins.append(sent)
        self.pending[sent] = self._unanswered[sent] = None
        self.wanted.add(sent)
        if len(twins) == 1:
            return []
        twins[-2].has_twin = sent.has_twin = True
        return [twins[-2], sent]

    def match(self, item: Item) -> Sent | None:
        """The request that a response belongs to."""
        twins = self._by_id.get(item.id)
        if not twins:
            return next(iter(self.pending), None)  # a server may not echo ids
        return next((each for each in twins if self._may_get(each, item)), twins[0])

    def _may_get(self, sent: Sent, item: Item) -> bool:
        model = sent.entry.request.spec.model
        if not item.model:
            return not (sent.parts and item.error)
        # A model that answers once, and does not mark the response as its last, has moved on to the next request.
        may_be_over = sent.parts and not item.is_final and model not in self._stream.decoupled
        return item.model == model and not may_be_over

    def out_of_turn(self, sent: Sent, item: Item) -> list[Sent]:
        """The requests that this response shows to be answered in no order."""
        if sent not in self._unanswered:
            return []
        overtaken = []
        while (earlier := next(iter(self._unanswered))) is not sent:
            if not item.is_final:
                overtaken = [sent]
                break
            del self._unanswered[earlier]
            overtaken.append(earlier)
        del self._unanswered[sent]
        return overtaken

    def remove(self, sent: Sent) -> None:
        """It has had its last response."""
        del self.pending[sent]
        self.wanted.discard(sent)
        twins = self._by_id[sent.entry.id]
        twins.remove(sent)
        if not twins:
            del self._by_id[sent.entry.id]
        sent.entry.unanswered_on = None

    def received(self, body: bytes) -> None:
        self._stream.received(self, body)

    def ended(self, reply: Reply) -> None:
        self._stream.leg_ended(self, reply)
