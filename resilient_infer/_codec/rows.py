"""Cuts tensors along their first axis, and says what parts make when they are joined. Values are never converted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from . import strings
from .tensors import Description


class Unsplittable(Exception):
    """The message completes "the batch cannot be split: ..."."""


class Rows:
    """The contents of one input: raw, or a list of values."""

    def __init__(self, tensor: Description, contents: memoryview | Sequence[Any]) -> None:
        name, datatype, shape = tensor
        self._holds_strings = datatype == "BYTES" and isinstance(contents, memoryview)
        try:
            self._items: Any = strings.unpack(contents) if self._holds_strings else contents  # type: ignore[arg-type]
        except ValueError as problem:
            raise Unsplittable(f"input {name!r} {problem}") from None
        self._each, rest = divmod(len(self._items), shape[0])
        if rest:
            raise Unsplittable(f"the contents of input {name!r} do not fit its shape {list(shape)}")

    def take(self, rows: range) -> Any:
        items = self._items[rows.start * self._each : rows.stop * self._each]
        return strings.pack(items.tolist()) if self._holds_strings else items


def count_rows(inputs: Sequence[Description]) -> int:
    """Of the input that has most."""
    return max((shape[0] for _, _, shape in inputs if shape), default=0)


def require_same_rows(inputs: Sequence[Description]) -> None:
    rows = count_rows(inputs)
    for name, _, shape in inputs:
        if not shape or shape[0] != rows:
            raise Unsplittable(f"the first axes of its inputs differ, since {name!r} has the shape {list(shape)}")


def joined_shapes(parts: Sequence[Sequence[Description]], rows: Sequence[int]) -> dict[str, list[int]]:
    """Of each output. `parts` has the outputs of each part, and `rows` how many rows it was sent."""
    first = {name: (datatype, shape) for name, datatype, shape in parts[0]}
    for outputs, count in zip(parts, rows, strict=True):
        if sorted(name for name, _, _ in outputs) != sorted(first):
            raise Unsplittable(f"one part gave the outputs {list(first)}, and another {[each[0] for each in outputs]}")
        for name, datatype, shape in outputs:
            if not shape or shape[0] != count:
                raise Unsplittable(f"for a part of {count} rows, output {name!r} has the shape {list(shape)}")
            if (datatype, shape[1:]) != (first[name][0], first[name][1][1:]):
                other = f"{first[name][0]} {list(first[name][1])}"
                raise Unsplittable(f"output {name!r} is {other} in one part, and {datatype} {list(shape)} in another")
    return {name: [sum(rows), *shape[1:]] for name, (_, shape) in first.items()}


def require_one_version(versions: Sequence[object]) -> None:
    if len(distinct := list(dict.fromkeys(map(str, versions)))) > 1:
        raise Unsplittable(
            f"its parts were answered by versions {' and '.join(sorted(distinct))} of the model; ask for one version"
        )
