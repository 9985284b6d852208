"""What the core asks the runtime to do, once the lock is released."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from .events import Event
from .state import Attempt, Node, Standing
from .terms import Route

if TYPE_CHECKING:
    from .call import Call


@dataclass(frozen=True, slots=True)
class Wake:
    """Advance this call soon."""

    call: Call


@dataclass(frozen=True, slots=True)
class Abort:
    """Cancel this attempt on the wire. It is no longer counted."""

    attempt: Attempt


@dataclass(frozen=True, slots=True)
class Disconnect:
    """Use new connections for this route from now on. The old ones finish what they carry."""

    route: Route


@dataclass(frozen=True, slots=True)
class Attend:
    """Call `Cluster.tick` now, and regularly for as long as the cluster is active."""


@dataclass(frozen=True, slots=True)
class Probe:
    """Ask a replica how it is, and pass the result to `Cluster.probed`."""

    node: Node
    standing: Standing | None  # the model to ask about
    identify: bool
    started: float
    is_fresh: bool  # send it over a new connection of its own


@dataclass(frozen=True, slots=True)
class LookUp:
    """Resolve the target, and pass the result to `Cluster.looked_up`."""


@dataclass(frozen=True, slots=True)
class Restore:
    """Run `plans.restore` for a replica that lacks something which this process has set up."""

    node: Node


Effect: TypeAlias = Wake | Abort | Disconnect | Attend | Probe | LookUp | Restore | Event
