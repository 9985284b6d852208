"""Finds what `[targets]` or `run --target` puts in the place of a url."""

from __future__ import annotations

import os
import re
import urllib.request
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from .._settings.terms import Redirect
from ._address import (
    DEFAULT_PORTS,
    OF_A_FILE,
    Dialect,
    asks_for_tls,
    parse_location,
    split_scheme,
    split_url,
)

# These say how to reach a host, and do not make it another one.
_OF_A_HOST = ("", "http", "https", "grpc", "grpcs", "dns", "ipv4", "ipv6")
_REMEMBERED = 256  # urls; a program has a few, and may make a client of each for every request


class Replacement(NamedTuple):
    texts: tuple[str, ...]
    base_path: str  # that of the url in code, for a replacement that has none
    tls: bool  # asked for in code, by an argument or a scheme
    applied: tuple[Redirect, ...]


class _Place(NamedTuple):
    """A url without what differs between its spellings."""

    locations: frozenset[str]
    path: str


@lru_cache(maxsize=_REMEMBERED)
def replacement(texts: tuple[str, ...], dialect: Dialect, redirects: tuple[Redirect, ...]) -> Replacement | None:
    """A list is replaced as a whole if some OLD is that list, and otherwise address by address."""
    items = split_url(texts)
    dialect = dialect._replace(tls=dialect.tls or any(map(asks_for_tls, items)))
    whole = _place(items, dialect)
    olds = [(each, _place(split_url([each.old]), dialect)) for each in redirects]
    if whole_match := _best(whole, olds):
        matches = [whole_match]
        replaced = [anchored(whole_match[0])]
    else:
        each_match = [_best(_place([item], dialect)._replace(path=whole.path), olds) for item in items]
        matches = [match for match in each_match if match]
        replaced = [anchored(match[0]) if match else item for item, match in zip(items, each_match, strict=True)]
    if not matches:
        return None
    base_path = "" if any(old.path for _, old in matches) else whole.path
    applied = tuple(dict.fromkeys(redirect for redirect, _ in matches))
    return Replacement(tuple(dict.fromkeys(replaced)), base_path, dialect.tls, applied)


def anchored(redirect: Redirect) -> str:
    """Its NEW, with a relative path made absolute, so that it means the same in every directory."""
    items = []
    for item in split_url([redirect.new]):
        scheme, rest = split_scheme(item)
        if scheme in ("file", "unix") and rest and not rest.startswith("/"):
            folder = urllib.request.pathname2url(redirect.folder) if scheme == "file" else redirect.folder
            item = f"{scheme}:{os.path.join(folder, rest)}"
        items.append(item)
    return ",".join(items)


def _best(place: _Place, olds: Sequence[tuple[Redirect, _Place]]) -> tuple[Redirect, _Place] | None:
    """From the first source that has a match, one that names the path if there is one."""
    fitting = [(each, old) for each, old in olds if old.locations == place.locations and old.path in ("", place.path)]
    first = [(each, old) for each, old in fitting if each.source == fitting[0][0].source]
    return max(first, key=lambda match: bool(match[1].path), default=None)


def _place(items: Sequence[str], dialect: Dialect) -> _Place:
    located = [_locate(item, dialect) for item in items]
    return _Place(frozenset(location for location, _ in located), max((path for _, path in located), default=""))


def _locate(item: str, dialect: Dialect) -> tuple[str, str]:
    scheme, rest = split_scheme(item)
    if scheme in OF_A_FILE:
        return f"{scheme}:{re.sub('^//(?=/)', '', rest)}", ""
    location, slash, path = rest.lstrip("/").partition("/")
    path = (slash + path).rstrip("/")
    if scheme not in _OF_A_HOST:
        return f"{scheme}://{location.lower()}", path
    try:
        return parse_location(location, dialect, DEFAULT_PORTS.get(scheme)).text, path
    except ValueError:
        return location.lower(), path
