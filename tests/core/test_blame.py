"""Blame has a scope, failing is not speed, and a loss that something else explains is not held against the call."""

from dataclasses import replace

import pytest

from resilient_infer import Policy, Reason
from resilient_infer._core.terms import CallSpec, Kind, Listing

from .world import LOST, REJECTED, WORKER_DIED, World, failed, shares

pytestmark = pytest.mark.once

ONCE = Policy(idempotent=False)


def each_model_once(world, count=300, **options):
    return [world.call(model=f"m{number}", **options) for number in range(count)]


@pytest.mark.parametrize("policy", [None, ONCE])
@pytest.mark.parametrize("mode", ["dead workers", "raising", "rejecting", "loading"])
def test_models_share_what_is_learnt_about_a_bad_replica(mode, policy):
    world = World(policy=policy)
    each_model_once(world)
    world["a"].set(mode)
    assert sum("a" in job.route for job in each_model_once(world)) <= 15
    world["a"].set("up")
    world.run(30)
    each_model_once(world)
    assert shares(each_model_once(world))["a"] > 70


def test_one_broken_model_does_not_take_the_others_off_its_replica():
    world = World()
    for _ in range(100):
        world["a"].set("dead workers")
        world.calls(3, model="broken")
        world["a"].set("up")
        assert world.status("a").state == "up"
    assert shares(world.calls(9, model="other"))["a"] == 3


def test_a_replica_that_lacks_many_models_keeps_its_share_of_the_others():
    world = World()
    world["a"].set("missing")
    each_model_once(world)
    world["a"].set("up")
    assert shares(world.calls(9, model="other"))["a"] == 3


@pytest.mark.parametrize("kind", [Kind.INFER, Kind.STREAM])
@pytest.mark.parametrize("mode", ["rejecting", "raising"])
def test_a_replica_that_fails_at_once_draws_few_calls_whatever_its_status(kind, mode):
    world = World(policy=ONCE)
    world["a"].set(mode)
    jobs = world.callers(6, 5, spec=CallSpec(kind, "m"))
    world.assert_at_rest()
    assert shares(jobs)["a"] < 0.03 * len(jobs)


def test_a_replica_whose_trials_are_all_rejected_draws_few_calls():
    world = World()
    world["a"].set("loading")
    world.calls(3)
    world["a"].set("rejecting")
    assert shares(world.calls(1000))["a"] < 40
    world["a"].set("up")
    assert shares(world.calls(600)[300:])["a"] == 100


def test_a_replica_that_fails_every_other_call_draws_less_than_its_share():
    world = World()
    server, serve = world["a"], world["a"]._execute
    server._execute = lambda *args: server.reply(args[0], REJECTED) if world.random.random() < 0.5 else serve(*args)
    jobs = world.callers(6, 20)
    world.assert_at_rest()
    assert shares(jobs)["a"] < 0.2 * len(jobs)


def test_bad_requests_leave_the_shares_about_even():
    world = World()
    jobs = [world.call(bad=world.random.random() < 0.3) for _ in range(3000)]
    assert min(shares(jobs).values()) > 700


def lose_again(world, job):
    """Breaks the connection of the call's second attempt too, and returns how the call ends."""
    world.run(5, until=lambda: len(job.sent) == 2)
    world[job.route[1]].reply(job.sent[1], LOST)
    world.run(60, until=lambda: job.ended is not None)
    return job.reason


def running(**options):
    world = World(dns=True, policy=Policy(hedging=False), **options)
    world.calls(30)
    job = world.start(duration=lambda _: 10)
    world.run(0.01)
    return world, job, world[job.route[0]]


def test_two_losses_that_nothing_explains_end_a_call():
    world, job, server = running()
    server.set("down")
    assert lose_again(world, job) is Reason.LOST_TWICE


@pytest.mark.parametrize("how", ["refuses calls", "closes its port", "is listed as leaving"])
def test_a_loss_after_an_announced_stop_does_not_count(how):
    world, job, server = running(latency=1.0)
    if how == "is listed as leaving":
        world.listing = Listing(tuple(set("abc") - {server.address}), leaving=(server.address,))
        world.cluster.looked_up(0, world.listing, None, world.now)
    else:
        server.mode = "loading" if how == "refuses calls" else "down"  # and it keeps the calls that it has
    for _ in range(6):
        world.start()
    world.run(2)
    server.set("down")
    assert lose_again(world, job) is None


def test_a_loss_on_a_connection_that_was_idle_does_not_count():
    world = World()
    world.calls(30)
    world.run(10)
    job = world.start()
    world[job.route[0]].reply(job.sent[0], LOST)
    assert lose_again(world, job) is None


@pytest.mark.parametrize("seed", range(10))
def test_no_call_is_lost_to_two_replicas_whose_workers_die_one_after_the_other(seed):
    world = World(seed=seed)
    jobs = world.arrivals(20, 15, timeout=5, can_block=seed % 2)
    world.at(5, world["a"].set, "dead workers")
    world.at(6.9 + seed / 20, world["b"].set, "dead workers")
    world.assert_at_rest()
    assert not failed(jobs)


@pytest.mark.parametrize(("restarts", "runs"), [(True, 2), (False, 3)])
def test_a_trial_of_a_dead_worker_is_excused_unless_its_server_restarts_workers(restarts, runs):
    world = World(4, policy=Policy(hedging=False))
    death = replace(WORKER_DIED, waiting_helps=restarts)
    job = world.start()
    world[job.route[0]].reply(job.sent[0], death)
    world.run(2)
    for server in world.servers.values():
        server._execute = lambda attempt, _, server=server: server.reply(attempt, death)
    job = world.call()
    assert (job.sent[0].is_trial, job.reason, len(job.sent)) == (True, Reason.LOST_TWICE, runs)


def test_only_one_loss_is_excused():
    world = World(6)
    world.calls(30)
    world.run(10)
    job = world.call(poison=True)
    assert (job.reason, job.executions) == (Reason.LOST_TWICE, 3)


def test_many_calls_survive_two_replicas_that_stop_one_after_the_other():
    world = World(latency=2.0)
    jobs = world.traffic(20, 20)
    for name, when in (("a", 5), ("b", 6)):
        world.at(when, world[name].set, "loading")
        world.at(when + 0.5, world[name].set, "down")
    world.assert_at_rest()
    assert not failed(jobs) and any(job.executions == 3 for job in jobs)
