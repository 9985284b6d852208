"""Builds the membership and the lookups of a target: for a plain one, or for a primary with its standbys."""

from __future__ import annotations

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from .effects import Effect
from .failover import FailoverMembership
from .lookups import AllLookups, Lookups
from .membership import Membership, NewMembership
from .terms import Wire


class Part(NamedTuple):
    """A plain target, or one of a failover's."""

    label: str
    addresses: Sequence[str] | None  # None if it has to be looked up
    lookup_every: float | None = None
    new_membership: NewMembership = Membership


def build(
    target: str, parts: Sequence[Part], wire: Wire, effects: list[Effect], random: Random
) -> tuple[Membership, AllLookups]:
    memberships = [part.new_membership(wire, effects, random, priority) for priority, part in enumerate(parts)]
    whole = memberships[0]
    if len(parts) > 1:
        whole = FailoverMembership(target, [part.label for part in parts], memberships, wire, effects, random)
    lookups = []
    for part, membership in zip(parts, memberships, strict=True):
        membership.set(part.addresses or ())
        is_fixed = part.addresses is not None
        lookups.append(Lookups(target, membership, effects, is_fixed=is_fixed, every=part.lookup_every))
    return whole, AllLookups(lookups, whole)
