"""Outages, probes and lookups."""

from dataclasses import replace

import pytest

from resilient_infer import Outcome, Policy, Reason
from resilient_infer._core.one_address import Front
from resilient_infer._core.terms import CallSpec, Finding, Kind, ProbeResult
from resilient_infer.events import Waiting

from .world import HTTP, NO, REFUSAL, World, failed, shares

pytestmark = pytest.mark.once

CHECK = CallSpec(Kind.CHECK, "m")


def outage(mode="down", replicas=1, **options):
    world = World(replicas, **options)
    world.calls(3)
    world.set_all(mode)
    return world


@pytest.mark.parametrize("mode", ["down", "loading"])
def test_calls_wait_through_an_outage_and_hardly_touch_the_server(mode):
    world = outage(mode)
    jobs = world.traffic(5, 100)
    world.run(100)
    assert len(world["a"].arrivals) < 120
    assert world["a"].probes < 220
    world.set_all("up")
    world.run(2)
    assert not failed(jobs)
    assert len(world.seen(Waiting)) == 1


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("place", [{}, {"front": Front.POSSIBLE}, {"front": Front.POSSIBLE, "wire": HTTP}])
@pytest.mark.parametrize("was_down", [False, True])
def test_a_call_that_is_not_idempotent_leaves_it_to_probes_to_try_a_loading_model(was_down, place, seed):
    """A refusal would fail it if the model were ready by the time of the check."""
    world = outage("down" if was_down else "loading", policy=Policy(idempotent=False), seed=seed, **place)
    jobs = [world.start() for _ in range(3)]
    world.run(2)
    world.set_all("loading")
    world.run(2)
    arrivals = len(world["a"].arrivals)
    later = world.traffic(1, 20)
    world.run(20)
    assert len(world["a"].arrivals) == arrivals
    world.set_all("up")
    world.run(2.5)
    assert not failed([*jobs, *later])


@pytest.mark.parametrize(("finding", "within"), [(Finding.ANSWERED, 1.5), (Finding.NOT_READY, 31)])
def test_probes_that_never_find_the_model_ready_do_not_hide_it_for_good(finding, within):
    world = outage("loading", policy=Policy(idempotent=False))
    world["a"].probe = lambda _: (0.001, ProbeResult(finding, world["a"].traits))
    world.after(0.5, world.set_all, "up")
    job = world.call(timeout=100)
    assert job.reason is None
    assert job.took < within


def test_waiters_are_released_gradually_after_one_trial():
    world = outage(latency=5.0)
    jobs = [world.start() for _ in range(500)]
    world.run(3)
    world.set_all("up")
    world.run(10)
    sent = sorted(job.sent[-1].started for job in jobs)
    assert not failed(jobs)
    assert sent[1] - sent[0] >= 0.1
    assert 0.7 < sent[-1] - sent[0] < 1.5


def test_a_call_with_a_deadline_waits_for_all_of_it_and_names_the_cause():
    world = outage()
    world.start()
    world.run(0.01)
    job = world.call(timeout=300)
    assert (job.reason, job.took) == (Reason.DEADLINE, pytest.approx(300))
    assert job.call.ending.reply[1] is Outcome.NOT_SENT
    assert len(job.call.ending.attempts) <= 64


@pytest.mark.parametrize(("has_answered", "max_wait", "wait"), [(True, None, 120), (False, None, 10), (False, 40, 40)])
def test_how_long_a_call_without_a_deadline_waits(has_answered, max_wait, wait):
    world = World(1, policy=Policy(max_wait=max_wait))
    world.calls(has_answered)
    world.set_all("down")
    job = world.call()
    assert (job.reason, job.took) == (Reason.OUTAGE, pytest.approx(wait, abs=0.01))


def test_after_a_long_outage_calls_fail_at_once_but_each_still_tries():
    world = outage()
    world.call()
    assert all(job.took < 0.01 and len(job.sent) == 1 for job in world.calls(5))
    world.set_all("up")
    assert world.call().reason is None


def test_an_outage_long_ago_does_not_shorten_the_next_wait():
    world = outage()
    world.call()
    world.run(3600)
    world.after(50, world.set_all, "up")
    assert world.call().reason is None


def test_without_waiting_a_call_still_goes_elsewhere():
    world = World(policy=Policy(max_wait=0))
    job = world.start()
    world.run(0.005)
    world[job.route[0]].set("down")
    assert not failed([*world.calls(10), job])


def test_a_call_may_run_for_longer_than_it_may_wait():
    assert World(1).call(duration=lambda _: 1000).reason is None


def test_waiters_are_bounded():
    world = outage(policy=Policy(max_waiters=5))
    jobs = [world.start() for _ in range(8)]
    world.run(0.01)
    assert [job.reason for job in jobs if job.ended] == [Reason.TOO_MANY_WAITERS] * 3


def test_a_cancelled_waiter_starts_no_further_attempt():
    world = outage()
    job = world.start()
    world.run(0.5)
    job.cancel(Reason.CANCELLED)
    attempts = len(job.sent)
    world.set_all("up")
    world.assert_at_rest()
    assert (job.reason, len(job.sent)) == (Reason.CANCELLED, attempts)


@pytest.mark.parametrize("mode", ["down", "loading", "frozen", "missing"])
def test_a_replica_takes_calls_soon_after_it_returns_however_long_it_was_out(mode):
    world = World()
    world.calls(30)
    world["a"].set(mode)
    jobs = world.traffic(20, 110)
    world.run(100)
    world["a"].set("up")
    back = world.now
    world.run(10)
    assert min(job.began for job in jobs if job.began > back and job.route == ["a"]) < back + 2.5


def test_probes_are_few_and_stop_when_the_client_is_idle():
    world = outage(replicas=8)
    world.call(timeout=60)
    world.run(5)
    probes = sum(server.probes for server in world.servers.values())
    assert probes <= 10 + 5 * 65
    world.assert_at_rest()
    assert sum(server.probes for server in world.servers.values()) == probes


def test_healthy_replicas_are_probed_once():
    world = World()
    world.traffic(50, 30)
    world.assert_at_rest()
    assert [world[name].probes for name in "abc"] == [1, 1, 1]


def test_a_new_address_is_found_and_ramps_up():
    world = World(2, dns=True, latency=1.0)
    jobs = world.traffic(60, 20)
    world.run(2)
    world.listed = ["a", "b", "c"]
    world.run(25)
    first = world["c"].arrivals[0]
    assert first < 5.2
    assert sum(arrival < first + 0.8 for arrival in world["c"].arrivals) == 1
    assert shares(jobs[-300:])["c"] > 80
    assert world.lookups <= 6


def test_a_failure_brings_the_next_lookup_forward():
    world = World(1, dns=True)
    world.call()
    world["a"].set("down")
    world.listed = ["b"]
    assert world.call().took < 1.2


def test_an_address_that_leaves_finishes_its_calls_and_gets_no_more():
    world = World(1, dns=True)
    slow = world.start(duration=lambda _: 8)
    world.run(1)
    world.listed = ["b"]
    world.run(5)
    assert shares(world.calls(5)) == {"b": 5}
    world.assert_at_rest()
    assert (slow.reason, slow.route) == (None, ["a"])
    assert [route.address for route in world.cluster.membership.connections] == ["b"]


@pytest.mark.parametrize("answer", [None, []])
def test_replicas_that_work_outlast_a_failed_or_empty_lookup(answer):
    world = World(2, dns=True)
    world.call()
    world.listed = answer
    jobs = world.traffic(5, 20)
    world.run(21)
    assert not failed(jobs)


def test_a_name_without_addresses_is_waited_for_and_named():
    world = World(0, dns=True)
    assert world.call(timeout=2).call.ending.reply == "no name"
    world.after(3, setattr, world, "listed", ["a"])
    assert world.call().reason is None


def test_one_yes_answers_a_health_method_and_invites_the_replica_back():
    world = outage(replicas=3)
    world.call(timeout=20)
    world.run(4)
    world["b"].set("loading")
    world["c"].set("up")
    job = world.call(spec=CHECK)
    assert job.call.ending.reply[:2] == ("c", Outcome.SUCCESS)
    assert world.status("c").state == "recovering"


def test_a_health_method_never_waits():
    world = outage(replicas=3)
    job = world.call(spec=CHECK)
    assert (job.reason, len(job.sent), job.took < 0.01) == (Reason.OUTAGE, 3, True)
    world["b"].set("loading")
    job = world.call(spec=CHECK)
    assert (job.reason, job.call.ending.reply[1]) == (None, NO.outcome)


@pytest.mark.parametrize(("others", "within"), [("up", 0.3), ("loading", 2)])
def test_a_frozen_replica_does_not_hang_a_health_method(others, within):
    world = outage(others, replicas=3)
    world["a"].set("frozen")
    job = world.call(spec=CHECK, can_block=True)
    assert (job.reason, job.took < within) == (None, True)


def test_an_address_that_never_completes_a_connection_is_not_tried_for_ever():
    world = World(2)
    world.set_all("dropping")
    job = world.call()
    assert (job.reason, job.took < 30) == (Reason.OUTAGE, True)


def test_an_earlier_wait_does_not_shorten_a_later_one():
    world = outage(policy=Policy(max_wait=20))
    world.after(1, world.set_all, "up")
    world.after(26, world.set_all, "down")
    world.after(28, world.set_all, "up")
    assert world.call(duration=lambda _: 30).reason is None


def told_to_stay_away(monkeypatch, mode, **options):
    monkeypatch.setitem(REFUSAL, mode, replace(REFUSAL[mode], retry_after=15))
    world = World(1, dns=True, **options)
    world.calls(3)
    world["a"].set(mode)
    return world


@pytest.mark.parametrize("mode", ["full", "loading"])
def test_a_call_that_waits_out_a_pause_goes_to_a_replica_that_is_added(monkeypatch, mode):
    world = told_to_stay_away(monkeypatch, mode)
    jobs = [world.start() for _ in range(3)]
    world.after(1.5, setattr, world, "listed", ["a", "b"])
    world.run(3.5)
    assert not failed(jobs)


def test_calls_that_wait_out_a_pause_count_as_waiters(monkeypatch):
    world = told_to_stay_away(monkeypatch, "full", policy=Policy(max_waiters=5))
    jobs = [world.start() for _ in range(8)]
    world.run(1)
    assert [job.reason for job in jobs if job.ended] == [Reason.TOO_MANY_WAITERS] * 3


@pytest.mark.parametrize("spec", [None, CHECK])
def test_after_an_idle_hour_no_call_goes_to_a_stale_address(spec):
    world = World(1, dns=True)
    world.call()
    world.run(3600)
    world.listed = ["b"]
    jobs = [world.start(spec=spec) for _ in range(5)]
    world.run(0.1)
    assert not failed(jobs) and [job.route for job in jobs] == [["b"]] * 5


@pytest.mark.parametrize(("timeout", "within"), [(None, 1.1), (0.2, 0.15)])
def test_a_lookup_that_hangs_after_an_idle_hour_fails_no_call(timeout, within):
    world = World(1, dns=True)
    world.call()
    world.run(3600)
    world.cluster.looked_up = lambda *_: None
    job = world.call(timeout=timeout)
    assert (job.reason, job.took < within) == (None, True)
