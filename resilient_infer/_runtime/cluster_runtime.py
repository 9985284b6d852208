"""One target in one process: the core's state, the lock that guards it, and the connections."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from random import Random
from time import monotonic
from typing import Any, TypeVar

from .. import _telemetry
from .._core.cluster import Cluster
from .._core.effects import Abort, Assist, Attend, Disconnect, Effect, LookUp, Probe, Restore, Wake
from .._core.terms import Route
from .._forks import InheritedError
from .._protocols.base import ServerProtocol
from .._transport.base import Headers, Transport
from ..discovery._target import Target
from ..events import _publish
from .event_log import EventLog
from .lookups import Lookups
from .loop_pool import LoopPool
from .monitor import Monitor
from .pool import Pool, Slot

T = TypeVar("T")


class ClusterRuntime:
    is_inherited = False

    def __init__(self, target: Target, transport: Transport, protocol: ServerProtocol, host: str | None) -> None:
        self.target, self.transport, self.protocol = target, transport, protocol
        self.host = host
        self.host_header: Headers = () if host is None else (("host", host),)
        self.cluster = Cluster(target.label, target.addresses, transport.wire, Random(), target.front, target.interval)
        self.clients: set[object] = set()  # a token for each open client
        self.probe_headers: Callable[[], Headers] = tuple
        self.event_log = EventLog(target.label)
        self.monitor = Monitor(self)
        self.lookups = Lookups(self)
        self.pool = Pool(transport.connect, self.monitor.close_soon)
        self._loop_pools: dict[asyncio.AbstractEventLoop, LoopPool] = {}
        self._lock = threading.Lock()

    def decide(self, decision: Callable[..., T], *args: Any) -> T:
        """Run `decision(*args, now)` under the lock, and then carry out what it asked for."""
        pending = self.cluster.effects
        with self._lock:
            result = decision(*args, monotonic())
            if not pending:
                return result
            effects = pending.copy()
            pending.clear()
        self._carry_out_all(effects)
        return result

    def headers_for_probe(self) -> Headers:
        """They name this runtime's service, whichever Host the client's own headers or its plugin give."""
        others = (each for each in self.probe_headers() if self.host is None or each[0].lower() != "host")
        return (*others, *self.host_header)

    def disown(self) -> None:
        """In the child of a fork. Its lock may be held, and its calls and connections are the parent's."""

        def refuse(*_: object) -> None:
            raise InheritedError

        vars(self).update(decide=refuse, is_inherited=True)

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
        elif isinstance(effect, Assist):
            if (runner := effect.call.owner) is not None:
                runner.assist()
        elif isinstance(effect, Abort):
            if (watch := effect.attempt.watch) is not None:  # the transport may never report it
                watch.ended(effect.attempt, None, None)
            # A driver that has not set the handle yet looks at `aborted` once it has.
            if (abort := effect.attempt.handle) is not None:
                abort()
        elif isinstance(effect, Disconnect):
            self.disconnect(effect.route)
        elif isinstance(effect, Attend):
            self.monitor.attend()
        elif isinstance(effect, Probe):
            self.monitor.probe(effect)
        elif isinstance(effect, Restore):
            self.monitor.restore(effect.node)
        elif isinstance(effect, LookUp):
            self.lookups.refresh()
        else:
            self.event_log.write(effect, monotonic())
            _telemetry.count(effect)
            _publish(effect)

    def loop_pool(self) -> LoopPool:
        loop = asyncio.get_running_loop()
        pool = self._loop_pools.get(loop)
        if pool is None:
            for other in list(self._loop_pools):
                if other.is_closed():
                    self._forget_loop(other)
            pool = self._loop_pools[loop] = LoopPool(self.transport, self._forget_loop)
        return pool

    def _forget_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop_pools.pop(loop, None)

    def _pools(self) -> list[Pool[Any]]:
        return [self.pool, *self._loop_pools.copy().values()]

    def slot_in_use(self, route: Route) -> Slot[Any] | None:
        """Each pool has its own connection for a lane, and only the one that calls use tells of their server."""
        pools = [pool for pool in self._pools() if not isinstance(pool, LoopPool) or pool.loop.is_running()]
        slots = [slot for pool in pools for slot in pool.slots(route)]
        return max(slots, key=lambda slot: (bool(slot.users), slot.used_at), default=None)

    def disconnect(self, route: Route | None = None, *, but: Route | None = None) -> None:
        for pool in self._pools():
            pool.replace(route, but=but)
