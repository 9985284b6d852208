"""The background work for one target: ticks, probes and closing connections.

Its thread starts with the first call, sleeps while no calls are made, and ends once every client is
closed. A probe can hang, so each gets a short-lived thread of its own.
"""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from .. import _forks
from .._core.cluster import TICK
from .._core.effects import Probe
from .._core.probing import PROBE_TIMEOUT
from .._core.state import Node
from .._core.terms import ProbeResult, Route
from .._threads import start_thread
from .._transport.base import Connection, Headers, Reply
from .loop_pool import LoopPool
from .pool import Slot

if TYPE_CHECKING:
    from .cluster_runtime import ClusterRuntime

_log = logging.getLogger("resilient_infer")

ASK_TIMEOUT = 5.0  # longer than a probe's, since a call fails for want of the answer
LOOP_SLACK = 0.25  # a probe that ends later than this was held up by its event loop, and proves nothing


class Monitor:
    def __init__(self, runtime: ClusterRuntime) -> None:
        self._runtime = runtime
        self._inbox: queue.SimpleQueue[Connection | None] = queue.SimpleQueue()  # connections to close; None just wakes
        self._lock = threading.Lock()
        self._running = False
        self._probes: set[threading.Thread] = set()
        self._stopping = False

    @property
    def is_running(self) -> bool:
        return self._running

    def attend(self) -> None:
        self._post(None)

    def close_soon(self, connection: Connection) -> None:
        # Closing waits for the transport's callbacks, so it cannot be done from one.
        self._post(connection)

    def client_left(self) -> None:
        """Takes no lock, so a finaliser may call it."""
        if self._running:
            self._inbox.put(None)

    def _post(self, item: Connection | None) -> None:
        with self._lock:
            is_starting = not self._running and not self._stopping
            if is_starting:
                self._inbox, self._running = queue.SimpleQueue(), True  # gevent may have replaced the class since
            self._inbox.put(item)
        if is_starting and start_thread("monitor", self._run) is None:
            self._running = False
            self._runtime.decide(self._runtime.cluster.left_unattended)

    def _run(self) -> None:
        runtime = self._runtime
        while True:
            active = not self._stopping and runtime.decide(runtime.cluster.tick)
            runtime.event_log.catch_up(monotonic(), is_last_chance=not active)
            unused = not active and not runtime.clients
            if not active and runtime.transport.wire.hides_drain:
                runtime.disconnect(but=runtime.decide(lambda now: runtime.cluster.roster.kept_route()))
            if unused:
                runtime.disconnect()
                runtime.probe_headers = tuple
                runtime.lookups.stop()
                with self._lock:
                    if self._inbox.empty():
                        self._running = False
                        return
            try:
                item = self._inbox.get(timeout=TICK if active else None)
                while True:
                    if item is not None:
                        self._close(item)
                    item = self._inbox.get_nowait()
            except queue.Empty:
                pass

    def _close(self, connection: Connection) -> None:
        if self._runtime.is_inherited:
            raise _forks.InheritedError
        with _forks.held_off():
            connection.close()

    def probe(self, probe: Probe) -> None:
        self._probes = {thread for thread in self._probes if thread.is_alive()}
        thread = start_thread("probe", self._probe, probe)
        if thread is None:
            self._runtime.decide(self._runtime.cluster.probed, probe, None)
        else:
            self._probes.add(thread)

    def _probe(self, probe: Probe) -> None:
        runtime, result = self._runtime, None
        try:
            with _forks.held_off():
                result = self._ask(probe)
        except Exception:
            _log.debug("%s: could not probe %s", runtime.target.label, probe.node.address, exc_info=True)
        runtime.decide(runtime.cluster.probed, probe, result)

    def _ask(self, probe: Probe) -> ProbeResult:
        runtime = self._runtime
        try:
            headers = runtime.headers_for_probe()
        except Exception:  # even a refusal shows that the replica is there
            _log.debug("%s: the plugin raised for a probe", runtime.target.label, exc_info=True)
            headers = runtime.host_header
        model = None if probe.standing is None else (probe.standing.model.name, probe.standing.model.version)

        node = probe.node
        if runtime.transport.wire.hides_drain:
            with contextlib.closing(runtime.transport.connect(node.route)) as fresh:
                send = partial(fresh.call, headers=headers, timeout=PROBE_TIMEOUT)
                return runtime.protocol.probe(send, model, probe.identify)
        like = runtime.slot_in_use(node.route) if node.is_fronted else None
        if like is None and node.replaces is not None:
            like = runtime.slot_in_use(node.replaces)
        return runtime.protocol.probe(partial(self._send, node.route, like, headers), model, probe.identify)

    def ask(self, route: Route, like: Slot[Any] | None, headers: Headers, message: object) -> Reply:
        """Sends a probe that a call needs at once, and blocks for its reply."""
        with _forks.held_off():
            return self._send(route, like, headers, message, ASK_TIMEOUT)

    def _send(
        self, route: Route, like: Slot[Any] | None, headers: Headers, message: object, timeout: float = PROBE_TIMEOUT
    ) -> Reply:
        """Over the route's connection in the same pool as `like`, and of the same kind."""
        user, pool = object(), self._runtime.pool if like is None else like.pool

        async def on_the_loop() -> Reply:
            assert isinstance(pool, LoopPool)
            slot = pool.acquire(user, route)
            try:
                return await slot.connection.call(message, headers, timeout)
            finally:
                pool.release(user, slot)

        if isinstance(pool, LoopPool):
            return pool.run_from_thread(on_the_loop, timeout + LOOP_SLACK)
        slot = self._runtime.pool.acquire(user, route, expendable=like is not None and like.key[1])
        try:
            return slot.connection.call(message, headers, timeout)
        finally:
            self._runtime.pool.release(user, slot)

    def restore(self, node: Node) -> None:
        from .dispatch import restore  # it makes calls, so it sits above this module

        start_thread("restore", restore, self._runtime, node)

    def stop(self, deadline: float) -> None:
        """At exit: start nothing more, and let the probes that are under way end."""
        self._stopping = True
        for thread in list(self._probes):
            thread.join(max(0.0, deadline - monotonic()))
