"""The caller's end of a call whose reply comes as a series of items. Dropping it cancels the call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .._cancel import CancelToken
from .._conditions import Condition, TaskCondition, ThreadCondition
from .._core.terms import Ending
from .._forks import InheritedError
from .._records import Reason
from .._threads import start_thread
from .body import Body
from .request import Request
from .runner import CallRunner
from .session import Session
from .tasks import TaskDriver
from .threads import ThreadDriver

R = TypeVar("R", bound=CallRunner)


class _Items(Generic[R]):
    _token: CancelToken | None = None
    _is_left = False

    def __init__(self, runner: R, body: Body) -> None:
        self.runner, self._inbox = runner, body.inbox

    def leave(self) -> None:
        self._is_left = True
        self.runner.cancel()

    def leave_soon(self) -> None:
        """For finalisers, which may run in a thread that holds any of our locks."""
        was_left, self._is_left = self._is_left, True
        if not was_left and self._inbox.end is None and not self.runner.runtime.is_inherited:
            start_thread("cancel", self.runner.cancel)

    def _poll(self) -> Any:
        """The next item, the `Ending` after the last, or None as yet."""
        item = self._inbox.take()
        if not isinstance(item, Ending) and (self._is_left or (self._token is not None and self._token.cancelled)):
            self._inbox.close(cancelled := Ending(Reason.CANCELLED, None), discard=True)
            return cancelled
        return item

    def __del__(self) -> None:
        if hasattr(self, "runner"):
            self.leave_soon()


class Items(_Items[ThreadDriver]):
    def __init__(
        self,
        session: Session,
        request: Request,
        new_body: Callable[[Condition], Body],
        cancel: CancelToken | None = None,
    ) -> None:
        self._condition, self._token = ThreadCondition(), cancel
        body = new_body(self._condition)
        super().__init__(ThreadDriver(session, request, body), body)
        watching = contextlib.ExitStack() if cancel is None else self.runner.cancelled_by(cancel)

        def done(ending: Ending) -> None:
            watching.close()
            body.close(ending)

        self.runner.start(done)

    def take(self) -> Any:
        """The next item, or the `Ending` after the last."""
        if self.runner.runtime.is_inherited:
            raise InheritedError
        try:
            while (item := self._poll()) is None:
                if (loan := self.runner.loan) is None or not loan.read():
                    self._condition.wait_for(lambda: self._inbox.has_news() or self.runner.loan is not loan)
        except BaseException:  # Ctrl-C
            self.leave()
            raise
        return item


class AsyncItems(_Items[TaskDriver]):
    def __init__(self, session: Session, request: Request, new_body: Callable[[Condition], Body]) -> None:
        self._condition = TaskCondition(session.runtime_for(request.host).connections.loop_pool().call_soon)
        body = new_body(self._condition)
        super().__init__(TaskDriver(session, request, body), body)
        self.runner.start(body.close)

    async def take(self) -> Any:
        """The next item, or the `Ending` after the last."""
        try:
            while (item := self._poll()) is None:
                await self._condition.wait_for(self._inbox.has_news)
        except GeneratorExit:  # it is collected without its loop
            self.leave_soon()
            raise
        except BaseException:
            await self.aclose()
            raise
        if isinstance(item, Ending):
            await self.runner.unwound()
        return item

    async def aclose(self) -> None:
        self.leave()
        await self.runner.unwound()
