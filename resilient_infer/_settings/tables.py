"""What the tables of a settings file mean. docs/policy.md describes the format."""

from __future__ import annotations

import os
from typing import Any

from . import values
from .kinds import KINDS, ONLY_IN_CODE
from .spelling import NEARLY_THE_SAME, nearest
from .terms import Redirect, Setting, Settings

VERSION = 1
_TABLES = {"policy": "[policy]", "models": "[models.NAME]", "targets": "[targets]"}

Table = dict[str, Any]


def read(document: Table, path: str) -> Settings:
    version = document.get("version", VERSION)
    if str(version).strip() != str(VERSION):
        raise ValueError(f"{path}: this release reads version {VERSION} of the format, not {version!r}")
    for key, value in document.items():
        if key != "version":
            _check_top_level(key, value, path)
    return Settings(
        _policy(document.get("policy", {}), f"{path} [policy]"),
        {name: _model(name, table, path) for name, table in document.get("models", {}).items()},
        _targets(document.get("targets", {}), path),
    )


def _check_top_level(key: str, value: object, path: str) -> None:
    if key in _TABLES:
        if not isinstance(value, dict):
            raise ValueError(f"{path}: {key} must be a table, under the heading {_TABLES[key]} in single brackets")
    elif isinstance(value, dict):
        meant = nearest(key, _TABLES)
        hint = f"did you mean {_TABLES[meant]}?" if meant else f"use {', '.join(_TABLES.values())}"
        raise ValueError(f"{path}: there is no table [{key}]; {hint}")
    elif nearest(key, ["version"], NEARLY_THE_SAME):
        raise ValueError(f"{path}: there is no key {key!r}; did you mean version?")
    else:
        meant = nearest(key, KINDS)
        hint = f"put {meant} under [policy]" if meant else f"put it under one of {', '.join(_TABLES.values())}"
        raise ValueError(f"{path}: {key!r} stands above every table; {hint}")


def _policy(table: Table, source: str) -> dict[str, Setting]:
    for key in table:
        if key not in KINDS:
            raise ValueError(f"{source}: {_why_no_setting(key)}")
    return {name: values.read(name, given, source) for name, given in table.items() if not values.is_unset(given)}


def _why_no_setting(key: str) -> str:
    if key == ONLY_IN_CODE:
        return f"{key} can be set only in code"
    if key in _TABLES:
        return f"{key} is a table of its own, under the heading {_TABLES[key]}"
    if key == "version":
        return "version belongs above every table"
    meant = nearest(key, KINDS)
    return f"there is no setting {key!r}; " + (f"did you mean {meant}?" if meant else f"use {', '.join(KINDS)}")


def _model(name: str, table: object, path: str) -> dict[str, Setting]:
    if not isinstance(table, dict):
        raise ValueError(f"{path} [models]: {name!r} must be a table; put a model's settings under [models.NAME]")
    if (whole := _with_dots(name, table)) != name:
        raise ValueError(f'{path}: a model\'s name that has a dot needs quotes: [models."{whole}"]')
    return _policy(table, f'{path} [models."{name}"]' if "." in name else f"{path} [models.{name}]")


def _with_dots(name: str, table: Table) -> str:
    """TOML takes each dot of a name without quotes for a further table."""
    inner = next((key for key, value in table.items() if isinstance(value, dict) and key not in KINDS), None)
    return name if inner is None else _with_dots(f"{name}.{inner}", table[inner])


def _targets(table: Table, path: str) -> tuple[Redirect, ...]:
    source, redirects = f"{path} [targets]", []
    for old, new in table.items():
        if old in KINDS:
            raise ValueError(f"{source}: {old} is a setting; put it under [policy]")
        if isinstance(new, dict):
            raise ValueError(f'{source}: {old!r} begins a url that needs quotes for its dots, as in "a.b:1" = "c:2"')
        if isinstance(new, list) and new and all(isinstance(each, str) for each in new):
            new = ",".join(new)
        if not isinstance(new, str) or not old.strip():
            raise ValueError(f'{source}: the line for {old!r} must look like "localhost:8001" = "triton:8001"')
        if new.strip():
            redirects.append(Redirect(old.strip(), new.strip(), source, os.path.dirname(path)))
    return tuple(redirects)
