"""Large fleets, replicas that are leaving, and sources that refuse."""

from collections import Counter

import pytest

from resilient_infer import Reason
from resilient_infer._core import probing, subset
from resilient_infer._core.one_address import Front
from resilient_infer._core.terms import Kind, Listing, Wire
from resilient_infer._triton.core.terms import SequenceStep, TritonSpec
from resilient_infer.events import LookupFailed

from .world import HTTP, World, failed, shares

pytestmark = pytest.mark.once


def probes(world):
    return sum(server.probes for server in world.servers.values())


@pytest.mark.parametrize("wire", [Wire(), HTTP], ids=["grpc", "http"])
def test_connections_and_probes_are_bounded_with_500_replicas(wire):
    world = World(500, dns=True, wire=wire)
    jobs = world.traffic(100, 60)
    world.run(60)
    assert len(shares(jobs)) == len(world.connections) == subset.LEAST
    assert probes(world) <= probing.BURST + 60 * probing.RATE
    assert len(world.cluster.snapshot(world.now)) == 500


def test_many_processes_spread_over_the_whole_fleet():
    users = Counter(
        connection.route.address
        for seed in range(200)
        for connection in World(100, seed=seed).cluster.membership.members
    )
    assert len(users) == 100 and max(users.values()) < 2 * min(users.values())


def test_the_subset_follows_the_calls_in_flight():
    world = World(500, latency=1.0)
    burst = [world.start() for _ in range(200)]
    world.run(2)
    assert max(shares(burst).values()) <= 2
    world.traffic(2, 120)
    world.run(120)
    assert len(world.connections) <= subset.LEAST


def test_a_change_to_a_large_fleet_moves_few_connections():
    world = World(500, dns=True)
    world.call()
    before = set(world.cluster.membership.members)
    world.listed = world.listed[5:]
    world.traffic(5, 10)
    world.run(10)
    assert len(before - set(world.cluster.membership.members)) <= 5


@pytest.mark.parametrize("mode", ["down", "loading"])
def test_other_replicas_are_drafted_when_the_whole_subset_fails(mode):
    world = World(500)
    jobs = world.traffic(20, 20, timeout=5)
    world.run(5)
    for connection in world.cluster.membership.members:
        world[connection.route.address].set(mode)
    world.run(20)
    assert not failed(jobs)


def test_an_outage_of_a_large_fleet_is_no_storm():
    world = World(500)
    world.calls(40)
    world.set_all("down")
    before = world.dialled
    world.traffic(50, 30, timeout=5)
    world.run(30)
    assert world.dialled - before < 30 * 30, "however many calls and replicas there are"


def test_processes_with_different_subsets_agree_on_a_sequence():
    spec = TritonSpec(Kind.INFER, "m", sequence=SequenceStep(7, True, False))
    assert len({World(500, seed=seed).call(spec=spec).route[0] for seed in range(5)}) == 1


@pytest.mark.parametrize("front", [None, Front.POSSIBLE, Front.BALANCER])
@pytest.mark.parametrize("wire", [Wire(), HTTP], ids=["grpc", "http"])
def test_an_idle_client_sends_nothing(wire, front):
    world = World(3, dns=True, wire=wire, front=front)
    world["a"].set("down")
    world.callers(5, 2)
    world.run(7)
    sent = (probes(world), world.lookups, world.dialled)
    world.assert_at_rest()
    assert (probes(world), world.lookups, world.dialled) == sent


def test_a_leaving_replica_finishes_its_calls_and_is_used_only_if_nothing_else_serves():
    world = World(2, dns=True)
    long = [world.start(duration=lambda server: 20.0) for _ in range(2)]
    world.run(1)
    world.listing = Listing(("b",), leaving=("a",))
    world.run(5)
    assert set(shares(world.calls(20))) == {"b"}
    assert (world.status("a").state, world.status("a").why, world.status("a").in_flight) == ("out", "it is leaving", 1)
    world.run(20)
    assert not failed(long) and [len(job.sent) for job in long] == [1, 1]
    world["b"].set("loading")
    assert set(shares(world.calls(20, timeout=1))) == {"a"}
    world["b"].set("up")
    world.calls(100)
    assert set(shares(world.calls(20))) == {"b"} and not failed(world.jobs)


def test_a_refusal_fails_calls_at_once_but_only_if_there_is_no_replica():
    world = World(1, dns=True)
    refusal = world.listing = Listing(None, problem="forbidden", is_misconfigured=True)
    job = world.call(timeout=30)
    assert job.reason is Reason.BAD_TARGET and job.took < 0.1
    world.run(10)
    world.listing = None
    assert world.call().reason is None, "it is asked again before a later call fails"
    world.listing = refusal
    jobs = world.traffic(5, 20)
    world.assert_at_rest()
    assert not failed(jobs)
    assert [event.why for event in world.seen(LookupFailed)] == ["forbidden", "forbidden"]
