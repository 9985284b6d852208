"""From EndpointSlices to a listing."""

import itertools

import pytest

from resilient_infer.discovery._kube.problems import Refusal
from resilient_infer.discovery._kube.slices import merge, read_slice

from ..support.kube import endpoint, endpoint_slice

A, B = "192.0.2.1", "192.0.2.2"
TRITON_PORTS = [("http", 8000), ("grpc", 8001), ("metrics", 8002)]
DRAINING = {"ready": False, "serving": True, "terminating": True}


def listed(*slices, port="grpc"):
    """The order of the slices must not matter."""
    (listing,) = {merge(map(read_slice, order), port, "svc") for order in itertools.permutations(slices)}
    return listing


def roles(*slices):
    listing = listed(*slices)
    return [[address.removesuffix(":8001") for address in each] for each in (listing.addresses, listing.leaving)]


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({}, [[A], []]),
        ({"ready": None, "serving": None, "terminating": None}, [[A], []]),
        ({"ready": True, "serving": False}, [[A], []]),  # publishNotReadyAddresses
        ({"ready": False, "serving": False}, [[], []]),
        ({"ready": False}, [[], []]),
        (DRAINING, [[], [A]]),
        ({"ready": True, "terminating": True}, [[], [A]]),
        ({"ready": True, "serving": False, "terminating": True}, [[], []]),
    ],
)
def test_conditions(conditions, expected):
    assert roles(endpoint_slice(endpoint(A, **conditions))) == expected


def test_duplicates_count_once():
    assert roles(endpoint_slice(A, A, B), endpoint_slice(B)) == [[A, B], []]


@pytest.mark.parametrize("pod", ["a", None])
def test_where_slices_disagree_terminating_beats_ready_which_beats_not_ready(pod):
    ready = endpoint_slice(endpoint(A, pod, ready=True))
    assert roles(ready, endpoint_slice(endpoint(A, pod, ready=False))) == [[A], []]
    assert roles(ready, endpoint_slice(endpoint(A, pod, **DRAINING))) == [[], [A]]


def test_a_new_pod_may_have_the_name_and_address_of_a_terminating_one():
    old, new = endpoint(A, "triton-0", **DRAINING), endpoint(A, "triton-0")
    old["targetRef"]["uid"], new["targetRef"]["uid"] = "1", "2"
    assert roles(endpoint_slice(old, new)) == [[A], []]


def test_a_pod_with_several_addresses_counts_once():
    ipv6 = endpoint_slice(endpoint("2001:db8::1", "a"), endpoint("2001:db8::2", "b"), family="IPv6")
    ipv4 = endpoint_slice({**endpoint(A, "a"), "addresses": [A, B]})
    assert roles(ipv4, ipv6) == [[A, "[2001:db8::2]"], []]


def test_names_are_kept_and_unknown_address_types_are_not():
    assert roles(endpoint_slice("a.example", family="FQDN"), endpoint_slice("x", family="New")) == [["a.example"], []]


def test_null_fields():
    empty = {"addressType": "IPv4", "endpoints": None, "ports": None}
    entries = [{"addresses": [A], "conditions": None, "targetRef": None}, {"addresses": None}]
    sparse = {"addressType": "IPv4", "endpoints": entries, "ports": [{"name": None, "protocol": None, "port": 1}]}
    assert listed(empty, sparse, port=None).addresses == (f"{A}:1",)


@pytest.mark.parametrize(
    ("slices", "words"),
    [
        ([], "no EndpointSlices: check its name"),
        ([endpoint_slice(ports=[])], "no endpoints: it is scaled to zero"),
        ([endpoint_slice(ports=[("other", 1)])], "no endpoints"),
        ([endpoint_slice(endpoint(A, ready=False), endpoint(B, ready=False))], "no ready endpoint, of 2"),
    ],
)
def test_an_empty_service_is_explained_and_is_no_refusal(slices, words):
    listing = listed(*slices)
    assert (listing.addresses, listing.is_misconfigured, listing.is_doubtful) == ((), False, False)
    assert words in listing.problem


@pytest.mark.parametrize(
    ("ports", "wanted", "number"),
    [
        (TRITON_PORTS, "grpc", 8001),
        (TRITON_PORTS, 8000, 8000),
        ([("", 8001)], None, 8001),
        ([("grpc", 8001)], 80, 8001),  # the Service's own number
        ([], 80, 80),
        ([("", None)], 80, 80),
    ],
)
def test_the_port(ports, wanted, number):
    assert listed(endpoint_slice(A, ports=ports), port=wanted).addresses == (f"{A}:{number}",)


def test_slices_with_different_ports():
    slices = endpoint_slice(A), endpoint_slice(B, ports=[("grpc", 9001)])
    for wanted in ("grpc", None, 80):
        assert listed(*slices, port=wanted).addresses == (f"{A}:8001", f"{B}:9001")
    assert listed(*slices, port=9001).addresses == (f"{B}:9001",)
    assert listed(endpoint_slice(A), endpoint_slice(B, ports=[("http", 8000)])).addresses == (f"{A}:8001",)


def test_only_tcp_ports_count():
    mixed, udp = endpoint_slice(A, ports=[("grpc", 8001), ("stats", 8125)]), endpoint_slice(B)
    mixed["ports"][1]["protocol"] = udp["ports"][0]["protocol"] = "UDP"
    for wanted in (None, 8001):
        assert listed(mixed, udp, port=wanted).addresses == (f"{A}:8001",)


@pytest.mark.parametrize(
    ("ports", "wanted", "words"),
    [
        (TRITON_PORTS, 80, r"no port 80\. Its pods have: http \(8000\), grpc \(8001\), metrics .*not the Service's"),
        (TRITON_PORTS, None, r"several ports.*: http \(8000\), grpc \(8001\), metrics \(8002\)"),
        ([("", 8001)], "grpc", "no port 'grpc'. Its pods have: 8001$"),
        ([], "grpc", "lists no port numbers"),
        ([("grpc", None)], None, "lists no port numbers"),
    ],
)
def test_a_port_that_picks_nothing_is_refused(ports, wanted, words):
    with pytest.raises(Refusal, match=words):
        listed(endpoint_slice(A, ports=ports), port=wanted)
