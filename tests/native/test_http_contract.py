"""The same event on the wire gives the same `Reply`, blocking or on asyncio, and with an auth flow or without."""

import asyncio
import contextlib
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

import pytest

from resilient_infer._core.terms import Route
from resilient_infer._transport.http import HttpTransport
from resilient_infer._transport.http_auth import AuthTransport
from resilient_infer._transport.http_terms import BAD_TLS, BROKEN, NOT_CONNECTED, TIMED_OUT, HttpMessage, HttpSettings

from ..support.certificates import Authority, tls_front
from ..support.native_clients import background_loop
from ..support.waiting import PATIENCE, wait_until
from .wire import CHUNKED, LAST_CHUNK, chunk, raw_http, refusing, response

POST = HttpMessage("POST", "a/b?c=d", b"question")
WITH_AUTH = partial(AuthTransport, auth=("user", "word"), proxy=None)
KINDS = {
    "blocking": (HttpTransport, False),
    "asyncio": (HttpTransport, True),
    "blocking with auth": (WITH_AUTH, False),
    "asyncio with auth": (WITH_AUTH, True),
}


class Caller:
    def __init__(self, transport, route, run):
        async def connect():
            return transport.connect_async(route)

        self._run = run
        self._connection = run(connect()) if run else transport.connect(route)

    def __call__(self, message=POST, headers=(), timeout=None, **options):
        called = self._connection.call(message, headers, timeout, **options)
        return self._run(called) if self._run else called

    def start(self):
        """Returns a function that cancels, and returns once the call has ended."""
        if not self._run:
            ended = SimpleQueue()
            cancel = self._connection.start(POST, (), None, ended.put)
            return lambda: (cancel(), ended.get(timeout=PATIENCE))

        async def spawn():
            return asyncio.create_task(self._connection.call(POST, (), None))

        async def cancel(task):
            task.cancel()
            await asyncio.wait([task])

        task = self._run(spawn())
        return lambda: self._run(cancel(task))

    def close(self):
        closed = self._connection.close()
        return self._run and self._run(closed)


@pytest.fixture(params=KINDS)
def connect(request):
    kind, is_async = KINDS[request.param]
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(background_loop()) if is_async else None

        def connect(address, tls=None, must_vet=False, **settings):
            transport = kind(HttpSettings(**settings), tls and (lambda: tls))
            return stack.enter_context(contextlib.closing(Caller(transport, Route(address, must_vet=must_vet), run)))

        yield connect


def test_the_request_arrives_as_given(connect):
    with raw_http(lambda _: response(200, b"answer", X_Reply="yes")) as (address, requests):
        reply = connect(address, base_path="/base", authority="name:80")(headers=[("X-Given", "1")])
    (request,) = requests
    assert (request.method, request.path, request.body) == ("POST", "/base/a/b?c=d", b"question")
    assert request.headers.items() >= {"host": "name", "x-given": "1", "accept-encoding": "identity"}.items()
    assert (reply.status, reply.body) == ("OK", b"answer")
    assert ("x-reply", "yes") in [(name.lower(), value) for name, value in reply.headers]


def test_large_and_chunked_bodies(connect):
    large = bytes(range(256)) * 20_000
    with raw_http(lambda got: CHUNKED + chunk(got.body[:7]) + chunk(got.body[7:]) + LAST_CHUNK) as (address, _):
        assert connect(address)(HttpMessage("POST", "a", large)).body == large


@pytest.mark.parametrize("status", [307, 401, 404, 503])
def test_any_other_status_is_a_reply_and_is_not_acted_on(connect, status):
    with raw_http(lambda _: response(status, b"why", Location="/other", Set_Cookie="a=b")) as (address, requests):
        call = connect(address)
        assert [(reply.status, reply.body) for reply in (call(), call())] == [(str(status), b"why")] * 2
    assert [("cookie" in request.headers) for request in requests] == [False, False]


def test_a_socket_is_reused_but_not_after_a_server_error(connect):
    statuses = [200, 400, 500, 200]
    with raw_http(lambda _: response(statuses.pop(0))) as (address, requests):
        call = connect(address)
        assert [call().status for _ in range(4)] == ["OK", "400", "500", "OK"]
    assert [request.socket is requests[0].socket for request in requests] == [True, True, True, False]


def test_a_socket_that_the_server_closed_while_idle_is_replaced(connect):
    with raw_http(lambda _: response()) as (address, requests):
        call = connect(address)
        call()
        requests[0].hang_up()
        wait_until(lambda: requests[0].socket.fileno() < 0, "it is closed")
        assert call().status == "OK"


def test_a_refused_connection(connect):
    with refusing() as address:
        reply = connect(address)()
    assert reply.status == NOT_CONNECTED
    assert reply.message


@pytest.mark.parametrize(
    "sent",
    [b"", b"not HTTP\r\n\r\n", response(200, b"whole")[:-1], CHUNKED + chunk(b"part")],
    ids=["nothing", "garbage", "short body", "no last chunk"],
)
def test_an_incomplete_reply_is_broken_and_not_repeated(connect, sent):
    def answer(request):
        if len(requests) == 1:
            return response()
        request.send(sent)
        return request.hang_up()

    with raw_http(answer) as (address, requests):
        call = connect(address)
        assert [call().status, call().status] == ["OK", BROKEN]
    assert len(requests) == 2


def test_a_wary_route_sends_no_request_to_a_socket_that_leads_nowhere(connect):
    with raw_http(lambda request: request.hang_up(), pings=True) as (address, requests):
        assert connect(address, must_vet=True)().is_unsent
    assert {request.method for request in requests} == {"GET"}


def test_a_ping_that_meets_silence_times_out(connect):
    with raw_http(lambda request: request.wait_for_the_client_to_leave()) as (address, _):
        assert connect(address)(HttpMessage("GET", "a"), timeout=0.05).status == TIMED_OUT


@pytest.mark.parametrize("is_reused", [False, True])
def test_cancelling_closes_the_socket(connect, is_reused):
    def answer(request):
        return request.wait_for_the_client_to_leave() if request.body else response()

    with raw_http(answer) as (address, requests):
        call = connect(address)
        if is_reused:
            call(HttpMessage("GET", "a"))
        cancel = call.start()
        wait_until(lambda: len(requests) > is_reused, "it has arrived")
        cancel()
        assert requests[-1].client_left.wait(PATIENCE)
        assert call(HttpMessage("GET", "a")).status == "OK"


@pytest.mark.parametrize("must_vet", [False, True])
def test_the_caller_hears_once_that_its_request_has_left(connect, must_vet):
    told = []
    with raw_http(lambda _: response()) as (address, _):
        assert connect(address, must_vet=must_vet)(sent=lambda: told.append(1)).status == "OK"
    assert told == [1]


def test_a_request_has_not_left_until_the_server_takes_it(connect):
    size, has_left = 64 << 20, threading.Event()  # more than the buffers of both sockets hold
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        call = connect(f"127.0.0.1:{listener.getsockname()[1]}")
        reply = thread.submit(call, HttpMessage("POST", "a", bytes(size)), sent=has_left.set)
        with listener.accept()[0] as sock, sock.makefile("rb") as file:
            file.read(1 << 20)
            assert not has_left.is_set()
            file.read(size - (1 << 20))
            assert has_left.wait(PATIENCE)
            sock.sendall(response())
            assert reply.result().status == "OK"


def test_closing_closes_idle_sockets(connect):
    with raw_http(lambda _: response()) as (address, requests):
        call = connect(address)
        call()
        call.close()
        wait_until(lambda: requests[0].socket.fileno() < 0, "the server sees it")


def test_concurrent_requests_get_their_own_replies(connect):
    together, replies = threading.Barrier(8), {}

    def ask(body):
        replies[body] = call(HttpMessage("POST", "a", body)).body

    with raw_http(lambda request: (together.wait(PATIENCE), response(200, request.body))[1]) as (address, _):
        call = connect(address)
        threads = [threading.Thread(target=ask, args=(b"%d" % number,)) for number in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert replies == {b"%d" % number: b"%d" % number for number in range(8)}


def test_a_header_cannot_add_a_line(connect):
    with raw_http(lambda _: response()) as (address, requests), pytest.raises(ValueError):
        connect(address)(headers=[("a", "b\r\nc: d")])
    assert not requests


def test_tls(connect, tmp_path):
    authority = Authority(tmp_path, "ours")
    trusting, doubting = (
        ssl.create_default_context(cafile=each.path) for each in (authority, Authority(tmp_path, "x"))
    )
    trusting.load_cert_chain(*authority.issue("client"))
    with (
        raw_http(lambda _: response()) as (plain, requests),
        tls_front(plain, authority.issue("models.test"), client_authority=authority.path, alpn="http/1.1") as port,
    ):
        address = f"127.0.0.1:{port}"
        assert connect(address, trusting, authority="models.test:443")().status == "OK"
        assert connect(address, trusting, server_name="models.test")().status == "OK"
        assert connect(address, trusting, authority="other.test:443")().status == BAD_TLS
        assert connect(address, doubting, authority="models.test:443")().status == BAD_TLS
    assert len(requests) == 2
