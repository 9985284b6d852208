"""Gives our clients to code that imports `tritonclient`."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from .policy import Policy, _check_argument

_OURS = {f"tritonclient.{name}": f"resilient_infer.{name}" for name in ("grpc", "grpc.aio", "http", "http.aio")}


def patch(*, policy: Policy | None = None) -> bool:
    """Make `InferenceServerClient` in all four `tritonclient` modules ours, for the rest of the process.

    Call it before other code imports that name. `policy` becomes the default of every client made later.
    Does nothing, and returns False, if the environment sets `RESILIENT_INFER_DISABLE=1`.
    """
    _check_argument(policy)
    if os.environ.get("RESILIENT_INFER_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off"):
        return False
    if policy is not None:
        from ._runtime import session

        session.default_policy = policy
    if _finder not in sys.meta_path:
        # A module is patched once it is imported, since `tritonclient.grpc` cannot be loaded beside kserve.
        sys.meta_path.insert(0, _finder)
    for name in _OURS:
        if name in sys.modules:
            _replace_client(name)
    return True


def client_defined(module: str) -> None:
    """Each drop-in module calls this last, since it had no client to offer yet when it imported stock's module."""
    if _finder in sys.meta_path:
        _replace_client(module.replace("resilient_infer", "tritonclient", 1))


def _replace_client(stock: str) -> None:
    client = getattr(importlib.import_module(_OURS[stock]), "InferenceServerClient", None)
    # Half-way through its own import, our module has no client yet, or stock's from a star import.
    if client is not None and client.__module__.startswith(_OURS[stock]):
        vars(sys.modules[stock])["InferenceServerClient"] = client


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path, target) if name in _OURS else None
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                parent, _, child = name.rpartition(".")
                # Our module needs this attribute now, and the import system would set it only afterwards.
                setattr(sys.modules[parent], child, module)
                _replace_client(name)

            loader.exec_module = execute_and_patch
        return spec


_finder = _Finder()
