"""The words in which the layers above describe a call to the core, and report what became of it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from .._records import Attempt, Outcome, Reason

# The request did not run, and cost the server next to nothing.
REFUSALS = (Outcome.NOT_SENT, Outcome.NOT_READY, Outcome.UNKNOWN_MODEL)


class Kind(Enum):
    INFER = auto()  # runs a model, so it is timed and may be hedged
    STREAM = auto()  # runs a model on a stream, for any length of time and with any number of outputs
    QUERY = auto()  # only reads, so it is always safe to repeat
    CHECK = auto()  # a health method: asks each replica until one says yes
    CONTROL = auto()  # changes a server, so it is never repeated


class Scope(Enum):
    """Calls that concern more than one replica, or leave state behind. `plans` has a plan for each."""

    LOAD = auto()
    UNLOAD = auto()
    SETTINGS = auto()
    MERGE = auto()
    REGISTER = auto()
    UNREGISTER = auto()


class Front(Enum):
    """What stands at a target's address, if it has only one."""

    NONE = auto()  # the server itself
    POSSIBLE = auto()  # one server, or a balancer
    BALANCER = auto()  # the user has said that there are several replicas behind it


class Route(NamedTuple):
    """Names a connection. Behind one address there are several, which may each reach another server."""

    address: str
    number: int = 0
    # Where a connection is a pool of sockets, each of which may reach another server:
    socket: int | None = None  # keep to one socket, since the server at its end holds state
    must_vet: bool = False  # a new socket must show that it leads to a server before it is trusted with a request


@dataclass(eq=False, slots=True)
class StreamPin:
    """The replica that a stream uses for as long as it works."""

    route: Route | None = None


@dataclass(frozen=True, slots=True)
class SequenceStep:
    id: int | str
    start: bool
    end: bool


@dataclass(slots=True)
class CallSpec:
    kind: Kind
    model: str = ""
    version: str = ""
    size: int = 0  # of the request, in bytes
    sequence: SequenceStep | None = None
    at_home: bool = False  # needs the replica that holds this process's shared memory
    stream: StreamPin | None = None
    address: str | None = None  # one try, at this replica
    is_load: bool = False  # with an address: it is slow, and can block the thread that would answer a probe
    scope: Scope | None = None
    subject: str = ""  # what a call with a scope is about: a model, a region, or which settings
    patient: bool = False  # the caller chose a time limit, so the policy's max_wait does not apply
    idempotent: bool | None = None  # for this call, whatever the policy says
    wait_limit: float = inf  # for getting a replica, where the call as a whole has no deadline


@dataclass(frozen=True, slots=True)
class Verdict:
    """A protocol's reading of one reply."""

    outcome: Outcome
    why: str = ""  # fixed words that are safe to log, unlike the server's own
    worker_died: bool = False  # LOST inside a server that is still there
    by_proxy: bool = False  # LOST in a proxy's words, which may cover a server that takes no new calls
    sequence_unknown: bool = False  # the server does not hold the sequence
    region_unknown: bool = False  # the server does not hold the shared memory
    may_have_run: bool = False  # a refusal or BUSY that is no proof: a model or a proxy may say it after a run
    needs_check: bool = False  # a refusal that is no proof until the server agrees that the model is not ready
    is_bad_tls: bool = False  # CALLER_ERROR from the handshake, so nothing ran and another replica may agree
    may_be_full: bool = False  # NOT_READY in words that also cover a full queue
    is_answer: bool = False  # NOT_READY as the plain "no" of a health method
    retry_after: float = 0.0  # how long to stay away; infinite forbids a retry


@dataclass(slots=True)  # not frozen, which would cost every call a microsecond
class Ending:
    """How a call ended. `reason` is None for an answer.

    `reply` is whatever came with the deciding verdict. It is None if no server had the last word.
    """

    reason: Reason | None
    reply: object
    attempts: tuple[Attempt, ...] = ()
    address: str = ""  # of the replica that answered
    duration: float = 0.0  # of the attempt that answered


@dataclass(frozen=True, slots=True)
class Listing:
    """What discovery says of a target."""

    addresses: tuple[str, ...] | None  # None if the source itself failed, so that the last listing stands
    leaving: tuple[str, ...] = ()  # still serving, but to be used only if nothing else does
    problem: str = ""  # why there are no addresses, in words for the caller
    is_refusal: bool = False  # the problem is one of configuration, so waiting will not help
    is_doubtful: bool = False  # an empty answer may be a fault of the source


@dataclass(frozen=True, slots=True)
class Wire:
    """What the core must know about a transport."""

    cancel_stops_work: bool = True
    cancel_harms_server: bool = False  # so an attempt runs on when its caller has gone
    # The server runs what has missed its deadline, so it is worth waiting for the reply: that shows the queue's length.
    hears_out_misses: bool = False
    # A stopping server goes on serving old connections, and cannot exit while one is open.
    hides_drain: bool = False
    pools_sockets: bool = False  # a connection is any number of sockets, each with one request at a time


@dataclass(frozen=True, slots=True)
class Server:
    """What can be relied on, given the name and version that a replica reports."""

    survives_cancel: bool
    answers_while_busy: bool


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
