"""Calls that name a key, in simulation."""

import numpy as np
import pytest

from resilient_infer import Policy
from resilient_infer._core.affinity import key_for
from resilient_infer._core.terms import CallSpec, Kind

from .world import World, failed, shares

pytestmark = pytest.mark.once


def keyed(key):
    return CallSpec(Kind.INFER, "m", affinity=key_for(key))


def homes(world, count):
    return [world.call(spec=keyed(f"user-{number}")).route[-1] for number in range(count)]


def test_what_is_a_key():
    assert {key_for(each) for each in (17, "17", b"17", np.int64(17), np.str_("17"))} == {b"17"}
    assert (key_for(""), key_for(None), key_for(0)) == (None, None, b"0")
    for wrong in (1.5, True, ["a"], np.array([1, 2])):
        with pytest.raises(TypeError, match="affinity must be a string, bytes or an integer"):
            key_for(wrong)


@pytest.mark.parametrize("replicas", [4, 40])
def test_keys_spread_evenly_and_alike_in_every_process(replicas):
    world = World(replicas, seed=1)
    assert homes(world, 1000) == homes(World(replicas, seed=2), 1000)
    counts, mean = shares(world.jobs).values(), 1000 / replicas
    assert len(counts) == replicas and max(abs(count - mean) for count in counts) < 4 * mean**0.5


def test_a_death_moves_only_its_own_keys_and_they_come_back():
    world = World(4)
    before = homes(world, 200)
    world["b"].set("down")
    during = homes(world, 200)
    assert {old for old, new in zip(before, during, strict=True) if old != new} == {"b"}
    assert {new for old, new in zip(before, during, strict=True) if old == "b"} == {*"acd"}
    world["b"].set("up")
    homes(world, 50)
    assert homes(world, 200) == before and not failed(world.jobs)


@pytest.mark.parametrize(("policy", "most"), [(Policy(), 3), (Policy(max_in_flight=1), 1)])
def test_a_hot_key_spills_over(policy, most):
    world = World(4, policy=policy)
    jobs = [world.start(spec=keyed("hot")) for _ in range(4)]
    assert all(job.sent for job in jobs) and max(shares(jobs).values()) <= most
    jobs += [world.start(spec=keyed("hot")) for _ in range(60)]
    world.assert_at_rest()
    assert len(shares(jobs)) == 4 and max(shares(jobs).values()) < 22


@pytest.mark.parametrize(("instances", "callers"), [(1, 2), (1, 3), (2, 6), (4, 9), (4, 12)])
def test_a_key_that_stays_hot_spills_over_before_it_queues(instances, callers):
    world = World(3)
    for name in world.listed:
        world[name].workers = [0.0] * instances
    jobs = world.callers(callers, 20, spec=keyed("hot"))
    world.assert_at_rest()
    assert sum(job.took for job in jobs) / len(jobs) < 1.2 * world.latency


def test_calls_at_once_with_one_key_stay_together_while_they_do_not_queue():
    world = World(3)
    jobs = world.callers(2, 20, spec=keyed("user"))
    world.assert_at_rest()
    assert len(shares(jobs)) == 1


@pytest.mark.parametrize("sigma", [0.3, 0.6])
def test_uneven_durations_are_not_taken_for_a_queue(sigma):
    world, jobs = World(3, policy=Policy(hedging=False)), []
    home = homes(world, 60)

    def call(number):
        job = world.start(spec=keyed(f"user-{number}"), duration=lambda _: 0.02 * world.random.lognormvariate(0, sigma))
        jobs.append((job, home[number]))

    for _ in range(3000):
        world.after(world.random.uniform(0, 30), call, world.random.randrange(60))
    world.assert_at_rest()
    assert sum(job.route == [wanted] for job, wanted in jobs) > 0.9 * len(jobs)


def test_a_call_with_a_key_is_hedged_and_rescued_as_usual():
    world = World(3)
    home = world[homes(world, 100)[0]]
    home.set("frozen")
    job = world.call(spec=keyed("user-0"), timeout=3)
    assert job.reason is None and job.route[0] == home.address != job.call.ending.address
    assert [each.replica for each in job.call.ending.all_attempts()] == job.route


def test_keys_keep_to_the_primary_and_spread_over_the_standby():
    world = World(2, standbys=["gh"])
    assert {*homes(world, 40)} == {*"ab"}
    world["a"].set("down")
    world["b"].set("down")
    assert homes(world, 40) == homes(world, 40) and {*homes(world, 40)} == {*"gh"}
