"""What is learnt about a target belongs to the process, so a client made for each request loses nothing."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Hashable

from .. import _forks, _telemetry
from .._core.endpoints import Attempt
from .._protocols.base import ServerProtocol
from .._records import Replica
from .._transport.base import Transport
from ..discovery._target import Target
from .cluster_runtime import ClusterRuntime

# A target without clients keeps no thread or socket. What was learnt about it is kept this long.
REMEMBER_FOR = 600.0
MAX_REMEMBERED = 64  # a new credentials object for each client makes a new target each time
FORK_GRACE = 0.05  # most losing attempts end within this, which saves an old Triton a cancel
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
        unused.sort(key=lambda key: self._runtimes[key].cluster.usage.ended_at, reverse=True)
        for rank, key in enumerate(unused):
            if rank >= MAX_REMEMBERED or time.monotonic() - self._runtimes[key].cluster.usage.ended_at > REMEMBER_FOR:
                del self._runtimes[key]

    def runtimes(self) -> list[ClusterRuntime]:
        return list(self._runtimes.values())


current = Registry()


def _after_fork_in_child() -> None:
    # The parent's locks may be held, and closing its connections, even by collecting them, would break them.
    global current
    _forks.keep_for_good(current)
    for runtime in current.runtimes():
        runtime.is_inherited = True
    current = Registry()


def _clusters() -> list[tuple[str, tuple[Replica, ...]]]:
    return [
        (runtime.target.label, runtime.decide(runtime.cluster.snapshot))
        for runtime in current.runtimes()
        if runtime.clients
    ]


def _end_losers() -> None:
    """Before a fork, since a gRPC call that is under way can crash the child."""
    _forks.pause_while(_losers, FORK_GRACE)
    for runtime, attempt in _losers():
        if not attempt.spared_for:  # or a cancel would do harm, and the fork has to wait
            runtime.abort(attempt)
    _forks.pause_while(_losers, _forks.MAX_PAUSE)


def _losers() -> list[tuple[ClusterRuntime, Attempt]]:
    """The gRPC attempts of threads that have outlived their calls."""
    return [
        (runtime, attempt)
        for runtime in current.runtimes()
        if runtime.cluster.wire.cancel_stops_work
        for attempt, call in runtime.started.copy().items()
        if call.ending is not None
    ]


def _at_exit() -> None:
    deadline = time.monotonic() + EXIT_GRACE
    for runtime in current.runtimes():
        runtime.stop(deadline)
        runtime.catch_up_logs(is_last_chance=True)
    _forks.pause_while(_losers, deadline - time.monotonic())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
_forks.before_fork.append(_end_losers)
atexit.register(_at_exit)
_telemetry.clusters = _clusters
