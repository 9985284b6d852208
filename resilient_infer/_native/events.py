"""Reads server-sent events, as the HTML standard defines them."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from dataclasses import replace

from .._codec.errors import Malformed
from .._protocols.error_bodies import is_only_an_error
from .._runtime.body import Reader
from .._transport.base import Reply
from .._transport.http_terms import BROKEN, MAX_BODY

_LINE_END = re.compile(rb"\r\n|\n|\r")
_OTHER_FIELDS = (b"", b"event", b"id", b"retry")  # a comment has no name
# Unknown fields are ignored, so a web page or a JSON document in place of events would pass for a stream of none.
_DOCUMENT = (b"<", b"{")


class Events(Reader):
    def __init__(self, most: int = MAX_BODY) -> None:
        self._most = most
        self._line = bytearray()
        self._data = bytearray()  # each line with its end
        # A byte order mark may precede the first line.
        self._mark = codecs.BOM_UTF8
        self._after_return = self._has_known_fields = self._has_unknown_fields = False

    def read(self, piece: bytes) -> Iterator[bytes | Reply]:
        if not piece:
            return
        *ends, rest = _LINE_END.split(piece.removeprefix(b"\n") if self._after_return else piece)
        self._after_return = piece.endswith(b"\r")
        for end in ends:
            if (item := self._read_line(self._take_line(end))) is not None:
                yield item
        self._line += rest
        if len(self._line) + len(self._data) > self._most:
            yield Reply("", raised=Malformed(f"an event is larger than the limit of {self._most} bytes"))

    def end(self, reply: Reply) -> Reply:
        if reply.status != "OK":
            return replace(reply, body=reply.body.removeprefix(b"data:"))
        if (line := self._take_line(b"")).startswith(_DOCUMENT):
            return _not_events(line)
        if line or self._data:
            return Reply(BROKEN, message="the stream ended in the middle of an event")
        return _not_events(b"") if self._has_unknown_fields and not self._has_known_fields else reply

    def _take_line(self, end: bytes) -> bytes:
        line = bytes(self._line + end).removeprefix(self._mark)
        self._line, self._mark = bytearray(), b""
        return line

    def _read_line(self, line: bytes) -> bytes | Reply | None:
        if not line:
            data, self._data = bytes(self._data), bytearray()
            if is_only_an_error(data):
                return Reply("400", data)  # the status that Triton gives to the same error before the first event
            return data[:-1] if data else None
        if line.startswith(_DOCUMENT):
            return _not_events(line)
        field, _, value = line.partition(b":")
        if field == b"data":
            self._data += value.removeprefix(b" ") + b"\n"
        if field == b"data" or field in _OTHER_FIELDS:
            self._has_known_fields = True
        else:
            self._has_unknown_fields = True
        return None


def _not_events(text: bytes) -> Reply:
    return Reply("OK", text) if is_only_an_error(text) else Reply("", raised=Malformed("it is not a stream of events"))
