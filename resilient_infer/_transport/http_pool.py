"""The pool of sockets of one connection.

A balancer accepts a connection before it has a server for it, and closes it if there is none. To a request
that looks just like a server that died while running it. So where a route has `must_vet`, a new socket must
first answer a ping, and a request that never got such a socket is known not to have been sent.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from math import inf
from time import monotonic
from typing import Any, Generic, Protocol, TypeVar

from .. import _forks
from .._core.terms import Route
from .._threads import elastic_pool
from .base import SHORTEST_WAIT, Cancel, Headers, Reply, Sent
from .http_share import Share
from .http_terms import BAD_TLS, BROKEN, NOT_CONNECTED, TIMED_OUT, HttpMessage, HttpSettings, Timeouts
from .streamed import Streamed

# How long an idle socket is kept. It is shorter than any server's own limit (MLServer's is 5 s), so that no request is
# written to a socket that the server is just closing.
KEEP_ALIVE = 3.0
# How long each new socket has for its ping. A server may be frozen or only busy, so the last has no limit.
PING_PATIENCE = (1.0, 1.0, inf)

# How many sockets may refuse one request unseen, as an HTTP/2 server does when it retires a connection.
MAX_REFUSALS = 3

_NO_SERVER = (NOT_CONNECTED, BAD_TLS, BROKEN, TIMED_OUT, "502")
_NO_USE_TRYING_ANOTHER = (NOT_CONNECTED, BAD_TLS)


class Hold:
    """Lets another thread cancel a request, by shutting down the socket that it is blocked on."""

    __slots__ = ("_generation", "_lock", "_socket", "cancelled")

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._generation = _forks.generation
        self.cancelled = False

    def take(self, held: socket.socket | None) -> None:
        if held is not None:
            _forks.require_own(self._generation)  # under gevent a request can live on in a forked child
            _forks.sockets.add(held)
        with self._lock:
            self._socket = held
            if held is not None and self.cancelled:
                raise ConnectionAbortedError("cancelled")

    def cancel(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self.cancelled = True
            if self._socket is not None:
                # A TLS socket's own `shutdown` would discard the TLS state while the other thread is using it.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)


class Link(Protocol):
    """One socket at a time, which a request opens if there is none."""

    def is_alive(self) -> bool:
        """Whether the socket of the last request can carry another."""

    def exchange(self, message: Any, headers: Headers, timeout: float | None, hold: Hold, sent: Sent | None) -> Reply:
        """Gives `hold` the socket while it is in use, and None afterwards.

        A reply that `is_unsent` is this socket's refusal, and another may take the request.
        """

    def close(self) -> None:
        """The next request opens another socket."""


class AsyncLink(Protocol):
    def is_alive(self) -> bool: ...

    async def exchange(self, message: Any, headers: Headers, timeout: float | None, sent: Sent | None) -> Reply: ...

    async def close(self) -> None: ...


L = TypeVar("L", Link, AsyncLink)


class _Lease(Generic[L]):
    __slots__ = ("__weakref__", "idle_since", "is_proven", "link", "number")

    def __init__(self, link: L, number: int, is_proven: bool) -> None:
        self.link: L = link
        self.number, self.is_proven = number, is_proven
        self.idle_since = 0.0


class _Sockets(Generic[L]):
    """Which link carries the next request. Links that are done with go to `_spent`, for a subclass to close."""

    owner: object = None

    def __init__(self, route: Route, settings: HttpSettings, new_link: Callable[[], L], share: Share) -> None:
        self._new_link: Callable[[], L] = new_link
        self._ping_path = settings.ping_path
        self._holds_state = route.socket is not None
        self._must_vet = route.must_vet
        self._lock = threading.Lock()
        self._idle: deque[_Lease[L]] = deque()  # taken from the end, so that spare sockets expire
        self._spent: list[L] = []
        self._numbers = itertools.count()
        self._closed = False
        self._share = share
        share.join(self)

    @property
    def spare(self) -> int:
        return 0 if self._holds_state else len(self._idle)

    def give_up_one(self) -> list[L]:
        with self._lock:
            return [self._idle.popleft().link] if self.spare else []

    def _ping_for(self, message: Any) -> HttpMessage:
        return HttpMessage("GET", self._ping_path, timeouts=_timeouts_of(message))

    def _lease(self) -> _Lease[L]:
        with self._lock:
            idle, expired = self._idle, -inf if self._holds_state else monotonic() - KEEP_ALIVE
            while idle and idle[0].idle_since < expired:
                self._spent.append(idle.popleft().link)
            while idle:
                lease = idle.pop()
                if lease.link.is_alive():
                    return lease
                self._spent.append(lease.link)
        lease = _Lease(self._new_link(), next(self._numbers), is_proven=not self._must_vet)
        self._spent.extend(self._share.make_room(lease, self.owner))
        return lease

    def _give_back(self, lease: _Lease[L], reply: Reply | None) -> None:
        is_kept = reply is not None and reply.status == "OK"
        if reply is not None and reply.status.isdigit():
            # KServe and MLServer close after a 500 without saying so. Behind a balancer, another socket
            # may lead to a server that does better.
            lease.is_proven = not reply.status.startswith("5")
            is_kept = self._holds_state or (lease.is_proven and not self._must_vet)
        with self._lock:
            if self._closed or not is_kept:
                self._spent.append(lease.link)
                return
            lease.idle_since = monotonic()
            self._idle.append(lease)
            if self._holds_state and len(self._idle) > 1:
                # Behind a balancer, only the first socket is known to lead to the server that has the state.
                self._idle = deque(sorted(self._idle, key=lambda each: -each.number))

    def _shut(self) -> None:
        with self._lock:
            self._closed = True
            self._spent.extend(lease.link for lease in self._idle)
            self._idle.clear()

    def _take_spent(self) -> Iterator[L]:
        with contextlib.suppress(IndexError):
            while True:
                yield self._spent.pop()


class _Tries:
    """How many sockets one request may try, and the time limits of their pings and of the request itself."""

    def __init__(self, timeout: float | None, started: float, timeouts: Timeouts | None) -> None:
        self._deadline = inf if timeout is None else started + timeout
        self._refusals = 0
        # The last ping has the message's own limits. Those before it must not add much to these.
        least = min(timeouts.connect or inf, timeouts.read or inf) if timeouts else inf
        self._pings = [each for each in PING_PATIENCE if each == inf or 4 * each <= least]
        self._patience = list(self._pings)

    def time_left(self, most: float = inf) -> float | None:
        left = min(most, self._deadline - monotonic())
        return None if left == inf else max(left, SHORTEST_WAIT)

    def for_ping(self) -> float | None:
        return self.time_left(self._patience.pop(0))

    def ending(self, failed: Reply) -> Reply | None:
        """The request's reply after a refusal or a failed ping. None if another socket is worth a try."""
        if failed.is_unsent:
            self._refusals, self._patience = self._refusals + 1, list(self._pings)
            return None if self._refusals < MAX_REFUSALS else failed
        if self._patience and failed.status not in _NO_USE_TRYING_ANOTHER and monotonic() < self._deadline:
            return None
        return replace(failed, is_unsent=failed.status not in (BAD_TLS, TIMED_OUT))


def _timeouts_of(message: HttpMessage | Streamed) -> Timeouts | None:
    return _timeouts_of(message.request) if isinstance(message, Streamed) else message.timeouts


def _once(sent: Sent) -> Sent:
    """A request is written again after a refusal, or by an auth flow, and the caller hears only of the first time."""
    waiting = [sent]
    return lambda: waiting and waiting.pop()()


class PooledConnection(_Sockets[Link]):
    is_torn = False  # each call has a socket to itself

    def call(
        self,
        message: Any,
        headers: Headers,
        timeout: float | None,
        offer: Callable[[Cancel], None] | None = None,
        sent: Sent | None = None,
    ) -> Reply:
        hold = Hold()
        if offer is not None:
            offer(hold.cancel)
        return self._run(message, headers, timeout, hold, sent and _once(sent))

    def start(
        self,
        message: Any,
        headers: Headers,
        timeout: float | None,
        done: Callable[[Reply], None],
        sent: Sent | None = None,
    ) -> Cancel:
        hold = Hold()

        def run() -> None:
            try:
                reply = self._run(message, headers, timeout, hold, sent and _once(sent))
            except Exception as error:
                reply = Reply("", raised=error)
            done(reply)

        elastic_pool.run(run)
        return hold.cancel

    def close(self) -> None:
        self._shut()
        self._close_spent()

    def _run(self, message: Any, headers: Headers, timeout: float | None, hold: Hold, sent: Sent | None) -> Reply:
        tries, started = None, monotonic()
        while True:
            lease, pong, reply = self._lease(), None, None
            try:
                if self._spent:
                    self._close_spent()
                if not lease.is_proven:
                    tries = tries or _Tries(timeout, started, _timeouts_of(message))
                    pong = lease.link.exchange(self._ping_for(message), headers, tries.for_ping(), hold, None)
                    if not lease.link.is_alive():
                        lease.link.close()
                if pong is None or pong.status not in _NO_SERVER:
                    lease.is_proven = True
                    reply = lease.link.exchange(message, headers, tries.time_left() if tries else timeout, hold, sent)
                    if not reply.is_unsent:
                        return reply
            finally:
                self._give_back(lease, None if hold.cancelled else reply)
                if self._spent:
                    self._close_spent()
            tries = tries or _Tries(timeout, started, _timeouts_of(message))
            failed = reply or pong
            assert failed is not None
            if ending := failed if hold.cancelled else tries.ending(failed):
                return ending

    def _close_spent(self) -> None:
        for link in self._take_spent():
            link.close()


class AsyncPooledConnection(_Sockets[AsyncLink]):
    def __init__(
        self,
        route: Route,
        settings: HttpSettings,
        new_link: Callable[[], AsyncLink],
        share: Share,
        limit: asyncio.Semaphore | None = None,
    ) -> None:
        self.owner = asyncio.get_running_loop()
        super().__init__(route, settings, new_link, share)
        self._limit = limit

    async def call(self, message: Any, headers: Headers, timeout: float | None, sent: Sent | None = None) -> Reply:
        if self._limit is None:
            return await self._run(message, headers, timeout, sent and _once(sent))
        async with self._limit:
            return await self._run(message, headers, timeout, sent and _once(sent))

    async def close(self) -> None:
        self._shut()
        await self._close_spent()

    async def _run(self, message: Any, headers: Headers, timeout: float | None, sent: Sent | None) -> Reply:
        tries, started = None, monotonic()
        while True:
            lease, pong, reply = self._lease(), None, None
            try:
                if self._spent and not lease.idle_since:  # it is new
                    await self._close_spent()
                    await asyncio.sleep(0)  # the loop frees their descriptors in its next turn
                if not lease.is_proven:
                    tries = tries or _Tries(timeout, started, _timeouts_of(message))
                    pong = await lease.link.exchange(self._ping_for(message), headers, tries.for_ping(), None)
                    if not lease.link.is_alive():
                        await lease.link.close()
                if pong is None or pong.status not in _NO_SERVER:
                    lease.is_proven = True
                    reply = await lease.link.exchange(message, headers, tries.time_left() if tries else timeout, sent)
                    if not reply.is_unsent:
                        return reply
            finally:
                self._give_back(lease, reply)
                if self._spent:
                    await self._close_spent()
            tries = tries or _Tries(timeout, started, _timeouts_of(message))
            failed = reply or pong
            assert failed is not None
            if ending := tries.ending(failed):
                return ending

    async def _close_spent(self) -> None:
        for link in self._take_spent():
            await link.close()
