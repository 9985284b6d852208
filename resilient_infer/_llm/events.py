"""The server-sent events of a stream of tokens. Each keeps its bytes, so that it can be passed on unchanged."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# The strings of one channel add up over a stream. It is the index of a choice, and the path to a string within it.
Channel = tuple[Any, ...]

FINISH = "finish_reason"
_LABELS = ("role", "id", "type")  # these name a message or a tool call, and do not add up
_BLANK_LINE = re.compile(rb"(?:\r\n|\n|\r(?!\n)){2}")
_LONGEST_BLANK_LINE = 4
# Quotes within a string are escaped, so these match only the names of fields.
_ONE_CHUNK = re.compile(rb'data: ?\{[^\r\n]*"choices": ?\[\{[^\r\n]*\}(\n\n|\r\n\r\n)')
_NOTEWORTHY = re.compile(rb'"(?:finish_reason"(?!: ?null)|index"(?!: ?0)|error")')


class Piece(NamedTuple):
    """A string in a chunk, which is `holder[key]`."""

    channel: Channel
    holder: dict[str, Any]
    text: str

    @property
    def key(self) -> str:
        return str(self.channel[-1])

    @property
    def is_label(self) -> bool:
        return self.channel[-1] in _LABELS


@dataclass(slots=True)
class Event:
    raw: bytes
    data: bytes = b""  # empty for a comment
    chunk: dict[str, Any] | None = None  # the data, if it has OpenAI's form
    error: Any = None
    pieces: list[Piece] = field(default_factory=list)

    @classmethod
    def parse(cls, raw: bytes) -> Event:
        lines = [line.partition(b":") for line in raw.removeprefix(codecs.BOM_UTF8).splitlines()]
        event = cls(raw, b"\n".join(value.removeprefix(b" ") for name, _, value in lines if name == b"data"))
        try:
            fields = json.loads(event.data.decode())
        except (ValueError, RecursionError):
            return event
        if isinstance(fields, dict):
            event.error, choices = fields.get("error"), fields.get("choices")
            if isinstance(choices, list) and all(isinstance(each, dict) for each in choices):
                event.chunk, event.pieces = fields, list(_pieces(choices))
        return event

    @classmethod
    def of(cls, chunk: dict[str, Any]) -> Event:
        data = json.dumps(chunk, separators=(",", ":")).encode()
        return cls(b"data: %b\n\n" % data, data, chunk, None, list(_pieces(chunk["choices"])))

    @property
    def is_done(self) -> bool:
        return self.data.startswith(b"[DONE]")

    @property
    def has_output(self) -> bool:
        return not all(each.is_label for each in self.pieces)

    @property
    def is_figures(self) -> bool:
        """Whether it has no output, but usage or log probabilities, as for a token that is half a character."""
        if self.chunk is None or self.has_output:
            return False
        return bool(self.chunk.get("usage")) or any(each.get("logprobs") for each in self.chunk["choices"])

    @property
    def finishes(self) -> list[Piece]:
        return [each for each in self.pieces if each.channel[1:] == (FINISH,)]


class Splitter:
    def __init__(self) -> None:
        self.rest = bytearray()  # the start of an event

    def feed(self, piece: bytes) -> Iterator[Event]:
        searched = max(0, len(self.rest) - _LONGEST_BLANK_LINE)
        self.rest += piece
        while match := _BLANK_LINE.search(self.rest, searched):
            raw, searched = bytes(self.rest[: match.end()]), 0
            del self.rest[: len(raw)]
            yield Event.parse(raw)


def only_adds_output(piece: bytes) -> bool:
    """Whether it is one whole chunk that neither finishes nor fails, and has only the first choice. In doubt, False."""
    return _ONE_CHUNK.fullmatch(piece) is not None and _NOTEWORTHY.search(piece) is None


def _pieces(choices: list[dict[str, Any]]) -> Iterator[Piece]:
    for choice in choices:
        path = (_index(choice, 0),)
        yield from _within(choice.get("delta"), path)
        for key in ("text", FINISH):
            if isinstance(text := choice.get(key), str) and text:
                yield Piece((*path, key), choice, text)


def _within(node: object, path: Channel) -> Iterator[Piece]:
    """Any string counts, since servers differ in where they put reasoning, refusals and tool calls."""
    if isinstance(node, list):
        for position, item in enumerate(node):
            yield from _within(item, (*path, _index(item, position)))
    elif isinstance(node, dict):
        for key, value in node.items():
            if not isinstance(value, str):
                yield from _within(value, (*path, key))
            elif value:
                yield Piece((*path, key), node, value)


def _index(item: object, default: int) -> int:
    index = item.get("index") if isinstance(item, dict) else None
    return index if isinstance(index, int) else default
