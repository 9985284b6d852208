"""HTTP/2 (RFC 9113) on the h2 library, without I/O. A connection has one stream at a time.

httpx is built on the same library, but cannot be used here. It fails a request at a GOAWAY that promises to answer it
(section 6.8), does not tell a request that was refused from one that may have run (8.7), and looks for the reply only
once it has sent the whole request (8.1).
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError, TooManyStreamsError
from h2.settings import SettingCodes

from .._codec.v2_http import parse_length
from .base import Reply
from .http_exchange import BATCH, BadBody, BadReply, Request, StreamRefused
from .http_reply import ReplyBuilder

WINDOW = 16 * 1024 * 1024  # the protocol's own 64 KB would cost a large reply many round trips

_FRAME_HEAD = 9  # bytes: three of length, then the type, the flags and the stream
_GOAWAY = 7
_LAST_STREAM = 2**31 - 1


class Http2Connection:
    """What lasts from one request to the next."""

    def __init__(self) -> None:
        self.h2 = H2Connection(H2Configuration(validate_inbound_headers=False))
        self.h2.initiate_connection()
        self.h2.update_settings({SettingCodes.ENABLE_PUSH: 0})
        self.h2.increment_flow_control_window(WINDOW)
        self.last_stream = _LAST_STREAM  # the server takes no later one
        self.is_going_away = False
        self._unread = bytearray()

    def receive(self, data: memoryview) -> Iterator[events.Event]:
        """A GOAWAY is kept from h2, which would accept no frame after it."""
        unread = self._unread
        unread += data
        while len(unread) >= (end := _FRAME_HEAD + int.from_bytes(unread[:3], "big")):
            frame = bytes(unread[:end])
            del unread[:end]
            if frame[3] != _GOAWAY:
                yield from self.h2.receive_data(frame)
            elif len(last_stream := frame[_FRAME_HEAD : _FRAME_HEAD + 4]) == 4:
                self.last_stream, self.is_going_away = int.from_bytes(last_stream, "big") & _LAST_STREAM, True
            else:  # it must not pass for proof that the request was not taken
                raise ProtocolError("a GOAWAY is too short")


class Http2Exchange:
    def __init__(self, connection: Http2Connection, request: Request, reply: ReplyBuilder, scratch: memoryview) -> None:
        self.buffer, self.is_reusable = scratch, False
        self._connection, self._h2, self._reply = connection, connection.h2, reply
        self._unsent = deque(memoryview(part) for part in request.body or () if part)
        self._stream = self._h2.get_next_available_stream_id()
        self._has_ended = False
        try:
            self._h2.send_headers(self._stream, _header_block(request), end_stream=not self._unsent)
        except TooManyStreamsError:
            raise StreamRefused from None
        except ProtocolError:  # its message may show a value
            raise ValueError("the request has a header that HTTP/2 does not allow") from None
        self._h2.increment_flow_control_window(WINDOW, self._stream)

    @property
    def has_more(self) -> bool:
        return bool(self._unsent)

    def outgoing(self) -> bytes:
        h2, unsent, batch = self._h2, self._unsent, BATCH
        while unsent and (room := min(batch, h2.local_flow_control_window(self._stream))) > 0:
            part, size = unsent.popleft(), min(room, h2.max_outbound_frame_size)
            if len(part) > size:
                unsent.appendleft(part[size:])
            h2.send_data(self._stream, bytes(part[:size]), end_stream=not unsent)
            batch -= size
        return h2.data_to_send()

    def received(self, count: int) -> Reply | None:
        connection, reply = self._connection, self._reply
        if not count:
            if reply.status:
                raise BadBody("a closed connection cut off the reply before its body was complete")
            raise ConnectionError("the server closed the connection without a reply")
        try:
            for event in connection.receive(self.buffer[:count]):
                if not self._has_ended and getattr(event, "stream_id", None) == self._stream:
                    self._take(event)
        except ProtocolError as error:
            if self._has_ended:
                return reply.finish()
            raise BadReply(f"the reply breaks the rules of HTTP/2 ({type(error).__name__})") from None
        if self._has_ended:
            self.is_reusable = not connection.is_going_away and self._stream < _LAST_STREAM
            return reply.finish()
        if connection.last_stream < self._stream and not reply.status:
            raise StreamRefused
        return reply.finish() if reply.is_full else None

    def _take(self, event: events.Event) -> None:
        reply = self._reply
        if isinstance(event, events.ResponseReceived):
            headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in event.headers]
            fields = dict(headers)
            if (status := parse_length(fields.get(":status", ""))) is None:
                raise BadReply("the reply has no status")
            headers = [(name.lower(), value) for name, value in headers if not name.startswith(":")]
            reply.begin(status, headers, parse_length(fields.get("content-length", "")))
        elif isinstance(event, events.DataReceived):
            reply.add(event.data)
            self._h2.acknowledge_received_data(event.flow_controlled_length, self._stream)
        elif isinstance(event, events.StreamEnded):
            self._has_ended = True
        elif isinstance(event, events.StreamReset):
            if event.error_code == ErrorCodes.REFUSED_STREAM and not reply.status:
                raise StreamRefused
            raise BadReply(f"the server reset the stream with {getattr(event.error_code, 'name', event.error_code)}")


def _header_block(request: Request) -> list[tuple[bytes, bytes]]:
    fields = [(name.lower().encode(), value) for name, value in request.headers]
    if request.body is not None:
        fields.append((b"content-length", b"%d" % sum(map(len, request.body))))
    return [
        (b":method", request.method.encode()),
        (b":scheme", b"https"),
        (b":authority", dict(fields)[b"host"]),
        (b":path", request.target.encode()),
        *(field for field in fields if field[0] != b"host"),
    ]
