"""HTTP/1.1 as bytes: writes a request and reads its reply, for the sync and the asyncio sockets alike.

The reader is strict. It knows only what model servers and their proxies send, and refuses whatever is ambiguous.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterable

import numpy as np

from .base import Headers, Reply
from .http_terms import (
    JSON_LENGTH,
    MAX_ERROR_BODY,
    NOT_HTTP,
    TOKEN,
    HttpMessage,
    TooLarge,
    error_reply,
    stands_if_cut_off,
)

# Below this, a copy costs less than another call to the kernel.
PIECE = 64 * 1024
MAX_HEAD = 128 * 1024  # proxies pass on half of this at most
ALIGNMENT = 64  # a cache line, which suits every dtype

_PATH = re.compile(r"[!-~]*")
_START = b"HTTP/1."
_HEAD = re.compile(rf"HTTP/1\.([01]) ([1-9][0-9][0-9])(?: [^\r\n]*)?((?:\r\n{TOKEN}:[^\r\n\0]*)*)")
_FOLD = re.compile(r"\r\n[ \t]+")
_IDLE_TIMEOUT = re.compile(rb"HTTP/1\.[01] 408")
_FIELD = re.compile(r"\r\n([^:]+):([^\r]*)")
_LENGTH = re.compile(r"[0-9]{1,18}")
_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,15})[ \t]*(?:;[^\r\n]*)?")
_FRAMING = ("content-length", "transfer-encoding", "connection")

# What the reader expects next.
_HEAD_LINES, _COUNTED, _UNTIL_CLOSED, _SIZE_LINE, _CHUNK, _CHUNK_END, _TRAILER, _NOTHING = range(8)


class BadReply(ConnectionError):
    """What came back is not a whole HTTP reply. The message never quotes it, as it may echo the request."""


class BadBody(BadReply):
    """The head was sound."""


def encode_request(message: HttpMessage, headers: Iterable[tuple[str, bytes]], base_path: str) -> list[bytes]:
    """What to write, in order. Large parts are not copied. Raises `ValueError` for a path that could add a line."""
    path = f"{base_path}/{message.path}"
    if not _PATH.fullmatch(path):
        raise ValueError("the path of a request must be ASCII without spaces or control characters")
    lines = [f"{message.method} {path} HTTP/1.1\r\n".encode()]
    lines += [b"%s: %s\r\n" % (name.encode(), value) for name, value in headers]
    if message.body is None:
        return [b"".join((*lines, b"\r\n"))]
    size = len(message.body) + sum(map(len, message.attachments))
    lines += (b"Content-Length: %d\r\n\r\n" % size, message.body, *message.attachments)
    return [b"".join(lines)] if size < PIECE else _joined_where_small(lines)


def asks_to_close(headers: Headers) -> bool:
    """The server then closes after its reply, and need not say so."""
    return any(name.lower() == "connection" and "close" in str(value).lower() for name, value in headers)


def _joined_where_small(parts: Iterable[bytes]) -> list[bytes]:
    runs: list[list[bytes]] = [[]]
    for part in parts:
        if len(part) < PIECE:
            runs[-1].append(part)
        else:
            runs += ([part], [])
    return [b"".join(run) for run in runs if run]


class ReplyReader:
    """Reads one reply. Receive into `buffer` and call `received`, until that returns the reply."""

    def __init__(self, scratch: memoryview, max_body: int) -> None:
        self.buffer = scratch
        self.is_reusable = False  # whether the socket can carry another request
        self._max_body = max_body
        self._expects = _HEAD_LINES
        self._unread = b""
        self._room_for_lines = MAX_HEAD
        self._status = ""
        self._headers: Headers = ()
        self._keeps_alive = False
        self._left = 0  # of a counted body, or of a chunk
        self._body = io.BytesIO()
        self._in_place: memoryview | None = None

    def received(self, count: int) -> Reply | None:
        """A count of 0 is the end of the connection. Raises `ConnectionError` or `TooLarge`."""
        if not count:
            return self._at_end_of_connection()
        if self._in_place is not None:
            self._left -= count
            self.buffer = self.buffer[count:]
            return None if self._left else self._finish(b"")
        data, offset = self._unread + self.buffer[:count], 0
        while self._expects != _NOTHING and (end := self._step(data, offset)) > offset:
            offset = end
        self._unread = data[offset:]
        return self._finish(self._unread) if self._expects == _NOTHING else None

    def salvage(self) -> Reply | None:
        """What stands of the reply once its connection has failed."""
        return self._reply() if stands_if_cut_off(self._status) and self._expects != _NOTHING else None

    def _step(self, data: bytes, offset: int) -> int:
        """Takes the next element if it has arrived, and returns where it ends."""
        expects = self._expects
        if expects in (_COUNTED, _CHUNK, _UNTIL_CLOSED):
            return self._take_content(data, offset)
        separator = b"\r\n\r\n" if expects == _HEAD_LINES else b"\r\n"
        end = data.find(separator, offset, offset + self._room_for_lines)
        if expects == _HEAD_LINES and not _START.startswith(data[offset : offset + len(_START)]):
            raise BadReply(NOT_HTTP)
        if end < 0:
            if len(data) - offset >= self._room_for_lines:
                raise BadReply(f"the headers of the reply are longer than {MAX_HEAD} bytes")
            return offset
        self._room_for_lines -= end + len(separator) - offset
        if expects == _HEAD_LINES:
            self._take_head(data[offset:end].decode("latin-1"))
        else:
            self._take_chunk_line(data[offset:end])
        return end + len(separator)

    def _take_head(self, text: str) -> None:
        head = _HEAD.fullmatch(text) or _HEAD.fullmatch(_unfolded(text))
        if head is None or head[2] == "101":
            raise BadReply("the reply has a malformed status line or header")
        minor_version, status, fields = head.groups()
        if status[0] == "1":  # an interim reply
            return
        self._status = "OK" if status == "200" else status
        self._headers = headers = [(name.lower(), value.strip(" \t")) for name, value in _FIELD.findall(fields)]
        framing: dict[str, str] = {}
        for name, value in headers:
            if name in _FRAMING and framing.setdefault(name, value) != value:
                framing[name] += f",{value}"
        length, coding, connection = map(framing.get, _FRAMING)
        connection = (connection or "").lower()
        self._keeps_alive = "close" not in connection and (minor_version == "1" or "keep-alive" in connection)
        if status in ("204", "304"):
            self._expects = _NOTHING
        elif coding is None and length is None:
            self._expects, self._keeps_alive = _UNTIL_CLOSED, False
        elif length is None and coding is not None and coding.lower() == "chunked":
            self._expects = _SIZE_LINE
        elif coding is None and length is not None and _LENGTH.fullmatch(length):
            self._expect_counted(int(length))
        else:
            raise BadReply("the Content-Length or Transfer-Encoding of the reply is malformed or ambiguous")

    def _expect_counted(self, length: int) -> None:
        self._expects, self._left = _COUNTED if length else _NOTHING, length
        self._require_room(length)
        if length < PIECE or self._status != "OK":
            return
        json_length = dict(self._headers).get(JSON_LENGTH, "")
        if _LENGTH.fullmatch(json_length):
            # Placed so that the tensors after the JSON can be used where they are. Pages cost nothing until filled.
            block = np.empty(length + ALIGNMENT, np.uint8)
            start = -(block.__array_interface__["data"][0] + int(json_length)) % ALIGNMENT
            self._in_place = self.buffer = block.data[start : start + length]

    def _take_chunk_line(self, line: bytes) -> None:
        if self._expects == _TRAILER:
            self._expects = _TRAILER if line else _NOTHING
        elif self._expects == _CHUNK_END and not line:
            self._expects, self._room_for_lines = _SIZE_LINE, MAX_HEAD
        elif self._expects == _SIZE_LINE and (size := _CHUNK_SIZE.fullmatch(line)):
            self._left = int(size[1], 16)
            self._require_room(self._left)
            self._expects = _CHUNK if self._left else _TRAILER
        else:
            raise BadBody("the reply has a malformed chunk")

    def _take_content(self, data: bytes, offset: int) -> int:
        is_counted = self._expects != _UNTIL_CLOSED
        piece = memoryview(data)[offset : offset + self._left if is_counted else None]
        if self._in_place is not None:
            self.buffer[: len(piece)] = piece
            self.buffer = self.buffer[len(piece) :]
        else:
            self._require_room(len(piece))
            self._body.write(piece)
        self._left -= len(piece)
        if self._status != "OK" and self._body.tell() > MAX_ERROR_BODY:
            self._body.truncate(MAX_ERROR_BODY)
            self._expects, self._keeps_alive = _NOTHING, False
            return len(data)
        if is_counted and not self._left:
            self._expects = _NOTHING if self._expects == _COUNTED else _CHUNK_END
        return offset + len(piece)

    def _require_room(self, more: int) -> None:
        if self._status == "OK" and self._body.tell() + more > self._max_body:
            raise TooLarge(self._max_body)

    def _at_end_of_connection(self) -> Reply:
        if self._expects == _UNTIL_CLOSED:
            return self._finish(b"")
        if self._status:
            raise BadBody("the connection closed before the body of the reply was complete")
        if self._unread:
            raise BadReply("the connection closed before the headers of the reply were complete")
        raise ConnectionError("the server closed the connection without a reply")

    def _finish(self, excess: bytes) -> Reply:
        # A reader that comes late may find that the server has since given up on the idle connection.
        if excess.strip(b"\r\n") and not _IDLE_TIMEOUT.match(excess):
            raise BadBody("the reply is longer than it says")
        self.is_reusable = self._keeps_alive and not excess
        return self._reply()

    def _reply(self) -> Reply:
        if self._status != "OK":
            return error_reply(self._status, self._body.getvalue(), self._headers)
        body = self._body.getvalue() if self._in_place is None else self._in_place.toreadonly()
        return Reply(self._status, body, headers=self._headers)


def _unfolded(head: str) -> str:
    """A header may go on in lines that start with white space (RFC 9112, section 5.2). The status line may not."""
    status_line, line_end, fields = head.partition("\r\n")
    return status_line + line_end + _FOLD.sub(" ", fields)
