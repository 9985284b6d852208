"""That every client takes the policy's timeout, `fail_fast_after`, a `Failover` and `affinity`."""

import contextlib
import pickle
import queue
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
import pytest
from tritonclient.grpc import service_pb2_grpc

from resilient_infer import Client, Failover, InferenceError, Outcome, Policy, Prediction, Reason
from resilient_infer._core import health_check, probing
from resilient_infer._core.affinity import _score
from resilient_infer.openai import OpenAI
from resilient_infer.testing import Fleet

from ..support.clients import Clients
from ..support.plain import V2
from ..support.waiting import PATIENCE

X = {"X": np.array([1])}
INFER = "/v2/models/echo/infer"
BODY = {"inputs": [{"name": "X", "shape": [1], "datatype": "INT64", "data": [1]}]}
BRIEF = Policy(timeout=PATIENCE, models={"echo": {"timeout": 0.1}})
FAST = Policy(timeout=PATIENCE, fail_fast_after=0)


def urls(fleet, *, http):
    return [each.http_address if http else each.address for each in fleet]


def reason_of(call, *args, **options):
    with pytest.raises((InferenceError, httpx.TransportError)) as raised:
        call(*args, **options)
    return (raised.value if isinstance(raised.value, InferenceError) else raised.value.__cause__).reason


def harm(fleet, how):
    for each in fleet:
        getattr(each, how)()


def test_the_policy_in_the_drop_ins(clients, fleet):
    harm(fleet, "freeze")
    assert reason_of(clients.echo, clients.new(fleet, policy=BRIEF)) is Reason.DEADLINE
    harm(fleet, "crash")
    assert reason_of(clients.echo, clients.new(fleet, PATIENCE, policy=FAST)) is Reason.OUTAGE


@pytest.mark.parametrize("protocol", V2)
def test_the_policy_in_the_native_client(native, fleet, protocol):
    target = urls(fleet, http=protocol == "v2-http")
    client = native(target, protocol, policy=BRIEF)
    for each in fleet:
        each.slow(0.2)
    assert client.infer("echo", X, timeout=PATIENCE), "a call's own comes first"
    harm(fleet, "freeze")
    assert reason_of(client.infer, "echo", X) is Reason.DEADLINE
    assert [each.reason for each in client.map("echo", [X], errors="return")] == [Reason.DEADLINE]
    harm(fleet, "crash")
    assert reason_of(native(target, protocol, policy=FAST).infer, "echo", X) is Reason.OUTAGE


def test_the_policy_in_the_transports(http, fleet):
    harm(fleet, "freeze")
    assert reason_of(http(fleet.http_url, policy=BRIEF).post, INFER, json=BODY) is Reason.DEADLINE
    harm(fleet, "crash")
    assert reason_of(http(fleet.http_url, policy=FAST).post, INFER, json=BODY) is Reason.OUTAGE


def test_on_a_stream_the_policys_timeout_is_for_each_request(fleet):
    errors = queue.SimpleQueue()
    with Clients("grpc") as clients:
        client = clients.new(fleet, policy=BRIEF)
        client.start_stream(lambda result, error: errors.put(error))
        harm(fleet, "freeze")
        for _ in range(2):
            client.async_stream_infer("echo", clients.inputs(**X))
            assert errors.get(timeout=PATIENCE).reason is Reason.DEADLINE
        client.stop_stream(cancel_requests=True)


def test_a_health_check_without_a_timeout_ends(clients, fleet, monkeypatch):
    monkeypatch.setattr(health_check, "TIMEOUT", 0.1)
    harm(fleet, "freeze")
    assert reason_of(clients.new(fleet).is_server_ready) is Reason.DEADLINE
    with Client(fleet.url) as client:
        assert client.is_ready() is False


def test_failover_in_the_drop_ins(clients, fleet):
    client = clients.new(Failover(*urls(fleet, http=clients.is_http)))
    for replica in fleet:
        for _ in range(5):
            clients.echo(client)
        replica.crash()
    assert [each.executions for each in fleet] == [5, 5, 5]


@pytest.mark.parametrize("protocol", V2)
@pytest.mark.parametrize("form", ["{}", "lb://{}"])
def test_failover_in_the_native_client_and_the_attempts_of_its_result(native, fleet, monkeypatch, protocol, form):
    # This leaves no tokens for routine probes, one of which could find the crash before the call does.
    monkeypatch.setattr(probing, "RESERVE", probing.BURST)
    first, second, _ = urls(fleet, http=protocol == "v2-http")
    client = native(Failover(form.format(first), form.format(second)), protocol, policy=Policy(hedging=False))
    assert [(each.replica, each.kind) for each in client.infer("echo", X).attempts] == [(first, "first")]
    fleet[0].crash()
    *failures, last = client.infer("echo", X).attempts
    assert {each.replica for each in failures} == {first} and Outcome.SUCCESS not in {each.outcome for each in failures}
    assert (last.replica, last.kind, last.outcome) == (second, "retry", Outcome.SUCCESS)
    assert client.is_ready("echo") and [each.address for each in client.replicas()] == [first, second]


@pytest.mark.once
def test_a_frozen_primary_with_one_address(fleet):
    with contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(Client(Failover(*map(form.format, urls(fleet, http=protocol == "v2-http"))), protocol))
            for form in ("{}", "lb://{}")
            for protocol in V2
        ]
        assert all(client.infer("echo", X) for client in clients * 3)
        fleet[0].freeze()
        threads = stack.enter_context(ThreadPoolExecutor(len(clients)))
        answerers = threads.map(lambda client: client.infer("echo", X, timeout=PATIENCE).replica, clients)
        assert list(answerers) == [fleet[1].address, fleet[1].http_address] * 2


def test_each_target_of_a_failover_is_sent_its_own_name(http_callers, fleet, monkeypatch, sdk):
    real = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *args, **more: real("127.0.0.1", *args, **more))
    names = [each.http_address.replace("127.0.0.1", f"{name}.test") for each, name in zip(fleet, "abc", strict=True)]
    call = http_callers.new(Failover(*names))
    call("echo", X)
    fleet[0].crash()
    call("echo", X)
    called = [each.attributes["url.full"] for each in sdk.started if "url.full" in each.attributes]
    assert (called[0], called[-1]) == tuple(f"http://{name}{INFER}" for name in names[:2])


def test_failover_and_affinity_in_the_transports(http, fleet):
    *primaries, standby = urls(fleet, http=True)
    client = http(Failover(primaries, standby), policy=Policy(hedging=False))
    response = client.post(INFER, json=BODY, extensions={"affinity": "user-17"})
    assert response.extensions["replica"] == min(primaries, key=lambda each: _score(b"user-17", each))
    harm(list(fleet)[:2], "crash")
    for response in (client.post(INFER, json=BODY), client.get("/elsewhere")):
        assert response.extensions["replica"] == response.extensions["attempts"][-1].replica == standby


def test_failover_in_openais_sdk():
    with Fleet(2, language_models={"echo": lambda prompt: prompt}) as fleet:
        fleet[0].crash()
        with OpenAI(base_url=Failover(*(f"{each.http_address}/v1" for each in fleet)), api_key="none") as client:
            chunks = client.chat.completions.create(
                model="echo", messages=[{"role": "user", "content": "hi"}], stream=True
            )
            assert chunks.response.extensions["replica"] == fleet[1].http_address
            assert "".join(each.choices[0].delta.content or "" for each in chunks) == "hi"


@pytest.mark.parametrize(
    ("targets", "kind", "words"),
    [
        (("a:1",), TypeError, "standby"),
        (("a:1", 7), TypeError, "not this int"),
        (("a:1", ""), ValueError, "names no address"),
        (("https://a:1", "http://b:1"), ValueError, "while TLS is on"),
        (("a:1/x", "b:1/y"), ValueError, "same base path"),
    ],
)
def test_a_bad_failover(targets, kind, words):
    with pytest.raises(kind, match=words):
        Client(Failover(*targets), "v2-http")


def test_a_client_with_a_failover_pickles(fleet):
    target = Failover(Failover(fleet[0].address, [fleet[1].address]), fleet[2].address)
    with Client(target) as client, pickle.loads(pickle.dumps(client)) as copy:
        assert [each.address for each in copy.replicas()] == urls(fleet, http=False)


class PassOn(grpc.UnaryUnaryClientInterceptor):
    def intercept_unary_unary(self, continuation, details, request):
        return continuation(details, request)


@pytest.mark.parametrize("verbose", [False, True])
def test_affinity_in_the_drop_ins(clients, fleet, verbose):
    client = clients.new(fleet, verbose=verbose, policy=Policy(hedging=False))
    if verbose and clients.kind == "grpc":
        client._client_stub = service_pb2_grpc.GRPCInferenceServiceStub(
            grpc.intercept_channel(client._channel, PassOn())
        )
    addresses = urls(fleet, http=clients.is_http)
    home = fleet[addresses.index(min(addresses, key=lambda each: _score(b"17", each)))]
    for _ in range(3):  # too few for a slow one to have been compared with the others
        clients.echo(client, affinity=17)
    assert home.executions == 3
    with pytest.raises(TypeError, match="affinity must be"):
        clients.echo(client, affinity=1.5)


def test_a_prediction_is_still_a_plain_value():
    of_0_1_0 = b"\x80\x02cresilient_infer._native.prediction\nPrediction\n)\x81]C\x011ab."
    made = Prediction(b"1")
    assert pickle.loads(of_0_1_0) == pickle.loads(pickle.dumps(made)) == made
    assert (made.replica, made.attempts, made.headers, made.id, made.parameters) == ("", (), {}, "", {})
    with pytest.raises(AttributeError):
        made.content = b"2"
    assert len({made, Prediction(b"1")}) == 1
