"""A request whose reply is wanted piece by piece."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .base import Headers, Reply

# Blocks for the next part of a reply, and passes it to `receive`. Returns a reply if that ends the exchange.
Read = Callable[[], Reply | None]


@dataclass(slots=True)
class Streamed:
    """`receive` takes each piece of a successful reply, and is awaited on asyncio. Nothing is read until it returns.

    It returns None, or a `Reply` to end the exchange with.

    A blocking transport may call `lend` between reads, which can have another thread do some of them.
    """

    request: Any
    receive: Callable[[Any], Any]
    lend: Callable[[Read], Reply | None] | None = None


class Head(NamedTuple):
    """The first piece of an HTTP reply that is passed on verbatim. All other pieces are bytes."""

    status: int
    headers: Headers
