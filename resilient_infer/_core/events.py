"""The events that the core emits. `resilient_infer.events` exports them."""

from __future__ import annotations

from dataclasses import dataclass

from .._records import Attempt, AttemptKind, Reason, ReplicaState

LONGEST_TARGET = 100  # characters; a target may list hundreds of addresses


def brief(target: str) -> str:
    if len(target) <= LONGEST_TARGET or "," not in target:
        return target
    return f"{target.partition(',')[0]} and {target.count(',')} more"


@dataclass(frozen=True, slots=True)
class Event:
    """`model` is empty when the event concerns no model in particular."""

    target: str
    model: str

    def _subject(self) -> str:
        return f"{brief(self.target)}, model {self.model!r}" if self.model else brief(self.target)


@dataclass(frozen=True, slots=True)
class ReplicaChanged(Event):
    """A replica was taken out or came back, as a whole or for one model."""

    replica: str
    state: ReplicaState
    why: str

    def __str__(self) -> str:
        return f"{self._subject()}: replica {self.replica} is {self.state}: {self.why}"


@dataclass(frozen=True, slots=True)
class FailedOver(Event):
    """A model's calls now go `to` another target of a `Failover`. Its `priority` is 0 for the primary."""

    to: str
    priority: int

    def __str__(self) -> str:
        where = "to the standby" if self.priority else "back to the primary"
        return f"{self._subject()}: calls go {where} {brief(self.to)}"


@dataclass(frozen=True, slots=True)
class Resent(Event):
    """A call was sent once more, as a retry, a hedge or a rescue."""

    replica: str
    kind: AttemptKind

    def __str__(self) -> str:
        return f"{self._subject()}: {self.kind} sent to {self.replica}"


@dataclass(frozen=True, slots=True)
class HedgeWithheld(Event):
    """A call was slow enough to hedge, and was not."""

    why: str

    def __str__(self) -> str:
        return f"{self._subject()}: no hedge: {self.why}"


@dataclass(frozen=True, slots=True)
class Waiting(Event):
    """Calls have waited for a replica for more than a second, or wait for a descriptor. Sent once for each outage."""

    why: str

    def __str__(self) -> str:
        return f"{self._subject()}: calls are waiting: {self.why}"


@dataclass(frozen=True, slots=True)
class LookupFailed(Event):
    """The target's source failed, or has no replica to offer. Sent when the problem is new."""

    why: str

    def __str__(self) -> str:
        return f"{self._subject()}: {self.why}"


@dataclass(frozen=True, slots=True)
class CallFailed(Event):
    """A call ended without an answer."""

    reason: Reason
    attempts: tuple[Attempt, ...]

    def __str__(self) -> str:
        return f"{self._subject()}: gave up after {len(self.attempts)} attempt(s): {self.reason.value}"
