"""The source against a real API server: credentials, permissions and outages."""

import contextlib
import json
import logging
import select
import socket
import socketserver
import sys
import threading
from pathlib import Path

import pytest
import tenacity
import yaml

from resilient_infer.discovery._kube import api, credentials, watch

from ..support import kube
from ..support.kube import Follower, encoded, endpoint, replace_file
from ..support.waiting import wait_until

pytestmark = pytest.mark.infrastructure
api_server, namespace = kube.api_server, kube.namespace

A, B, C = "192.0.2.1", "192.0.2.2", "192.0.2.3"  # listed, and never dialled


def at(*hosts):
    return [f"{host}:8001" for host in hosts]


@pytest.fixture(autouse=True)
def prompt_retries(monkeypatch):
    monkeypatch.setattr(watch, "AFTER_REFUSAL", tenacity.wait_fixed(0.1))
    monkeypatch.setattr(watch, "AFTER_FAILURE", tenacity.wait_fixed(0.1))


@pytest.fixture
def short_watches(monkeypatch):
    monkeypatch.setattr(watch, "WATCH_SECONDS", 1)


def plugin_printing(file, version="v1"):
    """A user whose plugin prints the status that is in `file`."""
    version = f"client.authentication.k8s.io/{version}"
    code = f"import json; print(json.dumps(dict(apiVersion={version!r}, status=json.load(open({str(file)!r})))))"
    return {"exec": {"apiVersion": version, "command": sys.executable, "args": ["-S", "-c", code]}}


def test_every_kind_of_change_is_followed(namespace):
    namespace.use_kubeconfig()
    with Follower() as follower:
        assert f"'triton' in namespace '{namespace.name}' has no EndpointSlices" in follower.sees().problem
        namespace.put_slice("other", C, service="other")
        namespace.put_slice("one", ports=[])
        assert "has no endpoints" in follower.next().problem
        namespace.put_slice("one", endpoint(A, "a"), B, annotations={"note": "a line\x85separator"})
        assert follower.next().addresses == tuple(at(A, B))
        namespace.put_slice("six", endpoint("2001:db8::1", "a"), endpoint("2001:db8::2", "c"), family="IPv6")
        assert follower.next().addresses == tuple(at(A, B, "[2001:db8::2]"))
        namespace.delete_slice("six")
        assert follower.next().addresses == tuple(at(A, B))
        namespace.put_slice("one", A, endpoint(B, ready=False, terminating=True))
        assert follower.next().leaving == tuple(at(B))
        namespace.put_slice("one", A, ports=[("renamed", 8001)])
        refused = follower.next()
        assert refused.is_misconfigured and "renamed (8001)" in refused.problem
        namespace.put_slice("one", A)
        assert follower.next().addresses == tuple(at(A))
        namespace.put_slice("one", A, service="relabelled")
        assert follower.next().addresses == ()


def test_a_source_can_be_followed_again_and_the_newest_watch_ends_the_others(namespace):
    namespace.use_kubeconfig()
    with Follower(namespace.name) as first:
        first.sees()
    namespace.put_slice("one", A)
    with Follower(source=first.source) as second:
        second.sees(*at(A))
        with Follower(source=first.source) as third:
            third.sees(*at(A))
            wait_until(lambda: not second.thread.is_alive(), "the older watch ends")


def test_a_watch_that_ends_is_resumed_without_a_list(namespace, short_watches, caplog):
    caplog.set_level(logging.DEBUG)
    user, token = namespace.account("client")
    namespace.grant(user)
    namespace.use_pod(token)

    def requests():
        return [line for line in caplog.messages if line.startswith("HTTP Request") and "labelSelector" in line]

    with Follower() as follower:
        wait_until(lambda: len(requests()) >= 3, "the watch is renewed")
        namespace.put_slice("one", A)
        follower.sees(*at(A))
    assert len(follower.listings) == 2
    assert sum("watch=1" not in line for line in requests()) == 1
    assert token not in caplog.text


@pytest.mark.parametrize(
    "kind", ["token", "tokenFile", "certificate", "certificate-data", "v1", "v1beta1", "plugin's certificate", "as"]
)
def test_each_kind_of_user(namespace, tmp_path, kind):
    user, token = namespace.account("client")
    certificate, key = map(Path, namespace.server.users.issue("ada"))
    pair = {"clientCertificateData": certificate.read_text(), "clientKeyData": key.read_text()}
    status = replace_file(tmp_path / "status", json.dumps(pair if "certificate" in kind else {"token": token}))
    users = {
        "token": {"token": token},
        "tokenFile": {"tokenFile": replace_file(tmp_path / "token", f"{token}\n").name},
        "certificate": {"client-certificate": str(certificate), "client-key": str(key)},
        "certificate-data": {
            "client-certificate-data": encoded(certificate.read_bytes()),
            "client-key-data": encoded(key.read_bytes()),
        },
        "v1": plugin_printing(status),
        "v1beta1": plugin_printing(status, "v1beta1"),
        "plugin's certificate": plugin_printing(status),
        "as": {"token": namespace.server.admin_token, "as": user},
    }
    namespace.put_slice("one", A)
    namespace.use_kubeconfig(users[kind])
    with Follower() as follower:
        refused = follower.next()
        assert (refused.addresses, refused.is_misconfigured) == (None, True)
        assert f'User "{"ada" if "certificate" in kind else user}" cannot list' in refused.problem
        assert token not in refused.problem
        role, binding = yaml.safe_load_all(refused.problem.partition("\n\n")[2])
        namespace.server.apply(role)
        namespace.server.apply(binding)
        follower.sees(*at(A))


@pytest.mark.parametrize("kind", ["pod", "plugin"])
def test_a_rotated_token_takes_effect(namespace, short_watches, tmp_path, kind):
    def rotate(token):
        replace_file(credentials.SERVICE_ACCOUNT / "token", token)
        replace_file(tmp_path / "status", json.dumps({"token": token}))

    # The server caches an accepted token for seconds, but rejects at once one that it has never seen.
    namespace.use_pod("expired") if kind == "pod" else namespace.use_kubeconfig(plugin_printing(tmp_path / "status"))
    rotate("expired")
    with Follower() as follower:
        refused = follower.next()
        assert refused.is_misconfigured and "401" in refused.problem
        rotate(namespace.server.admin_token)
        follower.sees()
        if kind == "pod":  # while the old token is still good
            rotate(namespace.account("successor")[1])
            assert "successor" in follower.next().problem


def test_a_plugin_is_asked_again_after_a_401_before_anything_is_reported(namespace, tmp_path):
    status, good = replace_file(tmp_path / "status", '{"token": "revoked"}'), tmp_path / "good"
    good.write_text(json.dumps({"token": namespace.server.admin_token}))
    user = plugin_printing(status)
    user["exec"]["args"][-1] += f"; import shutil; shutil.copy({str(good)!r}, {str(status)!r})"
    namespace.use_kubeconfig(user)
    with Follower() as follower:
        assert follower.next().addresses == ()


def test_once_it_has_worked_a_refusal_must_last_to_count(namespace, short_watches, monkeypatch):
    monkeypatch.setattr(watch, "REFUSAL_GRACE", 0.3)
    namespace.use_pod(namespace.server.admin_token)
    with Follower() as follower:
        follower.sees()
        namespace.use_pod("expired")
        assert [(each.addresses, each.is_misconfigured) for each in (follower.next(), follower.next())] == [
            (None, False),
            (None, True),
        ]


def test_without_the_watch_verb_it_polls_and_says_so(namespace, caplog, monkeypatch):
    monkeypatch.setattr(watch, "POLL_EVERY", 0.05)
    user, token = namespace.account("client")
    namespace.grant(user, ["list"])
    namespace.use_pod(token)
    with Follower() as follower:
        wait_until(lambda: caplog.messages, "it warns")
        for host in (A, B):
            namespace.put_slice("one", host)
            follower.sees(*at(host))
    (warning,) = caplog.messages
    assert "so it is polled" in warning and "verbs: [list, watch]" in warning
    assert all(listing.addresses is not None for listing in follower.listings)


@pytest.mark.parametrize(
    ("cluster", "words"),
    [
        ({"insecure-skip-tls-verify": True}, "has no EndpointSlices"),
        ({"certificate-authority": "ca", "tls-server-name": "localhost"}, "has no EndpointSlices"),
        ({"certificate-authority": "ca", "tls-server-name": "other.example"}, "not valid for 'other.example'"),
        ({}, "is not trusted"),
    ],
)
def test_verifying_the_server(namespace, tmp_path, cluster, words):
    replace_file(tmp_path / "ca", namespace.server.authority.read_text())
    namespace.use_kubeconfig(cluster=cluster)
    with Follower() as follower:
        listing = follower.next()
    assert words in listing.problem
    assert listing.is_misconfigured == (listing.addresses is None)


@contextlib.contextmanager
def tunnel_to(port):
    """An HTTP proxy that connects everything to one loopback port."""

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            while self.rfile.readline().strip():
                pass
            with socket.create_connection(("127.0.0.1", port)) as back, contextlib.suppress(OSError):
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                peers = {back: self.request, self.request: back}
                while data := (source := select.select(peers, [], [])[0][0]).recv(1 << 16):
                    peers[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_address[1]}"
        finally:
            proxy.shutdown()


def test_through_a_proxy_with_another_server_name(namespace):
    server = namespace.server
    with tunnel_to(server.port) as proxy:
        names = {"server": f"https://127.0.0.2:{server.port}", "tls-server-name": "localhost"}
        namespace.use_kubeconfig(cluster={**names, "proxy-url": proxy, "certificate-authority": str(server.authority)})
        with Follower() as follower:
            assert follower.next().addresses == ()
            namespace.put_slice("one", A)
            follower.sees(*at(A))


def test_a_frozen_server_is_noticed_and_does_not_hold_up_stop(namespace, short_watches, monkeypatch):
    namespace.use_kubeconfig()
    monkeypatch.setattr(api, "REPLY_TIMEOUT", 0.5)
    monkeypatch.setattr(api, "CONNECT_TIMEOUT", 0.5)
    with Follower() as follower:
        follower.sees()
        namespace.put_slice("one", A)
        follower.sees(*at(A))
        namespace.server.freeze()
        silent = follower.next()
        assert (silent.addresses, silent.is_misconfigured) == (None, False)
        assert "does not answer" in silent.problem

        monkeypatch.setattr(api, "CONNECT_TIMEOUT", 600)
        with Follower() as stuck:
            wait_until(lambda: any(each._api._socket for each in stuck.source._watches), "it is in the handshake")
        namespace.server.thaw()
        namespace.put_slice("one", B)
        follower.sees(*at(B))
    seen = [listing.addresses for listing in follower.listings]
    assert set(seen[seen.index(tuple(at(A))) :]) == {tuple(at(A)), None, tuple(at(B))}


def test_after_a_restart_or_a_410_it_lists_again(namespace, monkeypatch):
    server = namespace.server
    namespace.use_pod(server.admin_token)
    namespace.put_slice("one", A)
    namespace.put_slice("two", B)
    outdated = [server.ask("GET", namespace.slices_path)]
    namespace.delete_slice("two")
    with Follower() as follower:
        follower.sees(*at(A))
        server.stop()
        assert not follower.next(lambda listing: "Connection refused" in listing.problem).is_misconfigured
        server.ensure_running()
        namespace.put_slice("three", C)
        follower.sees(*at(A, C))
    assert {listing.addresses for listing in follower.listings} <= {tuple(at(A)), None, tuple(at(A, C))}

    # The server has forgotten the versions from before its restart, so a watch that follows this list expires.
    real = api.Api.list
    monkeypatch.setattr(api.Api, "list", lambda self: outdated.pop() if outdated else real(self))
    with Follower() as follower:
        assert follower.next().addresses == tuple(at(A, B))
        expired = follower.next()
        assert (expired.addresses, expired.is_misconfigured) == (None, False)
        assert "410: too old resource version" in expired.problem
        assert follower.next().addresses == tuple(at(A, C))
