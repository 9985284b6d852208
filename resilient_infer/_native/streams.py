"""What `stream` returns."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

from .._cancel import CancelToken
from .._core.terms import Ending
from .._runtime.bodies import Feed, TaskFeed, ThreadFeed
from .._runtime.session import Session
from .calls import Prepared

F = TypeVar("F", bound=Feed)


class _Base(Generic[F]):
    def __init__(self, feed: F, prepared: Prepared[Any]) -> None:
        self._feed, self._prepared = feed, prepared
        feed.start()

    def _unwrap(self, item: Any, stop: type[Exception]) -> Any:
        if isinstance(item, Ending):
            raise stop if item.reason is None else self._prepared.error(item)
        try:
            return self._prepared.decode(item)
        except BaseException:
            self._feed.leave()
            raise

    def __del__(self) -> None:
        if hasattr(self, "_feed"):
            self._feed.leave_soon()


class Stream(_Base[ThreadFeed]):
    """Iterate over it once. Leaving the loop, `close`, or dropping it cancels the call."""

    def __init__(self, session: Session, prepared: Prepared[Any], cancel: CancelToken | None) -> None:
        assert prepared.encoded.new_reader is not None
        super().__init__(ThreadFeed(session, prepared.request, prepared.encoded.new_reader, cancel), prepared)

    def __iter__(self) -> _Loop:
        return _Loop(self)

    def __next__(self) -> Any:
        return self._unwrap(self._feed.take(), StopIteration)

    def close(self) -> None:
        self._feed.leave()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncStream(_Base[TaskFeed]):
    """Iterate over it once. Leaving the loop, `aclose`, or dropping it cancels the call."""

    def __init__(self, session: Session, prepared: Prepared[Any]) -> None:
        assert prepared.encoded.new_reader is not None
        super().__init__(TaskFeed(session, prepared.request, prepared.encoded.new_reader), prepared)

    def __aiter__(self) -> _Loop:
        return _Loop(self)

    async def __anext__(self) -> Any:
        return self._unwrap(await self._feed.take(), StopAsyncIteration)

    async def aclose(self) -> None:
        self._feed.leave()
        await self._feed.unwound()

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
        self._stream._feed.leave_soon()
