"""All the connections to one target: a pool for threads, and one for each event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from .._core.terms import Route
from .._transport.base import Connection, Transport
from .loop_pool import LoopPool
from .pool import Pool, Slot


class Connections:
    def __init__(self, transport: Transport, close_soon: Callable[[Connection], None]) -> None:
        self.transport = transport
        self.pool = Pool(transport.connect, close_soon)
        self._loop_pools: dict[asyncio.AbstractEventLoop, LoopPool] = {}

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

    def pools(self) -> list[Pool[Any]]:
        return [self.pool, *self._loop_pools.copy().values()]

    def slot_in_use(self, route: Route) -> Slot[Any] | None:
        """Each pool has its own connection for a route, and only the one that calls use tells of their server."""
        pools = [pool for pool in self.pools() if not isinstance(pool, LoopPool) or pool.loop.is_running()]
        slots = [slot for pool in pools for slot in pool.slots(route)]
        return max(slots, key=lambda slot: (bool(slot.users), slot.used_at), default=None)

    def disconnect(self, route: Route | None = None, *, but: Sequence[Route] = ()) -> None:
        for pool in self.pools():
            pool.replace(route, but=but)
