"""`Policy.fail_fast_after`, and readiness that heeds failures, in simulation."""

import pytest

from resilient_infer import Policy, Reason
from resilient_infer._core.health_check import FAILURE_HOLDS
from resilient_infer._core.one_address import Front
from resilient_infer._core.terms import CallSpec, Finding, Kind, ProbeResult, Wire

from .world import HTTP, NO, SUCCESS, World, failed

pytestmark = pytest.mark.once

FAST = Policy(fail_fast_after=0.5)
SHAPES = {
    "list": {"replicas": 2},
    "name": {"replicas": 2, "dns": True},
    "one address": {"replicas": 1, "front": Front.POSSIBLE},
    "balancer": {"replicas": 2, "front": Front.BALANCER},
    "failover": {"replicas": 1, "standbys": ["h"]},
}


@pytest.mark.parametrize("wire", [Wire(), HTTP], ids=["grpc", "http"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("mode", ["down", "loading", "bad gateway"])
def test_calls_fail_at_once_in_an_outage_and_succeed_soon_after_it(wire, shape, mode):
    world = World(**SHAPES[shape], wire=wire, policy=FAST)
    jobs = world.traffic(40, 20, timeout=5)
    world.at(3, world.set_all, mode)
    world.at(13, world.set_all, "up")
    world.assert_at_rest()
    during = [job for job in jobs if 4.5 < job.began < 12.5]
    assert {job.reason for job in during} <= {Reason.OUTAGE, Reason.LOST_TWICE}
    assert sum(job.took > 0.1 for job in during) == 0 and max(job.took for job in jobs) < 1.5
    assert all(job.call.ending.reply for job in during), "with the cause"
    assert not failed([job for job in jobs if job.began > 15])


def test_a_shorter_outage_is_waited_out():
    world = World(policy=Policy(fail_fast_after=2))
    jobs = world.traffic(40, 10, timeout=5)
    for second in (2, 5, 8):
        world.at(second, world.set_all, "loading")
        world.at(second + 1, world.set_all, "up")
    world.assert_at_rest()
    assert not failed(jobs)


def test_one_usable_replica_is_no_outage_however_busy():
    world = World(policy=Policy(fail_fast_after=0, max_in_flight=1), latency=1)
    world["a"].set("down")
    world["b"].set("loading")
    jobs = [world.start() for _ in range(10)]
    world.assert_at_rest()
    assert not failed(jobs)


@pytest.mark.parametrize("wire", [Wire(), HTTP], ids=["grpc", "http"])
@pytest.mark.parametrize("shape", SHAPES)
def test_on_a_frozen_fleet_new_calls_fail_and_those_under_way_run_on(wire, shape):
    world = World(**SHAPES[shape], wire=wire, policy=FAST)
    jobs = world.traffic(20, 20)
    world.at(3, world.set_all, "frozen")
    world.at(15, world.set_all, "up")
    world.assert_at_rest()
    assert {(job.reason, job.took) for job in jobs if 9 < job.began < 15} == {(Reason.OUTAGE, 0)}
    assert not failed([job for job in jobs if job.sent or job.began > 17])


@pytest.mark.parametrize(("mode", "longest"), [("missing", 1), ("dead workers", 2.5)])
def test_a_replica_that_lacks_the_model_or_its_workers_is_no_reason_to_wait(mode, longest):
    world = World(2, policy=FAST)
    world["b"].set(mode)
    jobs = world.traffic(20, 10, timeout=5)
    world.at(2, world["a"].set, "down")
    world.assert_at_rest()
    assert max(job.took for job in jobs) < longest


def test_calls_that_are_not_idempotent_fail_fast_too():
    world = World(2, policy=Policy(fail_fast_after=0.5, idempotent=False))
    jobs = world.traffic(20, 15, timeout=5)
    world.at(2, world.set_all, "loading")
    world.at(12, world.set_all, "up")
    world.assert_at_rest()
    assert max(job.took for job in jobs) < 1 and not failed([job for job in jobs if job.began > 13])


def test_dead_workers_get_one_call_at_a_time_which_finds_them_back():
    world = World(2, policy=FAST)
    jobs = world.traffic(20, 70, timeout=5)
    world.at(3, world.set_all, "dead workers")
    world.at(60, world.set_all, "up")
    world.assert_at_rest()
    during = [job for job in jobs if 10 < job.began < 58]
    assert sum(job.took > 0.1 for job in during) < 0.15 * len(during)
    assert not failed([job for job in jobs if job.began > 62])


@pytest.mark.parametrize("after", [0, 0.5])
@pytest.mark.parametrize("mode", ["down", "loading"])
def test_what_was_known_before_a_pause_fails_no_call(after, mode):
    world = World(policy=Policy(fail_fast_after=after))
    world.call()
    world.set_all(mode)
    assert world.call().reason is Reason.OUTAGE
    world.run(8)
    world.set_all("up")
    assert world.call().reason is None


def test_a_name_without_addresses_and_its_first_lookup():
    world = World(dns=True, policy=Policy(fail_fast_after=0))
    world.lookup_takes = 2
    assert world.call().reason is None
    empty = World(0, dns=True, policy=FAST)
    assert (empty.call(timeout=60).reason, empty.call(timeout=60).took) == (Reason.OUTAGE, 0)


def test_it_is_set_by_model_and_an_unknown_model_is_still_named():
    world = World(policy=Policy(models={"m": {"fail_fast_after": 0}}))
    world.set_all("missing")
    assert [job.reason for job in world.calls(3)] == [Reason.UNKNOWN_MODEL] * 3
    world.set_all("down")
    assert [world.call(model=name, timeout=3).reason for name in "mn"] == [Reason.OUTAGE, Reason.DEADLINE]


def is_ready(world, *, heeds_failures=True):
    job = world.call(spec=CallSpec(Kind.CHECK, "m", heeds_failures=heeds_failures))
    return job.reason is None and bool(job.call.ending.address)


@pytest.mark.parametrize("shape", SHAPES)
def test_readiness_heeds_dead_workers_and_recovers_without_traffic(shape):
    world = World(**SHAPES[shape])
    world.calls(5)
    world.set_all("dead workers")
    assert is_ready(world), "nothing is known yet"
    world.calls(3)
    assert (is_ready(world), is_ready(world, heeds_failures=False)) == (False, True)
    world.run(FAILURE_HOLDS)
    assert is_ready(world)


def test_one_replica_that_works_is_enough():
    world = World(2)
    world["a"].set("dead workers")
    assert not failed(world.calls(5)) and is_ready(world)


def test_a_restart_is_ready_at_once():
    world = World(2)
    world.calls(5)
    world.set_all("dead workers")
    world.calls(2)
    world.set_all("down")
    world.run(1)
    world.set_all("up")
    assert is_ready(world)


def test_a_model_that_has_finished_loading_is_ready_at_once():
    world = World(1)
    world.set_all("loading")
    world.call(timeout=1)
    assert not is_ready(world)
    world.set_all("up")
    assert is_ready(world)


def test_a_server_that_refuses_calls_and_says_that_it_is_ready_is_not():
    world = World(1)
    server, reply = world["a"], world["a"].reply
    server.set("loading")
    server.probe = lambda probe: (0.001, ProbeResult(Finding.READY))
    server.reply = lambda attempt, verdict: reply(attempt, SUCCESS if verdict is NO else verdict)
    world.call(timeout=1)
    assert (is_ready(world), is_ready(world, heeds_failures=False)) == (False, True)
