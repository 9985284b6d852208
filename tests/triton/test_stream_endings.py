"""How a stream ends, and what its errors are, beside stock's on one real Triton."""

import itertools
import pickle
import queue
import threading

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from resilient_infer import InferenceError, SequenceLostError
from resilient_infer.testing import Fleet

from ..native.wire import raw_grpc
from ..support.clients import Clients
from ..support.streams import Stream
from ..support.triton import restore
from ..support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.triton

ON_ERROR = {"triton_grpc_error": "true"}
FAILS = {"code": "INTERNAL", "words": "failed on request"}
NO_CONFIG = "--grpc-restricted-protocol=model-config:key=secret"


@pytest.fixture(scope="module")
def _server(launch):
    with launch("a", ["late_final", "relay"]) as made:
        yield made


@pytest.fixture
def server(_server):
    return restore(_server)


def x(clients, value):
    return clients.inputs(X=np.int32([value]))


@pytest.fixture
def pipeline(tmp_path):
    """Sends requests whose responses Triton cannot write until all are whole, which spares it a crash."""
    gates = (tmp_path / str(number) for number in itertools.count())

    def send(server, clients, stream, models, **options):
        gate, expected = next(gates), len(server.seen("finished")) + models.count("late_final")
        stream.send("relay", x(clients, -1), parameters={"until": str(gate)})
        for value, model in enumerate(models):
            stream.send(model, x(clients, value), **options)
        wait_until(lambda: len(server.seen("finished")) == expected, "the model has done")
        gate.touch()
        assert values([stream.receive()]) == [-1]

    return send


def values(pairs):
    return [error.message() if error else result.as_numpy("Y").item() for result, error in pairs]


@pytest.mark.parametrize("request_id", ["", "same"])
def test_a_stream_ends_when_the_final_flag_comes_alone(server, grpc_clients, pipeline, request_id):
    clients, heard = grpc_clients, []
    for client in (clients.stock(server), clients.new(server)):
        stream = Stream(clients, client)
        models = ["nope", "late_final", "late_final", "relay", "nope", "late_final"]
        pipeline(server[0], clients, stream, models, request_id=request_id)
        heard.append(values(stream.stop()))
    assert heard[0] == heard[1]
    assert [each for each in heard[1] if isinstance(each, int)] == [1, 2, 3, 5]


@pytest.mark.parametrize("request_id", ["", "same"])
def test_such_requests_are_over_while_their_stream_stays_open(server, grpc_clients, pipeline, request_id):
    clients = grpc_clients
    stream = Stream(clients, client := clients.new(server))
    for _ in range(2):
        pipeline(server[0], clients, stream, ["late_final"] * 5, request_id=request_id)
        assert values(stream.receive() for _ in range(5)) == list(range(5))
        wait_until(lambda: not client.replicas()[0].in_flight, "nothing is in flight")
    assert stream.stop() == []


def test_such_a_stream_ends_even_if_the_models_configuration_cannot_be_read(launch, pipeline):
    with launch("a", ["late_final", "relay"], flags=[NO_CONFIG]) as made, Clients("grpc") as clients:
        stream = Stream(clients, clients.new(restore(made)))
        pipeline(made[0], clients, stream, ["late_final"] * 3)
        assert values(stream.stop()) == [0, 1, 2]


def test_a_native_stream_ends_when_the_final_flag_comes_alone(server, native):
    items = native(server[0].address).stream("late_final", {"X": np.int32([7])}, timeout=PATIENCE)
    assert [item["Y"].item() for item in items] == [7]


@pytest.mark.parametrize("grpc_clients", ["grpc"], indirect=True)
def test_a_decoupled_answer_that_is_cut_off_is_an_error(grpc_clients):
    part = service_pb2.ModelStreamInferResponse(infer_response={"id": "id", "model_version": "1"})
    part.infer_response.parameters["triton_final_response"].bool_param = False

    def answer(body, context):
        yield from [part.SerializeToString()] * 2
        has_finished.wait(PATIENCE)

    has_finished = threading.Event()
    with raw_grpc(ModelStreamInfer=answer) as address:
        client = grpc_clients.new(address)
        request = service_pb2.ModelInferRequest(model_name="m", id="id")
        responses = client._client_stub.ModelStreamInfer(iter([request]))
        assert not (next(responses).error_message or next(responses).error_message)
        has_finished.set()
        assert [each.error_message for each in responses] == ["the server ended the stream without answering"]


def test_with_the_header_a_models_error_ends_the_stream_and_nothing_runs_again(server, grpc_clients):
    clients, heard = grpc_clients, []
    for connect in (clients.stock, clients.new):
        stream = Stream(clients, connect(restore(server)), headers=ON_ERROR)
        server[0].damaged = True  # Triton 2.51 sometimes crashes after it has ended a stream in this way
        stream.send("relay", x(clients, 1))
        stream.send("nope", x(clients, 2))  # Triton's own refusals leave it open
        heard.append(values([stream.receive(), stream.receive()]))
        stream.send("relay", x(clients, 3), parameters=FAILS)
        ending = stream.receive()
        if clients.is_async:
            assert (ending.code(), ending.details()) == (grpc.StatusCode.INTERNAL, FAILS["words"])
        else:
            assert (ending[1].status(), ending[1].message()) == ("StatusCode.INTERNAL", FAILS["words"])
            with pytest.raises(InferenceServerException, match="no longer in valid state"):
                stream.send("relay", x(clients, 4))
        assert stream.stop() == []
        assert len(server[0].seen("started")) == 2
    assert heard[0] == heard[1]


def test_with_the_header_a_stream_still_moves_when_its_replica_dies(grpc_clients):
    with Fleet(2) as fleet:
        stream = Stream(grpc_clients, grpc_clients.new(fleet), headers=ON_ERROR)
        for replica in fleet:
            replica.slow(PATIENCE)
        stream.send("echo", x(grpc_clients, 1))
        running = wait_until(lambda: next((each for each in fleet if each.executions), None), "it runs")
        for replica in fleet:
            replica.recover()
        running.crash()
        assert stream.result().as_numpy("X").item() == 1
        assert stream.stop() == []


def assert_has_stocks_type(error, kind=InferenceError):
    for each in (error, pickle.loads(pickle.dumps(error))):
        for other in (InferenceServerException, kind):
            assert type(each) == other and other == type(each)  # noqa: E721
            assert not type(each) != other  # noqa: E721, SIM202
        assert type(each) in {InferenceServerException} and type(each) != ValueError  # noqa: E721
        assert isinstance(each, kind) and (str(each), each.attempts) == (str(error), error.attempts)


def test_an_error_on_a_stream_has_stocks_type(server, grpc_clients):
    stream = Stream(grpc_clients, grpc_clients.new(server))
    stream.send("relay", x(grpc_clients, 1), parameters=FAILS)
    [(_, error)] = stream.stop()
    assert error.attempts
    assert_has_stocks_type(error)


def test_every_error_that_a_callback_gets_has_stocks_type():
    with Fleet(1, latency=PATIENCE) as fleet, Clients("grpc") as clients:
        client, inputs, errors = clients.new(fleet), x(clients, 1), queue.SimpleQueue()

        def callback(result, error):
            errors.put(error)

        client.async_infer("nope", inputs, callback)
        client.async_infer("echo", inputs, callback, client_timeout=0.01)
        client.async_infer("echo", inputs, callback).cancel()
        client.start_stream(callback)
        client.stop_stream(cancel_requests=True)
        for _ in range(4):
            assert_has_stocks_type(errors.get(timeout=PATIENCE))
    with Fleet(1, latency=PATIENCE) as fleet, Clients("grpc") as clients:
        clients.new(fleet).async_infer("echo", inputs, callback, sequence_id=1, sequence_start=True)
        wait_until(lambda: fleet[0].executions, "it runs")
        fleet[0].crash()
        assert_has_stocks_type(errors.get(timeout=PATIENCE), SequenceLostError)
