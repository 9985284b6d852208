"""Points to `Policy` when one of its settings is given to a client's constructor, as other libraries take them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec

from .._settings.kinds import KINDS

P = ParamSpec("P")


def explains_settings(constructor: Callable[P, None]) -> Callable[P, None]:
    known = inspect.signature(constructor).parameters

    @functools.wraps(constructor)
    def checked(*args: P.args, **kwargs: P.kwargs) -> None:
        for name, value in kwargs.items():
            if name not in known:
                refusal = f"{type(args[0]).__name__}() got an unexpected keyword argument {name!r}"
                raise TypeError(refusal + _advice(name, value))
        constructor(*args, **kwargs)

    return checked


def _advice(name: str, value: object) -> str:
    if name in KINDS:
        return f"; pass policy=resilient_infer.Policy({name}={value!r})" + ", or timeout= to each call" * (
            name == "timeout"
        )
    if "retries" in name or "timeout" in name:
        return "; calls are retried by default, and policy=resilient_infer.Policy(...) sets that and timeouts"
    if name in ("verify", "cert"):
        return "; pass tls=resilient_infer.Tls(ca=..., certificate=..., key=...), or an ssl.SSLContext"
    return ""
