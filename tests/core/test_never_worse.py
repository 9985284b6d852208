"""On a healthy fleet we do no worse than plain round robin, whatever the workload. `SEEDS=2000` tries more."""

import os
from math import sqrt
from random import Random

import pytest

from resilient_infer._core.terms import Wire

from . import overloading
from .healthy import Batcher, Blocking, Queue, ours, round_robin, scenario

pytestmark = pytest.mark.once

SEEDS = int(os.environ.get("SEEDS", "60"))
# Bursts on a narrow link, and queues behind long requests on blocking servers, where copies are hardest to hold back.
HARD = [468, 487, 537, 648, 887]


@pytest.mark.parametrize("seed", sorted({*range(SEEDS), *HARD}))
def test_no_call_fails_and_at_most_a_tenth_more_is_run(seed):
    """The deadline is none, or two or four times the longest that round robin takes."""
    workload = scenario(seed)
    took = round_robin(workload)
    slack = [None, 2, 4][seed % 3]
    result = ours(workload, slack and slack * max(took))
    assert [job.reason for job in result.jobs] == [None] * len(took), workload
    assert result.executions <= 1.1 * len(took), workload


def noise(answered, calls):
    """Two standard deviations of such a count."""
    return 2 * sqrt(answered * (1 - answered / calls))


@pytest.mark.parametrize("seed", [seed for seed in range(SEEDS) if scenario(seed).replicas == 1])
def test_a_deadline_that_round_robin_often_misses_costs_no_answers(seed):
    """With one server there is no luck in the choice, so only shedding can change which calls are answered."""
    workload = scenario(seed)
    took = round_robin(workload)
    deadline = sorted(took)[len(took) * 3 // 4] * 1.001
    result = ours(workload, deadline)
    theirs = [each < deadline / 1.0005 for each in took]
    if all(job.sent and job.sent[0].started == job.began for job in result.jobs):
        assert not [
            job.reason for job, is_in_time in zip(result.jobs, theirs, strict=True) if job.reason and is_in_time
        ]
    assert sum(job.reason is None for job in result.jobs) >= sum(theirs) - noise(sum(theirs), len(took)), workload
    assert result.executions <= 1.1 * len(took), workload


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_under_overload_no_fewer_calls_are_answered_in_time(seed):
    """The overload is mild or severe, and lasts or ends half-way."""
    random = Random(seed)
    server = random.choice([Queue, Batcher, Blocking])
    fleet = {"replicas": random.choice([1, 3]), "workers": random.choice([1, 4]) if server is Queue else 1}
    cost, peak = random.choice([0.02, 0.1, 0.5]), random.choice([1.1, 2, 5])
    seconds = 1000 / peak * cost / (server.batch * fleet["replicas"] * fleet["workers"])
    ends = random.choice([seconds / 2, seconds])
    workload = overloading.workload(
        random.choice([1, 4, 16, 64]),
        seed=seed,
        seconds=seconds,
        wire=random.choice([Wire(), overloading.HTTP, overloading.TORCHSERVE]),
        server=server,
        cost=cost,
        load=lambda when: peak if when < ends else 0.5,
        spread=random.choice([0.05, 0.5]),
        **fleet,
    )
    answered, theirs = overloading.in_time(workload, cost * random.choice([3, 5, 20]))
    assert answered >= theirs - noise(theirs, len(workload.arrivals)), workload
