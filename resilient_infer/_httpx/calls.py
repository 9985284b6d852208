"""From httpx's request to one of ours, and from the end of its call to httpx's response. Shared by sync and asyncio."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

import httpx

from .._codec.v2_http import parse_length
from .._conditions import Condition
from .._core.affinity import key_for
from .._core.terms import CUT_SHORT, WITHDRAWN, Ending, Kind
from .._llm.answer import ErrorEvent
from .._llm.body import TokenBody
from .._records import Reason
from .._runtime.body import Body, Reader
from .._runtime.request import Request, checked_timeout, deadline_after
from .._runtime.runner import CallRunner
from .._transport.base import SHORTEST_WAIT, Headers, Reply, host_in
from .._transport.http_terms import HttpMessage, Timeouts, status_code
from .._transport.http_upload import Upload
from .._transport.streamed import Head
from .errors import error_for
from .routes import OPENAI, Reading, route_of
from .sessions import Sessions

LARGEST_FORM = 64 << 20  # bytes; files of up to this size are read into memory, so that they can be sent again

# After these, an earlier error reply would hide what happened last: the request may have run, or the caller gave up.
_OUTWEIGH_A_REPLY = (Reason.NOT_IDEMPOTENT, *CUT_SHORT)


class Call:
    _tokens: TokenBody | None = None

    def __init__(
        self,
        sessions: Sessions,
        given: httpx.Request,
        new_upload: Callable[[Any, int | None], Upload],
        *,
        is_openai_sdk: bool,
    ) -> None:
        length = parse_length(given.headers.get("content-length", ""))
        body = given.read() if _can_be_kept(given.stream, length) else None
        self._given = given
        self._route = route = route_of(given, body, sessions.base_path, is_openai_sdk=is_openai_sdk)
        self.session = sessions.get(route.api, route.prefix, given.url.scheme)
        self._policy = policy = self.session.policy._for_model(route.spec.model)
        spec, limits = route.spec, given.extensions.get("timeout", {})
        connect, write, read, pool = (_limit(limits.get(name)) for name in ("connect", "write", "read", "pool"))
        spec.wait_limit, spec.queue_limit = connect or inf, pool or inf
        if spec.kind is Kind.INFER:
            spec.reply_limit = read or inf
        elif spec.kind is Kind.CHECK:
            spec.has_own_timeout = read is not None
        spec.idempotent = spec.is_idempotent(policy)
        spec.affinity = key_for(given.extensions.get("affinity"))
        if spec.affinity is None and route.prompt is not None and policy.prefix_affinity:
            spec.affinity = route.prompt.affinity
        path = given.url.raw_path.decode()[len(route.prefix) + 1 :]
        message = HttpMessage(given.method, path, timeouts=Timeouts(connect, write, read))
        if body is None:
            message.upload = new_upload(given.stream, length)
        elif body or length is not None:
            message.body = body
        headers = _headers(given, is_read_here=route.reading is Reading.TOKENS)
        self.request = Request(spec, message, partial(tuple, headers), None, host_in(headers))
        if route.api is OPENAI:  # its servers say what they are only to those who have the key
            key = [each for each in headers if each[0].lower() == "authorization"]
            self.session.runtime_for(self.request.host).probe_headers = partial(tuple, key)

    @property
    def is_whole(self) -> bool:
        """Whether the reply is the call's ending. Otherwise it has a body, of a `Head` and then bytes."""
        return self._route.reading is Reading.WHOLE

    def new_body(self, condition: Condition) -> Body:
        route = self._route
        if route.reading is not Reading.TOKENS:
            return Body(partial(_PassOn, holds_head=route.reading is Reading.FIRST_PIECE), condition)
        assert route.prompt is not None
        may_resume = self._policy.resume_streams and self._policy.idempotent
        self._tokens = TokenBody(route.prompt, condition, may_resume=may_resume)
        return self._tokens

    def response(self, ending: Ending, runner: CallRunner) -> httpx.Response:
        """For a call that has ended with nothing delivered."""
        reply = ending.reply if ending.reason is None else _error_reply(ending, runner)
        if not isinstance(reply, Reply):
            raise error_for(ending, self._given)
        head = Head(int(status_code(reply) or 0), reply.headers)
        return response_with(head, httpx.ByteStream(bytes(reply.body)), ending)

    def last_pieces(self, ending: Ending, runner: CallRunner) -> Iterator[bytes]:
        """For a call that has ended after its head was delivered."""
        if ending.reason is None:
            assert isinstance(ending.reply, Reply)
            yield from filter(None, [bytes(ending.reply.body)])
            return
        if self._tokens is None:
            raise error_for(ending, self._given)
        delivered = self._tokens.delivered()
        if ending.reason not in WITHDRAWN:
            finish, is_whole = self._tokens.withheld_finish()
            yield from filter(None, [finish])
            if finish and is_whole:
                return
        # An error within a stream is passed on as it came, unless it is only that of a try at resuming.
        reply = _error_reply(ending, runner)
        if not isinstance(reply, ErrorEvent) or (delivered.chunks and len(ending.attempts) > 1):
            raise error_for(ending, self._given, delivered, runner.last_error_reply)
        yield reply.raw


def response_with(head: Head, stream: httpx.SyncByteStream | httpx.AsyncByteStream, source: Ending) -> httpx.Response:
    headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in head.headers]
    attempts = source.attempts if source.reason else source.all_attempts() if source.address else ()
    told = {"http_version": b"HTTP/1.1", "replica": attempts[-1].replica if attempts else "", "attempts": attempts}
    return httpx.Response(head.status, headers=headers, stream=stream, extensions=told)


def _error_reply(ending: Ending, runner: CallRunner) -> Reply | None:
    reply = ending.reply
    if isinstance(reply, Reply) and reply.raised is not None:
        return None
    # Without an attempt of its own, the call has been given the failure of another.
    if isinstance(reply, Reply) and status_code(reply) and reply.native is None and ending.attempts:
        return reply
    return None if ending.reason in _OUTWEIGH_A_REPLY else runner.last_error_reply


def _can_be_kept(stream: object, length: int | None) -> bool:
    if isinstance(stream, httpx.ByteStream):
        return True
    is_form = isinstance(stream, httpx.SyncByteStream) and isinstance(stream, httpx.AsyncByteStream)
    return is_form and length is not None and length <= LARGEST_FORM


def _limit(timeout: object) -> float | None:
    seconds = checked_timeout("a timeout", timeout)
    return None if seconds is None or deadline_after(seconds) == inf else max(seconds, SHORTEST_WAIT)


def _headers(request: httpx.Request, *, is_read_here: bool) -> Headers:
    """Without Accept-Encoding, the engine asks for a reply that is not compressed."""
    pairs = [
        (name.decode("latin-1"), value.decode() if value.isascii() else value) for name, value in request.headers.raw
    ]
    return [each for each in pairs if not (is_read_here and each[0].lower() == "accept-encoding")]


class _PassOn(Reader):
    def __init__(self, *, holds_head: bool) -> None:
        self._held: list[Any] | None = [] if holds_head else None
        self._is_sized = False

    def read(self, piece: Head | bytes) -> Iterator[Head | bytes]:
        if self._held is None:
            yield piece
            return
        self._held.append(piece)
        if isinstance(piece, Head):
            self._is_sized = any(name == "content-length" for name, _ in piece.headers)
        elif not self._is_sized:
            held, self._held = self._held, None
            yield from held

    def end(self, reply: Reply) -> Reply:
        return replace(reply, body=b"".join(self._held[1:])) if self._held and status_code(reply) else reply
