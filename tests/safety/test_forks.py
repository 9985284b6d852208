"""A client that was used before a fork serves both processes, and each answer goes to the one that asked."""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest

from resilient_infer import Policy, _forks
from resilient_infer._runtime import threads
from resilient_infer.testing import Fleet

from ..support.waiting import PATIENCE, all_leftovers, wait_until
from . import kinds

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

ROOT = Path(__file__).parent.parent.parent
TOGETHER = 4


@pytest.fixture
def fleet():
    held, released, meeting = [], threading.Event(), threading.Barrier(TOGETHER)
    models = {
        "echo": lambda inputs: inputs,
        "held": lambda inputs: (held.append(1), released.wait(PATIENCE), inputs)[-1],
        "count": lambda inputs: {"X": np.array([len(held)])},
        "release": lambda inputs: (released.set(), inputs)[-1],
        "meet": lambda inputs: inputs if released.is_set() else (meeting.wait(PATIENCE), released.set(), inputs)[-1],
    }
    with Fleet(models=models) as made:
        made[0].crash()
        yield made
        released.set()


@pytest.mark.parametrize(
    "scene", ["pool", "locks_held", "calls_in_flight", "under_gevent", "stream", "event_loop", "reused_numbers"]
)
def test_a_program_that_forks(fleet, scene):
    command = [sys.executable, "-W", "ignore:This process", "-m", "tests.safety.forking", scene]
    environment = {**os.environ, "GRPC_VERBOSITY": "ERROR"}
    done = subprocess.run(
        [*command, fleet.url, fleet.http_url], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=150
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("kind", ["grpc", "Client v2-grpc"])
def test_a_fork_cancels_an_attempt_that_has_lost_and_does_not_wait_for_it(kind, monkeypatch):
    def echo(inputs):
        if stalls:
            stalls.pop()
            released.wait(2 * PATIENCE)
        return inputs

    def fork():
        _forks._before()
        _forks._in_parent()

    monkeypatch.setattr(_forks, "MAX_PAUSE", 2 * PATIENCE)
    monkeypatch.setattr(threads, "should_block", lambda call, attempt: False)  # which would end the loser
    stalls, released = [], threading.Event()
    with Fleet(2, models={"echo": echo}) as fleet, ThreadPoolExecutor(1) as elsewhere:
        try:
            client = kinds.new(kind, fleet.url, policy=Policy(cancel_losers=False))
            for _ in range(40):
                kinds.echo(client)
            stalls.append(None)
            kinds.echo(client)
            assert all_leftovers(), "the loser runs on"
            elsewhere.submit(fork).result(PATIENCE)
            wait_until(lambda: not all_leftovers(), "the loser has ended")
        finally:
            released.set()


def test_a_fork_waits_for_background_work_and_none_begins_meanwhile(monkeypatch):
    monkeypatch.setattr(_forks, "MAX_PAUSE", PATIENCE)
    order, forked = [], threading.Event()

    def fork():
        _forks._before()
        order.append("fork")
        forked.set()
        _forks._in_parent()

    def later_work():
        with _forks.held_off():
            order.append("later work")

    with ThreadPoolExecutor(2) as threads, _forks.held_off():
        threads.submit(fork)
        wait_until(lambda: _forks._forking, "the fork is due")
        threads.submit(later_work)
        assert not forked.wait(0.05)
        order.append("work")
    assert order == ["work", "fork", "later work"]


LINGERER = """
import os, sys
from tests.safety import kinds
clients = [kinds.new(kind, sys.argv[1]) for kind in kinds.SYNC_HTTP]
for client in clients:
    kinds.echo(client)
if os.fork():
    for client in clients:
        client.close()
sys.stdin.read()
"""


def test_a_child_keeps_no_connection_of_its_parent_open(fleet):
    """Triton does not exit while one is."""
    command = [sys.executable, "-c", LINGERER, fleet[1].http_address]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE):
        wait_until(lambda: fleet[1].executions == 2, "the calls have been made")
        wait_until(lambda: not fleet[1]._ports[1]._connections, "the server sees its connections closed")


@pytest.mark.infrastructure
@pytest.mark.parametrize(
    ("flags", "used"),
    [
        (["--preload", "--workers=2", f"--threads={TOGETHER}"], kinds.SYNC),
        (["--preload", "--worker-class=gevent"], kinds.SYNC_HTTP),
        (["--worker-class=gevent"], kinds.SYNC_HTTP),
    ],
    ids=["preload", "gevent patches after our import", "gevent patches before"],
)
def test_gunicorn(fleet, tmp_path, flags, used):
    """Workers are replaced as it runs, so some are forked from a master whose clients have gone idle."""
    environment = {"GRPC": fleet.url, "HTTP": fleet.http_url, "KINDS": ",".join(used), "PYTHONPATH": str(ROOT)}
    environment |= dict.fromkeys(["HOME", "XDG_RUNTIME_DIR"], str(tmp_path))  # for its control socket
    with socket.create_server(("127.0.0.1", 0)) as listener, (tmp_path / "log").open("w") as log:

        def get(model):
            connection = HTTPConnection(*listener.getsockname(), timeout=PATIENCE)
            try:
                connection.request("GET", f"/{model}")
                response = connection.getresponse()
                assert response.status == 200, (tmp_path / "log").read_text()
                return int(response.read())
            finally:
                connection.close()

        command = [sys.executable, "-m", "gunicorn", f"--bind=fd://{listener.fileno()}", "--timeout=120", *flags]
        with subprocess.Popen(
            [*command, "tests.safety.web_app"],
            env=os.environ | environment,
            cwd=tmp_path,
            pass_fds=[listener.fileno()],
            stderr=log,
        ) as master:
            try:
                with ThreadPoolExecutor(TOGETHER) as browsers:
                    # These are answered only once all have arrived, so no call may block its worker.
                    workers = {*browsers.map(get, ["meet"] * TOGETHER), *browsers.map(get, ["echo"] * 20)}
                    master.send_signal(signal.SIGHUP)
                    wait_until(lambda: get_unless_cut_off(get) not in {None, *workers}, "a new worker answers")
            finally:
                master.terminate()
    assert "Traceback" not in (tmp_path / "log").read_text()


def get_unless_cut_off(get):
    try:
        return get("echo")
    except ConnectionError:  # gunicorn drops what a worker has accepted as it is told to stop
        return None
