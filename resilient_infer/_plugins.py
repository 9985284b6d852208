"""Runs a tritonclient plugin for every attempt and probe, so that its tokens can rotate."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from time import monotonic
from typing import Any

from tritonclient._request import Request

from ._transport.base import FRESH_FOR, Headers

Plugin = Callable[[Request], object]


def apply_plugin(plugin: Plugin | None, headers: Mapping[str, Any] | None = None) -> Headers:
    request = Request(dict(headers or {}))  # a copy: the caller's own dict stays as it is
    if plugin is not None:
        plugin(request)
    return tuple((request.headers or {}).items())


class PluginHeaders:
    """Iterates as the headers of a call's first attempt. Calling it gives those for the next attempt."""

    __slots__ = ("_first", "_fresh_until", "_given", "_plugin")

    def __init__(self, plugin: Plugin | None, headers: Mapping[str, Any] | None) -> None:
        self._plugin = plugin
        self._given = dict(headers) if headers else None
        # Run here, so that the plugin sees the caller's thread and its errors reach the caller.
        self._first = apply_plugin(plugin, headers) if plugin is not None or headers else ()
        self._fresh_until = 0.0 if plugin is None else monotonic() + FRESH_FOR

    def __call__(self) -> Headers:
        if self._plugin is None:
            return self._first
        fresh_until, self._fresh_until = self._fresh_until, 0.0
        return self._first if monotonic() < fresh_until else apply_plugin(self._plugin, self._given)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self._first)

    def __len__(self) -> int:
        return len(self._first)

    def __str__(self) -> str:
        """As stock prints them when it is verbose."""
        return str(dict(self._first).items())

    def __repr__(self) -> str:
        return f"<headers {[name for name, _ in self._first]}>"
