"""The instruments, and labels whose values are bounded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeAlias, get_args

from opentelemetry.metrics import CallbackOptions, Meter, Observation

from .._core.events import CallFailed, Event, HedgeWithheld, ReplicaChanged, Resent, brief
from .._core.hedging import NO_BUDGET
from .._failures import SHED
from .._records import Reason, Replica, ReplicaState
from .._startup.hook import is_on
from . import names
from .harmless import harmless

Clusters: TypeAlias = Callable[[], Iterable[tuple[str, Iterable[Replica]]]]
Labels: TypeAlias = dict[str, str]

# An SDK keeps every series for the life of the process, and each of these multiplies their number.
MAX_TARGETS = 32
MAX_MODELS = 100
MAX_REPLICAS = 200
LEAST_WAIT = 0.001  # anything shorter is the client's own work


class _Bounded:
    """Gives the first `limit` values a label of their own, and all later ones a shared label."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._known: set[str] = set()

    def label(self, value: str, *, may_add: bool = True) -> str:
        if may_add and len(self._known) < self._limit:
            self._known.add(value)
        return value if value in self._known else names.OTHER


class Metrics:
    def __init__(self, meter: Meter, clusters: Clusters) -> None:
        self._clusters = clusters
        self._targets, self._models = _Bounded(MAX_TARGETS), _Bounded(MAX_MODELS)
        self._replicas = _Bounded(MAX_REPLICAS) if is_on(names.BY_REPLICA) else None
        self._calls, self._waits, self._attempts, self._first_chunks = (
            meter.create_histogram(*each, explicit_bucket_boundaries_advisory=names.BUCKETS)
            for each in (names.CALL_DURATION, names.CALL_WAIT, names.ATTEMPT_DURATION, names.FIRST_CHUNK)
        )
        self._retries = meter.create_counter(*names.RETRIES)
        self._hedges_sent = meter.create_counter(*names.HEDGES_SENT)
        self._hedges_won = meter.create_counter(*names.HEDGES_WON)
        self._resumptions = meter.create_counter(*names.RESUMPTIONS)
        self._shed = meter.create_counter(*names.CALLS_SHED)
        self._refusals = meter.create_counter(*names.BUDGET_REFUSALS)
        self._ejections = meter.create_counter(*names.EJECTIONS)
        name, unit, description = names.REPLICAS
        meter.create_observable_up_down_counter(name, [self._count_replicas], unit, description)

    def labels(self, target: str, model: str, *, exists: bool) -> Labels:
        """Only a model that a server has is given a label, so that typos and hostile names take no room."""
        labels = {names.TARGET: self._targets.label(brief(target))}
        if model:
            labels[names.MODEL] = self._models.label(model, may_add=exists)
        return labels

    def _of_replica(self, address: str) -> Labels:
        return {} if self._replicas is None else {names.REPLICA: self._replicas.label(address)}

    @harmless
    def call_ended(self, labels: Labels, result: Labels, duration: float, waited: float, *, by_hedge: bool) -> None:
        self._calls.record(duration, labels | result)
        if waited >= LEAST_WAIT:
            self._waits.record(waited, labels)
        if by_hedge:
            self._hedges_won.add(1, labels)

    @harmless
    def stream_ended(self, labels: Labels, task: Labels, first_took: float, resumptions: int) -> None:
        model = {names.GEN_AI_MODEL: labels[names.MODEL]} if names.MODEL in labels else {}
        self._first_chunks.record(first_took, labels | task | model)
        if resumptions:
            self._resumptions.add(resumptions, labels)

    @harmless
    def attempt_ended(self, labels: Labels, address: str, duration: float) -> None:
        self._attempts.record(duration, labels | self._of_replica(address))

    @harmless
    def count(self, event: Event) -> None:
        labels = self.labels(event.target, event.model, exists=False)
        # An event names a model as "name/version", so try again without the version.
        if labels.get(names.MODEL) == names.OTHER:
            labels[names.MODEL] = self._models.label(event.model.rpartition("/")[0], may_add=False)
        if isinstance(event, Resent) and event.kind == "hedge":
            self._hedges_sent.add(1, labels)
        elif isinstance(event, Resent):
            self._retries.add(1, labels | {names.KIND: event.kind})
        elif isinstance(event, ReplicaChanged) and event.state == "out":
            self._ejections.add(1, labels | self._of_replica(event.replica))
        elif isinstance(event, HedgeWithheld) and event.why == NO_BUDGET:
            self._refusals.add(1, labels | {names.BUDGET: "hedge"})
        elif isinstance(event, CallFailed) and event.reason is Reason.BUDGET:
            self._refusals.add(1, labels | {names.BUDGET: "retry"})
        elif isinstance(event, CallFailed) and event.reason in SHED:
            self._shed.add(1, labels | {names.OUTCOME: event.reason.name.lower()})

    def _count_replicas(self, options: CallbackOptions) -> list[Observation]:
        counts: Counter[tuple[tuple[str, str], ...]] = Counter()
        for target, replicas in self._clusters():
            labels = self.labels(target, "", exists=False)
            # With no replica at all, "up" must still read zero.
            groups: list[tuple[Labels, str]] = [(self._of_replica(each.address), each.state) for each in replicas]
            for own, actual in groups or [({}, "")]:
                for state in get_args(ReplicaState):
                    counts[tuple((labels | own | {names.STATE: state}).items())] += state == actual
        return [Observation(count, dict(labels)) for labels, count in counts.items()]
