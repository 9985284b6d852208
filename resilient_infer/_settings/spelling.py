"""Finds the name that a person meant."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

# How alike two names must be, as difflib measures it, for one to be suggested and for it to be surely a slip.
ALIKE, NEARLY_THE_SAME = 0.6, 0.8


def nearest(name: str, known: Iterable[str], likeness: float = ALIKE) -> str | None:
    """`known` is in lower case."""
    return next(iter(difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=likeness)), None)
