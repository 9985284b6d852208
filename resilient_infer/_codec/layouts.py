"""Finds the outputs in a gRPC response of the V2 protocol.

A model's responses mostly differ only in their tensors, and asking protobuf about one costs more than the rest of
decoding it. So a response that has every other byte in common with an earlier one is not parsed again.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from . import wire_format
from .v2_grpc import RAW_OUTPUTS, Raw

VIEWS_FROM = 32 * 1024  # in a response of fewer bytes, finding the raw contents costs more than copying them
# Learning a layout costs several parses, and is wasted on responses that never repeat, such as those with an id.
LEARN_EVERY = 32
MOST_LAYOUTS, LONGEST_OUTLINE = 256, 4096


@dataclass(frozen=True, slots=True)
class _Output:
    name: str
    datatype: str
    shape: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class _Layout:
    outputs: tuple[_Output, ...]
    outline: Any  # the response without its raw contents, parsed
    # For each output: the bytes between it and the one before, where those start, and where its raw contents are.
    places: tuple[tuple[bytes, int, slice], ...]


class ResponseReader:
    """Threads may race, at the cost of a parse."""

    def __init__(self, parse: Callable[[bytes], Any]) -> None:
        self._parse = parse
        self._layouts: dict[int, _Layout] = {}  # by the length of the response
        self._misses = itertools.count(1)

    def read(self, body: bytes) -> tuple[Sequence[Any], Sequence[Raw], Any, Any]:
        """The outputs, the raw contents, the whole response (parsed or not), and a message with its other fields.

        Raises what `parse` does.
        """
        size = len(body)
        if (layout := self._layouts.get(size)) is not None:
            source, raws = body if size < VIEWS_FROM else memoryview(body), []
            for before, start, place in layout.places:
                if not body.startswith(before, start):
                    break
                raws.append(source[place])
            else:
                return layout.outputs, raws, body, layout.outline
        is_learning = next(self._misses) % LEARN_EVERY == 0
        outline, views = _split(body) if is_learning or size >= VIEWS_FROM else (body, [])
        message = self._parse(outline)
        if not views:
            return message.outputs, message.raw_output_contents, message, message
        if is_learning and len(views) == len(message.outputs) and len(outline) <= LONGEST_OUTLINE:
            self._learn(outline, message, views)
        return message.outputs, views if size >= VIEWS_FROM else [bytes(view) for view in views], body, message

    def _learn(self, outline: bytes, message: Any, views: Sequence[memoryview]) -> None:
        """Notes the layout with the raw contents last, as servers write it. Only such a response can match it."""
        places, end = [], 0
        for view in views:
            before = (b"" if end else outline) + wire_format.field_head(RAW_OUTPUTS, len(view))
            start, end = end, end + len(before) + len(view)
            places.append((before, start, slice(start + len(before), end)))
        if len(self._layouts) >= MOST_LAYOUTS:
            self._layouts = {}
        described = tuple(_Output(each.name, each.datatype, tuple(each.shape)) for each in message.outputs)
        self._layouts[end] = _Layout(described, message, tuple(places))


def _split(body: bytes) -> tuple[bytes, list[memoryview]]:
    with contextlib.suppress(ValueError):  # protobuf's own parser decides about anything unusual
        return wire_format.split_off(body, RAW_OUTPUTS)
    return body, []
