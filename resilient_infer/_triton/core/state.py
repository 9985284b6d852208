"""What this process has set up on a cluster of Tritons, and which endpoints still lack it.

A server that restarts comes up without the models, settings and shared memory that it was given. So the requests that
set them up are kept, and replayed by `plans.restore`. This runs under the cluster's lock.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf

from ..._core.cluster import Cluster
from ..._core.effects import Probe, StartTicks
from ..._core.endpoints import Connection, Endpoint
from ..._core.terms import Finding, ProbeResult
from ..._records import Outcome
from .pins import Pins
from .terms import Operation

# A server that still lacks something this soon after getting it will not be helped by getting it again.
RESTORE_HOLDS = 5.0
RESTORE_PAUSE = 1.0  # between tries, while a server cannot be reached
MAX_SETTINGS = 100  # updates kept for each kind of setting; older ones have long been overwritten
UNLOAD_SETTLES = 5.0  # `unload_model` returns at once, and the model may answer for a little longer

Key = tuple[Operation, str]  # a model is under LOAD, whether it was last loaded or unloaded


@dataclass(frozen=True, slots=True, eq=False)
class Entry:
    requests: tuple[object, ...]
    unloaded_at: float | None = None
    # If its server may lack an index: how often each endpoint had been unreachable when the model was loaded.
    restarts: Mapping[Endpoint, int] | None = None
    losses: Counter[Connection] = field(default_factory=Counter)  # in a row, while it was being restored

    def record(self, connection: Connection, failure: Outcome | None) -> None:
        """`failure` is None if the server got the request."""
        self.losses[connection] = 0 if failure is None else self.losses[connection] + (failure is Outcome.LOST)


@dataclass(slots=True)
class Backlog:
    """What one server has yet to be given."""

    keys: dict[Key, bool] = field(default_factory=dict)  # True: only if it has no version of the model
    given_at: dict[Key, float] = field(default_factory=dict)
    next_try: float = -inf  # infinite while a restore runs


class TritonState:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.pins = Pins()
        self.entries: dict[Key, Entry] = {}
        self.backlogs: dict[Connection, Backlog] = {}
        self.shared_memory_at: Connection | None = None  # set while any region is registered
        self._restarts: dict[Endpoint, int] = {}  # as counted when each was last known to have our settings
        cluster.membership.keep_while(self.depends_on)

    @property
    def holds_state(self) -> bool:
        """Whether calls depend on a model or a region that this process has put on a server."""
        return any(key[0] is not Operation.SETTINGS and each.unloaded_at is None for key, each in self.entries.items())

    def depends_on(self, connection: Connection) -> bool:
        """Whether the connection must stay open, since a new one could reach a server that lacks our state."""
        membership = self.cluster.membership
        if connection in membership.all_dedicated:
            return self.holds_state or bool(self.pins.open)
        is_listed = connection.route.address in membership.listed
        return connection is self.shared_memory_at or (is_listed and self.is_restoring(connection))

    def everyone(self, *, is_change: bool = True) -> list[Connection]:
        """One connection to each server that can be told apart. A change must also reach the standbys that are idle."""
        membership = self.cluster.membership
        parts = membership.parts if is_change else membership.active_parts
        return list(dict.fromkeys(part.connection(address) for part in parts for address in part.addresses))

    def tick(self, now: float) -> list[Connection]:
        """Returns the connections for which `plans.restore` is to be run now."""
        if not self.cluster.is_ticking:
            return []
        self.pins.expire(now)
        if self._restarts:
            self._find_restarts()
        known = self.cluster.membership.connections
        self.backlogs = {each: backlog for each, backlog in self.backlogs.items() if known.get(each.route) is each}
        due = [
            connection
            for connection, backlog in self.backlogs.items()
            if backlog.keys and now >= backlog.next_try and connection.breaker.state(now) != "out"
        ]
        for connection in due:
            self.backlogs[connection].next_try = inf
        return due

    def probed(self, probe: Probe, result: ProbeResult | None, now: float) -> None:
        """Passes a probe's result on to the cluster. A model that we are about to load again is not missing."""
        if result is not None and result.finding is Finding.MISSING and self.is_restoring(probe.connection):
            result = replace(result, finding=Finding.NOT_READY)
        self.cluster.probed(probe, result, now)

    # Models

    def add_model(
        self, name: str, request: object, *, unloaded_at: float | None = None, may_lack_index: bool = False
    ) -> Entry | None:
        """Returns what it replaces, for `take_back`."""
        restarts = (
            {each.endpoint: each.endpoint.times_unreachable for each in self.everyone()} if may_lack_index else None
        )
        earlier = self.entries.get((Operation.LOAD, name))
        self.entries[Operation.LOAD, name] = Entry((request,), unloaded_at, restarts)
        return earlier

    def take_back(self, name: str, earlier: Entry | None) -> None:
        self.entries.pop((Operation.LOAD, name), None)
        if earlier is not None:
            self.entries[Operation.LOAD, name] = earlier

    def is_ours(self, name: str) -> bool:
        return (Operation.LOAD, name) in self.entries

    def is_unloaded(self, name: str) -> bool:
        entry = self.entries.get((Operation.LOAD, name))
        return entry is not None and entry.unloaded_at is not None

    def model_served(self, name: str, started: float) -> None:
        key = (Operation.LOAD, name)
        entry = self.entries.get(key)
        if entry is None or entry.unloaded_at is None or started < entry.unloaded_at + UNLOAD_SETTLES:
            return
        if not any(key in backlog.keys for backlog in self.backlogs.values()):
            del self.entries[key]  # someone else has loaded it since

    def model_withdrawn(self, name: str) -> None:
        """Someone else has unloaded it on purpose."""
        if not self.is_unloaded(name):
            self.entries.pop((Operation.LOAD, name), None)

    def claim_model(self, connection: Connection, name: str, started: float) -> bool:
        """A server did not know a model. True if it is going to get it, or has got it since the request was sent."""
        is_loaded = self.is_ours(name) and not self.is_unloaded(name)
        keeper = self.cluster.membership.dedicated or connection
        return is_loaded and self._claim(keeper, [(Operation.LOAD, name)], started)

    def installed(self, connection: Connection, name: str | None, now: float) -> None:
        """This process has just put a model on a server, or with no name, shared memory. Calls need await no probe."""
        for candidate in connection.failing:
            if name in (None, candidate.model.name):
                self.cluster.prober.found(candidate, Finding.READY, now)

    # Settings

    def add_settings(self, subject: str, request: object) -> None:
        if not self._restarts:
            self._restarts = {each.endpoint: each.endpoint.times_unreachable for each in self._keepers()}
        earlier = self.entries.pop((Operation.SETTINGS, subject), Entry(()))
        self.entries[Operation.SETTINGS, subject] = Entry((*earlier.requests, request)[-MAX_SETTINGS:])

    def _keepers(self) -> list[Connection]:
        membership = self.cluster.membership
        return (
            [membership.dedicated] if membership.dedicated else [each for each in membership.members if not each.tier]
        )

    def _find_restarts(self) -> None:
        """A server that is new, or could not be reached for a while, is taken to lack our settings."""
        keepers = self._keepers()
        for connection in keepers:
            if self._restarts.get(connection.endpoint) != connection.endpoint.times_unreachable:
                for key in self.entries:
                    if key[0] is Operation.SETTINGS:
                        self.defer(connection, key)
        self._restarts = {each.endpoint: each.endpoint.times_unreachable for each in keepers} or self._restarts

    # Shared memory

    def add_region(self, connection: Connection, subject: str, request: object) -> None:
        self.entries[Operation.REGISTER, subject] = Entry((request,))
        self.shared_memory_at = connection

    def remove_regions(self, subject: str) -> None:
        """A subject is "kind/name". Without a name it stands for every region of that kind; empty, for all."""
        is_all = not subject.partition("/")[2]
        for key in self._regions():
            if key[1] == subject or (is_all and key[1].startswith(subject)):
                del self.entries[key]
        if not self._regions():
            self.shared_memory_at = None

    def claim_regions(self, connection: Connection, started: float) -> bool:
        # They are never registered elsewhere, since the same key on another host is other memory.
        return connection is self.shared_memory_at and self._claim(connection, self._regions(), started)

    def _regions(self) -> list[Key]:
        return [key for key in self.entries if key[0] is Operation.REGISTER]

    # Backlogs

    def defer(self, connection: Connection, key: Key) -> None:
        self.backlogs.setdefault(connection, Backlog()).keys[key] = False

    def drop(self, connection: Connection, key: Key) -> None:
        if connection in self.backlogs:
            self.backlogs[connection].keys.pop(key, None)

    def given(self, connection: Connection, key: Key, entry: Entry | None, now: float) -> None:
        """A restore has sent `entry`, or has found that it should not."""
        if self.entries.get(key, entry) is entry:
            self.drop(connection, key)
        else:  # it has changed meanwhile
            self.defer(connection, key)
        if connection in self.backlogs:
            self.backlogs[connection].given_at[key] = now
        if key[0] is not Operation.SETTINGS:
            self.installed(connection, key[1] if key[0] is Operation.LOAD else None, now)

    def is_restoring(self, connection: Connection) -> bool:
        return connection in self.backlogs and bool(self.backlogs[connection].keys)

    def restore_ended(self, connection: Connection, now: float) -> None:
        if connection in self.backlogs:
            self.backlogs[connection].next_try = now + RESTORE_PAUSE * self.is_restoring(connection)

    def _claim(self, connection: Connection, keys: list[Key], started: float) -> bool:
        backlog = self.backlogs.setdefault(connection, Backlog())
        due = [key for key in keys if key in backlog.keys or started - backlog.given_at.get(key, -inf) > RESTORE_HOLDS]
        for key in due:
            backlog.keys.setdefault(key, True)
        if due:
            self.cluster.effects.append(StartTicks())
        # A refusal that a restore has overtaken says nothing about whether the restore helped.
        return bool(due) or any(started < backlog.given_at[key] for key in keys)
