"""Waits for `tritonclient`'s modules to be imported.

Every process under `run` loads this file by its path, also where the package is not installed. So it runs on
Python 3.7, and imports next to nothing: gevent must be the first to import `ssl` and `threading`.
"""

from __future__ import annotations

import importlib.machinery
import os
import sys

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Sequence
    from types import ModuleType
    from typing import Any


def is_on(variable: str) -> bool:
    """For a switch that is no setting of the policy. It refuses no value, so that it cannot stop a program."""
    value = os.environ.get(variable, "").strip().strip("'\"").strip().lower()
    return value not in ("", "0", "false", "no", "off")


def is_disabled() -> bool:
    return is_on("RESILIENT_INFER_DISABLE")


class AfterImport:
    """A finder for `sys.meta_path`, which calls `then` with the name of each of these modules once it has run."""

    def __init__(self, names: Collection[str], then: Callable[[str], None]) -> None:
        self._names, self._then = names, then

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path, target) if name in self._names else None
        if spec is not None and spec.loader is not None:
            import copy

            loader: Any = copy.copy(spec.loader)  # that of a zip file also loads the module's siblings
            spec.loader = loader
            execute = loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                if module.__name__ != name:
                    return
                parent, _, child = name.rpartition(".")
                # Our module needs this attribute now, and the import system would set it only afterwards.
                setattr(sys.modules[parent], child, module)
                self._then(name)

            loader.exec_module = execute_and_tell
        return spec


def patch_when_needed() -> None:
    if not is_disabled():
        # The asyncio modules lie below these two, so `patch()` is in time for them.
        sys.meta_path.insert(0, AfterImport(("tritonclient.grpc", "tritonclient.http"), _patch))


def _patch(imported: str) -> None:
    if is_disabled():
        return
    try:
        importlib.import_module(imported.replace("tritonclient", "resilient_infer"))
    except Exception as error:  # it or one of its dependencies is missing, or is there for another version of Python
        import logging

        words = "%s is not patched in this process, since %s cannot import resilient_infer: %s"
        logging.getLogger("resilient_infer").warning(words, imported, sys.executable, error)
    else:
        sys.modules["resilient_infer"].patch()
