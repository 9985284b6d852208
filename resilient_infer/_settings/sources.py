"""Puts the sources of settings in order. Programs make a client for each request, so asking again is cheap."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from . import file, values, variables
from .terms import Redirect, Settings
from .variables import CONFIG

# How `run --target` reaches every process of the program. It is not for people to set.
_RUN_TARGETS = "_RESILIENT_INFER_RUN_TARGETS"
_NO_FILE = Settings()


def in_force() -> Settings:
    """Variables come before the file. While neither changes, this is the same object."""
    return _combined(variables.present(), _from_file(), os.environ.get(_RUN_TARGETS, ""))


def redirects() -> tuple[Redirect, ...]:
    """Those of `run` first. It reads no variable of the policy, which a client with its own has no use for."""
    return _from_run(os.environ.get(_RUN_TARGETS, "")) + _from_file().targets


def use_file(path: str) -> None:
    """For this process and those that it starts, whatever directory they change to."""
    os.environ[CONFIG] = _absolute(path)


def file_path() -> str | None:
    given = values.bare(os.environ.get(CONFIG, ""))
    return _as_first_found(given) if given else None


def add_redirects(added: Iterable[Redirect]) -> None:
    """For this process and those that it starts. They come before those of an enclosing `run`."""
    os.environ[_RUN_TARGETS] = json.dumps([*added, *_from_run(os.environ.get(_RUN_TARGETS, ""))])


@lru_cache(maxsize=1)
def _as_first_found(path: str) -> str:
    """A program may change its directory between two clients."""
    return _absolute(path)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _from_file() -> Settings:
    path = file_path()
    try:
        return _NO_FILE if path is None else file.load(path)
    except OSError as error:
        why = error.strerror or error
        raise ValueError(f"the settings file {path} ({CONFIG} or --config) cannot be read: {why}") from None


@lru_cache(maxsize=1)
def _from_run(text: str) -> tuple[Redirect, ...]:
    return tuple(Redirect(*each) for each in json.loads(text or "[]"))


@lru_cache(maxsize=1)
def _combined(present: variables.Variables, stored: Settings, of_run: str) -> Settings:
    policy = {**stored.policy, **variables.read(present)}
    return replace(stored, policy=policy, targets=_from_run(of_run) + stored.targets)
