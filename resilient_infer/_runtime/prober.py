"""Sends the probes that the core asks for. A probe can hang, so each gets a short-lived thread of its own."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from .. import _forks
from .._core.effects import Probe
from .._core.probing import PROBE_TIMEOUT
from .._core.terms import ProbeResult, Route
from .._protocols.base import ServerProtocol
from .._threads import start_thread
from .._transport import descriptors
from .._transport.base import Headers, Reply
from .connections import Connections
from .diagnosis import Diagnosis
from .loop_pool import LoopPool
from .pool import Slot

_log = logging.getLogger("resilient_infer")

ASK_TIMEOUT = 5.0  # longer than a probe's, since a call fails for want of the answer
LOOP_SLACK = 0.25  # a probe that ends later than this was held up by its event loop, and proves nothing


class Prober:
    def __init__(
        self,
        label: str,
        protocol: ServerProtocol,
        connections: Connections,
        diagnosis: Diagnosis,
        report: Callable[[Probe, ProbeResult | None], object],
    ) -> None:
        """`report` is given None for a probe that could not be sent."""
        self._label, self._protocol, self._connections, self._report = label, protocol, connections, report
        self._diagnosis = diagnosis
        self._threads: set[threading.Thread] = set()

    def start(self, probe: Probe, headers: Callable[[], Headers], fallback: Headers) -> None:
        """`fallback` is sent if `headers`, which runs the caller's plugin, raises."""
        self._threads = {thread for thread in self._threads if thread.is_alive()}
        thread = start_thread("probe", self._run, probe, headers, fallback)
        if thread is None:
            self._report(probe, None)
        else:
            self._threads.add(thread)

    def join(self, deadline: float) -> None:
        for thread in list(self._threads):
            thread.join(max(0.0, deadline - monotonic()))

    def _run(self, probe: Probe, get_headers: Callable[[], Headers], fallback: Headers) -> None:
        result = None
        try:
            headers = get_headers()
        except Exception:  # even a refusal shows that the replica is there
            _log.debug("%s: the plugin raised for a probe", self._label, exc_info=True)
            headers = fallback
        try:
            with _forks.held_off():
                result = self._probe(probe, headers)
        except Exception:
            _log.debug("%s: could not probe %s", self._label, probe.connection.route.address, exc_info=True)
        # Neither of these says that the server is away, so calls must not wait for it.
        failure, route = result and result.reply, probe.connection.route
        if isinstance(failure, Reply) and (
            descriptors.ran_out(failure) or self._diagnosis.is_wrong_port(route, failure)
        ):
            result = None
            if not self._connections.transport.wire.pools_sockets:  # a channel would repeat the error as it backs off
                self._connections.disconnect(probe.connection.route)
        self._report(probe, result)

    def _probe(self, probe: Probe, headers: Headers) -> ProbeResult:
        route, connections = probe.connection.route, self._connections
        model = None if probe.candidate is None else (probe.candidate.model.name, probe.candidate.model.version)
        if probe.is_fresh:
            with contextlib.closing(connections.transport.connect(route)) as fresh:
                send = partial(fresh.call, headers=headers, timeout=PROBE_TIMEOUT)
                return self._protocol.probe(send, model, probe.identify)
        like = None if probe.like is None else connections.slot_in_use(probe.like)
        return self._protocol.probe(partial(self._send, route, like, headers), model, probe.identify)

    def ask(
        self, route: Route, like: Slot[Any] | None, headers: Headers, message: object, timeout: float = ASK_TIMEOUT
    ) -> Reply:
        """Sends a probe that a call needs at once, and blocks for its reply."""
        with _forks.held_off():
            return self._send(route, like, headers, message, timeout)

    def _send(
        self, route: Route, like: Slot[Any] | None, headers: Headers, message: object, timeout: float = PROBE_TIMEOUT
    ) -> Reply:
        """Over the route's connection in the same pool as `like`, since another may lead to another server."""
        if like is not None and isinstance(pool := like.pool, LoopPool):

            async def on_the_loop() -> Reply:
                with pool.using(route) as connection:
                    return await connection.call(message, headers, timeout)

            return pool.run_from_thread(on_the_loop, timeout + LOOP_SLACK)
        with self._connections.pool.using(route) as connection:
            return connection.call(message, headers, timeout)
