"""Arrays to and from the tensors of the V2 protocol, whichever transport carries them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._codec import strings
from .inputs import Array, named, to_array

Arrays = dict[str, Array]

_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_DATATYPES = {(dtype.kind, dtype.itemsize): datatype for datatype, dtype in _DTYPES.items()}


class Malformed(Exception):
    """A reply that cannot be trusted."""


class Tensor(NamedTuple):
    name: str
    datatype: str
    shape: tuple[int, ...]
    raw: bytes | memoryview  # may be a view of the caller's array, so it is copied before the call returns or waits


class Text(Tensor):
    """BYTES that the caller gave as `str`."""


def from_arrays(inputs: Any) -> list[Tensor]:
    return [_from_array(name, to_array(name, value)) for name, value in named(inputs)]


def _from_array(name: str, array: Array) -> Tensor:
    dtype = array.dtype
    if dtype.kind == "O":
        return _from_objects(name, array)
    datatype = _DATATYPES.get((dtype.kind, dtype.itemsize))
    if datatype is None and dtype.name == "bfloat16":
        return Tensor(name, "BF16", array.shape, _flat(array.view(np.uint16), _DTYPES["UINT16"]))
    if datatype is None:
        raise TypeError(f"input {name!r} has dtype {dtype}, for which the V2 protocol has no datatype")
    return Tensor(name, datatype, array.shape, _flat(array, _DTYPES[datatype]))


def _flat(array: Array, dtype: np.dtype[Any]) -> memoryview:
    return np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data


def _from_objects(name: str, array: Array) -> Tensor:
    items = array.ravel().tolist()
    kinds = set(map(type, items))
    if kinds == {int}:
        raise TypeError(f"input {name!r} has integers as objects; give it a dtype, of 64 bits at most")
    for kind in kinds:
        if not issubclass(kind, str | bytes | bytearray):
            raise TypeError(f"input {name!r} must hold numbers, or strings and bytes, but has a {kind.__name__}")
    try:
        raw = strings.pack([item.encode() if isinstance(item, str) else item for item in items])
    except UnicodeEncodeError:
        raise ValueError(f"input {name!r} has a string with a surrogate, which UTF-8 cannot encode") from None
    return (Text if all(issubclass(kind, str) for kind in kinds) else Tensor)(name, "BYTES", array.shape, raw)


def viewed_in(body: bytes, inputs: Sequence[Tensor], ends: Iterable[int]) -> list[Tensor]:
    """The inputs as views of a message that holds them, where the caller cannot change them."""
    view = memoryview(body)
    return [each._replace(raw=view[end - len(each.raw) : end]) for each, end in zip(inputs, ends, strict=True)]


def is_utf8(tensor: Tensor) -> bool:
    """Whether every string in it is, if it has any."""
    if tensor.datatype == "BYTES" and not isinstance(tensor, Text):
        try:
            b"\n".join(strings.unpack(tensor.raw)).decode()
        except UnicodeDecodeError:
            return False
    return True


def from_raw(name: str, datatype: str, shape: Sequence[int], raw: bytes | memoryview) -> Array:
    """A copy, so that it is aligned and writable."""
    count = _count(name, shape)
    if datatype == "BYTES":
        return _shaped(name, _unpack(name, raw), shape)
    dtype = _dtype(name, "UINT16" if datatype == "BF16" else datatype)
    if len(raw) != count * dtype.itemsize:
        raise Malformed(f"output {name!r} has {len(raw)} bytes, which is not {datatype} of shape {list(shape)}")
    array = np.frombuffer(raw, dtype).astype(dtype.newbyteorder("="))
    return _shaped(name, _as_bfloat16(array) if datatype == "BF16" else array, shape)


def _unpack(name: str, raw: bytes | memoryview) -> Array:
    try:
        return strings.unpack(raw)
    except ValueError as problem:
        raise Malformed(f"output {name!r} {problem}") from None


def _as_bfloat16(bits: Array) -> Array:
    try:
        import ml_dtypes
    except ImportError:  # older releases of tritonclient do not bring it; float32 holds every value exactly
        return (bits.astype(np.uint32) << 16).view(np.float32)
    typed: Array = bits.view(ml_dtypes.bfloat16)
    return typed


def from_values(name: str, datatype: str, shape: Sequence[int], values: list[Any]) -> Array:
    """From JSON or typed contents. Refuses whatever NumPy would round, wrap or parse."""
    _count(name, shape)
    if values and isinstance(values[0], list):
        nested = np.array(values, object)
        if nested.shape != tuple(shape):
            raise Malformed(f"output {name!r} has data of shape {list(nested.shape)}, not {list(shape)}")
        values = nested.ravel().tolist()
    types = set(map(type, values))
    if datatype == "BYTES":
        _require(types <= {str, bytes}, name, datatype)
        try:
            array = np.array([each.encode() if isinstance(each, str) else each for each in values], object)
        except UnicodeEncodeError:
            raise _not_of_type(name, datatype) from None
    elif (dtype := _dtype(name, "FP32" if datatype == "BF16" else datatype)).kind == "f":
        if type(None) in types:
            raise Malformed(f"output {name!r} has a null, which may stand for NaN or for infinity; try 'v2-grpc'")
        _require(types <= {int, float}, name, datatype)
        try:
            with np.errstate(over="raise"):
                array = np.array(values, np.float64).astype(dtype)
        except (FloatingPointError, OverflowError):
            raise _not_of_type(name, datatype) from None
    else:
        _require(types <= {int, float, bool} and _are_whole(values, types, dtype), name, datatype)
        array = np.array(values, dtype)
    return _shaped(name, array, shape)


def _are_whole(values: list[Any], types: set[type], dtype: np.dtype[Any]) -> bool:
    if float in types and not all(each.is_integer() for each in values if isinstance(each, float)):
        return False
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return not values or bool(least <= min(values) and max(values) <= most)


def _require(holds: bool, name: str, datatype: str) -> None:
    if not holds:
        raise _not_of_type(name, datatype)


def _not_of_type(name: str, datatype: str) -> Malformed:
    return Malformed(f"output {name!r} has values that are not {datatype}")


def _dtype(name: str, datatype: str) -> np.dtype[Any]:
    if datatype not in _DTYPES:
        raise Malformed(f"output {name!r} has the unknown datatype {datatype!r}")
    return _DTYPES[datatype]


def _count(name: str, shape: Sequence[int]) -> int:
    if not all(type(size) is int and size >= 0 for size in shape):
        raise _impossible(name, shape)
    return math.prod(shape)


def _shaped(name: str, flat: Array, shape: Sequence[int]) -> Array:
    if flat.size != math.prod(shape):
        raise Malformed(f"output {name!r} has {flat.size} values, which is not the shape {list(shape)}")
    try:
        return flat.reshape(tuple(shape))
    except (ValueError, OverflowError):  # no values, or one, in more or longer dimensions than NumPy has
        raise _impossible(name, shape) from None


def _impossible(name: str, shape: Sequence[int]) -> Malformed:
    return Malformed(f"output {name!r} has the impossible shape {list(shape)}")


def collect(outputs: Iterable[tuple[str, Array]], wanted: Sequence[str], *, may_be_partial: bool = False) -> Arrays:
    """Some servers send every output, whatever was asked for."""
    arrays: Arrays = {}
    for name, array in outputs:
        if arrays.setdefault(name, array) is not array:
            raise Malformed(f"it has two outputs named {name!r}")
    if not may_be_partial and (missing := [name for name in wanted if name not in arrays]):
        raise Malformed(f"it lacks the output {missing[0]!r}, and has {list(arrays)}")
    return {name: arrays[name] for name in wanted if name in arrays} if wanted else arrays
