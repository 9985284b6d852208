"""Runs an `httpx.Auth` around each request.

Its flow yields requests and is sent their responses. Those for the replica go on the link's own socket. Any others,
such as for a token, go through httpx, whose errors reach the caller as they are: they are no fault of the replica.
"""

from __future__ import annotations

import asyncio
import contextlib
import ssl
from collections.abc import Callable, Hashable
from dataclasses import replace
from time import monotonic
from typing import Any

import httpx

from .base import SHORTEST_WAIT, Headers, Reply, Sent
from .cancelling import insist_on_cancel
from .http import HttpTransport
from .http_async import AsyncSocketLink
from .http_exchange import Request
from .http_origin import Origin
from .http_pool import Hold
from .http_reply import ReplyBuilder
from .http_sync import SocketLink
from .http_terms import BAD_TLS, BROKEN, NOT_CONNECTED, HttpSettings, Receive, request_headers, status_code
from .streamed import Streamed
from .tls import TlsConfig, build_context, follow

_Outcome = tuple[Reply, httpx.Request | None]  # of one request: its reply, and the flow's next request

_CANCEL_AGAIN_AFTER = 0.05  # seconds; a cancel that has been heard needs far less
_NOT_WANTED = Reply("OK")  # ends a stream whose head has made the flow send another request


class AuthTransport(HttpTransport):
    def __init__(self, settings: HttpSettings, tls: Callable[[], ssl.SSLContext] | None, auth: Any, proxy: Any) -> None:
        """`auth` and `proxy` are whatever httpx takes by those names."""
        super().__init__(settings, tls)
        self._given, self._proxy = auth, proxy
        converted = httpx.Client(auth=auth, transport=httpx.BaseTransport(), trust_env=False).auth
        self.auth = converted or httpx.Auth()

    @property
    def identity(self) -> Hashable:
        return super().identity, self._given if isinstance(self._given, Hashable) else id(self._given)

    def httpx_options(self, timeout: float | None) -> dict[str, Any]:
        context = (self.tls or follow(TlsConfig(factory=httpx.create_ssl_context), build_context))()
        http2 = "h2" in self.settings.alpn
        return {"verify": context, "proxy": self._proxy, "http2": http2, "timeout": timeout, "trust_env": False}

    def _new_link(self, origin: Origin) -> _AuthLink:
        return _AuthLink(origin, self)

    def _new_async_link(self, origin: Origin) -> _AsyncAuthLink:
        return _AsyncAuthLink(origin, self)


class _Rounds:
    """The requests of one flow, in httpx's terms and in ours."""

    def __init__(self, origin: Origin, auth: httpx.Auth, message: Any, headers: Headers, timeout: float | None) -> None:
        self.receive: Receive | None = None
        if isinstance(message, Streamed):
            message, self.receive = message.request, message.receive
        url = f"{origin.url}{origin.settings.base_path}/{message.path}"
        fields = [(name.encode(), value) for name, value in request_headers(origin.default_headers, headers)]
        body = None if message.body is None else b"".join((message.body, *message.attachments))
        self.first = httpx.Request(message.method, url, headers=fields, content=body)
        self._origin, self._url = origin, self.first.url
        self._deadline = None if timeout is None else monotonic() + timeout
        self._is_streamed = self.receive is not None and not auth.requires_response_body
        self._has_reached_replica = False

    def time_left(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - monotonic(), SHORTEST_WAIT)

    def is_for_replica(self, request: httpx.Request) -> bool:
        return (request.url.scheme, request.url.netloc) == (self._url.scheme, self._url.netloc)

    def prepare(self, request: httpx.Request) -> tuple[Request, ReplyBuilder]:
        headers = [(name.decode("latin-1"), value) for name, value in request.headers.raw]
        body = [request.content] if request.content or "content-length" in request.headers else None
        ours = self._origin.request(request.method, request.url.raw_path.decode(), headers, body)
        # Of a flow's other requests to the replica, such as a sign-in, the flow needs the whole reply.
        is_the_call = request.url.path == self._url.path or (body is not None and body == [self.first.content])
        return ours, ReplyBuilder(self._origin.settings, self._is_streamed and is_the_call)

    def failure(self, reply: Reply) -> Reply | None:
        """None if the replica has answered."""
        if status_code(reply) is not None and reply.native is None:
            self._has_reached_replica = True
            return None
        if self._has_reached_replica and reply.status in (NOT_CONNECTED, BAD_TLS):  # an earlier request may have run
            return replace(reply, status=BROKEN, is_unsent=False, source=None)
        return reply


def _as_response(reply: Reply, request: httpx.Request) -> httpx.Response:
    # The content has been decompressed, and httpx would do that again.
    headers = [(name.encode(), value.encode("latin-1")) for name, value in reply.headers if name != "content-encoding"]
    return httpx.Response(int(status_code(reply) or 0), headers=headers, content=bytes(reply.body), request=request)


def _as_reply(response: httpx.Response) -> Reply:
    status = "OK" if response.status_code == 200 else str(response.status_code)
    return Reply(status, response.content, headers=response.headers.multi_items())


class _AuthLink(SocketLink):
    def __init__(self, origin: Origin, transport: AuthTransport) -> None:
        super().__init__(origin)
        self._transport = transport

    def exchange(self, message: Any, headers: Headers, timeout: float | None, hold: Hold, sent: Sent | None) -> Reply:
        rounds = _Rounds(self._origin, self._transport.auth, message, headers, timeout)
        with contextlib.closing(self._transport.auth.sync_auth_flow(rounds.first)) as flow:
            reply, request = self._round(rounds, flow, next(flow), hold, sent)
            while request is not None:
                reply, request = self._round(rounds, flow, request, hold, sent)
        if rounds.receive is not None and reply.status == "OK" and reply.body:  # a stream that the flow needed whole
            return rounds.receive(bytes(reply.body)) or replace(reply, body=b"")
        return reply

    def _round(self, rounds: _Rounds, flow: Any, request: httpx.Request, hold: Hold, sent: Sent | None) -> _Outcome:
        following: list[httpx.Request | None] = []

        def answer(response: httpx.Response) -> httpx.Request | None:
            """Only the first call reaches the flow."""
            if not following:
                try:
                    following.append(flow.send(response))
                except StopIteration:
                    following.append(None)
            return following[0]

        def receive(piece: bytes) -> Any:
            """The flow judges a stream by its head, before any of it is handed over."""
            assert rounds.receive is not None
            if not following and answer(_as_response(Reply("OK", headers=builder.headers), request)):
                return _NOT_WANTED
            return rounds.receive(piece)

        request.read()
        if not rounds.is_for_replica(request):
            with httpx.Client(**self._transport.httpx_options(rounds.time_left())) as client:
                response = client.send(request)
            return _as_reply(response), answer(response)
        if not self.is_alive():
            self.close()
        ours, builder = rounds.prepare(request)
        streamed = None if rounds.receive is None else Streamed(ours, receive)
        reply = self._send(ours, builder, streamed, rounds.time_left(), hold, sent)
        if failure := rounds.failure(reply):
            return failure, None
        return reply, answer(_as_response(reply, request))


async def _send_cancellably(client: httpx.AsyncClient, request: httpx.Request) -> httpx.Response:
    """The caller's own task can be cancelled only once, so the request gets a task of its own."""
    sending = asyncio.ensure_future(client.send(request))
    try:
        return await asyncio.shield(sending)
    except asyncio.CancelledError:
        if not sending.done():
            insist_on_cancel(sending, _CANCEL_AGAIN_AFTER)
            await asyncio.wait([sending])
        raise


class _AsyncAuthLink(AsyncSocketLink):
    def __init__(self, origin: Origin, transport: AuthTransport) -> None:
        super().__init__(origin)
        self._transport = transport

    async def exchange(self, message: Any, headers: Headers, timeout: float | None, sent: Sent | None) -> Reply:
        rounds = _Rounds(self._origin, self._transport.auth, message, headers, timeout)
        async with contextlib.aclosing(self._transport.auth.async_auth_flow(rounds.first)) as flow:
            reply, request = await self._round(rounds, flow, await anext(flow), sent)
            while request is not None:
                reply, request = await self._round(rounds, flow, request, sent)
        if rounds.receive is not None and reply.status == "OK" and reply.body:
            return await rounds.receive(bytes(reply.body)) or replace(reply, body=b"")
        return reply

    async def _round(self, rounds: _Rounds, flow: Any, request: httpx.Request, sent: Sent | None) -> _Outcome:
        following: list[httpx.Request | None] = []

        async def answer(response: httpx.Response) -> httpx.Request | None:
            if not following:
                try:
                    following.append(await flow.asend(response))
                except StopAsyncIteration:
                    following.append(None)
            return following[0]

        async def receive(piece: bytes) -> Any:
            assert rounds.receive is not None
            if not following and await answer(_as_response(Reply("OK", headers=builder.headers), request)):
                return _NOT_WANTED
            return await rounds.receive(piece)

        await request.aread()
        if not rounds.is_for_replica(request):
            async with httpx.AsyncClient(**self._transport.httpx_options(rounds.time_left())) as client:
                response = await _send_cancellably(client, request)
            return _as_reply(response), await answer(response)
        if not self.is_alive():
            await self.close()
        ours, builder = rounds.prepare(request)
        reply = await self._send(ours, builder, rounds.receive and receive, rounds.time_left(), sent)
        if failure := rounds.failure(reply):
            return failure, None
        return reply, await answer(_as_response(reply, request))
