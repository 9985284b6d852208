"""A `predict` that blocks KServe's event loop, so that a busy replica looks like a frozen one."""

from collections import Counter

import pytest

from resilient_infer import Policy
from resilient_infer._transport.http import HttpMessage
from resilient_infer.events import ReplicaChanged

from ..support.echoes import executions
from ..support.plain import KSERVE, Plain
from ..support.waiting import wait_until

pytestmark = pytest.mark.servers

LIVENESS = HttpMessage("GET", "v2/health/live")


def burst(callers, echoes, count, delay):
    return [callers.submit(echoes[each % len(echoes)], "blocking", delay=delay) for each in range(count)]


@pytest.mark.parametrize("protocol", KSERVE)
def test_a_burst_is_spread_and_no_replica_is_ejected(kserves, callers, events, protocol):
    calls = burst(callers, callers.ours(kserves, [protocol]), 12, delay=1)
    wait_until(lambda: kserves[0].seen("started"), "the burst has begun")
    with pytest.raises(RuntimeError, match=r"DEADLINE_EXCEEDED|timed out"):
        callers.plain(kserves[0], protocol).call("nope", timeout=0.2)  # an idle server would say so at once
    shares = Counter(call.result() for call in calls)
    assert sorted(shares) == ["a", "b", "c"] and max(shares.values()) <= 5
    assert not [event for event in events if isinstance(event, ReplicaChanged)]
    assert len(executions(kserves)) <= 1.1 * len(calls)


@pytest.fixture
def prober(kserve):
    """Its connection is open already. A new one takes KServe several turns of its loop, and a call may block each."""
    with Plain("v2-http", kserve.address_for("v2-http"), {"Connection": "keep-alive"}) as plain:
        assert plain.send(LIVENESS).status == "OK"
        yield plain


def most_calls_that_overtake_liveness(server, prober, calls):
    """Not counting the one that was running when it was asked."""
    most = 0
    while not all(call.done() for call in calls):
        before = set(server.seen("started"))
        assert prober.send(LIVENESS).status == "OK"
        most = max(most, len(set(server.seen("finished")) - before))
    return most


@pytest.mark.parametrize("protocol", KSERVE)
def test_with_max_in_flight_liveness_waits_behind_one_call_at_most(kserve, callers, prober, protocol):
    calls = burst(callers, callers.ours([kserve], [protocol], policy=Policy(max_in_flight=1)), 6, delay=0.3)
    # One may begin between our look at the log and the request's arrival, and then none was running.
    assert most_calls_that_overtake_liveness(kserve, prober, calls) <= 1
    assert [call.result() for call in calls] == ["a"] * len(kserve.seen("started"))


def test_plain_clients_keep_liveness_waiting_behind_many_calls(kserve, callers, prober):
    plain = callers.plain(kserve, "v2-http")
    calls = [callers.submit(plain.call, "blocking", delay=0.3, tag=each) for each in range(8)]
    assert most_calls_that_overtake_liveness(kserve, prober, calls) > 1


def test_killing_a_replica_in_the_middle_of_a_burst_fails_no_call(kserves, callers):
    victim = kserves[-1]
    echoes = callers.ours(kserves, KSERVE)
    calls = burst(callers, echoes, 18, delay=0.5)
    wait_until(lambda: victim.seen("started"), "the burst has begun")
    control = callers.submit(callers.plain(victim, "v2-http").call, "async", delay=60)
    wait_until(lambda: all(echo.client.replicas()[-1].in_flight for echo in echoes), "each client has calls there")
    victim.kill()
    assert {"a", "b"} <= {call.result() for call in calls}
    assert isinstance(control.exception(), RuntimeError)
