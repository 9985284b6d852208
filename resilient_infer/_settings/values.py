"""Reads the value of a setting as people type it."""

from __future__ import annotations

import contextlib
import re

from .kinds import KINDS, Kind, check
from .terms import Setting, Value

_SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_NOTHING = ("none", "null")


def bare(text: str) -> str:
    """Without spaces around it, or the quotes that `docker run --env-file` leaves in place."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def is_unset(given: object) -> bool:
    return isinstance(given, str) and not bare(given)


def read(name: str, given: Value | str, source: str) -> Setting:
    """`given` is text, or whatever TOML made of it."""
    kind = KINDS[name]
    if kind.type is bool and type(given) is int:  # a switch may be 0 or 1 in the file, as in a variable
        given = str(given)
    try:
        value = _from_text(name, kind, bare(given)) if isinstance(given, str) else given
        check(name, value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{source}: {error}") from None
    return Setting(value, source)


def _from_text(name: str, kind: Kind, text: str) -> Value:
    word = text.lower()
    if word in _NOTHING and kind.may_be_none:
        return None
    if kind.type is bool and word in _SWITCHES:
        return _SWITCHES[word]
    with contextlib.suppress(ValueError):
        if kind.type is int or (kind.type is float and word.isdigit()):
            return int(word)
        if kind.type is float:
            return float(word)
    raise ValueError(f"{name} must be {kind.wanted}, not {text!r}{_cause(kind, word)}")


def _cause(kind: Kind, word: str) -> str:
    if kind.type is bool:
        return ""
    if re.fullmatch(r"[\d.]*,[\d,.]*", word):
        return ": a comma can be read in two ways, so write a number as 2.5 or 10000"
    if kind.type is float and re.fullmatch(r"[\d.]+\s*[^\W\d]\w*", word):
        return ": it takes no unit, so write 5 for five seconds and 0.005 for five milliseconds"
    return ""
