"""Picking and hedging."""

import pytest

from resilient_infer import Policy
from resilient_infer._core.terms import Server, Wire
from resilient_infer.events import HedgeWithheld, ReplicaChanged

from .world import HTTP, World, failed, shares

pytestmark = pytest.mark.once


def warmed(replicas=3, **options):
    world = World(replicas, **options)
    world.calls(100)
    return world


def stalling_once(seconds=5.0):
    durations = iter([seconds])
    return lambda server: next(durations, server.latency)


def test_equal_replicas_get_equal_shares():
    assert shares(World().calls(90)) == {"a": 30, "b": 30, "c": 30}


def test_a_slow_replica_is_avoided_and_gets_its_share_back():
    world = World(policy=Policy(hedging=False))
    world["a"].latency *= 10
    assert shares(world.calls(1000)[100:])["a"] < 18
    world["a"].latency /= 10
    assert shares(world.calls(1000)[700:])["a"] == pytest.approx(100, abs=2)


@pytest.mark.parametrize("latency", [0.002, 0.02, 60])
def test_a_stalled_call_is_copied_after_twice_the_usual_time(latency):
    world = warmed(latency=latency)
    usual = world.jobs[-1].call.latency.usual
    job = world.call(duration=stalling_once(100 * latency))
    assert job.kinds == ["first", "hedge"]
    assert job.route[0] != job.route[1]
    assert job.sent[1].started - job.began == pytest.approx(2 * usual)
    assert job.took < 3.2 * usual


@pytest.mark.parametrize(
    ("survives", "forced", "cancelled"),
    [(False, None, False), (True, None, True), (False, True, True), (True, False, False)],
)
def test_a_loser_is_cancelled_only_where_that_is_safe_or_asked_for(survives, forced, cancelled):
    world = World(policy=Policy(cancel_losers=forced))
    for server in world.servers.values():
        server.traits = Server(survives, True)
    world.calls(50)
    loser = world.call(duration=stalling_once()).route[0]
    assert world[loser].cancellations == cancelled
    assert world.status(loser).in_flight == (not cancelled)
    world.assert_at_rest()


def test_a_restarted_replica_is_asked_for_its_version_again():
    world = World()
    world["a"].traits = Server(True, True)
    world.calls(3)
    world["a"].set("down")
    world.calls(3)
    world["a"].traits = Server(False, True)
    world["a"].set("up")
    world.calls(100)
    assert world.cluster.membership.connection("a").liveness.server == Server(False, True)


def test_a_loser_that_never_ends_is_given_up():
    world = warmed()
    loser = world.call(duration=stalling_once(10**6)).route[0]
    world.run(61)
    assert (world[loser].cancellations, world.status(loser).in_flight) == (1, 0)


def test_the_first_success_wins_not_the_first_reply():
    world = warmed()
    job = world.start(duration=stalling_once(0.2))
    world.run(0.01)
    for name in set("abc") - set(job.route):
        world[name].set("raising")
    world.run(1)
    assert (job.kinds, job.reason, job.call.ending.reply[0]) == (["first", "hedge"], None, job.route[0])


@pytest.mark.parametrize(
    "options", [{"policy": Policy(hedging=False)}, {"policy": Policy(idempotent=False)}, {"replicas": 1}]
)
def test_no_hedge(options):
    assert warmed(**options).call(duration=stalling_once()).kinds == ["first"]


def test_no_hedge_before_anything_is_known():
    assert World().call(duration=stalling_once()).kinds == ["first"]


def test_a_process_hedges_after_its_first_few_calls_though_one_of_them_stalled():
    world = World()
    world.call(duration=stalling_once())
    world.calls(5)
    job = world.call(duration=stalling_once())
    assert job.kinds == ["first", "hedge"] and job.took < 4 * world.latency


def test_the_first_calls_of_a_quick_model_are_not_copied_for_a_delay_of_the_scheduler():
    world = World(latency=0.001)
    world.calls(10)
    assert world.call(duration=stalling_once(0.02)).kinds == ["first"]


def test_a_call_that_began_before_anything_was_known_is_copied_once_others_have_been_answered():
    world = World()
    job = world.start(timeout=3)
    world[job.route[0]].set("hung")
    world.calls(10)
    world.run(3)
    assert (job.reason, job.kinds) == (None, ["first", "hedge"])


def test_a_large_request_is_not_hedged_for_being_large():
    world = warmed()
    assert all(job.kinds == ["first"] for job in world.calls(50, size=10**7, duration=lambda _: 1.0))


def test_no_hedge_to_a_busy_fleet():
    world = warmed()
    world.traffic(500, 1)
    world.run(0.1)
    assert world.call(duration=stalling_once(0.2)).kinds == ["first"]
    assert [event.why for event in world.seen(HedgeWithheld)] == ["no other replica is free"]


def test_no_hedge_that_the_deadline_would_have_to_cancel():
    assert warmed().call(duration=stalling_once(), timeout=0.1).kinds == ["first"]


def test_hedges_that_lose_stop_hedging_until_it_is_earned_again():
    world = warmed()
    assert [len(job.sent) for job in world.calls(3, duration=lambda _: 0.055)] == [2, 1, 1]
    assert [len(job.sent) for job in world.calls(4, duration=lambda _: 0.1)] == [2, 2, 1, 1]  # clearly slow
    world.calls(100)
    assert len(world.call(duration=stalling_once(0.2)).sent) == 2


@pytest.mark.parametrize("copy_takes", [1.5, 2.5])
def test_a_long_copy_stops_the_copying_of_long_calls_whether_it_wins_or_loses(copy_takes):
    world, durations = warmed(), iter([2.0, copy_takes])
    assert len(world.call(duration=lambda _: next(durations)).sent) == 2
    world.calls(100)
    assert len(world.call(duration=lambda _: 2.0).sent) == 1


@pytest.mark.parametrize(("timeout", "answered_after"), [(3, 2), (None, 6)])
def test_long_calls_do_not_cost_a_hung_call_its_copy(timeout, answered_after):
    world = warmed()
    world.calls(3, duration=lambda _: 2.0)
    job = world.call(timeout=timeout, duration=stalling_once(10**6))
    assert job.reason is None and job.took < answered_after


def test_one_long_copy_among_many_that_helped_does_not_stop_hedging():
    world = warmed()
    for _ in range(10):
        world.call(duration=stalling_once(2.0))
        world.calls(50)
    world.run(2)
    assert len(world.call(duration=lambda _: 2.0).sent) == 2
    world.run(2)
    assert world.call(duration=stalling_once(2.0)).took < 5 * world.latency


def test_every_call_on_a_hung_model_gets_a_copy_though_probes_pass():
    world = warmed()
    world["a"].set("hung")
    jobs = [world.start() for _ in range(90)]
    world.run(3)
    assert not failed(jobs)
    assert world.cluster.models["m", ""].lost_copies.tokens > 0


@pytest.mark.parametrize("wire", [Wire(), HTTP])
@pytest.mark.parametrize(("timeout", "noticed_after"), [(3, 4), (None, 64)])
def test_a_replica_whose_calls_lose_and_then_run_out_of_time_is_taken_out(wire, timeout, noticed_after):
    world = warmed(latency=0.2, wire=wire)
    jobs = world.callers(30, noticed_after + 40, timeout=timeout)
    world.run(1)
    world["a"].set("hung")
    world.run(noticed_after)
    assert [(each.replica, each.state) for each in world.seen(ReplicaChanged)] == [("a", "out")]
    before = len(world["a"].arrivals)
    world.run(15)
    assert len(world["a"].arrivals) - before <= 4  # only trials
    world["a"].set("up")
    world.assert_at_rest()
    assert not failed(jobs) and world.seen(ReplicaChanged)[-1].state == "up"


def test_losers_that_run_out_of_time_are_no_fault_of_a_replica_that_answers_others():
    world = warmed()
    for _ in range(6):
        assert world.call(timeout=1, duration=stalling_once()).kinds == ["first", "hedge"]
        world.calls(30)
    world.assert_at_rest()
    assert not world.seen(ReplicaChanged)


def test_calls_on_a_hung_model_are_copied_in_time_for_a_deadline_of_under_ten_latencies():
    world = warmed(latency=0.4)
    jobs = world.callers(30, 10, timeout=3)
    world.run(1)
    world["a"].set("hung")
    world.assert_at_rest()
    assert not failed(jobs)


def test_a_burst_on_a_hung_model_is_copied_in_time_however_long_its_queue_might_take():
    world = warmed(latency=0.1)
    world["a"].set("hung")
    jobs = [world.start(timeout=3) for _ in range(60)]
    world.run(4)
    assert not failed(jobs)


@pytest.mark.parametrize("seed", [1, 12])
def test_a_queue_on_a_hung_model_is_copied_in_time_though_its_losers_have_made_the_replica_look_slow(seed):
    """The time that the replica seems to need for its queue then exceeds the deadline."""
    world = World(seed=seed)
    for server in world.servers.values():
        server.workers = [0.0] * 8
    jobs = world.callers(
        50, 3.5, timeout=3, can_block=True, duration=lambda _: world.latency * world.random.lognormvariate(0, 0.8)
    )
    world.at(0.5, world["a"].set, "hung")
    world.run(7)
    assert not failed(jobs)


def test_a_sync_call_blocks_unless_a_copy_could_help():
    assert warmed(latency=0.001).call(can_block=True).blocked
    assert not warmed(latency=0.05).call(can_block=True).blocked
    assert warmed(1, latency=0.05).call(can_block=True).blocked
    assert not World().call(can_block=True).blocked


def test_requests_cancelled_over_http_count_as_load_for_one_usual_latency():
    world = warmed(latency=0.5, wire=Wire(cancel_stops_work=False))
    world.traffic(300, 10, timeout=0.001)
    world.run(10)
    assert len(world.cluster.cancellation.abandoned) == pytest.approx(300 * 0.55, rel=0.2)
    world.run(0.7)
    assert len(world.cluster.cancellation.abandoned) == 0


@pytest.mark.parametrize("callers", [1, 32])
def test_a_brief_call_without_a_hedge_is_rescued_from_a_model_that_hangs(callers):
    world = World(2, latency=0.004)
    jobs = world.callers(callers, 2.5, timeout=3, can_block=True)
    world.at(0.3, world["a"].set, "hung")
    world.run(6)
    assert not failed(jobs) and any(job.blocked and job.route == ["a", "b"] for job in jobs)


def test_a_brief_call_that_is_only_slow_is_not_cut_off():
    world = warmed(latency=0.001)
    job = world.call(can_block=True, timeout=3, duration=lambda server: 2)
    world.assert_at_rest()
    assert job.blocked and job.kinds == ["first", "hedge"] and job.reason is None
    assert job.took == pytest.approx(2, abs=0.01) and not any(each.cancellations for each in world.servers.values())


def test_a_brief_call_hears_of_a_dead_worker_before_it_is_copied():
    world = warmed(latency=0.001)
    world["a"].set("dead workers")
    assert not failed(world.calls(3, can_block=True))
    assert "m" in world.status("a").models_out and not world["a"].cancellations


def test_brief_calls_are_left_alone_when_every_replica_stalls():
    world = World(2, latency=0.004)
    jobs = world.callers(8, 1, can_block=True)
    world.at(0.3, world.set_all, "hung")
    world.at(5, world.set_all, "up")
    world.assert_at_rest()
    assert not failed(jobs) and world.executions == len(jobs)


@pytest.mark.parametrize(
    ("usual", "stall", "every", "is_ready"),
    [(0.002, 0.015, 50, False), (0.002, 5.0, 400, False), (0.002, 0.04, 50, True), (0.012, 0.012, 50, True)],
)
def test_a_short_call_is_ready_for_a_hedge_only_if_hedges_would_save_more_than_that_costs(
    usual, stall, every, is_ready
):
    world = World(policy=Policy(hedging=False))
    for number in range(512):
        world.call(duration=lambda server, number=number: usual if number % every else stall)
    assert world.start(can_block=True, policy=Policy()).blocked is not is_ready
