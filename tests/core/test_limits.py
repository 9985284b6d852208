"""Limits on what is in flight, and servers that must not see a cancel."""

import pytest

from resilient_infer import Policy, Reason
from resilient_infer._core.one_address import Front
from resilient_infer._core.terms import CallSpec, Kind, Server, Wire
from resilient_infer._triton.core.terms import SequenceStep, TritonSpec
from resilient_infer.events import ReplicaChanged

from .world import HTTP, World, failed

ONE = Policy(max_in_flight=1)
SERIAL = Server(survives_cancel=True, answers_while_busy=False)


def serial(world):
    for server in world.servers.values():
        server.traits = SERIAL
    return world


@pytest.mark.parametrize(("replicas", "front"), [(3, None), (1, None), (1, Front.POSSIBLE)])
def test_a_burst_queues_here_for_as_long_as_it_takes(replicas, front):
    world = World(replicas, latency=30.0, policy=ONE, front=front)
    jobs = [world.start() for _ in range(24)]
    world.assert_at_rest()
    assert not failed(jobs) and world.executions == 24
    assert {world[name].most_running for name in world.listed} == {1}
    assert [job.sent[0].started for job in jobs] == sorted(job.sent[0].started for job in jobs)
    assert max(job.took for job in jobs) < 1.15 * 30 * 24 / replicas


def test_no_caller_starves_another():
    world = World(1, policy=ONE)
    jobs = world.callers(4, 5), world.callers(1, 5, model="other")
    world.assert_at_rest()
    assert max(job.took for each in jobs for job in each) < 10 * world.latency


@pytest.mark.parametrize("wire", [Wire(), HTTP], ids=["grpc", "http"])
def test_a_call_that_was_given_up_holds_its_slot_until_the_server_is_done(wire):
    world = serial(World(1, latency=1.0, policy=ONE, wire=wire))
    impatient, patient = world.start(timeout=0.2), world.start()
    world.assert_at_rest()
    assert (impatient.reason, impatient.took, patient.reason) == (Reason.DEADLINE, 0.2, None)
    assert patient.sent[0].started > 0.9 and world["a"].most_running == 1


@pytest.mark.parametrize("mode", ["down", "missing", "loading"])
def test_a_full_replica_is_waited_for_rather_than_a_broken_one_used(mode):
    world = World(2, latency=1.0, policy=ONE)
    world["b"].set(mode)
    jobs = [world.start() for _ in range(20)]
    world.assert_at_rest()
    assert not failed(jobs) and world["a"].most_running == 1


def test_steps_of_sequences_take_their_turn_and_health_checks_need_none():
    world = World(1, latency=1.0, policy=ONE)
    steps = [
        world.start(spec=TritonSpec(Kind.INFER, "m", sequence=SequenceStep(sequence, index == 0, index == 2)))
        for index in range(3)
        for sequence in (1, 2, 3)
    ]
    assert world.call(spec=CallSpec(Kind.CHECK)).took < 0.01
    world["a"].most_running = 0
    world.assert_at_rest()
    assert [job.total for job in steps[-3:]] == [3, 3, 3] and world["a"].most_running == 1


def test_the_queue_of_a_healthy_fleet_takes_any_number_and_fails_no_retry():
    world = World(2, latency=0.1, policy=Policy(max_in_flight=2, max_waiters=5))
    jobs = [world.start() for _ in range(200)]
    world.after(1.05, world["a"].set, "down")
    world.assert_at_rest()
    assert not failed(jobs) and sum(len(job.sent) > 1 for job in jobs) >= 2
    assert max(server.most_running for server in world.servers.values()) == 2


def test_a_pause_of_the_caller_does_not_bound_the_queue():
    world = World(1, latency=0.002, policy=Policy(max_in_flight=1, max_waiters=5))
    world.calls(50)
    jobs = [world.start(duration=lambda _: 3.0)]
    world.run(2)
    jobs += [world.start() for _ in range(20)]
    world.assert_at_rest()
    assert not failed(jobs)


def test_the_queue_is_bounded_once_it_has_stopped_moving():
    world = World(1, latency=1.0, policy=Policy(max_in_flight=1, max_waiters=5))
    world.call()
    world["a"].set("frozen")
    first = world.start()
    world.run(80)
    jobs = [world.start() for _ in range(7)]
    world["a"].set("up")
    world.assert_at_rest()
    assert [job.reason for job in (first, *jobs)] == [None] * 6 + [Reason.TOO_MANY_WAITERS] * 2


def test_a_server_that_never_answered_a_probe_is_not_taken_for_dead_while_it_works():
    world = World(3, latency=5.0)
    jobs = [world.start() for _ in range(6)]
    world.set_all("frozen")  # as a blocking model makes it look from the first moment
    world.at(5, world.set_all, "up")
    world.assert_at_rest()
    assert not failed(jobs) and world.executions == 6 and not world.seen(ReplicaChanged)


@pytest.mark.parametrize("how", ["deadline", "cancel", "hedge"])
def test_where_a_cancel_does_harm_the_caller_is_freed_and_the_attempt_runs_on(how):
    world = World(2, wire=Wire(cancel_harms_server=True))
    world.calls(50)
    durations = [0.02, 3.0] if how == "hedge" else [3.0, 3.0]
    job = world.start(timeout=0.5 if how == "deadline" else None, duration=lambda _: durations.pop(), can_block=True)
    if how == "cancel":
        world.after(0.5, job.cancel, Reason.CANCELLED)
    world.run(1)
    assert job.took <= 0.5001 and len(world.cluster.cancellation.abandoned)
    world.assert_at_rest()
    assert world["a"].cancellations == world["b"].cancellations == 0
