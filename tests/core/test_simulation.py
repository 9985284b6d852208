"""Seeded runs with random faults, and what must hold in every one of them."""

import pytest

from resilient_infer import Outcome, Policy, Reason
from resilient_infer._core import budget, hedging
from resilient_infer._core.one_address import Front
from resilient_infer._core.terms import CallSpec, Kind, Listing, Server, Wire
from resilient_infer._triton.core.terms import SequenceStep, TritonSpec
from resilient_infer.events import CallFailed

from .world import HTTP, MODES, World, failed

pytestmark = pytest.mark.once

SECONDS = 20


def start_random_call(world):
    random = world.random
    options = {
        "timeout": random.choice([None, 0.05, 0.5, 3, 10]),
        "can_block": random.random() < 0.5,
        "model": random.choice(["m", "m", "other"]),
        "size": random.choice([10, 10, 10**6]),
        "bad": random.random() < 0.02,
        "raises": random.random() < 0.05,
        "poison": random.random() < 0.002,
    }
    roll = random.random()
    if roll < 0.15:
        options["policy"] = Policy(idempotent=False, max_wait=5)
    elif roll < 0.2:
        options["spec"] = CallSpec(random.choice([Kind.CHECK, Kind.QUERY]), "m")
    elif roll < 0.25:
        options["spec"] = TritonSpec(random.choice([Kind.INFER, Kind.CONTROL]), "m", uses_shared_memory=True)
    elif roll < 0.35:
        step = SequenceStep(random.randrange(1, 4), random.random() < 0.3, random.random() < 0.1)
        options["spec"] = TritonSpec(Kind.INFER, "m", sequence=step)
    elif roll < 0.4:
        options["duration"] = lambda server: server.latency * random.choice([1, 30])
    job = world.start(**options)
    if random.random() < 0.05:
        world.after(random.expovariate(10), job.cancel, Reason.CANCELLED)


def chaos(seed):
    wire = HTTP if seed % 7 < 3 else Wire(cancel_harms_server=seed % 7 == 3)
    front = None if seed < 150 else [Front.POSSIBLE, Front.BALANCER][seed % 2]
    standbys = [["f"], ["fg", "h"], ["ag"]][seed // 3 % 3] if seed >= 250 else []
    if standbys and front is Front.POSSIBLE:
        front = None  # only a declared balancer is one among the parts of a failover
    latency = [0.001, 0.02, 0.5][seed % 3]
    world = World(
        1 + seed % 5, seed=seed, latency=latency, dns=seed % 4 == 0, wire=wire, front=front, standbys=standbys
    )
    random = world.random
    world.policy = Policy(
        cancel_losers=random.choice([None, None, True, False]),
        max_waiters=random.choice([20, 10**4]),
        max_in_flight=random.choice([None, None, None, 1, 4]),
        fail_fast_after=random.choice([None, 0, 0.5]) if standbys else None,
    )
    world.wake_lag = 0.15 * (seed // 2 % 2)
    names = list(world.servers)[: 2 + seed % 5]
    for name in names:
        world[name].traits = Server(random.random() < 0.5, random.random() < 0.8)
    for name in "".join(standbys) * 4:
        world.at(random.uniform(0, SECONDS), world[name].set, random.choice([*MODES, *["up"] * 8]))
    for _ in range(25):
        world.at(random.uniform(0, SECONDS), world[random.choice(names)].set, random.choice([*MODES, *["up"] * 8]))
    for _ in range(4):
        listed = random.choice([None, random.sample(names, random.randrange(len(names) + 1))])
        world.at(random.uniform(0, SECONDS), setattr, world, "listed", listed)
    for _ in range(500):
        world.at(random.uniform(0, SECONDS), start_random_call, world)
    world.at(SECONDS + 1, setattr, world, "listed", names)
    for later in (1, 60, 120):  # a request that kills servers may still be waiting
        world.at(SECONDS + later, world.set_all, "up")
    return world


@pytest.mark.parametrize("seed", range(290))
def test_invariants_hold_under_random_faults(seed):
    world = chaos(seed)
    world.assert_at_rest()
    for job in world.jobs:
        assert job.ended is not None, "every call ends"
        assert job.ended <= job.deadline, "by its deadline"
        assert job.call.ending is job.first_ending, "once"
        assert all(attempt.finished for attempt in job.sent)
        if job.reason is None and job.spec.kind is not Kind.CHECK:
            assert job.call.ending.reply[1:] == (Outcome.SUCCESS, job), "with its own answer"
        if not job.call.resendable:
            assert job.executions <= 1
        # An attempt that was stuck is never cut off, so it may still run after its rescue has. And one loss is put down
        # to a frozen server or an idle connection.
        has_excuse = "rescue" in job.kinds or job.met_idle_connection or any(each.is_stuck for each in job.sent)
        has_excuse |= len({each.route.priority for each in job.sent}) > 1  # or to the failure of a whole primary
        most = 2 + has_excuse if job.poison else 4
        assert job.executions <= most or job.spec.kind is Kind.CHECK
    assert len(world.seen(CallFailed)) == len(failed(world.jobs))
    for model in world.cluster.models.values():
        assert 0 <= model.retries.tokens <= budget.CAPACITY
        assert -hedging.MOST_DEBT <= model.lost_copies.tokens <= budget.MOST_WASTE
        assert -hedging.MOST_DEBT <= model.all_copies.tokens <= budget.CAPACITY


@pytest.mark.parametrize("seed", range(40))
def test_extra_work_stays_within_the_budgets(seed):
    """Models raise and stall at random, on replicas that are all equally good."""
    world = World(2 + seed % 4, seed=seed)
    random, raising = world.random, [0.0, 0.1, 0.5, 1.0][seed % 4]
    for _ in range(1000):
        duration = random.lognormvariate(-4, 1.5)  # a copy is just as slow, so every hedge loses
        options = {"raises": random.random() < raising, "duration": lambda _, duration=duration: duration}
        world.at(random.uniform(0, 100), lambda options=options: world.start(**options))
    world.assert_at_rest()
    successes = sum(job.reason is None for job in world.jobs)
    retries = sum(job.kinds.count("retry") for job in world.jobs)
    hedges = sum(job.kinds.count("hedge") for job in world.jobs)
    assert retries <= budget.CAPACITY + budget.EARNED_PER_SUCCESS * successes
    assert hedges <= 2 * budget.CAPACITY + 0.01 * successes
    assert world.executions == 1000 + retries + hedges


@pytest.mark.parametrize("seed", range(90))
def test_no_call_fails_while_one_replica_at_a_time_breaks(seed):
    world = World(2 + seed % 3, seed=seed, latency=[0.001, 0.02, 0.2][seed // 3 % 3])
    random, names = world.random, world.listed
    modes = ["down", "loading", "frozen", "dead workers", "missing", "raising"]
    for began in range(2, 40, 10):
        server = world[random.choice(names)]
        world.at(began + random.random(), server.set, random.choice(modes))
        world.at(began + 5, server.set, "down")
        world.at(began + 6, server.set, "up")
    jobs = world.traffic(random.choice([5, 50]), 40, timeout=random.choice([3, None]), can_block=seed % 2 == 0)
    world.assert_at_rest()
    assert not failed(jobs)
    assert max(job.took for job in jobs) < 3


@pytest.mark.parametrize("wire", [Wire(), HTTP], ids=["grpc", "http"])
@pytest.mark.parametrize("target", ["replicas", "large fleet", "leaving", "one address", "balancer", "home"])
@pytest.mark.parametrize("mode", ["down", "bad gateway", "loading", "frozen", "dropping"])
def test_calls_that_wait_go_on_when_an_outage_ends_however_late_they_are_woken(wire, target, mode):
    """No new call comes along that could make a trial for them."""
    front = {"one address": Front.POSSIBLE, "home": Front.POSSIBLE, "balancer": Front.BALANCER}.get(target)
    for seed in range(24):
        replicas = 40 if target == "large fleet" else 1 + seed % 2
        world = World(replicas, seed=seed, dns=not front, wire=wire, front=front, latency=0.5)
        random = world.random
        world.wake_lag = [0, 0.05, 0.15][seed % 3]
        if target == "leaving":
            world.listing = Listing(("h",), leaving=tuple(world.listed))
            world["h"].set("down")
        world.calls(seed % 4)
        spec = TritonSpec(Kind.QUERY, "m", subject="m") if target == "home" else None
        onset = random.choice([0, 0.1])
        for name in world.listed:
            world.after(onset, world[name].set, mode)
        jobs = [world.start(timeout=100, spec=spec) for _ in range(random.choice([1, 3]))]
        world.run(random.choice([0.3, 2, 8, 25]) + random.random())
        for name in world.listed:
            world[name].set("up")
        back = world.now
        world.assert_at_rest()
        assert not failed(jobs), seed
        assert max(job.ended for job in jobs) - back < 10, seed


@pytest.mark.parametrize("seed", range(60))
def test_a_sequence_never_gives_a_wrong_total(seed):
    world = World(3, seed=seed, dns=True) if seed < 40 else World(1, seed=seed, dns=True, standbys=["cd"])
    random, sequences = world.random, {}
    for _ in range(12):
        mode = random.choice(["down", "resetting", "loading", "up", "up", "up"])
        world.at(random.uniform(0, 10), world[random.choice("abcd")].set, mode)
        world.at(random.uniform(0, 10), setattr, world, "listed", random.sample("abcd", len(world.listed)))
    world.at(11, world.set_all, "up")

    def submit(sequence_id, index):
        step = SequenceStep(sequence_id, index == 0, index == 9)
        job = world.start(spec=TritonSpec(Kind.INFER, "m", sequence=step), value=random.randrange(1, 1000))
        sequences.setdefault(sequence_id, []).append(job)

    for sequence_id in range(1, 30):
        when = random.uniform(0, 8)
        for index in range(10):
            when += random.choice([0, 0.001, 0.4])
            world.at(when, submit, sequence_id, index)
    world.assert_at_rest()
    for steps in sequences.values():
        for index, job in enumerate(steps):
            assert job.reason in (None, Reason.SEQUENCE_LOST)
            assert job.reason is not None or job.total == sum(step.value for step in steps[: index + 1])
    assert any(steps[-1].reason is None for steps in sequences.values())
