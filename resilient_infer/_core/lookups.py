"""When a target is looked up, and what is made of the answer.

Source: gRPC's DNS resolver, which resolves again after a failure, and keeps its last list if a lookup fails.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from .effects import Effect, LookUp
from .events import LookupFailed
from .membership import Membership
from .terms import Listing

LOOKUP_EVERY = 5.0  # the shortest TTL that cluster DNS uses
LOOKUP_AFTER_FAILURE = 1.0
# Nothing is looked up while no calls are made. After a pause this long an address may belong to another server, so
# calls wait for a new list. They wait only briefly, since the old list is better than none.
STALE_AFTER, WAIT_FOR_FRESH = 30.0, 1.0
# A standby's list may come first, so calls wait this long for the primary's. It covers a login to Kubernetes.
WAIT_FOR_PRIMARY = 3.0


class Lookups:
    def __init__(
        self, target: str, membership: Membership, effects: list[Effect], *, is_fixed: bool, every: float | None
    ) -> None:
        """A target `is_fixed` if it lists its addresses itself."""
        self._target, self._membership, self._effects = target, membership, effects
        self._every = every or LOOKUP_EVERY
        self._asked_at = inf if is_fixed else -inf
        self._has_seen_failure = False
        self.is_resolved = is_fixed
        self.is_misconfigured = False  # there is no address, for a reason that waiting will not cure
        self.stale_until = -inf  # calls wait for a new list until then
        self.problem = ""
        self.failure: object = None  # the reply for calls that find no address

    def resume(self, now: float) -> None:
        """A call is made after a pause."""
        self.is_misconfigured = False  # it may have been put right since
        if self.is_resolved and now - self._asked_at > max(STALE_AFTER, self._every):
            self.stale_until = now + WAIT_FOR_FRESH

    def await_first(self, now: float) -> None:
        if self._asked_at == -inf:
            self.stale_until = now + WAIT_FOR_PRIMARY

    def endpoint_failed(self) -> None:
        self._has_seen_failure = True

    def tick(self, now: float, *, has_waiters: bool) -> None:
        is_in_doubt = self._has_seen_failure or self.failure or has_waiters
        if now - self._asked_at >= min(self._every, LOOKUP_AFTER_FAILURE if is_in_doubt else inf):
            self._asked_at, self._has_seen_failure = now, False
            self._effects.append(LookUp(self._membership.priority))

    def confirmed(self) -> None:
        """The source is being watched, so its last answer still holds."""
        self.stale_until = -inf

    def answered(self, listing: Listing, failure: object, now: float) -> None:
        membership = self._membership
        self._asked_at, self.is_resolved, self.failure, self.stale_until = now, True, failure, -inf
        if listing.is_doubtful and listing.addresses == ():
            is_out = {address for address, endpoint in membership.endpoints.items() if None in endpoint.out}
            membership.set([address for address in membership.addresses if address not in is_out])
        elif listing.addresses is not None:
            membership.set(listing.addresses, listing.leaving)
        self.is_misconfigured = listing.is_misconfigured and not membership.members
        if listing.problem and listing.problem != self.problem:
            self._effects.append(LookupFailed(self._target, "", listing.problem))
        self.problem = listing.problem


class AllLookups:
    """Those of a whole target, which has one for each part if it has standbys."""

    def __init__(self, parts: Sequence[Lookups], whole: Membership) -> None:
        self._parts, self._whole = parts, whole
        self.stale_until = -inf  # not a property, since every call reads it

    @property
    def is_resolved(self) -> bool:
        return all(each.is_resolved for each in self._parts)

    @property
    def is_misconfigured(self) -> bool:
        return all(each.is_misconfigured for each in self._parts)

    @property
    def problem(self) -> str:
        return "; ".join(each.problem for each in self._parts if each.problem)

    @property
    def failure(self) -> object:
        return next((each.failure for each in self._parts if each.failure is not None), None)

    def resume(self, now: float) -> None:
        for each in self._parts:
            each.resume(now)
        if len(self._parts) > 1:
            self._parts[0].await_first(now)
        self._note_staleness()

    def endpoint_failed(self, priority: int) -> None:
        self._parts[priority].endpoint_failed()

    def tick(self, now: float, *, has_waiters: bool) -> None:
        for each in self._parts:
            each.tick(now, has_waiters=has_waiters)

    def confirmed(self, priority: int) -> None:
        self._parts[priority].confirmed()
        self._note_staleness()

    def answered(self, priority: int, listing: Listing, failure: object, now: float) -> None:
        self._parts[priority].answered(listing, failure, now)
        self._note_staleness()

    def _note_staleness(self) -> None:
        self.stale_until = max(each.stale_until for each in self._parts[: len(self._whole.active_parts)])
