"""The core's CPU for each call as fleets, waiting calls and models grow. It runs in the simulation, with no server."""

import contextlib
import gc
import itertools
import time
from functools import partial
from unittest import mock

from resilient_infer._core.call import Call
from resilient_infer._core.cluster import Cluster
from tests.core import world as simulation

from .bench import interleaved
from .results import Result, middle, ratios

RATE = 400  # calls a simulated second, which keeps eight in flight
_ENTRIES = [(simulation, "new_call"), (Call, "advance"), (Cluster, "report"), (Cluster, "tick"), (Cluster, "probed")]


@contextlib.contextmanager
def _core_time():
    """Yields a list that gets the CPU time of each step of the core, and so leaves out the simulation's own."""
    steps, inside = [], False

    def timed(step):
        def wrapper(*args, **kwargs):
            nonlocal inside
            if inside:
                return step(*args, **kwargs)
            inside, began = True, time.thread_time()
            try:
                return step(*args, **kwargs)
            finally:
                steps.append(time.thread_time() - began)
                inside = False

        return wrapper

    with contextlib.ExitStack() as stack:
        for owner, name in _ENTRIES:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        gc.disable()  # it would mostly walk the simulation's records
        stack.callback(gc.enable)
        yield steps


def _per_call(steps, jobs):
    assert not simulation.failed(jobs), "simulated calls failed"
    return 1e6 * sum(steps) / len(jobs)


def _steady(calls, replicas=3, models=1):
    """Returns a function that measures a round. Calls go to each model in turn, and all have been called before."""
    world, names = simulation.World(replicas), itertools.cycle([f"model{index}" for index in range(models)])

    def traffic(count):
        world.jobs.clear()
        for index in range(count):
            world.after(index / RATE, lambda: world.start(model=next(names)))
        world.run(count / RATE + 0.1)

    def measure():
        with _core_time() as steps:
            traffic(calls)
        return _per_call(steps, world.jobs)

    traffic(max(calls, models))
    return measure


def _outage(waiting):
    """The calls arrive over a second while every replica is down, and wait four more."""
    world = simulation.World()
    world.call()
    world.set_all("down")
    with _core_time() as steps:
        jobs = world.traffic(waiting, 1, timeout=300)
        world.run(5)
        assert len(world.cluster.waiters.calls) == waiting, "not every call is waiting"
        world.set_all("up")
        world.run(300, until=lambda: not world.cluster.usage.calls)
    return _per_call(steps, jobs)


def core_scale(bench):
    rounds, calls, many = bench.size((3, 2000, 10_000), (1, 100, 200))
    groups = {
        "listed replicas": lambda: {count: _steady(calls, replicas=count) for count in (3, 32, 500)},
        "waiting calls": lambda: {count: partial(_outage, count) for count in (many // 10, many)},
        "models": lambda: {count: _steady(calls, models=count) for count in (10, many)},
    }
    for what, make in groups.items():
        (few, base), *others = interleaved(make(), rounds, lambda measure: measure()).items()
        for count, costs in others:
            beside = f"{middle(costs, ' µs')} against {middle(base, ' µs')}"
            yield Result(
                f"The core's CPU per call, {count:,} {what} against {few:,}", ratios(costs, base), " times", beside
            )
