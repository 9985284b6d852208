"""Gives our clients to code that imports `tritonclient`."""

from __future__ import annotations

import importlib
import sys
import warnings

from ._late_patch import modules_that_keep
from ._startup.hook import AfterImport, is_disabled
from .policy import Policy, _check_argument

_OURS = {f"tritonclient.{name}": f"resilient_infer.{name}" for name in ("grpc", "grpc.aio", "http", "http.aio")}


def patch(*, policy: Policy | None = None) -> bool:
    """Make `InferenceServerClient` in all four `tritonclient` modules ours, for the rest of the process.

    Call it before other code imports that name, or it warns. `policy` becomes the default of every client made later.
    Does nothing, and returns False, if the environment sets `RESILIENT_INFER_DISABLE=1`.
    """
    _check_argument(policy)
    if is_disabled():
        return False
    if policy is not None:
        from ._runtime import session

        session.default_policy = policy
    if _finder not in sys.meta_path:
        # A module is patched once it is imported, since `tritonclient.grpc` cannot be loaded beside kserve.
        sys.meta_path.insert(0, _finder)
    imported = [name for name in _OURS if name in sys.modules]
    clients = [vars(sys.modules[name]).get("InferenceServerClient") for name in imported]
    stock = [each for each in clients if isinstance(each, type) and each.__module__.startswith("tritonclient.")]
    for name in imported:
        _replace_client(name)
    if late := modules_that_keep(stock):  # a second call finds no stock client, so this is said once
        warnings.warn(
            f"patch() came too late for {', '.join(late)}, where InferenceServerClient is still tritonclient's own. "
            "Call patch() before that name is imported, or start the program with `resilient-infer run`.",
            RuntimeWarning,
            stacklevel=2,
        )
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


_finder = AfterImport(_OURS, _replace_client)
