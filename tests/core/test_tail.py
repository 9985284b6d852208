"""What hedging gains and costs over a whole run, with one process and with many."""

from math import ceil
from random import Random
from statistics import mean, median
from types import SimpleNamespace

import pytest

from resilient_infer._core.terms import Wire

from .healthy import Queue, Scenario, ours, round_robin

pytestmark = pytest.mark.once

USUAL, REPLICAS, SIGMA = 0.01, 3, 0.25
STALL_FACTOR, LONG_FACTOR = 20, 100


def run(seed, *, processes, workers, load, calls, stall_share=0.0, long_share=0.0):
    """A stall belongs to one execution. A long call is long wherever it runs."""
    random = Random(seed)

    class Varying(Queue):
        def submit(self, cost, done):
            factor = STALL_FACTOR if random.random() < stall_share else 1
            super().submit(cost * factor * random.lognormvariate(0, SIGMA), done)

    workload = Scenario(Varying, REPLICAS, workers, None, None, Wire(), processes, USUAL, 0, 0, load, 1)
    cost = USUAL * (1 + stall_share * (STALL_FACTOR - 1) + long_share * (LONG_FACTOR - 1))
    when = 0.0
    for _ in range(calls):
        when += random.expovariate(load * REPLICAS * workers / cost)
        factor = LONG_FACTOR if random.random() < long_share else 1
        workload.arrivals.append((when, random.randrange(processes), 100, USUAL * factor))
    theirs, result = round_robin(workload), ours(workload, None)
    return SimpleNamespace(
        gain=p99(theirs) / p99([job.took for job in result.jobs]),
        extra=result.executions / calls - 1,
        long_jobs=[job for job in result.jobs if job.cost > USUAL],
    )


def p99(durations):
    return sorted(durations)[ceil(0.99 * len(durations)) - 1]


@pytest.mark.parametrize(
    ("processes", "workers", "load", "calls"), [(1, 1, 0.2, 1500), (4, 1, 0.2, 2000), (16, 4, 0.2, 640)]
)
def test_stalls_are_cut_short_also_for_processes_that_make_few_calls(processes, workers, load, calls):
    runs = [
        run(seed, processes=processes, workers=workers, load=load, calls=calls, stall_share=0.02) for seed in range(3)
    ]
    assert median(each.gain for each in runs) >= 3.5
    assert max(each.extra for each in runs) <= 0.08


@pytest.mark.parametrize(("processes", "workers"), [(1, 1), (1, 4), (4, 1)])
def test_calls_that_are_long_by_nature_are_seldom_copied(processes, workers):
    runs = [run(seed, processes=processes, workers=workers, load=0.2, calls=2500, long_share=0.02) for seed in range(2)]
    assert mean(len(job.sent) for each in runs for job in each.long_jobs) <= 1.2


def test_many_processes_send_a_busy_fleet_few_copies():
    assert mean(run(seed, processes=16, workers=1, load=0.85, calls=2000).extra for seed in range(3)) <= 0.015
