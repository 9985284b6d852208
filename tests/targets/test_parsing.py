"""Each way of typing a target gives what the clean one gives, or an error that names the bad part."""

import os
from pathlib import Path

import pytest

from resilient_infer._core.one_address import Front
from resilient_infer.discovery._dns import DnsName
from resilient_infer.discovery._kube import KubeService
from resilient_infer.discovery._target import parse_url

SPELLINGS = {
    "t.ml:8001": [
        *(" T.ML:8001\n", "t.ml:8001,", "t.ml:8001/", "\ufefft.ml:8001\r\n", "t.ml:8001,T.ml:8001", ["t.ml:8001"]),
        *("DNS:///t.ml:8001", "dns:t.ml:8001", "dns://t.ml:8001", "HTTP://t.ml:8001/", "\u00a0t.ml:08001"),
    ],
    "a:1,b:2": [
        *("b:2, A:1,b:2,\n", "a:1\nb:2\n", ["b:2", " a:1", ""], ("a:1,b:2",), "http://a:1/, http://b:2/"),
        ["http://a:1", "b:2"],
    ],
    "127.0.0.1:1,127.0.0.2:1": ["ipv4:127.0.0.1:1,127.0.0.2:1", "IPV4:///127.0.0.2:1, 127.0.0.1:1"],
    "[2001:db8::a]:1": ["ipv6:[2001:db8::a]:1", "[2001:DB8:0::A]:1", "http://[2001:db8::a]:1/"],
    "xn--bcher-kva.test:1": ["Bücher.test:1"],
    "t.ml:80": ["http://t.ml"],
    "unix:/run/t.sock": ["unix:///run/t.sock", " UNIX:/run/t.sock\n", ["unix:/run/t.sock"]],
    f"unix:{os.getcwd()}/t.sock": ["unix:t.sock"],
    "lb://t.ml:1": ["LB://T.ml:1/\n", "lb:///t.ml:1,"],
    "k8s://t.ml:grpc": [" K8S://T.ML:GRPC/,\n", "k8s:///t.ml:grpc", ["k8s://t.ml:grpc"]],
    "file:///etc/a b": ["FILE:///etc/a%20b\n", "file:/etc/a b", "file://localhost/etc/a b", ["file:///etc/a b"]],
    f"file://{os.getcwd()}/replicas": ["file:replicas"],
}


@pytest.mark.parametrize("http", [False, True])
@pytest.mark.parametrize("clean", SPELLINGS)
def test_every_spelling_is_the_same_target(clean, http):
    for typed in SPELLINGS[clean]:
        assert parse_url(typed, http=http) == parse_url(clean, http=http), typed
    assert parse_url(clean, http=http).target.label == clean


@pytest.mark.parametrize(
    ("url", "addresses"),
    [
        ("localhost", ["localhost:443"]),
        ("::1", ["[::1]:443"]),
        ("dns:///127.0.0.1:1", ["127.0.0.1:1"]),
        ("a:1,b:2", ["a:1", "b:2"]),
        ("unix:/a@1,unix-abstract:B", ["unix-abstract:B", "unix:/a@1"]),
        ("XDS:///Name", ["xds:///Name"]),
        ("dns://127.0.0.1:53/t.ml:1", ["dns://127.0.0.1:53/t.ml:1"]),
    ],
)
def test_fixed_targets(url, addresses):
    assert list(parse_url(url, http=False).target.addresses) == addresses


@pytest.mark.parametrize("host", ["t.ml", "dns", "unix", "file", "http", "k8s", "my_host"])
def test_a_name_is_looked_up_even_if_it_is_that_of_a_scheme(host):
    target = parse_url(f"{host}:8001", http=False).target
    assert (target.finder, target.authority) == (DnsName(host, 8001), f"{host}:8001")


def test_a_final_dot_is_for_the_lookup_alone():
    target = parse_url("t.ml.:1", http=True).target
    assert (target.finder, target.authority) == (DnsName("t.ml.", 1), "t.ml:1")


def test_a_balancer_is_one_address():
    target = parse_url("lb://t.ml:1", http=False).target
    assert (target.addresses, target.front) == (("t.ml:1",), Front.BALANCER)


@pytest.mark.parametrize(
    ("location", "service", "authority"),
    [
        ("t", ("t", None, None), "t"),
        ("t.ml:grpc-api", ("t", "ml", "grpc-api"), "t.ml"),
        ("t.ml.svc:8001", ("t", "ml", 8001), "t.ml.svc:8001"),
        ("t.ml.svc.cluster.local.:8001", ("t", "ml", 8001), "t.ml.svc.cluster.local:8001"),
    ],
)
def test_a_kubernetes_service(location, service, authority):
    target = parse_url(f"k8s://{location}", http=False).target
    assert (target.finder, target.authority, target.front) == (KubeService(*service), authority, Front.NONE)


@pytest.mark.parametrize(
    ("url", "http", "asked", "label", "tls"),
    [
        ("a", True, False, "a:80", False),
        ("a", True, True, "a:443", True),
        ("HTTPS://a", True, False, "a:443", True),
        ("b,https://a", True, False, "a:443,b:443", True),
        ("https://a/", False, False, "a:443", True),
        ("grpcs://a:1", False, False, "a:1", True),
        ("grpc://a:1", False, False, "a:1", False),
        ("grpc://a:1", False, True, "a:1", True),
    ],
)
def test_the_scheme_chooses_tls_and_the_port(url, http, asked, label, tls):
    destination = parse_url(url, http=http, tls=asked)
    assert (destination.target.label, destination.tls) == (label, tls)


@pytest.mark.parametrize(
    ("url", "label", "path"),
    [
        ("a:1,b:2/v/W/", "a:1,b:2", "/v/W"),
        (["a:1/v", "b:2/v/"], "a:1,b:2", "/v"),
        ("dns:///a:1/v", "a:1", "/v"),
        ("https://a/é%20", "a:443", "/%C3%A9%20"),
        ("[::1]:1/v", "[::1]:1", "/v"),
        ("lb://a:1/v", "lb://a:1", "/v"),
        ("k8s://t.ml:http/V", "k8s://t.ml:http", "/V"),
    ],
)
def test_base_paths(url, label, path):
    destination = parse_url(url, http=True)
    assert (destination.target.label, destination.base_path) == (label, path)


@pytest.mark.parametrize(
    ("url", "options", "words"),
    [
        ("", {}, "no address"),
        ([], {}, "no address"),
        ("dns:///", {}, "no address"),
        ("lb://", {}, "no address"),
        ("a:1,b:http", {}, "the port of 'b:http'"),
        ("a:70000", {}, "1 to 65535"),
        ("a:", {}, "the port of 'a:'"),
        ("a:1 b:2", {}, "'a:1 b:2' is not host:port"),
        (":8001", {}, "is not host:port"),
        ("8001", {}, "is not host:port"),
        ("/run/t.sock", {}, "'/run/t.sock' is not host:port"),
        ("[nope]:1", {}, "is not host:port"),
        ("::1:8001", {}, r"needs brackets: '\[::1\]:8001'"),
        ("10.0.0.256:1", {}, "'10.0.0.256' is not an IP address"),
        ("a..b:1", {}, "'a..b' is not a host name"),
        ("ftp://a:1", {}, "scheme 'ftp'"),
        ("http:/a:1", {"http": True}, "ends in '://'"),
        ("a:1/v2", {}, "the path '/v2', which gRPC cannot use"),
        ("a:1/v,b:2/w", {"http": True}, "same base path, not /v and /w"),
        ("a:1/v b:2/v", {"http": True}, "holds a space"),
        ("http://a:1", {"tls": True}, "'http://a:1' cannot be used while TLS is on"),
        ("http://a:1,https://b:2", {}, "'http://a:1' cannot be used while TLS is on"),
        ("grpc://a:1", {"http": True}, "only the gRPC clients"),
        ("xds:///a", {"http": True}, "only the gRPC clients"),
        ("a:1,k8s://t", {}, "'k8s://t' cannot be one of several"),
        ("lb://a:1,b:2", {}, "'lb://a:1' cannot be one of several"),
        ("k8s://", {}, "must be k8s://service.namespace:port"),
        ("k8s://t.ml.example.com:1", {}, "must be k8s://service.namespace:port"),
        ("k8s://t.ml:0", {}, "the port of 'k8s://t.ml:0'"),
        ("file://etc/replicas", {}, "file:///absolute/path"),
        ("file:///", {}, "file:///absolute/path"),
        ("unix://run/t.sock", {}, "must be unix:/path"),
        ("unix:", {}, "must be unix:/path"),
        (8001, {}, "must be a string"),
        (Path("replicas"), {}, "must be a string"),
        ([("a", 1)], {}, "must be a string"),
    ],
)
def test_a_malformed_target_names_the_bad_part(url, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        parse_url(url, **{"http": False, **options})


@pytest.mark.parametrize(
    "url",
    [
        *("https://me:secret@a", "me:secret@a:1", "ftp://me:secret@a", "http://me:secret,x/y@a", "lb://me:secret@a"),
        *("a:1/v?token=secret", "a:1#secret", ["b:x", "http://me:secret@a"], b"http://me:secret@a"),
    ],
)
def test_an_error_repeats_no_secret(url):
    with pytest.raises((TypeError, ValueError), match=r"password|query|must be a string") as caught:
        parse_url(url, http=True)
    assert "secret" not in str(caught.value) + str(caught.value.__context__)


def test_every_client_takes_a_pasted_list_and_refuses_a_bad_one_in_its_constructor(clients, fleet):
    addresses = clients.url(fleet).split(",")
    client = clients.new("".join(f" HTTP://{address}/,\n" for address in addresses))
    clients.echo(client)
    assert [each.address for each in client.replicas()] == sorted(addresses)
    with pytest.raises(ValueError, match="while TLS is on"):
        clients.new(f"http://{addresses[0]}", ssl=True)
