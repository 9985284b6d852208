"""Reads the variables RESILIENT_INFER_<SETTING>."""

from __future__ import annotations

import logging
import os
import re
from functools import cache

from . import values
from .kinds import KINDS, ONLY_IN_CODE
from .spelling import NEARLY_THE_SAME, nearest
from .terms import Setting

PREFIX = "RESILIENT_INFER_"
CONFIG = f"{PREFIX}CONFIG"

_OURS = (*KINDS, "config")
_READ_ELSEWHERE = ("disable", "metrics_by_replica")
# Kubernetes gives every pod these for a Service whose name begins with "resilient-infer".
_OF_A_SERVICE = re.compile(r"(\w+_)?(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_(TCP|UDP|SCTP)(_\w+)?)?)")

_log = logging.getLogger("resilient_infer")

Variables = tuple[tuple[str, str], ...]


def present() -> Variables:
    return tuple([(name, os.environ.get(name, "")) for name in os.environ if name.startswith(PREFIX)])


def read(variables: Variables) -> dict[str, Setting]:
    settings = {}
    for variable, text in variables:
        suffix = variable.removeprefix(PREFIX)
        name = suffix.lower()
        if values.is_unset(text) or _OF_A_SERVICE.fullmatch(suffix):
            continue
        if not suffix.isupper() or name not in (*_OURS, *_READ_ELSEWHERE):
            _refuse_or_mention(variable, name)
        elif name in KINDS:
            settings[name] = values.read(name, text, variable)
    return settings


def _refuse_or_mention(variable: str, name: str) -> None:
    """A program may have variables of its own with our prefix, so only a slip is refused."""
    if name == ONLY_IN_CODE:
        raise ValueError(f"{variable}: {name} can be set only in code")
    if meant := nearest(name, _OURS, NEARLY_THE_SAME):
        raise ValueError(f"{variable}: there is no such setting; did you mean {PREFIX}{meant.upper()}?")
    _mention_once(variable, nearest(name, (*_OURS, *_READ_ELSEWHERE)))


@cache
def _mention_once(variable: str, meant: str | None) -> None:
    hint = f"; did you mean {PREFIX}{meant.upper()}?" if meant else ""
    _log.warning("%s is not a setting of resilient_infer, which ignores it%s", variable, hint)
