"""What `stream` returns."""

from __future__ import annotations

from typing import Any

from .._cancel import CancelToken
from .._core.terms import Ending
from .._runtime.items import AsyncItems, Items
from .._runtime.session import Session
from .calls import Prepared


class _Base:
    _items: Items | AsyncItems
    _prepared: Prepared[Any]

    def _unwrap(self, item: Any, stop: type[Exception]) -> Any:
        if isinstance(item, Ending):
            raise stop if item.reason is None else self._prepared.error(item)
        try:
            return self._prepared.decode(item, self._items.runner.call.source)
        except BaseException:
            self._items.leave()
            raise


class Stream(_Base):
    """Iterate over it once. Leaving the loop, `close`, or dropping it cancels the call."""

    _items: Items

    def __init__(self, session: Session, prepared: Prepared[Any], cancel: CancelToken | None) -> None:
        self._items, self._prepared = Items(session, prepared.request, prepared.new_body, cancel), prepared

    def __iter__(self) -> _Loop:
        return _Loop(self)

    def __next__(self) -> Any:
        return self._unwrap(self._items.take(), StopIteration)

    def close(self) -> None:
        self._items.leave()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncStream(_Base):
    """Iterate over it once. Leaving the loop, `aclose`, or dropping it cancels the call."""

    _items: AsyncItems

    def __init__(self, session: Session, prepared: Prepared[Any]) -> None:
        self._items, self._prepared = AsyncItems(session, prepared.request, prepared.new_body), prepared

    def __aiter__(self) -> _Loop:
        return _Loop(self)

    async def __anext__(self) -> Any:
        return self._unwrap(await self._items.take(), StopAsyncIteration)

    async def aclose(self) -> None:
        await self._items.aclose()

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
        self._stream._items.leave_soon()
