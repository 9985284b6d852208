"""The stream of the sync client."""

from __future__ import annotations

import contextvars
import logging
import queue
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import grpc
from tritonclient.grpc._infer_stream import _InferStream

from .. import _signals, _telemetry
from .._conditions import ThreadCondition
from .._error_types import for_callback
from .._records import Reason
from .._runtime.inbox import Inbox
from .._runtime.pool import Pool
from .._threads import is_our_thread, require_thread
from .._transport.base import Duplex, Headers, Reply
from .._transport.grpc import GrpcMessage
from .._transport.grpc_duplex import ThreadDuplex
from .._triton.stream import Stream
from .._triton.stream_order import Delivery
from .._triton.wire_stream import WireStream
from ._endings import Concluded, to_error
from ._requests import Method
from ._rpc import Rpc
from ._stream_codec import StreamCall, new_inbox, result_and_error, submit

_log = logging.getLogger("resilient_infer")


class Responses(StreamCall):
    """What the stub's `ModelStreamInfer` returns."""

    def __init__(self, method: Method, requests: Iterable[Any], *args: Any, **options: Any) -> None:
        super().__init__(method, *args, **options)
        self._condition = condition = ThreadCondition()
        inbox = new_inbox(condition.notify)
        self._open(
            partial(_open_duplex, method.session.runtime.connections.pool, self._message, condition, inbox), inbox
        )
        require_thread("stream writer", contextvars.copy_context().run, _write, self._stream, condition, requests)

    def is_active(self) -> bool:
        return not self._stream.has_ended

    def __iter__(self) -> Responses:
        return self

    def __next__(self) -> Any:
        while (delivery := self._take()).context is not None:
            if (response := self._response(delivery)) is not None:
                return response
        if delivery.failure is None:
            raise StopIteration
        raise Rpc.ended(Concluded(delivery.failure, None))

    def _take(self) -> Delivery:
        while (delivery := self._inbox.take()) is None:
            self._condition.wait_for(self._inbox.has_news)
        return delivery


def _write(stream: Stream, condition: ThreadCondition, requests: Iterable[Any]) -> None:
    try:
        for request in requests:
            if stream.has_ended:
                return
            submit(stream, request)
            condition.wait_for(stream.is_written)
    except Exception as error:
        stream.cancel(Reason.CALLER_ERROR, Reply("", raised=error))
    stream.finish()


def _open_duplex(
    pool: Pool[Any],
    message: GrpcMessage,
    condition: ThreadCondition,
    inbox: Inbox[Delivery],
    wire: WireStream,
    headers: Headers,
) -> Duplex:
    wire.slot = slot = pool.acquire(wire, wire.route)
    try:
        return ThreadDuplex(slot.connection, message, headers, wire, condition, inbox.has_room)
    except BaseException:
        pool.release(wire, slot)
        raise


def _in_callers_name(queued: Any) -> Any:
    """Has the writer's thread make this request's span under that of the code that sent it."""
    request, origin = queued
    if origin is not None:
        origin.adopt()
    return request


class CallbackStream(_InferStream):
    """The client's `_stream`. Unlike stock's, it outlives a callback that raises, and never holds up exit."""

    def __init__(self, callback: Callable[..., object], verbose: bool) -> None:
        _InferStream.__init__(self, callback, verbose)
        self._request_queue: Any = queue.SimpleQueue()  # safe to use in a finaliser

    def __del__(self) -> None:
        self.end_requests()

    def close(self, cancel_requests: bool = False) -> None:
        """Waits for the last callback, unless a callback or a hook calls it."""
        if cancel_requests and self._response_iterator is not None:
            self._response_iterator.cancel()
        self.end_requests()
        if not is_our_thread() and self._handler.is_alive():
            while self._handler.is_alive():
                self._handler.join(_signals.span())
            if self._verbose:
                print("stream stopped...")

    def requests(self) -> Iterator[Any]:
        return map(_in_callers_name, iter(self._request_queue.get, None))

    def _enqueue_request(self, request: Any) -> None:
        _InferStream._enqueue_request(self, (request, _telemetry.origin()))

    def end_requests(self) -> None:
        self._request_queue.put(None)

    def listen(self, responses: Any) -> None:
        self._response_iterator = responses
        self._handler: Any = require_thread("stream callback", self._run_callbacks, responses)
        if self._verbose:
            print("stream started...")

    def _run_callbacks(self, responses: Any) -> None:
        try:
            for response in responses:
                if self._verbose:
                    print(response)
                self._call_back(*result_and_error(responses, response))
        except grpc.RpcError as error:
            self._active = False
            self._call_back(None, for_callback(to_error(error)))
        self.end_requests()

    def _call_back(self, result: object, error: object) -> None:
        try:
            self._callback(result=result, error=error)
        except BaseException:  # even SystemExit: other requests depend on this thread
            _log.exception("a stream callback raised")
