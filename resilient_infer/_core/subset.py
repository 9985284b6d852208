"""Which endpoints of a large cluster this process uses. Each process draws its own, so load stays even.

Source: random subsetting in "Site Reliability Engineering", chapter 20, sized by load as Finagle's aperture is.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from random import Random

# Up to the least, all endpoints are used; more connections and probes would buy no better choice. The subset doubles
# whenever calls in flight outnumber it, up to the most.
LEAST, MOST = 32, 256
SHRINK_AFTER = 30.0  # of using under a quarter of it, which is longer than the gaps in bursty traffic


class Subset:
    def __init__(self, random: Random) -> None:
        self._random = random
        self._ranks: dict[str, float] = {}  # kept while an address is listed, so that a change moves few connections
        self._needed_at = -inf
        self.size = LEAST

    def choose(self, addresses: Sequence[str]) -> Sequence[str]:
        if len(addresses) <= LEAST:
            self._ranks = {}
            return addresses
        self._ranks = {each: self._ranks.get(each) or self._random.random() for each in addresses}
        return sorted(addresses, key=self._ranks.__getitem__)[: self.size]

    @property
    def has_spares(self) -> bool:
        return len(self._ranks) > self.size

    def move_to_back(self, address: str) -> None:
        self._ranks[address] = max(1.0, *self._ranks.values()) + 1

    def grow(self, calls: int, now: float) -> bool:
        if calls <= self.size or self.size >= MOST or not self.has_spares:
            return False
        self.size, self._needed_at = 2 * self.size, now
        return True

    def shrink(self, calls: int, now: float) -> bool:
        if 4 * calls >= self.size:
            self._needed_at = now
        if self.size == LEAST or now - self._needed_at < SHRINK_AFTER:
            return False
        self.size //= 2
        return True
