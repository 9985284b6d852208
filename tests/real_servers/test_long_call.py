"""A long call blocks KServe, which then answers no probe. That silence must not end the call."""

import pytest

from resilient_infer import Client

from ..support.clock import SkippingClock
from ..support.echoes import Echo, executions
from ..support.plain import V2
from ..support.servers import url
from ..support.waiting import wait_until

pytestmark = pytest.mark.servers


@pytest.mark.parametrize("protocol", V2)
def test_a_long_call_among_quick_ones_is_answered_and_runs_at_most_twice(kserves, callers, monkeypatch, protocol):
    clock = SkippingClock(monkeypatch)
    client = callers.enter_context(Client(url(kserves, protocol), protocol))
    echo = Echo(client, protocol)
    for _ in range(30):
        echo("blocking", delay=0.02)
    for replica in kserves:
        replica.hold()
        callers.callback(replica.release)
    call = callers.submit(echo, "blocking", timeout=600, held=1, tag="long")

    def blocked_replicas_are_out():
        blocked = {each.address_for(protocol) for each in kserves if "long" in each.seen("started")}
        return blocked and blocked <= {each.address for each in client.replicas() if each.state == "out"}

    for seconds in (3, 32):  # the first skip gives a copy the time to start and to block its replica too
        wait_until(lambda: call.done() or blocked_replicas_are_out(), "each replica that runs the call is out")
        clock.skip(seconds, call)
    for replica in kserves:
        replica.release()
    assert call.result()
    assert executions(kserves).count("long") <= 2
