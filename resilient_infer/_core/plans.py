"""Operations that take several calls: model control, settings, shared memory and merged reads.

A plan is a generator. It yields calls to be made together, is sent their endings, and returns the
endings that make up its result. Like all of the core it runs under the cluster's lock.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple, TypeVar

from .._records import Attempt, Outcome, Reason
from ..policy import Policy
from .cluster import Cluster
from .ledger import Entry, Key
from .state import Node
from .terms import CallSpec, Ending, Kind, Scope


class Question(Enum):
    """What a plan may ask a replica. The protocol turns the reply into the value named here."""

    SERVER = auto()
    SERVER_READY = auto()
    MODEL_READY = auto()  # a bool
    INDEX = auto()  # a mapping from names to `ModelState`


class ModelState(Enum):
    """In order of precedence, where versions or replicas differ."""

    READY = auto()
    LOADING = auto()
    UNLOADED = auto()
    OTHER = auto()


class Leg(NamedTuple):
    spec: CallSpec
    request: object  # the caller's, one from the ledger, or a `Question`


T = TypeVar("T")
Steps = Generator[list[Leg], list[Ending], T]
Plan = Steps[list[Ending]]
Clock = Callable[[], float]

_AWAY = (Outcome.NOT_SENT, Outcome.NOT_READY, Outcome.LOST)


def plan_for(cluster: Cluster, spec: CallSpec, policy: Policy, request: object, clock: Clock) -> Plan:
    assert spec.scope is not None
    operation = _Operation(cluster, spec, policy, request, clock)
    return {
        Scope.LOAD: operation.load,
        Scope.UNLOAD: operation.unload,
        Scope.SETTINGS: operation.update_settings,
        Scope.MERGE: operation.gather,
        Scope.REGISTER: operation.register,
        Scope.UNREGISTER: operation.unregister,
    }[spec.scope]()


class _Operation:
    def __init__(self, cluster: Cluster, spec: CallSpec, policy: Policy, request: object, clock: Clock) -> None:
        self._cluster, self._ledger = cluster, cluster.ledger
        self._spec, self._is_load = replace(spec, scope=None), spec.scope is Scope.LOAD
        self._policy, self._request, self._clock = policy, request, clock

    def load(self) -> Plan:
        name = self._spec.subject
        first = yield from self._try_on_one()
        if first.reason is not None:
            return [first]
        self._ledger.entries[Scope.LOAD, name] = Entry((self._request,))
        others = self._reachable(but=first.address)
        ready = yield [Leg(_direct(Kind.QUERY, node, name), Question.MODEL_READY) for node in others]
        serving = [node for node, answer in zip(others, ready, strict=True) if answer.reply is True]
        endings = yield from self._send_to(node for node in others if node not in serving)
        for node in serving:  # one at a time, so that a bad reload does not reach them all
            if not _failures(endings):
                endings |= yield from self._send_to([node])
        for node in [self._cluster.roster.node(first.address), *endings]:
            self._cluster.judge.model_installed(node, name, self._clock())
        return self._conclude((Scope.LOAD, name), first, endings)

    def unload(self) -> Plan:
        name = self._spec.subject
        if not self._cluster.roster.members:
            (found,) = yield [Leg(replace(self._spec, kind=Kind.QUERY), Question.SERVER)]
            if found.reason is not None:
                return [found]
        is_allowed = self._ledger.is_ours(name) or self._policy._for_model(name).unload_any_model
        if len(self._cluster.roster.everyone()) > 1 and not is_allowed:
            return [Ending(Reason.NOT_ALLOWED, None)]
        first = yield from self._try_on_one()
        if first.reason is not None:
            return [first]
        self._ledger.entries[Scope.LOAD, name] = Entry((self._request,), unloaded_at=self._clock())
        endings = yield from self._send_to(self._reachable(but=first.address))
        return self._conclude((Scope.LOAD, name), first, endings)

    def update_settings(self) -> Plan:
        first = yield from self._try_on_one()
        if first.reason is not None:
            return [first]
        self._ledger.add_settings(self._spec.subject, self._request)
        endings = yield from self._send_to(self._reachable(but=first.address))
        return self._conclude((Scope.SETTINGS, self._spec.subject), first, endings)

    def gather(self) -> Plan:
        (first,) = yield [Leg(self._spec, self._request)]
        if first.reason not in (None, Reason.CALLER_ERROR):  # one replica may lack the model that others have
            return [first]
        asked = first.address or first.attempts[-1].replica
        endings = [first, *(yield from self._send_to(self._reachable(but=asked))).values()]
        cut_short = [each for each in endings if each.reason in (Reason.DEADLINE, Reason.CANCELLED, Reason.CLOSED)]
        return cut_short[:1] or [each for each in endings if each.reason is None] or [first]

    def register(self) -> Plan:
        ledger = self._ledger
        if ledger.home is not None and not ledger.home.is_listed:
            ledger.remove_regions("")
        at_home = Leg(replace(self._spec, at_home=True), self._request)
        (first,) = yield [at_home]
        ending = first
        if ledger.home is None and first.attempts and first.attempts[-1].outcome is Outcome.FAULT:
            # Only a replica on this host can open the memory.
            for node in self._reachable(but=first.attempts[-1].replica):
                if ending.reason is not None:
                    (ending,) = (yield from self._send_to([node])).values()
        if ending.reason is not None:
            return [first]
        if ledger.home is not None and ledger.home.address != ending.address:  # another call chose first
            (ending,) = yield [at_home]
        if ending.reason is None:
            ledger.add_region(self._cluster.roster.node(ending.address), self._spec.subject, self._request)
        return [ending]

    def unregister(self) -> Plan:
        home = self._ledger.home
        self._ledger.remove_regions(self._spec.subject)
        if home is None:
            return (yield [Leg(replace(self._spec, at_home=True), self._request)])
        return list((yield from self._send_to([home])).values())

    def _try_on_one(self) -> Steps[Ending]:
        """One replica goes first. It waits out an outage, and a change that is bad stops there."""
        (ending,) = yield [Leg(self._spec, self._request)]
        if ending.reason is Reason.NOT_IDEMPOTENT and _was_away(ending):
            (ending,) = yield [Leg(self._spec, self._request)]
        return ending

    def _reachable(self, but: str) -> list[Node]:
        return [node for node in _reachable(self._cluster, self._clock()) if node.address != but]

    def _send_to(self, nodes: Iterable[Node]) -> Steps[dict[Node, Ending]]:
        listed = list(nodes)
        endings = yield [Leg(_direct(self._spec.kind, node, is_load=self._is_load), self._request) for node in listed]
        return dict(zip(listed, endings, strict=True))

    def _conclude(self, key: Key, first: Ending, endings: dict[Node, Ending]) -> list[Ending]:
        """Replicas that were away get the change later. One that refused it fails the call."""
        failures = _failures(endings)
        for node in self._cluster.roster.everyone():
            if node.address == first.address or (node in endings and not _was_away(endings[node])):
                if key[0] is Scope.LOAD:  # an older setting may still be owed, an older load is void
                    self._ledger.settle(node, key)
            elif not failures:
                self._ledger.owe(node, key)
        if not failures:
            return [first]
        done = [first, *(ending for ending in endings.values() if ending.reason is None)]
        attempts = [Attempt(each.address, "first", each.duration, Outcome.SUCCESS) for each in done]
        attempts += [attempt for failure in failures for attempt in failure.attempts]
        is_local = failures[0].reply is None
        return [Ending(failures[0].reason if is_local else Reason.PARTIAL, failures[0].reply, tuple(attempts))]


def restore(cluster: Cluster, node: Node, clock: Clock) -> Plan:
    """Give a replica what it is owed. Whatever it refuses is dropped, and calls then get its own error."""
    ledger = cluster.ledger
    debt = ledger.debts.get(node)
    while debt is not None and debt.keys:
        key, only_if_absent = next(iter(debt.keys.items()))
        entry = ledger.entries.get(key)
        # What is lost twice may be what kills the replica.
        requests = entry.requests if entry and entry.losses.get(node, 0) < 2 else ()
        is_load = entry is not None and bool(requests) and key[0] is Scope.LOAD and entry.unloaded_at is None
        if is_load and not (yield from _should_load(cluster, node, key[1], only_if_absent, clock)):
            requests = ()
        for request in requests:
            (ending,) = yield [Leg(_direct(Kind.CONTROL, node, is_load=is_load), request)]
            assert entry is not None
            if _was_away(ending):
                entry.losses[node] = entry.losses.get(node, 0) + (ending.attempts[-1].outcome is Outcome.LOST)
                return []
            entry.losses.pop(node, None)
        if ledger.entries.get(key, entry) is entry:  # or it has changed meanwhile, and is owed anew
            debt.keys.pop(key, None)
        else:
            debt.keys[key] = False
        debt.paid_at[key] = clock()
        if key[0] is not Scope.SETTINGS:
            cluster.judge.model_installed(node, key[1] if key[0] is Scope.LOAD else None, clock())
    return []


def _should_load(cluster: Cluster, node: Node, name: str, only_if_absent: bool, clock: Clock) -> Steps[bool]:
    nodes = [node, *(other for other in _reachable(cluster, clock()) if other is not node)]
    answers = yield [Leg(_direct(Kind.QUERY, each), Question.INDEX) for each in nodes]
    states = [each.reply.get(name) if isinstance(each.reply, Mapping) else None for each in answers]
    if ModelState.UNLOADED in states and ModelState.READY not in states:
        cluster.ledger.model_withdrawn(name)
        return False
    # Many workers notice the same restart, and Triton would load the model once for each.
    return not only_if_absent or states[0] in (None, ModelState.OTHER)


def _reachable(cluster: Cluster, now: float) -> list[Node]:
    return [node for node in cluster.roster.everyone() if node.health.state(now) != "out"]


def _direct(kind: Kind, node: Node, subject: str = "", *, is_load: bool = False) -> CallSpec:
    return CallSpec(kind, address=node.address, subject=subject, is_load=is_load)


def _was_away(ending: Ending) -> bool:
    return bool(ending.attempts) and ending.attempts[-1].outcome in _AWAY


def _failures(endings: dict[Node, Ending]) -> list[Ending]:
    return [ending for ending in endings.values() if ending.reason is not None and not _was_away(ending)]
