"""A gRPC connection for asyncio."""

from __future__ import annotations

import asyncio
import re
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from math import inf
from typing import Any

import grpc
import grpc.aio

from .base import CONNECT_TIMEOUT, Headers, Reply, Sent
from .grpc_connecting import claims_unsent, source_of
from .grpc_terms import PING, GrpcMessage, failure, upload
from .grpc_tls import ChannelTls
from .streamed import Streamed

# How gRPC and grpc.aio say that a stream broke while its request was being written. The first may hold the cause.
_WRITE_FAILED = re.compile(
    r"Error in HTTP transport completing operation: (?:.*due to stream closure \((.*)\)\)$)?|Internal error from Core$"
)


class AsyncGrpcConnection:
    def __init__(self, open_channel: Callable[[], Any], tls: ChannelTls | None, address: str) -> None:
        self.channel, self._tls, self._address = open_channel(), tls, address
        self._unary = cache(self.channel.unary_unary)

    async def call(
        self, message: GrpcMessage | Streamed, headers: Headers, timeout: float | None, sent: Sent | None = None
    ) -> Reply:
        if isinstance(message, Streamed):
            return await self._read(message, headers, sent)
        request: object
        if sent is None or not _are_legal(headers):  # a client's stream would hang on a header that gRPC refuses
            method, request = self._unary(message.method), message.body
        else:
            method, request = self.channel.stream_unary(message.method), upload(message.body, sent)
        call = method(
            request, timeout=timeout, metadata=headers, credentials=message.credentials, compression=message.compression
        )
        try:
            body = await call
            if not message.wants_metadata:
                return Reply("OK", body)
            return Reply(
                "OK", body, "", None, tuple(await call.initial_metadata()), tuple(await call.trailing_metadata())
            )
        except grpc.RpcError as error:
            reply = failure(error) if sent is None else _as_if_unary(failure(error))
        except asyncio.CancelledError as cancel:
            free_call(cancel)
            raise
        except grpc.aio.InternalError:
            if _are_legal(headers):
                raise
            return Reply("INTERNAL", message="Invalid metadata")  # as the sync API says; this one names no cause
        return reply if message is PING else await self.explained(reply, timeout)

    async def _read(self, message: Streamed, headers: Headers, sent: Sent | None) -> Reply:
        """One request and many responses. On the wire that is also a two-way stream whose client sends one message."""
        call = self.channel.unary_stream(message.request.method)(message.request.body, metadata=headers)
        ending: Reply | None = None
        try:
            # Only a two-way stream could tell when the request has been written. But if that write fails, grpc.aio
            # puts an error of its own in place of the server's status, so the request counts as sent at once.
            if sent is not None:
                sent()
            while ending is None and (piece := await call.read()) is not grpc.aio.EOF:
                ending = await message.receive(piece)
        except grpc.RpcError as error:
            return await self.explained(failure(error))
        except asyncio.CancelledError as cancel:
            free_call(cancel)
            raise
        finally:
            call.cancel()
        return ending or Reply("OK")

    async def explained(self, reply: Reply, timeout: float | None = None) -> Reply:
        """A failure, with what can be found out about its cause."""
        if claims_unsent(reply):
            check = await self.call(PING, (), min(timeout or inf, CONNECT_TIMEOUT))
            reply = replace(reply, source=source_of(reply, check, self._address))
        if self._tls is not None and reply.source is None and self._tls.may_explain(reply):
            return await asyncio.to_thread(self._tls.explain, reply, timeout)
        return reply

    async def close(self) -> None:
        await self.channel.close()


def _as_if_unary(reply: Reply) -> Reply:
    """The failure of a client's stream, in the words that a unary call would have got."""
    if (failed := _WRITE_FAILED.match(reply.message)) is None:
        return reply
    return replace(reply, message=f"Stream removed ({failed[1] or reply.message})")


def free_call(cancel: asyncio.CancelledError) -> None:
    """On Python 3.10, a call that is cancelled as it begins is left in a cycle, which keeps its socket open."""
    if isinstance(within := cancel.__context__, asyncio.CancelledError):
        traceback.clear_frames(within.__traceback__)


def _are_legal(headers: Headers) -> bool:
    return all(_is_legal(name, value) for name, value in headers)


def _is_legal(name: str | bytes, value: str | bytes | None) -> bool:
    key, data = (each.encode() if isinstance(each, str) else each or b"" for each in (name, value))
    return bool(re.fullmatch(rb"[0-9a-z_.-]+", key) and (key.endswith(b"-bin") or re.fullmatch(rb"[ -~]*", data)))
