"""The books of one `map`: whether there is room for another request, and which result is next."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import Any

from .._core.concurrency import Concurrency, Ticket
from .._core.terms import WITHDRAWN, Bulk, Ending
from .._error_types import also_of_type
from .._runtime.request import Request
from .._runtime.session import Session
from ..errors import InferenceError
from .calls import Prepared

# The window holds this many times as many requests as may be in flight, so that one slow answer does not stop the rest.
WINDOW = 8
# Bounds on a concurrency that is found, not given. One process of Python has no use for more requests than this, and
# the bytes are those of the results that wait for their turn, and of the requests in flight or their likely replies.
MOST_IN_FLIGHT, MOST_BYTES = 2048, 256 << 20
RECOUNT_EVERY = 0.1  # seconds between counts of the healthy replicas


@dataclass(slots=True, eq=False)
class Entry:
    index: int
    size: int = 0
    prepared: Prepared[Any] | None = None  # while it is in flight
    ticket: Ticket | None = None
    result: Any = None
    error: BaseException | None = None  # to raise in its turn


class Job:
    def __init__(
        self,
        session: Session,
        prepare: Callable[[Any], Prepared[Any]],
        timeout: float | None,
        concurrency: int | None,
        *,
        returns_errors: bool,
    ) -> None:
        self.session, self._prepare, self._returns_errors = session, prepare, returns_errors
        self._concurrency = Concurrency(timeout) if concurrency is None else concurrency
        self._bulk = Bulk()
        self._window: deque[Entry] = deque()
        self._count = self._in_flight = self._bytes = self._reply_size = 0
        self._count_endpoints: Callable[[], int] = int
        self._endpoints, self._counted_at = 1, -inf
        self.wants_more = True

    @property
    def has_result(self) -> bool:
        return bool(self._window) and self._window[0].prepared is None

    @property
    def is_behind(self) -> bool:
        """Whether more results wait for the caller than requests for the servers."""
        return self.has_result and len(self._window) > 2 * self._in_flight

    @property
    def is_over(self) -> bool:
        return not (self.wants_more or self._window)

    def has_room(self) -> bool:
        if not self.wants_more:
            return False
        if isinstance(limit := self._concurrency, Concurrency):
            if self._count and (now := monotonic()) > self._counted_at + RECOUNT_EVERY:
                self._endpoints, self._counted_at = self._count_endpoints() or 1, now
            if self._bytes >= MOST_BYTES and len(self._window) > self._endpoints:
                return False
            limit = min(limit.limit(self._endpoints), MOST_IN_FLIGHT)
        return self._in_flight < limit and len(self._window) < WINDOW * limit

    def add(self, payload: Any) -> tuple[Entry, Request] | None:
        """The call to make, unless the payload cannot be sent."""
        self._window.append(entry := Entry(self._count))
        self._count += 1
        try:
            entry.prepared = self._prepare(payload)
        except Exception as error:
            self._fail(entry, error)
            return None
        request = entry.prepared.request
        spec, runtime = request.spec, self.session.runtime_for(request.host)
        spec.bulk, spec.queues_untimed = self._bulk, True
        self._in_flight += 1
        self._resize(entry, max(spec.size, self._reply_size))
        if isinstance(self._concurrency, Concurrency):
            self._count_endpoints = lambda: runtime.decide(runtime.cluster.count_healthy, spec.model, spec.version)
            entry.ticket = self._concurrency.sent(self._in_flight, self._endpoints, monotonic())
        return entry, request

    def input_ended(self, error: BaseException | None) -> None:
        self.wants_more = False
        if error is not None:
            self._window.append(Entry(self._count, error=error))

    def ended(self, entry: Entry, ending: Ending, now: float) -> None:
        prepared, entry.prepared = entry.prepared, None
        assert prepared is not None
        self._in_flight -= 1
        if isinstance(self._concurrency, Concurrency) and entry.ticket is not None:
            self._concurrency.ended(entry.ticket, ending, now)
        self._resize(entry, len(getattr(ending.reply, "body", b"")))
        self._reply_size = entry.size if ending.reason is None else self._reply_size
        try:
            entry.result = prepared.conclude(ending)
        except Exception as error:
            self._fail(entry, error)

    def broke(self, entry: Entry, error: BaseException) -> None:
        """Its call has no ending, as when something else has cancelled its task."""
        entry.prepared, entry.error, self.wants_more = None, error, False

    def take(self) -> Any:
        """The next result, given `has_result`."""
        entry = self._window.popleft()
        self._resize(entry, 0)
        if entry.error is not None:
            self._bulk.fail()
            raise entry.error
        return entry.result

    def _resize(self, entry: Entry, size: int) -> None:
        self._bytes, entry.size = self._bytes + size - entry.size, size

    def _fail(self, entry: Entry, error: Exception) -> None:
        if isinstance(error, ValueError | TypeError) and not isinstance(error, InferenceError):
            error, cause = also_of_type(InferenceError(str(error)), _plain(error)), error
            error.__cause__ = cause
        if isinstance(error, InferenceError):
            error.index = entry.index
        else:  # from the caller's own function for headers, say
            vars(error).setdefault("__notes__", []).append(f"raised for the request at index {entry.index} of map")
        if self._returns_errors and isinstance(error, InferenceError) and error.reason not in WITHDRAWN:
            entry.result = error.with_traceback(None)  # or it would keep its request alive
        else:
            entry.error, self.wants_more = error, False


def _plain(error: ValueError | TypeError) -> Exception:
    """A subclass such as `UnicodeError` cannot be combined with another type."""
    return (ValueError if isinstance(error, ValueError) else TypeError)(str(error))
