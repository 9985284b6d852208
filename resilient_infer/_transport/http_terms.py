"""What every HTTP transport shares: messages, settings, and the statuses of failures."""

from __future__ import annotations

import re
import ssl
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from .._codec.inflate import inflate_start
from .base import Headers, Reply
from .tls_refusal import is_refusal, refuses_certificate

# The statuses of replies that are not the server's.
NOT_CONNECTED, BAD_TLS, BROKEN, TIMED_OUT = "not connected", "bad TLS", "broken", "timed out"
TOO_LARGE = "too large"
NOT_HTTP = "the reply is not HTTP/1.1; is this the server's HTTP port, and does it use TLS?"

MAX_BODY = 2**31  # of a reply, in bytes: what gRPC can carry
MAX_ERROR_BODY = 2**20  # the rest of an error page is not read

USER_AGENT = "resilient-infer"  # some gateways refuse a request without one
JSON_LENGTH = "inference-header-content-length"  # binary tensors follow that many bytes of JSON
TOKEN = r"[0-9A-Za-z_!#$%&'*+.^`|~-]+"

Sent = Callable[[], object]  # called when the operating system has taken the last byte of a request

_NAME = re.compile(TOKEN)
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


class TooLarge(Exception):
    def __init__(self, limit: int) -> None:
        super().__init__(f"the reply is larger than the limit of {limit} bytes")


@dataclass(slots=True)
class HttpMessage:
    method: str
    path: str  # below the base path, with any query
    body: bytes | None = field(default=None, repr=False)
    attachments: Sequence[bytes] = field(default=(), repr=False)  # the drop-ins' tensors, which follow the body


@dataclass(frozen=True)
class HttpSettings:
    base_path: str = ""
    authority: str | None = None  # the name to present when an address that was looked up is dialled
    server_name: str | None = None  # for TLS, where it is neither that name nor the address
    implied_ports: tuple[int, ...] = ()  # left out of the Host header, as the scheme's own is
    tls_identity: Hashable = None
    connect_timeout: float | None = None
    read_timeout: float | None = None  # for each wait on a socket
    max_body: int = MAX_BODY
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
    """All but Content-Length, which is the transport's to give. Raises `ValueError` for what could add a line."""
    kept, own = {**defaults}, []
    for name, value in given:
        data, key = header_value(name, value), name.lower()
        kept.pop(key, None)
        if key != "content-length":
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


def failure(status: str, error: Exception) -> Reply:
    error.__traceback__ = error.__context__ = error.__cause__ = None  # they would keep the request alive
    return Reply(status, message=str(error) or type(error).__name__, native=error)


def status_code(reply: Reply) -> str | None:
    """None if the reply is not the server's."""
    code = "200" if reply.status == "OK" else reply.status
    return code if code.isdigit() else None


def error_reply(status: str, body: bytes, headers: Headers) -> Reply:
    """Its status stands even if its body is damaged. The names of `headers` are in lower case."""
    encoding = dict(headers).get("content-encoding", "").lower()
    return Reply(status, inflate_start(body, encoding, MAX_ERROR_BODY), headers=headers)


def stands_if_cut_off(status: str) -> bool:
    """A server that refuses a request unread resets the connection as it closes, which can take its last words."""
    return status.startswith("4")


def is_bad_tls(error: BaseException, *, is_connected: bool) -> bool:
    """A refusal that will not pass, as opposed to a connection that broke. It shows that the request did not run."""
    if is_connected:
        return refuses_certificate(error)
    reason = getattr(error, "reason", None) or ""
    return isinstance(error, ssl.SSLCertVerificationError) or (
        isinstance(error, ssl.SSLError) and (is_refusal(error) or "WRONG_VERSION" in reason or "RECORD_LAYER" in reason)
    )
