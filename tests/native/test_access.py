"""Headers, keys, TLS, and what is passed on to httpx and gRPC."""

import contextlib
import itertools
import shutil
import socket
import socketserver
import threading

import h2.config
import h2.connection
import h2.events
import httpx
import pytest

from resilient_infer import InferenceError, Policy, Reason, Tls
from resilient_infer._protocols.messages import PredictionResponse

from ..support.certificates import Authority, tls_front
from ..support.waiting import PATIENCE
from .wire import CHUNKED, LAST_CHUNK, chunk, raw_grpc, raw_http, refusing, response

X = {"X": [7]}


@pytest.fixture(params=["torchserve-http", "torchserve-grpc"])
def recorders(request):
    """Makes TorchServes that lose their first prediction, which brings a probe. Each keeps methods and headers."""

    def over_http(seen):
        def answer(request):
            seen.append(("ping" if request.path == "/ping" else "predict", request.headers))
            return request.hang_up() if is_first_prediction(seen) else response()

        return stack.enter_context(raw_http(answer, pings=True))[0]

    def over_grpc(seen):
        def answer(method, context):
            seen.append((method, dict(context.invocation_metadata())))
            if is_first_prediction(seen):
                context.cancel()
            return [PredictionResponse().SerializeToString()]

        methods = {"Ping": lambda _, context: answer("ping", context)}
        return stack.enter_context(raw_grpc(Predictions=lambda _, context: answer("predict", context), **methods))

    def is_first_prediction(seen):
        return seen[-1][0] == "predict" and [method for method, _ in seen].count("predict") == 1

    def new():
        seen = []
        return (over_grpc if request.param.endswith("grpc") else over_http)(seen), seen

    new.protocol = request.param
    with contextlib.ExitStack() as stack:
        yield new


def test_a_function_gives_headers_for_each_attempt_and_probe(native, recorders):
    (address, seen), tokens = recorders(), itertools.count()
    client = native(address, recorders.protocol, headers=lambda: {"X-Token": str(next(tokens)), "X-Who": "client"})
    client.predict("m", b"", headers={"x-who": "call"}, timeout=PATIENCE)
    first, second = (headers for method, headers in seen if method == "predict")
    assert first["x-token"] != second["x-token"]
    assert first["x-who"] == second["x-who"] == "call"
    assert ("ping", "client") in [(method, headers["x-who"]) for method, headers in seen]


def test_an_error_of_that_function_reaches_the_caller(native, recorders):
    address, seen = recorders()
    with pytest.raises(ZeroDivisionError):
        native(address, recorders.protocol, headers=lambda: 1 / 0).predict("m", b"")
    assert not seen


def test_calls_and_probes_carry_the_key_of_their_replica(native, recorders):
    (one, to_one), (other, to_other), (keyless, to_keyless) = recorders(), recorders(), recorders()
    client = native([one, other, keyless], recorders.protocol, replica_keys={one: "1", other: "2"})
    while not all({"ping", "predict"} <= {method for method, _ in seen} for seen in (to_one, to_other)):
        with contextlib.suppress(InferenceError):  # it may be lost twice
            client.predict("m", b"", timeout=PATIENCE)
    for seen, key in ((to_one, "Bearer 1"), (to_other, "Bearer 2")):
        assert {headers["authorization"] for _, headers in seen} == {key}
    assert not to_keyless


def test_a_refused_token_is_not_mistaken_for_a_server_that_is_not_ready(native):
    with raw_http(lambda _: response(401), pings=True) as (address, _), pytest.raises(InferenceError, match="401"):
        native(address, "v2-http").is_ready()


def test_a_missing_key_is_named(native, recorders):
    address, _ = recorders()
    with pytest.raises(InferenceError, match=f"no key for {address}"):
        native(address, recorders.protocol, replica_keys={}, policy=Policy(max_wait=0)).predict("m", b"")


@pytest.mark.parametrize("protocol", ["v2-grpc", "v2-http"])
def test_mutual_tls_with_files_that_are_replaced(native, fleet, tmp_path, protocol):
    ours, theirs = Authority(tmp_path, "ours"), Authority(tmp_path, "theirs")
    certificate, key = theirs.issue("client")
    tls = Tls(ca=ours.path, certificate=certificate, key=key, server_name="models.test")
    upstream, alpn = (fleet[0].address, "h2") if protocol == "v2-grpc" else (fleet[0].http_address, "http/1.1")
    with tls_front(upstream, ours.issue("models.test"), client_authority=ours.path, alpn=alpn) as port:
        address = f"127.0.0.1:{port}"
        with pytest.raises(InferenceError, match=r"(?i)certificate") as caught:
            native(address, protocol, tls=Tls(ca=theirs.path, server_name="models.test")).infer("echo", X)
        assert caught.value.reason is Reason.CALLER_ERROR
        client = native(address, protocol, tls=tls)
        with pytest.raises(InferenceError, match=r"(?i)certificate|alert") as caught:
            client.infer("echo", X, timeout=10)
        assert caught.value.reason is Reason.CALLER_ERROR
        for source, replaced in zip(ours.issue("renewed"), (certificate, key), strict=True):
            shutil.copy(source, replaced)
        assert client.infer("echo", X, timeout=PATIENCE)["X"] == 7


def test_channel_options_reach_grpc(native, fleet):
    client = native(fleet.url, channel_options={"grpc.max_send_message_length": 10})
    with pytest.raises(InferenceError, match="larger than max"):
        client.infer("echo", X)


def test_an_auth_flow_may_answer_a_challenge(native):
    def answer(request):
        challenge = response(401, WWW_Authenticate='Digest realm="r", nonce="n", qop="auth"')
        return response(200, request.body) if "authorization" in request.headers else challenge

    with raw_http(answer) as (address, requests):
        assert native(address, "kserve-v1", auth=httpx.DigestAuth("user", "word")).predict("m", [1]).json() == [1]
        native(address, "kserve-v1", auth=("user", "word")).predict("m", [1])
    assert [request.headers.get("authorization", "")[:6] for request in requests] == ["", "Digest", "Basic "]


@pytest.mark.parametrize("is_at_replica", [False, True])
def test_an_auth_flow_may_fetch_a_token_before_a_stream(native, is_at_replica):
    class Fetching(httpx.Auth):
        def auth_flow(self, request):
            reply = yield httpx.Request("GET", f"http://{address if is_at_replica else issuer}/token")
            request.headers["authorization"] = reply.text
            yield request

    def answer(request):
        if request.path == "/token":
            return response(200, b"secret")
        return CHUNKED + chunk(request.headers["authorization"].encode()) + chunk(b"2") + LAST_CHUNK

    with raw_http(answer) as (address, _), raw_http(answer) as (issuer, _):
        stream = native(address, "torchserve-http", auth=Fetching()).stream("m", b"", timeout=PATIENCE)
        assert [item.content for item in stream] == [b"secret", b"2"]


@pytest.mark.parametrize(("needs_body", "items"), [(False, [b"2", b"2"]), (True, [b"22"])])
def test_a_stream_that_an_auth_flow_rejects_is_not_delivered(native, needs_body, items):
    class Choosy(httpx.Auth):
        requires_response_body = needs_body

        def auth_flow(self, request):
            if "x-signed" not in (yield request).headers:
                yield request

    def answer(request):
        return CHUNKED + chunk(b"%d" % len(requests)) * 2 + LAST_CHUNK

    with raw_http(answer) as (address, requests):
        stream = native(address, "torchserve-http", auth=Choosy()).stream("m", b"", timeout=PATIENCE)
        assert [item.content for item in stream] == items


def test_a_source_of_tokens_that_is_down_is_not_held_against_the_replica(native):
    class Fetching(httpx.Auth):
        def auth_flow(self, request):
            yield httpx.Request("GET", f"http://{down}/token")

    with raw_http(lambda _: response()) as (address, _), refusing() as down:
        client = native(address, "kserve-v1", auth=Fetching())
        with pytest.raises(httpx.ConnectError):
            client.predict("m", {})
        assert client.replicas()[0].state == "up"


def test_a_proxy_is_left_to_resolve_the_name(native):
    def answer(request):
        return response(407 if request.method == "CONNECT" else 200, b"{}")

    with raw_http(answer) as (address, requests):
        native("models.invalid:8080", "kserve-v1", proxy=f"http://{address}").predict("m", {})
        with pytest.raises(InferenceError, match=r"\[407\] the proxy refused"):
            native("https://models.invalid", "kserve-v1", proxy=f"http://{address}").predict("m", {})
    assert [request.path for request in requests] == [
        "http://models.invalid:8080/v1/models/m:predict",
        "models.invalid:443",
    ]


def test_proxies_of_the_environment_are_not_used(native, monkeypatch):
    with raw_http(lambda _: response()) as (address, requests), refusing() as down:
        monkeypatch.setenv("HTTP_PROXY", f"http://{down}")
        native(address, "kserve-v1", auth=("user", "word")).predict("m", {})
    assert len(requests) == 1


def test_http2(native, tmp_path):
    def serve(sock):
        connection = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        connection.initiate_connection()
        with sock, contextlib.suppress(OSError):
            while data := sock.recv(1 << 16):
                for event in connection.receive_data(data):
                    if isinstance(event, h2.events.StreamEnded):
                        connection.send_headers(event.stream_id, [(":status", "200")])
                        connection.send_data(event.stream_id, b"data: over h2\n\n", end_stream=True)
                sock.sendall(connection.data_to_send())

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=serve, args=(listener.accept()[0],)).start()

    authority = Authority(tmp_path, "ours")
    certificate, key = authority.issue("client")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (accepting := threading.Thread(target=accept)).start()
        plain = f"127.0.0.1:{listener.getsockname()[1]}"
        try:
            with tls_front(plain, authority.issue("127.0.0.1"), client_authority=authority.path, alpn="h2") as port:
                tls = Tls(ca=authority.path, certificate=certificate, key=key)
                client = native(f"127.0.0.1:{port}", "v2-http", tls=tls, http2=True)
                assert client.predict("m", {}, timeout=PATIENCE).content == b"data: over h2\n\n"
                assert [item.content for item in client.stream("m", {}, timeout=PATIENCE)] == [b"over h2"]
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            accepting.join()


@pytest.fixture
def guarded(fleet, tmp_path):
    """An address that wants a client certificate and refuses without an alert, and the authority of both sides."""
    authority = Authority(tmp_path, "ours")
    certificate = authority.issue("models.test")
    with tls_front(fleet[0].http_address, certificate, client_authority=authority.path, alpn="http/1.1") as port:
        yield f"127.0.0.1:{port}", authority


@pytest.mark.parametrize("method", ["infer", "predict", "large predict", "stream", "is_ready"])
@pytest.mark.parametrize(
    ("name", "words"), [("other.test", "Hostname mismatch"), ("models.test", "refused the TLS connection|ALERT")]
)
def test_over_http_a_refusal_by_either_side_is_explained_at_once(native, guarded, method, name, words):
    address, authority = guarded
    client = native(address, "v2-http", tls=Tls(ca=authority.path, server_name=name))
    calls = {
        "infer": lambda: client.infer("echo", X),
        "predict": lambda: client.predict("echo", X, idempotent=False),
        "large predict": lambda: client.predict("echo", bytes(8 << 20)),
        "stream": lambda: list(client.stream("echo", X)),
        "is_ready": client.is_ready,
    }
    with pytest.raises(InferenceError, match=words) as caught:
        calls[method]()
    assert (caught.value.reason, len(caught.value.attempts)) == (Reason.CALLER_ERROR, 1)


def test_tls_to_a_port_that_answers_in_plain_http_is_an_error_at_once(native):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                while self.request.recv(1 << 16):
                    self.request.sendall(response(400))

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        (serving := threading.Thread(target=server.handle_request)).start()
        with pytest.raises(InferenceError, match=r"WRONG_VERSION|RECORD_LAYER") as caught:
            native(f"https://127.0.0.1:{server.server_address[1]}", "kserve-v1").predict("m", {})
        serving.join()
    assert caught.value.reason is Reason.CALLER_ERROR


def test_the_name_of_a_binary_header_may_be_in_any_case(native, fleet):
    assert native(fleet.url).infer("echo", X, headers={"Trace-Bin": b"\0\n"})["X"] == 7
