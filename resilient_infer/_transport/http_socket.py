"""Watches a blocking socket, and sends a large request on it without going deaf."""

from __future__ import annotations

import contextlib
import select
import socket
import ssl
from collections import deque
from collections.abc import Callable, Iterable

# What a write raises once the server has hung up. Its reply may still be there to read.
HUNG_UP = (ConnectionError, ssl.SSLError)
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Upload:
    """A server may refuse a request by its head, and never read the rest (RFC 9112, section 9.5)."""

    def __init__(self, parts: Iterable[bytes]) -> None:
        self._unsent = deque(memoryview(part) for part in parts)
        self.is_complete = False

    def send(self, sock: socket.socket, most: int, patience: Callable[[], float | None]) -> bytes | None:
        """Goes on until the server says something, and returns `most` bytes of that. None if no more can be sent.

        `patience` gives the limit of the next wait. The socket is left non-blocking.
        """
        unsent = self._unsent
        while unsent:
            if sock.gettimeout() != 0:
                sock.settimeout(0)
            try:
                count = sock.send(unsent[0])
            except _WOULD_BLOCK:
                count = 0
            except HUNG_UP:
                unsent.clear()
                break
            if count == len(unsent[0]):
                unsent.popleft()
                self.is_complete = not unsent
            elif count:
                unsent[0] = unsent[0][count:]
            elif _wait(sock, patience()):
                with contextlib.suppress(*_WOULD_BLOCK):  # TLS has messages of its own, such as session tickets
                    return sock.recv(most)
        return None


def is_readable(sock: socket.socket) -> bool:
    if not hasattr(select, "poll"):
        return bool(select.select([sock], [], [], 0)[0])
    poller = select.poll()  # `select` cannot take descriptors above 1023
    poller.register(sock, select.POLLIN)
    return bool(poller.poll(0))


def _wait(sock: socket.socket, timeout: float | None) -> bool:
    """Until the socket can be read or written. Returns whether it can be read."""
    if hasattr(select, "poll"):
        poller = select.poll()
        poller.register(sock, select.POLLIN | select.POLLOUT)
        if events := poller.poll(None if timeout is None else min(timeout * 1000, 2**31 - 1)):
            return bool(events[0][1] & select.POLLIN)
    elif any(ready := select.select([sock], [sock], [], timeout)):
        return bool(ready[0])
    raise TimeoutError("timed out")
