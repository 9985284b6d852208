"""Triton with options that change what a client sees of it."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from resilient_infer import InferenceError, Outcome, Reason

from ..support.clients import Clients
from ..support.triton import restore
from ..support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.triton

FLAGS = [
    "--id=renamed",
    "--grpc-restricted-protocol=statistics:key=secret",
    "--http-restricted-api=statistics:key=secret",
]


@pytest.fixture(scope="module")
def _server(launch):
    with launch("a", ["relay"], flags=FLAGS) as made:
        yield made


@pytest.fixture
def server(_server):
    return restore(_server)


def test_a_renamed_triton_is_known_for_what_it_is(server, clients):
    """Only of Triton is it known that a model which is not ready, on a server that is, is not on its way."""
    stock = clients.stock(server)
    stock.load_model("relay")
    stock.unload_model("relay")
    wait_until(lambda: not stock.is_model_ready("relay") and stock.is_server_ready(), "it is unloaded")
    with pytest.raises(InferenceError) as caught:
        clients.infer(clients.new(server, PATIENCE / 4), "relay", clients.inputs(X=np.int32([1])))
    assert caught.value.reason is Reason.UNKNOWN_MODEL


def test_a_restricted_method_fails_once_and_as_in_stock(server, clients):
    with pytest.raises(InferenceServerException) as stock:
        clients.stock(server).get_inference_statistics()
    with pytest.raises(InferenceError, match="restricted") as ours:
        (client := clients.new(server)).get_inference_statistics()
    assert str(ours.value) == str(stock.value)
    assert [attempt.outcome for attempt in ours.value.attempts] == [Outcome.CALLER_ERROR]
    key = "key" if clients.is_http else "triton-grpc-protocol-key"
    assert client.get_inference_statistics(headers={key: "secret"}) is not None


def test_no_probe_gets_in_the_way_of_slow_control_calls(launch):
    """Triton has one thread for them all, and here takes a second over each."""
    with launch("a", ["relay"], flags=["--log-verbose=1"]) as [slow], Clients("grpc") as clients:
        slow.environment["TRITONSERVER_SERVER_DELAY_GRPC_RESPONSE_SEC"] = "1"
        client = clients.new([slow.start().wait_ready()])
        assert client.is_server_live() and client.get_model_config("relay") and client.get_model_repository_index()
        asked = slow.output()
    assert "Process for ServerLive" in asked
    assert "Process for ServerReady" not in asked and "Process for ServerMetadata" not in asked
