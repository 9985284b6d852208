"""One client among many threads and event loops, closed at awkward moments, with callers' code that raises."""

import asyncio
import itertools
import os
import queue
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import uvloop
from tritonclient.grpc import InferenceServerClientPlugin

from resilient_infer import InferenceError, Reason
from resilient_infer._runtime import tasks, threads
from resilient_infer.testing import Fleet

from ..support.load import Load
from ..support.waiting import PATIENCE, all_leftovers, wait_until
from . import kinds

DROP_INS = ["grpc", "http", "grpc.aio", "http.aio"]


class Gate:
    """A model that holds its calls until it is opened."""

    def __init__(self):
        self.held, self.opened = [], threading.Event()

    def __call__(self, inputs):
        self.held.append(None)
        self.opened.wait(2 * PATIENCE)
        return inputs


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def fleet(gate):
    with Fleet(models={"echo": lambda inputs: inputs, "held": gate}) as made:
        yield made
        gate.opened.set()


def new(kind, fleet, **options):
    return kinds.new(kind, kinds.url(kind, fleet), **options)


@pytest.mark.parametrize("kind", kinds.SYNC)
def test_64_threads_share_a_client_through_a_rolling_restart(fleet, kind):
    with new(kind, fleet) as client, Load(partial(kinds.echo, client), callers=64) as load:
        for replica in fleet:
            replica.stop()
            replica.start()
            before = replica.executions
            wait_until(lambda replica=replica, before=before: replica.executions > before + 20, "it is back in use")
    assert load.answers and load.failures == []
    wait_until(lambda: not all_leftovers(), "nothing is counted")


@pytest.mark.parametrize("kind", kinds.ASYNC)
def test_a_client_made_outside_a_loop_serves_asyncio_and_uvloop_in_turn_and_at_once(fleet, kind):
    client = new(kind, fleet)
    fleet[0].crash()

    async def calls():
        return len(await asyncio.gather(*(kinds.echo(client) for _ in range(20))))

    runners = [asyncio.run, uvloop.run] * 2
    assert [run(calls()) for run in runners] == [20] * 4
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda run: run(calls()), runners)) == [20] * 4
    asyncio.run(client.close())


@pytest.mark.parametrize("kind", kinds.ASYNC)
def test_nothing_that_can_block_runs_on_the_loop(fleet, kind, monkeypatch):
    """Through lookups, connecting, a crash, a wait and closing."""
    loop_thread, blocked = threading.current_thread(), []

    def watch(owner, name, can_block=lambda *args, **options: True):
        real = getattr(owner, name)

        def watched(*args, **options):
            if threading.current_thread() is loop_thread and can_block(*args, **options):
                blocked.append(name)
            return real(*args, **options)

        return watched

    def is_name(host, *args, **options):
        return not str(host)[0].isdigit()

    def is_not_grpcs(thread, *args, **options):
        return "_poll_wrapper" not in thread.name  # grpcio tells that one to end, and waits, as its last channel goes

    async def main(client):
        with monkeypatch.context() as patched:
            patched.setattr(socket, "getaddrinfo", watch(socket, "getaddrinfo", is_name))
            patched.setattr(threading.Thread, "join", watch(threading.Thread, "join", is_not_grpcs))
            for name in ("connect", "recv", "recv_into", "sendall"):
                patched.setattr(socket.socket, name, watch(socket.socket, name, lambda own, *_: own.getblocking()))
            for name in ("load_verify_locations", "load_default_certs"):
                patched.setattr(ssl.SSLContext, name, watch(ssl.SSLContext, name))
            await kinds.echo(client)
            await asyncio.gather(*(asyncio.to_thread(replica.crash) for replica in fleet))
            waiting = asyncio.ensure_future(kinds.echo(client))
            await asyncio.to_thread(
                wait_until, lambda: {each.state for each in client.replicas()} == {"out"}, "all out"
            )
            await asyncio.to_thread(fleet[1].start)
            await waiting
            await client.close()

    asyncio.run(main(kinds.new(kind, kinds.url(kind, fleet).replace("127.0.0.1", "localhost"))))
    assert blocked == []


@pytest.mark.parametrize("kind", kinds.SYNC)
def test_closing_frees_calls_in_flight_and_may_be_repeated(fleet, gate, kind):
    client = new(kind, fleet)
    with ThreadPoolExecutor(8) as threads:
        calls = [threads.submit(kinds.echo, client, "held") for _ in range(4)]
        wait_until(lambda: len(gate.held) >= 4, "the calls are being served")
        for closing in [threads.submit(client.close) for _ in range(4)]:
            closing.result(PATIENCE)
        assert [call.exception(PATIENCE).reason for call in calls] == [Reason.CLOSED] * 4
    client.close()
    with pytest.raises(Exception, match="closed"):
        kinds.echo(client)


@pytest.mark.parametrize("kind", kinds.ASYNC)
def test_closing_frees_tasks_in_flight_and_may_be_repeated(fleet, gate, kind):
    async def main(client):
        calls = asyncio.gather(*(kinds.echo(client, "held") for _ in range(4)), return_exceptions=True)
        await asyncio.to_thread(wait_until, lambda: len(gate.held) >= 4, "the calls are being served")
        await asyncio.gather(client.close(), client.close())
        return await asyncio.wait_for(calls, PATIENCE)

    client = new(kind, fleet)
    errors = asyncio.run(main(client))
    if kind == "grpc.aio":  # as stock does
        assert [type(error) for error in errors] == [asyncio.CancelledError] * 4
    else:
        assert [error.reason for error in errors] == [Reason.CLOSED] * 4
    asyncio.run(client.close())


@pytest.mark.parametrize("way", ["async_infer", "stream"])
def test_a_callback_may_close_its_client(fleet, gate, way):
    client, seen = new("grpc", fleet), queue.SimpleQueue()

    def close(result, error):
        client.close()
        seen.put(error)

    client.async_infer("held", kinds.request(client)[1], close)
    wait_until(lambda: gate.held, "the first call is being served")
    if way == "stream":
        client.start_stream(close)
        client.async_stream_infer("echo", kinds.request(client)[1])
    else:
        client.async_infer("echo", kinds.request(client)[1], close)
    errors = [seen.get(timeout=PATIENCE) for _ in range(2)]
    assert {error and error.reason for error in errors} == {None, Reason.CLOSED}


@pytest.mark.parametrize("kind", DROP_INS)
def test_a_plugin_that_raises_fails_its_own_call_and_no_other(fleet, kind):
    class Picky(InferenceServerClientPlugin):
        def __call__(self, request):
            if request.headers.get("tenant") != "known":  # so for each probe too
                raise LookupError("no token")

    client = new(kind, fleet)
    client.register_plugin(Picky())

    def call(tenant):
        try:
            if (pending := kinds.echo(client, headers={"tenant": tenant})) is not None:
                asyncio.run(pending)
        except (LookupError, InferenceError) as error:
            return type(error)

    fleet[0].crash()
    tenants = list(itertools.islice(itertools.cycle(["known", "other"]), 20))
    assert [call(tenant) for tenant in tenants] == [None, LookupError] * 10
    assert [each.state for each in client.replicas() if each.address not in kinds.url(kind, [fleet[0]])] == ["up"] * 2


NEVER_CLOSES = """
import asyncio, sys, threading
from tests.safety import kinds

def call(client, model):
    if (pending := kinds.echo(client, model)) is not None:
        asyncio.run(pending)

def leave_running(kind):
    client = kinds.new(kind, sys.argv[2 if "http" in kind else 1])
    call(client, "echo")
    if kind == "grpc":
        client.async_infer("held", kinds.request(client)[1], print)
    elif kind == "http":
        client.async_infer("held", kinds.request(client)[1])
    return client

clients = [leave_running(kind) for kind in kinds.SYNC + kinds.ASYNC]
"""


def test_a_program_that_closes_nothing_exits_silently_without_waiting_for_its_calls(fleet, gate):
    fleet[0].crash()  # so that probes are running
    done = subprocess.run(
        [sys.executable, "-c", NEVER_CLOSES, fleet.url, fleet.http_url],
        cwd=Path(__file__).parent.parent.parent,
        env={**os.environ, "GRPC_VERBOSITY": "ERROR"},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (done.returncode, done.stderr, gate.opened.is_set()) == (0, "", False)


@pytest.mark.parametrize("kind", kinds.SYNC + (kinds.ASYNC if sys.version_info >= (3, 11) else []))
def test_a_caller_that_is_blocked_is_freed_when_a_copy_wins_and_its_neighbours_go_on(kind, gate, monkeypatch):
    def echo(inputs):
        if stalls:
            stalls.pop()
            return gate(inputs)
        return inputs

    def call(model):
        if (pending := kinds.echo(client, model)) is not None:
            asyncio.run(pending)

    for driver in (threads, tasks):
        monkeypatch.setattr(driver, "should_block", lambda call, attempt: len(call.live) == 1)
    stalls, neighbours = [], []
    with Fleet(2, models={"echo": echo, "held": gate}) as fleet, ThreadPoolExecutor(8) as callers:
        try:
            client = new(kind, fleet)
            for _ in range(40):
                call("echo")
            before = [replica.executions for replica in fleet]
            while any(replica.executions == count for replica, count in zip(fleet, before, strict=True)):
                neighbours.append(callers.submit(call, "held"))
                wait_until(lambda: len(gate.held) == len(neighbours), "the neighbour is being served")
            stalls.append(None)
            callers.submit(call, "echo").result(PATIENCE)
            assert not stalls and not any(neighbour.done() for neighbour in neighbours)
        finally:
            gate.opened.set()
        assert [neighbour.result(PATIENCE) for neighbour in neighbours] == [None] * len(neighbours)
