"""Runs a target's source on threads of its own, and passes what it publishes to the core."""

from __future__ import annotations

import logging
import threading
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from .._core.terms import Listing
from .._threads import start_thread

if TYPE_CHECKING:
    from .cluster_runtime import ClusterRuntime

_log = logging.getLogger("resilient_infer")

HUNG_AFTER = 5.0  # one lost DNS packet takes glibc this long
MAX_RUNS = 3  # a hung lookup cannot be interrupted, so threads would pile up


class _Run:
    def __init__(self) -> None:
        self.started = monotonic()
        self.has_published = False


class Lookups:
    def __init__(self, runtime: ClusterRuntime) -> None:
        self._runtime = runtime
        finder = runtime.target.finder
        self._source = None if finder is None else finder.source()
        self._lock = threading.Lock()
        self._runs: list[_Run] = []
        self._outdated_before = 0.0

    def refresh(self) -> None:
        """Does nothing while a source is watching, or has only just been asked."""
        run = _Run()
        with self._lock:
            current = [each for each in self._runs if each.started >= self._outdated_before]
            if any(each.has_published or run.started - each.started < HUNG_AFTER for each in current):
                return
            has_room = len(self._runs) < MAX_RUNS
            if has_room:
                self._runs.append(run)
        if current or not has_room:
            self._report(Listing(None, problem=f"the lookup of {self._runtime.target.label} has not answered"))
        if has_room and start_thread("lookup", self._follow, run) is None:
            self._forget(run)

    def stop(self) -> None:
        with self._lock:
            self._outdated_before = monotonic()
        if self._source is not None:
            self._source.stop()

    def _follow(self, run: _Run) -> None:
        runtime, publish = self._runtime, partial(self._publish, run)
        assert self._source is not None
        try:
            down = [each.address for each in runtime.decide(runtime.cluster.snapshot) if each.state == "out"]
            self._source.follow(publish, down)
        except Exception as error:
            _log.debug("%s: the lookup raised", runtime.target.label, exc_info=True)
            publish(Listing(None, problem=f"the lookup of {runtime.target.label} raised {error!r}"))
        finally:
            self._forget(run)

    def _forget(self, run: _Run) -> None:
        with self._lock:
            self._runs.remove(run)

    def _publish(self, run: _Run, listing: Listing) -> None:
        with self._lock:
            if run.started < self._outdated_before:
                return
            run.has_published, self._outdated_before = True, run.started
        self._report(listing)

    def _report(self, listing: Listing) -> None:
        runtime = self._runtime
        failure = runtime.transport.unreachable(listing.problem) if listing.problem else None
        runtime.decide(runtime.cluster.looked_up, listing, failure)
