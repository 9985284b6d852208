"""The settings in force and where each came from, for the report."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any

from ..._settings.kinds import KINDS
from ..._settings.terms import Redirect, Setting, Settings
from ...policy import Policy

DEFAULT = "default"


def document(settings: Settings, applied: Iterable[Redirect]) -> dict[str, Any]:
    """`applied` are the redirects that changed the target which is examined."""
    defaults = Policy()
    policy = {name: settings.policy.get(name, Setting(getattr(defaults, name), DEFAULT)) for name in KINDS}
    return {
        "policy": {name: _setting(each) for name, each in policy.items()},
        "models": {
            model: {name: _setting(each) for name, each in table.items()} for model, table in settings.models.items()
        },
        "targets": [
            {"old": _without_login(each.old), "new": each.new, "source": each.source, "applied": each in applied}
            for each in settings.targets
        ],
    }


def _without_login(url: str) -> str:
    return re.sub(r"[^/,]*@", "", url)


def _setting(setting: Setting) -> dict[str, Any]:
    return {"value": "inf" if setting.value == math.inf else setting.value, "source": setting.source}  # JSON has no inf


def lines(document: dict[str, Any]) -> list[str]:
    """Only what has been set, since the defaults would fill half a screen."""
    tables = [("", document["policy"]), *((f" for {model}", table) for model, table in document["models"].items())]
    rows = [
        (f"{name} = {str(each['value']).lower()}{scope}", each["source"])
        for scope, table in tables
        for name, each in table.items()
        if each["source"] != DEFAULT
    ]
    rows += [
        (f"{each['old']} -> {each['new']}" + " (used here)" * each["applied"], each["source"])
        for each in document["targets"]
    ]
    if not rows:
        return ["Settings: the defaults."]
    width = max(len(what) for what, _ in rows)
    return ["Settings, besides the defaults:", *(f"  {what.ljust(width)}  from {source}" for what, source in rows)]
