"""The limits: what they gain under overload, and that they cost nothing otherwise."""

from statistics import mean

import pytest

from resilient_infer import Policy, Reason
from resilient_infer._core.one_address import Front
from resilient_infer._core.terms import CallSpec, Kind, Wire
from resilient_infer._core.window import Window
from resilient_infer._triton.core.terms import SequenceStep, TritonSpec

from .healthy import Batcher, ours
from .overloading import TORCHSERVE, TORCHSERVE_HTTP, goodputs, in_time, workload
from .world import HTTP, World, failed, run_together

pytestmark = pytest.mark.once

SERVICE, SECONDS = 0.1, 30


def overloaded(processes, replicas, load, deadline, wire, seed, service=SERVICE):
    """Each replica has one worker, which runs whatever it was sent. Returns the worlds and their calls."""
    front = Front.POSSIBLE if replicas == 1 else None
    worlds = [World(replicas, seed=100 * seed + n, latency=service, wire=wire, front=front) for n in range(processes)]
    for name in worlds[0].listed:
        worlds[0][name].workers = [0.0]
    lists = [world.arrivals(load * replicas / service / processes, SECONDS, timeout=deadline) for world in worlds]
    run_together(worlds, SECONDS + deadline)
    return worlds, [job for jobs in lists for job in jobs]


@pytest.mark.parametrize(
    ("processes", "replicas", "load", "deadline", "wire", "least"),
    [
        (1, 1, 2, 0.5, TORCHSERVE, 0.85),
        (4, 1, 2, 0.5, TORCHSERVE, 0.8),
        (1, 1, 5, 0.5, TORCHSERVE, 0.8),
        (4, 3, 2, 1.0, TORCHSERVE, 0.8),
        (1, 1, 2, 0.5, HTTP, 0.8),
        (4, 1, 2, 0.5, TORCHSERVE_HTTP, 0.8),
        (1, 3, 2, 0.5, Wire(), 0.8),
    ],
)
def test_goodput_stays_up_and_no_backlog_is_left(processes, replicas, load, deadline, wire, least):
    shares = []
    for seed in range(3):
        worlds, jobs = overloaded(processes, replicas, load, deadline, wire, seed)
        shares.append(sum(job.reason is None for job in jobs) * SERVICE / replicas / SECONDS)
        assert {job.reason for job in jobs} <= {None, Reason.OVERLOAD, Reason.DEADLINE}
        assert not any(job.sent for job in jobs if job.reason is Reason.OVERLOAD)
        lone = worlds[0].call()
        assert lone.reason is None and lone.took < 1
        worlds[0].assert_at_rest()
    assert mean(shares) >= least


@pytest.mark.parametrize("wire", [HTTP, TORCHSERVE_HTTP])
@pytest.mark.parametrize(("processes", "seconds", "seeds", "least"), [(16, 45, 3, 0.6), (64, 150, 1, 0.5)])
def test_processes_that_seldom_call_share_one_worker(processes, seconds, seeds, least, wire):
    runs = [workload(processes, seed=seed, seconds=seconds, wire=wire) for seed in range(seeds)]
    assert mean(goodputs(run, 0.5, since=15)[0] for run in runs) >= least


def test_a_limit_on_the_wait_for_a_reply_counts_as_a_timeout():
    world = World(1, latency=SERVICE, wire=HTTP, front=Front.POSSIBLE)
    world["a"].workers = [0.0]
    jobs = world.arrivals(20, SECONDS, spec=CallSpec(Kind.INFER, "m", reply_limit=0.5))
    world.assert_at_rest()
    assert sum(job.reason is None for job in jobs) >= 0.8 * SECONDS / SERVICE
    assert max(job.took for job in jobs if not job.sent) < 0.501 and max(job.took for job in jobs) < 1


class LargeBatcher(Batcher):
    """Its execution at `pauses_at` takes `pause` seconds longer."""

    batch, pauses_at, pause = 64, 4, 0

    def _start(self):
        if self.pause and self.waiting and self.idle and self.clock.now > self.pauses_at:
            self.waiting[0], self.pause = (self.waiting[0][0] + self.pause, self.waiting[0][1]), 0
        super()._start()


@pytest.mark.parametrize("processes", [1, 4])
@pytest.mark.parametrize(("burst", "pause"), [(300, 0), (600, 0), (0, 2), (0, 5)])
def test_a_batcher_gets_all_its_calls_again_after_a_burst_or_a_pause(burst, pause, processes):
    server = type("Upset", (LargeBatcher,), {"pause": pause})
    run = workload(processes, seed=0, seconds=20, server=server, cost=0.3, load=60 * 0.3 / 64, spread=0.01)
    run.arrivals += [(4, number % processes, 100, 0.3) for number in range(burst)]
    jobs = ours(run, 1).jobs
    assert failed(jobs) and not failed([job for job in jobs if job.began > 8 + pause])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("batch", "timeout"), [(32, 0.8), (64, 0.52)])
def test_a_batcher_that_often_misses_the_deadline_answers_no_fewer_calls(batch, timeout, seed):
    server = type("Tight", (Batcher,), {"batch": batch})
    run = workload(1, seed=seed, seconds=20, server=server, cost=0.3, load=100 * 0.3 / batch, spread=0.01)
    answered, theirs = in_time(run, timeout)
    assert answered >= theirs


@pytest.mark.parametrize("timeout", [None, 30])
def test_a_job_is_not_held_by_the_limit_of_urgent_calls(timeout):
    world = World(1, latency=0.05, front=Front.POSSIBLE)
    world["a"].workers = [0.0] * 4
    job, urgent = world.callers(16, 20, timeout=timeout), world.arrivals(10, 20, timeout=0.15)
    world.assert_at_rest()
    assert not all(each.sent for each in urgent)
    assert not failed(job) and all(each.sent[0].started == each.began for each in job)


def test_a_loop_does_not_race_through_its_input_while_it_is_shed():
    world = World(1, latency=SERVICE, wire=HTTP, front=Front.POSSIBLE)
    world["a"].workers = [0.0]
    jobs = world.callers(32, 20, timeout=0.5)
    world.assert_at_rest()
    assert min(job.took for job in jobs if job.reason is Reason.OVERLOAD) > 0.249


def test_a_call_after_a_quiet_time_is_sent_whatever_the_limit_was():
    world = World(1, front=Front.POSSIBLE)
    world["a"].set("hung")
    assert not all(job.sent for job in world.calls(40, timeout=0.5))
    world["a"].set("up")
    world.run(16)
    assert world.call(timeout=0.5).reason is None


def test_abandoned_calls_that_are_never_answered_do_not_keep_up_the_limit():
    world = World(1, wire=TORCHSERVE, front=Front.POSSIBLE)
    jobs = world.arrivals(10, 30, timeout=0.5)
    world.at(5, world["a"].set, "hung")
    world.at(11, lambda: (world["a"].held.clear(), world["a"].set("up")))
    world.run(31)
    assert not all(job.sent for job in jobs) and not failed([job for job in jobs if job.began > 15])


def test_large_calls_that_cannot_meet_the_deadline_do_not_get_small_ones_shed():
    world = World(1, front=Front.POSSIBLE)
    world.arrivals(5, 100, timeout=1, size=10**6, duration=lambda server: 2)
    small = world.arrivals(0.3, 100, timeout=1)
    world.assert_at_rest()
    assert small and not failed(small)


def test_a_window_copes_with_any_headroom():
    window = Window(0, 0)
    for _ in range(2):
        window.grow(10**6, 0)
        window.shrink(None, 0, 0)
    assert 0 < window.size < 1


def test_a_restart_ends_the_limit():
    [world], _ = overloaded(1, 1, 2, 0.5, HTTP, seed=0)
    world.run(1)
    world["a"].workers = None
    world["a"].set("down")
    world.after(0.2, world["a"].set, "up")
    assert world.call().reason is None
    jobs = [world.start(timeout=0.5) for _ in range(50)]
    world.assert_at_rest()
    assert not failed(jobs)


@pytest.mark.parametrize(
    ("replicas", "service", "load", "deadline", "wire"),
    [
        (8, SERVICE, 5, 2, TORCHSERVE),  # late answers alone fill the window of latencies
        (1, 0.01, 2, 0.5, TORCHSERVE),  # so do answers that are steered to wait
        (1, 0.002, 1.2, 2, HTTP),  # the queue grows little within one window
    ],
)
def test_a_lasting_queue_is_not_taken_for_a_slow_model(replicas, service, load, deadline, wire):
    _, jobs = overloaded(1, replicas, load, deadline, wire, seed=0, service=service)
    answered = [job for job in jobs if job.reason is None and SECONDS - 10 <= job.ended < SECONDS]
    assert len(answered) * service / replicas / 10 >= 0.9


@pytest.mark.parametrize("wire", [TORCHSERVE, HTTP])
def test_a_limit_that_makes_no_answer_quicker_is_lifted(wire):
    world = World(1, latency=0.02, wire=wire, front=Front.POSSIBLE)
    jobs = world.arrivals(100, 25, timeout=0.5)
    world.at(5, setattr, world["a"], "latency", 0.4)
    world.at(7, world["a"].set, "hung")
    world.at(9, world["a"].set, "up")
    world.assert_at_rest()
    assert any(job.reason is Reason.OVERLOAD for job in jobs)
    assert not failed([job for job in jobs if job.began > 15])


def test_a_model_that_becomes_too_slow_for_hurried_calls_still_serves_patient_ones():
    world = World(1, latency=0.02, wire=TORCHSERVE, front=Front.POSSIBLE)
    world.arrivals(100, 20, timeout=0.1)
    patient = world.arrivals(100, 20, timeout=3)
    world.at(5, setattr, world["a"], "latency", 0.15)
    world.assert_at_rest()
    assert not failed(patient)


def test_over_http_torchserve_is_heard_out_after_a_deadline_but_not_after_a_cancel():
    world = World(1, latency=1.0, wire=TORCHSERVE_HTTP)
    world.calls(3)
    missed = world.call(timeout=0.5)
    assert (missed.reason, missed.took) == (Reason.DEADLINE, pytest.approx(0.5)) and missed.sent[0] in world[
        "a"
    ].running
    world.start(timeout=5).cancel(Reason.CANCELLED)
    world.assert_at_rest()
    assert world["a"].cancellations == 1


def test_the_limit_is_gone_soon_after_the_overload():
    [world], _ = overloaded(1, 1, 2, 0.5, TORCHSERVE, seed=0)
    world["a"].workers = None  # it has been scaled up
    jobs = world.arrivals(200, 10, timeout=0.5)
    world.run(11)
    assert not failed([job for job in jobs if job.began > world.now - 7])


@pytest.mark.parametrize(("spread", "deadline"), [(1.0, 0.2), (1.0, 0.1), (0.5, 0.15)])
def test_requests_that_are_costly_by_themselves_are_no_overload(spread, deadline):
    for seed in range(3):
        world = World(1, seed=seed, front=Front.POSSIBLE)

        def cost(server, world=world):
            return SERVICE * world.random.lognormvariate(-(spread**2) / 2, spread)

        jobs = world.arrivals(50, 20, timeout=deadline, duration=cost)
        world.run(21)
        assert sum(job.reason is Reason.OVERLOAD for job in jobs) <= 0.01 * len(jobs)


@pytest.mark.parametrize("wire", [Wire(), TORCHSERVE])
def test_a_deadline_that_is_too_short_is_reported_as_such(wire):
    world = World(1, latency=1.0, wire=wire)
    world.calls(3)
    assert {job.reason for job in world.calls(30, timeout=0.5)} == {Reason.DEADLINE}


@pytest.mark.parametrize("mode", ["frozen", "hung"])
@pytest.mark.parametrize("deadline", [0.112, 0.13, 0.5])
def test_a_pause_of_a_busy_server_costs_only_the_calls_that_it_held(mode, deadline):
    world = World(1, latency=SERVICE, front=Front.POSSIBLE)
    jobs = world.arrivals(100, 20, timeout=deadline)
    world.at(5, world["a"].set, mode)
    world.at(8, world["a"].set, "up")
    world.run(21)
    assert not failed([job for job in jobs if job.began > 8.1])


def test_a_batching_server_is_kept_full():
    world = World(1, front=Front.POSSIBLE)
    jobs = world.callers(64, 3, timeout=1, duration=lambda server: 0.02 + 0.002 * len(server.running))
    world.run(4)
    assert not failed(jobs) and all(job.sent[0].started == job.began for job in jobs)


def test_a_full_queue_is_learnt_so_that_calls_wait_here_instead_of_failing():
    world = World(1, latency=SERVICE, front=Front.POSSIBLE)
    world["a"].workers, world["a"].queue_size = [0.0], 4
    jobs = world.callers(16, 30)
    world.assert_at_rest()
    assert len(failed([job for job in jobs if job.began > 2])) <= 0.01 * len(jobs)
    assert len(world["a"].arrivals) < 1.25 * len(jobs)


def test_a_step_of_a_sequence_is_never_turned_away():
    [world], _ = overloaded(1, 1, 2, 0.5, TORCHSERVE, seed=0)
    world.arrivals(50, 2, timeout=0.5)
    world.run(1)
    assert world.start(spec=TritonSpec(Kind.INFER, "m", sequence=SequenceStep(1, True, False)), timeout=0.5).sent


def test_a_fixed_limit_sends_no_call_that_has_waited_too_long():
    world = World(1, latency=SERVICE, policy=Policy(max_in_flight=1))
    jobs = world.arrivals(20, SECONDS, timeout=0.5)
    world.assert_at_rest()
    assert sum(job.reason is None for job in jobs) >= 0.9 * SECONDS / SERVICE


def uneven(world):
    return lambda server: SERVICE * world.random.lognormvariate(0, 0.3)


@pytest.mark.parametrize("seed", range(3))
def test_calls_that_never_had_time_enough_do_not_limit_the_others(seed):
    world = World(1, seed=seed, front=Front.POSSIBLE)
    jobs = world.arrivals(200, 10, timeout=2, duration=uneven(world))
    for _ in range(8):
        world.at(3, lambda: world.start(timeout=0.002))
    world.run(12)
    assert not failed(jobs) and all(job.sent[0].started == job.began for job in jobs)


@pytest.mark.parametrize("timeout", [None, 10])
@pytest.mark.parametrize("seed", range(3))
def test_a_limit_does_not_outlast_the_hurried_calls_that_it_was_for(seed, timeout):
    world = World(1, seed=seed, front=Front.POSSIBLE)
    world.calls(30, duration=uneven(world))
    world.call(duration=lambda server: 1.5 * SERVICE)
    world.calls(6, timeout=1.5 * SERVICE, duration=lambda server: 2 * SERVICE)
    assert world.cluster.models["m", ""].limited_until > world.now
    began, jobs = world.now, world.arrivals(100, 20, timeout=timeout, duration=uneven(world))
    world.assert_at_rest()
    assert not failed(jobs) and all(job.took < 0.5 for job in jobs if job.began > began + 5)


def test_a_fixed_limit_lets_a_call_wait_while_it_can_still_be_answered():
    world = World(1, latency=1.0, policy=Policy(max_in_flight=1))
    world.calls(5)
    jobs = [world.start(timeout=2.8) for _ in range(2)]
    world.assert_at_rest()
    assert not failed(jobs)


@pytest.mark.parametrize("earlier", [0, 30])
def test_one_slow_answer_does_not_turn_away_the_calls_behind_it(earlier):
    world = World(1, policy=Policy(max_in_flight=1))
    world.calls(earlier)
    world.start(duration=lambda server: 10)  # a model that warms up
    jobs = [world.start(timeout=13) for _ in range(16)]
    world.assert_at_rest()
    assert not failed(jobs)


def test_a_small_call_is_not_turned_away_for_the_time_that_large_ones_take():
    world = World(1, policy=Policy(max_in_flight=1))
    world.calls(5)
    world.calls(3, size=10**7, duration=lambda server: 5)
    jobs = [world.start(timeout=1) for _ in range(4)]
    world.assert_at_rest()
    assert not failed(jobs)
