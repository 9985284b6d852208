"""The interface between the protocols, which do no I/O, and the sockets, which know no protocol."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from .base import Reply
from .http_terms import Timeouts
from .http_upload import Upload

# Below this many bytes, a copy costs less than another call to the kernel. It is also the size of a read.
PIECE = 64 * 1024
# How much of a large request is framed or encrypted at a time, so that it is never all copied at once.
BATCH = 256 * 1024


class BadReply(ConnectionError):
    """What came back is not a whole HTTP reply. The message never quotes it, as it may echo the request."""


class BadBody(BadReply):
    """The head of the reply was sound, and its body was not."""


class StreamRefused(ConnectionError):
    """An HTTP/2 server says that it has not taken the request, which can therefore go on another socket."""

    def __init__(self) -> None:
        super().__init__("the server takes no new request on this connection")


@dataclass(slots=True, repr=False)
class Request:
    """A request as it goes on the wire, but for its Content-Length."""

    method: str
    target: str  # the path with any query, or what a proxy takes in its place
    headers: Sequence[tuple[str, bytes]]
    body: Sequence[bytes] | None = None  # in parts, so that large tensors need not be joined
    asks_to_close: bool = False  # the server then closes after its reply, and need not say so
    upload: Upload | None = None  # in place of a body, over HTTP/1.1
    timeouts: Timeouts | None = None


class Exchange(Protocol):
    """A request and its reply, or a handshake.

    A socket writes whatever `outgoing` gives, reads into `buffer` and calls `received`, until that returns a reply. It
    must read while it writes, since a server may refuse a request by its head and never take the rest (RFC 9112,
    section 9.5).
    """

    @property
    def buffer(self) -> memoryview: ...

    @property
    def has_more(self) -> bool:
        """Whether `outgoing` has yet to give some of the request."""

    @property
    def is_reusable(self) -> bool:
        """Whether the reply has ended in a way that lets the socket carry another exchange."""

    def outgoing(self) -> bytes | memoryview:
        """The next bytes to write. Empty if there are none, at least until more has been received or uploaded."""

    def received(self, count: int) -> Reply | None:
        """A count of 0 is the end of the connection. Raises `OSError` or `TooLarge`."""
