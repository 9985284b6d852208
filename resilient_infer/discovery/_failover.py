"""A target with standbys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from ._resolver import Resolver

PlainUrl: TypeAlias = str | Sequence[str] | Resolver


class Failover:
    """A `url` for any client. A call goes to the first of these targets that has a usable replica for its model."""

    def __init__(
        self, primary: PlainUrl | Failover, standby: PlainUrl | Failover, *others: PlainUrl | Failover
    ) -> None:
        self._targets: tuple[PlainUrl, ...] = ()
        for each in (primary, standby, *others):
            if isinstance(each, Failover):
                self._targets += each._targets
            else:
                self._targets += (tuple(each) if isinstance(each, list) else each,)

    def __repr__(self) -> str:
        return f"Failover({', '.join(map(repr, self._targets))})"
