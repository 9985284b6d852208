"""Looks a name up the way the operating system does, with its search domains and hosts file."""

from __future__ import annotations

import socket
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from .. import _forks
from .._core.terms import Listing
from ._source import Polled

# These errors mean that the name has no address, as for a service scaled to zero. Any other is the resolver's own.
_NO_SUCH_NAME = (socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME))


@dataclass(frozen=True, slots=True)
class DnsName:
    host: str
    port: int

    def source(self) -> Polled:
        return Polled(partial(look_up, self.host, self.port))


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def look_up(host: str, port: int, down: Collection[str]) -> Listing:
    """Blocks, for 10 s or more if the resolver hangs. `down` lists addresses that cannot be reached."""
    try:
        with _forks.held_off():
            records = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        is_empty = getattr(error, "errno", None) in _NO_SUCH_NAME
        problem = f"DNS resolution failed for {join_address(host, port)}: {error}"
        return Listing(() if is_empty else None, problem=problem, is_doubtful=True)
    addresses = sorted({join_address(str(record[4][0]), port) for record in records})
    # A server with an address in each family would count as two. Triton listens on IPv4 by default.
    ipv4 = [address for address in addresses if not address.startswith("[")]
    return Listing(tuple(addresses if all(address in down for address in ipv4) else ipv4))
