"""What is learnt about a target belongs to the process, so a client made for each request loses nothing."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Hashable

from .. import _forks, _telemetry
from .._protocols.base import ServerProtocol
from .._records import Replica
from .._transport.base import Transport
from ..discovery._target import Target
from .hub import Hub

# A target without clients keeps no thread or socket. What was learnt about it is kept this long.
REMEMBER_FOR = 600.0
MAX_REMEMBERED = 64  # a new credentials object for each client makes a new target each time
EXIT_GRACE = 1.0  # for losing attempts to finish, since exiting cancels them


class Registry:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._hubs: dict[Hashable, Hub] = {}

    def attach(self, client: object, target: Target, transport: Transport, protocol: ServerProtocol) -> Hub:
        key = (target, transport.identity, type(protocol))
        with self.lock:
            hub = self._hubs.get(key)
            if hub is None:
                self._forget_unused()
                hub = self._hubs[key] = Hub(target, transport, protocol)
            hub.clients.add(client)
        return hub

    def _forget_unused(self) -> None:
        unused = [key for key, hub in self._hubs.items() if not hub.clients and not hub.monitor.is_running]
        unused.sort(key=lambda key: self._hubs[key].cluster.used_at, reverse=True)
        for rank, key in enumerate(unused):
            if rank >= MAX_REMEMBERED or time.monotonic() - self._hubs[key].cluster.used_at > REMEMBER_FOR:
                del self._hubs[key]

    def hubs(self) -> list[Hub]:
        return list(self._hubs.values())


current = Registry()


def _after_fork_in_child() -> None:
    # The parent's locks may be held, and closing its connections, even by collecting them, would break them.
    global current
    _forks.keep_for_good(current)
    for hub in current.hubs():
        hub.disown()
    current = Registry()


def _clusters() -> list[tuple[str, tuple[Replica, ...]]]:
    return [(hub.target.label, hub.decide(hub.cluster.snapshot)) for hub in current.hubs() if hub.clients]


def _losers_run_on() -> bool:
    return any(hub.cluster.abandoned and hub.cluster.wire.cancel_stops_work for hub in current.hubs())


def _at_exit() -> None:
    deadline = time.monotonic() + EXIT_GRACE
    for hub in current.hubs():
        hub.monitor.stop(deadline)
        hub.journal.catch_up(deadline, is_last_chance=True)
    while time.monotonic() < deadline and _losers_run_on():
        time.sleep(0.01)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
_forks.unfinished.append(_losers_run_on)
atexit.register(_at_exit)
_telemetry.clusters = _clusters
