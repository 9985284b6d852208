"""The concurrency that a job finds, on simulated servers."""

from functools import partial

import pytest

from .jobs import Clock, Job, Server

pytestmark = pytest.mark.once

SEEDS = pytest.mark.parametrize("seed", range(2))
BATCHER = partial(Server, 0.3, batch=64, sigma=0.01)
SERVERS = {
    "quick": partial(Server, 0.004, sigma=0.3),
    "several instances": partial(Server, 0.04, instances=4),
    "batcher": BATCHER,
    "batcher whose time grows with the batch": partial(Server, 0.02, per_row=0.005, batch=64),
    "slow": partial(Server, 1.0),
}


def run(seed, new_server, count, seconds, **options):
    job = Job(Clock(seed), [new_server() for _ in range(count)], **options)
    job.clock.run(seconds)
    return job


def capacity(job):
    return sum(server.capacity for server in job.servers)


@SEEDS
@pytest.mark.parametrize("is_balanced", [False, True])
@pytest.mark.parametrize("kind", SERVERS)
def test_it_fills_the_fleet_from_the_start_without_a_long_queue(kind, is_balanced, seed):
    job = run(seed, SERVERS[kind], 2, 30, is_balanced=is_balanced)
    assert job.rate() > 0.9 * capacity(job)
    assert job.latency(since=20) < job.servers[0].seconds + 3


@SEEDS
@pytest.mark.parametrize("is_balanced", [False, True])
@pytest.mark.parametrize("kind", ["several instances", "batcher"])
def test_it_follows_the_fleet_as_that_grows_and_shrinks(kind, is_balanced, seed):
    job = run(seed, SERVERS[kind], 2, 15, is_balanced=is_balanced)
    job.servers += [SERVERS[kind]() for _ in range(2)]
    job.clock.run(15)
    assert job.rate(since=25) > (0.85 if is_balanced else 0.9) * capacity(job)
    del job.servers[1:]
    job.clock.run(150)
    assert job.rate(since=160) > 0.9 * capacity(job) and job.latency(since=160) < 5


@SEEDS
@pytest.mark.parametrize("kind", SERVERS)
@pytest.mark.parametrize("slack", [1.5, 4, 10])
def test_its_own_queue_makes_no_request_miss_its_timeout(kind, slack, seed):
    job = run(seed, SERVERS[kind], 2, 15, timeout=slack * (SERVERS[kind]().seconds + 0.03))
    assert job.answers and not job.late


@SEEDS
def test_it_backs_off_from_a_full_queue(seed):
    job = run(seed, partial(Server, 0.01, queue=3), 2, 20)
    assert job.rate() > 0.95 * capacity(job) and job.refusals < 0.07 * len(job.answers)


@SEEDS
def test_a_moment_of_overload_is_soon_forgotten(seed):
    job = run(seed, partial(Server, 0.3, instances=50, queue=0), 2, 0.05)
    for server in job.servers:
        server.queue_size = None
    job.clock.run(20)
    assert job.refusals and job.rate(since=15) > 0.9 * capacity(job)


@SEEDS
def test_it_backs_off_when_the_servers_slow_down_and_returns_when_they_recover(seed):
    job = run(seed, partial(Server, 0.04, instances=16), 1, 10, timeout=1)
    (server,) = job.servers
    server.idle -= 15
    job.clock.run(10)
    late = job.late
    job.clock.run(10)
    assert job.late == late and job.latency(since=20) < 0.5
    server.idle += 15
    job.clock.run(20)
    assert job.rate(since=45) > 0.9 * capacity(job)


def test_a_level_that_is_not_used_does_not_grow():
    assert run(0, partial(Server, 0.01, instances=100), 1, 60, sending=0.1).limit <= 8


@SEEDS
def test_two_jobs_do_not_outbid_each_other_without_end(seed):
    first = run(seed, partial(Server, 0.05), 1, 5)
    second = Job(first.clock, first.servers)
    first.clock.run(600)
    assert first.latency(since=500) < 10 and min(first.rate(since=500), second.rate(since=500)) > 0.1 * capacity(first)
