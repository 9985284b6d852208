"""Operations that take several calls: model control, settings, shared memory and merged reads.

A plan is a generator. It yields calls to be made together, is sent their endings, and returns the
endings that make up its result. Like the core, it runs under the cluster's lock and does no I/O.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import replace
from math import inf
from typing import NamedTuple, TypeVar

from ..._core.endpoints import Connection
from ..._core.retries import MAX_LOSSES
from ..._core.terms import CUT_SHORT, Ending, Kind, Question
from ..._records import Attempt, Outcome, Reason
from ...policy import Policy
from .state import Key, TritonState
from .terms import AWAY, ModelState, Needless, Operation, TritonSpec

# A load can keep Triton from answering probes, so this much silence is waited out before the plan goes on without it.
LOAD_PATIENCE = 30.0


class Step(NamedTuple):
    spec: TritonSpec
    request: object  # the caller's, one that `TritonState` has kept, or a `Question`


T = TypeVar("T")
Steps = Generator[list[Step], list[Ending], T]
Plan = Steps[list[Ending]]
Clock = Callable[[], float]


def plan_for(state: TritonState, spec: TritonSpec, policy: Policy, request: object, clock: Clock) -> Plan:
    assert spec.operation is not None
    operation = _Operation(state, spec, policy, request, clock)
    return {
        Operation.LOAD: operation.load,
        Operation.UNLOAD: operation.unload,
        Operation.SETTINGS: operation.update_settings,
        Operation.MERGE: operation.gather,
        Operation.REGISTER: operation.register,
        Operation.UNREGISTER: operation.unregister,
    }[spec.operation]()


class _Operation:
    def __init__(self, state: TritonState, spec: TritonSpec, policy: Policy, request: object, clock: Clock) -> None:
        self._state, self._membership = state, state.cluster.membership
        self._spec = replace(spec, operation=None)
        # Only the server that has the shared memory can unregister it, so there is no going on without it.
        patience: dict[Operation | None, float] = {Operation.LOAD: LOAD_PATIENCE, Operation.UNREGISTER: inf}
        self._patience = patience.get(spec.operation, 0.0)
        self._policy, self._request, self._clock = policy, request, clock

    def load(self) -> Plan:
        name = self._spec.subject
        first = yield from self._try_on_one()
        if first.reason is not None:
            return [first]
        earlier = self._state.add_model(name, self._request, may_lack_index=self._spec.may_lack_index)
        others = self._reachable(but=first)
        ready = yield [Step(_direct(Kind.QUERY, each, name), Question.MODEL_READY) for each in others]
        serving = [each for each, answer in zip(others, ready, strict=True) if answer.reply is True]
        endings = yield from self._send_to(each for each in others if each not in serving)
        for each in serving:  # one at a time, so that a bad reload does not reach them all
            if not _failures(endings):
                endings |= yield from self._send_to([each])
        if not _has_changed(first, endings):  # so the model is not this process's to unload or restore
            self._state.take_back(name, earlier)
            return self._conclude(None, first, endings)
        for each in [self._connection_of(first), *endings]:
            self._state.installed(each, name, self._clock())
        return self._conclude((Operation.LOAD, name), first, endings)

    def unload(self) -> Plan:
        name = self._spec.subject
        if not self._membership.members:
            (found,) = yield [Step(replace(self._spec, kind=Kind.QUERY), Question.SERVER)]
            if found.reason is not None:
                return [found]
        is_allowed = self._state.is_ours(name) or self._policy._for_model(name).unload_any_model
        if len(self._state.everyone()) > 1 and not is_allowed:
            return [Ending(Reason.NOT_ALLOWED, None)]
        first = yield from self._try_on_one()
        if first.reason is not None:
            return [first]
        earlier = self._state.add_model(name, self._request, unloaded_at=self._clock())
        endings = yield from self._send_to(self._reachable(but=first))
        if self._spec.version or not _has_changed(first, endings):  # what was loaded under that name still holds
            self._state.take_back(name, earlier)
            return self._conclude(None, first, endings)
        return self._conclude((Operation.LOAD, name), first, endings)

    def update_settings(self) -> Plan:
        first = yield from self._try_on_one()
        if first.reason is not None:
            return [first]
        self._state.add_settings(self._spec.subject, self._request)
        endings = yield from self._send_to(self._reachable(but=first))
        return self._conclude((Operation.SETTINGS, self._spec.subject), first, endings)

    def gather(self) -> Plan:
        (first,) = yield [Step(self._spec, self._request)]
        if first.reason not in (None, Reason.CALLER_ERROR):  # one replica may lack the model that others have
            return [first]
        endings = [first, *(yield from self._send_to(self._reachable(but=first, is_change=False))).values()]
        cut_short = [each for each in endings if each.reason in CUT_SHORT]
        return cut_short[:1] or [each for each in endings if each.reason is None] or [first]

    def register(self) -> Plan:
        state = self._state
        if state.shared_memory_at is not None and state.shared_memory_at.route.address not in self._membership.listed:
            state.remove_regions("")
        registration = Step(replace(self._spec, uses_shared_memory=True), self._request)
        (first,) = yield [registration]
        ending = first
        if state.shared_memory_at is None and first.attempts and first.attempts[-1].outcome is Outcome.FAULT:
            # Only a replica on this host can open the memory.
            for each in self._reachable(but=first):
                if ending.reason is not None:
                    (ending,) = (yield from self._send_to([each])).values()
        if ending.reason is not None:
            return [first]
        if state.shared_memory_at is not None and state.shared_memory_at is not self._connection_of(ending):
            (ending,) = yield [registration]  # another call chose first
        if ending.reason is None:
            state.add_region(self._connection_of(ending), self._spec.subject, self._request)
        return [ending]

    def unregister(self) -> Plan:
        holder = self._state.shared_memory_at
        self._state.remove_regions(self._spec.subject)
        if holder is None:
            return (yield [Step(replace(self._spec, uses_shared_memory=True), self._request)])
        return list((yield from self._send_to([holder])).values())

    def _try_on_one(self) -> Steps[Ending]:
        """One replica goes first. It waits out an outage, and a change that is bad stops there."""
        (ending,) = yield [Step(self._spec, self._request)]
        if ending.reason is Reason.NOT_IDEMPOTENT and _was_away(ending):
            (ending,) = yield [Step(self._spec, self._request)]
        return ending

    def _connection_of(self, ending: Ending) -> Connection:
        """The lasting one to the replica that had the last word."""
        if ending.reason is not None:
            return self._membership.connection(ending.attempts[-1].replica)
        return self._membership.parts[ending.priority].connection(ending.address)

    def _reachable(self, but: Ending, *, is_change: bool = True) -> list[Connection]:
        asked = self._connection_of(but)
        return [each for each in _reachable(self._state, self._clock(), is_change=is_change) if each is not asked]

    def _send_to(self, connections: Iterable[Connection]) -> Steps[dict[Connection, Ending]]:
        listed = list(connections)
        endings = yield [
            Step(_direct(self._spec.kind, each, patience=self._patience), self._request) for each in listed
        ]
        return dict(zip(listed, endings, strict=True))

    def _conclude(self, key: Key | None, first: Ending, endings: dict[Connection, Ending]) -> list[Ending]:
        """Replicas that were away get the change later, if it has a `key`. One that refused it fails the call."""
        failures, asked = _failures(endings), self._connection_of(first)
        for each in () if key is None else self._state.everyone():
            assert key is not None
            if each is asked or (each in endings and not _was_away(endings[each])):
                if key[0] is Operation.LOAD:  # an older load is void, but an older setting may still be needed
                    self._state.drop(each, key)
            elif not failures:
                self._state.defer(each, key)
        done = [first, *(ending for ending in endings.values() if ending.reason is None)]
        if not failures:
            return done
        attempts = [Attempt(each.address, "first", each.duration, Outcome.SUCCESS) for each in done]
        attempts += [attempt for failure in failures for attempt in failure.attempts]
        is_local = failures[0].reply is None
        return [Ending(failures[0].reason if is_local else Reason.PARTIAL, failures[0].reply, tuple(attempts))]


def restore(state: TritonState, connection: Connection, clock: Clock) -> Plan:
    """Gives a server what it lacks. Whatever it refuses is dropped, and calls then get its own error."""
    while state.is_restoring(connection):
        key, only_if_absent = next(iter(state.backlogs[connection].keys.items()))
        entry = state.entries.get(key)
        # What is lost twice may be what kills the server.
        requests = entry.requests if entry and entry.losses[connection] < MAX_LOSSES else ()
        is_load = entry is not None and bool(requests) and key[0] is Operation.LOAD and entry.unloaded_at is None
        if is_load and not (yield from _should_load(state, connection, key[1], only_if_absent, clock)):
            requests = ()
        for request in requests:
            assert entry is not None
            (ending,) = yield [Step(_direct(Kind.CONTROL, connection, patience=LOAD_PATIENCE * is_load), request)]
            entry.record(connection, ending.attempts[-1].outcome if _was_away(ending) else None)
            if _was_away(ending):
                return []
        state.given(connection, key, entry, clock())
    return []


def _should_load(
    state: TritonState, connection: Connection, name: str, only_if_absent: bool, clock: Clock
) -> Steps[bool]:
    entry = state.entries[Operation.LOAD, name]
    asked = [connection, *(other for other in _reachable(state, clock(), is_change=False) if other is not connection)]
    answers = yield [Step(_direct(Kind.QUERY, each), Question.INDEX) for each in asked]
    found = [each.reply.get(name) if isinstance(each.reply, Mapping) else None for each in answers]
    is_withdrawn = ModelState.UNLOADED in found and ModelState.READY not in found
    if only_if_absent and entry.restarts is not None and not any(isinstance(each.reply, Mapping) for each in answers):
        # Without an index, only a restart or another replica's copy shows that it was not unloaded on purpose.
        ready = yield [Step(_direct(Kind.QUERY, each, name), Question.MODEL_READY) for each in asked[1:]]
        has_restarted = entry.restarts.get(connection.endpoint) != connection.endpoint.times_unreachable
        is_withdrawn = not (has_restarted or any(each.reply is True for each in ready))
    if state.entries.get((Operation.LOAD, name)) is not entry:  # another plan has changed it while these were asked
        return False
    if is_withdrawn:
        state.model_withdrawn(name)
        return False
    # Many workers notice the same restart, and Triton would load the model once for each.
    return not only_if_absent or found[0] in (None, ModelState.OTHER)


def _reachable(state: TritonState, now: float, *, is_change: bool) -> list[Connection]:
    """Nothing probes a standby that is dormant, so what is known of it may be long out of date."""
    active, everyone = len(state.cluster.membership.active_parts), state.everyone(is_change=is_change)
    return [each for each in everyone if each.route.priority >= active or each.breaker.state(now) != "out"]


def _direct(kind: Kind, connection: Connection, subject: str = "", *, patience: float = 0.0) -> TritonSpec:
    route = connection.route
    return TritonSpec(kind, address=route.address, priority=route.priority, subject=subject, patience=patience)


def _has_changed(first: Ending, others: dict[Connection, Ending]) -> bool:
    return any(each.reason is None and not isinstance(each, Needless) for each in (first, *others.values()))


def _was_away(ending: Ending) -> bool:
    return bool(ending.attempts) and ending.attempts[-1].outcome in AWAY


def _failures(endings: dict[Connection, Ending]) -> list[Ending]:
    return [ending for ending in endings.values() if ending.reason is not None and not _was_away(ending)]
