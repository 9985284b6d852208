"""One request on httpx, sync or asyncio: its time limit, and what its response or error amounts to."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from time import monotonic

import httpx

from .._codec.inflate import ENCODINGS, Inflater
from .base import Headers, Reply
from .http_chunks import Chunks
from .http_terms import (
    BAD_TLS,
    BROKEN,
    MAX_ERROR_BODY,
    NOT_CONNECTED,
    NOT_HTTP,
    TIMED_OUT,
    TOO_LARGE,
    HttpMessage,
    Sent,
    TooLarge,
    error_reply,
    failure,
    is_bad_tls,
    stands_if_cut_off,
)
from .streamed import Streamed

_SHORTEST_WAIT = 1e-3  # to a socket, a limit of zero means something else
_UNSENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.PoolTimeout)
_PROXY_REFUSAL = re.compile(r"4\d\d")
_BAD_FIRST_LINE = ("illegal request line", "illegal status line")  # h11's words, which seem to blame the request


class Exchange:
    def __init__(
        self, message: HttpMessage | Streamed, timeout: float | None, connect_timeout: float, max_body: int
    ) -> None:
        self._is_streamed = isinstance(message, Streamed)
        self.message: HttpMessage = message.request if isinstance(message, Streamed) else message
        self._timeout, self._connect_timeout = (
            None if timeout is None else max(timeout, _SHORTEST_WAIT),
            connect_timeout,
        )
        self.sent: Sent | None = None
        self._started = monotonic()
        self.is_answered = False  # also by a reply that an auth flow has taken
        self._error_head: tuple[str, Headers] | None = None
        self._chunks: Chunks | None = None
        self._max_body = max_body
        self._inflater: Inflater | None = None
        self._wants_pieces = self._is_success = False
        self._is_one_message = True
        self._body = io.BytesIO()

    def timeouts(self) -> dict[str, float | None]:
        timeout, connect = self._timeout, self._connect_timeout
        return {"connect": min(timeout or connect, connect), "read": timeout, "write": timeout, "pool": timeout}

    def time_left(self) -> float | None:
        if self._timeout is None:
            return None
        left = self._started + self._timeout - monotonic()
        if left <= 0:
            raise httpx.ReadTimeout("timed out")
        return left

    def expect_response(self) -> None:
        self._chunks = Chunks() if self._is_streamed else None

    def scan(self, data: bytes) -> bytes:
        if self._chunks is not None:
            self._chunks.scan(data)
        return data

    def take_head(self, response: httpx.Response) -> None:
        headers, self.is_answered = response.headers, True
        self._is_success = response.status_code == 200
        self._wants_pieces = self._is_streamed and self._is_success
        # httpx would decompress without limit. It has done so already if an auth flow asked for the body.
        encoding = "" if response.is_stream_consumed else headers.get("content-encoding", "").lower()
        if not self._is_success:
            self._error_head = str(response.status_code), headers.multi_items()
        elif encoding in ENCODINGS:
            self._inflater = Inflater(encoding)
        elif encoding not in ("", "identity"):
            raise httpx.DecodingError(
                f"the reply has the Content-Encoding {encoding!r:.20}; only gzip and deflate work"
            )
        length = headers.get("content-length", "")
        if self._is_success and length.isdecimal() and int(length) > self._max_body:
            raise TooLarge(self._max_body)
        if self._inflater is not None or not (self._wants_pieces and "transfer-encoding" in headers):
            self._chunks = None
        self._is_one_message = not self._wants_pieces or (self._inflater is None and length.isdecimal())

    def take(self, raw: bytes) -> Iterator[bytes]:
        """The pieces of a stream that this completes, as the server sent them: chunk by chunk, or all in one."""
        try:
            for piece in (raw,) if self._inflater is None else self._inflater.feed(raw):
                if self._chunks is not None:
                    yield from self._chunks.regroup(piece, self._max_body)
                elif not self._is_one_message:
                    yield piece
                elif self._is_success and self._body.tell() + len(piece) > self._max_body:
                    raise TooLarge(self._max_body)
                else:
                    self._body.write(piece)
                if self.has_enough:
                    return
                self.time_left()
        except ValueError as problem:
            raise httpx.DecodingError(str(problem)) from None

    @property
    def has_enough(self) -> bool:
        return not self._is_success and self._body.tell() >= MAX_ERROR_BODY

    def take_end(self) -> Iterable[bytes]:
        """The piece of a stream that came all in one."""
        if self._inflater is not None:
            try:
                self._inflater.end()
            except ValueError as problem:
                raise httpx.DecodingError(str(problem)) from None
        return (self._body.getvalue(),) if self._wants_pieces and self._body.tell() else ()

    def reply(self, response: httpx.Response) -> Reply:
        if self._error_head is not None:
            return self._error(*self._error_head)
        return Reply("OK", b"" if self._wants_pieces else self._body.getvalue(), headers=response.headers.multi_items())

    def _error(self, status: str, headers: Headers) -> Reply:
        return error_reply(status, self._body.getvalue(), headers)

    def failure(self, error: Exception, request: httpx.Request) -> Reply:
        """Raises what is the caller's own doing."""
        if isinstance(error, TooLarge):
            return failure(TOO_LARGE, error)
        if isinstance(error, httpx.LocalProtocolError | httpx.UnsupportedProtocol) or _is_elsewhere(error, request):
            raise error
        if isinstance(error, httpx.ProxyError) and (refusal := _PROXY_REFUSAL.match(str(error))):
            return replace(failure(refusal[0], error), message=f"the proxy refused: {error}")
        is_limited = self._timeout is not None and self._timeout < self._connect_timeout
        # An auth flow may send the request again. Whatever stops it then, the server has seen it once.
        is_connected = self.is_answered or not isinstance(error, _UNSENT)
        if not self.is_answered and any(is_bad_tls(cause, is_connected=is_connected) for cause in _causes(error)):
            status = BAD_TLS
        elif not is_connected:
            # Running into the caller's own limit while connecting is silence, not a refusal.
            status = TIMED_OUT if is_limited and isinstance(error, httpx.TimeoutException) else NOT_CONNECTED
        elif isinstance(error, httpx.ReadTimeout | httpx.WriteTimeout):
            status = TIMED_OUT
        elif self._error_head is not None and stands_if_cut_off(self._error_head[0]):
            return self._error(*self._error_head)
        else:
            status = BROKEN
        # On asyncio the outermost errors say nothing, or only that all attempts failed.
        words = next(
            (text for cause in reversed(list(_causes(error))) if isinstance(cause, OSError) and (text := str(cause))),
            "",
        )
        if isinstance(error, httpx.RemoteProtocolError) and str(error).startswith(_BAD_FIRST_LINE):
            words = NOT_HTTP
        reply = failure(status, error)
        return replace(reply, message=words or reply.message)


def _is_elsewhere(error: Exception, request: httpx.Request) -> bool:
    """An auth flow could not reach its source of tokens, which is no fault of the replica."""
    try:
        return isinstance(error, httpx.RequestError) and error.request.url.netloc != request.url.netloc
    except RuntimeError:  # only a client notes the request
        return False


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """From httpx's error to httpcore's, which has the original as its argument, and on through anyio's."""
    while error is not None:
        yield error
        wrapped = error.args[0] if error.args else None
        error = wrapped if isinstance(wrapped, BaseException) else error.__cause__
