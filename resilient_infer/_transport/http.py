"""The HTTP transport of the drop-ins and the native client.

A connection is a pool (`http_pool`) of links to one server (`http_origin`). A link (`http_sync`, `http_async`) has one
socket, and only moves bytes. What they mean is known to the socket's protocols (`http_stack`), which do no I/O, and so
serve threads and asyncio alike.
"""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import Callable, Hashable
from functools import partial
from weakref import WeakValueDictionary

from .._core.terms import Route, Wire
from .._forks import PerProcess
from .base import AsyncConnection, Reply
from .descriptors import most_sockets
from .http_async import AsyncSocketLink
from .http_origin import Origin
from .http_pool import AsyncLink, AsyncPooledConnection, Link, PooledConnection
from .http_share import Share
from .http_sync import SocketLink
from .http_terms import (
    BAD_TLS as BAD_TLS,
    BROKEN as BROKEN,
    NOT_CONNECTED as NOT_CONNECTED,
    TIMED_OUT as TIMED_OUT,
    HttpMessage as HttpMessage,
    HttpSettings as HttpSettings,
)

MOST_SOCKETS_EACH = 1000  # to one address; enough to fill a large dynamic batcher, and what OpenAI's SDK allows


class HttpTransport:
    writes_hold_caller = cancels_on_own_socket = starts_thread_when_idle = False

    def __init__(self, settings: HttpSettings, tls: Callable[[], ssl.SSLContext] | None) -> None:
        """`tls` is called for each new socket, so that certificates can rotate."""
        self.settings, self.tls = settings, tls
        self.wire = Wire(
            cancel_stops_work=False,
            hides_drain=True,
            pools_sockets=True,
            most_sockets=most_sockets(),
            most_sockets_each=max(MOST_SOCKETS_EACH, settings.max_connections),
        )
        self._share = PerProcess(partial(Share, self.wire.most_sockets))
        self.is_proxied = settings.proxy is not None
        self._limits: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    @property
    def identity(self) -> Hashable:
        return self.settings, self.tls is not None, self.wire

    def connect(self, route: Route) -> PooledConnection:
        origin = Origin(route.address, self.settings, self.tls)
        return PooledConnection(route, self.settings, partial(self._new_link, origin), self._share())

    def connect_async(self, route: Route) -> AsyncConnection:
        origin, limit = Origin(route.address, self.settings, self.tls), None
        if most := self.settings.max_connections:
            limit = self._limits.setdefault((asyncio.get_running_loop(), route.address), asyncio.Semaphore(most))
        return AsyncPooledConnection(route, self.settings, partial(self._new_async_link, origin), self._share(), limit)

    def is_direct(self, route: Route) -> bool:
        return not self.is_proxied

    def unreachable(self, message: str) -> Reply:
        return Reply(NOT_CONNECTED, message=message, native=socket.gaierror(socket.EAI_NONAME, message))

    def _new_link(self, origin: Origin) -> Link:
        return SocketLink(origin)

    def _new_async_link(self, origin: Origin) -> AsyncLink:
        return AsyncSocketLink(origin)
