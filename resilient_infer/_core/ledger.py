"""What this process has set up on the cluster, and which replicas still lack it.

A replica that restarts comes up without the models, settings and shared memory that it was given.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from math import inf

from .effects import Attend, Effect, Restore
from .state import Node
from .terms import Scope

# A replica that still lacks something this soon after getting it will not be helped by getting it again.
RESTORE_HOLDS = 5.0
RESTORE_PAUSE = 1.0  # between tries, while a replica cannot be reached
MAX_SETTINGS = 100  # updates kept for each kind of setting; older ones have long been overwritten
UNLOAD_SETTLES = 5.0  # `unload_model` returns at once, and the model may answer for a little longer

Key = tuple[Scope, str]  # a model is under LOAD, whether it was last loaded or unloaded


@dataclass(frozen=True, slots=True, eq=False)
class Entry:
    requests: tuple[object, ...]
    unloaded_at: float | None = None
    losses: dict[Node, int] = field(default_factory=dict)  # while it was being restored


@dataclass(slots=True)
class Debt:
    """What one replica is owed."""

    keys: dict[Key, bool] = field(default_factory=dict)  # True: only if it has no version of the model
    paid_at: dict[Key, float] = field(default_factory=dict)
    next_try: float = -inf  # infinite while a restore runs


class Ledger:
    def __init__(self, effects: list[Effect]) -> None:
        self._effects = effects
        self.entries: dict[Key, Entry] = {}
        self.debts: dict[Node, Debt] = {}
        self.home: Node | None = None  # set while any shared memory is registered

    @property
    def holds_state(self) -> bool:
        """Whether calls depend on something that this process has put on a server."""
        return any(key[0] is not Scope.SETTINGS and entry.unloaded_at is None for key, entry in self.entries.items())

    # Models

    def is_ours(self, name: str) -> bool:
        return (Scope.LOAD, name) in self.entries

    def is_unloaded(self, name: str) -> bool:
        entry = self.entries.get((Scope.LOAD, name))
        return entry is not None and entry.unloaded_at is not None

    def model_served(self, name: str, started: float) -> None:
        entry = self.entries.get((Scope.LOAD, name))
        if entry is None or entry.unloaded_at is None or started < entry.unloaded_at + UNLOAD_SETTLES:
            return
        if not any((Scope.LOAD, name) in debt.keys for debt in self.debts.values()):
            del self.entries[Scope.LOAD, name]  # someone else has loaded it since

    def model_withdrawn(self, name: str) -> None:
        """Someone else has unloaded it on purpose."""
        if not self.is_unloaded(name):
            self.entries.pop((Scope.LOAD, name), None)

    def claim_model(self, node: Node, name: str, started: float) -> bool:
        """A replica did not know a model. True if it is going to get it, or has got it since the request was sent."""
        return self.is_ours(name) and not self.is_unloaded(name) and self._claim(node, [(Scope.LOAD, name)], started)

    # Settings

    def add_settings(self, subject: str, request: object) -> None:
        earlier = self.entries.pop((Scope.SETTINGS, subject), Entry(()))
        self.entries[Scope.SETTINGS, subject] = Entry((*earlier.requests, request)[-MAX_SETTINGS:])

    def owe_settings(self, node: Node) -> None:
        for key in self.entries:
            if key[0] is Scope.SETTINGS:
                self.owe(node, key)

    # Shared memory

    def add_region(self, node: Node, subject: str, request: object) -> None:
        self.entries[Scope.REGISTER, subject] = Entry((request,))
        self.home, node.is_home = node, True

    def remove_regions(self, subject: str) -> None:
        """A subject is "kind/name". Without a name it stands for every region of that kind; empty, for all."""
        is_all = not subject.partition("/")[2]
        for key in self._regions():
            if key[1] == subject or (is_all and key[1].startswith(subject)):
                del self.entries[key]
        if self.home is not None and not self._regions():
            self.home.is_home, self.home = False, None

    def claim_regions(self, node: Node, started: float) -> bool:
        # Never elsewhere: the same key on another host is other memory.
        return node is self.home and self._claim(node, self._regions(), started)

    def _regions(self) -> list[Key]:
        return [key for key in self.entries if key[0] is Scope.REGISTER]

    # Debts

    def owe(self, node: Node, key: Key) -> None:
        self.debts.setdefault(node, Debt()).keys[key] = False

    def settle(self, node: Node, key: Key) -> None:
        if node in self.debts:
            self.debts[node].keys.pop(key, None)

    def _claim(self, node: Node, keys: list[Key], started: float) -> bool:
        debt = self.debts.setdefault(node, Debt())
        due = [key for key in keys if key in debt.keys or started - debt.paid_at.get(key, -inf) > RESTORE_HOLDS]
        for key in due:
            debt.keys.setdefault(key, True)
        if due:
            self._effects.append(Attend())
        # A refusal that a restore has overtaken says nothing about whether the restore helped.
        return bool(due) or any(started < debt.paid_at[key] for key in keys)

    def is_restoring(self, node: Node) -> bool:
        return node in self.debts and bool(self.debts[node].keys)

    def restore_if_due(self, now: float) -> None:
        for node, debt in self.debts.items():
            if debt.keys and now >= debt.next_try and node.health.state(now) != "out":
                debt.next_try = inf
                self._effects.append(Restore(node))

    def restore_ended(self, node: Node, now: float) -> None:
        if node in self.debts:
            self.debts[node].next_try = now + RESTORE_PAUSE * bool(self.debts[node].keys)

    def forget_node(self, node: Node) -> None:
        self.debts.pop(node, None)
