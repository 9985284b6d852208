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
from .cluster_runtime import ClusterRuntime

# A target without clients keeps no thread or socket. What was learnt about it is kept this long.
REMEMBER_FOR = 600.0
MAX_REMEMBERED = 64  # a new credentials object for each client makes a new target each time
EXIT_GRACE = 1.0  # for losing attempts to finish, since exiting cancels them


class Registry:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._runtimes: dict[Hashable, ClusterRuntime] = {}

    def attach(
        self, client: object, target: Target, transport: Transport, protocol: ServerProtocol, host: str | None = None
    ) -> ClusterRuntime:
        key = (target, transport.identity, type(protocol), host)
        with self.lock:
            runtime = self._runtimes.get(key)
            if runtime is None:
                self._forget_unused()
                runtime = self._runtimes[key] = ClusterRuntime(target, transport, protocol, host)
            runtime.clients.add(client)
        return runtime

    def _forget_unused(self) -> None:
        unused = [
            key for key, runtime in self._runtimes.items() if not runtime.clients and not runtime.monitor.is_running
        ]
        unused.sort(key=lambda key: self._runtimes[key].cluster.used_at, reverse=True)
        for rank, key in enumerate(unused):
            if rank >= MAX_REMEMBERED or time.monotonic() - self._runtimes[key].cluster.used_at > REMEMBER_FOR:
                del self._runtimes[key]

    def runtimes(self) -> list[ClusterRuntime]:
        return list(self._runtimes.values())


current = Registry()


def _after_fork_in_child() -> None:
    # The parent's locks may be held, and closing its connections, even by collecting them, would break them.
    global current
    _forks.keep_for_good(current)
    for runtime in current.runtimes():
        runtime.disown()
    current = Registry()


def _clusters() -> list[tuple[str, tuple[Replica, ...]]]:
    return [
        (runtime.target.label, runtime.decide(runtime.cluster.snapshot))
        for runtime in current.runtimes()
        if runtime.clients
    ]


def _losers_run_on() -> bool:
    return any(runtime.cluster.abandoned and runtime.cluster.wire.cancel_stops_work for runtime in current.runtimes())


def _at_exit() -> None:
    deadline = time.monotonic() + EXIT_GRACE
    for runtime in current.runtimes():
        runtime.monitor.stop(deadline)
        runtime.event_log.catch_up(deadline, is_last_chance=True)
    while time.monotonic() < deadline and _losers_run_on():
        time.sleep(0.01)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
_forks.unfinished.append(_losers_run_on)
atexit.register(_at_exit)
_telemetry.clusters = _clusters
