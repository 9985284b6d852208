"""Each way in which KServe and MLServer fail, provoked on the real server and read by the protocols."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from resilient_infer import InferenceError, Outcome, Policy, Reason
from resilient_infer._core.terms import Finding, Scope, Server
from resilient_infer._protocols.http_status import error_text

from ..support import servers
from ..support.clients import KINDS, Clients
from ..support.plain import KSERVE, V2, Plain, request
from ..support.waiting import wait_until, wait_until_left_to_probes

pytestmark = pytest.mark.servers

PAIRS = [("kserve", each) for each in KSERVE] + [("mlserver", each) for each in V2]


@pytest.fixture(params=PAIRS, ids="-".join)
def pair(request):
    name, protocol = request.param
    server = request.getfixturevalue(name)
    with Plain(protocol, server.address_for(protocol)) as plain:
        yield server, plain


@contextlib.contextmanager
def plain_clients(server):
    with contextlib.ExitStack() as stack:
        protocols = KSERVE if server.script == "kserve" else V2
        yield [stack.enter_context(Plain(each, server.address_for(each))) for each in protocols]


def test_an_answer(pair):
    _, plain = pair
    assert plain.verdict("async").outcome is Outcome.SUCCESS


def test_an_unknown_model(pair):
    _, plain = pair
    assert plain.verdict("nope").outcome is Outcome.UNKNOWN_MODEL
    assert plain.check("nope").is_answer


def test_input_that_the_model_rejects(pair):
    _, plain = pair
    assert plain.verdict("async", fail="invalid").outcome is Outcome.CALLER_ERROR
    assert error_text(plain.reply) == "input rejected on request"


def test_a_model_that_raises(pair):
    server, plain = pair
    assert plain.verdict("async", fail="raise", tag="x").outcome is Outcome.FAULT
    assert server.seen("started") == ["x"]


@pytest.mark.parametrize(
    "words",
    [
        "Server not ready",
        "Exceeds maximum queue size",
        "Request for unknown model: 'async' has no available versions",
        "Model other is not ready yet.",
        "Model with name async is not ready.",
        'Model "other" has no worker to serve inference request.',
        "no healthy upstream",
        "failed to connect to all addresses",
    ],
)
def test_a_model_that_quotes_another_server_has_run(pair, words):
    _, plain = pair
    assert plain.verdict("async", fail="invalid", words=words).outcome is Outcome.CALLER_ERROR
    assert plain.verdict("async", fail="raise", words=words).outcome is Outcome.FAULT


@pytest.mark.parametrize(("name", "protocol"), [each for each in PAIRS if each[1] != "v2-grpc"])
def test_malformed_json(name, protocol, request):
    with Plain(protocol, request.getfixturevalue(name).http_address) as plain:
        assert plain.verdict("async", malformed(protocol)).outcome is Outcome.CALLER_ERROR
        assert "json" in error_text(plain.reply).lower() or "format" in error_text(plain.reply)


def malformed(protocol):
    return replace(request(protocol, "async"), body=b"{")


@pytest.mark.parametrize(
    ("name", "protocol", "outcome"),
    [
        ("kserve", "v2-http", Outcome.CALLER_ERROR),
        ("mlserver", "v2-grpc", Outcome.CALLER_ERROR),
        # These two hide the text.
        ("kserve", "v2-grpc", Outcome.FAULT),
        ("mlserver", "v2-http", Outcome.FAULT),
    ],
)
def test_data_that_does_not_fit_the_shape(name, protocol, outcome, request):
    with Plain(protocol, request.getfixturevalue(name).address_for(protocol)) as plain:
        assert plain.verdict("async", shape=[3]).outcome is outcome


def test_kserve_has_no_versions(kserve):
    with plain_clients(kserve) as (over_grpc, over_http, _):
        assert over_http.verdict("async", version="2").outcome is Outcome.CALLER_ERROR
        assert over_grpc.verdict("async", version="2").outcome is Outcome.SUCCESS


def test_a_kserve_model_that_is_not_ready(kserve):
    with plain_clients(kserve) as (over_grpc, *over_http):
        for plain in (over_grpc, *over_http):
            assert plain.check().outcome is Outcome.SUCCESS
            assert plain.check("cold").is_answer
            assert plain.probe("cold").finding is Finding.NOT_READY  # not MISSING, although the server is ready
        assert [plain.verdict("cold").outcome for plain in over_http] == [Outcome.NOT_READY] * 2
        assert not kserve.seen("started")
        assert over_grpc.verdict("cold").outcome is Outcome.SUCCESS  # there KServe loads it on demand


def test_a_probe_runs_no_model_and_learns_the_traits(pair):
    server, plain = pair
    result = plain.probe("async")
    assert (result.finding, result.server) == (Finding.READY, Server(survives_cancel=True, answers_while_busy=False))
    assert plain.probe("nope").finding is Finding.ANSWERED
    assert plain.check("async").outcome is Outcome.SUCCESS
    assert not server.seen("started")


@pytest.mark.parametrize("name", ["kserve", "mlserver"])
def test_a_grpc_cancel_stops_the_model_and_does_no_harm(name, request):
    server = request.getfixturevalue(name)
    with Plain("v2-grpc", server.address) as plain, ThreadPoolExecutor() as pool:
        pool.submit(plain.verdict, "async", delay=60, tag="x")
        wait_until(lambda: server.seen("started"), "the call runs")
        plain.__exit__()
    wait_until(lambda: server.seen("CancelledError") == ["x"], "the model is stopped")
    with Plain("v2-grpc", server.address) as plain:
        assert plain.verdict("async").outcome is Outcome.SUCCESS


def dropin_call(clients, client, model="async", **parameters):
    """In the one way that KServe and MLServer both accept from stock's classes."""
    data = np.arange(2, dtype=np.float32)
    tensor = clients.module.InferInput("INPUT0", [2], "FP32")
    tensor.set_data_from_numpy(data, **({"binary_data": False} if clients.is_http else {}))
    options = {"parameters": parameters}
    if clients.is_http:
        wanted = [clients.module.InferRequestedOutput("OUTPUT0", binary_data=False)]
        options |= {"headers": {"Content-Type": "application/json"}, "outputs": wanted}
    assert client.infer(model, [tensor], **options).as_numpy("OUTPUT0").ravel().tolist() == data.tolist()


@pytest.mark.parametrize("name", ["kserve", "mlserver"])
def test_a_drop_in_is_not_misled_by_the_connection_that_closes_after_a_500(name, http_clients, request):
    client = http_clients.new([request.getfixturevalue(name)], policy=Policy(idempotent=False))
    for _ in range(15):
        with pytest.raises(InferenceError, match=r"failed on request|Internal Server Error"):
            dropin_call(http_clients, client, fail="raise")
        dropin_call(http_clients, client)


@pytest.mark.parametrize("name", ["kserve", "mlserver"])
def test_a_drop_in_fails_at_once_for_an_unknown_model(name, clients, request):
    with pytest.raises(InferenceError, match="nope") as caught:
        dropin_call(clients, clients.new([request.getfixturevalue(name)]), "nope")
    assert caught.value.reason is Reason.UNKNOWN_MODEL


@pytest.mark.parametrize("name", ["kserve", "mlserver"])
def test_a_server_that_is_blocked_and_then_killed(name, request):
    server = request.getfixturevalue(name)
    with plain_clients(server) as plains, ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(plain.verdict, "async", delay=60) for plain in plains]
        wait_until(lambda: len(server.seen("started")) == len(plains), "the calls run")
        pool.submit(plains[0].verdict, "blocking", delay=60, tag="blocks")
        wait_until(lambda: "blocks" in server.seen("started"), "the server is blocked")
        assert {plain.probe(timeout=0.1).finding for plain in plains} == {Finding.SILENT}
        server.kill()
        assert {call.result().outcome for call in calls} == {Outcome.LOST}
    with plain_clients(server) as plains:
        assert {plain.verdict("async").outcome for plain in plains} == {Outcome.NOT_SENT}
        assert {plain.probe().finding for plain in plains} == {Finding.UNREACHABLE}


def test_mlserver_with_a_parallel_worker(launch):
    with launch(servers.MLServer, "w", environment={"WORKERS": "1"}) as replicas, ThreadPoolExecutor() as pool:
        [server] = servers.restore(replicas)
        with plain_clients(server) as plains:
            assert {plain.verdict("async", shape=[3]).outcome for plain in plains} == {Outcome.CALLER_ERROR}
            assert {plain.verdict("async", fail="raise").outcome for plain in plains} == {Outcome.FAULT}
            server.forget()
            calls = [pool.submit(plain.verdict, "async", delay=60) for plain in plains]
            wait_until(lambda: len(server.seen("started")) == len(plains), "the calls run")
            server.hold()  # the next worker
            server.kill_worker()
            assert {(call.result().outcome, call.result().scope is Scope.MODEL) for call in calls} == {
                (Outcome.LOST, True)
            }
            assert [plain.verdict("async").outcome for plain in plains] == [Outcome.LOST, Outcome.FAULT]
            server.kill()


def test_mlserver_while_it_loads_and_the_drop_ins_wait_for_it(_mlservers, events):
    server = _mlservers[1].start(held=True).wait_listening()
    with plain_clients(server) as plains:
        for plain in plains:
            assert plain.verdict("async").outcome is Outcome.NOT_READY
            assert plain.reply.status in ("400", "INVALID_ARGUMENT")
            assert plain.probe("async").finding is Finding.NOT_READY
            assert plain.check().is_answer
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        stack.callback(server.kill)
        calls, made = [], []
        for kind in KINDS:
            clients = stack.enter_context(Clients(kind))
            made.append(clients.new([server], policy=Policy(idempotent=False, max_wait=60)))
            calls.append(pool.submit(dropin_call, clients, made[-1]))
        wait_until(lambda: all(client.replicas()[0].models_out for client in made), "every client has been refused")
        wait_until_left_to_probes(calls)
        server.release()
        for call in calls:
            call.result()
    assert len(server.seen("started")) == len(KINDS)
