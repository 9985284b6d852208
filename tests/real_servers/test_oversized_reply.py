"""TorchServe stops a worker whose reply is over its limit, and says of that what it says of a crash."""

import pytest

from resilient_infer import Client, InferenceError, Outcome, Reason

from ..support import servers
from ..support.plain import TORCHSERVE
from ..support.waiting import PATIENCE

pytestmark = pytest.mark.servers

LARGE = "x" * 10_000


@pytest.fixture(scope="module")
def _torchserves(launch):
    with launch(servers.TorchServe, "a", ["max_response_size=4096"]) as made:
        yield made


@pytest.mark.parametrize("protocol", TORCHSERVE)
def test_an_outsized_request_stops_one_worker(torchserve, protocol):
    with Client(torchserve.address_for(protocol), protocol) as client:
        client.predict("echo", {}, timeout=PATIENCE)
        with pytest.raises(InferenceError, match="Worker died") as caught:
            client.predict("echo", {"echo": LARGE, "tag": "large"}, timeout=PATIENCE)
    assert caught.value.reason is Reason.CALLER_ERROR
    assert torchserve.seen("started").count("large") == 1


def test_a_crash_is_not_blamed_on_a_request_of_a_size_that_has_been_answered(torchserve, callers):
    plain = callers.plain(torchserve, "torchserve-http")
    assert plain.verdict("echo", padding=LARGE).outcome is Outcome.SUCCESS
    assert plain.verdict("echo", padding=LARGE, fail="exit").outcome is Outcome.LOST
