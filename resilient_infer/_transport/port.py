"""Finds out what a port speaks, for a replica that did not understand us. It sends none of the user's headers."""

from __future__ import annotations

import contextlib
import re
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic

from .base import Reply
from .grpc_connecting import CANNOT_CONNECT
from .http1 import NOT_HTTP
from .http_terms import socket_path, split_address
from .tls import TlsConfig, build_context
from .tls_refusal import is_refusal

_HTTP_2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_SETTINGS_FRAME = b"\x04"
_HTTP_1_REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
# How gRPC fails to connect to a port that is open. An HTTP server may answer its greeting, or just close.
_NOT_GRPC = re.compile(CANNOT_CONNECT + r".*(Socket closed|Connection reset|Broken pipe|http1\.x|parsing HTTP/2|ALPN)")


@dataclass(frozen=True)
class Port:
    is_open: bool = False
    has_tls: bool = False
    speaks_grpc: bool = False  # or at least HTTP/2
    speaks_http: bool = False

    @property
    def is_plain(self) -> bool:
        return not self.has_tls and (self.speaks_grpc or self.speaks_http)

    def speaks_only_other(self, *, is_grpc: bool) -> bool:
        """Than the protocol of a client that `is_grpc`, or else HTTP."""
        return (self.speaks_grpc, self.speaks_http) == (not is_grpc, is_grpc)


def may_be_wrong_port(failure: Reply) -> bool:
    return failure.message == NOT_HTTP or (failure.status == "UNAVAILABLE" and bool(_NOT_GRPC.match(failure.message)))


def inspect_port(address: str, server_name: str | None, timeout: float) -> Port:
    step = timeout / 3  # a server may answer what it cannot read with silence
    is_open = has_tls = False
    try:
        with _connect(address, step) as sock:
            is_open = True
            _secure(sock, server_name, ["h2", "http/1.1"]).close()
            has_tls = True
    except (OSError, ValueError) as error:
        has_tls = is_refusal(error)
    if not is_open:
        return Port()

    def answer_to(request: bytes, protocol: str) -> bytes:
        deadline, received = monotonic() + step, b""
        with (
            contextlib.suppress(OSError, ValueError),
            _connect(address, step) as plain,
            _secure(plain, server_name, [protocol]) if has_tls else plain as sock,
        ):
            sock.sendall(request)
            while len(received) < 5 and monotonic() < deadline and (piece := sock.recv(64)):
                received += piece
        return received

    # HTTP first, or a server of both that starts in between would pass for one without gRPC.
    speaks_http = answer_to(_HTTP_1_REQUEST, "http/1.1").startswith(b"HTTP/")
    return Port(True, has_tls, answer_to(_HTTP_2_GREETING, "h2")[3:4] == _SETTINGS_FRAME, speaks_http)


@contextlib.contextmanager
def _connect(address: str, timeout: float) -> Iterator[socket.socket]:
    path = socket_path(address)
    with (
        socket.create_connection(split_address(address), timeout)
        if path is None
        else socket.socket(socket.AF_UNIX) as sock
    ):
        if path is not None:
            sock.settimeout(timeout)
            sock.connect(path)
        yield sock


def _secure(sock: socket.socket, server_name: str | None, protocols: list[str]) -> socket.socket:
    context = build_context(TlsConfig(verifies=False, alpn=tuple(protocols)))  # nothing is sent that matters
    return context.wrap_socket(sock, server_hostname=server_name)
