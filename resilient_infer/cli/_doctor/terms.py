"""A piece of advice, and what its wordings share."""

from __future__ import annotations

from typing import Literal, NamedTuple

EXAMPLES = 3


class Advice(NamedTuple):
    level: Literal["problem", "note"]
    code: str
    text: str
    replicas: tuple[str, ...] = ()


def some(names: list[str] | tuple[str, ...]) -> str:
    more = len(names) - EXAMPLES
    return ", ".join(names[:EXAMPLES]) + (f" and {more} more" if more > 0 else "")


def problem(code: str, text: str) -> Advice:
    return Advice("problem", code, text)
