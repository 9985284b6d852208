"""Replies that come from something in front of the API server, or that the real one does not give on demand."""

import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from resilient_infer.discovery._kube import watch

from ..support.certificates import Authority
from ..support.kube import Follower, endpoint_slice, isolate, kubeconfig, replace_file
from ..support.waiting import wait_until

TOKEN = "s3cr3t"
SLICE = {"metadata": {"name": "one", "resourceVersion": "1"}, **endpoint_slice("192.0.2.1")}
LIST = json.dumps({"metadata": {"resourceVersion": "1"}, "items": [SLICE]})


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Lists succeed, and each watch gets the given reply. Returns the Authorization headers of the watches."""
    isolate(monkeypatch, tmp_path)
    watches, reply = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, headers = 200, LIST, {}
            if "watch=1" in self.path:
                watches.append(self.headers["Authorization"])
                status, body, headers = reply
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body.encode())

    def served(status, body, scheme="https", headers=None, user=None):
        reply.extend((status, body, headers or {}))
        authority = Authority(tmp_path, "ca")
        if scheme == "https":
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*authority.issue("127.0.0.1"))
            server.socket = context.wrap_socket(server.socket, server_side=True)
        cluster = {"server": f"{scheme}://127.0.0.1:{server.server_port}", "certificate-authority": authority.path}
        content = yaml.safe_dump(kubeconfig(cluster, user or {"token": TOKEN}))
        monkeypatch.setenv("KUBECONFIG", str(replace_file(tmp_path / "config", content)))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return watches

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        yield served
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "body", "words"),
    [
        (200, '{"type": "ERROR", "object": {"code": 504, "message": "Timeout"}}\n', "with 504: Timeout"),
        (200, "<html>Sign in</html>\n", "something other than EndpointSlices"),
        (200, '{"type": "MODIFIED", "object": {}}\n', "could not be read"),
        (429, '{"code": 429, "message": "Too many requests, please try again later."}', "429: Too many requests"),
        (502, f"<pre>\nAuthorization: Bearer {TOKEN}\n</pre>", "502: <pre> Authorization: Bearer [token] </pre>"),
    ],
)
def test_after_a_bad_reply_the_last_listing_stands_and_it_lists_again(serve, status, body, words):
    serve(status, body)
    with Follower() as follower:
        first, failed, again = follower.next(), follower.next(), follower.next()
    assert first == again and first.addresses == ("192.0.2.1:8001",)
    assert (failed.addresses, failed.is_misconfigured) == (None, False)
    assert words in failed.problem


@pytest.fixture
def pauses(monkeypatch):
    seen, pause = [], watch._Watch._pause
    monkeypatch.setattr(watch._Watch, "_pause", lambda self, seconds: (seen.append(seconds), pause(self, seconds)))
    return seen


def test_watches_that_end_at_once_are_spaced_out_and_plain_http_gets_no_token(serve, pauses, monkeypatch):
    monkeypatch.setattr(watch, "MIN_WATCH", 3600)
    watches = serve(200, "", scheme="http")
    with Follower():
        wait_until(lambda: pauses, "it pauses")
    assert pauses[0] > 3000
    assert watches == [None]


@pytest.mark.parametrize(
    ("status", "asked", "seconds"), [(429, "8", 8), (504, "1", 1), (503, "3600", 60), (429, "-", 0)]
)
def test_retry_after_is_obeyed_up_to_a_minute(serve, pauses, status, asked, seconds):
    serve(status, "", headers={"Retry-After": asked})
    with Follower():
        wait_until(lambda: pauses, "it pauses")
    assert seconds <= pauses[0] <= seconds + 0.2


def test_a_gateway_gets_a_name_and_password_and_cannot_have_them_quoted(serve):
    watches = serve(502, "Authorization: Basic em/DqzpzM2NyM3Q=", user={"username": "zoë", "password": TOKEN})
    with Follower() as follower:
        assert follower.next(lambda listing: listing.problem).problem.endswith("Basic [token]")
    assert watches[0] == "Basic em/DqzpzM2NyM3Q="
