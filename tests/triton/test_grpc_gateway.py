"""What real nginx does as a matter of routine to the gRPC clients of a real Triton."""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from resilient_infer import InferenceError, Outcome, Policy, Reason

from ..support.streams import Stream
from ..support.waiting import PATIENCE, wait_until
from ..targets.fronts import nginx, reserved_port

pytestmark = [pytest.mark.triton, pytest.mark.infrastructure]

ONE = np.int32([[1]])
ERROR_PAGE = """
error_page 502 = /unavailable;
location = /unavailable {{ internal; default_type application/grpc; add_header grpc-status 14; {} return 204; }}
"""
_sequences = itertools.count(1)


@pytest.fixture(scope="module")
def _servers(launch):
    with launch("ab", ["running_total", "simple"]) as made:
        yield made


@pytest.fixture
def before(tmp_path):
    """Starts nginx before a server, with the settings that it is given, and returns its address."""

    def start(server, settings):
        port = stack.enter_context(reserved_port())
        stack.enter_context(nginx(tmp_path, server, f"listen 127.0.0.1:{port} http2; {settings}", ("127.0.0.1", port)))
        return f"127.0.0.1:{port}"

    with contextlib.ExitStack() as stack:
        yield start


def run_sequences(step):
    """Several at once, so that steps are on their way when a connection is retired."""

    def run(sequence):
        flags = [{"sequence_start": number == 0, "sequence_end": number == 4} for number in range(5)]
        return [step(sequence_id=sequence, **each).item() for each in flags]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, itertools.islice(_sequences, 60))) == [[1, 2, 3, 4, 5]] * 60


def test_a_routine_goaway_fails_no_step_of_a_sequence(replicas, before, grpc_clients):
    client, inputs = grpc_clients.new(before(replicas[0], "keepalive_requests 20;")), grpc_clients.inputs(INPUT=ONE)
    run_sequences(lambda **step: client.infer("running_total", inputs, **step).as_numpy("OUTPUT"))


def test_nor_of_the_native_clients(replicas, before, native):
    client = native(before(replicas[0], "keepalive_requests 20;"))
    run_sequences(lambda **step: client.infer("running_total", {"INPUT": ONE}, **step)["OUTPUT"])


def test_a_sequence_on_a_stream_keeps_its_server_through_a_pause(replicas, before, grpc_clients, tmp_path):
    first, second = (f"set $server {replica.address};" for replica in replicas)
    choice = f"{first} if ($connection_requests ~ [02468]$) {{ {second} }}"  # each new stream goes to the other server
    front = before(SimpleNamespace(address="$server", http_address=replicas[0].http_address), choice)
    stream, sequence = Stream(grpc_clients, grpc_clients.new(front)), next(_sequences)

    def streams_ended():
        return (tmp_path / "requests").read_text().count("ModelStreamInfer")

    stream.send("running_total", grpc_clients.inputs(INPUT=ONE), sequence_id=sequence, sequence_start=True)
    assert stream.result().as_numpy("OUTPUT") == 1
    time.sleep(1.5)  # longer than a stream with nothing outstanding is otherwise kept open
    assert streams_ended() == 0
    stream.send("running_total", grpc_clients.inputs(INPUT=ONE), sequence_id=sequence, sequence_end=True)
    assert stream.result().as_numpy("OUTPUT") == 2
    wait_until(streams_ended, "it lets go of its server")
    assert stream.stop() == []


@pytest.mark.parametrize("message", ["add_header grpc-message unavailable;", "add_header content-length 0;"])
def test_the_usual_error_page_is_an_outage(replicas, before, native, message):
    front, inputs = (
        before(replicas[0], ERROR_PAGE.format(message)),
        dict.fromkeys(["INPUT0", "INPUT1"], ONE.repeat(16, 1)),
    )
    client = native(front, policy=Policy(max_wait=0))  # or a call would wait if a probe found the outage first
    client.infer("simple", inputs)
    replicas[0].stop()
    with pytest.raises(InferenceError) as caught:
        client.infer("simple", inputs, idempotent=False)
    assert (caught.value.reason, caught.value.attempts[0].outcome) == (Reason.NOT_IDEMPOTENT, Outcome.LOST)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.infer, "simple", inputs, timeout=PATIENCE)
        wait_until(lambda: client.replicas()[0].state == "out" or call.done(), "it knows of the outage")
        replicas[0].start()
        assert call.result()["OUTPUT0"].tolist() == [[2] * 16]
