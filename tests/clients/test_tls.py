"""Mutual TLS, with each client's own arguments."""

import socket
import ssl

import gevent.ssl
import numpy as np
import pytest

from resilient_infer import InferenceError, Reason

from ..support.certificates import Authority, tls_front, tls_options


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path, "authority")


@pytest.fixture
def port(fleet, clients, authority, monkeypatch):
    real = socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *a, **k: real("127.0.0.1" if str(host).endswith(".test") else host, *a, **k)
    )
    certificate, alpn = authority.issue("models.test"), "http/1.1" if clients.is_http else "h2"
    with tls_front(clients.url([fleet[0]]), certificate, client_authority=authority.path, alpn=alpn) as number:
        yield number


def mutual(clients, trusted, authority):
    return {"ssl": True, **tls_options(clients, trusted, authority.issue("caller"))}


def test_the_name_is_verified_though_its_address_is_dialled(clients, authority, port):
    client = clients.new(f"models.test:{port}", **mutual(clients, authority.path, authority))
    clients.echo(client)
    assert [each.address for each in client.replicas()] == [f"127.0.0.1:{port}"]


@pytest.mark.parametrize("wrong", ["name", "authority"])
def test_a_certificate_that_fails_verification_is_an_error_at_once(clients, authority, port, tmp_path, wrong):
    trusted = Authority(tmp_path, "other").path if wrong == "authority" else authority.path
    host = "other.test" if wrong == "name" else "models.test"
    with pytest.raises(InferenceError, match=r"(?i)verif|not in peer certificate") as caught:
        clients.echo(clients.new(f"{host}:{port}", **mutual(clients, trusted, authority)))
    assert (caught.value.reason, len(caught.value.attempts)) == (Reason.CALLER_ERROR, 1)


@pytest.mark.parametrize("size", [1, 1 << 20])
def test_a_server_that_refuses_our_certificate_without_an_alert_is_an_error_at_once(clients, authority, port, size):
    client = clients.new(f"models.test:{port}", ssl=True, **tls_options(clients, authority.path))
    with pytest.raises(InferenceError, match=r"refused the TLS connection|ALERT") as caught:
        client.infer("echo", clients.inputs(X=np.zeros(size)))
    assert caught.value.reason is Reason.CALLER_ERROR


@pytest.mark.parametrize("clients", ["http"], indirect=True)
def test_a_gevent_context_that_verifies_nothing(clients, authority, port, tmp_path):
    options = mutual(clients, Authority(tmp_path, "other").path, authority)

    def unverified():
        context = gevent.ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context

    urls = f"127.0.0.1:{port},localhost:{port}"  # with two, requests run on other threads
    client = clients.new(urls, **options, ssl_context_factory=unverified, insecure=True)
    for _ in range(30):
        clients.echo(client)
