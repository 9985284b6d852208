"""Which requests are sent again, where they go, and what the caller gets when no replica answers."""

import gzip
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from resilient_infer import Policy, Reason, Tls, Transport

from ..support.certificates import Authority, tls_front
from ..support.raw_http import raw_http
from ..support.waiting import PATIENCE, wait_until
from .test_like_httpx import PREDICT, PROBES

INFERENCES = [
    ("POST", PREDICT, {}),
    ("POST", "/serving/v1/models/m:explain", {}),
    ("POST", "/v2/models/m/versions/2/infer", {}),
    ("POST", "/v2/models/m/generate_stream", {}),
    ("PUT", "/predictions/m/1.0", {}),
    ("POST", "/openai/v1/chat/completions", {"model": "m", "messages": []}),
    ("POST", "/v1/completions", {"model": "m", "prompt": ""}),
    ("POST", "/v1/embeddings", {"model": "m", "input": ""}),
]
READS = [("GET", "/anything", None), ("HEAD", "/anything", None), ("GET", "/v2/models/m", None)]
OTHERS = [
    ("POST", "/anything", {}),
    ("DELETE", "/v1/models/m", None),
    ("POST", "/v2/repository/models/m/load", {}),
    ("POST", "/v1/predictions/7/cancel", {}),
    ("POST", "/tasks/completions", {"task": 7}),
    ("POST", "/v1/responses", {"model": "m", "input": ""}),
    ("POST", "/v2/models/m/infer", {"parameters": {"sequence_id": 7}}),
]


class Faulty:
    """The first requests meet the faults, and later ones are answered."""

    def __init__(self, *faults):
        self.faults, self.bodies, self.probes = list(faults), [], []

    def __call__(self, exchange):
        if exchange.command == "GET" and exchange.path.endswith((*PROBES, "/ready")):
            self.probes.append((exchange.headers["Host"], exchange.path))
            exchange.reply(200, {})
            return
        self.bodies.append(exchange.read())
        (self.faults.pop(0) if self.faults else lambda each: each.reply(200, b"answer"))(exchange)


def cut(exchange):
    exchange.cut()


def cut_in_the_body(exchange):
    exchange.head(200, {"Content-Length": 6})
    exchange.wfile.write(b"ans")
    exchange.cut()


def replying(status, body=b""):
    return lambda exchange: exchange.reply(status, body)


@pytest.mark.parametrize("is_idempotent", [True, False])
@pytest.mark.parametrize(("method", "path", "body"), INFERENCES + READS)
def test_inferences_and_reads_follow_the_policy(http, method, path, body, is_idempotent):
    policy = Policy(idempotent=is_idempotent) if body is None else Policy(models={"m": {"idempotent": is_idempotent}})
    with raw_http(server := Faulty(cut), 2) as target:
        client = http(target, policy=policy)
        if is_idempotent:
            assert client.request(method, path, json=body).status_code == 200
        else:
            with pytest.raises(httpx.RemoteProtocolError) as caught:
                client.request(method, path, json=body)
            assert caught.value.__cause__.reason is Reason.NOT_IDEMPOTENT
    assert len(server.bodies) == 1 + is_idempotent


@pytest.mark.parametrize(("method", "path", "body"), INFERENCES)
def test_an_answer_that_is_cut_short_is_asked_for_again(http, method, path, body):
    with raw_http(Faulty(cut_in_the_body), 2) as target:
        assert http(target).request(method, path, json=body).content == b"answer"


@pytest.mark.parametrize(("method", "path", "body"), OTHERS)
def test_anything_else_is_never_resent_once_it_has_been_sent(http, method, path, body):
    with raw_http(server := Faulty(cut, replying(503), replying(429)), 3) as target:
        client = http(target)
        with pytest.raises(httpx.RemoteProtocolError):
            client.request(method, path, json=body)
        assert [client.request(method, path, json=body).status_code for _ in range(2)] == [503, 429]
    assert len(server.bodies) == 3


def test_what_was_not_sent_goes_elsewhere_even_if_it_can_be_read_only_once(http):
    with socket.socket() as down, raw_http(server := Faulty()) as address:
        down.bind(("127.0.0.1", 0))
        client = http(f"{address},127.0.0.1:{down.getsockname()[1]}")
        assert [client.post("/x", content=iter([b"a", b"b"])).content for _ in range(4)] == [b"answer"] * 4
        assert sorted(each.state for each in client.transport.replicas()) == ["out", "up"]
    assert server.bodies == [b"ab"] * 4


def test_a_body_that_has_been_read_is_not_resent_even_with_proof_that_it_did_not_run(http):
    missing = replying(404, {"code": 404, "type": "ModelNotFoundException", "message": "Model not found: m"})
    with raw_http(server := Faulty(missing, missing), 2) as target:
        assert http(target).post("/predictions/m", content=iter([b"a"])).status_code == 404
        assert http(target, base_url="http://other").post("/predictions/m", files={"data": b"a"}).status_code == 200
    assert server.bodies[0] == b"a"
    assert server.bodies[1] == server.bodies[2]


def test_a_compressed_v2_request_may_be_a_step_of_a_sequence_and_is_not_resent(http):
    server, body = Faulty(cut), gzip.compress(b'{"parameters": {"sequence_id": 7}}')
    with raw_http(server, 2) as target, pytest.raises(httpx.RemoteProtocolError):
        http(target).post("/v2/models/m/infer", content=body, headers={"Content-Encoding": "gzip"})
    assert server.bodies == [body]


def test_a_503_from_an_unknown_route_is_not_waited_out(http):
    with raw_http(server := Faulty(*[replying(503)] * 9)) as target:
        assert http(target).get("/anything").status_code == 503
    assert len(server.bodies) == Policy().max_attempts


def test_the_last_error_reply_is_returned(http):
    with raw_http(Faulty(replying(500, b"first"), replying(500, b"second")), 2) as target:
        response = http(target).post(PREDICT, json={})
    assert (response.status_code, response.content) == (500, b"second")


def test_an_error_reply_outweighs_a_replica_that_cannot_be_reached(http):
    with socket.socket() as down, raw_http(Faulty(*[replying(503, b"later")] * 50)) as address:
        down.bind(("127.0.0.1", 0))
        client = http(f"{address},127.0.0.1:{down.getsockname()[1]}", policy=Policy(max_wait=0.05))
        assert {client.post(f"/v1/models/m{each}:predict", json={}).content for each in range(4)} == {b"later"}


def test_a_health_route_that_says_no_is_not_waited_for(http):
    no = {"error": "Model with name m is not ready."}
    with raw_http(replying(503, no), 2) as target:
        client = http(target, timeout=None)
        for path in ("/v2/models/m/ready", "/v1/models/m", "/v2/health/ready", "/health"):
            assert client.get(path).json() == no


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (404, {"error": {"message": "The model `m` does not exist.", "type": "NotFoundError", "code": 404}}),
        (400, {"detail": "Unknown model: m"}),
        (503, {"error": {"message": "Loading model", "type": "unavailable_error", "code": 503}}),
    ],
)
def test_health_is_by_the_model_that_the_body_names(http, status, error):
    with raw_http(Faulty(replying(status, error)), 2) as target:
        client = http(target)
        assert client.post("/v1/chat/completions", json={"model": "m", "messages": []}).status_code == 200
        assert sorted((each.state, *each.models_out) for each in client.transport.replicas()) == [("up",), ("up", "m")]


def test_probes_have_the_host_and_the_prefix_of_the_request(http):
    with raw_http(server := Faulty(cut), 2) as target:
        http(target, base_url="http://Iris.example/team").post(PREDICT, json={})
    assert {(host, path.partition("/v1/")[0]) for host, path in server.probes} == {("iris.example", "/team")}


def test_the_wait_for_a_slot_ends_with_the_pool_timeout_and_closing_ends_a_request(http):
    with raw_http(server := Faulty(lambda each: each.is_closed_within())) as target, ThreadPoolExecutor() as pool:
        client = http(target, policy=Policy(max_in_flight=1))
        _, path, body = INFERENCES[-2]
        first = pool.submit(client.post, path, json=body)
        wait_until(lambda: server.bodies, "the first request has arrived")
        with pytest.raises(httpx.PoolTimeout):
            client.post(path, json=body, timeout=httpx.Timeout(PATIENCE, pool=0.05))
        client.transport.close()
        assert isinstance(first.exception(), httpx.ReadError)


def test_a_slow_reader_holds_the_server_back_and_meets_no_timeout(http):
    is_held = threading.Event()

    def flood(exchange):
        exchange.head(200, {"Connection": "close"})
        exchange.connection.settimeout(1.5)
        try:
            for _ in range(4000):
                exchange.connection.send(bytes(1 << 16))
        except TimeoutError:
            is_held.set()

    with raw_http(Faulty(flood)) as target, http(target, timeout=1).stream("GET", "/file") as response:
        assert is_held.wait(PATIENCE)
        assert sum(map(len, response.iter_raw())) > 1 << 20


def test_https_in_the_request_or_the_target_turns_tls_on(http, tmp_path):
    authority = Authority(tmp_path, "authority")
    certificate, key = authority.issue("client")
    with (
        raw_http(server := Faulty()) as address,
        tls_front(address, authority.issue("127.0.0.1"), client_authority=authority.path, alpn="http/1.1") as port,
    ):
        client = http(f"127.0.0.1:{port}", tls=Tls(ca=authority.path, certificate=certificate, key=key))
        assert client.post("/x", content=iter([b"a", bytes(1 << 20)])).content == b"answer"
        with pytest.raises(httpx.ConnectError, match="certificate verify failed"):
            http(f"127.0.0.1:{port}", base_url="https://service").get("/x")
        with pytest.raises(httpx.UnsupportedProtocol, match="target has http://"):
            http(f"http://{address}", base_url="https://service").get("/x")
    assert len(server.bodies) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "a:b"}, "port"),
        ({"policy": {}}, "policy must"),
        ({"tls": "ca.pem"}, "tls must"),
        ({"proxy": 7}, "proxy"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Transport(**{"target": "127.0.0.1:1", **arguments})
