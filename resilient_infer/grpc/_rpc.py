"""A call as gRPC's sync API presents it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc

from .. import _signals
from .._core.terms import Ending
from .._records import Reason
from .._runtime.request import Request
from .._runtime.session import Session
from .._runtime.workers import Worker
from .._triton import dispatch
from ._endings import Concluded


class Rpc(grpc.RpcError, grpc.Future, grpc.Call):  # type: ignore[type-arg]
    """As in gRPC itself, one object is the future, the call and the error."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._conclude: Callable[[], Concluded] | None = None
        self._concluded: Concluded | None = None
        self._runner: dispatch.Runner | None = None
        self._reason: Reason | None = None
        self._listeners: list[Callable[[], object]] = []

    @classmethod
    def ended(cls, concluded: Concluded) -> Rpc:
        rpc = cls()
        rpc._concluded, rpc._reason = concluded, concluded.ending.reason
        rpc._ended.set()
        return rpc

    def start(self, session: Session, request: Request, decode: Any, callbacks: Worker) -> Rpc:
        def done(ending: Ending) -> None:
            with self._lock:
                # Decoding is left to whoever asks: this thread serves other calls too.
                self._conclude = partial(Concluded, ending, decode)
                self._reason, self._runner = ending.reason, None
                self._ended.set()
                listeners, self._listeners = self._listeners, []
            for listener in listeners:
                callbacks.submit(listener)

        runner = self._runner = dispatch.for_threads(session, request)
        runner.start(done)
        if self._reason is Reason.CALLER_ERROR:
            self.concluded.raise_local_error()
        return self

    @property
    def concluded(self) -> Concluded:
        _signals.wait(self._ended.wait)
        with self._lock:
            if self._concluded is None:
                assert self._conclude is not None
                self._concluded, self._conclude = self._conclude(), None
            return self._concluded

    def cancel(self) -> bool:
        runner = self._runner
        return runner is not None and runner.cancel()

    def cancelled(self) -> bool:
        return self._reason is Reason.CANCELLED

    def done(self) -> bool:
        return self._ended.is_set()

    def running(self) -> bool:
        return not self.done()

    is_active = running

    def time_remaining(self) -> Any:
        runner = self._runner
        return None if runner is None else runner.time_left()

    def exception(self, timeout: float | None = None) -> Exception | None:
        if not _signals.wait(self._ended.wait, timeout):
            raise grpc.FutureTimeoutError
        if self.cancelled():
            raise grpc.FutureCancelledError
        return self if self.concluded.failed else None

    def result(self, timeout: float | None = None) -> Any:
        if self.exception(timeout) is not None:
            raise self
        return self.concluded.response

    def traceback(self, timeout: float | None = None) -> Any:
        error = self.exception(timeout)
        return None if error is None else error.__traceback__

    def add_callback(self, callback: Callable[[], object]) -> bool:
        with self._lock:
            if not self.done():
                self._listeners.append(callback)
            return not self.done()

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        if not self.add_callback(partial(fn, self)):
            fn(self)

    def code(self) -> grpc.StatusCode:
        return self.concluded.code()

    def details(self) -> str:
        return self.concluded.details()

    def debug_error_string(self) -> str | None:
        return self.concluded.reply.debug

    def initial_metadata(self) -> Any:
        return self.concluded.reply.headers

    def trailing_metadata(self) -> Any:
        return self.concluded.reply.trailers

    def __reduce__(self) -> tuple[Any, ...]:
        """Dask and Celery pickle an error with its context, which is this."""
        return grpc.RpcError, (str(self),)

    def __str__(self) -> str:
        return f"<RPC that ended with {self.code()}: {self.details()}>" if self.done() else "<RPC in flight>"

    __repr__ = __str__
