"""What `client.replicas()` shows: one entry for each listed address."""

from __future__ import annotations

from collections import Counter

from .._records import Replica
from .membership import Membership


def snapshot(membership: Membership, now: float) -> tuple[Replica, ...]:
    return tuple(replica for part in membership.parts for replica in _of_part(part, now))


def _of_part(membership: Membership, now: float) -> tuple[Replica, ...]:
    in_flight: Counter[str] = Counter()
    for route, connection in membership.connections.items():
        in_flight[route.address] += len(connection.attempts)
    serving = [_describe(membership, address, in_flight[address], now) for address in membership.addresses]
    leaving = [Replica(address, "out", "it is leaving", in_flight[address], None, {}) for address in membership.leaving]
    return (*serving, *leaving)


def _describe(membership: Membership, address: str, in_flight: int, now: float) -> Replica:
    endpoint = membership.endpoints.get(address)
    if endpoint is None:  # it is outside this process's subset
        return Replica(address, "up", "", in_flight, None, {})
    models_out = {label: breaker.why for label, breaker in endpoint.out.items() if label is not None}
    if (breaker := endpoint.out.get(None)) is None:
        return Replica(address, "up", "", in_flight, endpoint.latency, models_out)
    return Replica(address, breaker.state(now), breaker.why, in_flight, endpoint.latency, models_out)
