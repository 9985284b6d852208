"""Cost grows no faster than the work. `python -m tests.core.test_scale` times that at 1,000 and 10,000."""

import sys
import time
from functools import partial

import pytest

from resilient_infer import Policy, Reason
from resilient_infer._core import cluster, waiting
from resilient_infer._core.one_address import Front

from .world import World, failed

pytestmark = pytest.mark.once


def start(world, count, models, **options):
    return [world.start(model=f"m{number % (models or count)}", **options) for number in range(count)]


def outage(count, mode, models=None, front=None, replicas=3):
    world = World(replicas, front=front)
    world.calls(5)
    world.set_all(mode)
    jobs = start(world, count, models, timeout=600)
    world.run(0.5)
    yield world
    world.set_all("up")
    world.run(600, until=lambda: not world.cluster.usage.calls)
    assert not failed(jobs) and world.now < 5


def queue(count, models=None):
    world = World(latency=0.002, policy=Policy(max_in_flight=1))
    jobs = start(world, count, models)
    yield world
    world.run(600, until=lambda: not world.cluster.usage.calls)
    assert not failed(jobs) and world.now < 0.1 + count * 0.0012, "the replicas were not kept busy"


def cancelled_last_first(count):
    world = World()
    world.set_all("down")
    jobs = start(world, count, 1)
    world.run(0.5)
    yield world
    for job in reversed(jobs):
        job.cancel(Reason.CANCELLED)


def a_call_to_each_model(count, modes=(), front=None):
    world = World(front=front)
    for name, mode in zip("abc", modes, strict=False):
        world[name].set(mode)
    for number in range(count):
        world.after(number / 1000, partial(world.start, model=f"m{number}"))
    world.run(count / 1000 + 1)
    yield world


SCENES = {
    "calls wait out an outage": partial(outage, mode="down", models=1),
    "calls queue for max_in_flight": partial(queue, models=1),
    "waiting calls are cancelled": cancelled_last_first,
    "healthy models": a_call_to_each_model,
    "models wait out an outage": partial(outage, mode="down"),
    "models are loading everywhere": partial(outage, mode="loading"),
    "models are loading behind a balancer": partial(outage, mode="loading", front=Front.BALANCER),
    "models are missing everywhere": partial(a_call_to_each_model, modes=["missing"] * 3),
    "models queue for max_in_flight": queue,
}


def costs(scene, count, meter):
    """For each call from first to last, and for a tick at the height of the scene."""
    began = meter()
    for world in scene(count):
        before = meter()
        for _ in range(10):
            world.cluster.tick(world.now)
        ticks = meter() - before
    return (meter() - began - ticks) / count, ticks / 10


@pytest.fixture
def steps():
    """Counts the functions that are called, which unlike time does not depend on the machine."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    yield lambda: count
    sys.setprofile(None)


@pytest.mark.parametrize("name", SCENES)
def test_four_times_the_work_costs_no_more_for_each_call_or_tick(name, steps, monkeypatch):
    monkeypatch.setattr(waiting, "MODELS_WOKEN", 32)  # so that a small scene is beyond it
    (call, tick), (call_at_scale, tick_at_scale) = (costs(SCENES[name], count, steps) for count in (80, 320))
    assert call_at_scale < 1.6 * call
    assert tick_at_scale < 1.6 * tick


def test_calls_that_wait_for_a_large_fleet_sleep_while_its_subset_changes(steps):
    def one_second(count):
        world = next(outage(count, "down", models=1, replicas=40))
        before = steps()
        world.run(1)
        return steps() - before

    assert one_second(30) < 1.6 * one_second(10)


def test_beyond_the_limit_idle_models_are_forgotten_and_busy_ones_are_not(monkeypatch):
    monkeypatch.setattr(cluster, "MAX_MODELS", 10)
    world = World()
    jobs = start(world, 30, None)
    assert len(world.cluster.models) == 30
    world.run(1)
    jobs += [world.call(model=f"later {number}") for number in range(30)]
    assert len(world.cluster.models) == 10 and not failed(jobs)
    assert all(len(connection.candidates) <= 10 for connection in world.cluster.membership.members)
    world.assert_at_rest()


if __name__ == "__main__":
    print(f"{'microseconds at 1,000 and 10,000':40}{'a call':>16}{'a tick':>16}")
    for name, scene in SCENES.items():
        small, large = (costs(scene, count, time.process_time) for count in (1000, 10_000))
        print(f"{name:40}" + "".join(f"{a * 1e6:8.0f}{b * 1e6:8.0f}" for a, b in zip(small, large, strict=True)))
