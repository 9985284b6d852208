"""What the caller has been given of a stream."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .events import FINISH, Channel, Event

PLAIN_TEXT = ((0, "content"), (0, "text"))  # of a chat, and of a completion
_IDENTITY = ("id", "created", "model")
_UNREADABLE = (0, "unreadable")  # no reply repeats this channel, so the stream cannot be resumed
# Most streams are never cut, so events are parsed only when it is needed, or when this many take too much memory.
MAX_UNREAD = 512


@dataclass(slots=True)
class Transcript:
    texts: dict[Channel, list[str]] = field(default_factory=dict)  # in the pieces in which they came
    labels: set[Channel] = field(default_factory=set)
    identity: dict[str, Any] = field(default_factory=dict)  # what every later chunk must repeat
    chunks: int = 0  # that had output
    figures: int = 0  # chunks that had only figures
    _unread: list[bytes] = field(default_factory=list)

    def add(self, raw: bytes) -> None:
        """Takes one event. The fields are up to date only in a `copy`."""
        self._unread.append(raw)
        if len(self._unread) >= MAX_UNREAD:
            self._catch_up()

    def _catch_up(self) -> None:
        unread, self._unread = self._unread, []
        for event in map(Event.parse, unread):
            self._add(event)
            if event.data and event.chunk is None:
                self.texts[_UNREADABLE] = ["?"]

    def _add(self, event: Event) -> None:
        for piece in event.pieces:
            if piece.is_label:
                self.labels.add(piece.channel)
            else:
                self.texts.setdefault(piece.channel, []).append(piece.text)
        if event.chunk is not None and event.has_output:
            self.identity = self.identity or {key: event.chunk[key] for key in _IDENTITY if key in event.chunk}
            self.chunks += 1
        self.figures += event.is_figures

    def copy(self) -> Transcript:
        self._catch_up()
        texts = {channel: list(pieces) for channel, pieces in self.texts.items()}
        return Transcript(texts, set(self.labels), self.identity, self.chunks, self.figures)

    @property
    def plain_text(self) -> list[str] | None:
        """None if there has been anything else, such as reasoning, a tool call or a second choice."""
        return next((self.texts[each] for each in PLAIN_TEXT if list(self.texts) == [each]), None)

    @property
    def characters(self) -> int:
        return sum(len(piece) for channel, pieces in self.texts.items() if channel[-1] != FINISH for piece in pieces)
