"""A grpc.aio call holds its socket and its request, so a cancelled one must not wait for the garbage collector."""

import asyncio
import gc
import weakref
from types import SimpleNamespace

import grpc.aio
import pytest

from resilient_infer._conditions import TaskCondition
from resilient_infer._transport.grpc import AsyncGrpcConnection, GrpcMessage
from resilient_infer._transport.grpc_duplex import TaskDuplex
from resilient_infer._transport.streamed import Streamed
from resilient_infer.testing import Fleet

from ..support.waiting import until

MESSAGE = GrpcMessage("/inference.GRPCInferenceService/ServerLive", b"")


async def unary(connection):
    await connection.call(MESSAGE, (), None)


async def upload(connection):
    await connection.call(MESSAGE, (), None, list)


async def streamed(connection):
    await connection.call(Streamed(MESSAGE, print), (), None)


async def duplex(connection):
    loop = SimpleNamespace(spawn=asyncio.ensure_future, post=asyncio.get_running_loop().call_soon)
    ended = asyncio.Event()
    listener = SimpleNamespace(ended=lambda _: ended.set())
    TaskDuplex(loop, lambda: connection, MESSAGE, (), listener, TaskCondition(loop.post), lambda: True)
    await ended.wait()


@pytest.mark.parametrize("begin", [unary, upload, streamed, duplex])
def test_a_call_that_is_cancelled_as_it_begins_is_freed_at_once(begin, monkeypatch):
    calls, init = [], grpc.aio._call.Call.__init__

    def cancelling(call, *args):
        init(call, *args)
        calls.append(weakref.ref(call))
        asyncio.current_task().cancel()

    async def main(address):
        async with grpc.aio.insecure_channel(address) as channel:
            await asyncio.wait([asyncio.ensure_future(begin(AsyncGrpcConnection(lambda: channel, None, address)))])
            await until(lambda: calls[0]() is None, "the call has been freed")

    monkeypatch.setattr(grpc.aio._call.Call, "__init__", cancelling)
    gc.disable()
    try:
        with Fleet(1) as fleet:
            asyncio.run(main(fleet.url))
    finally:
        gc.enable()
