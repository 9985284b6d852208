"""Reads the settings file, and remembers it until it changes."""

from __future__ import annotations

import logging
import os
import re
import stat
import sys
import time
from functools import lru_cache

from . import tables
from .terms import Settings

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# A file's times are as coarse as this on some systems, so a newer file may change again and look the same.
SETTLES_AFTER = 2.0
_MAX_QUOTED = 100  # characters of a line
_SYNTAX = 'In TOML, true and false are in lower case, a number is like 2.5, and a url or other text needs "quotes"'

_log = logging.getLogger("resilient_infer")


def load(path: str) -> Settings:
    """Raises OSError if it cannot be read, and ValueError for what it holds."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # a pipe could be read only once, by one process
        raise OSError("it is a directory" if stat.S_ISDIR(status.st_mode) else "it is not a regular file")
    stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    is_settled = time.time() - status.st_ctime > SETTLES_AFTER
    return _parse(path, _remembered(path, stamp) if is_settled else _content(path))


def _content(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


@lru_cache(maxsize=1)
def _remembered(path: str, stamp: object) -> bytes:
    return _content(path)


@lru_cache(maxsize=1)
def _parse(path: str, content: bytes) -> Settings:
    try:
        text = content.decode("utf-8-sig")
        document = tomllib.loads(text)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {_explained(text, error)}") from None
    if not text.strip():  # as a template that failed leaves it
        _log.warning("the settings file %s is empty", path)
    return tables.read(document, path)


def _explained(text: str, error: Exception) -> str:
    found = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(found[1]) - 1 if found else -1].strip(" \t\r")
    quoted = f", in {line[:_MAX_QUOTED]!r}" if line and "@" not in line else ""  # "@" may follow a password
    if "\r" in line:
        return f"{error}. Save it with LF or CRLF line ends"
    if stray := next((each for each in line if not each.isprintable() and each != "\t"), None):
        return f"{error}{quoted}. That line holds the invisible character U+{ord(stray):04X}"
    return f"{error}{quoted}. {_SYNTAX}"
