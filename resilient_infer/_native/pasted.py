"""A URL that was pasted whole, with the route of one model, where a client takes only the server."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from .._protocols import paths
from ..discovery._address import OF_A_FILE, split_scheme, split_url
from ..discovery._failover import Failover
from ..discovery._target import Url

# Each route, with its protocol and the method that calls it.
_ROUTES = (
    (paths.V1_PREDICT, "kserve-v1", "predict"),
    (paths.V1_EXPLAIN, "kserve-v1", "explain"),
    (paths.V2_INFER, "v2-http", "infer"),
    (paths.V2_GENERATE, "v2-http", "predict"),
    (paths.V2_STREAM, "v2-http", "stream"),
    (paths.TORCHSERVE_PREDICT, "torchserve-http", "predict"),
    (paths.TORCHSERVE_EXPLAIN, "torchserve-http", "explain"),
)


def without_route(url: Url, protocol: str) -> Url:
    """Raises `ValueError`, with the call to write, if the route is another protocol's or holds more than a name."""
    if isinstance(url, Failover):
        return Failover(*(without_route(each, protocol) for each in url._targets))
    items = _items(url)
    servers = [_of_one(each, protocol) for each in items]
    return url if servers == items else servers


def ambiguous_route(url: Url, protocol: str) -> str:
    """One that `without_route` takes off, although it could also be a gateway's prefix."""
    last = "".join(_items(url)[-1:]) if protocol == "torchserve-http" else ""
    return last.removeprefix(_of_one(last, protocol)).strip("/")


def protocols_of(url: str) -> list[str]:
    """Those whose client would take a route off this url."""
    found = []
    for protocol in dict.fromkeys(protocol for _, protocol, _ in _ROUTES):
        with contextlib.suppress(ValueError):
            found += [protocol] if without_route(url, protocol) != url else []
    return found


def _items(url: Url) -> list[str]:
    """None of a url that is not text, which is left for its parser to judge."""
    texts: Sequence[Any] = url if isinstance(url, list | tuple) else [url]
    return split_url(texts) if all(isinstance(each, str) for each in texts) else []


def _of_one(url: str, protocol: str) -> str:
    text, has_query, _ = url.partition("?")
    if "/" not in text:  # as in most addresses, and a program may make a client for each request
        return url
    if "@" in text or split_scheme(text)[0] in OF_A_FILE:  # a password must not be quoted
        return url
    for route, its_protocol, method in _ROUTES:
        if (found := re.fullmatch(rf"(?P<server>.*[^/])/{route}/?", text)) is None:
            continue
        if its_protocol == "torchserve-http" and not (found["version"] or "0")[0].isdigit():
            continue  # that is no version, so the path is a gateway's prefix
        if protocol == its_protocol and not (found["version"] or has_query):
            return found["server"]
        if its_protocol == "torchserve-http" and protocol in ("v2-http", "kserve-v1"):
            return url  # such a path may well be a gateway's prefix
        version = f", version={unquote(found['version'])!r}" if found["version"] else ""
        call = f"{method}({unquote(found['model'])!r}, ...{version}{', query_params=...' * bool(has_query)})"
        raise ValueError(
            f"url: this is the route of one model, and a client takes the server: "
            f"write Client({found['server']!r}, protocol={its_protocol!r}).{call}"
        )
    return url
