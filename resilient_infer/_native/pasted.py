"""A URL that was pasted whole, with the route of one model, where a client takes only the server."""

from __future__ import annotations

import re
from urllib.parse import unquote

from ..discovery._address import split_scheme
from ..discovery._failover import Failover
from ..discovery._target import Url

_MODEL = r"(?P<model>[^/:,]+)(/versions/(?P<version>[^/:,]+))?"
_TORCHSERVE_MODEL = r"(?P<model>[^/,]+)(/(?P<version>\d[^/,]*))?"
# Each route, with its protocol and the method that calls it.
_ROUTES = (
    (rf"v1/models/{_MODEL}:predict", "kserve-v1", "predict"),
    (rf"v1/models/{_MODEL}:explain", "kserve-v1", "explain"),
    (rf"v2/models/{_MODEL}/infer", "v2-http", "infer"),
    (rf"v2/models/{_MODEL}/generate", "v2-http", "predict"),
    (rf"v2/models/{_MODEL}/generate_stream", "v2-http", "stream"),
    (rf"predictions/{_TORCHSERVE_MODEL}", "torchserve-http", "predict"),
    (rf"explanations/{_TORCHSERVE_MODEL}", "torchserve-http", "explain"),
)


def without_route(url: Url, protocol: str) -> Url:
    """Raises `ValueError`, with the call to write, if the route is another protocol's or holds more than a name."""
    if isinstance(url, list | tuple):
        return [_of_one(each, protocol) if isinstance(each, str) else each for each in url]
    if isinstance(url, Failover):
        return Failover(*(without_route(each, protocol) for each in url._targets))
    if not isinstance(url, str) or "/" not in url:
        return url
    return ",".join(_of_one(each, protocol) for each in url.split(","))


def ambiguous_route(url: Url, protocol: str) -> str:
    """One that `without_route` takes off, although it could also be a gateway's prefix."""
    last = url[-1] if isinstance(url, list | tuple) and url else url
    found = isinstance(last, str) and re.search(r"[^/]/((predictions|explanations)/[^/,]+)/?\s*$", last)
    return found[1] if found and protocol == "torchserve-http" and without_route(last, protocol) != last else ""


def _of_one(url: str, protocol: str) -> str:
    text, has_query, _ = url.strip().partition("?")
    if "@" in text or split_scheme(text)[0] in ("file", "unix", "unix-abstract"):  # a password must not be quoted
        return url
    for route, its_protocol, method in _ROUTES:
        if (found := re.fullmatch(rf"(?P<server>.*[^/])/{route}/?", text)) is None:
            continue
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
