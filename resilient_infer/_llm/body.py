"""The body of a stream of tokens, which several attempts may add to in turn."""

from __future__ import annotations

import threading
from typing import Any

from .._conditions import Condition
from .._runtime.body import Body, MayDeliver
from .._transport.base import Reply
from .._transport.streamed import Head
from .answer import Answer
from .prompt import Prompt
from .reader import TokenReader
from .splice import Diverged
from .transcript import Transcript


class TokenBody(Body):
    """Its items are a `Head`, and then bytes.

    An attempt goes on from the transcript as it was when the attempt began. Output of any other attempt makes the core
    cancel it, and the lock keeps it from beginning between that decision and the change to the transcript.
    """

    _source: Answer | None = None  # the reply that the caller has had up to what it holds back

    def __init__(self, prompt: Prompt, condition: Condition, *, may_resume: bool) -> None:
        self._transcript = transcript = Transcript()
        self._lock = lock = threading.Lock()

        def delivered() -> Transcript:  # a method would make a cycle, which keeps the request in memory
            with lock:
                return transcript.copy()

        super().__init__(lambda: TokenReader(prompt, delivered(), may_resume=may_resume), condition)
        self.delivered = delivered
        self._may_resume, self._has_head = may_resume, False

    def withheld_finish(self) -> tuple[bytes, bool]:
        """For a call that has failed: the finish that was held back, and whether that makes a whole answer."""
        with self._lock:
            source = self._source
            return (b"", False) if source is None else (source.withheld_finish, source.lacks_only_usage)

    def receive(self, reader: TokenReader, may_deliver: MayDeliver, piece: Any) -> Reply | None:
        with self._lock:
            if reader.answer is None or not reader.answer.can_pass_unread(piece):
                return self._read(reader, may_deliver, piece)
            if self._is_source(reader, may_deliver(self._may_resume)):
                self._transcript.add(piece)
                self.inbox.put(piece)
            return None

    def _read(self, reader: TokenReader, may_deliver: MayDeliver, piece: Any) -> Reply | None:
        for item in reader.read(piece):
            if isinstance(item, Reply):
                return item
            if isinstance(item, Head):
                if self._has_head and not reader.is_resumable:
                    return Reply("", raised=Diverged())
                self._take_head(item, reader, may_deliver)
            elif not self._is_source(reader, may_deliver(self._may_resume and reader.is_resumable)):
                continue
            elif isinstance(item, bytes):
                self.inbox.put(item)
            else:
                for event in item:
                    self._transcript.add(event.raw)
                self.inbox.put(b"".join(event.raw for event in item))
        return None

    def _is_source(self, reader: TokenReader, may_deliver: bool) -> bool:
        if may_deliver:
            self._source = reader.answer
        elif self._source is reader.answer:
            self._source = None
        return may_deliver

    def _take_head(self, head: Head, reader: TokenReader, may_deliver: MayDeliver) -> None:
        """The head of a stream of events suits that of any attempt, so the caller need not wait for the winner."""
        if self._has_head or not (reader.is_resumable or may_deliver(False)):
            return
        self._has_head = True
        # The length of a stream that is resumed cannot be known.
        headers = [each for each in head.headers if not reader.is_resumable or each[0] != "content-length"]
        self.inbox.put(Head(head.status, headers))
