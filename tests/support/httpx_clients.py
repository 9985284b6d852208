"""One blocking interface to `Transport` and `AsyncTransport`, so that each test covers both."""

import asyncio
import contextlib

import httpx
import pytest

from resilient_infer import AsyncTransport, Transport

from .native_clients import background_loop
from .waiting import PATIENCE, all_leftovers, wait_until


class Bridge(httpx.BaseTransport):
    """Lets a sync client use an asyncio transport."""

    def __init__(self, inner, run):
        self._inner, self._run = inner, run

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def handle_request(self, request):
        if not isinstance(request.stream, httpx.AsyncByteStream):
            request.stream = _FromThread(request.stream)
        response = self._run(self._inner.handle_async_request(request))
        response.stream = _Blocking(response.stream, self._run)
        return response

    def close(self):
        self._run(self._inner.aclose())


class _FromThread(httpx.AsyncByteStream):
    def __init__(self, stream):
        self._stream = stream

    async def __aiter__(self):
        pieces = iter(self._stream)
        while (piece := await asyncio.to_thread(next, pieces, None)) is not None:
            yield piece


class _Blocking(httpx.SyncByteStream):
    def __init__(self, stream, run):
        self._stream, self._run = stream, run

    def __iter__(self):
        async def step(pieces):
            return await anext(pieces, None)

        pieces = aiter(self._stream)
        while (piece := self._run(step(pieces))) is not None:
            yield piece

    def close(self):
        self._run(self._stream.aclose())


@pytest.fixture(params=["sync", "asyncio"])
def http(request):
    """Makes clients over our transport, and `http.stock()` one over httpx's own. Checks that no call is left."""
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(background_loop()) if request.param == "asyncio" else None

        def over(transport, base_url, timeout):
            bridged = Bridge(transport, run) if run else transport
            client = stack.enter_context(httpx.Client(transport=bridged, base_url=base_url, timeout=timeout))
            client.transport = bridged
            return client

        def new(target, *, base_url="http://service", timeout=PATIENCE, **options):
            return over((AsyncTransport if run else Transport)(target, **options), base_url, timeout)

        def stock(address, *, timeout=PATIENCE):
            return over((httpx.AsyncHTTPTransport if run else httpx.HTTPTransport)(), f"http://{address}", timeout)

        new.stock, new.is_async = stock, run is not None
        yield new
        wait_until(lambda: not all_leftovers(), "nothing is counted")
