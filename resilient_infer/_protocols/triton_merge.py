"""Combines what several Tritons say about their models into what one would say."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

from .._core.terms import CallSpec
from .._transport.base import Reply
from .._triton.core.terms import ModelState, Operation, TritonSpec
from .family import Family

Record = dict[str, Any]

_STATES = ("READY", "LOADING", "UNLOADING", "UNAVAILABLE")  # where replicas differ, the earliest of these is reported
# Rows of a list are the same thing if these agree.
_IDENTITY = ("name", "version", "batch_size", "type", "id")


class Merging(Family):
    """Reads the repository index and statistics, which only the drop-ins ask for."""

    @abstractmethod
    def _read(self, what: str, reply: Reply) -> Any:
        """The "index" or the "statistics" as plain data. Raises ValueError."""

    @abstractmethod
    def _write(self, what: str, data: Any) -> bytes: ...

    def merge(self, spec: CallSpec, replies: list[Reply]) -> Reply:
        if TritonSpec.of(spec).operation is not Operation.MERGE:
            return replies[0]
        subject = TritonSpec.of(spec).subject
        combine = index if subject == "index" else statistics
        try:
            merged = combine([self._read(subject, reply) for reply in replies])
        except (ValueError, TypeError, KeyError) as error:
            return Reply("", raised=ValueError(f"a replica sent malformed {subject}: {error!r}"))
        return Reply("OK", self._write(subject, merged))


def index(indexes: list[list[Record]]) -> list[Record]:
    rows: dict[tuple[str, str], Record] = {}
    for row in sorted((row for rows_of_one in indexes for row in rows_of_one), key=_precedence):
        rows.setdefault((row["name"], row.get("version", "")), row)
    # A row without a version means only that some replica has never loaded the model.
    versioned = {name for name, version in rows if version}
    keys = [(name, version) for name, version in rows if version or name not in versioned]
    return [rows[key] for key in sorted(keys, key=lambda key: (key[0], len(key[1]), key[1]))]


def model_states(rows: list[Record]) -> dict[str, ModelState]:
    states: dict[str, ModelState] = {}
    for row in sorted(rows, key=_precedence):
        state = row.get("state")
        is_unloaded = state == "UNLOADING" or row.get("reason") == "unloaded"
        other = ModelState.UNLOADED if is_unloaded else ModelState.OTHER
        states.setdefault(row["name"], ModelState[state] if state in ("READY", "LOADING") else other)
    return states


def _precedence(row: Record) -> int:
    return _STATES.index(row["state"]) if "state" in row and row["state"] in _STATES else len(_STATES)


def statistics(records: list[Record]) -> Record:
    merged: Record = _combine("", records)
    return merged


def _combine(field: str, values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, dict):
        names = dict.fromkeys(name for value in values for name in value)
        return {name: _combine(name, [value[name] for value in values if name in value]) for name in names}
    if isinstance(first, list):
        groups: dict[tuple[Any, ...], list[Record]] = {}
        for row in (row for value in values for row in value):
            groups.setdefault(tuple(row.get(name) for name in _IDENTITY), []).append(row)
        return [_combine("", group) for group in groups.values()]
    if field in _IDENTITY or not isinstance(first, int | float):
        return first
    return max(values) if field == "last_inference" else sum(values)
