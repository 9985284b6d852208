"""The transport of a target with standbys. Each part has its own, since each may present another name."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from .._core.terms import Route
from .base import AsyncConnection, Connection, Reply, Transport


class FailoverTransport:
    def __init__(self, parts: Sequence[Transport]) -> None:
        self.parts, first = parts, parts[0]
        self.wire = first.wire
        self.writes_hold_caller, self.cancels_on_own_socket = first.writes_hold_caller, first.cancels_on_own_socket
        self.starts_thread_when_idle = first.starts_thread_when_idle

    @property
    def identity(self) -> Hashable:
        return self.wire, *(each.identity for each in self.parts)

    def connect(self, route: Route) -> Connection:
        return self.parts[route.priority].connect(route)

    def connect_async(self, route: Route) -> AsyncConnection:
        return self.parts[route.priority].connect_async(route)

    def is_direct(self, route: Route) -> bool:
        return self.parts[route.priority].is_direct(route)

    def unreachable(self, message: str) -> Reply:
        return self.parts[0].unreachable(message)
