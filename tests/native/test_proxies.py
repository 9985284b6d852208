"""The native client through each kind of proxy, to a server with TLS and without."""

import base64
import contextlib
import select
import socket
import ssl

import httpx
import pytest

from resilient_infer import InferenceError, Outcome, Policy, Reason, Tls

from ..clients.test_http_wire import Server, authority as authority, serving_tls
from ..support.certificates import Authority
from ..support.waiting import PATIENCE
from .wire import CHUNKED, LAST_CHUNK, chunk, refusing, response

LOGIN = "user", "word"


class Proxy(Server):
    """Wants `LOGIN`, and leads to `upstream` whichever address it is asked for."""

    def __init__(self, scheme, upstream, authority):
        super().__init__(None, serving_tls(authority) if scheme == "https" else None)
        self.scheme, self.upstream, self.authority, self.asked_for = scheme, upstream, authority, []

    def option(self, login=LOGIN):
        trusting = ssl.create_default_context(cafile=self.authority.path) if self.tls else None
        return httpx.Proxy(f"{self.scheme}://{self.address}", auth=login, ssl_context=trusting)

    def converse(self, sock):
        first_words = self._admit_by_socks(sock) if self.scheme == "socks5" else self._admit_by_http(sock)
        if first_words is None:
            return
        with socket.create_connection(self.upstream.server_address) as far:
            far.sendall(first_words)
            while True:
                for ready in select.select([sock, far], [], [])[0]:
                    if not (data := ready.recv(1 << 16)):
                        return
                    (far if ready is sock else sock).sendall(data)

    def _admit_by_http(self, sock):
        head = sock.recv(1 << 16)
        if b"Proxy-Authorization: Basic " + base64.b64encode(":".join(LOGIN).encode()) not in head:
            return sock.sendall(response(407, b"who are you?"))
        method, target, _ = head.split(b" ", 2)
        self.asked_for.append(target.decode().removeprefix("http://").partition("/")[0])
        if method != b"CONNECT":
            return head
        sock.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
        return b""

    def _admit_by_socks(self, sock):
        assert sock.recv(999) == b"\5\1\2"
        sock.sendall(b"\5\2")
        if sock.recv(999) != b"\1\4user\4word":
            return sock.sendall(b"\1\1")
        sock.sendall(b"\1\0")
        request = sock.recv(999)
        assert request[:4] == b"\5\1\0\3"
        self.asked_for.append(f"{request[5:-2].decode()}:{int.from_bytes(request[-2:], 'big')}")
        for byte in b"\5\0\0\3\5proxy\0\1":
            sock.sendall(bytes([byte]))
        return b""


@pytest.fixture(params=["http", "https", "socks5"])
def scheme(request):
    return request.param


@pytest.fixture(params=["plain", "tls"])
def through(request, scheme, native, authority):
    """Starts a server behind a proxy, and returns the proxy and a client."""

    def start(answer, login=LOGIN, **options):
        server = stack.enter_context(Server(answer, serving_tls(authority, "models.test") if has_tls else None))
        proxy = stack.enter_context(Proxy(scheme, server, authority))
        options = {"tls": has_tls and Tls(ca=authority.path), "proxy": proxy.option(login), **options}
        return proxy, native("models.test:8080", "torchserve-http", **options)

    has_tls = request.param == "tls"
    with contextlib.ExitStack() as stack:
        yield start


def test_calls_share_one_connection_and_each_chunk_is_one_item(through):
    def answer(request):
        request.send(CHUNKED + chunk(request.read()) + chunk(b"!") + LAST_CHUNK)

    proxy, client = through(answer)
    large = bytes(range(256)) * 8192
    assert client.predict("m", large, timeout=PATIENCE).content == large + b"!"
    assert [item.content for item in client.stream("m", large, timeout=PATIENCE)] == [large, b"!"]
    assert set(proxy.asked_for) == {"models.test:8080"}
    assert len({each.socket for each in proxy.upstream.posts}) == 1


def test_the_proxys_credentials_stay_out_of_a_tunnel(through):
    proxy, client = through(lambda request: request.send(response(200, request.read())))
    client.predict("m", b"", timeout=PATIENCE)
    is_tunnel = proxy.scheme == "socks5" or proxy.upstream.tls is not None
    assert bool(proxy.upstream.posts[0].values("proxy-authorization")) != is_tunnel


def test_a_wrong_password_is_named(through, scheme):
    proxy, client = through(None, login=("user", "other"), policy=Policy(max_wait=0))
    with pytest.raises(InferenceError, match="password is wrong" if scheme == "socks5" else "407"):
        client.predict("m", b"")
    assert not proxy.upstream.requests


@pytest.mark.parametrize("through", ["tls"], indirect=True)
def test_the_server_is_verified_inside_the_tunnel(through, tmp_path):
    proxy, client = through(None, tls=Tls(ca=Authority(tmp_path, "other").path))
    with pytest.raises(InferenceError, match="CERTIFICATE_VERIFY_FAILED") as caught:
        client.predict("m", b"", timeout=PATIENCE)
    assert (caught.value.reason, proxy.upstream.requests) == (Reason.CALLER_ERROR, [])


def test_a_proxy_is_verified_too(native, authority):
    with Proxy("https", None, authority) as proxy, pytest.raises(InferenceError, match="CERTIFICATE_VERIFY_FAILED"):
        native("models.test:8080", "kserve-v1", proxy=f"https://{proxy.address}").predict("m", {}, timeout=PATIENCE)


def test_nothing_is_sent_while_the_proxy_is_down(native, scheme):
    with refusing() as down, pytest.raises(InferenceError) as caught:
        native("models.test:8080", "kserve-v1", proxy=f"{scheme}://{down}", policy=Policy(max_wait=0)).predict("m", {})
    assert {each.outcome for each in caught.value.attempts} == {Outcome.NOT_SENT}
