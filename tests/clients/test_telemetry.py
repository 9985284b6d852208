"""Spans and metrics, as the real SDK receives them."""

import asyncio
import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import pytest
from opentelemetry.sdk.trace import Span
from opentelemetry.trace import SpanKind, StatusCode

import resilient_infer.grpc as grpcclient
import resilient_infer.http as httpclient
from resilient_infer import CancelToken, Client, InferenceError, Policy, Reason, Resolver
from resilient_infer._telemetry import harmless, metrics
from resilient_infer.testing import Fleet

from ..native.wire import raw_http, response
from ..support.clients import Clients
from ..support.telemetry import ours
from ..support.waiting import PATIENCE, wait_until

X = {"X": np.array([1])}
NO_HEDGES = Policy(hedging=False)


def story(spans):
    return [(ours(span)["kind"], ours(span)["outcome"], span.status.status_code is StatusCode.ERROR) for span in spans]


class Gate:
    """A model that holds one request, or fails it, when told to."""

    def __init__(self):
        self.orders, self.holding, self.opened = [], threading.Event(), threading.Event()

    def __call__(self, inputs):
        order = self.orders.pop() if self.orders else ""
        if "hold" in order:
            self.holding.set()
            self.opened.wait(PATIENCE)
        if "fail" in order:
            raise RuntimeError("a secret of the request")
        return inputs


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def gated(gate):
    with Fleet(2, models={"echo": gate}, latency=0.005) as fleet:
        yield fleet
        gate.opened.set()


def test_a_retry(clients, gated, gate, sdk):
    client = clients.new(gated, policy=NO_HEDGES)
    clients.echo(client)
    gate.orders.append("fail")
    with sdk.span("request") as request:
        clients.echo(client, model_version="1", **({"query_params": {"key": "secret"}} if clients.is_http else {}))
    (call,) = sdk.below(request)
    first, second = attempts = sdk.below(call)
    assert (call.name, call.kind, call.status.status_code) == ("infer echo", SpanKind.INTERNAL, StatusCode.UNSET)
    assert {"outcome": "success", "attempts": 2, "model": "echo", "model_version": "1"}.items() <= ours(call).items()
    assert story(attempts) == [("first", "fault", True), ("retry", "success", False)]
    assert ours(first)["replica"] != ours(second)["replica"] == ours(call)["replica"]
    assert {first.kind, second.kind} == {SpanKind.CLIENT}
    address = ours(second)["replica"]
    expected = {"network.peer.address": "127.0.0.1", "network.peer.port": int(address.partition(":")[2])}
    if clients.is_http:
        expected |= {"http.request.method": "POST", "http.response.status_code": 200, "http.request.resend_count": 1}
        expected |= {"url.full": f"http://{address}/v2/models/echo/versions/1/infer"}
    else:
        expected |= {"rpc.system.name": "grpc", "rpc.method": second.name}
        expected |= {"rpc.status_code": "OK", "rpc.response.status_code": "OK"}
    assert expected.items() <= ours(second).items()
    assert second.name == ("POST" if clients.is_http else "inference.GRPCInferenceService/ModelInfer")
    assert ours(first)["error.type"] == ("500" if clients.is_http else "INTERNAL")
    assert not any("secret" in span.to_json() for span in sdk.ended)
    assert sdk.total("retries", model="echo", kind="retry") == 1
    assert sdk.total("call.duration", model="echo", outcome="success") == 2
    assert [sdk.total("attempt.duration", outcome=each) for each in ("fault", "success")] == [1, 2]
    assert not any("replica" in ours(point) for point in sdk.points("attempt.duration"))


def places(span):
    """Its server and its peer, each as an address and a port."""
    found = span.attributes
    return [(found.get(f"{side}.address"), found.get(f"{side}.port")) for side in ("server", "network.peer")]


@pytest.mark.parametrize("protocol", ["v2-grpc", "v2-http"])
def test_the_server_is_what_was_named_and_the_peer_is_never_a_name(fleet, sdk, protocol):
    class Named(Resolver):
        def __init__(self, authority):
            self.authority = authority

        def resolve(self):
            return [address]

    address = fleet[0].address if protocol == "v2-grpc" else fleet[0].http_address
    peer = _, port = "127.0.0.1", int(address.partition(":")[2])
    for url, expected in [
        (address, [peer, peer]),
        (f"localhost:{port}", [("localhost", port), (None, None)]),
        (Named("models.test:9"), [("models.test", 9), peer]),
        (Named("[::1]"), [("::1", 80 if protocol == "v2-http" else None), peer]),
    ]:
        with Client(url, protocol) as client, sdk.span("request") as request:
            client.infer("echo", X)
        assert [places(attempt) for attempt in sdk.below(*sdk.below(request))] == [expected]


def test_behind_a_proxy_the_replica_is_not_the_peer(sdk):
    with (
        raw_http(lambda _: response()) as (proxy, _),
        Client("127.0.0.2:9", "kserve-v1", proxy=f"http://{proxy}") as it,
    ):
        it.predict("m", {})
    assert places(sdk.started[-1]) == [("127.0.0.2", 9), (None, None)]


@pytest.mark.parametrize("cancel_losers", [False, True])
def test_a_hedge_whose_loser_is_no_error(clients, gated, gate, sdk, cancel_losers):
    client = clients.new(gated, policy=Policy(cancel_losers=cancel_losers))
    for _ in range(6):
        clients.echo(client)
    wait_until(lambda: not any(each.in_flight for each in client.replicas()), "the replicas are idle")
    sent, won = sdk.total("hedges.sent"), sdk.total("hedges.won")
    gate.orders.append("hold, then fail")
    with sdk.span("request") as request:
        clients.echo(client)
    (call,) = sdk.below(request)
    if not cancel_losers:
        assert len(sdk.started) == len(sdk.ended) + 1
        gate.opened.set()
    loser, winner = sdk.below(call)
    assert story([loser, winner]) == [
        ("first", "cancelled" if cancel_losers else "fault", False),
        ("hedge", "success", False),
    ]
    assert ours(loser).get("abandoned", False) is not cancel_losers
    assert (sdk.total("hedges.sent") - sent, sdk.total("hedges.won", model="echo") - won) == (1, 1)


def assert_cancelled(sdk, request):
    (call,) = sdk.below(request)
    assert (ours(call)["outcome"], call.status.status_code) == ("cancelled", StatusCode.UNSET)
    assert story(sdk.below(call)) == [("first", "cancelled", False)]
    assert sdk.total("call.duration", outcome="cancelled") == sdk.total("attempt.duration", outcome="cancelled") == 1
    assert not any("error.type" in point.attributes for point in sdk.points("call.duration"))


@pytest.mark.parametrize("kind", ["grpc.aio", "http.aio"])
def test_a_cancelled_task(kind, gated, gate, sdk):
    gate.orders.append("hold")
    with Clients(kind) as clients, sdk.span("request") as request:
        call = clients.new(gated).client.infer("echo", clients.inputs(**X))
        future = asyncio.run_coroutine_threadsafe(call, clients.loop)
        assert gate.holding.wait(PATIENCE)
        future.cancel()
        assert_cancelled(sdk, request)


@pytest.mark.parametrize("protocol", ["v2-grpc", "v2-http"])
def test_a_cancelled_token(protocol, gated, gate, sdk):
    gate.orders.append("hold")
    token, url = CancelToken(), gated.url if protocol == "v2-grpc" else gated.http_url
    with Client(url, protocol) as client, ThreadPoolExecutor() as pool, sdk.span("request") as request:
        pool.submit(lambda: gate.holding.wait(PATIENCE) and token.cancel())
        with pytest.raises(InferenceError):
            client.infer("echo", X, cancel=token)
    assert_cancelled(sdk, request)


def test_a_deadline_is_an_error_of_the_call_and_its_attempt(native, gated, gate, sdk):
    gate.orders.append("hold")
    with sdk.span("request") as request, pytest.raises(InferenceError):
        native(gated.url).infer("echo", X, timeout=0.5)
    (call,) = sdk.below(request)
    assert (ours(call)["error.type"], call.status.description) == ("deadline", "the deadline passed")
    assert story(sdk.below(call)) == [("first", "deadline", True)]
    assert sdk.total("call.duration", **{"error.type": "deadline"}) == 1


def test_calls_in_the_background_and_on_streams_are_under_their_callers_spans(fleet, sdk):
    answers, requests = SimpleQueue(), []

    def under_a_span(send):
        with sdk.span("request") as request:
            requests.append(request)
            return send()

    with Clients("http") as clients:
        client, inputs = httpclient.InferenceServerClient(fleet.http_url, concurrency=1), clients.inputs(**X)
        fleet[0].slow(0.01)
        for pending in [under_a_span(lambda: client.async_infer("echo", inputs)) for _ in range(4)]:
            pending.get_result()
        client.close()
    with Clients("grpc") as clients, grpcclient.InferenceServerClient(fleet.url) as client:
        inputs = clients.inputs(**X)
        under_a_span(lambda: client.async_infer("echo", inputs, lambda result, error: answers.put(error)))
        client.start_stream(lambda result, error: answers.put(error))
        for _ in range(2):
            under_a_span(lambda: client.async_stream_infer("echo", inputs))
        assert [answers.get(timeout=PATIENCE) for _ in range(3)] == [None] * 3
    calls = [call for request in requests for call in sdk.below(request)]
    assert [call.name for call in calls] == ["infer echo"] * 5 + ["stream echo"] * 2
    assert all("success" in [outcome for _, outcome, _ in story(sdk.below(call))] for call in calls)


def test_a_native_stream(native, fleet, sdk):
    with sdk.span("request") as request:
        assert len(list(native(fleet.url).stream("echo", X))) == 1
    (call,) = sdk.below(request)
    assert (call.name, story(sdk.below(call))) == ("stream echo", [("first", "success", False)])


@pytest.mark.parametrize("value", ["0", "false", "Off", '"no"', " "])
def test_metrics_by_replica_can_be_switched_off_in_any_words(sdk, monkeypatch, fleet, value):
    monkeypatch.setenv("RESILIENT_INFER_METRICS_BY_REPLICA", value)
    with Client(fleet.url) as client:
        client.infer("echo", X)
        assert (sdk.total("replicas", state="up"), sdk.total("replicas", replica=fleet[0].address)) == (3, 0)


def test_an_outage_shows_as_ejections_states_waits_and_shed_calls(sdk, monkeypatch):
    monkeypatch.setenv("RESILIENT_INFER_METRICS_BY_REPLICA", "1")
    with Fleet(2) as fleet, Client(fleet.url, policy=Policy(max_waiters=1)) as client, ThreadPoolExecutor() as pool:
        client.infer("echo", X)
        assert (sdk.total("replicas", state="up"), sdk.total("replicas", state="out")) == (2, 0)
        for replica in fleet:
            replica.crash()
        wait_until(lambda: not client.is_ready() and sdk.total("replicas", state="out") == 2, "both are out")
        waiting = pool.submit(client.infer, "echo", X)
        wait_until(lambda: len(client._session.runtime.cluster.waiters.calls), "it waits")
        with pytest.raises(InferenceError) as caught:
            client.infer("echo", X)
        assert caught.value.reason is Reason.TOO_MANY_WAITERS
        fleet[0].start()
        waiting.result()
        assert sdk.total("replicas", state="up", replica=fleet[0].address) == 1
        assert sdk.total("ejections", replica=fleet[1].address) >= 1
    assert sdk.total("calls.shed", outcome="too_many_waiters") == 1
    waited = max(ours(span).get("waited", 0) for span in sdk.ended if span.name == "infer echo")
    assert 0 < waited == max(point.max for point in sdk.points("call.wait", model="echo"))
    assert sdk.total("replicas") == 0


def test_retries_that_the_budget_refuses_are_counted(fleet, sdk):
    for replica in fleet:
        replica.fail()
    with Client(fleet.url) as client:
        for _ in range(1000):
            with pytest.raises(InferenceError) as caught:
                client.infer("echo", X)
            if caught.value.reason is Reason.BUDGET:
                break
    assert sdk.total("budget.refusals", budget="retry") == 1


def test_hedges_that_the_budget_refuses_are_counted(gated, gate, sdk, monkeypatch):
    monkeypatch.setattr("resilient_infer._core.budget.Budget.allows", lambda *args, **options: False)
    with Client(gated.url) as client, ThreadPoolExecutor() as pool:
        for _ in range(6):
            client.infer("echo", X)
        before = sdk.total("budget.refusals", budget="hedge")
        gate.orders.append("hold")
        pool.submit(client.infer, "echo", X)
        wait_until(lambda: sdk.total("budget.refusals", budget="hedge") == before + 1, "it is counted")
        gate.opened.set()


def test_typos_take_no_label_and_real_models_only_so_many(sdk, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_MODELS", 3)
    with Fleet(2, models=dict.fromkeys("abcde", dict)) as fleet, Client(fleet.url) as client:
        for number in range(5):
            with pytest.raises(InferenceError):
                client.infer(f"typo{number}", X)
        for model in "abcde":
            client.infer(model, X)
    names = ("call.duration", "attempt.duration", "retries", "ejections")
    points = itertools.chain.from_iterable(map(sdk.points, names))
    assert {ours(point)["model"] for point in points} == {"a", "b", "c", "_OTHER"}
    assert sdk.total("call.duration", model="_OTHER", outcome="unknown_model") == 5


@pytest.mark.parametrize("where", ["sampler", "end", "metrics"])
def test_an_sdk_that_raises_harms_no_call_and_is_logged_once(gated, gate, sdk, monkeypatch, caplog, where):
    monkeypatch.setattr(harmless, "_reported", set())
    if where == "metrics":
        monkeypatch.setattr(sdk.meters._measurement_consumer, "consume_measurement", lambda measurement: 1 / 0)
    elif where == "sampler":
        monkeypatch.setattr(sdk.tracers.sampler, "should_sample", lambda *args, **options: 1 / 0)
    else:
        monkeypatch.setattr(Span, "end", lambda span, end=Span.end: end(span) or 1 / 0)
    with Client(gated.url) as client:
        for _ in range(3):
            gate.orders.append("fail")
            assert client.infer("echo", X)["X"] == 1
    assert caplog.text.count("OpenTelemetry raised") == 1
    if where != "metrics":
        assert sdk.total("call.duration") == 3


def test_it_can_be_switched_off(fleet, sdk, monkeypatch):
    monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "redis, resilient_infer")
    with Client(fleet.url) as client:
        client.infer("echo", X)
    assert (sdk.started, sdk.points("call.duration")) == ([], [])


LATE = """
import sys
from resilient_infer import Client

client = Client(sys.argv[1])
client.infer("echo", {"X": [1]})
assert "opentelemetry" not in sys.modules

from opentelemetry import metrics, trace
from tests.support.telemetry import Recorded

sdk = Recorded()
for set_up in (int, lambda: metrics.set_meter_provider(sdk.meters), lambda: trace.set_tracer_provider(sdk.tracers)):
    set_up()
    client.is_ready()
    print(sdk.total("call.duration"), len(sdk.ended), sdk.total("replicas"))
"""


def test_an_sdk_that_is_set_up_after_the_client_is_used_from_the_next_call(fleet, pytestconfig):
    command = [sys.executable, "-c", LATE, fleet[0].address]
    output = subprocess.check_output(command, text=True, cwd=pytestconfig.rootpath)
    assert output.splitlines() == ["0 0 0", "1 0 1", "2 2 1"]
