"""The driver for threads. A caller waits in `run`, or leaves the call to the timer's thread with `start`."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

from .. import _signals
from .._cancel import CancelToken
from .._core.endpoints import Attempt
from .._core.terms import Ending
from .._threads import elastic_pool
from .._transport.base import Cancel, Connection, Headers, Reply, Sent
from .._transport.streamed import Read, Streamed
from .blocking import is_brief, should_block
from .body import Body, Subrequest
from .lending import Loan
from .pool import Slot
from .request import time_until
from .runner import CallRunner, keep_handle
from .workers import scheduler

FILLS_SOCKET = 1 << 20  # bytes; writing a request of this size to a frozen server may never end
FEW_AHEAD = 2  # from this many attempts on a connection, they overlap, and so keep the transport's own thread alive


class ThreadDriver(CallRunner):
    _wakes: queue.SimpleQueue[None] | None = None  # for a caller that waits in `run`
    _may_block = True
    loan: Loan | None = None  # the latest, for a caller that waits for items

    def run(self, token: CancelToken | None = None) -> Ending:
        if token is not None:
            with self.cancelled_by(token):
                return self.run()
        self._wakes = queue.SimpleQueue()
        try:
            attempt = self.runtime.decide(self._begin)
            call = self.call
            while True:
                if attempt is None:
                    if call.ending is None:
                        try:  # noqa: SIM105 (`suppress` would cost three more function calls)
                            _signals.take(self._wakes, time_until(call.wake_at))
                        except queue.Empty:
                            pass
                elif self._may_block and should_block(call, attempt) and self._can_be_freed(attempt):
                    self._blocked_in = attempt
                    self._exchange(attempt)
                else:
                    self.send(attempt)
                if call.ending is not None:
                    is_unknown = self._lacking and self._may_list_models(call.ending)
                    return self._list_models(call.ending) if is_unknown else call.ending
                attempt = self.runtime.decide(call.advance)
        except BaseException:
            self.cancel()
            raise
        finally:
            self.close()

    def _can_be_freed(self, attempt: Attempt) -> bool:
        """Whether the transport could let go of a thread that waits inside this attempt, once its call has ended."""
        runtime, transport = self.runtime, self.runtime.transport
        may_fill_socket = attempt.size >= FILLS_SOCKET and transport.writes_hold_caller
        if may_fill_socket and (self.call.may_copy or self._deadline < inf):
            return False
        if not transport.cancels_on_own_socket:
            return True
        if self.call.may_copy:  # one more socket will do, but behind a balancer it would lead to another server
            return attempt.ahead == 0 and not runtime.cluster.membership.all_dedicated
        # Closing the client then ends the attempt by closing the connection, which other clients would keep open.
        return len(runtime.clients) == 1 or is_brief(attempt)

    def start(self, done: Callable[[Ending], object]) -> None:
        self._stepping = threading.Lock()
        super().start(done)

    def cancelled_by(self, token: CancelToken) -> contextlib.ExitStack:
        self._may_block = False  # whoever passes a token wants to be freed at once, even while connecting
        watching = contextlib.ExitStack()
        watching.enter_context(token._watched_by(self.cancel))
        if token.cancelled:
            self.cancel()
        return watching

    def wake(self) -> None:
        if self._wakes is not None and self._blocked_in is None:
            self._wakes.put(None)
        else:
            self._may_block = False  # from now on, the timer's thread may send copies beside the caller's attempts
            super().wake()

    def _finish(self, ending: Ending) -> None:
        super()._finish(ending)
        if self._wakes is not None:
            self._wakes.put(None)

    def _step_soon(self) -> None:
        scheduler.submit(self._step)

    def _step_at(self, when: float) -> Cancel:
        return partial(scheduler.cancel, scheduler.submit(self._step, when))

    def _send_soon(self, attempt: Attempt) -> None:
        self._on_own_thread(self.send, attempt)

    def _on_own_thread(self, work: Callable[[Attempt], None], attempt: Attempt) -> None:
        try:
            elastic_pool.run(partial(self.request.in_context, work, attempt))
        except RuntimeError as error:  # no thread to be had
            self.report(attempt, Reply("", raised=error))

    def send(self, attempt: Attempt) -> None:
        if self.body is None:
            self._exchange(attempt, wait=False)
        else:
            self._on_own_thread(self._exchange, attempt)

    def _exchange(self, attempt: Attempt, *, wait: bool = True) -> None:
        pool, message = self.runtime.connections.pool, self.request.message
        slot: Slot[Connection] | None = None
        try:
            headers, limit, sent = self.head(attempt)
            slot = pool.acquire(attempt, attempt.route)
            if self.call.ending is not None or attempt.aborted:
                reply = None
            elif not wait:
                self.runtime.started[attempt] = self.call
                if self._should_hand_over(attempt):
                    elastic_pool.run(partial(self._wait_for_caller, attempt, slot, headers, limit, sent))
                else:
                    done = partial(self._report_started, attempt, slot)
                    keep_handle(attempt, slot.connection.start(message, headers, limit, done, sent))
                return
            elif self.body is not None:
                reply = self._read(self.body, attempt, slot.connection, headers, sent)
            elif self.runtime.transport.cancels_on_own_socket and not self.call.may_copy:
                # It may depend on state at the end of the connection's socket, so it stays there.
                keep_handle(attempt, partial(pool.release, attempt, slot, replace=True))
                reply = slot.connection.call(message, headers, limit, None, sent)
            else:
                reply = slot.connection.call(message, headers, limit, partial(keep_handle, attempt), sent)
        except Exception as error:
            self._release_after_error(attempt, slot, lacks_handle=False)
            reply = Reply("", raised=error)
        except BaseException:  # Ctrl-C
            if wait or attempt.handle is None:
                self._release_after_error(attempt, slot, lacks_handle=not wait)
            raise
        self.report(attempt, reply, slot)

    def _should_hand_over(self, attempt: Attempt) -> bool:
        """Whether a pooled thread is to wait inside the attempt, which is cheaper than the thread that `start` makes.

        Calls that nobody waits in are left to `start`, which sends them in order and needs no thread for each.
        """
        is_cheaper = self.runtime.transport.starts_thread_when_idle and attempt.ahead < FEW_AHEAD
        return is_cheaper and self._wakes is not None and self.call.may_copy and self._can_be_freed(attempt)

    def _wait_for_caller(
        self, attempt: Attempt, slot: Slot[Connection], headers: Headers, limit: float | None, sent: Sent | None
    ) -> None:
        try:
            reply = slot.connection.call(self.request.message, headers, limit, partial(keep_handle, attempt), sent)
        except Exception as error:
            reply = Reply("", raised=error)
        self._report_started(attempt, slot, reply)

    def _release_after_error(self, attempt: Attempt, slot: Slot[Any] | None, *, lacks_handle: bool) -> None:
        """A request that has got under way without a handle can be ended only by closing its connection."""
        self.runtime.started.pop(attempt, None)
        if slot is not None:
            slot.pool.release(attempt, slot, replace=lacks_handle or slot.connection.is_torn)

    def _report_started(self, attempt: Attempt, slot: Slot[Any], reply: Reply) -> None:
        self.runtime.started.pop(attempt, None)
        self.report(attempt, reply, slot)

    def _read(self, body: Body, attempt: Attempt, connection: Connection, headers: Headers, sent: Sent | None) -> Reply:
        reader, may_deliver = body.new_reader(), partial(self.may_deliver, attempt)
        loan: Loan | None = None

        def offer(cancel: Cancel) -> None:
            def cancel_and_recall() -> None:
                cancel()
                if (lent := loan) is not None:
                    lent.recall()

            keep_handle(attempt, cancel_and_recall)

        def lend(read: Read) -> Reply | None:
            nonlocal loan
            if not self._may_lend(attempt):
                return None
            self.loan = loan = Loan(read)
            body.notify()
            ending, loan = loan.wait(), None
            return ending

        def receive(piece: Any) -> Reply | None:
            # A caller that reads for itself cannot wait for room, and reads only when there is some.
            if (ending := body.receive(reader, may_deliver, piece)) is None and not (loan or body.inbox.has_room()):
                self.runtime.decide(attempt.mark_paused, True)
                body.wait_for_room()
                self.runtime.decide(attempt.mark_paused, False)
            return ending

        step: Subrequest | Reply = reader.begin(self.request.message)
        while isinstance(step, Subrequest):
            message = Streamed(step.message, receive, lend) if step.is_streamed else step.message
            step = reader.end(connection.call(message, headers, step.timeout, offer, sent))
        return step

    def _may_lend(self, attempt: Attempt) -> bool:
        """Only its cancellation can free a caller that reads it, so it must not be one that is left to run on."""
        return attempt.output is not None and not (attempt.aborted or attempt.spared_for)
