"""Settings once they have been read, each with where it came from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

Value: TypeAlias = bool | int | float | None


class Setting(NamedTuple):
    value: Value
    source: str


class Redirect(NamedTuple):
    """A url in code, and what to use for it."""

    old: str
    new: str
    source: str
    folder: str  # where a relative path in `new` starts


@dataclass(frozen=True, eq=False)
class Settings:
    """Compared by identity, which makes it a cheap key for what is worked out from it."""

    policy: Mapping[str, Setting] = field(default_factory=dict)
    models: Mapping[str, Mapping[str, Setting]] = field(default_factory=dict)
    targets: tuple[Redirect, ...] = ()
