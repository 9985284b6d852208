"""What a caller gives as inputs, as tensors that hold the same values. `numpy.asarray` alone would change some."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, Protocol

import numpy as np

from .._codec.tensors import Array, Tensor, from_array

TEXT_KINDS = "OSUT"

# NumPy's own limit. It also ends the search through a list that holds itself.
_MAX_DIMENSIONS = 64
_EXACT_INTEGERS = 2.0**53  # a float64 holds every integer below this
_FLAT = (str, bytes, bytearray, memoryview, range)


class DataFrame(Protocol):
    """Stands for pandas' class, which need not be installed."""

    @property
    def columns(self) -> Any: ...

    def items(self) -> Iterable[tuple[Hashable, Any]]: ...


def is_frame(value: object) -> bool:
    # pandas is not imported here, since a caller who has a DataFrame has imported it already.
    return type(value) is not dict and isinstance(value, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def to_tensors(inputs: Any) -> list[Tensor]:
    if type(inputs) is not dict:
        _check_container(inputs)
    tensors = []
    for name, value in inputs.items():
        if not isinstance(name, str):
            raise TypeError(f"the name of an input must be a string, not {name!r}")
        if name == "inputs" and isinstance(value, list) and value and isinstance(value[0], dict):
            raise TypeError("inputs must map each input's name to its array, and this is the body of a V2 request")
        tensors.append(from_array(name, _to_array(name, value)))
    return tensors


def _check_container(inputs: Any) -> None:
    if is_frame(inputs):
        if (repeated := inputs.columns[inputs.columns.duplicated()]).size:
            raise ValueError(f"the DataFrame has more than one column named {repeated[0]!r}")
    elif not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must map names to arrays, or be a DataFrame, not a {type(inputs).__name__}")


def _to_array(name: str, value: Any) -> Array:
    """Values that are not numeric come back in an array of objects."""
    if type(value) is np.ndarray and value.dtype.kind not in TEXT_KINDS:
        return value
    for part in _arrays_in(value):
        _refuse_gaps(name, part)
    try:
        # NumPy would pad every string to the longest, which can take gigabytes, and read bytes among them as ASCII.
        array = np.asarray(value, object if _begins_with_text(value) else _numpy_dtype(value))
    except ValueError as error:
        raise ValueError(f"input {name!r} is not an array: {error}") from None
    if array.dtype.kind in TEXT_KINDS and array.dtype != object:
        return np.asarray(value, object)  # NumPy's own strings drop trailing zeros, and turn numbers into text
    if array.dtype == np.float64 and (is_frame(value) or not hasattr(value, "dtype")):
        _refuse_rounding(name, value, array)
    return array


def _arrays_in(value: object) -> Iterator[Any]:
    """The value itself, or the arrays among its nested lists, whose masks NumPy would drop as it joins them."""
    lists: Iterable[Sequence[Any]] = [[value]]
    for _ in range(_MAX_DIMENSIONS + 1):
        inner: dict[int, Sequence[Any]] = {}
        for kind in set(map(type, chain.from_iterable(lists))):
            items: Iterator[Any] = (item for item in chain.from_iterable(lists) if type(item) is kind)
            if issubclass(kind, Sequence) and not issubclass(kind, _FLAT):
                inner.update((id(item), item) for item in items)
            elif hasattr(kind, "__array__") and not issubclass(kind, np.generic):
                yield from items
        if not (lists := inner.values()):
            return


def _refuse_gaps(name: str, array: Any) -> None:
    if is_frame(array):
        for _, column in array.items():
            _refuse_gaps(name, column)
    elif isinstance(array, np.ndarray):
        if type(array) is not np.ndarray and np.ma.is_masked(array):
            raise ValueError(f"input {name!r} has masked values, and a tensor has no mask; use .filled(value)")
    # pandas makes NaN of a missing value, which only a float can be.
    elif hasattr(array, "isna") and _kind_of_values(array.dtype) != "f" and array.isna().any():
        raise ValueError(f"input {name!r} has missing values, which a tensor of {array.dtype} cannot hold; fill them")


def _kind_of_values(dtype: Any) -> str:
    kind: str = (dtype.categories.dtype if dtype.name == "category" else dtype).kind
    return kind


def _numpy_dtype(value: object) -> np.dtype[Any] | None:
    """The NumPy dtype of a nullable number of pandas, whose older releases would convert it to objects."""
    dtype = getattr(getattr(value, "dtype", None), "numpy_dtype", None)
    return dtype if isinstance(dtype, np.dtype) and dtype.kind in "biuf" else None


def _begins_with_text(value: object) -> bool:
    for _ in range(_MAX_DIMENSIONS):
        if not (isinstance(value, list | tuple) and value):
            break
        value = value[0]
    return isinstance(value, str | bytes)


def _refuse_rounding(name: str, value: Any, array: Array) -> None:
    """NumPy makes floats of integers that stand beside floats, or that no one type of integer holds."""
    if not (is_large := np.abs(array) >= _EXACT_INTEGERS).any():
        return
    for given in np.asarray(value.astype(object) if is_frame(value) else value, object)[is_large]:
        if np.asarray(given).dtype.kind in "iu" and int(given) != float(given):
            raise ValueError(f"input {name!r} would be FP64, which rounds one of its integers; give it a dtype")
