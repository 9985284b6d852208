"""A gRPC connection for threads.

grpcio's blocking call costs half the CPU of its `future`, but only closing its channel can end it early. So a
blocking call that may have to be ended borrows a channel that it has to itself. Without TLS, all the channels of a
connection share one socket.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from math import inf
from typing import Any

import grpc

from .. import _forks
from .._threads import elastic_pool, start_thread
from . import grpc_interrupts
from .base import CONNECT_TIMEOUT, Cancel, Headers, Reply, Sent, Source
from .grpc_connecting import claims_unsent, source_of
from .grpc_terms import PING, GrpcMessage, failure, upload
from .grpc_tls import ChannelTls
from .streamed import Streamed

# A channel takes hold of the shared socket as its first call begins, so that call need not be answered.
TAKE_HOLD_WITHIN = 0.02
# Closing cancels a channel's calls and waits for them. One that is half started, or half written to a frozen server,
# may never end, so the wait is left to a thread of its own after this long.
CLOSE_WITHIN = 0.1

_CLOSED = "Channel closed!"  # as gRPC words it


class _Channel:
    def __init__(self, channel: Any) -> None:
        self.channel = channel
        self.unary = cache(channel.unary_unary)
        self.is_closed = False

    def call(self, message: GrpcMessage, headers: Headers, timeout: float | None, sent: Sent | None = None) -> Reply:
        request: object
        options = timeout, headers, message.credentials, None, message.compression
        try:
            if sent is None:
                method, request = self.unary(message.method), message.body
            else:
                method, request = self.channel.stream_unary(message.method), upload(message.body, sent)
            if not message.wants_metadata:
                return Reply("OK", method(request, *options))
            body, call = method.with_call(request, *options)
        except grpc.RpcError as error:
            return failure(error)
        except ValueError as error:
            _hide_metadata(error)
            if not self.is_closed:
                raise
            return Reply("CANCELLED", message=_CLOSED)
        return _success(body, call)

    def close(self) -> None:
        self.is_closed = True
        self.channel.close()


class GrpcConnection:
    is_torn = False

    def __init__(self, open_channel: Callable[[], Any], tls: ChannelTls | None, address: str) -> None:
        self._open_channel, self._tls, self._address = open_channel, tls, address
        self._shared = _Channel(open_channel())  # for every call that borrows none
        self._spares: list[_Channel] = []
        self.channel = self._shared.channel

    def call(
        self,
        message: GrpcMessage | Streamed,
        headers: Headers,
        timeout: float | None,
        offer: Callable[[Cancel], None] | None = None,
        sent: Sent | None = None,
    ) -> Reply:
        if isinstance(message, Streamed):
            return self._read(message, headers, offer, sent)
        if offer is None:
            try:
                reply = self._shared.call(message, headers, timeout, sent)
            except BaseException as error:
                self.is_torn |= grpc_interrupts.recover(error)
                raise
            return reply if reply.status == "OK" else self.explained(reply, timeout)
        try:
            channel = self._spares.pop()
        except IndexError:
            channel = _Channel(self._open_channel())
        loan = [channel]  # `pop` is atomic, so the channel is either given back or closed, and never both
        try:
            offer(partial(self._end_loan, loan))
            reply = channel.call(message, headers, timeout, sent) if loan else Reply("CANCELLED", message=_CLOSED)
            return reply if reply.status == "OK" else self.explained(reply, timeout, channel)
        except BaseException as error:
            if grpc_interrupts.recover(error):
                self._end_loan(loan)
            raise
        finally:
            try:  # noqa: SIM105 (`suppress` would cost every call three more function calls)
                self._spares.append(loan.pop())
            except IndexError:
                pass

    def _end_loan(self, loan: list[_Channel]) -> None:
        # Closing waits for the blocked thread, which may be this one if a signal's handler cancels the call.
        with contextlib.suppress(IndexError):
            start_thread("close", self._close_borrowed, loan.pop())

    def _close_borrowed(self, channel: _Channel) -> None:
        with _forks.held_off():
            # The socket closes with the last channel that has used it. Behind a balancer, the next one could
            # lead to a server without the sequences and shared memory of other callers.
            self._shared.call(PING, (), TAKE_HOLD_WITHIN)
        channel.close()

    def start(
        self,
        message: GrpcMessage,
        headers: Headers,
        timeout: float | None,
        done: Callable[[Reply], None],
        sent: Sent | None = None,
    ) -> Cancel:
        options = timeout, headers, message.credentials, None, message.compression
        try:
            if sent is None:
                call = self._shared.unary(message.method).future(message.body, *options)
                call.add_done_callback(partial(self._finish, timeout, done))
            else:  # a two-way stream, since the `future` of a client's stream ignores `compression`
                call = self.channel.stream_stream(message.method)(upload(message.body, sent), *options)
                elastic_pool.run(lambda: done(self._read_one(call, timeout)))
        except BaseException as error:
            _hide_metadata(error)
            self.is_torn |= grpc_interrupts.recover(error)
            raise
        cancel: Cancel = call.cancel
        return cancel

    def _read_one(self, call: Any, timeout: float | None) -> Reply:
        try:
            bodies = list(call)
        except grpc.RpcError as error:
            error.__traceback__ = None  # the error is the call, which this frame holds
            return self.explained(failure(error), timeout)
        if len(bodies) != 1:
            return Reply("INTERNAL", message=f"the server sent {len(bodies)} responses to a unary call")
        return _success(bodies[0], call)

    def _finish(self, timeout: float | None, done: Callable[[Reply], None], future: Any) -> None:
        reply = _reply_of(future)
        if reply.status != "OK" and (claims_unsent(reply) or self._may_be_tls(reply)):
            with contextlib.suppress(RuntimeError):  # no thread to be had
                elastic_pool.run(lambda: done(self.explained(reply, timeout)))
                return
            reply = replace(reply, source=Source.IN_DOUBT)
        done(reply)

    def _read(
        self, message: Streamed, headers: Headers, offer: Callable[[Cancel], None] | None, sent: Sent | None
    ) -> Reply:
        """One request and many responses. On the wire that is also a two-way stream whose client sends one message."""
        method, body = message.request.method, message.request.body
        if sent is None:
            call = self.channel.unary_stream(method)(body, metadata=headers)
        else:
            call = self.channel.stream_stream(method)(upload(body, sent), metadata=headers)
        ending: Reply | None = None
        try:
            if offer is not None:
                offer(call.cancel)
            while ending is None and (piece := next(call, None)) is not None:
                ending = message.receive(piece)
        except grpc.RpcError as error:
            error.__traceback__ = None  # the error is the call, which this frame holds
            return self.explained(failure(error))
        finally:
            call.cancel()
        return ending or Reply("OK")

    def explained(self, reply: Reply, timeout: float | None = None, channel: _Channel | None = None) -> Reply:
        """A failure, with what can be found out about its cause. May block."""
        if claims_unsent(reply):
            check = (channel or self._shared).call(PING, (), min(timeout or inf, CONNECT_TIMEOUT))
            reply = replace(reply, source=source_of(reply, check, self._address))
        return self._tls.explain(reply, timeout) if self._tls and self._may_be_tls(reply) else reply

    def _may_be_tls(self, reply: Reply) -> bool:
        return self._tls is not None and reply.source is None and self._tls.may_explain(reply)

    def close(self) -> None:
        while self._spares:
            self._spares.pop().close()
        if (closing := start_thread("close", self._shared.close)) is not None:
            closing.join(CLOSE_WITHIN)


def _hide_metadata(error: BaseException) -> None:
    """grpcio 1.67 quotes the value of a malformed header, which may be a secret."""
    if isinstance(error, ValueError) and str(error).startswith(words := "metadata was invalid"):
        error.args = (words,)


def _reply_of(future: Any) -> Reply:
    return _success(future.result(), future) if future.code() is grpc.StatusCode.OK else failure(future)


def _success(body: bytes, call: Any) -> Reply:
    return Reply("OK", body, headers=call.initial_metadata(), trailers=call.trailing_metadata())
