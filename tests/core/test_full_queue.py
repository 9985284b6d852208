"""A refusal that means either a full queue or no workers."""

import pytest

from resilient_infer import Outcome, Policy
from resilient_infer._core.one_address import Front
from resilient_infer._core.terms import Progress, Scope, Verdict
from resilient_infer.events import ReplicaChanged

from .world import NETWORK, SUCCESS, World, failed

pytestmark = pytest.mark.once

NO_WORKER = Verdict(Outcome.NOT_READY, Progress.NOT_RUN, Scope.QUEUE_OR_MODEL, True, "no worker")
ONCE = Policy(idempotent=False)


def give_queue(server, places):
    """One worker, which holds `server.places` requests with the one that it runs."""
    world, taken, server.places = server.world, [], places

    def execute(attempt, job):
        taken[:] = [ends for ends in taken if ends > world.now]
        if len(taken) >= server.places:
            server.reply(attempt, NO_WORKER)
            return
        server.executions += 1
        taken.append(max(world.now, *taken, 0) + server.latency)
        world.at(taken[-1], server.reply, attempt, SUCCESS)

    server._execute = execute


@pytest.mark.parametrize(("replicas", "front"), [(1, None), (3, None), (1, Front.POSSIBLE)])
@pytest.mark.parametrize(("places", "latency"), [(1, 0.05), (3, 0.01), (30, 0.01), (3, 2.0)])
def test_overload_keeps_the_workers_busy_and_few_calls_are_refused(replicas, front, places, latency):
    world = World(replicas, latency=latency, policy=ONCE, front=front)
    for name in world.listed:
        give_queue(world[name], places)
    known = world.calls(replicas)  # until an answer has been timed, a limit holds for two seconds only
    began = world.now
    jobs = [world.start() for _ in range(200)]
    world.assert_at_rest()
    assert not failed(jobs) and world.executions == len(jobs) + len(known)
    assert max(job.ended for job in jobs) - began < 1.2 * len(jobs) * (latency + 4 * NETWORK) / replicas
    # The first burst, and a few after it. Where nothing ever waits, each answer asks for one more place.
    assert sum(len(job.sent) for job in jobs) < (2.3 if places > 1 else 3.1) * len(jobs)
    assert not [event for event in world.events if isinstance(event, ReplicaChanged)]


def test_a_replica_without_workers_is_ejected_and_costs_no_budget():
    world = World(3, policy=ONCE)
    give_queue(world["a"], 0)
    jobs = world.callers(100, 1.5)
    world.assert_at_rest()
    assert not failed(jobs)
    assert len(world["a"].arrivals) < 0.02 * len(jobs)


@pytest.mark.parametrize("front", [None, Front.POSSIBLE])
def test_a_lone_replica_without_workers_is_waited_for(front):
    world = World(1, policy=ONCE, front=front)
    give_queue(world["a"], 0)
    began = world.now
    jobs = [world.start() for _ in range(50)]
    world.after(8, setattr, world["a"], "places", 100)
    world.assert_at_rest()
    assert not failed(jobs) and max(job.took for job in jobs) < 11
    assert sum(began + 3 < at < began + 8 for at in world["a"].arrivals) < 75
