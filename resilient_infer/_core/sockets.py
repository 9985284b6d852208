"""How many requests an endpoint may have where each takes a socket. Source: Envoy's circuit breaker on connections.

Further calls queue in the core and not in a pool, where their wait would pass for the server's slowness.
"""

from __future__ import annotations

from math import inf

from .._records import Reason
from .effects import Effect
from .endpoints import Endpoint, Usage
from .events import Waiting
from .terms import Wire

LEAST_EACH = 4  # so that an endpoint that has frozen with all the sockets does not shut the others out
# After descriptors have run out, an endpoint keeps this share of the sockets that it had, for this many seconds. The
# rest is for probes and for the program's own files.
KEPT, HOLDS = 0.75, 10.0

_RAN_OUT = f"{Reason.NO_DESCRIPTORS.value}; close some, or raise `ulimit -n`"


class SocketLimit:
    """A stream counts until its first item, since after that its end may depend on the caller's other calls."""

    def __init__(self, target: str, wire: Wire, usage: Usage, effects: list[Effect]) -> None:
        self._target, self._usage, self._effects = target, usage, effects
        self._most, self._most_each = wire.most_sockets, wire.most_sockets_each
        self._lower = min(self._most, self._most_each)
        self._lowered: dict[Endpoint, int] = {}
        self._lowered_until = -inf

    def may_hold(self, now: float) -> bool:
        """False if no call is likely to be waiting for a socket, and `is_full` is False everywhere."""
        usage = self._usage
        return usage.awaited >= self._lower or usage.calls > self._lower or now < self._lowered_until

    def is_full(self, endpoint: Endpoint, now: float) -> bool:
        most = self._most_each if self._usage.awaited < self._most else LEAST_EACH
        if now < self._lowered_until:
            most = min(most, self._lowered.get(endpoint, inf))
        return endpoint.awaited + 1 > max(most, 1)

    def ran_out(self, endpoint: Endpoint, now: float) -> None:
        """No socket could be opened for an attempt, which has finished."""
        if now >= self._lowered_until:
            self._lowered.clear()
            self._effects.append(Waiting(self._target, "", _RAN_OUT))
        self._lowered[endpoint], self._lowered_until = int(KEPT * endpoint.awaited), now + HOLDS
