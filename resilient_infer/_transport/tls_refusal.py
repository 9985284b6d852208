"""Finds out whether a server that hung up did so because of our certificate.

In TLS 1.3 the client's handshake is over before the server judges its certificate. The alert that follows is easily
lost, and gRPC and asyncio servers send none. That looks like a proxy without a backend, which is worth waiting for.
"""

from __future__ import annotations

import re
import socket
import ssl
from time import monotonic

from .base import SHORTEST_WAIT
from .tls import TlsConfig, build_context

TIME_LIMIT = 1.0  # for two handshakes with a server that has just made one; without an answer the call goes on
REFUSED = "the server refused the TLS connection, since it needs a client certificate or does not accept this one"

_ABOUT_A_CERTIFICATE = re.compile("CERTIFICATE|UNKNOWN_CA|ACCESS_DENIED|DECRYPT_ERROR|HANDSHAKE_FAILURE")
# It need not verify the server, since nothing is sent but the handshake.
_ANONYMOUS_TLS_1_2 = TlsConfig(
    verifies=False, alpn=("h2", "http/1.1"), attributes=(("maximum_version", ssl.TLSVersion.TLSv1_2),)
)


def is_refusal(error: BaseException) -> bool:
    """An alert that will not pass by itself."""
    reason = getattr(error, "reason", None) or ""
    return isinstance(error, ssl.SSLError) and "ALERT" in reason and "INTERNAL_ERROR" not in reason


def _refuses_certificate(error: BaseException) -> bool:
    """An alert that comes before a server reads any request. Others can end a connection at any time."""
    return is_refusal(error) and bool(_ABOUT_A_CERTIFICATE.search(getattr(error, "reason", "")))


def is_bad_tls(error: BaseException, *, is_connected: bool) -> bool:
    """A refusal that will not pass, as opposed to a connection that broke. It shows that the request did not run."""
    if is_connected:
        return _refuses_certificate(error)
    reason = getattr(error, "reason", None) or ""
    return isinstance(error, ssl.SSLCertVerificationError) or (
        isinstance(error, ssl.SSLError) and (is_refusal(error) or "WRONG_VERSION" in reason or "RECORD_LAYER" in reason)
    )


def find_refusal(address: tuple[str, int], name: str, context: ssl.SSLContext, timeout: float | None) -> str | None:
    """Blocks. Sends no request."""
    deadline = monotonic() + min(TIME_LIMIT, timeout or TIME_LIMIT)
    try:
        if not _is_cut_off(address, name, context, deadline):
            return None
    except (OSError, ValueError) as error:
        return f"{REFUSED} ({getattr(error, 'reason', '')})" if is_refusal(error) else None
    # Silence proves nothing, unless it is also how this server treats a client without a certificate.
    # TLS 1.2 shows that, since there the server judges within the handshake.
    try:
        return REFUSED if _is_cut_off(address, name, build_context(_ANONYMOUS_TLS_1_2), deadline) else None
    except OSError:
        return None


def _is_cut_off(address: tuple[str, int], name: str, context: ssl.SSLContext, deadline: float) -> bool:
    """Whether the server answers our certificate by hanging up, without one byte. An alert raises."""
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    tls = context.wrap_bio(incoming, outgoing, server_hostname=name)
    flights = 0  # the certificate, or the lack of one, is in the second
    with socket.create_connection(address, _left(deadline)) as sock:
        while True:
            try:
                tls.do_handshake()
                tls.read()
                return False
            except ssl.SSLWantReadError:
                flight = outgoing.read()
            if flights > 1 and not flight:  # a session ticket, or the end of the handshake
                return False
            flights += bool(flight)
            sock.settimeout(_left(deadline))
            try:
                sock.sendall(flight)
                received = sock.recv(1 << 16)
            except ConnectionError:
                received = b""
            if not received:
                return flights > 1
            incoming.write(received)


def _left(deadline: float) -> float:
    return max(deadline - monotonic(), SHORTEST_WAIT)
