"""Runs a target's source on threads of its own, and passes what it publishes to the core."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable
from functools import partial
from time import monotonic

from .._core.terms import Listing
from .._records import Replica
from .._threads import start_thread
from ..discovery._target import Target

_log = logging.getLogger("resilient_infer")

HUNG_AFTER = 5.0  # one lost DNS packet takes glibc this long
MAX_RUNS = 3  # a hung lookup cannot be interrupted, so threads would pile up


class _Run:
    def __init__(self) -> None:
        self.started = monotonic()
        self.has_published = False


class Lookups:
    def __init__(
        self,
        target: Target,
        replicas: Callable[[], Iterable[Replica]],
        report: Callable[[Listing], None],
        confirm: Callable[[], object],
    ) -> None:
        """`confirm` is called in place of a lookup while the source is watching."""
        self._confirm = confirm
        self._label, self._replicas, self._report = target.label, replicas, report
        self._source = None if target.finder is None else target.finder.source()
        self._lock = threading.Lock()
        self._runs: list[_Run] = []
        self._outdated_before = 0.0

    def refresh(self) -> None:
        """Starts no lookup while a source is watching, or has only just been asked."""
        run = _Run()
        with self._lock:
            current = [each for each in self._runs if each.started >= self._outdated_before]
            is_watching = any(each.has_published for each in current)
            if not is_watching and any(run.started - each.started < HUNG_AFTER for each in current):
                return
            has_room = len(self._runs) < MAX_RUNS
            if has_room and not is_watching:
                self._runs.append(run)
        if is_watching:
            self._confirm()
            return
        if current or not has_room:
            self._report(Listing(None, problem=f"the lookup of {self._label} has not answered"))
        if has_room and start_thread("lookup", self._follow, run) is None:
            self._forget(run)

    def stop(self) -> None:
        with self._lock:
            self._outdated_before = monotonic()
        if self._source is not None:
            self._source.stop()

    def _follow(self, run: _Run) -> None:
        publish = partial(self._publish, run)
        assert self._source is not None
        try:
            down = [each.address for each in self._replicas() if each.state == "out"]
            self._source.follow(publish, down)
        except Exception as error:
            _log.debug("%s: the lookup raised", self._label, exc_info=True)
            publish(Listing(None, problem=f"the lookup of {self._label} raised {error!r}"))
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
