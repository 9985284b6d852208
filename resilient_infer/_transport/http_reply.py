"""Makes a `Reply` of a status, headers and content, whichever version of HTTP brought them, in bounded memory."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._codec.inflate import ENCODINGS, Inflater, inflate_start
from .._codec.v2_http import parse_length
from .base import Headers, Reply
from .http_exchange import PIECE, BadBody
from .http_terms import JSON_LENGTH, MAX_ERROR_BODY, HttpSettings, TooLarge
from .streamed import Head

ALIGNMENT = 64  # a cache line, which suits every dtype


class ReplyBuilder:
    """If the reply is streamed and its status is 200, its content comes out of `pieces` and not in the `Reply`.

    The pieces are as the server sent them: one for each chunk, or a single one if the length was given. Content that
    has neither, or is compressed, is passed on as it arrives. So is any verbatim reply that is no error, after its
    `Head`.
    """

    def __init__(self, settings: HttpSettings, is_streamed: bool = False) -> None:
        self.status = ""  # until the head has arrived
        self.headers: Headers = ()
        self.is_full = False  # no more of an error page is wanted
        self._settings, self._is_streamed = settings, is_streamed
        self._content = io.BytesIO()
        self._in_place: memoryview | None = None
        self._inflater: Inflater | None = None
        self._pieces: deque[Any] | None = None
        self._joins_content = True
        self._is_finished = self._is_error_page = False

    def begin(self, status: int, headers: Headers, length: int | None, is_chunked: bool = False) -> None:
        """The names of `headers` are in lower case."""
        self.status, self.headers = "OK" if status == 200 else str(status), headers
        if self._settings.is_verbatim and self._is_streamed and status < 400:
            self._pieces, self._joins_content = deque([Head(status, headers)]), False
            return
        self._is_error_page = status != 200 and not self._settings.is_verbatim
        if self._is_error_page:
            return
        if length is not None and length > self._settings.max_body:
            raise TooLarge(self._settings.max_body)
        if self._settings.decompresses:
            self._inflater = _inflater_for(self._encoding())
        if self._is_streamed and status == 200:
            self._pieces = deque()
            self._joins_content = self._inflater is None and (is_chunked or length is not None)

    def reserve(self, length: int) -> memoryview | None:
        """For large tensors, the memory that the socket is to fill with the whole content, in place of calling `add`.

        It is placed so that the tensors after the JSON are aligned, and can be used where they are.
        """
        if length < PIECE or self.status != "OK" or self._is_streamed or self._inflater is not None:
            return None
        if (json_length := parse_length(dict(self.headers).get(JSON_LENGTH, ""))) is not None:
            block = np.empty(length + ALIGNMENT, np.uint8)  # its pages cost nothing until they are filled
            start = -(block.__array_interface__["data"][0] + json_length) % ALIGNMENT
            self._in_place = block.data[start : start + length]
        return self._in_place

    def add(self, data: bytes | memoryview) -> None:
        if self._is_error_page:
            self._content.write(data[: MAX_ERROR_BODY - self._content.tell()])
            self.is_full = self._content.tell() == MAX_ERROR_BODY
        elif self._pieces is not None and not self._joins_content:
            if data:
                self._pieces.append(bytes(data))
        else:
            for part in (data,) if self._inflater is None else _inflated(self._inflater, bytes(data)):
                if self._content.tell() + len(part) > self._settings.max_body:
                    raise TooLarge(self._settings.max_body)
                self._content.write(part)

    def end_chunk(self) -> None:
        """The end of a chunk is all that separates the messages of a TorchServe stream."""
        if self._pieces is not None and self._content.tell():
            self._pieces.append(self._content.getvalue())
            self._content = io.BytesIO()

    def finish(self) -> Reply:
        self._is_finished = True
        if self._is_error_page:  # the status stands even if the content is damaged
            content = inflate_start(self._content.getvalue(), self._encoding(), MAX_ERROR_BODY)
            return Reply(self.status, content, headers=self.headers)
        if self._pieces is not None:
            self.end_chunk()
        elif self._inflater is not None:
            _require_end(self._inflater)
        body = self._content.getvalue() if self._in_place is None else self._in_place.toreadonly()
        return Reply(self.status, body, headers=self.headers)

    def salvage(self) -> Reply | None:
        """A server that refuses a request unread resets the connection as it closes, which can cut off its refusal."""
        return self.finish() if self.status.startswith("4") else None

    @property
    def has_pieces(self) -> bool:
        return bool(self._pieces)

    def pieces(self) -> Iterator[Any]:
        """Those that have arrived. They are decompressed only as they are taken, so this can raise `BadBody`."""
        while self._pieces:
            piece = self._pieces.popleft()
            yield from (piece,) if self._inflater is None else _inflated(self._inflater, piece)
        if self._is_finished and self._inflater is not None:
            _require_end(self._inflater)

    def _encoding(self) -> str:
        return ",".join(value for name, value in self.headers if name == "content-encoding").lower()


def _inflater_for(encoding: str) -> Inflater | None:
    if encoding in ("", "identity"):
        return None
    if encoding not in ENCODINGS:
        raise BadBody(f"the reply has the Content-Encoding {encoding!r:.20}; only gzip and deflate work")
    return Inflater(encoding)


def _inflated(inflater: Inflater, data: bytes) -> Iterator[bytes]:
    try:
        yield from inflater.feed(data)
    except ValueError as problem:
        raise BadBody(str(problem)) from None


def _require_end(inflater: Inflater) -> None:
    try:
        inflater.end()
    except ValueError as problem:
        raise BadBody(str(problem)) from None
