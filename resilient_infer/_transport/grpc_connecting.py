"""Tells a channel's own failure to connect from the same words in a model's error.

A model that calls another service may pass that service's error on, and grpcio does not say where a status came from.
But a channel that cannot connect fails every call at once and in the same way, even one that no model serves.
"""

from __future__ import annotations

import re
from urllib.parse import unquote

from .base import Reply, Source

CANNOT_CONNECT = r"(failed to connect to all addresses|connections to all backends failing)"
CANNOT_RESOLVE = r"(DNS resolution failed|errors resolving|empty address list)"

NO_SUCH_METHOD = "/resilient_infer/Ping"  # any gRPC server answers UNIMPLEMENTED, without asking its application

_UNSENT = re.compile(f"{CANNOT_CONNECT}|{CANNOT_RESOLVE}")
_PEER = re.compile(r"\bipv[46]:(\S+:\d+)")
_LITERAL = re.compile(r"[\d.]+|\[.*\]")
_UNANSWERED = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED")


def claims_unsent(reply: Reply) -> bool:
    return reply.status == "UNAVAILABLE" and _UNSENT.match(reply.message) is not None


def source_of(claim: Reply, check: Reply, address: str) -> Source | None:
    """None if `check`, the channel's next reply, bears the claim out."""
    if claims_unsent(check) and _peer(check) == _peer(claim):
        return None
    # If the words fit our own address, the channel may have connected between the two calls.
    return Source.IN_DOUBT if check.status in _UNANSWERED or _may_be_about(claim, address) else Source.MODEL


def _may_be_about(claim: Reply, address: str) -> bool:
    host, _, port = address.rpartition(":")
    if (peer := _peer(claim)) is None:
        return address in claim.message
    return peer == address if _LITERAL.fullmatch(host) else peer.endswith(f":{port}")


def _peer(reply: Reply) -> str | None:
    named = _PEER.search(reply.message)
    return named and unquote(named[1])
