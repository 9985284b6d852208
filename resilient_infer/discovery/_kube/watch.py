"""Lists a service's EndpointSlices, follows their changes, and starts over after any failure."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Collection
from time import monotonic
from typing import Any

import tenacity

from ..._core.terms import Listing
from .._source import Publish
from .api import Api
from .credentials import Credentials
from .problems import Forbidden, Problem, Refusal, Throttled, Unauthorized
from .service import ServicePort
from .slices import Slice, merge, read_slice

_log = logging.getLogger("resilient_infer")

WATCH_SECONDS = 30  # a dead connection looks like a quiet one, so this bounds how long it goes unnoticed
POLL_EVERY = 2.0  # where watching is forbidden
MIN_WATCH = 1.0  # a proxy that ends each watch at once must not make us spin
# A starting API server answers 401 and 403 until it has loaded its accounts and roles.
REFUSAL_GRACE = 10.0
# Every client of a restarted API server comes back at once, hence the jitter.
AFTER_FAILURE = tenacity.wait_random_exponential(multiplier=0.2, max=4.0)
# A refusal lasts until a person changes the configuration, so there is no hurry.
AFTER_REFUSAL = tenacity.wait_random(3.0, 6.0)
# The longest Retry-After that is obeyed, since the list of pods grows stale meanwhile.
MAX_THROTTLE = 60.0


class SliceSource:
    def __init__(self, target: ServicePort) -> None:
        self._target = target
        self._credentials = Credentials()
        self._lock = threading.Lock()
        # Oldest first. A watch that gets an answer stops the older ones, so there are several only until then.
        self._watches: list[_Watch] = []

    def follow(self, publish: Publish, down: Collection[str]) -> None:
        def publish_alone(listing: Listing) -> None:
            with self._lock:
                older = self._watches[: self._watches.index(watch)]
            for each in older:
                each.stop()
            publish(listing)

        watch = _Watch(self._target, self._credentials, publish_alone)
        with self._lock:
            self._watches.append(watch)
        try:
            watch.run()
        finally:
            with self._lock:
                self._watches.remove(watch)

    def stop(self) -> None:
        with self._lock:
            watches = self._watches.copy()
        for watch in watches:
            watch.stop()


class _Watch:
    def __init__(self, target: ServicePort, credentials: Credentials, publish: Publish) -> None:
        self._target, self._publish = target, publish
        self._stopped = threading.Event()
        self._api = Api(target, credentials, self._stopped)
        self._slices: dict[str, Slice] = {}
        self._version = ""  # from which to watch; empty if the slices must be listed
        self._published: Listing | None = None
        self._has_listed = self._has_warned = False
        self._refused_since: float | None = None
        self._poll_until = 0.0

    def stop(self) -> None:
        self._stopped.set()
        self._api.interrupt()

    def run(self) -> None:
        retrying = tenacity.Retrying(wait=self._delay, sleep=self._pause, before_sleep=self._report)
        while not self._stopped.is_set():
            retrying(self._follow_for_a_while)

    def _follow_for_a_while(self) -> None:
        if self._stopped.is_set():
            return
        began = monotonic()
        # Only a watch that runs to its end can be resumed: after anything else, changes may have been missed.
        resumed, self._version = self._version, ""
        version = resumed or self._list()
        if began < self._poll_until:
            self._pause(POLL_EVERY)
            return
        try:
            self._version = self._watch(version)
        except Forbidden as error:
            if not resumed:
                # Listing has just succeeded, so it is only watching that is forbidden.
                self._fall_back_on_polling(error)
        self._pause(began + MIN_WATCH - monotonic())

    def _list(self) -> str:
        reply = self._api.list()
        self._slices = {item["metadata"]["name"]: read_slice(item) for item in reply["items"] or ()}
        self._has_listed, self._refused_since = True, None
        self._announce_slices()
        return str(reply["metadata"]["resourceVersion"])

    def _watch(self, version: str) -> str:
        with contextlib.closing(self._api.watch(version, WATCH_SECONDS)) as events:
            for event in events:
                version = event["object"]["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    self._apply(event["type"], event["object"])
        return version

    def _apply(self, change: str, item: dict[str, Any]) -> None:
        if change == "DELETED":
            self._slices.pop(item["metadata"]["name"], None)
        else:
            self._slices[item["metadata"]["name"]] = read_slice(item)
        self._announce_slices()

    def _fall_back_on_polling(self, error: Forbidden) -> None:
        self._poll_until = monotonic() + WATCH_SECONDS
        if not self._has_warned:
            self._has_warned = True
            _log.warning("%s cannot be watched, so it is polled every %g s: %s", self._label, POLL_EVERY, error)

    @property
    def _label(self) -> str:
        namespace = self._api.namespace
        return f"the Kubernetes service {self._target.service!r}" + (namespace and f" in namespace {namespace!r}")

    def _announce_slices(self) -> None:
        try:
            self._announce(merge(self._slices.values(), self._target.port, self._label))
        except Refusal as refusal:  # the watch goes on, since the ports may yet change
            self._announce(Listing(None, problem=str(refusal), is_misconfigured=True))

    def _announce(self, listing: Listing) -> None:
        if listing != self._published and not self._stopped.is_set():
            self._published = listing
            self._publish(listing)

    # tenacity calls the next methods after a failure: first for the delay, and then to report it.

    def _delay(self, state: tenacity.RetryCallState) -> float:
        if _deserves_fresh_credentials(state):
            return 0.0
        error = _error(state)
        if not isinstance(error, Refusal):
            self._refused_since = None
        elif self._refused_since is None:
            self._refused_since = monotonic()
        asked = min(error.seconds, MAX_THROTTLE) if isinstance(error, Throttled) else 0.0
        return asked + (AFTER_REFUSAL(state) if self._is_refused() else AFTER_FAILURE(state))

    def _report(self, state: tenacity.RetryCallState) -> None:
        if _deserves_fresh_credentials(state):
            return
        error = _error(state)
        # The text of an error that is not ours might quote a secret.
        cause = str(error) if isinstance(error, Problem) else f"the reply could not be read ({type(error).__name__})"
        self._announce(
            Listing(None, problem=f"cannot follow {self._label}: {cause}", is_misconfigured=self._is_refused())
        )

    def _is_refused(self) -> bool:
        if self._refused_since is None:
            return False
        return not self._has_listed or monotonic() - self._refused_since >= REFUSAL_GRACE

    def _pause(self, seconds: float) -> None:
        self._stopped.wait(seconds)


def _error(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _deserves_fresh_credentials(state: tenacity.RetryCallState) -> bool:
    return isinstance(_error(state), Unauthorized) and state.attempt_number == 1
