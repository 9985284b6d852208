"""Payloads that are files. Each is read whole when its call starts, so that it can be sent again."""

from __future__ import annotations

import inspect
import os
from pathlib import Path
from typing import Any


def is_file(value: object) -> bool:
    return isinstance(value, os.PathLike) or callable(getattr(value, "read", None))


def read(file: Any) -> bytes | str:
    """An open file is read from where it stands, and is left open."""
    if isinstance(file, os.PathLike):
        return Path(os.fsdecode(file)).read_bytes()
    if inspect.iscoroutinefunction(file.read):
        raise TypeError(f"a {type(file).__name__} is read with await; pass the result of `await file.read()`")
    content = file.read()
    if not isinstance(content, bytes | str):
        raise TypeError(f"the read() of a {type(file).__name__} must return bytes or text")
    if not content and getattr(file, "seekable", bool)() and file.tell():
        raise ValueError("the file has been read to its end already; call seek(0) first, or pass its Path")
    return content


def name_of(value: object) -> str:
    name = value if isinstance(value, os.PathLike) else getattr(value, "name", None)
    return os.path.basename(os.fsdecode(name)) if isinstance(name, str | os.PathLike) else "upload"
