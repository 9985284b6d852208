"""What the failures of gRPC itself mean, whichever server is behind it."""

from __future__ import annotations

from dataclasses import replace
from math import inf

from .._core.terms import Verdict
from .._records import Outcome
from .._transport.base import Reply
from .._transport.grpc_connecting import CANNOT_CONNECT as _CONNECT, CANNOT_RESOLVE
from . import proxies
from .base import BUSY, FAULT, LOST, NOT_SENT, REJECTED, TLS_REFUSED, Rule, first_match

_BROKEN = (
    r"(Stream removed|Socket closed|Connection reset|Broken pipe|recvmsg|sendmsg|Too many pings|ping timeout"
    r"|keepalive watchdog|GOAWAY received|Received RST_STREAM|Cancelling all calls|End of TCP stream"
    r"|Transport closed|Endpoint closing|Secure read failed|IOCP/Socket)"
)

# gRPC's own words for the calls that a server drops as it shuts down. The request was not the cause.
_STOPPED = replace(LOST, waiting_helps=True)

RULES = (
    # The TLS settings of client and server do not match, which waiting cannot mend.
    Rule(("UNAVAILABLE",), _CONNECT + r".*(CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER)", TLS_REFUSED),
    Rule(("UNAVAILABLE",), _CONNECT + r".*(Hostname Verification Check failed|not in peer cert)", TLS_REFUSED),
    Rule(
        ("UNAVAILABLE",), _CONNECT + r".*(_ALERT_(?!INTERNAL_ERROR)|the server refused the TLS connection)", TLS_REFUSED
    ),
    Rule(("UNAVAILABLE",), _CONNECT + r".*Trying to connect an http1.x server \(HTTP status 400", TLS_REFUSED),
    Rule(("INTERNAL",), r".*status: 400\)? \(a proxy may not accept the client certificate\)\Z", REJECTED),
    Rule(("UNAVAILABLE",), r"Getting metadata from plugin failed", REJECTED),
    Rule(("UNAVAILABLE",), _CONNECT, NOT_SENT),
    Rule(("UNAVAILABLE",), CANNOT_RESOLVE, replace(NOT_SENT, why="its name does not resolve")),
    Rule(("UNAVAILABLE",), r"(Stream removed \(|GOAWAY received.*)?Cancelling all calls", _STOPPED),
    Rule(("CANCELLED",), r"CANCELLED\Z", _STOPPED),
    Rule(("UNAVAILABLE", "INTERNAL", "UNKNOWN"), _BROKEN, LOST),
    # Our own cancels are never classified, so this one came from a server that is exiting.
    Rule(("CANCELLED",), "", LOST),
    Rule(("DEADLINE_EXCEEDED",), "", Verdict(Outcome.DEADLINE)),
    Rule(("INTERNAL",), r"Invalid metadata$", REJECTED),
    Rule(("RESOURCE_EXHAUSTED",), r".*(larger than max|metadata size exceeds)", REJECTED),
    Rule(("RESOURCE_EXHAUSTED",), "", BUSY),
    # Models can raise UNAVAILABLE too, so an unknown text may mean that the request ran.
    Rule(("INTERNAL", "UNKNOWN", "UNAVAILABLE", "ABORTED", "DATA_LOSS"), "", FAULT),
)


def classify(reply: Reply) -> Verdict:
    return proxies.classify_grpc(reply) or first_match(RULES, reply) or REJECTED


def pushback(reply: Reply) -> float:
    """How long the server asks us to stay away. By gRPC's rule, a negative or malformed value means for good."""
    for key, value in reply.trailers:
        if key == "grpc-retry-pushback-ms":
            return int(value) / 1000 if value.isascii() and value.isdigit() else inf
    return 0.0
