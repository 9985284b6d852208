"""The values in which the layers above describe a call to the core, and report what became of it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from .._records import Attempt, AttemptKind, Outcome, Reason
from ..policy import Policy

# The caller has stopped waiting for the answer: of its own accord, or for want of time too.
WITHDRAWN = (Reason.CANCELLED, Reason.CLOSED)
CUT_SHORT = (Reason.DEADLINE, *WITHDRAWN)
SHORTEST_DURATION = 1e-6  # a coarse clock can read zero, and durations are divided by


class Kind(Enum):
    INFER = auto()  # runs a model, so it is timed and may be hedged
    STREAM = auto()  # runs a model for any length of time, with any number of outputs
    GENERATE = auto()  # a stream that is timed and hedged until its first output, and that another attempt can resume
    QUERY = auto()  # only reads, so it is always safe to repeat
    REQUEST = auto()  # nothing is known of what it does, so it is repeated only if its spec says that it may be
    CHECK = auto()  # a health method, which asks each endpoint until one says yes
    CONTROL = auto()  # changes a server, so it is never repeated


class Bulk:
    """What the calls of a job share, which sends a bounded number at a time.

    Waiting for room then adds no load. So a full queue costs them no retry, and `max_waiters` does not count them.
    """

    def __init__(self, within: Bulk | None = None) -> None:
        self._within, self._has_failed = within, False

    @property
    def has_failed(self) -> bool:
        """If so, it is not the caller who cancels the rest."""
        return self._has_failed or (self._within is not None and self._within.has_failed)

    def fail(self) -> None:
        self._has_failed = True


@dataclass(slots=True)
class CallSpec:
    kind: Kind
    model: str = ""
    version: str = ""
    size: int = 0  # of the request, in bytes
    has_own_timeout: bool = False  # the caller chose a time limit, so the policy's max_wait does not apply
    idempotent: bool | None = None  # for this call, whatever the policy says
    wait_limit: float = inf  # for getting an endpoint, where the call as a whole has no deadline
    reply_limit: float = inf  # likewise, after which the transport gives up on an attempt that has no reply
    queue_limit: float = inf  # likewise, for getting a slot
    affinity: bytes | None = None  # calls with the same key prefer the same endpoint, in every process
    task: str = ""  # what a language model is asked for, as telemetry names it
    bulk: Bulk | None = None
    queues_untimed: bool = False  # its timeout does not run while it queues here for a healthy endpoint
    heeds_failures: bool = False  # a health method that takes no endpoint's word against what calls have found there

    def is_idempotent(self, policy: Policy) -> bool:
        return policy.idempotent if self.idempotent is None else self.idempotent


class Route(NamedTuple):
    """Tells the runtime which connection to use."""

    address: str
    number: int = 0  # an address may have several connections
    # The next two matter where a connection is a pool of sockets.
    socket: int | None = None  # keep to this socket, since the server at its end holds state
    must_vet: bool = False  # a new socket must answer a health request before it is trusted with this one
    priority: int = 0  # 0 for a plain target or a primary, 1 for its first standby, and so on


class Progress(Enum):
    """How far a request got. The first three are refusals."""

    NOT_RUN = auto()  # there is proof that it did not run
    UNCONFIRMED = auto()  # refused in words that a model could raise too, but the server can be asked to confirm them
    PROBABLY_NOT_RUN = auto()  # refused in words that a model or a proxy could also use after a run
    LOST = auto()  # it may have run, and its answer never came
    ANSWERED = auto()


class Scope(Enum):
    """What is to blame for a failure, as narrowly as the reply allows."""

    REQUEST = auto()  # it would fail anywhere
    REQUEST_OR_MODEL = auto()  # the model raised, and only another endpoint's answer can tell why
    QUEUE = auto()  # the model works, but has too much to do
    QUEUE_OR_MODEL = auto()  # the same words are used for a full queue and for a model without workers
    MODEL = auto()  # this model on this endpoint
    CONNECTION = auto()
    ENDPOINT = auto()
    PROCESS = auto()  # our own, which has no descriptor left for a socket


@dataclass(frozen=True, slots=True)
class Verdict:
    """A protocol's reading of one reply.

    What the core does after a failure follows from `progress`, `scope` and `waiting_helps`. `outcome` is the name
    that users are shown, and tells a success from a rejection, a deadline or a cancel.
    """

    outcome: Outcome
    progress: Progress = Progress.ANSWERED
    scope: Scope = Scope.REQUEST
    waiting_helps: bool = False  # the cause passes by itself, as a restart does
    why: str = ""  # fixed words that are safe to log, unlike the server's own
    retry_after: float = 0.0  # how long to stay away; for a full queue, infinite forbids a retry
    is_answer: bool = False  # a health method returns False for this, instead of raising

    @property
    def is_refusal(self) -> bool:
        return self.progress not in (Progress.LOST, Progress.ANSWERED)


@dataclass(slots=True)  # not frozen, which would cost every call a microsecond
class Ending:
    """How a call ended. `reason` is None for an answer.

    `reply` is whatever came with the deciding verdict. It is None if no server had the last word.
    """

    reason: Reason | None
    reply: object
    attempts: tuple[Attempt, ...] = ()
    address: str = ""  # of the endpoint that answered
    duration: float = 0.0  # of the attempt that answered
    met_overload: bool = False  # an attempt found a full queue, or missed the deadline
    kind: AttemptKind = "first"  # of the attempt that answered
    others: tuple[Attempt, ...] = ()  # the attempts that failed before it, or that it beat
    priority: int = 0  # of the part that answered, since two parts may list the same address

    def all_attempts(self) -> tuple[Attempt, ...]:
        """Of a call that was answered."""
        return (*self.others, Attempt(self.address, self.kind, self.duration, Outcome.SUCCESS))


@dataclass(frozen=True, slots=True)
class Listing:
    """What discovery says of a target."""

    addresses: tuple[str, ...] | None  # None if the source itself failed, so that the last listing stands
    leaving: tuple[str, ...] = ()  # still serving, but to be used only if nothing else does
    problem: str = ""  # why there are no addresses, in words for the caller
    is_misconfigured: bool = False  # the problem is one of configuration, so waiting will not help
    is_doubtful: bool = False  # an empty answer may be a fault of the source


@dataclass(frozen=True, slots=True)
class Wire:
    """What the core must know about a transport."""

    cancel_stops_work: bool = True
    cancel_harms_server: bool = False  # so an attempt runs on when its caller has gone
    awaits_late_replies: bool = False  # a reply that comes after the deadline is awaited; until then it is load
    hides_drain: bool = False  # a stopping server goes on serving old connections, and cannot exit while one is open
    pools_sockets: bool = False  # a connection is any number of sockets, each with one request at a time
    most_sockets: float = inf  # of all those pools together
    most_sockets_each: float = inf  # to one endpoint


@dataclass(frozen=True, slots=True)
class Server:
    """What can be relied on, given the name and version that a server reports."""

    survives_cancel: bool
    answers_while_busy: bool  # otherwise a running model holds up the server's answers to probes


class Question(Enum):
    """What a server may be asked besides a caller's own requests. The protocols turn these into messages."""

    SERVER = auto()  # its name and version
    SERVER_READY = auto()
    MODEL_READY = auto()
    INDEX = auto()  # its models, and the state of each


class Finding(Enum):
    """What a probe found."""

    READY = auto()
    NOT_READY = auto()
    MISSING = auto()  # the server is ready, and is not loading the model
    ANSWERED = auto()  # something replied, but not to the question
    UNREACHABLE = auto()
    SILENT = auto()


@dataclass(frozen=True, slots=True)
class ProbeResult:
    finding: Finding
    server: Server | None = None
    reply: object = None
