"""Finds the modules that took a stock client before `patch()`, and so keep it."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator
from types import ModuleType

_NOT_THE_PROGRAM = ("tritonclient", "resilient_infer")


def modules_that_keep(clients: Collection[type[object]]) -> list[str]:
    """Those that have one under any name, or have made a subclass or an instance of one."""
    if not clients:
        return []
    names = {*_holders(clients), *(each.__module__ for client in clients for each in client.__subclasses__())}
    return sorted(name for name in names if name.partition(".")[0] not in _NOT_THE_PROGRAM)


def _holders(clients: Collection[type]) -> Iterator[str]:
    # Nothing is asked of a module or of its values, since lazy ones would load, and arrays cannot be compared.
    wanted = set(map(id, clients))
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__").copy()
            if any(id(each) in wanted or id(type(each)) in wanted for each in namespace.values()):
                yield str(namespace.get("__name__", name))  # multiprocessing lists __main__ under a second name
