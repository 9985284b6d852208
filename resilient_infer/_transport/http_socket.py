"""Runs one exchange on a blocking socket, within its time limits."""

from __future__ import annotations

import contextlib
import select
import socket
import ssl
from math import inf
from time import monotonic

from .base import Reply, Sent
from .http_exchange import PIECE, Exchange
from .http_terms import Timeouts, WriteTimedOut

# A limit on each wait lets a reply drip for ever. So a reply that has begun gets this many waits, and then must have
# averaged this many bytes a second, which is less than any working network gives.
WAITS_OF_GRACE = 10
SLOWEST_RATE = 1000

_HUNG_UP = (ConnectionError, ssl.SSLError)
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Transfer:
    def __init__(
        self,
        sock: socket.socket,
        exchange: Exchange,
        deadline: float,
        wait_limit: float | None,
        sent: Sent | None,
        timeouts: Timeouts | None = None,
    ) -> None:
        """`timeouts` takes the place of `wait_limit`, and lets a reply drip, as a stream of tokens does."""
        self._socket, self._exchange, self._sent = sock, exchange, sent
        self._deadline, self._wait_limit, self._timeouts = deadline, wait_limit, timeouts
        self._unsent: bytes | memoryview = b""
        self._has_begun = self._is_sent = self._has_hung_up = False
        self._due: float | None = None

    @property
    def is_reusable(self) -> bool:
        return self._is_sent and not self._unsent and self._exchange.is_reusable

    def step(self) -> Reply | None:
        """Writes what it can, and reads once. Returns the reply if that completes it."""
        if self._has_hung_up or (count := self._write()) is None:
            self._set_timeout(self._patience())
            count = self._socket.recv_into(self._exchange.buffer)
        reply = self._exchange.received(count)
        if reply is None and (self._is_sent or self._has_hung_up) and self._wait_limit:
            now = monotonic()
            self._due = (self._due or now + WAITS_OF_GRACE * self._wait_limit) + count / SLOWEST_RATE
            if now > self._due:
                raise TimeoutError(f"timed out: the reply arrives at less than {SLOWEST_RATE} bytes a second")
        return reply

    def _write(self) -> int | None:
        """Until there is nothing to write, or the server says something. Then it returns how much it has read."""
        sock, exchange = self._socket, self._exchange
        while unsent := self._unsent or exchange.outgoing():
            # A small request fits into the buffer of an idle socket. For a larger one, we must not block and go deaf.
            is_small = not (self._has_begun or exchange.has_more) and len(unsent) < PIECE
            self._has_begun, self._unsent = True, unsent
            self._set_timeout(self._patience() if is_small else 0)
            try:
                count = sock.send(unsent)
            except _WOULD_BLOCK:
                count = 0
            except _HUNG_UP:  # its reply may still be there to read
                self._has_hung_up = True
                return None
            self._unsent = b"" if count == len(unsent) else memoryview(unsent)[count:]
            if not count and self._wait_to_write():
                with contextlib.suppress(*_WOULD_BLOCK):  # TLS has messages of its own, such as session tickets
                    return sock.recv_into(exchange.buffer)
        if not (self._is_sent or exchange.has_more):
            self._is_sent = True
            if self._sent is not None:
                self._sent()
        return None

    def _wait_to_write(self) -> bool:
        """Returns whether the socket can be read."""
        if self._timeouts is None:
            return _wait(self._socket, self._patience())
        try:
            return _wait(self._socket, self._timeouts.write)
        except TimeoutError:
            raise WriteTimedOut("timed out") from None

    def _patience(self) -> float | None:
        """The limit of the next wait."""
        if self._deadline == inf:
            return self._wait_limit if self._timeouts is None else self._timeouts.read
        if (left := self._deadline - monotonic()) <= 0:
            raise TimeoutError("timed out")
        return left

    def _set_timeout(self, timeout: float | None) -> None:
        if timeout != self._socket.gettimeout():  # setting it is a call to the kernel
            self._socket.settimeout(timeout)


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
