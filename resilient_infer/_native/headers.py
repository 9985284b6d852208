"""The headers of a client and of its calls, which gRPC calls metadata."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

from .._transport.base import Headers, host_in
from .._transport.http_terms import header_value

GivenHeaders: TypeAlias = (
    Mapping[str, str | bytes] | Callable[[], Mapping[str, str | bytes] | Awaitable[Mapping[str, str | bytes]]] | None
)


class Awaited:
    """An async function that gives headers. Probes run on threads, so they get what it gave last."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self._latest: Headers = ()

    def __call__(self) -> Headers:
        return self._latest

    async def fetch(self) -> Headers:
        fetched = checked(await self._function())
        if host_in(fetched) is not None:  # it chooses the service, which has to be known before the call starts
            raise ValueError(
                "an async function cannot give the Host header; give that in a dict, to the client or the call"
            )
        self._latest = fetched
        return self._latest


async def fetch(given: Callable[[], Headers]) -> Headers:
    return await given.fetch() if isinstance(given, Awaited) else given()


def source(given: GivenHeaders, *, may_await: bool) -> Callable[[], Headers]:
    """A mapping is checked and copied now. A function is called each time, so that its tokens can rotate."""
    if given is None:
        return tuple
    if callable(given) and any(map(inspect.iscoroutinefunction, (given, type(given).__call__))):
        if not may_await:
            raise TypeError("headers is an async function, which only AsyncClient can await")
        return Awaited(given)
    if callable(given):
        return lambda: checked(given())
    fixed = checked(given)
    return lambda: fixed


def checked(headers: object) -> Headers:
    """Errors never show a value, which may be a secret."""
    if inspect.iscoroutine(headers):
        headers.close()
        raise TypeError(
            "the function for headers returned a coroutine; on AsyncClient, pass the `async def` function itself"
        )
    if not isinstance(headers, Mapping):
        raise TypeError(f"headers must be a mapping or a function that returns one, not a {type(headers).__name__}")
    for name, value in headers.items():
        if not isinstance(value, str | bytes):
            raise TypeError(f"the header {name!r} must have a string as its value, not a {type(value).__name__}")
        is_binary = isinstance(value, bytes) and str(name).lower().endswith("-bin")  # gRPC encodes these
        header_value(name, b"" if is_binary else value)
    return tuple((name.lower(), value) for name, value in headers.items())


def merge(*layers: Headers) -> Headers:
    """The later ones win."""
    return tuple({name: value for layer in layers for name, value in layer}.items())
