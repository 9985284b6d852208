"""A plugin is the caller's code, which resends run on threads and tasks of ours."""

import asyncio
import contextvars
import queue
import threading
from functools import partial

import pytest
from tritonclient.grpc import InferenceServerClientPlugin

from resilient_infer import Reason
from resilient_infer.testing import Fleet

from ..support.waiting import PATIENCE
from . import kinds

TENANT = contextvars.ContextVar("tenant", default=None)


class Plugin(InferenceServerClientPlugin):
    """Calls `on_call` for the attempts of marked calls, and so not for probes."""

    def __init__(self, on_call):
        self._on_call = on_call

    def __call__(self, request):
        if "marked" in request.headers:
            self._on_call()


MARKED = {"headers": {"marked": "yes"}}


@pytest.fixture
def fleet():
    """Each replica refuses its first inference, so a call is sent at least twice."""
    with Fleet(2) as made:
        for replica in made:
            replica.fail("queue full", times=1)
        yield made


def grpc_async_infer(client):
    results, (sent, inputs) = queue.SimpleQueue(), kinds.request(client)
    client.async_infer("echo", inputs, lambda result, error: results.put(result), **MARKED)
    return lambda: kinds.check(results.get(timeout=PATIENCE), sent)


def grpc_stream(client):
    results, (sent, inputs) = queue.SimpleQueue(), kinds.request(client)
    client.start_stream(lambda result, error: results.put(result), **MARKED)
    client.async_stream_infer("echo", inputs)
    return lambda: kinds.check(results.get(timeout=PATIENCE), sent)


def http_async_infer(client):
    sent, inputs = kinds.request(client)
    pending = client.async_infer("echo", inputs, **MARKED)
    return lambda: kinds.check(pending.get_result(), sent)


def aio_stream(client):
    sent, inputs = kinds.request(client)

    async def requests():
        yield {"model_name": "echo", "inputs": inputs}

    async def read():
        async for result, _ in client.stream_infer(requests(), **MARKED):
            kinds.check(result, sent)

    return partial(asyncio.run, read())


def aio_infer(client):
    return partial(asyncio.run, kinds.echo(client, **MARKED))


IN_BACKGROUND = [("grpc", grpc_async_infer), ("grpc", grpc_stream), ("http", http_async_infer)]


@pytest.mark.parametrize(
    ("kind", "begin"), [*IN_BACKGROUND, ("grpc.aio", aio_stream), ("grpc.aio", aio_infer), ("http.aio", aio_infer)]
)
def test_every_attempt_sees_the_callers_context_variables(fleet, kind, begin):
    def call():
        TENANT.set("ours")
        begin(client)()

    client, seen = kinds.new(kind, kinds.url(kind, fleet)), []
    client.register_plugin(Plugin(lambda: seen.append(TENANT.get())))
    contextvars.copy_context().run(call)
    assert len(seen) > 1 and set(seen) == {"ours"}


@pytest.mark.parametrize(("kind", "begin"), IN_BACKGROUND)
def test_a_slow_plugin_delays_no_other_call(fleet, kind, begin):
    def on_call():
        runs.append(None)
        if len(runs) > 1:
            is_held.set()
            released.wait(2 * PATIENCE)

    runs, is_held, released, errors = [], threading.Event(), threading.Event(), queue.SimpleQueue()
    with kinds.new(kind, kinds.url(kind, fleet)) as client, Fleet(1) as others:
        client.register_plugin(Plugin(on_call))
        try:
            finish = begin(client)
            assert is_held.wait(PATIENCE), "the plugin runs for a resend"
            others[0].crash()
            with kinds.new("grpc", others.url) as other:  # only the timer ends a call that waits for a replica
                other.async_infer(
                    "echo", kinds.request(other)[1], lambda result, error: errors.put(error), client_timeout=0.2
                )
                assert errors.get(timeout=PATIENCE).reason is Reason.DEADLINE
        finally:
            released.set()
        finish()
