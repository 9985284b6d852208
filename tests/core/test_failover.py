"""A primary with standbys, in simulation."""

import itertools

import pytest

from resilient_infer import Policy, Reason
from resilient_infer._core.failover import DORMANT_AFTER, HOLD_DOWN
from resilient_infer._core.lookups import WAIT_FOR_PRIMARY
from resilient_infer._core.one_address import Front
from resilient_infer._core.terms import CallSpec, Kind, Wire
from resilient_infer._triton.core.terms import SequenceStep, TritonSpec
from resilient_infer.events import FailedOver

from .world import HTTP, World, failed, shares

pytestmark = pytest.mark.once

wires = pytest.mark.parametrize("wire", [Wire(), HTTP], ids=["grpc", "http"])


def set_primaries(world, mode):
    for name in world.listed:
        world[name].set(mode)


def moves(world):
    return [event.priority for event in world.seen(FailedOver)]


def step(sequence_id, start=False):
    return TritonSpec(Kind.INFER, "m", sequence=SequenceStep(sequence_id, start, False))


@wires
@pytest.mark.parametrize("dns", [False, True])
@pytest.mark.parametrize("mode", ["up", "down", "frozen", "loading", "raising", "dead workers"])
def test_a_standby_hears_nothing_while_one_primary_is_usable(wire, dns, mode):
    world = World(2, wire=wire, dns=dns, standbys=["gh"])
    world.after(2, world["a"].set, mode)
    jobs = world.traffic(30, 20, timeout=5, duration=lambda _: world.random.choice([0.02] * 30 + [0.5]))
    checks = [world.call(spec=CallSpec(Kind.CHECK, "m"))]
    world.run(30)
    assert not failed(jobs + checks) and not moves(world)
    assert [(world[name].arrivals, world[name].probes) for name in "gh"] == [([], 0)] * 2


@wires
def test_one_frozen_server_behind_a_balancer_is_no_reason_to_fail_over(wire):
    world = World(3, wire=wire, front=Front.BALANCER, standbys=["h"])
    world.after(2, world["a"].set, "frozen")
    world.traffic(30, 40, timeout=5)
    world.run(50)
    assert not world["h"].arrivals


def test_a_full_primary_is_still_usable():
    world = World(1, standbys=["h"], policy=Policy(max_in_flight=1))
    jobs = [world.start() for _ in range(20)]
    world.assert_at_rest()
    assert shares(jobs) == {"a": 20}


@wires
@pytest.mark.parametrize(
    ("shape", "mode"),
    [
        *itertools.product([1, 2, "name"], ["down", "frozen", "loading", "missing", "dead workers", "bad gateway"]),
        *itertools.product([40, "balancer"], ["down", "loading", "missing"]),
        ("balancer", "bad gateway"),
        ("balancer", "frozen"),
    ],
)
def test_no_call_fails_and_calls_move_once_each_way(wire, shape, mode):
    front = Front.BALANCER if shape == "balancer" else None
    count = shape if isinstance(shape, int) else 2
    world = World(count, wire=wire, front=front, dns=shape == "name", standbys=[["spare"]])
    jobs = world.traffic(20, 45, timeout=10, can_block=wire is HTTP)
    world.at(5, set_primaries, world, mode)
    world.at(19, set_primaries, world, "down")
    world.at(22, set_primaries, world, "up")
    world.run(32 + DORMANT_AFTER + 1)
    probes = world["spare"].probes
    world.assert_at_rest()
    assert not failed(jobs)
    assert moves(world) == [1, 0]
    assert 5 < world["spare"].arrivals[0] < (6 if mode == "down" else 10)
    # Connections that have not been tried look well all along, as among many primaries or behind a balancer.
    assert 22 + HOLD_DOWN * (shape in (1, 2, "name")) <= world["spare"].arrivals[-1] + 0.1 < 32
    assert world["spare"].probes == probes, "it is left alone again"


@pytest.mark.parametrize("gap", [0, 0.002, 0.01, 0.03])
def test_primaries_that_die_within_moments_of_each_other_fail_no_call(gap):
    world = World(2, standbys=["h"])
    jobs = world.callers(8, 3)
    world.at(1, world["a"].set, "down")
    world.at(1 + gap, world["b"].set, "down")
    world.assert_at_rest()
    assert not failed(jobs)


@pytest.mark.parametrize(("primaries", "victims"), [(1, 2), (2, 3), (3, 2)])
def test_a_request_that_kills_servers_reaches_a_standby_only_once_and_only_if_no_primary_is_left(primaries, victims):
    world = World(primaries, standbys=["fgh"])
    world.calls(20)
    job = world.call(poison=True)
    assert (job.reason, job.executions) == (Reason.LOST_TWICE, victims)
    assert sum(world[name].mode == "down" for name in "fgh") == (primaries < 3)


def test_calls_that_are_made_during_the_trial_do_not_put_off_the_return():
    world = World(2, standbys=["h"])
    world["b"].set("down")
    world.callers(8, 12)
    world.at(1, world["a"].set, "down")
    world.at(2, world["a"].set, "up")
    world.assert_at_rest()
    assert world["h"].arrivals[-1] < 2 + HOLD_DOWN + 1


def test_a_primary_that_keeps_crashing_does_not_get_calls_back():
    world = World(1, standbys=["h"])
    jobs = world.traffic(20, 60)
    for second in range(2, 60, 5):
        world.at(second, world["a"].set, "down")
        world.at(second + 1, world["a"].set, "up")
    world.assert_at_rest()
    assert not failed(jobs) and moves(world) == [1]
    assert max(world["a"].arrivals) < 3


def test_each_model_goes_to_the_first_part_that_has_it():
    world = World(1, standbys=["g", "h"])
    world.call()
    world["a"].set("missing")
    world["g"].set("down")
    assert world.call(model="other").route == ["a", "g", "h"]
    world["a"].set("up")
    assert (world.call().route, world.call(model="other").route) == (["a"], ["h"])


def test_a_model_that_nobody_has_fails_at_once_though_the_standby_is_down():
    world = World(1, standbys=["h"])
    world["a"].set("missing")
    world["h"].set("down")
    job = world.call()
    assert job.reason is Reason.UNKNOWN_MODEL and job.took < 0.1


def test_when_all_are_down_calls_wait_for_whichever_returns():
    for name in "ah":
        world = World(1, standbys=["h"])
        world.set_all("down")
        world.after(8, world[name].set, "up")
        job = world.call(timeout=20)
        assert (job.reason, job.route[-1]) == (None, name) and job.took < 9


def test_primaries_that_raise_for_every_request_lose_their_calls():
    world = World(2, standbys=["h"])
    world.calls(20)
    set_primaries(world, "raising")
    jobs = world.calls(60)
    assert len(failed(jobs)) <= 3 and not failed(jobs[3:]) and moves(world) == [1]


def test_a_request_that_raises_everywhere_does_not_reach_the_standby():
    world = World(2, standbys=["h"])
    for _ in range(10):
        world.calls(20)
        assert world.call(raises=True).reason is Reason.NO_RETRY_LEFT
    assert not world["h"].arrivals


@pytest.mark.parametrize(("takes", "answerer"), [(1, "a"), (60, "h")])
def test_the_first_call_waits_a_while_for_the_list_of_primaries(takes, answerer):
    world = World(1, dns=True, standbys=["h"])
    world.lookup_takes = takes
    job = world.call()
    assert job.route == [answerer] and job.took < WAIT_FOR_PRIMARY + 0.2


def test_a_primary_that_has_scaled_to_zero():
    world = World(0, dns=True, standbys=["h"])
    assert world.call(timeout=0.5).route == ["h"]
    world.listed = ["a"]
    jobs = world.traffic(10, 10)
    world.assert_at_rest()
    assert not failed(jobs) and jobs[-1].route == ["a"]


@pytest.mark.parametrize("front", [None, Front.BALANCER])
def test_a_sequence_stays_on_the_standby_where_it_began(front):
    world = World(1, front=front, standbys=["h"])
    assert world.call(spec=step(1, start=True)).route == ["a"]
    world["a"].set("down")
    assert world.call(spec=step(1)).reason is Reason.SEQUENCE_LOST
    assert world.call(spec=step(2, start=True)).route[-1] == "h"
    world["a"].set("up")
    world.traffic(10, 30)
    world.run(30)
    assert moves(world)[-1] == 0
    assert (world.call(spec=step(2)).total, world.call(spec=step(3, start=True)).route) == (2, ["a"])


def test_a_sequence_keeps_to_its_part_where_two_have_one_address():
    world = World(1, standbys=["a"])
    world["a"].set("loading")
    world.call(timeout=0.0015)
    world["a"].set("up")
    start = world.call(spec=step(1, start=True))
    assert [start.sent[-1].route.priority, world.call(spec=step(1)).sent[-1].route.priority] == [1, 1]
    assert [each.route.priority for each in world.triton.everyone()] == [0, 1]


def test_a_call_that_is_tied_to_the_standby_steers_no_other():
    world = World(1, standbys=["h"])
    world["a"].set("down")
    world.call(spec=step(1, start=True))
    world["a"].set("up")
    world.traffic(10, 20)
    world.run(20)
    world["h"].set("full")
    world.after(0.01, world["h"].set, "up")
    assert world.call(spec=step(1)).route == ["h", "h"] and world.call().route == ["a"] and moves(world) == [1, 0]
    world["a"].set("down")
    assert world.call(timeout=3).reason is None


@wires
def test_a_frozen_balancer_is_left_in_time_when_calls_are_few(wire):
    world = World(2, wire=wire, front=Front.BALANCER, standbys=["h"])
    world.callers(6, 3)
    jobs = world.traffic(2, 30, timeout=5)
    world.at(8, set_primaries, world, "frozen")
    world.run(40)
    assert not failed(jobs)


def test_a_primary_that_is_slow_to_say_yes_wakes_no_standby():
    world = World(1, standbys=["h"])
    world["a"].set("frozen")
    world.after(0.6, world["a"].set, "up")
    assert world.call(spec=CallSpec(Kind.CHECK, "m")).route == ["a"]


@pytest.mark.parametrize("mode", ["down", "frozen", "loading"])
def test_a_health_check_asks_the_standby_when_no_primary_says_yes(mode):
    world = World(2, standbys=["h"])
    set_primaries(world, mode)
    job = world.call(spec=CallSpec(Kind.CHECK, "m"))
    assert (job.reason, job.call.ending.address, len(job.route)) == (None, "h", 3)


def test_replicas_lists_the_primaries_first():
    world = World(2, standbys=["h", "g"])
    assert [each.address for each in world.cluster.snapshot(0)] == [*"abhg"]
