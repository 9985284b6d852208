"""What every HTTP client writes, and what it makes of replies and connections that real servers give only by chance."""

import asyncio
import contextlib
import gzip
import json
import os
import socket
import socketserver
import ssl
import struct
import threading
import zlib

import h2.config
import h2.connection
import h2.errors
import h2.events
import httpx
import pytest
import uvloop

from resilient_infer import InferenceError, Outcome, Policy, Reason, Resolver

from ..native.wire import CHUNKED, LAST_CHUNK, chunk, response
from ..support.certificates import Authority
from ..support.http_callers import ONCE, HttpCallers, megabytes
from ..support.waiting import PATIENCE

METADATA = b'{"name": "triton"}'
STALE = response(408, Connection="close")


def answer_of(number=1, padding=0, **headers):
    output = {"name": "Y", "datatype": "INT32", "shape": [1], "data": [number]}
    return response(200, json.dumps({"outputs": [output]}).encode() + b" " * padding, **headers)


class Request:
    """Its head has been read, and its body has not."""

    def __init__(self, sock, file, line):
        self.method, self.path, _ = line.decode().split()
        pairs = [each.decode().partition(":") for each in iter(lambda: file.readline().strip(), b"")]
        self.headers = [(name.lower(), value.strip()) for name, _, value in pairs]
        self.socket, self.send, self._file = sock, sock.sendall, file

    def values(self, name):
        return [value for given, value in self.headers if given == name]

    def read(self):
        return self._file.read(int(self.values("content-length")[0]))

    def reset(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        raise ConnectionResetError


class Server(socketserver.ThreadingTCPServer):
    """Gives each POST to `answer`, which sends what it likes, and answers anything else as Triton's metadata."""

    metadata = response(200, METADATA)

    def __init__(self, answer, tls=None, host="127.0.0.1"):
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), None)
        self.address = f"{f'[{host}]' if ':' in host else host}:{self.server_address[1]}"
        self.answer, self.tls, self.requests, self._sockets = answer, tls, [], []
        self.is_ending = threading.Event()

    @property
    def posts(self):
        return [each for each in self.requests if each.method == "POST"]

    def finish_request(self, sock, peer):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError), self.tls.wrap_socket(sock, server_side=True) if self.tls else sock as sock:
            self._sockets.append(sock)
            self.converse(sock)

    def converse(self, sock):
        with sock.makefile("rb") as file:
            while line := file.readline():
                self.requests.append(request := Request(sock, file, line))
                if request.method == "POST":
                    self.answer(request)
                else:
                    request.send(self.metadata)

    def __enter__(self):
        self._thread = threading.Thread(target=self.serve_forever, args=(0.01,))
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self.is_ending.set()
        self.shutdown()
        self._thread.join()
        for each in self._sockets:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(each, socket.SHUT_RDWR)
        self.server_close()


def saying(*replies):
    """Each in turn, and the last from then on."""
    left = list(replies)

    def answer(request):
        request.read()
        request.send(left.pop(0) if len(left) > 1 else left[0])

    return answer


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    made = Authority(tmp_path_factory.mktemp("authority"), "ours")
    made.identities = {name: made.issue(name) for name in ("127.0.0.1", "models.test")}
    return made


def serving_tls(authority, name="127.0.0.1"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*authority.identities[name])
    return context


@pytest.fixture(params=["plain", "tls"])
def security(request, authority):
    """For the server, and for the client."""
    return (serving_tls(authority), authority.path) if request.param == "tls" else (None, None)


def failure_of(infer, inputs=None):
    with pytest.raises(InferenceError) as caught:
        infer("m", inputs or {})
    return caught.value


# Headers


def test_every_request_names_its_agent_unless_the_caller_does(http_callers):
    with Server(saying(response(502), answer_of())) as server:
        infer = http_callers.new(server.address)
        infer("m", {})
        assert "GET" in {each.method for each in server.requests}  # the loss has brought a probe
        assert {tuple(each.values("user-agent")) for each in server.requests} == {("resilient-infer",)}
        infer("m", {}, headers={"user-AGENT": "mine/1"})
    assert server.posts[-1].values("user-agent") == ["mine/1"]


@pytest.mark.parametrize(
    ("has_tls", "name", "host"),
    [
        (False, "models.test:80", "models.test"),
        (True, "models.test:443", "models.test"),
        (False, "models.test:443", "models.test:443"),
        (True, "models.test:80", "models.test:80"),
        (False, "models.test:8080", "models.test:8080"),
        (False, "models.test", "models.test"),
        (False, "[::80]:80", "[::80]"),
        (False, "[::80]", "[::80]"),
    ],
)
def test_the_host_header_leaves_out_only_the_port_that_goes_without_saying(
    http_callers, authority, has_tls, name, host
):
    class Named(Resolver):
        authority = name

        def resolve(self):
            return [server.address]

    with Server(saying(answer_of()), serving_tls(authority, "models.test") if has_tls else None) as server:
        http_callers.new(Named(), authority.path if has_tls else None)("m", {})
    if http_callers.kind == "http":  # its stock client drops both ports, whatever the scheme
        host = host.removesuffix(":80").removesuffix(":443")
    assert {tuple(each.values("host")) for each in server.requests} == {(host,)}


@pytest.mark.parametrize("kind", ["http", "http.aio"])
@pytest.mark.parametrize(("host", "name"), [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "localhost"), ("::1", "[::1]")])
def test_the_host_header_is_stocks(kind, host, name):
    try:
        server = Server(saying(answer_of()), host=host)
    except OSError:
        pytest.skip("the machine has no IPv6")
    with server, HttpCallers(kind) as callers:
        url = f"{name}:{server.server_address[1]}"
        for infer in (callers.stock(url), callers.new(url)):
            infer("m", {})
            infer("m", {}, headers={"Host": "given"})
    stocks, *rest = [each.values("host") for each in server.posts]
    assert rest == [["given"], [url], ["given"]]
    assert stocks in ([url], [url.replace("[::1]", "::1")])  # old releases of geventhttpclient drop the brackets


def test_a_folded_header_is_one_header(http_callers):
    with Server(saying(answer_of(7, X_Long="a\r\n\tContent-Length: 1\r\n  b"))) as server:
        assert http_callers.new(server.address, policy=ONCE)("m", {})("Y") == 7


def test_a_large_reply_is_whole_though_the_server_closes_at_once(http_callers, security):
    def answer(request):
        request.read()
        request.send(answer_of(7, Connection="close", padding=1 << 20))
        raise ConnectionAbortedError

    with Server(answer, security[0]) as server:
        infer = http_callers.new(server.address, security[1], policy=ONCE)
        assert [infer("m", {})("Y") for _ in range(5)] == [7] * 5


def test_a_slow_reader_gets_all_of_a_stream_whose_server_has_closed(native, authority):
    def answer(request):
        request.read()
        request.send(CHUNKED + chunk(b"x" * 1000) * 400 + LAST_CHUNK)
        raise ConnectionAbortedError

    with Server(answer, serving_tls(authority)) as server:
        client = native(server.address, "torchserve-http", tls=ssl.create_default_context(cafile=authority.path))
        assert [item.content for item in client.stream("m", b"", timeout=PATIENCE)] == [b"x" * 1000] * 400


# Error replies

WORDS = b'{"error": "the shape is wrong"}'
ENCODED = {
    "gzip": ("gzip", gzip.compress(WORDS)),
    "deflate": ("Deflate", zlib.compress(WORDS)),
    "without its checksum": ("gzip", gzip.compress(WORDS)[:-8]),
    "not what it says": ("gzip", WORDS),
}


def test_a_compressed_error_is_read(http_callers):
    for name, (encoding, body) in ENCODED.items():
        with Server(saying(response(400, body, Content_Encoding=encoding))) as server:
            error = failure_of(http_callers.new(server.address))
        assert (error.status(), error.message(), len(server.posts)) == ("400", "the shape is wrong", 1), name


def test_a_compressed_error_is_acted_on(http_callers):
    words = b"""{"error": "Request for unknown model: 'm' has no available versions"}"""
    with Server(saying(response(400, gzip.compress(words), Content_Encoding="gzip"), answer_of(7))) as server:
        assert http_callers.new(server.address)("m", {})("Y") == 7


EARLY = {
    "and stops reading": (response(413, b"too much"), False),
    "and resets": (response(413, b"too much", Connection="close"), True),
    "in a body that the reset ends": (b"HTTP/1.1 413 -\r\n\r\ntoo much", True),
    "in a body that the reset cuts off": (response(413, b"too much, by far")[:-8], True),
}


@pytest.mark.parametrize("how", EARLY)
def test_a_server_refuses_a_request_by_its_head(http_callers, security, how):
    reply, resets = EARLY[how]

    def answer(request):
        request.send(reply)
        return request.reset() if resets else server.is_ending.wait()

    with Server(answer, security[0]) as server:
        server.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)  # so that the client has to wait
        error = failure_of(http_callers.new(server.address, security[1]), megabytes(16))
    assert (error.status(), error.message(), len(server.posts)) == ("413", "too much", 1)


@pytest.mark.parametrize("kind", ["http.aio", "native.aio"])
@pytest.mark.parametrize("how", EARLY)
def test_such_a_refusal_is_heard_on_uvloop_too(kind, security, how, monkeypatch):
    monkeypatch.setattr(asyncio.events, "new_event_loop", uvloop.new_event_loop)
    monkeypatch.setattr(asyncio, "new_event_loop", uvloop.new_event_loop)
    with HttpCallers(kind) as callers:
        test_a_server_refuses_a_request_by_its_head(callers, security, how)


def test_a_server_that_hangs_up_on_a_request_without_a_word_has_lost_it(http_callers, security):
    with Server(Request.reset, security[0]) as server:
        error = failure_of(http_callers.new(server.address, security[1], policy=ONCE), megabytes(16))
    assert ([each.outcome for each in error.attempts], len(server.posts)) == ([Outcome.LOST], 1)


def test_the_rest_of_a_refused_request_is_not_taken_for_the_next(http_callers, security):
    def answer(request):
        is_large = int(request.values("content-length")[0]) > 1 << 20
        request.send(response(413) if is_large else answer_of(7))
        resumed.wait(PATIENCE)
        request.read()

    resumed = threading.Event()
    with Server(answer, security[0]) as server:
        infer = http_callers.new(server.address, security[1], policy=ONCE)
        assert failure_of(infer, megabytes(16)).status() == "413"
        resumed.set()
        assert infer("m", {})("Y") == 7


def test_a_request_that_is_never_read_ends_at_its_deadline(http_callers, security):
    with Server(lambda request: server.is_ending.wait(), security[0]) as server:
        error = failure_of(http_callers.new(server.address, security[1], deadline=0.3), megabytes(16))
    assert error.reason is Reason.DEADLINE


def test_an_interim_reply_does_not_stop_the_request(http_callers, security):
    def answer(request):
        request.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.send(answer_of(request.read().count(0) >> 20))

    with Server(answer, security[0]) as server:
        infer = http_callers.new(server.address, security[1], policy=ONCE)
        assert [infer("m", megabytes(count))("Y") for count in (16, 0, 1)] == [16, 0, 1]
    assert len({each.socket for each in server.posts}) == 1


# What a server says unasked


@pytest.mark.parametrize("closes", [False, True])
def test_a_408_on_an_idle_connection_is_not_the_next_reply(http_callers, security, closes):
    def answer(request):
        request.read()
        request.send(answer_of(len(server.posts)))
        if len(server.posts) == 1 and is_idle.wait(PATIENCE):
            request.send(STALE)
            is_written.set()
            if closes:
                request.socket.shutdown(socket.SHUT_WR)

    is_idle, is_written = threading.Event(), threading.Event()
    with Server(answer, security[0]) as server:
        infer = http_callers.new(server.address, security[1], policy=ONCE)
        assert infer("m", {})("Y") == 1
        is_idle.set()
        assert is_written.wait(PATIENCE)
        assert infer("m", {})("Y") == 2
    assert len(server.posts) == 2


@pytest.mark.parametrize("unasked", [STALE, answer_of(9)], ids=["408", "answer"])
@pytest.mark.parametrize("in_one_write", [True, False])
def test_what_arrives_together_with_a_reply_is_not_the_next(http_callers, security, unasked, in_one_write):
    def answer(request):
        request.read()
        if len(server.posts) > 1:
            return request.send(answer_of(1))
        request.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
        for part in [answer_of(1) + unasked] if in_one_write else [answer_of(1), unasked]:
            request.send(part)
        return request.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)

    with Server(answer, security[0]) as server:
        infer = http_callers.new(server.address, security[1])
        assert [infer("m", {})("Y") for _ in range(3)] == [1, 1, 1]


def test_a_connection_that_the_caller_asked_to_close_is_not_used_again(http_callers):
    with Server(saying(answer_of())) as server:
        infer = http_callers.new(server.address, policy=ONCE)
        for _ in range(2):
            infer("m", {}, headers={"Connection": "close"})
    closing = [each.socket for each in server.requests if each.values("connection")]
    assert len(set(closing)) == len(closing) >= 2


# A request that may have run is not sent again


def run_once_among_two(callers, authority, answer):
    """Returns the error of a call that is not idempotent, which a second replica would be glad to take."""
    with Server(answer, serving_tls(authority)) as one, Server(answer, serving_tls(authority)) as other:
        answer.servers = one, other
        one.metadata = other.metadata = response(200, METADATA, Connection="close")  # the request gets a new socket
        error = failure_of(callers.new(f"{one.address},{other.address}", authority.path, policy=ONCE))
    assert len(one.posts + other.posts) == 1
    return error


def test_an_alert_after_the_request_is_a_lost_connection(http_callers, authority):
    def answer(request):
        request.read()
        # Python has no call to send an alert, so the server's TLS is shown a damaged record, and its answer passed on.
        near, far = socket.socketpair()
        with near, far, socket.socket(fileno=os.dup(request.socket.fileno())) as client:
            os.dup2(near.fileno(), request.socket.fileno())
            far.sendall(b"\x17\x03\x03\x00\x20" + bytes(32))
            with contextlib.suppress(ssl.SSLError):
                request.socket.recv(1)
            client.sendall(far.recv(1024))
        raise ConnectionAbortedError

    assert run_once_among_two(http_callers, authority, answer).reason is Reason.NOT_IDEMPOTENT


def test_a_refusal_of_a_later_connection_does_not_show_that_the_request_was_refused(http_callers, authority):
    def answer(request):
        request.read()
        for server in answer.servers:
            if request in server.posts:  # it restarts, and from now on wants a certificate
                server.tls.load_verify_locations(authority.path)
                server.tls.verify_mode = ssl.CERT_REQUIRED
        request.reset()

    assert run_once_among_two(http_callers, authority, answer).reason is Reason.NOT_IDEMPOTENT


class Twice(httpx.Auth):
    def auth_flow(self, request):
        yield request
        yield httpx.Request(request.method, request.url, content=request.content)


def test_a_request_that_an_auth_flow_has_sent_once_is_not_unsent(native):
    def answer(request):
        request.read()
        server.shutdown()
        server.socket.close()
        request.send(response(401, Connection="close"))

    with Server(answer) as server, pytest.raises(InferenceError) as caught:
        native(server.address, "kserve-v1", auth=Twice(), policy=ONCE).predict("m", {}, timeout=PATIENCE)
    assert [each.outcome for each in caught.value.attempts] == [Outcome.LOST]


def test_an_auth_flow_may_answer_a_challenge_that_comes_before_the_body(native):
    def answer(request):
        if request.values("authorization"):
            return request.send(response(200, b"%d" % len(request.read())))
        request.send(response(401, WWW_Authenticate='Digest realm="r", nonce="n", qop="auth"'))
        return server.is_ending.wait()

    with Server(answer) as server:
        client = native(server.address, "kserve-v1", auth=httpx.DigestAuth("user", "word"), policy=ONCE)
        assert client.predict("m", bytes(16 << 20), timeout=PATIENCE).json() == 16 << 20


class Http2Server(Server):
    """Gives the stream of each POST to `answer`, which may return frames to send in place of the reply."""

    def converse(self, sock):
        connection, posts = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False)), set()
        connection.initiate_connection()
        while data := sock.recv(1 << 16):
            for event in connection.receive_data(data):
                if isinstance(event, h2.events.RequestReceived) and (b":method", b"POST") in event.headers:
                    posts.add(event.stream_id)
                elif isinstance(event, h2.events.StreamEnded):
                    if event.stream_id in posts and (instead := self.answer(event.stream_id)):
                        sock.sendall(connection.data_to_send() + instead)
                        continue
                    connection.send_headers(event.stream_id, [(":status", "200")])
                    connection.send_data(event.stream_id, b"7", end_stream=True)
            sock.sendall(connection.data_to_send())


def goaway(last):
    return struct.pack("!BHBBIII", 0, 8, 7, 0, 0, last, 0)


def rst_stream(stream, code):
    return struct.pack("!BHBBII", 0, 4, 3, 0, stream, code)


@pytest.mark.parametrize(
    ("frame", "is_proof"),
    [
        (lambda stream: goaway(0), True),
        (lambda stream: goaway(max(stream - 2, 0)), True),
        (lambda stream: rst_stream(stream, h2.errors.ErrorCodes.REFUSED_STREAM), True),
        (lambda stream: rst_stream(stream, h2.errors.ErrorCodes.INTERNAL_ERROR), False),
        (lambda stream: rst_stream(stream, h2.errors.ErrorCodes.CANCEL), False),
    ],
    ids=["GOAWAY before any", "GOAWAY before this", "REFUSED_STREAM", "INTERNAL_ERROR", "CANCEL"],
)
def test_over_http2_a_step_is_sent_again_only_if_the_server_says_that_it_did_not_take_it(
    native, authority, frame, is_proof
):
    def answer(stream):
        streams.append(stream)
        return frame(stream) if len(streams) == 2 else None

    streams, tls = [], serving_tls(authority)
    tls.set_alpn_protocols(["h2"])
    with Http2Server(answer, tls) as server:
        trusting = ssl.create_default_context(cafile=authority.path)
        client = native(server.address, "torchserve-http", tls=trusting, http2=True)
        client.predict("m", b"", sequence_id=1, sequence_start=True, timeout=PATIENCE)
        if is_proof:
            assert client.predict("m", b"", sequence_id=1, timeout=PATIENCE).json() == 7
        else:
            with pytest.raises(InferenceError) as caught:
                client.predict("m", b"", sequence_id=1, timeout=PATIENCE)
            assert caught.value.reason is Reason.SEQUENCE_LOST
    assert len(streams) == 2 + is_proof


def test_a_goaway_that_is_cut_short_proves_nothing(native, authority):
    tls = serving_tls(authority)
    tls.set_alpn_protocols(["h2"])
    with Http2Server(lambda stream: struct.pack("!BHBBI", 0, 0, 7, 0, 0), tls) as server:
        trusting = ssl.create_default_context(cafile=authority.path)
        with pytest.raises(InferenceError) as caught:
            native(server.address, "kserve-v1", tls=trusting, http2=True, policy=ONCE).predict("m", {})
    assert caught.value.reason is Reason.NOT_IDEMPOTENT


def test_a_server_that_refuses_every_stream_is_an_outage(native, authority):
    tls = serving_tls(authority)
    tls.set_alpn_protocols(["h2"])
    with Http2Server(lambda stream: goaway(0), tls) as server, pytest.raises(InferenceError) as caught:
        trusting = ssl.create_default_context(cafile=authority.path)
        native(server.address, "kserve-v1", tls=trusting, http2=True, policy=Policy(max_wait=0)).predict("m", {})
    assert {each.outcome for each in caught.value.attempts} == {Outcome.NOT_SENT}
