"""One target in one process: the core's state, the lock that guards it, and the parts that carry out its effects."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from random import Random
from time import monotonic
from typing import Any, TypeVar

from .. import _telemetry
from .._core.call import Call
from .._core.cluster import Cluster
from .._core.effects import Abort, CountFailure, Disconnect, Effect, LookUp, Probe, StartTicks, Wake
from .._core.endpoints import Attempt, Connection
from .._core.one_address import membership_for
from .._core.parts import Part
from .._core.terms import Listing, Route
from .._forks import InheritedError
from .._protocols.base import ServerProtocol
from .._transport.base import Headers, Transport
from .._triton.core.state import TritonState
from ..discovery._target import Target
from ..events import _publish
from .connections import Connections
from .diagnosis import Diagnosis
from .event_log import EventLog
from .failure_log import FailureLog
from .lookups import Lookups
from .monitor import Monitor
from .prober import Prober

T = TypeVar("T")


class ClusterRuntime:
    is_inherited = False  # in the child of a fork, where its lock may be held and its calls are the parent's
    restore: Callable[[Connection], object]  # set with the first plan, before which no replica can be owed anything

    def __init__(self, target: Target, transport: Transport, protocol: ServerProtocol, host: str | None) -> None:
        self.target, self.transport, self.protocol = target, transport, protocol
        self.host = host
        self._host_header: Headers = () if host is None else (("host", host),)
        targets = target.parts or (target,)
        parts = [
            Part(each.label, each.addresses, each.interval, membership_for(each.front, each.addresses))
            for each in targets
        ]
        self.cluster = Cluster(target.label, parts, transport.wire, Random())
        self.triton = TritonState(self.cluster)
        self.clients: set[object] = set()  # a token for each open client
        self.started: dict[Attempt, Call] = {}  # the attempts of threads that no thread waits inside
        self.probe_headers: Callable[[], Headers] = tuple
        self.event_log, self._failure_log = EventLog(target.label), FailureLog(target.label)
        self.monitor = Monitor(target.label, self)
        self.connections = Connections(transport, self.monitor.close_soon)
        has_answered = partial(self.decide, lambda now: self.cluster.membership.has_answered)
        self.diagnosis = Diagnosis(target, transport, protocol, has_answered)
        self.prober = Prober(
            target.label, protocol, self.connections, self.diagnosis, partial(self.decide, self.triton.probed)
        )
        self.lookups = [
            Lookups(
                each,
                partial(self.decide, self.cluster.snapshot),
                partial(self._looked_up, priority),
                partial(self.decide, self.cluster.listing_confirmed, priority),
            )
            for priority, each in enumerate(targets)
        ]
        self._lock = threading.Lock()

    def decide(self, decision: Callable[..., T], *args: Any) -> T:
        """Run `decision(*args, now)` under the lock, and then carry out what it asked for."""
        if self.is_inherited:
            raise InheritedError
        pending = self.cluster.effects
        with self._lock:
            result = decision(*args, monotonic())
            if not pending:
                return result
            effects = pending.copy()
            pending.clear()
        self._carry_out_all(effects)
        return result

    def abort(self, attempt: Attempt) -> None:
        """End an attempt that the core would let run on."""
        self.decide(self.cluster.abort, attempt)

    def headers_for_probe(self) -> Headers:
        """They name this runtime's service, whichever Host the client's own headers or its plugin give."""
        others = (each for each in self.probe_headers() if self.host is None or each[0].lower() != "host")
        return (*others, *self._host_header)

    def _looked_up(self, priority: int, listing: Listing) -> None:
        failure = self.transport.unreachable(listing.problem) if listing.problem else None
        self.decide(self.cluster.looked_up, priority, listing, failure)

    def _carry_out_all(self, effects: list[Effect]) -> None:
        interruption = None
        for effect in effects:
            try:
                self._carry_out(effect)
            except BaseException as error:  # such as Ctrl-C in a hook. Other calls depend on the rest
                interruption = interruption or error
        if interruption is not None:
            raise interruption

    def _carry_out(self, effect: Effect) -> None:
        if isinstance(effect, Wake):
            if (runner := effect.call.owner) is not None:
                runner.wake()
        elif isinstance(effect, Abort):
            if (watch := effect.attempt.watch) is not None:  # the transport may never report it
                watch.ended(effect.attempt, None, None)
            # A driver that has not set the handle yet looks at `aborted` once it has.
            if (abort := effect.attempt.handle) is not None:
                abort()
        elif isinstance(effect, Disconnect):
            self.connections.disconnect(effect.route)
        elif isinstance(effect, StartTicks):
            self.monitor.attend()
        elif isinstance(effect, Probe):
            self.prober.start(effect, self.headers_for_probe, self._host_header)
        elif isinstance(effect, LookUp):
            self.lookups[effect.priority].refresh()
        elif isinstance(effect, CountFailure):
            self._failure_log.add(effect, monotonic())
        else:
            self.event_log.write(effect, monotonic())
            _telemetry.count(effect)
            _publish(effect)

    # For the monitor

    @property
    def next_tick_in(self) -> float:
        return self.cluster.next_tick_in

    def tick(self) -> bool:
        is_active = self.decide(self.cluster.tick)
        for connection in self.decide(self.triton.tick):
            self.restore(connection)
        self.catch_up_logs(is_last_chance=not is_active)
        if not is_active and self.transport.wire.hides_drain:  # idle sockets would keep a stopping server waiting
            self.connections.disconnect(but=self.decide(self._kept_routes))
        return is_active

    def _kept_routes(self, now: float) -> list[Route]:
        """The connections that must stay open, since a new one could reach a server that lacks our state."""
        return [each.route for each in self.cluster.membership.all_dedicated if self.triton.depends_on(each)]

    def catch_up_logs(self, *, is_last_chance: bool) -> None:
        for log in (self.event_log, self._failure_log):
            log.catch_up(monotonic(), is_last_chance=is_last_chance)

    def release(self) -> None:
        self.connections.disconnect()
        self.probe_headers = tuple
        for each in self.lookups:
            each.stop()

    def left_unattended(self) -> None:
        self.decide(self.cluster.ticks_failed)

    def stop(self, deadline: float) -> None:
        """At exit: start nothing more, and let the probes that are under way end."""
        self.monitor.stop()
        self.prober.join(deadline)
