"""`async_infer` of the sync client."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from tritonclient.http import InferAsyncRequest as StockRequest, InferResult
from tritonclient.utils import raise_error

from .. import _forks, _signals
from .._core.terms import Ending
from .._runtime.request import Request
from .._runtime.session import Session
from .._runtime.workers import Worker
from .._threads import is_our_thread
from .._triton import dispatch
from .._triton.core.terms import TritonSpec
from ._common import MAX_RESPONSE_SIZE


class InferAsyncRequest(StockRequest):
    """An inference that runs in the background. `async_infer` makes these."""

    def __init__(self, greenlet: Any, verbose: bool = False, max_response_size: int = MAX_RESPONSE_SIZE) -> None:
        """`greenlet` is anything with a greenlet's `get`, which here returns the result."""
        self._greenlet, self._verbose, self._max_response_size = greenlet, verbose, max_response_size

    def get_result(self, block: bool = True, timeout: float | None = None) -> InferResult:
        """The result or the error, as often as it is asked for."""
        result: InferResult = self._greenlet.get(block=block, timeout=timeout)
        return result


class Pending:
    def __init__(self, decode: Callable[[Ending], InferResult]) -> None:
        self._decode, self._generation = decode, _forks.generation
        self._ended = threading.Event()

    def set(self, ending: Ending) -> None:
        self._ending = ending
        self._ended.set()

    def get(self, block: bool, timeout: float | None) -> InferResult:
        if not self._ended.is_set():
            _forks.require_own(self._generation)
        if not _signals.wait(self._ended.wait, timeout if block else 0):
            raise_error("failed to obtain inference response")
        return self._decode(self._ending)


class Backlog:
    """Keeps at most `concurrency` requests in flight for each replica, as stock does for its one server."""

    def __init__(self, session: Session, concurrency: int, most: int | None) -> None:
        self._session, self._concurrency, self._most = session, concurrency, most
        self._changed = threading.Condition()
        self._queue: deque[tuple[Request, Pending]] = deque()
        self._running = 0
        self._starter = Worker("backlog")  # starting a call may run the caller's plugin, so the timer does not do it
        self._starting: set[int] = set()  # threads

    def submit(self, request: Request, pending: Pending) -> None:
        with self._changed:
            # A step takes its place in its sequence at once, or a later `infer` could overtake it.
            if TritonSpec.of(request.spec).sequence is None and (self._queue or self._running >= self._limit(request)):
                self._queue.append((request, pending))
                return
            self._running += 1
        self._start(request, pending)

    def join(self) -> None:
        if is_our_thread() or threading.get_ident() in self._starting:
            return  # a hook or a plugin would wait for the very call that runs it
        with self._changed:
            while self._running or self._queue:
                self._changed.wait(_signals.span())

    def _limit(self, request: Request) -> int:
        runtime = self._session.runtime_for(request.host)
        limit = self._concurrency * max(1, len(runtime.cluster.membership.addresses))
        return min(limit, self._most or limit)

    def _start(self, request: Request, pending: Pending) -> None:
        def done(ending: Ending) -> None:
            pending.set(ending)
            ready = []
            with self._changed:
                self._running -= 1
                while self._queue and self._running < self._limit(request):
                    self._running += 1
                    ready.append(self._queue.popleft())
                self._changed.notify_all()
            for each in ready:  # not from here, where calls that fail at once would nest
                self._starter.submit(partial(each[0].in_context, self._start, *each))

        self._starting.add(thread := threading.get_ident())
        try:
            dispatch.for_inference(self._session, request).start(done)
        finally:
            self._starting.discard(thread)
