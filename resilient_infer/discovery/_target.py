"""Parses the `url` of a client."""

from __future__ import annotations

import os
import re
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from .._core.one_address import Front
from .._settings import sources
from .._settings.terms import Redirect
from . import _file, _redirects
from ._address import (
    Address,
    Dialect,
    asks_for_tls,
    parse_address,
    parse_location,
    parse_port,
    split_items,
    split_path,
    split_scheme,
    split_url,
)
from ._dns import DnsName, join_address
from ._failover import Failover, PlainUrl
from ._kube import KubeService
from ._resolver import Resolver, UsersResolver, read_settings
from ._source import Finder

Url: TypeAlias = PlainUrl | Failover

_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_SERVICE = re.compile(rf"(?P<service>{_LABEL})(?:\.(?P<namespace>{_LABEL})(?:\.svc(?:\.{_LABEL})*\.?)?)?")


@dataclass(frozen=True, slots=True)
class Target:
    """Either fixed `addresses`, a `finder` to look them up, or the `parts` of a `Failover`."""

    label: str
    addresses: tuple[str, ...] | None = None
    finder: Finder | None = None
    authority: str | None = None  # the name to present when an address that was looked up is dialled; may lack a port
    front: Front = Front.POSSIBLE
    interval: float | None = None  # between polls of the source, if not the usual
    parts: tuple[Target, ...] = ()  # the primary first

    def unresolved(self) -> Target:
        """The same target as one replica, whose name the transport resolves."""
        return Target(self.label, (self.label,), front=self.front) if isinstance(self.finder, DnsName) else self


class Destination(NamedTuple):
    target: Target
    base_path: str  # empty, or with a slash before it and none after; always empty for gRPC
    tls: bool  # asked for by the caller or by the scheme


def parse_url(url: Url, *, http: bool, tls: bool = False) -> Destination:
    """For every kind of client. `tls` says that the caller has asked for it by another argument.

    It follows `[targets]`, and looking at the settings file is its only I/O.
    """
    dialect, redirects = Dialect(http, bool(tls)), sources.redirects()
    if isinstance(url, Failover):
        return _failover(url._targets, dialect, redirects)
    return _plain(url, dialect, redirects)


def redirects_of(url: str, *, http: bool, tls: bool = False) -> tuple[Redirect, ...]:
    """Those that `parse_url` applies to it."""
    found = _redirects.replacement((url,), Dialect(http, tls), sources.redirects())
    return found.applied if found else ()


def check_redirect(redirect: Redirect) -> None:
    """Raises ValueError if no kind of client could use its NEW."""
    errors = []
    for http in (True, False):
        try:
            _parse([_redirects.anchored(redirect)], Dialect(http, tls=False))
            return
        except ValueError as error:
            errors.append(error)
    # An error that only says which kind of client it suits would hide the real one.
    raise _blamed([redirect], min(errors, key=lambda error: "gRPC" in str(error)))


def _plain(url: PlainUrl, dialect: Dialect, redirects: tuple[Redirect, ...]) -> Destination:
    if isinstance(url, Resolver):
        return Destination(_resolver(url, dialect), "", dialect.tls)
    texts = [url] if isinstance(url, str) else url
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        kind = type(url).__name__
        raise TypeError(f"url must be a string, a list of strings, a Resolver or a Failover, not this {kind}")
    if redirects and (found := _redirects.replacement(tuple(texts), dialect, redirects)):
        return _replaced(found, dialect)
    try:
        return _parse(texts, dialect)
    except ValueError as error:
        raise ValueError(f"url: {error}") from None


def _replaced(found: _redirects.Replacement, dialect: Dialect) -> Destination:
    """TLS that the code asks for stays on, so a NEW with http:// is refused."""
    try:
        destination = _parse(found.texts, dialect._replace(tls=found.tls))
        if dialect.http and not destination.base_path:
            return destination._replace(base_path=split_path(found.base_path, dialect)[1])
    except ValueError as error:
        raise _blamed(found.applied, error) from None
    return destination


def _blamed(redirects: Sequence[Redirect], error: ValueError) -> ValueError:
    where = " and ".join(f"{each.source}, the target for {each.old!r}" for each in redirects)
    return ValueError(f"{where}: {error}")


def _failover(urls: Sequence[PlainUrl], dialect: Dialect, redirects: tuple[Redirect, ...]) -> Destination:
    """As in a list, all share TLS and a base path, and an address is taken for one server unless it has lb://."""
    tls = any(_plain(each, dialect, redirects).tls for each in urls)
    destinations = [_plain(each, dialect._replace(tls=tls), redirects) for each in urls]
    paths = {each.base_path for each in destinations} - {""}
    if len(paths) > 1:
        raise ValueError(f"url: a Failover's targets must have the same base path, not {' and '.join(sorted(paths))}")
    targets = dict.fromkeys(each.target for each in destinations)
    parts = tuple(replace(each, front=Front.NONE) if each.front is Front.POSSIBLE else each for each in targets)
    return Destination(Target(" then ".join(each.label for each in parts), parts=parts), "".join(paths), tls)


def _parse(texts: Sequence[str], dialect: Dialect) -> Destination:
    items = split_url(texts)
    if len(items) == 1 and split_scheme(items[0])[0] == "file":  # its path may hold an "@", which is no password
        return Destination(_address_file(items[0], dialect), "", dialect.tls)
    items = list(dict.fromkeys(split_items(items)))
    if not items:
        raise ValueError("it names no address")
    scheme, rest = split_scheme(items[0])
    if len(items) == 1 and scheme == "k8s":
        location, path = split_path(rest.lstrip("/"), dialect)
        return Destination(_service(location.lower()), path, dialect.tls)
    if len(items) == 1 and scheme == "lb":
        # The name is not looked up, since all of a balancer's addresses lead to the same replicas.
        address, path, *_ = parse_location(rest.lstrip("/"), dialect)
        return Destination(Target(f"lb://{address}", (address,), front=Front.BALANCER), path, dialect.tls)
    dialect = dialect._replace(tls=dialect.tls or any(map(asks_for_tls, items)))
    addresses = [parse_address(item, dialect) for item in items]
    paths = {address.path for address in addresses} - {""}  # it may follow the last address, or each
    if len(paths) > 1:
        raise ValueError(f"all replicas must have the same base path, not {' and '.join(sorted(paths))}")
    return Destination(_listed(addresses), "".join(paths), dialect.tls)


def _listed(addresses: list[Address]) -> Target:
    # Sorted, so that clients which list the same replicas in another order share what they learn.
    unique = tuple(sorted({address.text for address in addresses}))
    if len(unique) > 1 or addresses[0].name is None:
        return Target(",".join(unique), unique)
    host, port = addresses[0].name
    # A final dot only tells the resolver to skip its search domains. No certificate or route has one.
    return Target(unique[0], finder=DnsName(host, port), authority=join_address(host.removesuffix("."), port))


def _service(location: str) -> Target:
    label = f"k8s://{location}"
    name, colon, given = location.partition(":")
    match = _SERVICE.fullmatch(name)
    if match is None:
        raise ValueError(f"{label!r} must be k8s://service.namespace:port, where namespace and port may be left out")
    port: int | str | None = None
    authority = name.removesuffix(".")
    if re.fullmatch(_LABEL, given) and not given.isdigit():
        port = given
    elif colon:
        port = parse_port(given, label)
        authority = join_address(authority, port)
    finder = KubeService(match["service"], match["namespace"], port)
    return Target(label, finder=finder, authority=authority, front=Front.NONE)


def _address_file(url: str, dialect: Dialect) -> Target:
    path = re.sub(r"^//(localhost)?(?=/)", "", split_scheme(url)[1], flags=re.IGNORECASE)
    if path.startswith("//") or not path.strip("/"):
        raise ValueError("a file is named as file:///absolute/path or file:relative/path")
    # Symbolic links are not resolved, since Kubernetes updates a ConfigMap by swapping one.
    path = os.path.abspath(urllib.request.url2pathname(path))
    return Target(
        f"file://{path}", finder=_file.AddressFile(path, dialect), front=Front.NONE, interval=_file.POLL_EVERY
    )


def _resolver(resolver: Resolver, dialect: Dialect) -> Target:
    interval, authority = read_settings(resolver)
    label, finder = authority or type(resolver).__name__, UsersResolver(resolver, dialect)
    return Target(label, finder=finder, authority=authority, front=Front.NONE, interval=interval)
