"""A request whose reply is wanted piece by piece."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .base import Headers


@dataclass(slots=True)
class Streamed:
    """`receive` takes each piece of a successful reply, and is awaited on asyncio. Nothing is read until it returns.

    It returns None, or a `Reply` to end the exchange with.
    """

    request: Any
    receive: Callable[[Any], Any]


class Head(NamedTuple):
    """The first piece of an HTTP reply that is passed on verbatim. All other pieces are bytes."""

    status: int
    headers: Headers
