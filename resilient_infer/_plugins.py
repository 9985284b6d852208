"""Runs a tritonclient plugin for every attempt and probe, so that its tokens can rotate."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from tritonclient._request import Request

from ._transport.base import Headers, peek

Plugin = Callable[[Request], object]


def apply_plugin(plugin: Plugin | None, headers: Mapping[str, Any] | None = None) -> Headers:
    request = Request(dict(headers or {}))  # a copy: the caller's own dict stays as it is
    if plugin is not None:
        plugin(request)
    return tuple((request.headers or {}).items())


class PluginHeaders:
    """Iterates as the headers of a call's first attempt. Calling it gives those for the next attempt."""

    __slots__ = ("_first", "_next")

    def __init__(self, plugin: Plugin | None, headers: Mapping[str, Any] | None) -> None:
        self._first: Headers
        self._next: Callable[[], Headers] | None = None
        if plugin is None:
            self._first = apply_plugin(None, headers) if headers else ()
        else:  # it is run here, so that it sees the caller's thread and its errors reach the caller
            self._first, self._next = peek(partial(apply_plugin, plugin, dict(headers or {})))

    def __call__(self) -> Headers:
        return self._first if self._next is None else self._next()

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self._first)

    def __len__(self) -> int:
        return len(self._first)

    def __str__(self) -> str:
        """As stock prints them when it is verbose."""
        return str(dict(self._first).items())

    def __repr__(self) -> str:
        return f"<headers {[name for name, _ in self._first]}>"
