"""The outputs of an inference, as the native client returns them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .._codec.errors import Malformed
from .._codec.tensors import Array
from .results import Details, Result


class Outputs(Result, dict[str, Array]):
    """The arrays that a model returned, by their names."""


def collect(
    outputs: Iterable[tuple[str, Array]], wanted: Sequence[str], details: Details, *, may_be_partial: bool = False
) -> Outputs:
    """Keeps those that were asked for, since some servers send every output regardless."""
    arrays = Outputs()
    for name, array in outputs:
        if arrays.setdefault(name, array) is not array:
            raise Malformed(f"it has two outputs named {name!r}")
    if wanted:
        if not may_be_partial and (missing := [name for name in wanted if name not in arrays]):
            raise Malformed(f"it lacks the output {missing[0]!r}, and has {list(arrays)}")
        arrays = Outputs({name: arrays[name] for name in wanted if name in arrays})
    arrays._details = details
    return arrays
