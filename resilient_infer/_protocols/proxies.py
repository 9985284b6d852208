"""What the replies of Envoy, Istio, Knative and nginx mean, whichever server is behind them.

None of them proves that a request did not run. A proxy, or one before it, may retry by itself, and then it reports
only its last try.
"""

from __future__ import annotations

import re

from .._core.terms import Progress, Scope, Verdict
from .._records import Outcome
from .._transport.base import Reply
from .base import BUSY, Rule, first_match, header

_NOT_SENT = Verdict(
    Outcome.NOT_SENT,
    Progress.PROBABLY_NOT_RUN,
    Scope.ENDPOINT,
    waiting_helps=True,
    why="a proxy cannot reach the server",
)
_LOST = Verdict(Outcome.LOST, Progress.LOST, Scope.ENDPOINT, why="a proxy gets no reply from the server")
_NO_SERVER = Verdict(
    Outcome.NOT_READY, Progress.PROBABLY_NOT_RUN, Scope.MODEL, waiting_helps=True, why="a proxy finds no server"
)

_RESET = r"upstream connect error or disconnect/reset before headers\. "
_NEVER_CONNECTED = r"((local |remote )?connection failure|connection timeout|remote refused stream reset)"

# Envoy turns each of these statuses into UNAVAILABLE, and the body into its message.
_503, _502, _504 = ((status, "UNAVAILABLE") for status in ("503", "502", "504"))
_BY_WORDS = (
    # Envoy and Istio
    Rule(_503, r"no healthy upstream\Z", _NOT_SENT),
    Rule(_503, _RESET + "reset reason: " + _NEVER_CONNECTED, _NOT_SENT),
    Rule(_503, _RESET + "reset reason: overflow", BUSY),
    Rule((*_503, "502"), _RESET, _LOST),
    Rule(_504, r"upstream request timeout\Z", _LOST),
    Rule(("UNAVAILABLE",), r"local_rate_limited\Z", BUSY),
    # Knative's activator and queue-proxy
    Rule(_503, r"(pending request queue full|context deadline exceeded)\Z", BUSY),
    Rule(("404", "500", "UNIMPLEMENTED", "UNKNOWN"), r"Error getting active endpoint: ", _NO_SERVER),
    Rule(_502, r"dial tcp |timed out dialing", _NOT_SENT),
    Rule(_504, r"(activator )?request timeout\Z", _LOST),
)
# nginx, and any proxy whose words we do not know. Its 502 is the same whether or not the request was delivered.
_BY_STATUS = {"408": _LOST, "429": BUSY, "502": _LOST, "503": _NO_SERVER, "504": _LOST}
# The usual nginx configuration turns a 502 into UNAVAILABLE, with a word or two of its author's choice, or none.
_ERROR_PAGE = re.compile(r"((upstream|service|backend) )?(unavailable)?|bad gateway|gateway time-?out", re.IGNORECASE)

# gRPC reports a plain HTTP reply with this message, and drops its body.
_PLAIN_HTTP = re.compile(r"(Stream removed \()?Received http2 header with status: (\d+)")


def classify_http(reply: Reply, body: str) -> Verdict | None:
    """For a body that is not a model server's."""
    return first_match(_BY_WORDS, Reply(reply.status, message=body.strip())) or _BY_STATUS.get(reply.status)


def classify_grpc(reply: Reply) -> Verdict | None:
    if plain := _PLAIN_HTTP.match(reply.message):
        return _BY_STATUS.get(plain[2])
    is_proxied = header(reply, "server") is not None  # gRPC's own servers do not name themselves
    if is_proxied and reply.status == "UNAVAILABLE" and _ERROR_PAGE.fullmatch(reply.message):
        return _LOST
    verdict = first_match(_BY_WORDS, Reply(reply.status, message=reply.message.strip()))
    # Envoy adds this header to a reply from the server. The text is then a model's, about a call that the model made.
    if verdict is not None and header(reply, "x-envoy-upstream-service-time") is not None:
        return _LOST
    return verdict
