"""The user's own source of addresses."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from math import inf

from .._core.lookups import LOOKUP_EVERY
from .._core.terms import Listing
from ._address import Dialect, parse_listed, split_host_port, split_items
from ._dns import join_address
from ._source import Polled


class Resolver(ABC):
    """Subclass this, and pass an instance as a client's `url`. Clients that are given one object share a fleet."""

    interval: float = LOOKUP_EVERY
    """Seconds between calls of `resolve` while the client is in use. After a failure, one at most."""

    authority: str | None = None
    """The `Host` header, gRPC authority and TLS server name for every replica. By default, each one's address."""

    @abstractmethod
    def resolve(self) -> Iterable[str]:
        """Every replica, as `host:port`. Runs on a background thread, and may block.

        An empty result means that there are none. If it raises, the last result stands.
        """


def read_settings(resolver: Resolver) -> tuple[float, str | None]:
    name, interval, authority = type(resolver).__name__, resolver.interval, resolver.authority
    if inspect.iscoroutinefunction(resolver.resolve) or inspect.isasyncgenfunction(resolver.resolve):
        raise TypeError(f"{name}.resolve must not be async: it runs on a thread of its own, and may block")
    if isinstance(interval, bool) or not isinstance(interval, int | float) or not 0 < interval < inf:
        raise ValueError(f"{name}.interval must be a number of seconds above 0, not {interval!r}")
    if authority is None:
        return interval, None
    try:
        (item,) = split_items([authority])
        host, port = split_host_port(item)
    except (TypeError, ValueError):
        raise ValueError(f"{name}.authority must be None, a host or host:port") from None
    return interval, join_address(host, port or 0).removesuffix(":0")


class UsersResolver:
    """Compares by the resolver's identity, since a user's class may be unhashable or equal to another."""

    def __init__(self, resolver: Resolver, dialect: Dialect) -> None:
        self._resolver, self._dialect = resolver, dialect

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UsersResolver) and self._resolver is other._resolver

    def __hash__(self) -> int:
        return id(self._resolver)

    def source(self) -> Polled:
        return Polled(self._poll)

    def _poll(self, down: Collection[str]) -> Listing:
        method = f"{type(self._resolver).__name__}.resolve()"
        try:
            answer: object = self._resolver.resolve()
            if isinstance(answer, Iterable) and not isinstance(answer, str | bytes):
                # If `resolve` is a generator, its errors are raised here.
                answer = list(answer)
        except Exception as error:
            return Listing(None, problem=f"{method} raised {error!r}")
        try:
            addresses = tuple(sorted(set(parse_listed(_strings(answer), self._dialect))))
        except ValueError as error:
            return Listing(None, problem=f"{method}: {error}", is_misconfigured=True)
        return Listing(addresses, problem="" if addresses else f"{method} returned no address")


def _strings(answer: object) -> list[str]:
    if not isinstance(answer, list):
        raise ValueError(f"it must return a list of host:port strings, not {type(answer).__name__}")
    for text in answer:
        if not isinstance(text, str):
            raise ValueError(f"each address must be a host:port string, not {type(text).__name__}")
    return answer
