"""HTTP/1.1 (RFC 9112), without I/O. llhttp, through httptools, checks the head of a reply and parses its chunks.

Content of a known length does not go through the parser, which would copy it. Nor does the parser call any Python
function: httptools would turn a Ctrl-C that arrived there into an error of its own.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import Enum, auto
from functools import partial
from types import SimpleNamespace

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from .base import Reply
from .http_exchange import PIECE, BadBody, BadReply, Request
from .http_reply import ReplyBuilder

MAX_HEAD = 128 * 1024  # proxies pass on half of this at most
NOT_HTTP = "the reply is not HTTP/1.1; is this the server's HTTP port, and does it use TLS?"

_START = b"HTTP/1."
_HEAD_END = re.compile(rb"\n\r?\n")
_FIELD = re.compile(r"\n([^:]+):([^\r\n]*)")
_LINE_END = re.compile(rb"\r?\n")
_FOLD = re.compile(rb"\r?\n[ \t]+")
_CONTROL = re.compile(rb"[\x01-\x08\x0b\x0c\x0e-\x1f\x7f]")
_IDLE_TIMEOUT = re.compile(rb"HTTP/1\.[01] 408")


def encode_request(request: Request) -> list[bytes]:
    """What to write, in order. Large parts are not copied."""
    lines = [f"{request.method} {request.target} HTTP/1.1\r\n".encode()]
    for name, value in request.headers:
        lines += (name.encode(), b": ", value, b"\r\n")
    if (upload := request.upload) is not None:
        size = upload.length
        lines.append(b"Transfer-Encoding: chunked\r\n" if size is None else b"Content-Length: %d\r\n" % size)
    if request.body is None:
        return [b"".join((*lines, b"\r\n"))]
    size = sum(map(len, request.body))
    lines += (b"Content-Length: %d\r\n\r\n" % size, *request.body)
    return [b"".join(lines)] if size < PIECE else _joined_where_small(lines)


def _joined_where_small(parts: Iterable[bytes]) -> list[bytes]:
    runs: list[list[bytes]] = [[]]
    for part in parts:
        if len(part) < PIECE:
            runs[-1].append(part)
        else:
            runs += ([part], [])
    return [b"".join(run) for run in runs if any(run)]


class Http1Exchange:
    def __init__(self, request: Request, reply: ReplyBuilder, scratch: memoryview) -> None:
        self.buffer = scratch
        self.has_more, self.is_reusable = True, False
        self._unsent = encode_request(request)[::-1]
        self._method, self._reply, self._upload = request.method, reply, request.upload
        self._keeps_alive = not request.asks_to_close
        self._head = b""  # as much of it as has arrived
        self._room_for_head = MAX_HEAD  # interim replies count too, or they could go on for ever
        # The content has a length, or is in chunks, or else ends with the connection.
        self._left: int | None = None
        self._chunks: _Chunks | None = None
        self._is_in_place = False

    def outgoing(self) -> bytes:
        unsent, upload = self._unsent, self._upload
        data = unsent.pop() if unsent else b"" if upload is None else upload.take()
        self.has_more = bool(unsent) or not (upload is None or upload.is_done)
        return data

    def received(self, count: int) -> Reply | None:
        if not count:
            return self._at_end_of_connection()
        if self._is_in_place:
            self.buffer = self.buffer[count:]
            return None if self.buffer else self._finish(has_excess=False)
        data = self.buffer[:count]
        if self._reply.status:
            return self._take_content(data)
        self._head += data
        while not self._reply.status:
            if (head := self._split_off_head()) is None:
                return None
            self._take_head(head)
        data, self._head = memoryview(self._head), b""
        if self._method == "CONNECT":  # what follows is the tunnel, or a page that nobody wants
            self.is_reusable = True
            return self._reply.finish()
        if self._left and len(data) < self._left and (place := self._reply.reserve(self._left)) is not None:
            place[: len(data)] = data
            self.buffer, self._is_in_place = place[len(data) :], True
            return None
        return self._take_content(data)

    def _split_off_head(self) -> bytes | None:
        data = self._head
        if not _START.startswith(data[: len(_START)]):
            raise BadReply(NOT_HTTP)
        if (blank_line := _HEAD_END.search(data, 0, self._room_for_head)) is None:
            if len(data) >= self._room_for_head:
                raise BadReply(f"the headers of the reply are longer than {MAX_HEAD} bytes")
            return None
        end = blank_line.end()
        self._head, self._room_for_head = data[end:], self._room_for_head - end
        return data[:end]

    def _take_head(self, head: bytes) -> None:
        try:
            status = _checked_status(head)
        except BadReply:
            status = _checked_status(head := _modernised(head))
        if status < 200:  # an interim reply
            return
        headers, length, codings, connection = [], None, [], ""
        for name, value in _FIELD.findall(head.decode("latin-1")):
            name, value = name.lower(), value.strip(" \t")
            headers.append((name, value))
            if name == "content-length":
                length = int(value.lstrip("0") or 0)  # Python refuses very many digits, even if they are zeros
            elif name == "transfer-encoding":
                codings.append(value.lower())
            elif name == "connection":
                connection += value.lower()
        if "close" in connection or not (head.startswith(b"HTTP/1.1") or "keep-alive" in connection):
            self._keeps_alive = False
        if status in (204, 304) or self._method == "HEAD":
            self._left = 0
        elif not codings:
            self._left = length
        elif codings == ["chunked"] and length is None:
            self._chunks = _Chunks()
        else:
            raise BadReply("the Transfer-Encoding of the reply is unknown or ambiguous")
        self._reply.begin(status, headers, self._left, self._chunks is not None)

    def _take_content(self, data: memoryview) -> Reply | None:
        if self._chunks is not None:
            if self._chunks.feed(data, self._reply):
                return self._finish(self._chunks.has_excess)
        elif self._left is None:
            self._reply.add(data)
        elif len(data) <= self._left:
            self._reply.add(data)
            self._left -= len(data)
            if not self._left:
                return self._finish(has_excess=False)
        else:
            self._reply.add(data[: self._left])
            excess = bytes(data[self._left :])
            # A reader that comes late may find that the server has since given up on the idle connection.
            if excess.strip(b"\r\n") and not _IDLE_TIMEOUT.match(excess):
                raise BadBody("the reply is longer than it says")
            return self._finish(has_excess=True)
        return self._reply.finish() if self._reply.is_full else None

    def _at_end_of_connection(self) -> Reply:
        if not self._reply.status:
            if self._head:
                raise BadReply("the connection closed before the headers of the reply were complete")
            raise ConnectionError("the server closed the connection without a reply")
        if self._left is not None or self._chunks is not None:
            raise BadBody("a closed connection cut off the reply before its body was complete")
        return self._reply.finish()

    def _finish(self, has_excess: bool) -> Reply:
        self.is_reusable = self._keeps_alive and not has_excess
        return self._reply.finish()


def _checked_status(head: bytes) -> int:
    parser = HttpResponseParser(None)
    try:
        parser.feed_data(head)
    except HttpParserError as error:  # its messages are fixed, and quote nothing
        raise BadReply(f"the reply has a malformed status line or header: {error}") from None
    except HttpParserUpgrade:
        pass
    status = parser.get_status_code()
    if status < 100 or status == 101:
        raise BadReply("the reply has a malformed status line, or switches to another protocol")
    return status


def _modernised(head: bytes) -> bytes:
    """Mends what llhttp refuses, though it has only one meaning and other clients take it.

    That is a header that is folded over lines or repeated exactly, a control character, and a line end without CR.
    """
    status_line, fields = _LINE_END.split(_CONTROL.sub(b"?", head), maxsplit=1)
    lines = dict.fromkeys(filter(None, _LINE_END.split(_FOLD.sub(b" ", fields))))
    return b"\r\n".join([status_line, *lines, b"", b""])


class _Mark(Enum):
    CHUNK_END = auto()
    MESSAGE_END = auto()
    MESSAGE_START = auto()


class _Chunks:
    """The chunked transfer coding."""

    def __init__(self) -> None:
        self.has_excess = False
        self._events: list[bytes | _Mark] = []
        self._overhead = 0  # how much has arrived since the last content, as a trailer can be of any length
        note = self._events.append
        callbacks = SimpleNamespace(
            on_body=note,
            on_chunk_complete=partial(note, _Mark.CHUNK_END),
            on_message_complete=partial(note, _Mark.MESSAGE_END),
            on_message_begin=partial(note, _Mark.MESSAGE_START),
        )
        self._parser = HttpResponseParser(callbacks)
        self._parser.set_dangerous_leniencies(lenient_spaces_after_chunk_size=True)  # some servers pad the size
        self._parser.feed_data(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")

    def feed(self, data: memoryview, reply: ReplyBuilder) -> bool:
        """Returns whether the content has ended. The chunks before a malformed one are still passed on."""
        self._events.clear()
        self._overhead += len(data)
        problem = None
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            problem = str(error)
        for count, event in enumerate(self._events, 1):
            if isinstance(event, bytes):
                reply.add(event)
                self._overhead = 0
            elif event is _Mark.CHUNK_END:
                reply.end_chunk()
            elif event is _Mark.MESSAGE_END:
                self.has_excess = problem is not None or count < len(self._events)
                return True
        if problem is not None:
            raise BadBody(f"the reply has a malformed chunk: {problem}")
        if self._overhead > MAX_HEAD:
            raise BadBody(f"a chunk header or the trailers of the reply are longer than {MAX_HEAD} bytes")
        return False
