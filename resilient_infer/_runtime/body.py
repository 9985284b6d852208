"""The body of a reply that comes as a series of items.

The body belongs to the call, and each attempt has a reader of its own. The first attempt to have an item commits the
call to itself, so no item is delivered twice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from .._conditions import Condition
from .._core.terms import WITHDRAWN, Ending
from .._transport.base import Reply
from .inbox import Inbox

MAX_QUEUED = 16  # enough to keep a consumer busy, while the transport's flow control holds back the rest

# Asks whether an attempt may deliver an item. Its argument says whether another attempt could go on from that item.
MayDeliver = Callable[[bool], bool]


class Subrequest(NamedTuple):
    """One of the requests that an attempt makes of its replica. Most attempts make only one."""

    message: Any
    is_streamed: bool = True  # its reply goes to `Reader.read`
    timeout: float | None = None  # the call's own deadline is left to the core, which may let the attempt run on


class Reader(Protocol):
    """Makes items of what one attempt receives."""

    def begin(self, message: Any) -> Subrequest:
        """What to send first, given the call's own message."""
        return Subrequest(message)

    def read(self, piece: Any) -> Iterable[Any]:
        """A `Reply` among the items ends the attempt early."""

    def end(self, reply: Reply) -> Reply | Subrequest:
        """How the attempt ended, or what to send next, given how the transport says that the last request ended."""


class Body:
    def __init__(self, new_reader: Callable[[], Reader], condition: Condition) -> None:
        self.new_reader, self._condition, self.notify = new_reader, condition, condition.notify
        self.inbox: Inbox[Any] = Inbox(MAX_QUEUED, condition.notify)

    def receive(self, reader: Any, may_deliver: MayDeliver, piece: Any) -> Reply | None:
        """Returns the reply that ends the attempt early, if there is one."""
        for item in reader.read(piece):
            if isinstance(item, Reply):
                return item
            # An attempt that the core has dropped but lets run on is read to its end, and delivers nothing.
            if may_deliver(False):
                self.inbox.put(item)
        return None

    def wait_for_room(self) -> Any:
        """Blocks a thread, or returns what a task must await."""
        return self._condition.wait_for(self.inbox.has_room)

    def close(self, ending: Ending) -> None:
        self.inbox.close(ending, discard=ending.reason in WITHDRAWN)
