"""What the client decided, as it happens. The `resilient_infer` logger is fed by the same events."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable

from ._core.events import CallFailed, Event, FailedOver, HedgeWithheld, LookupFailed, ReplicaChanged, Resent, Waiting

__all__ = [
    "CallFailed",
    "Event",
    "FailedOver",
    "HedgeWithheld",
    "LookupFailed",
    "ReplicaChanged",
    "Resent",
    "Waiting",
    "subscribe",
]

_log = logging.getLogger("resilient_infer")
_subscribers: dict[object, Callable[[Event], object]] = {}
_have_raised: set[object] = set()


def subscribe(hook: Callable[[Event], object]) -> Callable[[], None]:
    """Call `hook` with every event in this process, until the returned function is called.

    The hook runs on whichever thread or event loop made the decision, so it should be quick.
    """
    key = object()
    _subscribers[key] = hook

    def unsubscribe() -> None:
        _subscribers.pop(key, None)
        _have_raised.discard(key)

    return unsubscribe


def _publish(event: Event) -> None:
    for key, hook in _subscribers.copy().items():
        try:
            hook(event)
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and threading.current_thread() is threading.main_thread():
                # In any other thread, `SystemExit` would only end a thread that other calls need.
                raise
            if key not in _have_raised:
                _have_raised.add(key)
                _log.exception("an event hook raised; this is logged once for each hook")
