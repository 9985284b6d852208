"""A request body that is read from its source as it is sent, and so can be sent only once."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, Callable, Iterable, Iterator


class UploadFailed(Exception):
    """The source raised `error`. That may be an `OSError`, which must not pass for a failure of the connection."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class Upload:
    """Without a `length`, it is sent in chunks."""

    def __init__(self, length: int | None) -> None:
        self.length = length
        self.has_begun = self.is_done = False
        self._size = 0

    def take(self) -> bytes:
        """The next bytes to write, of which there may be none yet. Raises `UploadFailed` or `ValueError`."""
        raise NotImplementedError

    def _framed(self, piece: bytes | None) -> bytes:
        """None is the end."""
        self.is_done = piece is None
        self._size += len(piece or b"")
        if self.length is None:
            return b"0\r\n\r\n" if piece is None else b"%x\r\n%b\r\n" % (len(piece), piece)
        if self._size > self.length or (self.is_done and self._size < self.length):
            raise ValueError(f"the body of the request does not have its Content-Length of {self.length} bytes")
        return piece or b""


class BlockingUpload(Upload):
    def __init__(self, source: Iterable[bytes], length: int | None) -> None:
        super().__init__(length)
        self._pieces: Iterator[bytes] = (piece for once in [source] for piece in once if piece)

    def take(self) -> bytes:
        if self.is_done:
            return b""
        self.has_begun = True
        try:
            piece = next(self._pieces, None)
        except Exception as error:
            raise UploadFailed(error) from None
        return self._framed(piece)


class AsyncUpload(Upload):
    def __init__(self, source: AsyncIterable[bytes], length: int | None) -> None:
        super().__init__(length)
        self._source = source
        self._ready: asyncio.Queue[bytes | Exception | None] = asyncio.Queue(1)

    async def pump(self, write: Callable[[], None]) -> None:
        """Reads the source, one piece ahead of the socket. `write` has the socket call `take`."""
        self.has_begun, end = True, None
        try:
            async for piece in self._source:
                if piece:
                    await self._ready.put(piece)
                    write()
        except Exception as error:
            end = error
        await self._ready.put(end)
        write()

    def take(self) -> bytes:
        if self._ready.empty():
            return b""
        if isinstance(piece := self._ready.get_nowait(), Exception):
            raise UploadFailed(piece)
        return self._framed(piece)
