"""Streams that another attempt can take over, and the affinity of calls that have a key."""

from collections import Counter
from random import Random

import pytest

from resilient_infer import Policy, Reason
from resilient_infer._core import budget, lateness
from resilient_infer._core.cluster import STREAMING_TICK, TICK
from resilient_infer._core.terms import CallSpec, Kind

from .world import REJECTED, SUCCESS, SimServer, World, failed

pytestmark = pytest.mark.once


class Generator(SimServer):
    """Gives a job's tokens one by one, from where its caller has got to."""

    def _execute(self, attempt, job):
        self.executions += 1
        job.executions += 1
        if job.tokens and job.diverges:
            self.reply(attempt, REJECTED)
        else:
            self.world.after(job.prefill, self._step, attempt, job, len(job.tokens))

    def _step(self, attempt, job, token):
        if attempt not in self.running:
            return
        if self.mode in ("frozen", "hung", "stopping") or job.is_paused:
            self.world.after(0.05, self._step, attempt, job, token)
        elif token == job.length:
            self.reply(attempt, SUCCESS)
        else:
            if job.call.deliver(attempt, self.world.now):
                job.tokens.append(token)
            self.world.after(job.gap, self._step, attempt, job, token + 1)

    def probe(self, probe):
        """One that is stopping has closed its port, and leaves its streams open and silent."""
        mode, self.mode = self.mode, "down" if self.mode == "stopping" else self.mode
        try:
            return super().probe(probe)
        finally:
            self.mode = mode


def new_world(replicas=3, **options):
    world = World(replicas, **options)
    world.servers = {name: Generator(world, name) for name in world.servers}
    return world


def stream(world, key=None, **traits):
    traits = {"length": 100, "prefill": 0.2, "gap": 0.05, "is_paused": False, "diverges": False, **traits}
    return world.start(spec=CallSpec(Kind.GENERATE, "m", affinity=key), tokens=[], **traits)


def finish(world, *jobs):
    world.run(3600, until=lambda: all(job.ended is not None for job in jobs))
    assert not failed(jobs)
    assert all(job.tokens == list(range(job.length)) for job in jobs)


@pytest.mark.parametrize(("mode", "most"), [("down", 0.3), ("frozen", 2), ("stopping", 1.5), ("hung", 3.5)])
def test_a_stream_goes_on_elsewhere_soon(mode, most):
    world = new_world()
    job = stream(world)
    world.run(2)
    world[job.route[0]].set(mode)
    finish(world, job)
    assert (job.executions, job.call.resumptions) == (2, 1)
    assert job.took - (0.2 + 100 * 0.05) < most
    assert not world[job.route[0]].running
    world.assert_at_rest()


@pytest.mark.parametrize("traits", [{"prefill": 200}, {"prefill": 10, "gap": 10}, {"length": 5000}])
def test_a_stream_that_is_slow_or_long_by_nature_gets_no_copy(traits):
    world = new_world()
    finish(world, job := stream(world, **traits))
    assert job.executions == 1


def test_only_the_first_token_is_timed():
    world = new_world()
    for length in [5] * 30 + [1000]:
        finish(world, stream(world, length=length))
    assert world.executions == 31
    assert max(each.latency or 0 for each in world.cluster.snapshot(world.now)) < 0.21


def test_a_late_first_token_is_hedged_and_the_loser_is_cancelled():
    world = new_world()
    for _ in range(30):
        finish(world, stream(world, length=2))
    job = stream(world)
    world.run(0.1)
    world[job.route[0]].set("hung")
    world.run(1)
    assert (job.kinds, world[job.route[0]].cancellations) == (["first", "hedge"], 1)
    finish(world, job)
    assert job.call.resumptions == 0


def test_ticks_are_fewer_only_while_every_call_is_a_stream_that_flows():
    world = new_world()
    job = stream(world, length=1000, gap=0.05)
    world.run(5)
    assert world.cluster.next_tick_in == STREAMING_TICK
    world[job.route[0]].set("frozen")
    world.run(2 * STREAMING_TICK)
    assert world.cluster.next_tick_in == TICK


def test_the_time_that_a_reader_takes_is_no_silence():
    world = new_world()
    job = stream(world)
    for is_paused, seconds in ((False, 1), (True, 100), (False, 0)):
        job.is_paused = is_paused
        job.sent[0].mark_paused(is_paused, world.now)
        world.run(seconds)
    finish(world, job)
    assert job.executions == 1


def test_a_copy_that_cannot_take_over_leaves_a_frozen_stream_to_thaw():
    world = new_world()
    job = stream(world, diverges=True)
    world.run(1)
    world[job.route[0]].set("frozen")
    world.run(100)
    assert (job.ended, job.executions) == (None, 2)
    world[job.route[0]].set("up")
    finish(world, job)


def test_a_fleet_that_pauses_all_its_streams_gets_few_copies():
    world = new_world()
    jobs = [stream(world) for _ in range(60)]
    world.run(1)
    world.set_all("hung")
    world.run(10 * lateness.GAP_LEAST)
    world.set_all("up")
    finish(world, *jobs)
    assert 60 < world.executions <= 60 + budget.CAPACITY
    world.assert_at_rest()


def test_every_stream_leaves_a_replica_that_hangs_however_small_the_budget():
    world = new_world()
    jobs = [stream(world) for _ in range(90)]
    world.run(1)
    world["a"].set("hung")
    finish(world, *jobs)
    assert world.now < 15


def test_a_stream_waits_out_an_outage_of_every_replica_for_as_long_as_any_call():
    world = new_world(policy=Policy(max_wait=30))
    patient, other = stream(world), stream(world, policy=Policy(max_wait=5))
    world.run(1)
    world.set_all("down")
    world.run(20)
    world["b"].set("up")
    finish(world, patient)
    assert other.reason is Reason.OUTAGE


@pytest.mark.parametrize("seed", range(40))
def test_random_faults_cause_no_repeat_and_no_gap(seed):
    random, world, jobs = Random(seed), new_world(seed=seed), []
    for _ in range(20):
        traits = {"length": random.randrange(1, 200), "prefill": random.choice([0.05, 0.5, 3])}
        world.after(random.uniform(0, 30), lambda traits=traits: jobs.append(stream(world, **traits)))
    for start in range(0, 36, 12):
        server = world[random.choice("abc")]
        world.after(start + random.uniform(0, 2), server.set, random.choice(["down", "frozen", "hung", "stopping"]))
        world.after(start + random.uniform(2, 8), server.set, "up")
    world.run(40)
    finish(world, *jobs)
    world.assert_at_rest()


# Affinity


def place(world, key):
    finish(world, job := stream(world, key, length=1))
    return job.route[-1]


KEYS = [b"%d" % each for each in range(90)]


@pytest.mark.parametrize("replicas", [3, 100])
def test_every_process_sends_a_key_to_the_same_replica_and_keys_spread(replicas):
    first, second = ([place(world, key) for key in KEYS] for world in (new_world(replicas, seed=n) for n in (1, 2)))
    assert first == second
    assert max(Counter(first).values()) < 1.4 * len(KEYS) / 3


def test_only_the_keys_of_a_replica_that_is_out_move_and_they_come_back():
    world = new_world()
    before = [place(world, key) for key in KEYS]
    world["a"].set("down")
    during = [place(world, key) for key in KEYS]
    assert [each for each, was in zip(during, before, strict=True) if was != "a"] == [x for x in before if x != "a"]
    assert "a" not in during
    world["a"].set("up")
    finish(world, stream(world))
    assert [place(world, key) for key in KEYS] == before


def test_a_key_leaves_a_replica_that_is_clearly_busier():
    world = new_world()
    routes = [stream(world, b"key").route[0] for _ in range(60)]
    assert routes[0] == routes[1] != routes[2]
    most, *others = sorted(Counter(routes).values(), reverse=True)
    assert most <= 1.25 * sum(others) / 2 + 3


@pytest.mark.parametrize(("at_once", "least"), [(3, 0.85), (30, 0.85), (150, 0.9)])
def test_most_turns_find_their_replica_under_load(at_once, least):
    world, random, turns = new_world(), Random(0), []

    def converse(key, last, left):
        def then():
            turns.extend([job.route[-1] == last] * (last is not None))
            following = (key, job.route[-1], left - 1) if left else (random.randbytes(8), None, 5)
            world.after(random.expovariate(1), converse, *following)

        job = stream(world, key, length=random.randrange(2, 10), gap=0.2, then=then)

    for _ in range(at_once):
        converse(random.randbytes(8), None, 5)
    world.run(3600, until=lambda: len(turns) > 2000)
    assert sum(turns) / len(turns) > least
