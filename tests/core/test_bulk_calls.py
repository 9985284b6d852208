"""Calls that are part of a job, which bounds how many it makes at a time."""

import pytest

from resilient_infer import Policy, Reason
from resilient_infer._core.terms import Bulk, CallSpec, Kind
from resilient_infer._protocols.base import BUSY
from resilient_infer.events import Waiting

from .world import REFUSAL, World, failed

pytestmark = pytest.mark.once


def start(world, bulk=None, **options):
    return world.start(spec=CallSpec(Kind.INFER, "m", bulk=bulk or Bulk(), queues_untimed=True), **options)


def test_the_clock_stands_while_a_call_queues_and_then_runs():
    world = World(2, latency=0.4, policy=Policy(max_in_flight=1))
    jobs = [start(world, timeout=1) for _ in range(50)]
    slow = start(world, timeout=1, duration=lambda _: 5.0)
    world.after(2.1, world["a"].set, "down")
    world.assert_at_rest()
    assert not failed(jobs) and max(job.took for job in jobs) > 10
    assert slow.reason is Reason.DEADLINE and slow.ended - slow.sent[-1].started == pytest.approx(1)


@pytest.mark.parametrize(("timeout", "reason", "took"), [(2, Reason.DEADLINE, 2), (None, Reason.OUTAGE, 7)])
def test_an_outage_is_waited_out_as_by_any_call_however_many_wait(timeout, reason, took):
    world = World(2, policy=Policy(max_in_flight=1, max_wait=7, max_waiters=1))
    world.call()
    world.set_all("down")
    jobs = [start(world, timeout=timeout) for _ in range(20)]
    world.assert_at_rest()
    assert {job.reason for job in jobs} == {reason}
    assert [job.took for job in jobs] == pytest.approx([took] * 20, abs=0.1)


def test_a_full_queue_is_waited_out_and_costs_no_budget():
    world = World(2)
    world.call()
    world.set_all("full")
    jobs = [start(world) for _ in range(30)]
    world.after(5, world.set_all, "up")
    world.assert_at_rest()
    assert not failed(jobs) and not world.seen(Waiting)
    assert all(job.call.ending.met_overload for job in jobs)
    assert jobs[0].call.model.retries.allows()


@pytest.mark.parametrize(("timeout", "took"), [(3, 3), (None, 7)])
def test_a_queue_that_stays_full_fails_the_call_in_the_end(timeout, took):
    world = World(1, policy=Policy(max_wait=7))
    world.call()
    world.set_all("full")
    job = start(world, timeout=timeout)
    world.assert_at_rest()
    assert job.reason is not None and job.took == pytest.approx(took, abs=0.3)


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_server_that_cannot_take_cancels_gets_none_that_the_caller_did_not_make(has_failed):
    world, whole = World(1), Bulk()
    world.call()
    job = start(world, Bulk(within=whole))
    if has_failed:
        whole.fail()
    job.cancel(Reason.CANCELLED)
    world.assert_at_rest()
    assert (job.took, world["a"].cancellations) == (0, not has_failed)


def test_a_call_that_is_not_idempotent_is_not_resent_after_a_refusal_that_a_model_could_give(monkeypatch):
    monkeypatch.setitem(REFUSAL, "full", BUSY)
    world = World(2, policy=Policy(idempotent=False))
    world.set_all("full")
    job = start(world)
    world.assert_at_rest()
    assert (job.reason, len(job.sent)) == (Reason.NOT_IDEMPOTENT, 1)
