"""Makes up for what httpx lacks of HTTP/2, by editing the frames that it reads. Sections are those of RFC 9113.

- It takes any GOAWAY for a broken connection, though the server goes on to answer the streams that it has (6.8).
- It does not tell a request that the server has refused unseen from one that may have run (8.7).
- It looks for the reply only once it has sent the whole request, which a server need not wait for (8.1).

A connection has one stream at a time.
"""

from __future__ import annotations

import struct

import httpx

_HEAD = struct.Struct("!BHBBI")  # the length in two parts, the type, the flags and the stream
_DATA, _HEADERS, _RST_STREAM, _GOAWAY, _WINDOW_UPDATE, _CONTINUATION = 0, 1, 3, 7, 8, 9
_END_STREAM, _END_HEADERS = 1, 4
_REFUSED_STREAM = 7
_STREAM_BITS = 2**31 - 1
_CREDIT = 1 << 20


class Frames:
    def __init__(self) -> None:
        self.is_spent = False  # the connection can carry no further request
        self.is_mute = False  # whatever httpx still writes is to be dropped
        self.is_refused = False
        self._unread = b""
        self._credited = 0
        self.begin(0)

    def begin(self, stream: int) -> None:
        self._stream, self.is_sending = stream, True
        self._is_answered = self._is_ending = self._has_ended = False

    def mute(self) -> None:
        self.is_mute = self.is_spent = True

    def edit(self, data: bytes) -> bytes:
        """What httpx is to see of it, which may be nothing yet. Raises if the request was refused."""
        data, start, kept = self._unread + data, 0, []
        while (payload := start + _HEAD.size) <= len(data):
            high, low, kind, flags, stream = _HEAD.unpack_from(data, start)
            if (end := payload + (high << 16 | low)) > len(data):
                break
            if self._take(kind, flags, stream & _STREAM_BITS, int.from_bytes(data[payload:end][:4], "big")):
                kept.append(data[start:end])
            start = end
        self._unread = data[start:]
        if self._has_ended and self.is_sending:
            self.mute()
        return b"".join(kept)

    def credit(self) -> bytes:
        """Once the reply is whole, a read can only be a wait for leave to send. This gives it, in the server's place.

        The stream and the connection get it in turn, so that neither window grows past its limit.
        """
        if not (self._has_ended and self.is_sending):
            return b""
        self._credited = 0 if self._credited else self._stream
        return _HEAD.pack(0, 4, _WINDOW_UPDATE, 0, self._credited) + _CREDIT.to_bytes(4, "big")

    def _take(self, kind: int, flags: int, stream: int, first_word: int) -> bool:
        """Whether to pass the frame on."""
        if kind == _GOAWAY:
            self.is_spent = True
            if first_word & _STREAM_BITS < self._stream:
                self._refuse()
            return False
        if stream != self._stream:
            return True
        if kind == _RST_STREAM:
            if first_word == _REFUSED_STREAM:
                self._refuse()
            return not self._has_ended
        if kind in (_DATA, _HEADERS, _CONTINUATION):
            self._is_answered = True
            self._is_ending |= kind != _CONTINUATION and bool(flags & _END_STREAM)
            self._has_ended = self._is_ending and (kind == _DATA or bool(flags & _END_HEADERS))
        return True

    def _refuse(self) -> None:
        if not self._is_answered:
            self.is_refused = self.is_spent = True
            raise httpx.ConnectError("the server takes no new request on this connection")
