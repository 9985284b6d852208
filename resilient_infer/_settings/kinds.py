"""What each setting of a policy may be, wherever it is given."""

from __future__ import annotations

from typing import NamedTuple


class Kind(NamedTuple):
    type: type  # bool, int, or float for a number of seconds
    may_be_none: bool = False
    least: int = 0

    @property
    def wanted(self) -> str:
        if self.type is bool:
            return "True, False or None" if self.may_be_none else "True or False"
        return ("a whole number" if self.type is int else "a number of seconds") + " or None" * self.may_be_none


_SWITCH, _SECONDS, _COUNT = Kind(bool), Kind(float, may_be_none=True), Kind(int, least=1)

# Every field of `Policy` but `backoff` and `models`, which are no plain values.
KINDS = {
    "timeout": _SECONDS,
    "fail_fast_after": _SECONDS,
    "idempotent": _SWITCH,
    "hedging": _SWITCH,
    "cancel_losers": _SWITCH._replace(may_be_none=True),
    "max_attempts": _COUNT,
    "max_wait": _SECONDS,
    "max_waiters": _COUNT,
    "max_in_flight": _COUNT._replace(may_be_none=True),
    "unload_any_model": _SWITCH,
    "resume_streams": _SWITCH,
    "prefix_affinity": _SWITCH,
    "split_batches": _SWITCH,
}
ONLY_IN_CODE = "backoff"


def check(name: str, value: object) -> None:
    kind = KINDS[name]
    if value is None and kind.may_be_none:
        return
    is_right = isinstance(value, kind.type | int) and isinstance(value, bool) == (kind.type is bool)
    if not (is_right and isinstance(value, int | float)):
        raise TypeError(f"{name} must be {kind.wanted}, not {value!r}")
    if not value >= kind.least:  # also refuses NaN
        raise ValueError(f"{name} must be at least {kind.least}, not {value!r}")
    if name == "timeout" and value == 0:
        raise ValueError("timeout must be above 0, or None for no limit")
