"""Programs that fork: `python -m tests.safety.forking SCENE GRPC_URL HTTP_URL`. One replica is down, so probes run."""

import sys

if sys.argv[1] == "under_gevent":
    from gevent import monkey, spawn

    monkey.patch_all()

import asyncio
import contextlib
import gc
import multiprocessing
import os
import queue
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from tritonclient.utils import InferenceServerException

from resilient_infer import Policy, _forks
from resilient_infer._runtime import registry
from resilient_infer._runtime.workers import scheduler

from ..support.waiting import PATIENCE, wait_until
from . import kinds
from .kinds import echo

ONE_ATTEMPT = Policy(idempotent=False)  # so that no retry hides a connection that a child has broken
CLIENTS = {}


def new(kind, **options):
    client = CLIENTS[kind] = kinds.new(kind, sys.argv[3 if "http" in kind else 2], **options)
    return client


def calls(client, count=6):
    for _ in range(count):
        echo(client)


def in_background(client, model="echo"):
    """Returns a function that waits for the answer, and checks it."""
    sent, inputs = kinds.request(client)
    if hasattr(client, "_post"):
        pending = client.async_infer(model, inputs)
        return lambda: kinds.check(pending.get_result(), sent)
    answers = queue.SimpleQueue()
    client.async_infer(model, inputs, lambda result, error: answers.put(result))
    return lambda: kinds.check(answers.get(), sent)


def in_child(work):
    """The child leaves as gunicorn's workers do, through the interpreter's exit with all its finalisers."""
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0, "the child failed"
        return
    signal.alarm(int(PATIENCE))
    work()
    CLIENTS.clear()
    gc.collect()
    sys.exit()


def use(kind):
    calls(CLIENTS[kind], 3)
    if not kinds.is_native(CLIENTS[kind]):
        in_background(CLIENTS[kind])()


def pool():
    for kind in kinds.SYNC:
        new(kind)
        use(kind)
    with multiprocessing.get_context("fork").Pool(3) as workers:
        theirs = workers.map_async(use, kinds.SYNC * 9, chunksize=1)
        for kind in kinds.SYNC * 3:
            use(kind)
        theirs.get(PATIENCE)


def locks_held():
    for kind in kinds.SYNC:
        new(kind)
        use(kind)
    locks = [registry.current.lock, scheduler._jobs()._changed, CLIENTS["http"]._backlog()._changed]
    locks.append(CLIENTS["grpc"]._callbacks._jobs()._changed)
    for runtime in registry.current.runtimes():
        locks += [runtime._lock, runtime.connections.pool._lock, runtime.monitor._lock, runtime.lookups[0]._lock]
    held, done = threading.Event(), threading.Event()

    def hold():
        with contextlib.ExitStack() as stack:
            for lock in locks:
                stack.enter_context(lock)
            held.set()
            done.wait()

    def child():
        with ThreadPoolExecutor(8) as threads:  # which all find the client inherited at once
            list(threads.map(use, sorted(kinds.SYNC * 2)))
        for client in CLIENTS.values():
            client.close()

    in_thread(hold)
    held.wait()
    in_child(child)
    done.set()
    for kind in kinds.SYNC:
        use(kind)


def reused_numbers():
    """gRPC may still write to the descriptors that it closes in a child, so nothing else must get their numbers."""
    calls(new("grpc"))
    taken = {int(path.name) for path in Path("/dev/fd").iterdir() if path.is_socket()}

    def child():
        opened = [socket.socket() for _ in taken]
        assert taken and not taken & {each.fileno() for each in opened}

    in_child(child)


def in_thread(work):
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


def calls_in_flight(start=in_thread):
    """The model "held" answers once "release" has been called."""
    dropin, native = (new(kind, policy=ONE_ATTEMPT) for kind in kinds.SYNC_HTTP)
    calls(dropin), calls(native)
    finish = in_background(dropin, "held")
    answered = []

    def blocked():
        with contextlib.suppress(_forks.InheritedError):  # in the child, if this is a greenlet
            answered.append(echo(native, "held"))

    caller = start(blocked)
    wait_until(lambda: dropin.infer("count", kinds.request(dropin)[1]).as_numpy("X") == 2, "both are being served")

    def child():
        with pytest.raises(RuntimeError, match="belongs to the parent"):
            finish()
        calls(dropin), calls(native)
        echo(dropin, "release")  # the parent is not reading, so its answers are there for the taking
        calls(dropin), calls(native)
        dropin.close(), native.close()

    if pid := os.fork():
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)  # which gevent does not patch
        assert os.waitpid(pid, 0)[1] == 0
    else:
        child()
        sys.exit()
    finish()
    caller.join()
    assert answered


def under_gevent():
    calls_in_flight(spawn)


def stream():
    client, answers = new("grpc", policy=ONE_ATTEMPT), queue.SimpleQueue()
    start = partial(client.start_stream, lambda result, error: answers.put(result))

    def ask():
        sent, inputs = kinds.request(client)
        client.async_stream_infer("echo", inputs)
        kinds.check(answers.get(), sent)

    def child():
        with pytest.raises(InferenceServerException, match="stream not available"):
            ask()
        start(), ask()
        client.close()

    start(), ask()
    wait_until(lambda: not any("reader" in each.name for each in threading.enumerate()), "the stream is idle")
    in_child(child)
    ask()


def event_loop():
    loop = asyncio.new_event_loop()
    clients = [new(kind, policy=ONE_ATTEMPT) for kind in kinds.ASYNC if "http" in kind]

    async def both():
        for client in clients * 4:
            await asyncio.wait_for(echo(client), PATIENCE)

    loop.run_until_complete(both())
    in_child(lambda: asyncio.run(both()))
    loop.run_until_complete(both())
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
