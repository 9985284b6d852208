"""Decompresses the body of a reply, without letting it choose how much memory that takes."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator

ENCODINGS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
STEP = 256 * 1024  # the most that comes out at once


class Inflater:
    """Its methods raise `ValueError` for a body that is corrupt or incomplete."""

    def __init__(self, encoding: str) -> None:
        self._encoding = encoding
        self._stream = zlib.decompressobj(ENCODINGS[encoding])

    def feed(self, data: bytes) -> Iterator[bytes]:
        for start in range(0, len(data), STEP):  # zlib copies whatever it has not used, at each step
            rest, piece = data[start : start + STEP], b""
            while rest or (len(piece) == STEP and not self._stream.eof):
                if self._stream.eof:  # gzip allows one stream after another
                    self._stream = zlib.decompressobj(ENCODINGS[self._encoding])
                try:
                    piece = self._stream.decompress(rest, STEP)
                except zlib.error as error:
                    raise ValueError(f"Invalid {self._encoding} response: {error}") from None
                rest = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
                if piece:
                    yield piece

    def end(self) -> None:
        if not self._stream.eof:
            raise ValueError(f"Incomplete {self._encoding} response")


def inflate_start(body: bytes, encoding: str, most: int) -> bytes:
    """Up to `most` bytes of whatever can be made out. A body that is not compressed so stays as it is."""
    start = bytearray()
    if encoding in ENCODINGS:
        inflater = Inflater(encoding)
        with contextlib.suppress(ValueError):
            for piece in inflater.feed(body):
                start += piece
                if len(start) >= most:
                    break
            inflater.end()
            return bytes(start[:most])
    return bytes((start or body)[:most])
