"""A guess may add an attempt, and never ends one."""

import pytest

from resilient_infer import Policy, Reason
from resilient_infer._core.one_address import Front
from resilient_infer._core.probing import PROBE_TIMEOUT
from resilient_infer._core.terms import CallSpec, Finding, Kind, ProbeResult, Server
from resilient_infer.events import ReplicaChanged

from .world import HTTP, World, failed

pytestmark = pytest.mark.once


def warmed(replicas=3, **options):
    world = World(replicas, **options)
    world.calls(60)
    return world


def block_probes_while_running(world, traits):
    for server in world.servers.values():
        server.traits = traits
        server.probe = lambda probe, server=server, answer=server.probe: (
            (PROBE_TIMEOUT, ProbeResult(Finding.SILENT))
            if any(job.duration for job in server.running.values())
            else answer(probe)
        )


@pytest.mark.parametrize("can_block", [False, True])
@pytest.mark.parametrize("policy", [Policy(), Policy(hedging=False), Policy(idempotent=False)])
@pytest.mark.parametrize("seconds", [35, 100, 1000])
def test_a_long_call_among_quick_ones_on_blocking_servers_is_answered_and_runs_at_most_twice(
    seconds, policy, can_block
):
    world = World(policy=policy)
    block_probes_while_running(world, Server(survives_cancel=True, answers_while_busy=False))
    world.calls(60)
    job = world.call(duration=lambda _: seconds, timeout=3 * seconds, can_block=can_block)
    assert (job.reason, job.took) == (None, pytest.approx(seconds, abs=0.1))
    assert job.executions <= 1 + policy.idempotent


@pytest.mark.parametrize("can_block", [False, True])
@pytest.mark.parametrize("hedging", [True, False])
@pytest.mark.parametrize("seed", range(6))
def test_a_call_reaches_the_one_replica_of_three_that_is_not_frozen(seed, hedging, can_block):
    world = warmed(seed=seed, latency=[0.002, 0.015][seed % 2], policy=Policy(hedging=hedging))
    for frozen in ("ab", "bc", "ac") * 2:
        for name in frozen:
            world[name].set("frozen")
        assert not failed(world.calls(3, timeout=4, can_block=can_block))
        world.set_all("up")
        world.calls(100)


def test_a_request_that_freezes_every_server_it_reaches_is_rescued_only_twice():
    world = warmed(6, policy=Policy(hedging=False))
    job = world.start(duration=lambda server: server.set("frozen") or 1)
    world.run(600)
    assert job.kinds == ["first", "rescue", "rescue"] and job.ended is None


def test_a_frozen_blocking_server_loses_no_call():
    world = World(policy=Policy(hedging=False))
    for server in world.servers.values():
        server.traits = Server(survives_cancel=True, answers_while_busy=False)
    jobs = world.callers(45, 10, timeout=10)
    world.at(2, world["a"].set, "frozen")
    world.run(30)
    assert not failed(jobs)


def test_a_stream_that_has_delivered_nothing_is_raced_and_the_first_to_deliver_wins():
    world = warmed()
    job = world.start(spec=CallSpec(Kind.STREAM, "m"), duration=lambda _: 100)
    world[job.route[0]].set("frozen")
    world.run(2)
    first, copy = job.sent
    assert not first.aborted
    assert job.call.commit(copy, world.now) and not job.call.commit(first, world.now)
    assert first.aborted


def test_a_stream_that_has_delivered_is_neither_copied_nor_cut_off():
    world = warmed()
    job = world.start(spec=CallSpec(Kind.STREAM, "m"), duration=lambda _: 1)
    assert job.call.commit(job.sent[0], world.now)
    world[job.route[0]].set("frozen")
    world.after(100, world.set_all, "up")
    world.run(102)
    assert (job.reason, job.kinds) == (None, ["first"])


@pytest.mark.parametrize("is_timed", [False, True])
def test_a_request_that_is_still_being_sent_is_not_late(is_timed):
    world = warmed()
    block_probes_while_running(world, world["a"].traits)  # they wait behind the upload
    if is_timed:
        world.calls(25, size=8_000_000, upload=3, duration=lambda _: 3.02)
    job = world.call(size=8_000_000, upload=25, duration=lambda _: 25.02, timeout=40)
    assert (job.reason, job.kinds) == (None, ["first"])
    assert not world.seen(ReplicaChanged)


def test_an_upload_that_never_ends_is_rescued_from_a_frozen_replica():
    world = warmed(policy=Policy(hedging=False))
    world.calls(25, size=8_000_000)
    job = world.start(size=8_000_000, upload=1000, timeout=5)
    world[job.route[0]].set("frozen")
    world.run(5)
    assert (job.reason, job.kinds) == (None, ["first", "rescue"])


def test_a_process_that_has_earned_no_copy_gets_one_in_time_for_its_deadline():
    world = World()
    world.calls(2)
    job = world.start(timeout=4)
    world[job.route[0]].set("hung")
    world.run(5)
    assert (job.reason, job.kinds, job.took > 2) == (None, ["first", "hedge"], True)


def test_only_the_deadline_ends_a_call_on_a_frozen_fleet():
    world = warmed()
    world.set_all("frozen")
    job = world.call(timeout=500)
    assert (job.reason, job.took) == (Reason.DEADLINE, pytest.approx(500))


@pytest.mark.parametrize("mode", ["full", "raising", "rejecting", "resetting"])
def test_a_long_call_on_a_blocking_server_outlasts_the_failure_of_its_copy(mode):
    world = World(policy=Policy(hedging=False))
    block_probes_while_running(world, Server(survives_cancel=True, answers_while_busy=False))
    world.calls(60)
    job = world.start(duration=lambda _: 35)
    for name in set("abc") - set(job.route):
        world[name].set(mode)
    world.run(36)
    assert (job.reason, len(job.sent) > 1) == (None, True)


@pytest.mark.parametrize(("trait", "reason"), [("bad", Reason.CALLER_ERROR), ("raises", Reason.NO_RETRY_LEFT)])
def test_the_error_of_a_copy_is_the_answer_to_a_call_on_a_frozen_replica(trait, reason):
    world = warmed(2)
    job = world.start(**{trait: True})
    world[job.route[0]].set("frozen")
    world.run(3)
    assert job.reason is reason


def test_rescues_that_are_refused_are_tried_again():
    world = warmed(2)
    job = world.start()
    frozen, other = (world[name] for name in sorted("ab", key=lambda name: name not in job.route))
    frozen.set("frozen")
    other.set("loading")
    world.after(8, other.set, "up")
    world.run(10)
    assert job.reason is None and job.kinds.count("rescue") > 2


def test_a_last_chance_is_not_missed_behind_a_call_that_has_more_time():
    world = World(2)
    for server in world.servers.values():
        server.traits = Server(survives_cancel=True, answers_while_busy=False)
    world.calls(2)
    world["a"].set("frozen")
    jobs = [world.start(timeout=timeout) for timeout in (None, None, 10, 10)]
    world.run(10)
    assert not failed(jobs) and sum("a" in job.route for job in jobs) == 2


@pytest.mark.parametrize("place", [{}, {"front": Front.BALANCER, "wire": HTTP}], ids=["listed", "balancer"])
def test_an_upload_to_a_host_that_has_vanished_gets_a_copy(place):
    world = World(2, **place)
    world.calls(60, size=8_000_000)
    job = world.start(size=8_000_000, upload=10**6, timeout=5)
    server = world[job.route[0]]
    server.set("frozen")
    world.run(0.01)
    server.mode = "down"  # without resetting its connections
    world.run(5)
    assert job.reason is None
