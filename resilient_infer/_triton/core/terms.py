"""How a call that depends on a server's state, or changes it, is described."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto

from ..._core.terms import CallSpec, Ending, Route, Verdict
from ..._records import Outcome

# These say that a server was not there for a request, and not what it thinks of it.
AWAY = (Outcome.NOT_SENT, Outcome.NOT_READY, Outcome.LOST)


class Operation(Enum):
    """What takes several calls, or leaves state behind. `plans` has a plan for each."""

    LOAD = auto()
    UNLOAD = auto()
    SETTINGS = auto()
    MERGE = auto()
    REGISTER = auto()
    UNREGISTER = auto()


class ModelState(Enum):
    """In order of precedence, where versions or replicas differ."""

    READY = auto()
    LOADING = auto()
    UNLOADED = auto()
    OTHER = auto()


@dataclass(eq=False, slots=True)
class StreamPin:
    """The connection that a stream uses for as long as it works."""

    route: Route | None = None

    def move_to(self, route: Route | None) -> None:
        self.route = route


@dataclass(frozen=True, slots=True)
class SequenceStep:
    id: int | str
    start: bool
    end: bool

    def __post_init__(self) -> None:
        if not isinstance(self.id, Hashable):
            raise TypeError(f"sequence_id must be a number or a string, not {self.id!r}")


@dataclass(slots=True)
class TritonSpec(CallSpec):
    sequence: SequenceStep | None = None
    uses_shared_memory: bool = False
    stream: StreamPin | None = None
    operation: Operation | None = None
    subject: str = ""  # what an operation is about: a model, a region, or which settings
    address: str | None = None  # one try, at this endpoint
    priority: int | None = None  # of the part that has the address, where that is known
    # With an address: for how long its plan waits for a stuck attempt, before it goes on without that endpoint.
    patience: float = 0.0
    may_lack_index: bool = False  # its server may be one that cannot say whether a model was unloaded on purpose

    @classmethod
    def of(cls, spec: CallSpec) -> TritonSpec:
        """The spec itself if it is one of these, and otherwise a copy that depends on no state."""
        return spec if isinstance(spec, cls) else cls(*(getattr(spec, name) for name in CallSpec.__slots__))


class Needless(Ending):
    """The server was in that state already, and has changed nothing."""


@dataclass(frozen=True, slots=True)
class UnknownSequence(Verdict):
    """The server does not hold the sequence."""


@dataclass(frozen=True, slots=True)
class UnknownRegion(Verdict):
    """The server does not hold the shared memory."""
