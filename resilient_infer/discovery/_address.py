"""Reads addresses as people type them, whether in a `url`, in a file or from a resolver."""

from __future__ import annotations

import ipaddress
import os
import re
import string
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from urllib.parse import quote

from ._dns import join_address

# A host may have the name of a scheme, as in dns:8001.
_SCHEME = re.compile(
    r"(?:(?P<known>dns|ipv[46]|unix|unix-abstract|file|xds|google-c2p|vsock):(?!\d+(?:[,/\s]|$))"
    r"|(?P<other>[a-z][a-z0-9+.-]*):(?=//))",
    re.IGNORECASE,
)
_HOST_PORT = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>[\w.-]+))(?::(?P<port>[^:]*))?")
_SOCKETS = ("unix", "unix-abstract")
OF_A_FILE = ("file", *_SOCKETS)  # all that follows these schemes is the name of one
# gRPC resolves these schemes itself, as it does dns://server/name.
_LEFT_TO_GRPC = ("xds", "google-c2p", "vsock")
DEFAULT_PORTS = {"http": 80, "https": 443}
_TLS_OF_SCHEME = {"http": False, "https": True, "grpcs": True}
_FORMS = "use host:port, a list of those, or one of dns:///, k8s://, lb://, file://, unix:, http:// and https://"


class Dialect(NamedTuple):
    """How the client will speak to the addresses."""

    http: bool
    tls: bool


class Address(NamedTuple):
    text: str  # what a transport dials
    path: str = ""
    name: tuple[str, int] | None = None  # the host and port, if the host may stand for several servers
    lacks_port: bool = False  # neither the text nor its scheme gave one


def split_scheme(item: str) -> tuple[str, str]:
    match = _SCHEME.match(item)
    return (match[0][:-1].lower(), item[match.end() :]) if match else ("", item)


def split_list(texts: Iterable[str]) -> list[str]:
    """Splits at commas and line ends."""
    return [item for text in texts for part in re.split(r"[,\r\n]", text) if (item := part.strip("\ufeff").strip())]


def split_url(texts: Sequence[str]) -> list[str]:
    """As `split_list`, except for a file, whose path may hold commas."""
    whole = texts[0].strip().rstrip(",") if len(texts) == 1 else ""
    return [whole] if split_scheme(whole)[0] == "file" else split_list(texts)


def split_items(texts: Iterable[str]) -> list[str]:
    """As `split_list`, but it refuses passwords and queries, so errors may quote what it returns."""
    items = split_list(texts)
    for item in items:
        if split_scheme(item)[0] in _SOCKETS:
            continue
        if "@" in item:
            raise ValueError("an address cannot hold a user name or password; send those in a header or by a plugin")
        if "?" in item or "#" in item:
            raise ValueError("an address cannot have a query or a fragment; remove the '?' or '#' and what follows")
    return items


def asks_for_tls(item: str) -> bool:
    return _TLS_OF_SCHEME.get(split_scheme(item)[0], False)


def parse_address(item: str, dialect: Dialect) -> Address:
    scheme, rest = split_scheme(item)
    if scheme in _SOCKETS:
        return _socket(item, scheme, rest)
    if scheme in _LEFT_TO_GRPC or (scheme == "dns" and re.match(r"//[^/]+/.", rest)):
        _require_grpc(item, dialect)
        return Address(f"{scheme}:{rest}")
    if scheme in ("grpc", "grpcs"):
        _require_grpc(item, dialect)
    elif scheme in ("k8s", "lb", "file"):
        raise ValueError(f"{item!r} cannot be one of several addresses")
    elif scheme not in ("", "dns", "ipv4", "ipv6", "http", "https"):
        raise ValueError(f"{item!r} has the unsupported scheme {scheme!r}; {_FORMS}")
    if _TLS_OF_SCHEME.get(scheme, dialect.tls) != dialect.tls:
        state = "on, by ssl=True or another address" if dialect.tls else "off; pass ssl=True"
        raise ValueError(f"the scheme of {item!r} cannot be used while TLS is {state}")
    return parse_location(rest.lstrip("/") if scheme else rest, dialect, DEFAULT_PORTS.get(scheme))


def parse_listed(texts: Iterable[str], dialect: Dialect) -> list[str]:
    """Addresses that arrive after the client was made, so that they cannot set its base path."""
    addresses = []
    for item in split_items(texts):
        address = parse_address(item, dialect)
        if address.path:
            raise ValueError(f"{item!r} cannot have a path")
        # Without this check any stray word, such as a heading, would become a replica.
        if address.lacks_port:
            raise ValueError(f"{item!r} has no port")
        addresses.append(address.text)
    return addresses


def parse_location(text: str, dialect: Dialect, default_port: int | None = None) -> Address:
    """Parses `host[:port][/path]`."""
    if not text:
        raise ValueError("the scheme is followed by no address")
    location, path = split_path(text, dialect)
    host, given = split_host_port(location or text)
    port = given or default_port or DEFAULT_PORTS["http" if dialect.http and not dialect.tls else "https"]
    # The addresses of localhost are all one server.
    is_one_server = _ip(host) is not None or host.removesuffix(".") == "localhost"
    return Address(join_address(host, port), path, None if is_one_server else (host, port), not (given or default_port))


def split_path(text: str, dialect: Dialect) -> tuple[str, str]:
    location, slash, path = text.partition("/")
    path = (slash + path).rstrip("/")
    if location.endswith(":") and path:
        raise ValueError(f"{text!r} is not host:port, and a scheme ends in '://'")
    if location and path and not dialect.http:
        raise ValueError(f"{text!r} has the path {path!r}, which gRPC cannot use")
    if re.search(r"[\s\x00-\x1f\x7f]", path):
        raise ValueError(f"the path of {text!r} holds a space or a control character")
    return location, quote(path, safe=string.punctuation)


def split_host_port(text: str) -> tuple[str, int | None]:
    if ":" in text and (bare := _ip(text)):
        front, _, last = text.rpartition(":")
        if _ip(front) and last.isdigit():
            raise ValueError(f"{text!r} needs brackets: '[{front}]:{last}', or '[{text}]' if it has no port")
        return bare, None
    match = _HOST_PORT.fullmatch(text)
    if match is None or text.isdigit() or (match["v6"] and not _ip(match["v6"])):
        raise ValueError(f"{text!r} is not host:port")
    host = match["v6"] or match["host"]
    return _ip(host) or _name(host), None if match["port"] is None else parse_port(match["port"], text)


def parse_port(port: str, where: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,9}", port) and 0 < int(port) < 65536):
        raise ValueError(f"the port of {where!r} must be a number from 1 to 65535")
    return int(port)


def _name(host: str) -> str:
    if re.fullmatch(r"\d*(\.\d*)+", host):
        raise ValueError(f"{host!r} is not an IP address")
    try:
        return host.encode("idna").decode().lower()
    except UnicodeError:
        raise ValueError(f"{host!r} is not a host name: a part of it is empty or too long") from None


def _ip(host: str) -> str | None:
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        return None


def _socket(item: str, scheme: str, rest: str) -> Address:
    if not rest.strip("/") or (scheme == "unix" and re.match(r"//[^/]", rest)):
        raise ValueError(f"{item!r} must be unix:/path, unix:///path or unix-abstract:name")
    return Address(f"unix:{os.path.abspath(rest.removeprefix('//'))}" if scheme == "unix" else f"{scheme}:{rest}")


def _require_grpc(item: str, dialect: Dialect) -> None:
    if dialect.http:
        raise ValueError(f"only the gRPC clients can use {item!r}")
