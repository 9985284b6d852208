"""Silence, slowness and quick failures must not keep calls from a replica that can answer them."""

import contextlib
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from resilient_infer import Client, InferenceError, Resolver

from ..support.clients import Clients
from ..support.narrow_link import NarrowLink
from ..support.scripted import scripted_http
from ..support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.triton

UPLOAD = np.zeros(750_000, np.float32)
UPLOADS, UPLINK = 4, 2.5e6  # at once, and in bytes a second, so that they take about 5 s


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    """While this file exists, the first replica rejects every request."""
    return tmp_path_factory.mktemp("broken") / "broken"


@pytest.fixture(scope="module")
def _servers(launch, broken):
    with launch("abc", ["sleepy"]) as made:
        made[0].environment["SLEEPY_BROKEN"] = str(broken)
        yield made


def upload_over_a_narrow_link(protocol, addresses):
    """Returns the bytes that were sent, as a multiple of the payload."""
    with NarrowLink(UPLINK) as link, ThreadPoolExecutor(UPLOADS) as pool:
        with Client([link.to(address) for address in addresses], protocol) as client:

            def call(data):
                got = client.infer("sleepy", {"DELAY_MS": np.float32([15]), "DATA": data}, timeout=PATIENCE)
                assert np.array_equal(got["OUT"], data), "wrong answer"

            for _ in range(30):  # so that the uploads are far slower than the client expects
                call(UPLOAD[:1])
            list(pool.map(call, [UPLOAD] * UPLOADS))
        return link.sent / (UPLOADS * UPLOAD.nbytes)


@pytest.mark.parametrize("count", [1, 3])
def test_uploads_over_a_narrow_link_succeed_and_are_sent_once(replicas, count):
    addresses = {
        "v2-grpc": [each.address for each in replicas[:count]],
        "v2-http": [each.http_address for each in replicas[:count]],
    }
    with ThreadPoolExecutor() as pool:  # side by side, each on a link of its own, to save time
        sent = dict(zip(addresses, pool.map(upload_over_a_narrow_link, addresses, addresses.values()), strict=True))
    assert max(sent.values()) < 1.05, sent


def test_a_call_reaches_the_third_replica_when_the_two_that_it_tried_are_frozen(replicas, clients):
    client = clients.new(replicas, PATIENCE / 4)
    for _ in range(60):  # after these, a late call is hedged
        clients.sleepy(client, 15)

    def tried():
        return [each.address for each in client.replicas() if each.in_flight]

    wait_until(lambda: not tried(), "no hedge is left")
    # All are frozen until the call has chosen, since that choice is random.
    for replica in replicas:
        replica.freeze()
    with ThreadPoolExecutor() as pool:
        call = pool.submit(clients.sleepy, client, 15)
        wait_until(
            lambda: len(tried()) > 1 or any(each.state == "out" for each in client.replicas()),
            "the call has been hedged, or the freeze has been noticed",
        )
        taken = tried()
        spare = min(replicas, key=lambda replica: any(map(replica.owns, taken)))
        spare.thaw()
        assert call.result() == spare.name


def share_of_the_broken(broken, call):
    """Of 400 calls, after 200 in which the client can learn. `call` returns its error, if it has one."""
    broken.touch()
    try:
        with ThreadPoolExecutor(6) as pool:
            errors = list(pool.map(lambda _: call(), range(600)))
    finally:
        broken.unlink()
    assert all(error is None or "vocabulary" in str(error) for error in errors)
    return sum(error is not None for error in errors[200:]) / 400


def test_a_replica_that_fails_at_once_draws_few_streams(replicas, broken):
    own = threading.local()  # a client has one stream at a time

    def call():
        if not hasattr(own, "client"):
            own.client = clients.new(replicas)
        heard = queue.Queue()
        own.client.start_stream(lambda result, error: heard.put(error))
        own.client.async_stream_infer("sleepy", clients.sleepy_request(20)[2])
        error = heard.get(timeout=PATIENCE)
        own.client.stop_stream()
        return error

    with Clients("grpc") as clients:
        assert share_of_the_broken(broken, call) < 0.15


def test_a_replica_that_gives_a_quick_400_for_what_others_answer_draws_few_calls(replicas, broken):
    def call():
        try:
            clients.sleepy(client, 20)
        except InferenceError as error:
            assert error.status() == "400"
            return error

    with Clients("http") as clients:
        client = clients.new(replicas, PATIENCE)
        assert share_of_the_broken(broken, call) < 0.25


class Listed(Resolver):
    interval = 0.05

    def __init__(self, *addresses):
        self.addresses = addresses

    def resolve(self):
        return self.addresses


def test_a_call_that_waits_out_a_retry_after_goes_to_a_replica_that_is_added(replicas, http_clients):
    def busy(request):
        return (429, {"Retry-After": 60}, b"") if request.command == "POST" else (200, {}, b'{"name": "triton"}')

    with scripted_http(busy) as (address, requests), ThreadPoolExecutor() as pool:
        listed = Listed(address)
        with contextlib.closing(http_clients.new(listed, 2 * PATIENCE)) as client:
            call = pool.submit(http_clients.sleepy, client, 0)
            wait_until(lambda: any(each.command == "POST" for each in requests), "the call has been sent")
            wait_until(lambda: not client.replicas()[0].in_flight, "the call has been refused")
            listed.addresses += (replicas[0].http_address,)
            assert call.result(PATIENCE / 4) == "a"  # well before the pause is over
