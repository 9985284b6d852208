"""Keeps idle sockets within a target's share of the file descriptors.

The core limits the sockets that are in use. But when load moves from one server to another, those that it leaves behind
stay open too, so each new socket beyond the share takes the place of an idle one.
"""

from __future__ import annotations

from typing import Any, Protocol
from weakref import WeakSet, WeakValueDictionary


class Pool(Protocol):
    @property
    def owner(self) -> object:
        """The event loop that alone may close its sockets, or None if any thread may."""

    @property
    def spare(self) -> int:
        """How many idle sockets it could do without."""

    def give_up_one(self) -> list[Any]:
        """The link that has been idle longest, if there still is one."""


class Share:
    """Of all the pools of one transport. Threads may race, at the cost of a socket too many or too few."""

    def __init__(self, most: float) -> None:
        self._most = most
        self._pools: WeakValueDictionary[int, Pool] = WeakValueDictionary()
        self._leases: WeakSet[object] = WeakSet()  # each lasts for as long as its socket is in use or idle

    def join(self, pool: Pool) -> None:
        self._pools[id(pool)] = pool

    def make_room(self, lease: object, owner: object) -> list[Any]:
        """Counts a new lease, and returns the links to close before its socket is opened."""
        self._leases.add(lease)
        if len(self._leases) <= self._most:
            return []
        pools = [pool for each in self._pools.valuerefs() if (pool := each()) is not None and pool.owner is owner]
        return max(pools, key=lambda pool: pool.spare).give_up_one()
