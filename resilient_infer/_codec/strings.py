"""The contents of a BYTES tensor: each string follows its length, in four bytes."""

from __future__ import annotations

import io
import struct
from collections.abc import Sequence
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
import numpy.typing as npt

_LENGTH = struct.Struct("<I")


def pack(items: Sequence[bytes | bytearray]) -> bytes:
    parts: list[bytes | bytearray] = [b""] * (2 * len(items))
    parts[::2] = map(_LENGTH.pack, map(len, items))
    parts[1::2] = items
    return b"".join(parts)


def unpack(raw: bytes | memoryview) -> npt.NDArray[Any]:
    """A flat array of `bytes`. Raises `ValueError` if the last is cut off."""
    # For speed the loop runs in C, where a short read goes unnoticed. So an empty string is added at the end: one
    # that is cut off takes its bytes, and then the last item is not empty.
    read = io.BytesIO(b"".join((raw, _LENGTH.pack(0)))).read
    try:
        items = list(starmap(read, map(_LENGTH.unpack, iter(partial(read, _LENGTH.size), b""))))
    except struct.error:
        items = []
    if not items or items.pop():
        raise ValueError("ends in the middle of a string")
    return np.fromiter(items, object, len(items))
