"""One address, with one server or a balancer behind it."""

import pytest

from resilient_infer import Policy, Reason
from resilient_infer._core import one_address
from resilient_infer._core.one_address import Front
from resilient_infer._core.terms import Kind, Listing, Wire
from resilient_infer._triton.core.terms import SequenceStep, TritonSpec
from resilient_infer.events import ReplicaChanged

from .world import HTTP, World, failed, shares

pytestmark = pytest.mark.once

wires = pytest.mark.parametrize("wire", [Wire(), HTTP], ids=["grpc", "http"])


def behind(servers, **options):
    return World(servers, **{"front": Front.POSSIBLE, **options})


def step(world, sequence, start=False, end=False):
    return world.start(spec=TritonSpec(Kind.INFER, "m", sequence=SequenceStep(sequence, start, end)))


@wires
@pytest.mark.parametrize(("callers", "connections"), [(1, 1), (3, 3), (100, 8)])
def test_connections_open_as_concurrency_asks_and_close_again(wire, callers, connections):
    world = behind(1, wire=wire, latency=0.2)
    world.callers(callers, 5)
    world.run(5)
    assert len(world.cluster.membership.members) == connections
    world.callers(1, 60)
    world.run(60)
    assert len(world.cluster.membership.members) == 1
    assert [(each.address, each.state) for each in world.cluster.snapshot(world.now)] == [("vip", "up")]


@wires
@pytest.mark.parametrize("callers", [1, 4, 16])
def test_new_servers_get_their_share_and_no_call_is_cut(wire, callers):
    taken = []
    for seed in range(8):
        world = behind(1, seed=seed, wire=wire, latency=1.0)
        jobs = world.callers(callers, 90)
        world.at(5, setattr, world, "listed", ["a", "b", "c"])
        world.assert_at_rest()
        assert not failed(jobs) and world.executions == len(jobs)
        late = shares([job for job in jobs if job.began > 30])
        taken.append(1 - late["a"] / late.total())
    assert 0.55 < sum(taken) / len(taken) < 0.8


def test_a_connection_that_works_is_kept_while_new_connections_hang():
    world = behind(1)
    jobs = world.callers(1, 60, timeout=0.5)
    world["b"].set("dropping")
    world.at(1, setattr, world, "listed", ["b"])
    world.assert_at_rest()
    assert not failed(jobs) and set(shares(jobs)) == {"a"}
    assert not world.seen(ReplicaChanged)


@pytest.mark.parametrize("mode", ["down", "loading", "frozen", "dead workers", "missing"])
@pytest.mark.parametrize("front", [Front.POSSIBLE, Front.BALANCER])
@pytest.mark.parametrize("callers", [1, 6])
def test_one_bad_server_behind_the_address_fails_no_call(mode, front, callers):
    for seed in range(4):
        world = behind(3, seed=seed, front=front, latency=0.1)
        jobs = world.callers(callers, 25, timeout=5, can_block=seed % 2)
        world.at(3 + seed, world["abc"[seed % 3]].set, mode)
        world.run(50)
        assert not failed(jobs)


@wires
def test_the_last_answers_of_a_server_behind_a_proxy_draw_no_resend(wire):
    for seed in range(10):
        world = behind(1, seed=seed, wire=wire)
        jobs = world.callers(24, 4)
        world.at(1, world["a"].set, "bad gateway")
        world.at(3, world["a"].set, "up")
        world.assert_at_rest()
        assert not failed(jobs)
        assert any(job.kinds == ["first", "retry"] for job in jobs)


def test_a_connection_to_a_server_that_fails_every_call_is_soon_replaced():
    world = behind(2)
    world.calls(5)
    world[world.jobs[-1].route[0]].set("raising")
    jobs = world.traffic(10, 8)
    world.run(9)
    assert 0 < len(failed(jobs)) <= 5


@wires
def test_one_server_gets_no_more_work_than_it_would_from_a_plain_client(wire):
    world = behind(1, wire=wire)
    world.calls(50)
    slow = world.call(duration=lambda server: 1.0)
    raising = world.call(raises=True)
    assert (slow.kinds, raising.kinds, raising.reason) == (["first"], ["first"], Reason.NO_RETRY_LEFT)


def test_only_a_declared_balancer_is_hedged():
    world = behind(2, front=Front.BALANCER)
    world.calls(50)
    stalled = []
    job = world.call(duration=lambda server: 0.02 if stalled.append(server) or len(stalled) > 1 else 5.0)
    assert job.kinds == ["first", "hedge"] and job.took < 0.2


@wires
def test_a_full_server_is_given_its_pause_on_every_connection(wire):
    world = behind(1, wire=wire)
    world.callers(8, 1)
    world.run(2)
    world["a"].set("full")
    job = world.call()
    assert len(job.sent) == 3 and job.took >= 0.1


@wires
@pytest.mark.parametrize(("mode", "model"), [("missing", "typo"), ("unloaded", "m")])
def test_a_model_that_is_not_there_fails_quickly_and_costs_little(wire, mode, model):
    world = behind(1, wire=wire)
    world.callers(8, 1)
    world.run(2)
    world["a"].set(mode)
    before = len(world["a"].arrivals)
    jobs = world.traffic(20, 30, model=model)
    world.assert_at_rest()
    assert {job.reason for job in jobs} == {Reason.UNKNOWN_MODEL}
    assert max(job.took for job in jobs) < 0.6
    assert len(world["a"].arrivals) - before <= len(jobs) + 30 * one_address.PLAIN[1], (
        "each connection is asked once a second"
    )


@wires
def test_an_outage_is_one_warning_and_few_connections(wire):
    world = behind(1, wire=wire, latency=0.2)
    jobs = world.callers(20, 70)
    world.at(5, world["a"].set, "down")
    world.at(65, world["a"].set, "up")
    world.run(30)
    assert world.status("vip").state == "out"
    world.assert_at_rest()
    assert not failed(jobs) and max(job.took for job in jobs) < 61
    assert [event.state for event in world.seen(ReplicaChanged)] == ["out", "up"]
    assert world.status("vip").state == "up" and world.dialled < 7 * 70


@wires
def test_sequences_and_loaded_models_keep_their_connection(wire):
    world = behind(3, wire=wire, latency=0.2)
    world.callers(4, 100)
    steps = {1: [step(world, 1, start=True)], 2: [step(world, 2, start=True)]}
    for _ in range(20):
        world.run(5)
        for sequence, made in steps.items():
            made.append(step(world, sequence))
    world.run(1)
    assert [made[-1].total for made in steps.values()] == [21, 21]
    world.triton.add_model("ours", "load")
    jobs = world.traffic(1, 60, model="ours")
    world.run(61)
    assert len(shares(jobs)) == 1


def test_the_dedicated_connection_moves_on_once_it_holds_nothing():
    world = behind(3)
    jobs = []
    for sequence in range(100):
        jobs.append(step(world, sequence + 1, start=True, end=True))
        world.run(1)
    assert not failed(jobs) and len(shares(jobs)) > 1


def test_over_http_each_open_sequence_has_a_socket_of_its_own():
    world = behind(3, wire=HTTP)
    sockets = [step(world, sequence, start=True).sent[0].route.socket for sequence in (1, 2, 3)]
    step(world, 2, end=True)
    world.run(1)
    assert sockets == [1, 2, 3] and step(world, 4, start=True).sent[0].route.socket == 2


def test_over_http_a_declared_balancers_dedicated_connection_takes_one_call_at_a_time():
    world = behind(3, wire=HTTP, front=Front.BALANCER)
    world.triton.add_model("m", "load")
    jobs = [world.start() for _ in range(5)]
    world.assert_at_rest()
    assert not failed(jobs) and world[jobs[0].route[0]].most_running == 1


def test_new_sockets_are_vetted_only_where_a_loss_would_cost_a_call():
    world = behind(1, wire=HTTP)
    assert not world.call().sent[0].route.must_vet
    assert world.call(policy=Policy(idempotent=False)).sent[0].route.must_vet
    job = world.start()
    world.run(0.01)
    world["a"].set("down")
    world["a"].set("up")
    world.run(1)
    assert [attempt.route.must_vet for attempt in job.sent] == [False, True]
    world.run(61)
    assert not world.call().sent[0].route.must_vet


def test_a_name_may_have_one_address_and_then_several():
    world = World(1, dns=True, new_membership=one_address.membership_for(Front.POSSIBLE, None))
    jobs = world.callers(6, 40)
    sequence = [step(world, 1, start=True)]
    for listed in ("abc", "a", "ab", "a"):
        world.run(10)
        world.cluster.looked_up(0, Listing(tuple(listed)), None, world.now)
        world.listed = list(listed)
        sequence.append(step(world, 1))
        assert len(world.cluster.snapshot(world.now)) == len(listed)
    world.assert_at_rest()
    assert not failed(jobs) and set(shares(jobs)) == {"a", "b", "c"} and sequence[-1].total == 5


def test_a_connection_that_was_being_replaced_when_calls_paused_is_looked_after():
    world = World(1, front=Front.POSSIBLE)
    answer = world["a"].probe
    world["a"].probe = lambda probe: (0.5, answer(probe)[1])
    membership = world.cluster.membership
    for _ in range(300):  # some renewal begins just before the ticks stop
        world.call()
        world.run(world.random.uniform(7, 9))
        assert all(each.route in membership.connections for each in membership.members)
    world.assert_at_rest()


def test_a_call_that_waits_on_a_frozen_server_is_one_warning():
    world = behind(3)
    world.calls(10)
    job = world.start(policy=Policy(idempotent=False), duration=lambda _: 5000)
    world.traffic(10, 100, timeout=3)
    world.run(1)
    world.listed.remove(job.route[0])
    world[job.route[0]].set("frozen")
    world.run(100)
    assert [event.state for event in world.seen(ReplicaChanged)] == ["out", "up"]


@pytest.mark.parametrize("seed", range(5))
def test_a_server_may_drain_and_exit_while_a_connection_is_being_renewed(seed):
    world = behind(2, seed=seed, front=Front.BALANCER)
    world.traffic(1, 30, timeout=1)
    successors = world.cluster.membership._successors
    world.run(25, until=lambda: bool(successors))
    world.run(0.01)
    world.connections[next(iter(successors)).route].set("loading")
    for _ in range(2):
        world.start(timeout=0.03)
    world.run(0.04)
    world.set_all("down")
    world.after(3, world.set_all, "up")
    world.assert_at_rest()
    assert world.jobs[-1].reason is None
