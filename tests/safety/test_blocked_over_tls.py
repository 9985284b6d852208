"""Secure gRPC channels share no socket, so a thread that waits inside a call is freed in other ways."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from resilient_infer import Reason
from resilient_infer._runtime import threads
from resilient_infer.testing import Fleet

from ..support.certificates import Authority, tls_front
from ..support.waiting import PATIENCE, wait_until
from . import kinds


class Stalling:
    """A model that holds the next `to_hold` calls."""

    def __init__(self):
        self.to_hold, self.held, self.released = 0, [], threading.Event()

    def __call__(self, inputs):
        if len(self.held) < self.to_hold:
            self.held.append(None)
            self.released.wait(2 * PATIENCE)
        return inputs


@pytest.fixture
def model():
    return Stalling()


@pytest.fixture
def connect(model, tmp_path):
    """Gives a fleet of that size behind TLS, a client of it, and threads to call from."""

    def connect(replicas):
        fleet, authority = stack.enter_context(Fleet(replicas, models={"echo": model})), Authority(tmp_path, "ca")
        certificate, key = identity = authority.issue("127.0.0.1")
        fronts = [tls_front(each.address, identity, client_authority=authority.path, alpn="h2") for each in fleet]
        url = "ipv4:" + ",".join(f"127.0.0.1:{stack.enter_context(front)}" for front in fronts)
        files = {"root_certificates": authority.path, "certificate_chain": certificate, "private_key": key}
        client = stack.enter_context(kinds.new("grpc", url, ssl=True, **files))
        callers = stack.enter_context(ThreadPoolExecutor(4))
        stack.callback(model.released.set)
        return fleet, client, callers

    with contextlib.ExitStack() as stack:
        yield connect


def test_sequences_share_a_socket_and_closing_frees_them(connect, model):
    (replica,), client, callers = connect(1)
    model.to_hold = 4
    calls = [callers.submit(kinds.echo, client, sequence_id=1 + number, sequence_start=True) for number in range(4)]
    wait_until(lambda: len(model.held) == 4, "the calls are being served")
    assert len(replica._ports[0]._connections) == 1
    client.close()
    assert [call.exception(PATIENCE).reason for call in calls] == [Reason.CLOSED] * 4


def test_a_copy_that_wins_frees_the_caller(connect, model, monkeypatch):
    monkeypatch.setattr(threads, "should_block", lambda call, attempt: len(call.live) == 1)
    _, client, callers = connect(2)
    for _ in range(40):
        kinds.echo(client)
    model.to_hold = 1
    callers.submit(kinds.echo, client).result(PATIENCE)
    assert model.held
