"""Forks. Background work pauses for one, and the child starts afresh and leaves alone what it inherits.

Nothing here takes a lock, since the child would inherit it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, Protocol, TypeVar
from weakref import WeakSet

T = TypeVar("T")

MAX_PAUSE = 1.5  # how long a fork waits for background work: a probe's timeout, and some slack
_POLL = 0.002

# How many forks lie between the first process and this one. By noting it, an object can tell that it was inherited.
generation = 0
# A child closes its copies of these sockets.
sockets: WeakSet[_Socket] = WeakSet()
# Each of these ends background work that has no thread of its own in which to use `held_off`.
before_fork: list[Callable[[], None]] = []

# The threads that are about to fork.
_forking: set[int] = set()
# The thread of each `held_off` block that is running.
_working: dict[object, int] = {}
# For each thread that is about to fork, the file descriptors of all sockets in the process.
_numbers: dict[int, list[int]] = {}


class _Socket(Protocol):
    def fileno(self) -> int:
        """-1 once it is closed."""


class InheritedError(RuntimeError):
    def __init__(self, message: str = "this call began before a fork, and belongs to the parent process") -> None:
        super().__init__(message)


def require_own(made_in: int) -> None:
    if made_in != generation:
        raise InheritedError


class PerProcess(Generic[T]):
    """Call it for this process's own value, which is made on first use."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}

    def __call__(self) -> T:
        value = self._values.get(generation)
        return self._values.setdefault(generation, self._make()) if value is None else value


@contextlib.contextmanager
def held_off() -> Iterator[None]:
    """Delays forks during a call into gRPC, OpenSSL or the resolver, whose locks would stay taken in a child."""
    token, made_in = object(), generation
    try:
        _working[token] = threading.get_ident()
        while _forking:
            del _working[token]
            time.sleep(_POLL)
            _working[token] = threading.get_ident()
        # Under gevent a thread is a greenlet, which survives a fork and must stop here.
        require_own(made_in)
        yield
    finally:
        _working.pop(token, None)


def keep_for_good(inherited: object) -> None:
    """Never frees it, even at exit: its finaliser would remove the parent's sockets from the selector both share."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def pause_while(is_busy: Callable[[], object], at_most: float) -> None:
    deadline = time.monotonic() + at_most
    while is_busy() and time.monotonic() < deadline:
        time.sleep(_POLL)


def _before() -> None:
    for end_work in before_fork:
        end_work()
    _forking.add(thread := threading.get_ident())
    pause_while(lambda: {*_working.copy().values()} - {thread}, MAX_PAUSE)
    if "grpc" in sys.modules:
        with contextlib.suppress(OSError):
            _numbers[thread] = [number for number in map(int, os.listdir("/dev/fd")) if _is_socket(number)]


def _is_socket(number: int) -> bool:
    with contextlib.suppress(OSError):
        return stat.S_ISSOCK(os.fstat(number).st_mode)
    return False


def _is_free(number: int) -> bool:
    with contextlib.suppress(OSError):
        os.fstat(number)
        return False
    return True


def _in_parent() -> None:
    _forking.discard(threading.get_ident())
    _numbers.pop(threading.get_ident(), None)


def _in_child() -> None:
    global generation
    generation += 1
    _forking.clear()
    _working.clear()
    # The child's copy of a socket keeps the connection open after the parent closes it, which stops Triton from
    # exiting.
    # So each descriptor is redirected to an unconnected socket. That sends nothing, and no other file can get its
    # number.
    descriptors = [number for each in sockets if (number := each.fileno()) >= 0]
    # gRPC has closed its sockets, but release 1.67 still writes pings to their numbers, so those are reserved too.
    descriptors += filter(_is_free, _numbers.get(threading.get_ident(), ()))
    if descriptors:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as nowhere:
            for number in set(descriptors) - {nowhere.fileno()}:
                os.dup2(nowhere.fileno(), number, inheritable=False)
            if nowhere.fileno() in descriptors:
                nowhere.detach()
    sockets.clear()
    _numbers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
