"""A stream of requests and responses, for threads and asyncio alike.

Each request is a call of the core, which keeps the stream on one replica for as long as that works.
What its attempts share is a leg: a stream on the wire, opened on demand and closed when it is idle.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from math import inf
from time import monotonic

from .._core.pinned_calls import PinnedCall
from .._core.state import Attempt
from .._core.terms import CallSpec, Ending, Kind, Route, StreamPin
from .._protocols.base import ANY_STATUS
from .._records import Outcome, Reason
from .._transport.base import Duplex, Headers, Reply
from .request import Request, deadline_after
from .session import Session
from .stream_legs import Item, Leg, Sent
from .stream_order import Delivery, Order
from .threads import BackgroundRunner, keep_handle
from .workers import scheduler

# An open stream keeps a stopping Triton from exiting. Opening another costs no round trip.
IDLE_LEG = 1.0
CLOSING_LEG = 5.0  # for the server to close its side, which a frozen one never does
ASK_AFTER = 0.1  # by when most decoupled models have sent a second response, which saves asking about them

_BROKEN = (Outcome.NOT_SENT, Outcome.LOST, Outcome.NOT_READY)


class _Overtaking(Exception):
    """A step would reach the server without the one before it."""


class Entry(BackgroundRunner):
    call: PinnedCall

    def __init__(self, stream: Stream, request: Request, request_id: str, context: object) -> None:
        super().__init__(stream.session, request, partial(stream.entry_ended, self))
        self._stream, self.id, self.context = stream, request_id, context
        self.model_and_version = request.spec.model, request.spec.version
        self.last_item: Item | None = None  # of its latest attempt, until the core has decided what that means
        self.unanswered_on: Leg | None = None

    def _send(self, attempt: Attempt) -> None:
        follows, self.call.follows = self.call.follows, None
        if self.watch is not None:  # a leg's headers stand for all its requests, so they carry the context of none
            self.watch.attempt_began(self.call, attempt, self.request.message, ())
        try:
            leg, sent, twins = self._stream.place(self, attempt, follows)
        except _Overtaking:
            self.report(attempt, Reply("CANCELLED", message="the stream broke before the previous step was answered"))
            return
        except Exception as error:
            self.report(attempt, Reply("", raised=error))
            return
        keep_handle(attempt, partial(self._stream.withdraw, leg, sent))
        for twin in twins:
            twin.entry.commit(twin.attempt)
        if self.request.spec.sequence is not None:
            self.runtime.decide(self.call.placed, attempt)

    def commit(self, attempt: Attempt) -> bool:
        return self.runtime.decide(self.call.commit, attempt)


class Stream:
    def __init__(
        self,
        session: Session,
        headers: Callable[[], Headers],
        timeout: float | None,
        open_leg: Callable[[Leg, Headers], Duplex],
        decode: Callable[[bytes], Item],
        deliver: Callable[[Delivery], None],
        ask_if_decoupled: Callable[[CallSpec, Callable[[bool | None], None]], None],
    ) -> None:
        """`open_leg` and `deliver` are called under a lock. Neither they nor `ask_if_decoupled` may block."""
        self.session, self._runtime = session, session.runtime
        self._headers, self._open_leg, self._decode, self._deliver = headers, open_leg, decode, deliver
        self._ask_if_decoupled = ask_if_decoupled
        self._pin = StreamPin()
        self._lock = threading.Lock()
        self._legs: dict[Route, Leg] = {}
        self._entries: dict[Entry, None] = {}
        self._silent: set[Entry] = set()  # those of them that may yet be sent, or sent again
        self._order = Order(deliver)
        self._finishing = False
        self.decoupled = self._order.decoupled
        self.kept_bytes = 0  # of the requests, each of which is kept until it is answered
        self.has_ended = False
        self._deadline = deadline_after(timeout)
        self._timer = None
        if self._deadline < inf:
            self._timer = scheduler.submit(partial(self.cancel, Reason.DEADLINE), self._deadline)
        session.runners.add(self)

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def is_inherited(self) -> bool:
        return self._runtime.is_inherited

    def is_written(self) -> bool:
        """Whether the wire keeps up with the requests."""
        return self.has_ended or all(leg.duplex.has_room() for leg in self._legs.copy().values())

    def awaits_replica(self) -> bool:
        return any(hasattr(entry, "call") and entry.call.is_waiting for entry in self._entries.copy())

    # The caller's side

    def submit(self, spec: CallSpec, body: bytes, request_id: str, context: object) -> None:
        spec.stream, spec.patient = self._pin, self._deadline < inf
        entry = Entry(self, Request(spec, body, self._headers, None), request_id, context)
        with self._lock:
            if self.has_ended:
                return
            self._entries[entry] = None
            self._silent.add(entry)
            self._order.add(entry, spec.model)
            self.kept_bytes += spec.size
        entry.start()
        if self.has_ended:
            entry.cancel()

    def finish(self) -> None:
        """End once every request has been answered."""
        with self._lock:
            self._finishing = True
            self._wind_down()

    def _wind_down(self) -> None:
        if self._finishing and not self._entries:
            self._end(None)
        elif self._finishing and not self._silent:
            # Nothing more can be sent. The server ends its side once it has done, even if no response says so.
            for leg in [leg for leg in self._legs.values() if leg.may_hide_end]:
                self._half_close(leg)

    def cancel(self, reason: Reason = Reason.CANCELLED, reply: Reply | None = None) -> bool:
        if self._runtime.is_inherited:
            return False
        with self._lock:
            if self.has_ended:
                return False
            entries = list(self._entries)
            self._deliver_received(reason)
            self._end(Ending(reason, reply))
        for entry in entries:
            entry.cancel(reason)
        return True

    def _end(self, failure: Ending | None) -> None:
        if self.has_ended:
            return
        self.has_ended = True
        self.session.runners.discard(self)
        if self._timer is not None:
            scheduler.cancel(self._timer)
        for leg in list(self._legs.values()):
            self._close_if_idle(leg)
        self._deliver(Delivery(None, None, failure))

    # Legs

    def place(self, entry: Entry, attempt: Attempt, follows: Entry | None) -> tuple[Leg, Sent, list[Sent]]:
        route, sent, headers = attempt.route, Sent(entry, attempt), None
        while True:
            with self._lock:
                leg = self._legs.get(route)
                if follows is not None and follows.unanswered_on not in (None, leg):
                    raise _Overtaking
                if leg is None and headers is not None:
                    leg = Leg(self, route, headers)
                    leg.duplex = self._open_leg(leg, headers)
                    self._legs[route] = leg
                if leg is not None:
                    twins, entry.unanswered_on, entry.last_item = leg.add(sent), leg, None
                    self._silent.difference_update(twin.entry for twin in twins)
                    leg.duplex.send(entry.request.message)
                    return leg, sent, twins
            headers = self._headers()  # the caller's plugin, so not under the lock

    def withdraw(self, leg: Leg, sent: Sent) -> None:
        with self._lock:
            leg.wanted.discard(sent)
            self._retire(leg)
            if not leg.wanted:
                leg.duplex.cancel()

    def received(self, leg: Leg, body: bytes) -> None:
        try:
            item = self._decode(body)
        except ValueError as error:  # nothing after it could be trusted either
            self.cancel(Reason.NO_RETRY_LEFT, Reply("INTERNAL", message=str(error)))
            return
        with self._lock:
            sent = leg.match(item)
            if sent is not None:
                self._note(leg, sent, item)
            elif not self.has_ended:
                self._deliver(Delivery(self, item, None))
            if not leg.wanted:
                self._rest(leg)
        if sent is not None and item.is_final:
            sent.entry.report(sent.attempt, _as_reply(item))
        elif sent is not None and sent.entry.commit(sent.attempt):
            with self._lock:
                if not self.has_ended:
                    self._order.offer(sent.entry, Delivery(sent.entry.context, item, None))
                    self._silent.discard(sent.entry)
                    self._wind_down()
                sent.parts += 1
                self._doubt(leg, sent)
            if leg.answers_once.get(sent.entry.model_and_version):  # learnt just now
                self._learn(leg, sent.entry.request.spec, False)

    def _note(self, leg: Leg, sent: Sent, item: Item) -> None:
        entry = sent.entry
        item.is_final |= leg.answers_once.get(entry.model_and_version, False)
        for each in leg.out_of_turn(sent, item):
            if each in leg.wanted:
                self._order.exempt(each.entry)
        if sent.parts:
            self._order.exempt_model(entry.request.spec.model)
        if item.is_final:
            entry.last_item = item if sent in leg.wanted else entry.last_item
            leg.remove(sent)
        if entry.call.policy.max_in_flight:
            # An unread request keeps its slot, which the caller may be waiting for instead of reading.
            item.size = 0

    def leg_ended(self, leg: Leg, reply: Reply) -> None:
        with self._lock:
            self._retire(leg)
            self._set_timer(leg, None)
            pending, slot = list(leg.pending), leg.slot
            leg.pending.clear()
        if slot is not None:
            slot.pool.release(leg, slot)
        is_complete = reply.status == "OK" and leg.is_half_closed
        if reply.status == "OK":
            reply = Reply("CANCELLED", message="the server ended the stream without answering")
        verdict = self.session.runtime.protocol.classify(CallSpec(Kind.STREAM), None, reply)
        may_differ = verdict.is_bad_tls and self.session.runtime.cluster.roster.has_peers
        if pending and verdict.outcome is Outcome.CALLER_ERROR and not may_differ:
            self.cancel(Reason.CALLER_ERROR, reply)  # an expired token, say: no leg would do better
        elif pending and leg.ends_on_error and verdict.outcome not in (*_BROKEN, Outcome.CALLER_ERROR):
            self.cancel(Reason.NO_RETRY_LEFT, reply)
        for sent in pending:
            sent.entry.report(
                sent.attempt, Reply("OK") if is_complete and (sent.parts == 1 or sent.has_twin) else reply
            )

    def _rest(self, leg: Leg) -> None:
        if leg.pending:
            leg.duplex.cancel()
        elif self._legs.get(leg.route) is leg:
            self._set_timer(leg, partial(self._idled, leg), IDLE_LEG)
        else:
            self._close_if_idle(leg)

    def _idled(self, leg: Leg) -> None:
        with self._lock:
            if leg.open_sequences:
                return
            self._close_if_idle(leg)
            if not self._entries:
                self._pin.route = None

    def _close_if_idle(self, leg: Leg) -> None:
        if not leg.pending:
            self._half_close(leg)
            self._set_timer(leg, leg.duplex.cancel, CLOSING_LEG)

    def _half_close(self, leg: Leg) -> None:
        self._retire(leg)
        leg.is_half_closed = True
        leg.duplex.finish()

    def _retire(self, leg: Leg) -> None:
        if self._legs.get(leg.route) is leg:
            del self._legs[leg.route]

    @staticmethod
    def _set_timer(leg: Leg, job: Callable[[], object] | None, delay: float = 0.0) -> None:
        if leg.timer is not None:
            scheduler.cancel(leg.timer)
        leg.timer = None if job is None else scheduler.submit(job, monotonic() + delay)

    # Delivery

    def entry_ended(self, entry: Entry, ending: Ending) -> None:
        item = ending.reply.body if isinstance(ending.reply, Reply) else None
        item, failure = item if isinstance(item, Item) else None, None if ending.reason is None else ending
        spec = entry.request.spec
        with self._lock:
            self._entries.pop(entry, None)
            self._silent.discard(entry)
            self.kept_bytes -= spec.size
            if self.has_ended:
                return
            if ending.reason is Reason.SEQUENCE_LOST and spec.sequence is not None:
                for leg in self._legs.values():
                    leg.open_sequences.discard((spec.model, spec.sequence.id))
            if item is not None or failure is not None:
                self._order.offer(entry, Delivery(entry.context, item, failure))
            else:
                self._order.offer(entry, None)
            self._wind_down()

    def _deliver_received(self, reason: Reason) -> None:
        """The stream is cut short. The caller still gets what had arrived, as far as that leaves no gap."""
        for entry in self._entries:
            if (item := entry.last_item) is not None:
                failure = Ending(reason, _as_reply(item), tuple(entry.call.history)) if item.error else None
                self._order.offer(entry, Delivery(entry.context, item, failure))

    # Models that are not decoupled may send their one response and then the final flag, which Triton drops.

    def _doubt(self, leg: Leg, sent: Sent) -> None:
        spec, key, node = sent.entry.request.spec, sent.entry.model_and_version, sent.attempt.node
        if spec.model not in self.decoupled and key not in leg.answers_once:
            leg.answers_once[key] = False
            query = CallSpec(Kind.QUERY, spec.model, spec.version, address=None if node.is_fronted else node.address)
            scheduler.submit(partial(self._ask_about, leg, query), monotonic() + ASK_AFTER)

    def _ask_about(self, leg: Leg, spec: CallSpec) -> None:
        with self._lock:
            leg.may_hide_end |= any(sent.has_twin for sent in leg.pending)
            self._wind_down()
        if not self.has_ended and spec.model not in self.decoupled:
            self._ask_if_decoupled(spec, partial(self._learn, leg, spec))

    def _learn(self, leg: Leg, spec: CallSpec, is_decoupled: bool | None) -> None:
        key = spec.model, spec.version
        with self._lock:
            if self.has_ended:
                return
            if is_decoupled is not False:
                leg.may_hide_end |= is_decoupled is None
                self._order.exempt_model(spec.model)
                self._wind_down()
                return
            leg.answers_once[key] = True
            answered = [each for each in leg.pending if each.parts and each.entry.model_and_version == key]
            for sent in answered:
                leg.remove(sent)
            if answered and not leg.wanted:
                self._rest(leg)
        for sent in answered:
            sent.entry.report(sent.attempt, Reply("OK"))


def _as_reply(item: Item) -> Reply:
    return Reply(ANY_STATUS if item.error else "OK", item, item.error, source=item.source)
