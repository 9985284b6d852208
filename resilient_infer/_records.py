"""Frozen values that describe calls and replicas."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Literal

AttemptKind = Literal["first", "retry", "hedge", "rescue"]
ReplicaState = Literal["up", "recovering", "out"]


class Outcome(str, Enum):
    """What the end of one attempt means, whatever the server's words for it."""

    SUCCESS = "success"
    NOT_SENT = "not sent"
    NOT_READY = "not ready"
    UNKNOWN_MODEL = "unknown model"
    BUSY = "busy"
    LOST = "lost"
    FAULT = "fault"
    CALLER_ERROR = "caller's error"
    DEADLINE = "deadline"
    CANCELLED = "cancelled"


class Reason(str, Enum):
    """Why the client gave up on a call. The manual's troubleshooting page says what to do about each."""

    CALLER_ERROR = "the request was rejected"
    UNKNOWN_MODEL = "no replica has the model"
    NOT_IDEMPOTENT = "the request may have run and is not safe to repeat"
    LOST_TWICE = "the request was lost twice and may be what stops the servers"
    NO_RETRY_LEFT = "no further attempt was allowed"
    BUDGET = "the retry budget was spent"
    OUTAGE = "no replica became available"
    BAD_TARGET = "the target's replicas cannot be listed"
    TOO_MANY_WAITERS = "too many calls were already waiting"
    NO_DESCRIPTORS = "this process has run out of file descriptors"
    OVERLOAD = "the replicas were too busy to answer before the deadline"
    SEQUENCE_LOST = "the replica that held the sequence was lost"
    PARTIAL = "some replicas made the change and others did not"
    NOT_ALLOWED = "the policy does not allow it"
    DEADLINE = "the deadline passed"
    CANCELLED = "the caller cancelled"
    CLOSED = "the client was closed"


@dataclass(frozen=True, slots=True)
class Attempt:
    """One try of a call on one replica. `duration` is in seconds.

    `kind` is "first", "retry", "hedge" for the copy of a slow call, or "rescue" for that of one on a silent replica.
    """

    replica: str
    kind: AttemptKind
    duration: float
    outcome: Outcome


@dataclass(frozen=True, slots=True)
class Replica:
    """A replica as this process sees it.

    `why` explains a state other than "up". `in_flight` includes attempts that lost a hedge and still
    run. `latency` is a moving average in seconds, None before the first inference. `models_out` maps
    each model that this replica is not trusted with (`name` or `name/version`) to the reason.
    """

    address: str
    state: ReplicaState
    why: str
    in_flight: int
    latency: float | None
    models_out: Mapping[str, str]
