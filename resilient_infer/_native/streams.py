"""What `stream` returns."""

from __future__ import annotations

import contextlib
from typing import Any, Generic, TypeVar

from .._cancel import CancelToken
from .._conditions import TaskCondition, ThreadCondition
from .._core.terms import Ending
from .._forks import InheritedError
from .._records import Reason
from .._runtime.body import Body
from .._runtime.runner import CallRunner
from .._runtime.session import Session
from .._runtime.tasks import TaskDriver
from .._runtime.threads import ThreadDriver
from .._threads import start_thread
from .calls import Prepared

R = TypeVar("R", bound=CallRunner)


class _Base(Generic[R]):
    _token: CancelToken | None = None
    _is_left = False

    def __init__(self, runner: R, body: Body, prepared: Prepared[Any]) -> None:
        self._runner, self._inbox, self._prepared = runner, body.inbox, prepared

    def _leave(self) -> None:
        self._is_left = True
        self._runner.cancel()

    def _leave_soon(self) -> None:
        """For finalisers, which may run in a thread that holds any of our locks."""
        was_left, self._is_left = self._is_left, True
        if not was_left and self._inbox.end is None and not self._runner.runtime.is_inherited:
            start_thread("cancel", self._runner.cancel)

    def _poll(self) -> Any:
        """The next item, the `Ending` after the last, or None as yet."""
        item = self._inbox.take()
        if not isinstance(item, Ending) and (self._is_left or (self._token is not None and self._token.cancelled)):
            self._inbox.close(cancelled := Ending(Reason.CANCELLED, None), discard=True)
            return cancelled
        return item

    def _unwrap(self, item: Any, stop: type[Exception]) -> Any:
        if isinstance(item, Ending):
            raise stop if item.reason is None else self._prepared.error(item)
        try:
            return self._prepared.decode(item)
        except BaseException:
            self._leave()
            raise

    def __del__(self) -> None:
        if hasattr(self, "_runner"):
            self._leave_soon()


class Stream(_Base[ThreadDriver]):
    """Iterate over it once. Leaving the loop, `close`, or dropping it cancels the call."""

    def __init__(self, session: Session, prepared: Prepared[Any], cancel: CancelToken | None) -> None:
        assert prepared.encoded.new_reader is not None
        self._condition, self._token = ThreadCondition(), cancel
        body = Body(prepared.encoded.new_reader, self._condition)
        super().__init__(ThreadDriver(session, prepared.request, body), body, prepared)
        watching = contextlib.ExitStack() if cancel is None else self._runner.cancelled_by(cancel)

        def done(ending: Ending) -> None:
            watching.close()
            body.close(ending)

        self._runner.start(done)

    def __iter__(self) -> _Loop:
        return _Loop(self)

    def __next__(self) -> Any:
        if self._runner.runtime.is_inherited:
            raise InheritedError
        try:
            while (item := self._poll()) is None:
                self._condition.wait_for(self._inbox.has_news)
        except BaseException:  # Ctrl-C
            self._leave()
            raise
        return self._unwrap(item, StopIteration)

    def close(self) -> None:
        self._leave()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncStream(_Base[TaskDriver]):
    """Iterate over it once. Leaving the loop, `aclose`, or dropping it cancels the call."""

    def __init__(self, session: Session, prepared: Prepared[Any]) -> None:
        assert prepared.encoded.new_reader is not None
        self._condition = TaskCondition(session.runtime_for(prepared.request.host).connections.loop_pool().post)
        body = Body(prepared.encoded.new_reader, self._condition)
        super().__init__(TaskDriver(session, prepared.request, body), body, prepared)
        self._runner.start(body.close)

    def __aiter__(self) -> _Loop:
        return _Loop(self)

    async def __anext__(self) -> Any:
        try:
            while (item := self._poll()) is None:
                await self._condition.wait_for(self._inbox.has_news)
        except GeneratorExit:  # it is collected without its loop
            self._leave_soon()
            raise
        except BaseException:
            await self.aclose()
            raise
        if isinstance(item, Ending):
            await self._runner.unwound()
        return self._unwrap(item, StopAsyncIteration)

    async def aclose(self) -> None:
        self._leave()
        await self._runner.unwound()

    async def __aenter__(self) -> AsyncStream:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


class _Loop:
    """Only the loop holds it, so it is dropped when the loop is left, even if the stream itself has a name."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __iter__(self) -> _Loop:
        return self

    __aiter__ = __iter__

    def __next__(self) -> Any:
        return next(self._stream)

    def __anext__(self) -> Any:
        return anext(self._stream)

    def __del__(self) -> None:
        self._stream._leave_soon()
