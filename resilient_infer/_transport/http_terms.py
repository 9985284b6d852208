"""What the HTTP transport and its users share: messages, settings, headers, and the statuses of failures."""

from __future__ import annotations

import re
import ssl
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .base import Headers, Reply
from .http_upload import Upload

# The statuses of replies that are not the server's.
NOT_CONNECTED, BAD_TLS, BROKEN, TIMED_OUT = "not connected", "bad TLS", "broken", "timed out"
TOO_LARGE = "too large"

MAX_BODY = 2**31  # of a reply, in bytes: what gRPC can carry
MAX_ERROR_BODY = 2**20  # the rest of an error page is not read

USER_AGENT = "resilient-infer"  # some gateways refuse a request without one
JSON_LENGTH = "inference-header-content-length"  # binary tensors follow that many bytes of JSON

Receive = Callable[[Any], Any]  # takes each piece of a streamed reply, as `Streamed` describes

_NAME = re.compile(r"[0-9A-Za-z_!#$%&'*+.^`|~-]+")
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


class TooLarge(Exception):
    def __init__(self, limit: int) -> None:
        super().__init__(f"the reply is larger than the limit of {limit} bytes")


class WriteTimedOut(TimeoutError):
    """The `write` of a message's `Timeouts` ran out."""


class Timeouts(NamedTuple):
    """One message's own limits on each wait of its socket, as httpx has them. None is no limit."""

    connect: float | None
    write: float | None
    read: float | None


@dataclass(slots=True)
class HttpMessage:
    method: str
    path: str  # below the base path, with any query
    body: bytes | None = field(default=None, repr=False)
    attachments: Sequence[bytes] = field(default=(), repr=False)  # the drop-ins' tensors, which follow the body
    upload: Upload | None = None  # in place of a body
    timeouts: Timeouts | None = None
    # Of a V2 inference alone. They tell how to read its body, and are sent by other means.
    inference_headers: Iterable[tuple[str, Any]] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Proxy:
    address: str
    is_socks: bool = False
    tls: ssl.SSLContext | None = None  # for the connection to the proxy itself
    headers: tuple[tuple[str, bytes], ...] = field(default=(), repr=False)  # for an HTTP proxy, with any credentials
    login: tuple[bytes, bytes] | None = field(default=None, repr=False)  # the user and password for a SOCKS proxy


@dataclass(frozen=True)
class HttpSettings:
    base_path: str = ""
    authority: str | None = None  # the name to present when an address that was looked up is dialled
    server_name: str | None = None  # for TLS, where it is neither that name nor the address
    implied_ports: tuple[int, ...] = ()  # left out of the Host header, as the scheme's own is
    tls_identity: Hashable = None
    alpn: tuple[str, ...] = ()  # the protocols to offer in the TLS handshake; if none, the context is left as it is
    proxy: Proxy | None = None
    connect_timeout: float | None = None
    read_timeout: float | None = None  # for each wait on a socket
    max_body: int = MAX_BODY
    decompresses: bool = False  # a reply of status 200; the drop-ins do that later, with stock's limit and errors
    is_verbatim: bool = False  # replies of any status are kept whole and undecoded, and only errors are not streamed
    max_connections: int = 0  # to each address, from each event loop; 0 for any number
    ping_path: str = "v2/health/live"  # any reply to it shows that a socket leads to a server


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def socket_path(address: str) -> str | None:
    """The path of a Unix socket, spelt as for gRPC. None for any other address."""
    scheme, _, path = address.partition(":")
    if scheme not in ("unix", "unix-abstract") or path.isdigit():
        return None
    return path.removeprefix("//") if scheme == "unix" else f"\0{path}"


def host_of(address: str, settings: HttpSettings) -> str:
    """The authority of a request's URL."""
    return settings.authority or (address if socket_path(address) is None else "localhost")


def default_headers(address: str, settings: HttpSettings, *, has_tls: bool) -> dict[str, tuple[str, bytes]]:
    """Those that every request carries unless the caller gives them, by their names in lower case."""
    host = host_of(address, settings)
    name, _, port = host.rpartition(":")
    if port.isdigit() and int(port) in (default_port(has_tls=has_tls), *settings.implied_ports):
        host = name
    # Triton compresses a reply if it may, which takes many times longer than sending it.
    defaults = {"Host": host, "User-Agent": USER_AGENT, "Accept-Encoding": "identity"}
    return {name.lower(): (name, header_value(name, value)) for name, value in defaults.items()}


def default_port(*, has_tls: bool) -> int:
    return 443 if has_tls else 80


def request_headers(defaults: Mapping[str, tuple[str, bytes]], given: Headers) -> list[tuple[str, bytes]]:
    """All but those that frame the body, which the transport gives. Raises `ValueError` for what could add a line."""
    kept, own = {**defaults}, []
    for name, value in given:
        data, key = header_value(name, value), name.lower()
        kept.pop(key, None)
        if key not in ("content-length", "transfer-encoding"):
            own.append((name, data.strip()))
    return [*kept.values(), *own]


def header_value(name: object, value: object) -> bytes:
    """Raises `ValueError` for what could add a header. It never shows a value, which may be a secret."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not the name of a header")
    data = value if isinstance(value, bytes) else str(value).encode(errors="replace")
    if value is None or _CONTROL.search(data):
        raise ValueError(f"the header {name!r} must have a value of one line")
    return data


def is_web_page(body: bytes | memoryview) -> bool:
    return bytes(body[:64]).lstrip().lower().startswith((b"<!doctype html", b"<html"))


def status_code(reply: Reply) -> str | None:
    """None if the reply is not the server's."""
    code = "200" if reply.status == "OK" else reply.status
    return code if code.isdigit() else None
