"""One execution in fifty stalls."""

import collections
import contextlib
from functools import partial

import pytest

from resilient_infer import Policy, Reason
from resilient_infer.events import Resent

from ..support.load import Load
from ..support.waiting import all_leftovers, wait_until

pytestmark = pytest.mark.triton


def executions(replicas):
    return collections.Counter(request for replica in replicas for request in replica.seen("started"))


@pytest.mark.alone  # on a busy machine many calls are slow, and their useless copies spend the budget
def test_hedges_win_and_their_losers_run_on(replicas, clients, events, record_property):
    client, answered_by = clients.new(replicas), {}
    for _ in range(30):
        clients.sleepy(client, 15)
    while len(stalled := [(each.name, request) for each in replicas for request in each.seen("stalled")]) < 12:
        request_id, data, inputs = clients.sleepy_request(15)
        result = client.infer("sleepy", inputs, request_id=request_id, parameters={"stall_ms": 1000})
        assert result.as_numpy("OUT").tolist() == data.tolist()
        answered_by[request_id] = result.as_numpy("REPLICA")[0].decode()
    client.close()  # losers outlive their client
    wait_until(lambda: not all_leftovers(), "the losers have ended")
    hedges = [event for event in events if isinstance(event, Resent)]
    won = [request for name, request in stalled if answered_by[request] != name]
    assert len(won) > len(stalled) / 2
    assert max(executions(replicas).values()) == 2
    assert executions(replicas).total() <= 1.1 * len(executions(replicas)) + 10
    assert all(replica.is_running() and not replica.seen("cancelled") for replica in replicas)
    record_property("calls, stalls, hedges, wins", (len(answered_by), len(stalled), len(hedges), len(won)))


def test_the_policy_can_force_losers_to_be_cancelled(replicas, grpc_clients):
    clients = grpc_clients
    client = clients.new(replicas, policy=Policy(cancel_losers=True))
    for _ in range(30):
        clients.sleepy(client, 15)
    with Load(partial(clients.sleepy, client, 15, parameters={"stall_ms": 1000}), callers=2):
        wait_until(lambda: any(replica.seen("cancelled") for replica in replicas), "a loser is cancelled")


def test_nothing_runs_twice_if_it_is_not_idempotent(replicas, clients):
    client = clients.new(replicas, policy=Policy(idempotent=False))
    with Load(partial(clients.sleepy, client, 15, parameters={"stall_ms": 300}), 6, may_fail=True) as load:
        wait_until(lambda: sum(len(each.seen("stalled")) for each in replicas) >= 10, "ten executions have stalled")
        assert not load.failures
        with contextlib.suppress(Exception):
            clients.sleepy(client, -1)
        replicas[0].stop()
        load.wait_for(100)
    assert set(executions(replicas).values()) == {1}
    assert {error.reason for error in load.failures} <= {Reason.NOT_IDEMPOTENT}
