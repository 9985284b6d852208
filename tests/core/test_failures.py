"""What a call does after each kind of failure, and what becomes of the replica."""

from dataclasses import replace
from itertools import pairwise
from math import inf

import pytest

from resilient_infer import Outcome, Policy, Reason
from resilient_infer._core.one_address import Front
from resilient_infer._core.probing import PROBE_TIMEOUT
from resilient_infer._core.terms import CallSpec, Finding, Kind, ProbeResult, Progress, Server
from resilient_infer.events import ReplicaChanged

from .world import HTTP, REFUSAL, World, failed, shares

pytestmark = pytest.mark.once

ONCE = Policy(idempotent=False)


def warmed(replicas=3, **options):
    world = World(replicas, **options)
    world.calls(60)
    return world


@pytest.mark.parametrize("mode", ["down", "loading", "missing"])
@pytest.mark.parametrize("policy", [None, ONCE])
def test_a_refused_call_goes_elsewhere_for_free(mode, policy):
    world = warmed(policy=policy)
    world["a"].set(mode)
    jobs = [world.start() for _ in range(300)]
    world.run(1)
    assert not failed(jobs)
    assert all(job.executions == 1 for job in jobs)
    assert world.cluster.models["m", ""].retries.tokens == 10


def test_hundreds_of_calls_lost_together_are_all_resent():
    world = World(2)
    jobs = [world.start() for _ in range(400)]
    world.run(0.005)
    world["a"].set("down")
    world.assert_at_rest()
    assert not failed(jobs)
    assert world.executions == 600


def test_a_lost_call_that_is_not_idempotent_fails():
    world = World(policy=Policy(models={"m": {"idempotent": False}}))
    job, other = world.start(), world.start(model="other")
    world.run(0.005)
    for name in {*job.route, *other.route}:
        world[name].set("down")
    world.run(1)
    assert (job.reason, job.executions) == (Reason.NOT_IDEMPOTENT, 1)
    assert (other.reason, other.executions) == (None, 2)


def test_a_request_that_kills_servers_reaches_two():
    world = World(5)
    job = world.call(poison=True)
    assert job.reason is Reason.LOST_TWICE
    assert sum(server.mode == "down" for server in world.servers.values()) == 2


def test_a_lost_call_is_resent_only_to_a_replica_that_has_answered_since():
    world = warmed()
    job = world.start()
    world.run(0.005)
    stale, good = (name for name in "abc" if name not in job.route)
    world[stale].set("frozen")
    world[job.route[0]].set("down")
    world.run(0.1)
    assert (job.reason, job.route[1:]) == (None, [good])


def test_a_replica_that_keeps_losing_calls_is_taken_out_though_it_passes_probes():
    world = warmed()
    world["a"].set("resetting")
    jobs = world.calls(200)
    assert not failed(jobs)
    assert sum("a" in job.route for job in jobs) < 8


def test_a_replica_is_blamed_for_faults_that_others_do_not_repeat():
    world = warmed()
    world["a"].set("raising")
    jobs = world.calls(30)
    assert not failed(jobs)
    assert sum("a" in job.route for job in jobs) == 3
    assert list(world.status("a").models_out) == ["m"]
    assert world.status("a").state == "up"


def test_a_burst_of_faults_larger_than_the_budget_is_retried_as_tokens_return():
    world = warmed()
    world["a"].set("raising")
    jobs = [world.start() for _ in range(90)]
    world.assert_at_rest()
    assert sum(job.route[0] == "a" for job in jobs) == 30
    assert not failed(jobs)


def test_faults_everywhere_blame_nobody_and_spend_the_budget_once():
    world = World()
    jobs = world.calls(100, raises=True)
    world.run(3600)
    jobs += world.calls(100, raises=True)
    assert [job.executions for job in jobs] == [2] * 10 + [1] * 190
    assert jobs[-1].reason is Reason.BUDGET
    assert not world.seen(ReplicaChanged)


def test_a_fault_is_reported_even_if_the_retry_is_refused():
    world = World(2)
    world.calls(2)
    job = world.start(raises=True)
    world["b" if job.route == ["a"] else "a"].set("down")
    world.run(1)
    assert job.call.ending.reply[1] is Outcome.FAULT


def test_a_typo_tries_each_replica_once_and_soon_only_one():
    world = World()
    world.set_all("missing")
    jobs = world.calls(200)
    assert sorted(jobs[0].route) == ["a", "b", "c"]
    assert {job.reason for job in jobs} == {Reason.UNKNOWN_MODEL}
    assert sum(len(job.sent) for job in jobs) <= 220
    assert max(job.took for job in jobs) < 0.01


def test_a_model_that_appears_after_being_unknown_is_used_at_once():
    world = World()
    world.set_all("missing")
    world.calls(200)
    world.set_all("up")
    assert world.call().reason is None


def test_a_call_waits_for_the_only_replica_that_had_its_model():
    world = World()
    world["b"].set("missing")
    world["c"].set("missing")
    world.calls(5)
    world["a"].set("down")
    world.after(5, world["a"].set, "up")
    assert world.call().reason is None


def test_an_unloaded_model_fails_quickly_and_a_loading_one_is_waited_for():
    world = warmed()
    world.set_all("unloaded")
    jobs = world.calls(20)
    assert {job.reason for job in jobs} == {Reason.UNKNOWN_MODEL}
    assert max(job.took for job in jobs) < 0.2
    world.run(2)
    world.set_all("loading")
    world.after(30, world.set_all, "up")
    assert world.call().reason is None


def test_a_busy_replica_stays_in_and_is_tried_again_after_the_pause():
    world = warmed(1)
    world["a"].set("full")
    job = world.call()
    assert job.reason is Reason.NO_RETRY_LEFT
    assert [round(b.started - a.started, 2) for a, b in pairwise(job.sent)] == [0.05, 0.05]
    assert not world.seen(ReplicaChanged)
    world.after(0.02, world["a"].set, "up")
    assert world.call(policy=ONCE).reason is None


def test_overload_everywhere_adds_less_than_a_tenth():
    world = World()
    world.set_all("full")
    assert sum(len(job.sent) for job in world.calls(200)) <= 220


def test_pushback_can_forbid_a_retry(monkeypatch):
    monkeypatch.setitem(REFUSAL, "full", replace(REFUSAL["full"], retry_after=inf))
    world = World()
    world.set_all("full")
    assert len(world.call().sent) == 1


@pytest.mark.parametrize("mode", ["full", "loading"])
def test_a_refusal_of_what_may_have_run_is_resent_only_if_idempotent(monkeypatch, mode):
    monkeypatch.setitem(REFUSAL, "full", replace(REFUSAL[mode], progress=Progress.PROBABLY_NOT_RUN))
    for policy, reason in ((None, None), (ONCE, Reason.NOT_IDEMPOTENT)):
        world = warmed(policy=policy)
        world["a"].set("full")
        met_it = [job for job in world.calls(30) if job.sent[0].route.address == "a"]
        assert {(job.reason, len(job.sent)) for job in met_it} == {(reason, 1 if reason else 2)}


@pytest.mark.parametrize("can_block", [False, True])
def test_a_deadline_is_not_retried(can_block):
    world = World()
    job = world.call(timeout=0.01, can_block=can_block)
    assert (job.reason, job.took, len(job.sent)) == (Reason.DEADLINE, 0.01, 1)


def test_ejection_doubles_up_to_half_a_minute_whatever_probes_say():
    world = warmed()
    world["a"].set("dead workers")
    jobs = world.traffic(20, 200)
    world.run(200)
    trials = [job.began for job in jobs if job.route[0] == "a" and job.sent[0].is_trial]
    ejections = [later - earlier - 1 for earlier, later in pairwise(trials)]
    assert len(ejections) >= 7
    for ejection, nominal in zip(ejections, [2, 4, 8, 16, 30, 30, 30], strict=False):
        assert 0.8 * nominal <= ejection <= nominal + 0.1


def test_a_late_success_from_before_the_ejection_does_not_readmit():
    world = World(1)
    slow = world.start(duration=lambda _: 0.5)
    world.run(0.01)
    world["a"].set("loading")
    world.start()
    world.run(0.6)
    assert slow.reason is None
    assert "m" in world.status("a").models_out


@pytest.mark.parametrize("mode", ["raising", "dead workers"])
def test_the_last_replica_is_always_reachable(mode):
    world = warmed(1)
    world["a"].set(mode)
    assert all(job.reason is not None and job.sent for job in world.calls(10))
    world["a"].set("up")
    assert world.call().took < 0.03


def test_health_is_kept_for_each_model():
    world = warmed()
    world["a"].set("missing")
    world.calls(3)
    world["a"].set("up")
    assert shares(world.calls(9, model="other"))["a"] == 3
    assert "m" in world.status("a").models_out


@pytest.mark.parametrize("can_block", [False, True])
@pytest.mark.parametrize("latency", [0.001, 0.1])
def test_calls_on_a_frozen_replica_are_rescued_without_hedging(can_block, latency):
    world = warmed(latency=latency, policy=Policy(hedging=False))
    world["a"].set("frozen")
    jobs = [world.start(can_block=can_block) for _ in range(50)]
    world.run(1.7)
    assert not failed(jobs)
    assert world.status("a").state == "out"
    assert any(job.blocked for job in jobs) == can_block


def test_nothing_is_rescued_or_cancelled_when_every_replica_is_silent():
    world = warmed(latency=0.001)
    world.set_all("frozen")
    jobs = [world.start(can_block=True) for _ in range(9)]
    world.run(100)
    world.set_all("up")
    world.run(1)
    assert not failed(jobs)
    assert all(len(job.sent) == 1 for job in jobs)


@pytest.mark.parametrize(("then", "reason"), [("up", None), ("down", Reason.NOT_IDEMPOTENT)])
def test_a_call_that_cannot_be_repeated_waits_on_a_frozen_replica_until_there_is_evidence(then, reason):
    world = warmed(policy=ONCE)
    job = world.start(can_block=True)
    world[job.route[0]].set("frozen")
    world.after(200, world[job.route[0]].set, then)
    world.run(201)
    assert (job.reason, len(job.sent), job.took > 200) == (reason, 1, True)


def test_a_server_whose_probes_queue_behind_its_work_is_not_taken_for_frozen():
    world = World(latency=1.0, policy=Policy(hedging=False))  # so that only a rescue would send a copy
    for server in world.servers.values():
        server.traits = Server(survives_cancel=True, answers_while_busy=False)
    world.calls(6)
    jobs = [world.start() for _ in range(9)]
    world["a"].set("frozen")
    world.after(3, world["a"].set, "up")
    world.run(10)
    assert all(len(job.sent) == 1 for job in jobs)
    assert not world.seen(ReplicaChanged)


def test_a_control_call_is_not_repeated_but_a_query_is_whatever_the_policy():
    world = World(policy=ONCE)
    assert world.call(spec=CallSpec(Kind.CONTROL), raises=True).executions == 1
    assert world.call(spec=CallSpec(Kind.QUERY), raises=True).executions == 2


@pytest.mark.parametrize(
    ("mode", "policy", "share"),
    [("full", None, 0), ("raising", ONCE, 0.02), ("raising", Policy(max_attempts=1), 0.02)],
)
@pytest.mark.parametrize("rate", [10, 100])
def test_a_replica_that_fails_at_once_does_not_draw_the_traffic(mode, policy, share, rate):
    world = warmed(latency=0.05, policy=policy)
    world["a"].set(mode)
    jobs = world.traffic(rate, 2000 / rate)
    world.assert_at_rest()
    assert len(failed(jobs)) <= share * len(jobs)
    world["a"].set("up")
    assert shares(world.calls(300)[210:])["a"] == 30


def test_a_blocked_call_leaves_a_frozen_replica_for_one_that_has_just_returned():
    world = warmed(2, latency=0.001)
    world["b"].set("down")
    world.calls(5)
    world["a"].set("frozen")
    world.after(5, world["b"].set, "up")
    job = world.call(can_block=True)
    assert (job.blocked, job.reason, job.took < 6) == (True, None, True)


@pytest.mark.parametrize(("duration", "attempts"), [(0.15, 1), (10**6, 2)])
def test_a_call_on_a_replica_that_refuses_new_connections_is_given_time_but_not_for_ever(duration, attempts):
    world = warmed(policy=Policy(hedging=False))
    durations = iter([duration])
    job = world.start(duration=lambda server: next(durations, server.latency))
    world.run(0.01)
    world[job.route[0]].mode = "down"  # without resetting its connections
    world.calls(3)
    world.run(2)
    assert (job.reason, len(job.sent)) == (None, attempts)


def test_a_waiting_call_returns_to_a_replica_that_has_got_the_model():
    world = warmed(2)
    world["a"].set("missing")
    world["b"].set("down")
    world.after(2, world["a"].set, "up")
    job = world.call(timeout=60)
    assert (job.reason, job.took < 5) == (None, True)


@pytest.mark.parametrize("idempotent", [True, False])
def test_one_replica_with_a_bad_certificate_fails_no_call_and_all_of_them_fail_it_at_once(idempotent):
    world = World(policy=Policy(idempotent=idempotent))
    world["a"].set("bad certificate")
    assert not failed(world.calls(30)) and world.status("a").state == "out"
    world["b"].set("bad certificate")
    world["c"].set("down")
    for job in world.calls(5):
        assert job.reason is Reason.CALLER_ERROR and job.took < 0.1
        assert job.call.ending.reply[1] is Outcome.CALLER_ERROR


def test_a_health_check_does_not_show_one_server_a_bad_certificate_twice():
    world = World(1, wire=HTTP, front=Front.POSSIBLE)
    world["a"].set("frozen")
    job = world.start(spec=CallSpec(Kind.CHECK))
    world.cluster.report(job.sent[0], REFUSAL["bad certificate"], "bad TLS", world.now)
    world.cluster.tick(world.now)  # which replaces the connection before the caller has woken
    assert job.call.advance(world.now) is None and job.call.ending.reason is Reason.CALLER_ERROR


@pytest.mark.parametrize("idempotent", [True, False])
def test_a_slow_call_that_keeps_its_server_from_answering_probes_is_left_to_finish(idempotent):
    world = World(2, policy=Policy(idempotent=idempotent))
    for server in world.servers.values():
        server.traits = Server(survives_cancel=False, answers_while_busy=False)
        server.probe = lambda probe, server=server, answer=server.probe: (
            (PROBE_TIMEOUT, ProbeResult(Finding.SILENT)) if server.running else answer(probe)
        )
    for _ in range(3):
        world.calls(50)
        job = world.start(model="slow", duration=lambda server: 40)
        world.run(5)
        assert world.status(job.route[0]).state == "out"  # quick calls would be stuck behind it
        world.run(40)
        assert job.reason is None and job.kinds == ["first"]
