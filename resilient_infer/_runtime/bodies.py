"""The driver for a call that is answered with a series of items, for threads and for asyncio.

Each attempt has a pump, a thread or a task, which moves items from the wire to a short queue and stops reading while
that is full. The first item commits the call to its attempt, so nothing that was delivered is repeated.
No time limit goes on the wire: at the deadline the core ends the attempt, or lets it run on.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

from .. import _signals
from .._cancel import CancelToken
from .._core.pinned_calls import PinnedCall
from .._core.state import Attempt
from .._core.terms import Ending
from .._forks import InheritedError
from .._records import Reason
from .._threads import elastic_pool, start_thread
from .._transport.base import Headers, Reply
from .._transport.streamed import Streamed
from .pool import Slot
from .request import Request
from .session import Session
from .threads import BackgroundRunner, keep_handle

MAX_QUEUED = 16  # enough to keep a consumer busy, while the transport's flow control holds back the rest

_NOTHING = object()


class Reader(Protocol):
    """Makes items of what one attempt receives."""

    def read(self, piece: bytes) -> Iterable[Any]:
        """A `Reply` among the items ends the attempt early."""

    def question(self, reply: Reply) -> tuple[Any, float] | None:
        """What the replica must be asked before `end` can tell, if anything, and the time that it is given."""
        return None

    def hear(self, answer: Reply) -> None:
        """Takes the reply to `question`."""
        return

    def end(self, reply: Reply) -> Reply:
        """How the attempt ended, given how the transport says it did."""


class Feed(BackgroundRunner):
    call: PinnedCall

    def __init__(self, session: Session, request: Request, new_reader: Callable[[], Reader]) -> None:
        super().__init__(session, request, self._ended)
        self._new_reader = new_reader
        self._items: deque[Any] = deque()
        self._ending: Ending | None = None
        self._is_left = False
        self._watching = contextlib.ExitStack()

    def leave(self) -> None:
        self._is_left = True
        self.cancel()

    def leave_soon(self) -> None:
        """For finalisers, which may run in a thread that holds any of our locks."""
        was_left, self._is_left = self._is_left, True
        if not was_left and self._ending is None and not self.runtime.is_inherited:
            start_thread("cancel", self.cancel)

    def _ended(self, ending: Ending) -> None:
        self._ending = ending
        self._watching.close()
        self._changed()

    @abstractmethod
    def _changed(self) -> None:
        """Wake the pump and the consumer. Called from any thread."""

    @abstractmethod
    def _start_pump(self, attempt: Attempt, headers: Headers) -> None: ...

    def _send(self, attempt: Attempt) -> None:
        try:
            self._start_pump(attempt, self.headers_for(attempt))
        except Exception as error:
            self.report(attempt, Reply("", raised=error))

    def _queue(self, attempt: Attempt, reader: Reader, piece: bytes) -> Reply | None:
        for item in reader.read(piece):
            if isinstance(item, Reply):
                return item
            # An attempt that outlives its call is read to its end, since cancelling it would harm the server.
            if self.call.ending is None and self.runtime.decide(self.call.commit, attempt):
                self._items.append(item)
                self._changed()
        return None

    def _has_room(self, attempt: Attempt) -> bool:
        return len(self._items) < MAX_QUEUED or self._ending is not None or attempt.aborted

    def _poll(self) -> Any:
        """The next item, the `Ending` after the last, or `_NOTHING` as yet."""
        ending = self._ending  # first, since items come before it
        if ending is not None and ending.reason in (Reason.CANCELLED, Reason.CLOSED):
            self._items.clear()
        elif (self._items or ending is None) and (self._is_left or (self.token is not None and self.token.cancelled)):
            return Ending(Reason.CANCELLED, None)
        if self._items:
            return self._items.popleft()
        return _NOTHING if ending is None else ending


class ThreadFeed(Feed):
    def __init__(
        self, session: Session, request: Request, new_reader: Callable[[], Reader], cancel: CancelToken | None
    ) -> None:
        super().__init__(session, request, new_reader)
        self._condition = threading.Condition()
        if cancel is not None:
            self._watching.enter_context(self.cancelled_by(cancel))

    def take(self) -> Any:
        """The next item, or the `Ending`."""
        if self.runtime.is_inherited:
            raise InheritedError
        try:
            with self._condition:
                while (item := self._poll()) is _NOTHING:
                    self._condition.wait(_signals.span())
                self._condition.notify_all()
        except BaseException:  # Ctrl-C
            self.leave()
            raise
        return item

    def _changed(self) -> None:
        with self._condition:
            self._condition.notify_all()

    def _start_pump(self, attempt: Attempt, headers: Headers) -> None:
        elastic_pool.run(partial(self._pump, attempt, headers))

    def _pump(self, attempt: Attempt, headers: Headers) -> None:
        slot: Slot[Any] | None = None
        try:
            slot, reader = self.runtime.pool.acquire(attempt, attempt.route), self._new_reader()
            message = Streamed(self.request.message, partial(self._receive, attempt, reader))
            reply = slot.connection.call(message, headers, None, partial(keep_handle, attempt))
            if question := reader.question(reply):
                reader.hear(slot.connection.call(question[0], headers, question[1]))
            reply = reader.end(reply)
        except Exception as error:
            reply = Reply("", raised=error)
        self.report(attempt, reply, slot)

    def _receive(self, attempt: Attempt, reader: Reader, piece: bytes) -> Reply | None:
        ending = self._queue(attempt, reader, piece)
        with self._condition:
            self._condition.wait_for(lambda: ending or self._has_room(attempt))
        return ending


class TaskFeed(Feed):
    def __init__(self, session: Session, request: Request, new_reader: Callable[[], Reader]) -> None:
        super().__init__(session, request, new_reader)
        self._pool = self.runtime.loop_pool()
        self._event = asyncio.Event()
        self._pumps: dict[asyncio.Task[None], Attempt] = {}

    async def take(self) -> Any:
        """The next item, or the `Ending`."""
        try:
            while (item := self._poll()) is _NOTHING:
                await self._event.wait()
        except GeneratorExit:  # collected without its loop
            self.leave_soon()
            raise
        except BaseException:
            self.leave()
            await self.unwound()
            raise
        self._pulse()
        if isinstance(item, Ending):
            await self.unwound()
        return item

    async def unwound(self) -> None:
        if unwinding := [task for task, attempt in self._pumps.items() if attempt.aborted]:
            await asyncio.wait(unwinding)

    def _changed(self) -> None:
        self._pool.call_soon(self._pulse)

    def _pulse(self) -> None:
        self._event.set()
        self._event.clear()

    def _start_pump(self, attempt: Attempt, headers: Headers) -> None:
        self._pool.call_soon(self._spawn, attempt, headers)

    def _spawn(self, attempt: Attempt, headers: Headers) -> None:
        task = self._pool.spawn(self._pump(attempt, headers))
        self._pumps[task] = attempt
        task.add_done_callback(self._pumps.pop)
        keep_handle(attempt, partial(self._pool.call_soon, task.cancel))

    async def _pump(self, attempt: Attempt, headers: Headers) -> None:
        slot: Slot[Any] | None = None
        try:
            slot, reader = self._pool.acquire(attempt, attempt.route), self._new_reader()
            message = Streamed(self.request.message, partial(self._receive, attempt, reader))
            reply = await slot.connection.call(message, headers, None)
            if question := reader.question(reply):
                reader.hear(await slot.connection.call(question[0], headers, question[1]))
            reply = reader.end(reply)
        except asyncio.CancelledError:
            self.report(attempt, None, slot)
            raise
        except Exception as error:
            reply = Reply("", raised=error)
        self.report(attempt, reply, slot)

    async def _receive(self, attempt: Attempt, reader: Reader, piece: bytes) -> Reply | None:
        ending = self._queue(attempt, reader, piece)
        while not (ending or self._has_room(attempt)):
            await self._event.wait()
        return ending
