"""Triton as it begins to stop, and the errors of models that other models call.

Between SIGTERM and unloading its models it refuses work in words of its own, while any sequence or queue is open.
"""

import itertools

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from resilient_infer import InferenceError, Policy, Reason
from resilient_infer._protocols.base import NOT_READY, WORKER_DIED
from resilient_infer.events import ReplicaChanged

from ..support.clients import Clients
from ..support.streams import Stream, check, send
from ..support.triton import restore
from ..support.waiting import wait_until

pytestmark = pytest.mark.triton

MODELS = ["sleepy", "sleepy_ensemble", "sleepy_caller"]
_numbers = itertools.count(1)


@pytest.fixture(scope="module")
def _servers(launch):
    with launch("ab", [*MODELS, "running_total"], flags=["--exit-timeout-secs=600"]) as made:
        yield made


@pytest.fixture
def one_is_stopping(_servers):
    """Replica a stays like this from one test to the next, while its sequence does not expire."""
    with Clients("grpc") as clients:
        stock = clients.stock(_servers[:1])
        if not (_servers[0].damaged and refusal(step, clients, stock, 1) == ""):
            restore(_servers)
            step(clients, stock, 1, sequence_start=True)
            begin_to_stop(_servers[0])
    return _servers


def step(clients, client, sequence_id, **flags):
    inputs = clients.inputs(INPUT=np.ones((1, 1), np.int32))
    return client.infer("running_total", inputs, sequence_id=sequence_id, **flags).as_numpy("OUTPUT").item()


def refusal(call, *args, **options):
    try:
        call(*args, **options)
    except InferenceServerException as error:
        return error.message()
    return ""


def begin_to_stop(server):
    server.terminate()
    with Clients("grpc") as clients:
        stock = clients.stock([server])
        wait_until(lambda: "Server is stopping" in refusal(clients.sleepy, stock, 0), "it refuses stock's calls")


def unaware(clients, replicas, **policy):
    """A client that shares nothing with earlier ones, so it may pick either replica."""
    apart = [("grpc.primary_user_agent", str(next(_numbers)))]
    return clients.new(replicas, channel_args=apart, policy=Policy(hedging=False, **policy))


def causes(events):
    return {each.why for each in events if isinstance(each, ReplicaChanged) and each.state == "out"}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("way", ["unary", "stream"])
def test_a_request_goes_elsewhere(one_is_stopping, grpc_clients, events, way, model):
    clients = grpc_clients

    def has_been_refused():
        # What a model's own scheduler refuses has not run.
        client = unaware(clients, one_is_stopping, idempotent=model == "sleepy_ensemble")
        if way == "unary":
            assert clients.sleepy(client, 0, model) == "b"
        else:
            stream = Stream(clients, client)
            assert check(stream, send(clients, stream, 0, model=model)) == "b"
            assert stream.stop() == []
        return causes(events)

    assert wait_until(has_been_refused, "a request has been refused") == {NOT_READY.why}


def test_an_ensemble_that_is_not_idempotent_is_not_resent_since_steps_may_have_run(one_is_stopping, grpc_clients):
    clients = grpc_clients
    with pytest.raises(InferenceError, match="Server is stopping") as caught:
        wait_until(
            lambda: not clients.sleepy(unaware(clients, one_is_stopping, idempotent=False), 0, "sleepy_ensemble"),
            "a call fails",
        )
    assert caught.value.reason is Reason.NOT_IDEMPOTENT


def test_open_sequences_finish_and_new_ones_start_elsewhere(replicas):
    with Clients("grpc") as clients:
        client = clients.new(replicas)
        old, new = range(100, 130), range(200, 230)
        assert {step(clients, client, each, sequence_start=True) for each in old} == {1}
        begin_to_stop(replicas[0])
        assert {step(clients, client, each, sequence_start=True) for each in new} == {1}
        assert {step(clients, client, each) for each in (*old, *new)} == {2}
        assert {step(clients, client, each, sequence_end=True) for each in (*old, *new)} == {3}


def test_requests_that_were_queued_for_a_model_that_calls_another_go_elsewhere(replicas):
    with Clients("grpc") as clients:
        stream = Stream(clients, clients.new(replicas))
        queued = [send(clients, stream, 20, model="sleepy_caller") for _ in range(20)]

        def next_answer():
            queued.append(send(clients, stream, 20, model="sleepy_caller"))
            return check(stream, queued.pop(0))

        first = next_answer()
        next(each for each in replicas if each.name == first).terminate()
        wait_until(lambda: next_answer() != first, "the stream has moved")
        assert first not in {check(stream, sent) for sent in queued}
        assert stream.stop() == []


@pytest.mark.parametrize("model", ["sleepy_ensemble", "sleepy_caller"])
def test_the_dead_stubs_of_an_inner_model_fail_no_call(replicas, events, model):
    replicas[0].kill_stubs("sleepy")
    with Clients("grpc") as clients:
        wait_until(lambda: clients.sleepy(unaware(clients, replicas), 0, model) and causes(events), "a call is lost")
    assert causes(events) == {WORKER_DIED.why}
