"""Sequences and shared memory."""

import pytest

from resilient_infer import Reason
from resilient_infer._core.terms import Kind
from resilient_infer._triton.core import pins
from resilient_infer._triton.core.terms import SequenceStep, StreamPin, TritonSpec

from .world import LOST, World, failed, shares


def step(sequence_id, start=False, end=False):
    return TritonSpec(Kind.INFER, "m", sequence=SequenceStep(sequence_id, start, end))


def test_steps_are_sent_in_order_to_one_replica_and_never_hedged():
    world = World()
    world.calls(100)
    jobs = [world.start(spec=step(7, n == 0, n == 9), duration=lambda _, n=n: 5 - n / 2) for n in range(10)]
    world.assert_at_rest()
    assert [job.total for job in jobs] == list(range(1, 11))
    assert len(shares(jobs)) == 1
    assert all(job.kinds == ["first"] for job in jobs)
    assert len(world.triton.pins.open) == 0


def test_sequences_spread_over_the_fleet_the_same_way_in_every_process():
    one, other = World(seed=1), World(seed=2)
    routes = [one.call(spec=step(n, start=True)).route for n in range(1, 61)]
    assert [other.call(spec=step(n)).route for n in range(1, 61)] == routes
    assert min(shares(one.jobs).values()) >= 10


def test_a_start_goes_elsewhere_but_a_later_step_does_not():
    world = World()
    first = world.call(spec=step(7, start=True)).route[0]
    world[first].set("down")
    assert [world.call(spec=step(7)).reason for _ in range(2)] == [Reason.SEQUENCE_LOST] * 2
    assert world.call(spec=step(7, start=True)).reason is None
    world[first].set("up")
    world.run(60)
    assert world.call(spec=step(7)).total == 2


def test_a_sequence_on_a_replica_that_restarted_unseen_is_lost():
    world = World()
    replica = world[world.call(spec=step(7, start=True)).route[0]]
    replica.set("down")
    replica.set("up")
    assert world.call(spec=step(7)).reason is Reason.SEQUENCE_LOST


def test_a_sequence_that_was_never_started_is_the_callers_error():
    assert World().call(spec=step(7)).reason is Reason.CALLER_ERROR


def test_a_sequence_stays_on_a_replica_that_left_the_list():
    world = World(1, dns=True)
    world.call(spec=step(7, start=True))
    world.listed = ["b"]
    world.calls(600)
    assert (world.call(spec=step(7)).total, world.call().route) == (2, ["b"])


def test_calls_that_need_shared_memory_go_to_one_replica_and_wait_for_it():
    world = World()
    world["a"].set("down")
    home = world.call(spec=TritonSpec(Kind.CONTROL, uses_shared_memory=True)).route[-1]
    world.triton.add_region(world.cluster.membership.connection(home), "system/r", None)
    world["a"].set("up")
    jobs = world.calls(300, spec=TritonSpec(Kind.INFER, "m", uses_shared_memory=True))
    world[home].set("down")
    world.after(5, world[home].set, "up")
    jobs.append(world.call(spec=TritonSpec(Kind.INFER, "m", uses_shared_memory=True), duration=lambda _: 9))
    assert not failed(jobs)
    assert {address for job in jobs for address in job.route} == {home}


def test_a_step_that_expires_in_line_loses_the_sequence_for_those_behind_it():
    world = World()
    jobs = [world.start(spec=step(7, n == 0), timeout=0.01 if n == 2 else None) for n in range(5)]
    world.assert_at_rest()
    assert [job.reason for job in jobs] == [None, None, Reason.DEADLINE, *[Reason.SEQUENCE_LOST] * 2]


def test_sequences_start_where_the_shared_memory_is():
    world = World()
    world.triton.add_region(world.cluster.membership.connection("b"), "system/r", None)
    assert shares([world.call(spec=step(n, start=True)) for n in range(1, 20)]) == {"b": 19}


def test_a_stream_moves_once_though_its_requests_are_lost_one_by_one():
    for seed in range(20):
        world, pin = World(seed=seed), StreamPin()
        world.calls(10)
        jobs = [world.start(spec=TritonSpec(Kind.INFER, "m", stream=pin), duration=lambda _: 1) for _ in range(5)]
        first = world[jobs[0].route[0]]
        world.run(0.1)
        first.mode = "down"
        for number, attempt in enumerate(list(first.running)):
            world.after(0.03 * number, first.reply, attempt, LOST)
        world.assert_at_rest()
        assert not failed(jobs) and len({job.route[-1] for job in jobs}) == 1


def test_the_pin_of_a_sequence_that_was_never_ended_expires():
    world = World()
    world.call(spec=step(7, start=True))
    world.run(pins.EXPIRES_AFTER - 10)
    world.call()
    assert len(world.triton.pins.open) == 1
    world.run(20)
    world.call()
    assert not world.triton.pins.open
    assert world.call(spec=step(7)).total == 2, "it is found again by its hash"


def test_a_sequence_that_lacks_a_step_stays_lost_when_its_pin_expires():
    world = World()
    world.call(spec=step(7, start=True))
    job = world.start(spec=step(7))
    world[job.route[0]].reply(job.sent[0], LOST)
    world.run(2 * pins.EXPIRES_AFTER)
    world.call()
    assert not world.triton.pins.open
    assert world.call(spec=step(7)).reason is Reason.SEQUENCE_LOST


def test_an_id_that_cannot_be_hashed_is_refused_and_leaves_no_count():
    world = World()
    with pytest.raises(TypeError, match="sequence_id must be"):
        step([7])
    with pytest.raises(TypeError, match="unhashable"):
        world.start(spec=step(([7],)))
    world.assert_at_rest()


def test_a_replica_with_dead_workers_is_tried_by_one_start_at_a_time():
    world = World()
    world["a"].set("dead workers")
    for number in range(1500):
        world.after(number / 50, lambda number=number: world.start(spec=step(number + 1, start=True, end=True)))
    world.assert_at_rest()
    assert len(failed([job for job in world.jobs if job.began > 1.1])) <= 5


def test_a_stream_stays_on_its_replica_in_a_large_fleet():
    world, pin = World(64, latency=0.5), StreamPin()
    world.callers(40, 5)
    world.run(1)
    assert len(shares(world.calls(100, spec=TritonSpec(Kind.STREAM, "m", stream=pin), duration=lambda _: 0.01))) == 1
