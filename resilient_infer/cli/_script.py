"""Runs a script or a module in this process, as `python` would."""

from __future__ import annotations

import argparse
import importlib.machinery
import importlib.util
import os
import runpy
import sys
from types import ModuleType
from typing import Any


def run(arguments: list[str], parser: argparse.ArgumentParser) -> None:
    if arguments[0] == "-m":
        sys.path[0] = os.getcwd()
        spec = _find(arguments[1])
        if spec is None:
            parser.error(f"there is no module named {arguments[1]!r} to run")
        sys.argv = [spec.origin or arguments[1], *arguments[2:]]
        _execute(spec.loader, spec.name, __file__=spec.origin, __package__=spec.parent, __spec__=spec)
        return
    path = os.path.abspath(arguments[0])
    if not os.path.exists(path):
        parser.error(f"there is no script {arguments[0]!r}, and no such command on PATH")
    sys.argv = arguments
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    if os.path.isdir(path) or path.endswith((".zip", ".pyz", ".pyc")):
        runpy.run_path(path, run_name="__main__")
    else:
        _execute(importlib.machinery.SourceFileLoader("__main__", path), None, __file__=path)


def _execute(loader: Any, name: str | None, **attributes: object) -> None:
    """Unlike `runpy`, this leaves the program as `__main__` for threads that outlive its last line."""
    code = loader.get_code(name) if name else loader.source_to_code(loader.get_data(loader.path), loader.path)
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(attributes, __loader__=loader)
    exec(code, vars(main))


def _find(module: str) -> importlib.machinery.ModuleSpec | None:
    try:
        spec = importlib.util.find_spec(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module is there, and something that its package imports is not
        return None
    is_package = spec is not None and spec.submodule_search_locations is not None
    return _find(f"{module}.__main__") if is_package else spec
