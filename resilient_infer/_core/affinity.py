"""Where a call with a key would like to go. Every process gives the same answer, without talking to the others.

Sources: rendezvous hashing (Thaler and Ravishankar), under which a change of endpoints moves only their own keys, and
the bounded loads of Mirrokni, Thorup and Zadimoghaddam.
"""

from __future__ import annotations

from collections.abc import Sequence
from hashlib import blake2b
from typing import SupportsIndex

from .balancer import cost_of
from .endpoints import Candidate, Model
from .latency import Latency
from .membership import Membership

# A candidate loses its place once it has this many times the mean calls of the others, and this many more. A process
# sees only its own few calls, so a bound in proportion alone would be crossed by a single one.
BUSIER_FACTOR, BUSIER_BY = 1.25, 2

Affinity = str | bytes | SupportsIndex | None


def key_for(affinity: Affinity) -> bytes | None:
    """17 and "17" are one key, since services pass ids on as text. An empty one is none, as for an unknown user."""
    if isinstance(affinity, SupportsIndex) and not (isinstance(affinity, bool) or hasattr(affinity, "__len__")):
        affinity = str(affinity.__index__())
    if isinstance(affinity, str):
        return affinity.encode(errors="surrogatepass") or None
    if affinity is None or isinstance(affinity, bytes):
        return affinity or None
    raise TypeError(f"affinity must be a string, bytes or an integer, not a {type(affinity).__name__}")


def places(key: bytes, candidates: Sequence[Candidate], latency: Latency | None, now: float) -> dict[Candidate, int]:
    """The least is the most preferred. A candidate that is clearly busier, slower or failing has none.

    Nor has one where the call would queue, while there is another where it would not.
    """
    calls = {each: len(each.connection.attempts) for each in candidates if not (each.cause or each.connection.tier)}
    total, found = sum(calls.values()), {}
    if total and latency is not None and not latency.queueing.is_likely(min(calls.values())):
        candidates = [each for each in candidates if not latency.queueing.is_likely(len(each.connection.attempts))]
    for each in candidates:
        mean = (total - calls.get(each, 0)) / max(1, len(calls) - (each in calls))
        if cost_of(each, now) - 1 < BUSIER_FACTOR * mean + BUSIER_BY:  # the cost of an idle, healthy candidate is 1
            found[each] = _score(key, each.connection.route.address)
    return found


def with_preferred(
    key: bytes, model: Model, candidates: Sequence[Candidate], membership: Membership
) -> Sequence[Candidate]:
    """In a large cluster each process has its own subset as members, which may lack the endpoint that has the key."""
    if len(membership.addresses) <= len(candidates):
        return candidates
    for part in membership.active_parts:
        address = min(part.addresses, key=lambda each: _score(key, each), default=None)
        if address is not None and not any(each.connection.route.address == address for each in candidates):
            candidates = [part.connection(address).candidate(model), *candidates]
    return candidates


def _score(key: bytes, address: str) -> int:
    return int.from_bytes(blake2b(key + address.encode(), digest_size=8).digest(), "big")
