"""What the sync and asyncio sides of gRPC share: the message, and a failure as a `Reply`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import grpc

from .base import Headers, Reply, Sent
from .grpc_connecting import NO_SUCH_METHOD


@dataclass(slots=True)
class GrpcMessage:
    method: str
    body: bytes = field(repr=False)
    compression: grpc.Compression | None = None
    credentials: grpc.CallCredentials | None = None
    wants_metadata: bool = False  # of a success; that of a failure is always kept


PING = GrpcMessage(NO_SUCH_METHOD, b"")


def upload(body: bytes, sent: Sent) -> Iterator[bytes]:
    """A stream of one message looks like a unary request on the wire. gRPC asks for more once it has written that."""
    yield body
    sent()


def failure(error: Any) -> Reply:
    if isinstance(error, grpc.Future) and error.cancelled():
        return Reply("CANCELLED")  # it never gets a debug string, and asking for one would block for good
    # Only values are kept: the error's traceback would keep the request alive.
    return Reply(
        error.code().name,
        message=error.details() or "",
        debug=error.debug_error_string(),
        headers=_pairs(error.initial_metadata()),
        trailers=_pairs(error.trailing_metadata()),
    )


def _pairs(metadata: Iterable[tuple[str, Any]] | None) -> Headers:
    return tuple((key, value) for key, value in metadata or ())
