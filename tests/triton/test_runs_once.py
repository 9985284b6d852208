"""Work that may not be repeated runs once, whatever words the model ends it with."""

import itertools
import queue

import grpc
import numpy as np
import pytest

from resilient_infer import InferenceError, Outcome, Policy, Reason
from resilient_infer.events import ReplicaChanged

from ..native.wire import raw_grpc
from ..support.clients import Clients
from ..support.streams import Stream
from ..support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.triton

ONCE = Policy(idempotent=False)
X = np.int32([1])
CONNECT = "failed to connect to all addresses; last error: UNKNOWN: ipv4:{peer}: "
RESET = "upstream connect error or disconnect/reset before headers. reset reason: "
# The words of every row that calls a request refused, in the tables of every server, proxy and transport.
OF_CONNECTIONS = [
    ("UNAVAILABLE", CONNECT.format(peer="127.0.0.1:1") + "Failed to connect to remote host: Connection refused"),
    ("UNAVAILABLE", CONNECT.format(peer="127.0.0.1:1") + "Ssl handshake failed: CERTIFICATE_VERIFY_FAILED"),
    ("UNAVAILABLE", "connections to all backends failing"),
    ("UNAVAILABLE", "DNS resolution failed for store:50051"),
]
OF_READINESS = [
    ("NOT_FOUND", "Request for unknown model: 'relay' has no available versions"),
    ("NOT_FOUND", "Request for unknown model: 'relay' is not found"),
    ("UNAVAILABLE", "Request for unknown model: 'relay' version 1 is not at ready state"),
    ("UNAVAILABLE", "Server not ready"),
    ("UNAVAILABLE", "[request id: 1] Server is stopping, scheduler for model has stopped accepting new inference"),
    ("UNAVAILABLE", "GRPC server is shutting down and has stopped accepting new requests."),
]
WORDS = [
    *OF_CONNECTIONS,
    *OF_READINESS,
    ("UNAVAILABLE", CONNECT + "Failed to connect to remote host: Connection refused"),
    ("UNAVAILABLE", "[request id: <id_unknown>] Exceeds maximum queue size"),
    ("UNAVAILABLE", "Request timeout expired"),
    ("UNAVAILABLE", "Model inner - Error when running inference: Server exiting"),
    ("NOT_FOUND", "Unable to find shared memory region: 'r'"),
    ("UNAVAILABLE", "Model with name relay is not ready."),
    ("NOT_FOUND", "Model with name relay does not exist."),
    ("INVALID_ARG", "Model relay is not ready yet."),
    ("NOT_FOUND", "Model relay not found"),
    ("INTERNAL", 'Model "relay" has no worker to serve inference request.'),
    ("INTERNAL", "Model not found: relay\norg.pytorch.serve.archive.model.ModelNotFoundException"),
    ("NOT_FOUND", "Model not found: relay"),
    ("NOT_FOUND", "a.B/C: NOT_FOUND: Request for unknown model: 'relay__isvc-0a' is not found"),
    ("UNAVAILABLE", "no healthy upstream"),
    ("UNAVAILABLE", RESET + "connection failure"),
    ("UNAVAILABLE", RESET + "overflow"),
    ("UNAVAILABLE", "local_rate_limited"),
    ("UNAVAILABLE", "pending request queue full"),
    ("UNAVAILABLE", "dial tcp 127.0.0.1:8080: connect: connection refused"),
    ("UNKNOWN", "Error getting active endpoint: timeout"),
    ("UNAVAILABLE", "Received http2 header with status: 429"),
    ("UNAVAILABLE", "Socket closed"),
]
_numbers = itertools.count(1)


@pytest.fixture(scope="module")
def _servers(launch):
    with launch("ab", ["relay"]) as made:
        yield made


def runs(replicas):
    return sum(len(replica.seen("started")) for replica in replicas)


def assert_each_runs_once(replicas, call, rows=WORDS):
    """`call` takes the request's parameters, and returns the error."""
    for code, template in rows:
        words, before = template.format(peer=replicas[0].address), runs(replicas)
        error = call({"code": code, "words": words})
        assert (runs(replicas) - before, error.message()) == (1, words)
        assert Outcome.NOT_SENT not in [attempt.outcome for attempt in error.attempts], words


def error_of(call, *args, **options):
    with pytest.raises(InferenceError) as caught:
        call(*args, **options)
    return caught.value


@pytest.mark.parametrize("size", [1, 2])
def test_through_a_drop_in(replicas, clients, size):
    def call(parameters):
        client = clients.new(replicas[:size], PATIENCE, policy=ONCE)
        return error_of(clients.infer, client, "relay", clients.inputs(X=X), parameters=parameters)

    assert_each_runs_once(replicas, call)


@pytest.mark.parametrize("protocol", ["v2-grpc", "v2-http"])
def test_through_the_native_client(replicas, native, protocol):
    def call(parameters):
        client = native(
            ",".join(each.address if "grpc" in protocol else each.http_address for each in replicas), protocol
        )
        return error_of(client.infer, "relay", {"X": X}, parameters=parameters, idempotent=False, timeout=PATIENCE)

    assert_each_runs_once(replicas, call)


def test_through_a_native_stream(replicas, native):
    def call(parameters):
        client = native(",".join(each.address for each in replicas), policy=ONCE)
        return error_of(list, client.stream("relay", {"X": X}, parameters=parameters, timeout=PATIENCE))

    assert_each_runs_once(replicas, call)


def test_on_a_stream(replicas, grpc_clients):
    def call(parameters):
        stream = Stream(grpc_clients, grpc_clients.new(replicas, policy=ONCE))
        stream.send("relay", grpc_clients.inputs(X=X), parameters=parameters)
        [(_, error)] = stream.stop()
        return error

    assert_each_runs_once(replicas, call)


def test_on_a_stream_that_the_error_ends(grpc_clients):
    """A script stands in for Triton 2.51, which crashes after about one in a hundred of these."""
    ran = []

    def fail(body, context):
        ran.append(body)
        context.abort(grpc.StatusCode[code.replace("INVALID_ARG", "INVALID_ARGUMENT")], words)

    with raw_grpc(ModelStreamInfer=fail) as address:
        for number, (code, template) in enumerate(WORDS, 1):
            words, client = template.format(peer=address), grpc_clients.new(address, policy=ONCE)
            stream = Stream(grpc_clients, client, headers={"triton_grpc_error": "true"})
            stream.send("relay", [])
            [ending] = stream.stop()
            assert (len(ran), ending[1].message() if isinstance(ending, tuple) else ending.details()) == (
                number,
                words,
            ), code


def test_as_the_start_of_a_sequence_whatever_the_policy(replicas, clients):
    def call(parameters):
        step = {"sequence_id": next(_numbers), "sequence_start": True, "parameters": parameters}
        return error_of(clients.infer, clients.new(replicas, PATIENCE), "relay", clients.inputs(X=X), **step)

    assert_each_runs_once(replicas, call, [*OF_CONNECTIONS, *OF_READINESS, ("UNAVAILABLE", "Request timeout expired")])


def test_a_sequence_goes_on_after_a_step_that_met_a_full_queue(replicas, clients):
    client, inputs = clients.new(replicas), clients.inputs(X=X)
    client.infer("relay", inputs, sequence_id=1, sequence_start=True)
    busy = {"code": "UNAVAILABLE", "words": "Request timeout expired"}
    assert error_of(client.infer, "relay", inputs, sequence_id=1, parameters=busy).reason is Reason.NOT_IDEMPOTENT
    assert client.infer("relay", inputs, sequence_id=1, sequence_end=True).as_numpy("Y") == X


def test_so_does_one_whose_next_step_was_already_waiting(replicas, tmp_path):
    with Clients("grpc") as clients:
        client, inputs, errors = clients.new(replicas), clients.inputs(X=X), queue.SimpleQueue()
        busy = {"code": "UNAVAILABLE", "words": "Request timeout expired", "until": str(tmp_path / "gate")}
        for step in ({"sequence_start": True}, {"parameters": busy}, {"sequence_end": True}):
            client.async_infer("relay", inputs, lambda result, error: errors.put(error), sequence_id=2, **step)
        (tmp_path / "gate").touch()
        heard = [errors.get(timeout=PATIENCE) for _ in range(3)]
    assert [error.message() for error in heard if error] == [busy["words"]]


def test_a_model_that_cannot_reach_its_own_service_is_no_outage(replicas, grpc_clients, events):
    def call(parameters):
        client = grpc_clients.new(replicas[:1])
        return error_of(client.infer, "relay", grpc_clients.inputs(X=X), parameters=parameters)

    assert_each_runs_once(replicas, call, OF_CONNECTIONS)
    assert not [event for event in events if isinstance(event, ReplicaChanged)]


@pytest.mark.parametrize("harm", ["unloaded", "stopped"])
def test_what_a_server_really_refuses_goes_elsewhere(replicas, clients, events, harm):
    if harm == "stopped":
        replicas[0].stop()
    else:
        stock = clients.stock(replicas[:1])
        stock.unload_model("relay")
        wait_until(lambda: not stock.is_model_ready("relay"), "it is unloaded")
    client = clients.new(replicas, policy=ONCE)

    def has_been_refused():
        assert client.infer("relay", clients.inputs(X=X)).as_numpy("Y") == X
        return any(isinstance(event, ReplicaChanged) for event in events)

    try:
        wait_until(has_been_refused, "a call has been refused")
    finally:
        if harm == "unloaded":
            stock.load_model("relay")
