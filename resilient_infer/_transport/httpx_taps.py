"""Stands between httpx and one of its network streams, for what httpx cannot be told to do.

It holds a whole exchange to its deadline, hears a reply that comes before the request has been sent, and knows when the
connection can carry no further request.
"""

from __future__ import annotations

import asyncio
import ssl
from typing import Any

import httpx

from .http2_frames import Frames
from .http_socket import Upload, is_readable
from .http_wire import PIECE
from .httpx_exchange import Exchange

WRITE_SIZE = 256 * 1024  # fits a socket's buffer, so a write rarely waits twice


class _BaseTap:
    def __init__(self, stream: Any, exchange: Exchange | None) -> None:
        self.stream, self.exchange = stream, exchange
        self.socket = stream.get_extra_info("socket")
        tls = stream.get_extra_info("ssl_object")
        self._buffered_tls = tls if isinstance(tls, ssl.SSLObject) else None  # one that does not read the socket itself
        self._read, self._write = stream.read, stream.write
        self._frames: Frames | None = None  # over HTTP/2
        self._unsent: list[bytes] = []  # over HTTP/1.1 a request leaves whole, when httpx turns to the reply
        self._has_read = False

    @property
    def is_refused(self) -> bool:
        """The server has said that it did not take the latest request."""
        return self._frames is not None and self._frames.is_refused

    @property
    def is_spent(self) -> bool:
        return self._is_uploading() if self._frames is None else self._frames.is_spent

    def _is_uploading(self) -> bool:
        raise NotImplementedError

    def is_alive(self) -> bool:
        """Whether the server has neither closed the connection nor said more than it was asked."""
        if self.is_spent or self.socket is None or self.socket.fileno() < 0 or is_readable(self.socket):
            return False
        if self._buffered_tls is None:
            return True
        try:
            self._buffered_tls.read(1)
        except ssl.SSLError as error:
            return isinstance(error, ssl.SSLWantReadError)
        return False

    def follow(self, event: str, info: dict[str, Any]) -> None:
        """Takes the events of httpx's `trace` extension."""
        if event == "http11.receive_response_headers.started":
            self._has_read = False
            if self.exchange is not None:
                self.exchange.expect_response()
        elif event == "http11.receive_response_headers.complete" and not self._has_read:
            # httpx keeps what follows a reply, and would give it as the next.
            raise httpx.RemoteProtocolError("the server sent a reply before it was asked")
        elif event == "http2.send_connection_init.started":
            self._frames = Frames()
        elif self._frames is not None:
            if event == "http2.send_request_headers.started":
                self._frames.begin(info["stream_id"])
            elif event == "http2.send_request_body.complete":
                self._frames.is_sending = False
                self._note_sent()

    def _note_sent(self) -> None:
        if self.exchange is not None and self.exchange.sent:
            self.exchange.sent()

    def _take_unsent(self) -> tuple[list[bytes], bool]:
        """Its parts, and whether they may be too large to leave unless the server reads."""
        parts, self._unsent = self._unsent, []
        return parts, sum(map(len, parts)) >= PIECE

    def _seen(self, data: bytes) -> bytes:
        self._has_read = True
        return data if self.exchange is None else self.exchange.scan(data)


class Tap(_BaseTap):
    def __init__(self, stream: Any, exchange: Exchange | None) -> None:
        super().__init__(stream, exchange)
        self._upload: Upload | None = None
        stream.read, stream.write = self.read, self.write

    def _is_uploading(self) -> bool:
        return self._upload is not None

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        if (frames := self._frames) is not None:
            edited = frames.credit()
            while not edited and (data := self._read(max_bytes, self._limit(timeout))):
                edited = frames.edit(data)
            return edited
        if self._unsent:
            parts, is_large = self._take_unsent()
            if is_large and self._buffered_tls is None:
                self._upload = Upload(parts)
            elif not self._try_write(b"".join(parts), timeout):
                self._upload = Upload(())  # one that can never be completed
            else:
                self._note_sent()
        if self._upload is not None and (heard := self._go_on(self._upload, max_bytes, timeout)) is not None:
            return self._seen(heard)
        return self._seen(self._read(max_bytes, self._limit(timeout)))

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if not buffer:
            return
        if (frames := self._frames) is None:
            self._unsent.append(buffer)
        elif not (frames.is_mute or self._try_write(buffer, timeout)):
            frames.mute()

    def _try_write(self, buffer: bytes, timeout: float | None) -> bool:
        view = memoryview(buffer)
        try:
            for start in range(0, len(view), WRITE_SIZE):
                self._write(view[start : start + WRITE_SIZE], self._limit(timeout))
        except Exception:  # the next read tells why, and may find a GOAWAY or the reply
            return False
        return True

    def _go_on(self, upload: Upload, max_bytes: int, timeout: float | None) -> bytes | None:
        try:
            heard = upload.send(self.socket, max_bytes, lambda: self._limit(timeout))
        except OSError as error:
            raise (httpx.WriteTimeout if isinstance(error, TimeoutError) else httpx.ReadError)(str(error)) from error
        if upload.is_complete:
            self._upload = None
            self._note_sent()
        return heard

    def _limit(self, timeout: float | None) -> float | None:
        """httpx limits each wait on the socket, and not their sum."""
        return timeout if self.exchange is None else self.exchange.time_left()


class AsyncTap(_BaseTap):
    def __init__(self, stream: Any, exchange: Exchange | None) -> None:
        super().__init__(stream, exchange)
        self._upload: asyncio.Task[None] | None = None
        self._is_sent = True
        stream.read, stream.write = self.read, self.write

    def _is_uploading(self) -> bool:
        return not self._is_sent

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        if (frames := self._frames) is not None:
            edited = frames.credit()
            while not edited and (data := await self._read(max_bytes, timeout)):
                edited = frames.edit(data)
            return edited
        if self._unsent:
            (parts, is_large), self._is_sent = self._take_unsent(), False
            if is_large:  # the read must be under way, since asyncio drops what is unread as soon as a write fails
                self._upload = asyncio.create_task(self._send(parts, timeout))
            else:
                await self._send(parts, timeout)
        return self._seen(await self._read(max_bytes, timeout))

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if not buffer:
            return
        if (frames := self._frames) is None:
            self._unsent.append(buffer)
        elif not (frames.is_mute or await self._try_write(buffer, timeout)):
            frames.mute()

    async def _send(self, parts: list[bytes], timeout: float | None) -> None:
        self._is_sent = await self._try_write(b"".join(parts), timeout)
        if self._is_sent:
            self._note_sent()

    async def _try_write(self, buffer: bytes, timeout: float | None) -> bool:
        try:
            await self._write(buffer, timeout)
        except Exception:  # the next read tells why, and may find a GOAWAY or the reply
            return False
        return True

    async def stop_upload(self) -> None:
        if (upload := self._upload) is not None and upload.cancel():
            await asyncio.wait([upload])
