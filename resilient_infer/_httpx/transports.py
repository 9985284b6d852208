"""`Transport` and `AsyncTransport`, and the bodies of their responses."""

from __future__ import annotations

import ssl
from collections.abc import AsyncIterator, Iterator

import httpx

from .._core.terms import Ending
from .._native.http_options import HttpOptions
from .._native.tls import Tls
from .._records import Replica
from .._runtime.items import AsyncItems, Items
from .._runtime.tasks import TaskDriver
from .._runtime.threads import ThreadDriver
from .._transport.http_upload import AsyncUpload, BlockingUpload
from ..discovery._target import Url
from ..policy import Policy
from .calls import Call, response_with
from .sessions import Sessions


class _Base:
    _is_openai_sdk = False

    def __init__(
        self,
        target: Url,
        *,
        policy: Policy | None = None,
        tls: bool | Tls | ssl.SSLContext = False,
        proxy: str | httpx.URL | httpx.Proxy | None = None,
    ) -> None:
        """Connects to nothing until the first request, whose URL gives only the path and the Host header.

        TLS is used if `tls`, the target or that URL asks for it.
        """
        self._sessions = Sessions(target, policy, tls, HttpOptions(proxy=proxy))

    def replicas(self) -> tuple[Replica, ...]:
        """A snapshot of every replica, which appears once for each API and Host that requests have used."""
        return self._sessions.replicas()


class Transport(_Base, httpx.BaseTransport):
    """Sends the requests of an `httpx.Client` to the replicas of a target."""

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        call = Call(self._sessions, request, BlockingUpload, is_openai_sdk=self._is_openai_sdk)
        if call.is_whole:
            driver = ThreadDriver(call.session, call.request)
            return call.response(driver.run(), driver)
        items = Items(call.session, call.request, call.new_body)
        if isinstance(first := items.take(), Ending):
            return call.response(first, items.runner)
        return response_with(first, _Body(call, items), items.runner.call.source)

    def close(self) -> None:
        """Cancels the requests in flight."""
        self._sessions.close()


class AsyncTransport(_Base, httpx.AsyncBaseTransport):
    """`Transport` for an `httpx.AsyncClient`, on asyncio."""

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        call = Call(self._sessions, request, AsyncUpload, is_openai_sdk=self._is_openai_sdk)
        if call.is_whole:
            driver = TaskDriver(call.session, call.request)
            return call.response(await driver.run(), driver)
        items = AsyncItems(call.session, call.request, call.new_body)
        if isinstance(first := await items.take(), Ending):
            return call.response(first, items.runner)
        return response_with(first, _AsyncBody(call, items), items.runner.call.source)

    async def aclose(self) -> None:
        """Cancels the requests in flight."""
        self._sessions.close()


class _Body(httpx.SyncByteStream):
    def __init__(self, call: Call, items: Items) -> None:
        self._call, self._items = call, items

    def __iter__(self) -> Iterator[bytes]:
        while not isinstance(item := self._items.take(), Ending):
            yield item
        yield from self._call.last_pieces(item, self._items.runner)

    def close(self) -> None:
        self._items.leave()


class _AsyncBody(httpx.AsyncByteStream):
    def __init__(self, call: Call, items: AsyncItems) -> None:
        self._call, self._items = call, items

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while not isinstance(item := await self._items.take(), Ending):
            yield item
        for last in self._call.last_pieces(item, self._items.runner):
            yield last

    async def aclose(self) -> None:
        await self._items.aclose()
