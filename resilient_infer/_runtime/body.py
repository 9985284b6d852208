"""The body of a reply that comes as a series of items.

The body belongs to the call, and each attempt has a reader of its own. The first attempt to have an item commits the
call to itself, so no item is delivered twice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from .._conditions import TaskCondition, ThreadCondition
from .._core.terms import Ending
from .._records import Reason
from .._transport.base import Reply
from .inbox import Inbox

MAX_QUEUED = 16  # enough to keep a consumer busy, while the transport's flow control holds back the rest


class Reader(Protocol):
    """Makes items of what one attempt receives."""

    def read(self, piece: bytes) -> Iterable[Any]:
        """A `Reply` among the items ends the attempt early."""

    def question(self, reply: Reply) -> tuple[Any, float] | None:
        """What the replica must be asked before `end` can tell, if anything, and the time that it is given."""
        return None

    def hear(self, answer: Reply) -> None:
        """Takes the reply to `question`."""
        return

    def end(self, reply: Reply) -> Reply:
        """How the attempt ended, given how the transport says it did."""


class Body:
    def __init__(self, new_reader: Callable[[], Reader], condition: ThreadCondition | TaskCondition) -> None:
        self.new_reader, self._condition = new_reader, condition
        self.inbox: Inbox[Any] = Inbox(MAX_QUEUED, condition.notify)

    def receive(self, reader: Reader, commit: Callable[[], bool], piece: bytes) -> Reply | None:
        """Returns the reply that ends the attempt early, if there is one."""
        for item in reader.read(piece):
            if isinstance(item, Reply):
                return item
            # An attempt that the core has dropped but lets run on is read to its end, and delivers nothing.
            if commit():
                self.inbox.put(item)
        return None

    def wait_for_room(self) -> Any:
        """Blocks a thread, or returns what a task must await."""
        return self._condition.wait_for(self.inbox.has_room)

    def close(self, ending: Ending) -> None:
        self.inbox.close(ending, discard=ending.reason in (Reason.CANCELLED, Reason.CLOSED))
