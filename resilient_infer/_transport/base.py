"""The interface that the runtime needs from every transport."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from time import monotonic
from typing import Any, Protocol

from .._core.terms import Route, Wire

# A call to an address that drops packets goes elsewhere only after this. gRPC's own is 20 s, stock HTTP's 60 s.
CONNECT_TIMEOUT = 5.0

# Headers may hold a token that expires, so a first attempt that had to wait longer than this asks for them again.
FRESH_FOR = 0.1
SHORTEST_WAIT = 1e-3  # to a socket, a limit of zero means something else

Headers = Sequence[tuple[str, Any]]


class Source(Enum):
    """Whose words a failure holds. A model can raise any, so the words themselves do not say."""

    FRONT_END = auto()  # the server's, before any model had the request
    MODEL = auto()
    IN_DOUBT = auto()  # they read like our own end's, and a check did not bear that out


@dataclass(slots=True)
class Reply:
    """How one attempt ended on the wire. A failure is a reply too; transports raise only for bad arguments."""

    status: str  # "OK", or the protocol's name for the failure
    body: Any = field(default=b"", repr=False)  # bytes, or over HTTP a read-only view if it holds large tensors
    message: str = ""
    debug: str | None = None
    headers: Headers = ()
    trailers: Headers = ()
    native: Exception | None = None  # what the library beneath raised, for callers that catch its types
    is_unsent: bool = False  # this answered a ping, so the request itself never left
    raised: Exception | None = None  # the caller's own code or arguments failed, and nothing was sent
    source: Source | None = None  # where the wire tells
    advice: str = ""  # our own words on the cause of a failure, and its fix


def peek(for_attempt: Callable[[], Headers]) -> tuple[Headers, Callable[[], Headers]]:
    """The headers of a call's first attempt, and a source that gives those next unless they have grown stale."""
    unused, fresh_until = [first := for_attempt()], monotonic() + FRESH_FOR
    return first, lambda: unused.pop() if unused and monotonic() < fresh_until else for_attempt()


def host_in(headers: Iterable[tuple[str, Any]]) -> str | None:
    """The value of the Host header, by which an ingress chooses a service. Host names ignore case."""
    for name, value in headers:
        if name.lower() == "host":
            return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip().lower()
    return None


Cancel = Callable[[], object]
Sent = Callable[[], object]  # called at most once, on any thread, when the request's last byte has been written


class Connection(Protocol):
    @property
    def is_torn(self) -> bool:
        """An exception, such as Ctrl-C, has left a call half started. Only closing ends that call."""

    def call(
        self,
        message: Any,
        headers: Headers,
        timeout: float | None,
        offer: Callable[[Cancel], None] | None = None,
        sent: Sent | None = None,
    ) -> Reply:
        """Block until the reply. `offer` is handed a function that ends this call, and no other, from any thread."""

    def start(
        self,
        message: Any,
        headers: Headers,
        timeout: float | None,
        done: Callable[[Reply], None],
        sent: Sent | None = None,
    ) -> Cancel:
        """Return at once, with a function that cancels. `done` is called exactly once, on any thread."""

    def close(self) -> None: ...


class AsyncConnection(Protocol):
    async def call(self, message: Any, headers: Headers, timeout: float | None, sent: Sent | None = None) -> Reply: ...

    async def close(self) -> None: ...


class Duplex(Protocol):
    """An open stream. Its methods do not block, and may be called from any thread."""

    def send(self, body: bytes, sent: Sent | None) -> None: ...

    def has_room(self) -> bool:
        """False while much of what was sent has yet to be written."""

    def finish(self) -> None:
        """Nothing more will be sent."""

    def cancel(self) -> None: ...


class Transport(Protocol):
    wire: Wire
    # Whether a blocking call outlasts its timeout and a cancel for as long as a frozen server holds up its write.
    writes_hold_caller: bool
    # Whether a blocking call that is given `offer` leaves the socket that all other calls of its connection share.
    cancels_on_own_socket: bool
    # Whether `start` makes a new thread whenever its connection has no other started call.
    starts_thread_when_idle: bool

    @property
    def identity(self) -> Hashable:
        """Equal for transports whose connections are interchangeable."""

    def connect(self, route: Route) -> Connection:
        """Does not block: the first call makes the connection."""

    def connect_async(self, route: Route) -> AsyncConnection: ...

    def is_direct(self, route: Route) -> bool:
        """Whether its address is dialled as it stands, with no proxy or resolver of gRPC's in between."""

    def unreachable(self, message: str) -> Reply:
        """The reply for a target that has no address to try."""
