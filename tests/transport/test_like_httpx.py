"""Each test makes the same request over httpx's own transport and over ours."""

import gzip
import socket
import threading

import httpx
import pytest

from ..support.raw_http import raw_http
from ..support.waiting import PATIENCE

PREDICT = "/v1/models/m:predict"
PATHS = ["/anything", PREDICT, "/predictions/m", "/v2/models/m/generate_stream"]
PROBES = ("/health", "/v1/models", "/ping", "/v2/health/live", "/v2/health/ready", "/v2")


@pytest.fixture
def both(http):
    """`both(handle, act)` is what `act(client)` gives, or the type of its error, which must be the same for both."""

    def outcome(act, client):
        try:
            return act(client)
        except Exception as error:
            return type(error)

    def compare(handle, act, **options):
        with raw_http(lambda each: each.reply(404) if each.path in PROBES else handle(each)) as address:
            theirs = outcome(act, http.stock(address, **options))
            assert outcome(act, http(address, base_url=f"http://{address}", **options)) == theirs
        return theirs

    return compare


def facts(response):
    return response.status_code, response.http_version, response.headers.multi_items(), response.content


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("status", [200, 201, 302, 400, 404, 500])
def test_a_reply_arrives_whole_whatever_its_status(both, path, status):
    content = bytes(range(256)) * 5000

    def handle(exchange):
        exchange.read()
        exchange.reply(status, gzip.compress(content, 0), {"Content-Encoding": "gzip", "X-Name": "café"})

    assert both(handle, lambda client: facts(client.post(path, json={})))[::3] == (status, content)


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 204), ("GET", 304), ("DELETE", 200)])
def test_a_reply_without_a_body(both, method, status):
    assert both(lambda each: each.reply(status), lambda client: facts(client.request(method, "/x")))[0] == status


@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"json": {"a": "é"}, "params": {"q": "a b/?"}, "headers": [("X-Twice", "1"), ("X-Twice", "2")]},
        lambda: {"content": iter([b"a", b"", b"b" * 3_000_000])},
        lambda: {"content": iter([b"ab", b"c"]), "headers": {"Content-Length": "3"}},
        lambda: {"files": {"data": b"abc"}, "headers": {"Content-Type": "multipart/form-data; boundary=b"}},
    ],
)
@pytest.mark.parametrize("path", ["/", "//a%2Fb/", "/ingress/v2/models/a%20b/infer", "/predictions/m"])
def test_the_server_gets_the_same_request(both, path, options):
    def handle(exchange):
        exchange.reply(200, repr((exchange.requestline, sorted(exchange.headers.items()))).encode() + exchange.read())

    assert b"POST /" in both(handle, lambda client: client.post(f"{client.base_url}{path}", **options()).content)


@pytest.mark.parametrize("headers", [{"Content-Length": 4}, None])
def test_a_body_is_delivered_as_it_arrives(both, headers):
    heard = threading.Semaphore(0)

    def handle(exchange):
        exchange.head(200, headers)
        for piece in (b"ab", b"cd"):
            assert heard.acquire(timeout=PATIENCE)
            (exchange.wfile.write if headers else exchange.chunk)(piece)
        headers or exchange.chunk(b"")

    def act(client):
        with client.stream("GET", "/file") as response:
            heard.release()
            first = next(pieces := response.iter_raw())
            heard.release()
            return [first, *pieces]

    assert both(handle, act) == [b"ab", b"cd"]


def test_an_upload_is_sent_as_it_is_made_however_long_that_takes(both):
    heard = threading.Semaphore(0)

    def handle(exchange):
        exchange.reply(200, b"".join(heard.release() or piece for piece in exchange.pieces()))

    def source():
        for piece in (b"a", b"b"):
            yield piece
            assert heard.acquire(timeout=PATIENCE)

    assert both(handle, lambda client: client.post(PREDICT, content=source()).content) == b"ab"


def test_the_error_of_an_uploads_source_is_raised(http):
    def source():
        yield b"a"
        raise FileNotFoundError("mine")

    with raw_http(lambda each: each.reply(404) if each.path in PROBES else each.rfile.read(), 2) as target:
        client = http(target)
        with pytest.raises(FileNotFoundError, match="mine"):
            client.post(PREDICT, content=source())
        with pytest.raises(httpx.LocalProtocolError, match="Content-Length of 5"):
            client.post(PREDICT, content=iter([b"abc"]), headers={"Content-Length": "5"})
        assert {each.state for each in client.transport.replicas()} == {"up"}


def silent(exchange):
    exchange.read()
    exchange.is_closed_within()


def silent_after_a_piece(exchange):
    exchange.read()
    exchange.head()
    exchange.chunk(b"a")
    exchange.is_closed_within()


def cut_after_a_piece(exchange):
    exchange.read()
    exchange.head()
    exchange.chunk(b"a")
    exchange.cut()


def cut(exchange):
    exchange.read()
    exchange.cut()


def not_http(exchange):
    exchange.read()
    exchange.wfile.write(b"SSH-2.0-OpenSSH\r\n\r\n")
    exchange.cut()


@pytest.mark.parametrize("path", PATHS[:3])
@pytest.mark.parametrize(
    ("handle", "error"),
    [
        (silent, httpx.ReadTimeout),
        (silent_after_a_piece, httpx.ReadTimeout),
        (cut, httpx.RemoteProtocolError),
        (cut_after_a_piece, httpx.RemoteProtocolError),
        (not_http, httpx.RemoteProtocolError),
    ],
)
def test_a_failure_raises_the_same_type(both, path, handle, error):
    timeout = httpx.Timeout(PATIENCE, read=0.1 if error is httpx.ReadTimeout else PATIENCE)
    assert both(handle, lambda client: client.post(path, json={}), timeout=timeout) is error


def test_a_server_that_does_not_read_gives_a_write_timeout(both):
    over = threading.Event()
    timeout = httpx.Timeout(PATIENCE, write=0.1)
    try:
        handle, act = lambda each: over.wait(PATIENCE), lambda client: client.post("/x", content=bytes(30 << 20))
        assert both(handle, act, timeout=timeout) is httpx.WriteTimeout
    finally:
        over.set()


def test_a_header_that_would_add_a_line_is_refused(both):
    assert both(silent, lambda client: client.get("/x", headers={"X": "a\r\nY: b"})) is httpx.LocalProtocolError


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize(("backlog", "error"), [(None, httpx.ConnectError), (0, httpx.ConnectTimeout)])
def test_a_server_that_cannot_be_reached(http, backlog, error, method):
    with socket.socket() as port, socket.socket() as filler:
        port.bind(("127.0.0.1", 0))
        if backlog is not None:  # Linux drops further connections to a port whose backlog is full
            port.listen(backlog)
            filler.connect(port.getsockname())
        address, timeout = f"127.0.0.1:{port.getsockname()[1]}", httpx.Timeout(PATIENCE, connect=0.1)
        for client in (http.stock(address, timeout=timeout), http(address, timeout=timeout)):
            with pytest.raises(error) as caught:
                client.request(method, "/x")
            assert caught.value.request.method == method


def test_a_transport_can_be_used_after_it_has_been_closed(both):
    def act(client):
        client.get("/x")
        client.transport.close()
        return client.get("/x").status_code

    assert both(lambda each: each.reply(200), act) == 200
