"""Where each request takes a socket."""

from dataclasses import replace

import pytest

from resilient_infer import Outcome, Policy, Reason
from resilient_infer._core.one_address import Front
from resilient_infer._core.terms import CallSpec, Kind
from resilient_infer._protocols.base import NO_DESCRIPTOR
from resilient_infer._triton.core.terms import SequenceStep, TritonSpec
from resilient_infer.events import ReplicaChanged, Waiting

from .world import HTTP, World, failed

pytestmark = pytest.mark.once


def give_descriptors(world, count):
    """An attempt that finds `world.descriptors` others in flight gets no socket."""
    world.descriptors = count
    for server in world.servers.values():

        def receive(attempt, job, send=server.receive):
            if sum(len(each.running) for each in world.servers.values()) < world.descriptors:
                send(attempt, job)
            else:
                world.after(0, job.report, attempt, NO_DESCRIPTOR, ("ours", Outcome.NOT_SENT, job))

        server.receive = receive


@pytest.mark.parametrize(("replicas", "front", "each"), [(1, Front.POSSIBLE, 30), (2, None, 25), (5, None, 10)])
def test_calls_queue_for_a_socket_and_none_fails(replicas, front, each):
    wire = replace(HTTP, most_sockets=50, most_sockets_each=30)
    world = World(replicas, wire=wire, front=front, policy=Policy(max_waiters=5))
    jobs = [world.start() for _ in range(400)]
    world.assert_at_rest()
    assert not failed(jobs) and world.executions == 400
    assert {world[name].most_running for name in world.listed} == {each}


def test_replicas_that_are_down_take_no_share_and_one_that_is_frozen_not_all():
    world = World(4, wire=replace(HTTP, most_sockets=50))
    for name in "bcd":
        world[name].set("down")
    world.calls(10)
    world["a"].set("frozen")
    jobs = [world.start() for _ in range(100)]
    world.run(0.1)
    assert len(world["a"].running) == 50
    world["b"].set("up")
    world.run(30)
    assert not failed(jobs)


def test_a_stream_that_has_begun_holds_up_no_call():
    world = World(1, wire=replace(HTTP, most_sockets=2))
    for _ in range(9):
        stream = world.start(spec=CallSpec(Kind.STREAM, "m"), duration=lambda _: 100.0)
        assert stream.call.commit(stream.sent[0], world.now)
    assert world.call().took < 0.1
    world.assert_at_rest()


@pytest.mark.parametrize("idempotent", [True, False])
@pytest.mark.parametrize(("replicas", "front"), [(1, Front.POSSIBLE), (3, None)])
@pytest.mark.parametrize("descriptors", [1, 20])
def test_calls_share_the_descriptors_that_there_are_and_blame_no_replica(descriptors, replicas, front, idempotent):
    world = World(replicas, wire=HTTP, front=front, policy=Policy(idempotent=idempotent))
    give_descriptors(world, descriptors)
    jobs = [world.start() for _ in range(300)]
    world.assert_at_rest()
    assert not failed(jobs) and world.executions == 300
    assert not world.seen(ReplicaChanged)
    assert ["file descriptors" in event.why for event in world.seen(Waiting)] == [True]


@pytest.mark.parametrize("kind", [Kind.INFER, Kind.CHECK])
@pytest.mark.parametrize(("replicas", "front"), [(1, Front.POSSIBLE), (3, None)])
def test_without_any_descriptor_calls_fail_at_once_and_say_so(replicas, front, kind):
    world = World(replicas, wire=HTTP, front=front)
    give_descriptors(world, 0)
    jobs = [world.start(spec=CallSpec(kind, "m")) for _ in range(20)]
    world.run(0.01)
    assert {job.reason for job in jobs} == {Reason.NO_DESCRIPTORS}
    world.descriptors = 100
    assert world.call().reason is None and not world.seen(ReplicaChanged)
    world.assert_at_rest()


def test_a_step_that_waits_for_a_descriptor_keeps_its_sequence():
    world = World(1, wire=HTTP)
    give_descriptors(world, 1)
    world.call(spec=TritonSpec(Kind.INFER, "m", sequence=SequenceStep(7, True, False)))
    world.start()
    assert world.call(spec=TritonSpec(Kind.INFER, "m", sequence=SequenceStep(7, False, True))).total == 2
    world.assert_at_rest()
