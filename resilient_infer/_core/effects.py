"""What the core asks the runtime to do, once the lock is released."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from .._records import Reason
from .endpoints import Attempt, Caller, Candidate, Connection
from .events import Event
from .terms import Route


@dataclass(frozen=True, slots=True)
class Wake:
    """Advance this call soon."""

    call: Caller


@dataclass(frozen=True, slots=True)
class Abort:
    """Cancel this attempt on the wire."""

    attempt: Attempt


@dataclass(frozen=True, slots=True)
class Disconnect:
    """Connect anew for this route from now on. The old transport finishes what it carries."""

    route: Route


@dataclass(frozen=True, slots=True)
class StartTicks:
    """Call `Cluster.tick` now, and regularly until it returns False."""


@dataclass(frozen=True, slots=True)
class Probe:
    """Ask a server how it is, and pass the result to `Cluster.probed`."""

    connection: Connection
    candidate: Candidate | None  # the model to ask about
    identify: bool  # also ask for the server's name and version
    is_fresh: bool  # send it over a new transport of its own
    like: Route | None  # otherwise, if given, over the same kind of transport as the calls on this route
    generation: int
    answers: int  # how many the connection had given when the probe was sent


@dataclass(frozen=True, slots=True)
class LookUp:
    """Resolve the target, and pass the result to `Cluster.looked_up`."""

    priority: int  # of the part, if the target has standbys


@dataclass(frozen=True, slots=True)
class CountFailure:
    """A call has failed through no choice or mistake of its caller's."""

    model: str
    reason: Reason


Effect: TypeAlias = Wake | Abort | Disconnect | StartTicks | Probe | LookUp | CountFailure | Event
