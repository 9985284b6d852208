"""TLS around an exchange, in memory and without I/O.

It serves inside a proxy's tunnel, where the socket may have TLS of its own, and on every asyncio socket: asyncio's TLS
can drop what it has yet to decrypt when the server closes the connection.
"""

from __future__ import annotations

import contextlib
import ssl

from .base import Reply
from .http_exchange import BATCH, Exchange


class TlsSession:
    """What lasts as long as the socket."""

    def __init__(self, context: ssl.SSLContext, server_name: str) -> None:
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self.incoming, self.outgoing, server_hostname=server_name)
        self.buffer = memoryview(bytearray(BATCH))


class TlsHandshake:
    """Its last message may be left for the next exchange to write."""

    has_more, is_reusable = False, True

    def __init__(self, session: TlsSession) -> None:
        self._session, self.buffer = session, session.buffer
        self._go_on()

    def outgoing(self) -> bytes:
        return self._session.outgoing.read()

    def received(self, count: int) -> Reply | None:
        if not count:
            raise ConnectionResetError("the server closed the connection during the TLS handshake")
        self._session.incoming.write(self.buffer[:count])
        return self._go_on()

    def _go_on(self) -> Reply | None:
        try:
            self._session.tls.do_handshake()
        except ssl.SSLWantReadError:
            return None
        return Reply("OK")


class Encrypted:
    def __init__(self, session: TlsSession, inner: Exchange) -> None:
        self.buffer, self.is_reusable = session.buffer, False
        self._session, self._inner = session, inner
        self._unsent = memoryview(b"")

    @property
    def has_more(self) -> bool:
        return bool(self._unsent) or self._inner.has_more

    def outgoing(self) -> bytes:
        if unsent := self._unsent or memoryview(self._inner.outgoing()):
            self._unsent = unsent
            with contextlib.suppress(ssl.SSLWantReadError):  # the server is renegotiating
                self._unsent = unsent[self._session.tls.write(unsent[:BATCH]) :]
        return self._session.outgoing.read()

    def received(self, count: int) -> Reply | None:
        session, inner = self._session, self._inner
        session.incoming.write(self.buffer[:count])
        while True:
            try:
                size: int = session.tls.read(min(len(inner.buffer), BATCH), inner.buffer)  # type: ignore[assignment]
            except ssl.SSLWantReadError:
                if count:
                    return None
                size = 0  # many servers close without TLS's own notice
            except ssl.SSLZeroReturnError:
                size = 0
            if (reply := inner.received(size)) is not None:
                self.is_reusable = inner.is_reusable and not (session.incoming.pending or session.tls.pending())
                return reply
