"""The thread that ticks for one target, and closes its connections.

It starts with the first call, sleeps while no calls are made, and ends once every client is closed.
"""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Callable
from typing import Protocol

from .. import _forks
from .._threads import start_thread
from .._transport.base import Connection

_log = logging.getLogger("resilient_infer")


class Monitored(Protocol):
    clients: set[object]

    @property
    def next_tick_in(self) -> float: ...

    def tick(self) -> bool:
        """False once there is nothing to watch."""

    def release(self) -> None:
        """Give up every socket and thread, since no client is left."""

    def left_unattended(self) -> None:
        """The monitor could get no thread."""


class Monitor:
    def __init__(self, label: str, monitored: Monitored) -> None:
        self._label, self._monitored = label, monitored
        self._inbox: queue.SimpleQueue[Connection | None] = queue.SimpleQueue()  # connections to close; None just wakes
        self._lock = threading.Lock()
        self._generation = _forks.generation
        self._logged: set[type[BaseException]] = set()
        self._is_stopping = False
        self.is_running = False

    def attend(self) -> None:
        self._post(None)

    def close_soon(self, connection: Connection) -> None:
        # Closing waits for the transport's callbacks, so it cannot be done from one.
        self._post(connection)

    def client_left(self) -> None:
        """Takes no lock, so a finaliser may call it."""
        if self.is_running:
            self._inbox.put(None)

    def stop(self) -> None:
        """At exit: start nothing more."""
        self._is_stopping = True

    def _post(self, item: Connection | None) -> None:
        with self._lock:
            is_starting = not self.is_running and not self._is_stopping
            if is_starting:
                self._inbox, self.is_running = queue.SimpleQueue(), True  # gevent may have replaced the class since
            self._inbox.put(item)
        if is_starting and start_thread("monitor", self._run) is None:
            self.is_running = False
            self._monitored.left_unattended()

    def _run(self) -> None:
        monitored = self._monitored
        while True:
            is_active = False if self._is_stopping else self._survive(monitored.tick)
            if is_active is None:  # the tick raised, so it is tried again for as long as anyone needs it
                is_active = bool(monitored.clients)
            if not is_active and not monitored.clients:
                self._survive(monitored.release)
                with self._lock:
                    if self._inbox.empty():
                        self.is_running = False
                        return
            self._close_connections(monitored.next_tick_in if is_active else None)

    def _close_connections(self, timeout: float | None) -> None:
        """Waits for the first item of the inbox, and then empties it."""
        try:
            connection = self._inbox.get(timeout=timeout)
            while True:
                _forks.require_own(self._generation)
                if connection is not None:
                    with _forks.held_off():
                        self._survive(connection.close)
                connection = self._inbox.get_nowait()
        except queue.Empty:
            pass

    def _survive(self, work: Callable[[], bool | None]) -> bool | None:
        """Probes, lookups and copies of stuck calls all depend on this thread, so no error may end it."""
        try:
            return work()
        except _forks.InheritedError:  # under gevent this thread lives on in a child, where it has no business
            raise
        except BaseException as error:
            if type(error) not in self._logged:
                self._logged.add(type(error))
                _log.exception("%s: the monitor met an error and goes on; this is logged once", self._label)
            return None
