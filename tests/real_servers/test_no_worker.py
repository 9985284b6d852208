"""TorchServe's "has no worker", and the cancellations that can lead to it."""

import asyncio
import contextlib
import threading
from functools import partial

import pytest

from resilient_infer import AsyncClient, CancelToken, InferenceError, Policy, Reason
from resilient_infer.events import Resent, Waiting

from ..support import servers
from ..support.echoes import executions
from ..support.load import Load
from ..support.plain import TORCHSERVE
from ..support.servers import TorchServe
from ..support.waiting import all_leftovers, wait_until

pytestmark = pytest.mark.servers

ONCE = Policy(idempotent=False)


@contextlib.contextmanager
def without_workers(replica, callers):
    replica.scale(0)
    try:
        for protocol, status in zip(TORCHSERVE, ("INTERNAL", "503"), strict=True):
            with pytest.raises(RuntimeError, match=f"{status}: .* has no worker"):
                callers.plain(replica, protocol).call("echo")
        yield
    finally:
        replica.scale(1)


def resends(events, kind):
    return sum(isinstance(event, Resent) and event.kind == kind for event in events)


def test_a_replica_that_has_no_worker_sends_calls_to_another(torchserves, callers, events):
    with without_workers(torchserves[0], callers), contextlib.ExitStack() as stack:
        echoes = callers.ours(torchserves, TORCHSERVE, policy=ONCE)
        loads = [stack.enter_context(Load(partial(echo, "echo", delay=0.01), callers=12)) for echo in echoes]
        wait_until(lambda: resends(events, "retry") > 20, "there have been more refusals than two budgets hold")
        for load in loads:
            load.wait_for(100)
    assert len(executions(torchserves)) == sum(len(load.answers) for load in loads)


def test_a_model_that_has_no_worker_is_not_ready_once_a_call_has_found_that(torchserve, callers):
    [echo, _] = callers.ours([torchserve], ["torchserve-http"], policy=Policy(fail_fast_after=0))
    with without_workers(torchserve, callers):
        assert echo.client.is_ready("echo"), "as the server says"
        with pytest.raises(InferenceError, match="has no worker"):
            echo("echo")
        assert not echo.client.is_ready("echo")
    wait_until(lambda: not isinstance(callers.submit(echo, "echo").exception(), InferenceError), "it answers")
    assert echo.client.is_ready("echo")


def test_a_lone_replica_is_waited_for_while_it_has_no_worker(torchserve, callers, events):
    with without_workers(torchserve, callers):
        echoes = callers.ours([torchserve], TORCHSERVE, policy=ONCE)
        calls = [callers.submit(echo, "echo") for echo in echoes for _ in range(10)]
        wait_until(lambda: len({e.target for e in events if isinstance(e, Waiting)}) == 2, "the calls have waited")
        assert not any(call.done() for call in calls)
    assert [call.result() for call in calls] == ["a"] * len(torchserve.seen("started"))


@pytest.fixture(scope="module")
def _cramped(launch):
    with launch(TorchServe, "a", ["job_queue_size=2"]) as made:
        yield made


@pytest.mark.parametrize("protocol", TORCHSERVE)
def test_a_full_queue_holds_calls_back_without_a_storm(_cramped, callers, events, protocol, record_property):
    [server] = servers.restore(_cramped)
    plain = callers.plain(server, protocol)
    controls = [callers.submit(plain.call, "echo", delay=0.3) for _ in range(8)]
    assert any("has no worker" in str(error) for error in [control.exception() for control in controls])
    server.forget()
    with contextlib.ExitStack() as stack:
        echoes = callers.ours([server], [protocol], policy=ONCE)
        loads = [stack.enter_context(Load(partial(echo, "echo", delay=0.01), callers=16)) for echo in echoes]
        for load in loads:
            load.wait_for(100)
    answers = [answer for load in loads for answer in load.answers]
    assert len(server.seen("started")) == len(answers)
    assert 0 < resends(events, "retry") < 2 * len(answers)
    record_property("refusals", (resends(events, "retry"), len(answers)))
    record_property("seconds", max(each[1] for each in answers) - min(each[0] for each in answers))


@pytest.mark.parametrize("protocol", TORCHSERVE)
def test_our_hedges_cancels_and_deadlines_restart_no_worker(launch, callers, events, protocol):
    """The restart needs a cancel that crosses the reply, so they are aimed around it, on servers that are fresh."""
    with launch(TorchServe, "ab") as replicas, callers:
        servers.restore(replicas)
        loaded = executions(replicas, "loaded")
        sync, asynchronous = callers.ours(replicas, [protocol])
        request, reasons = {"delay": 0.02}, set()

        async def cancel_task(client: AsyncClient, after):
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(client.predict("echo", request), after)

        def cancel_with_token(after):
            token = CancelToken()
            timer = threading.Timer(after, token.cancel)
            timer.start()
            try:
                sync.client.predict("echo", request, cancel=token)
            finally:
                timer.join()

        for step in range(25):
            for give_up in (
                lambda after: sync("echo", timeout=after, **request),
                lambda after: asynchronous("echo", timeout=after, **request),
                lambda after: callers.run(cancel_task(asynchronous.client.client, after)),
                cancel_with_token,
            ):
                try:
                    give_up(0.019 + step * 0.0004)
                except InferenceError as error:
                    reasons.add(error.reason)
                wait_until(lambda: not all_leftovers(), "nothing runs")
        # On a busy machine answers slow down as deadlines are missed, which is what overload looks like.
        assert reasons - {Reason.OVERLOAD} == {Reason.DEADLINE, Reason.CANCELLED}

        for echo in (sync, asynchronous):
            for _ in range(60):
                echo("echo")
            earlier = resends(events, "hedge")
            wait_until(lambda: echo("echo", delay=0.5) and resends(events, "hedge") > earlier, "a call is hedged")  # noqa: B023
        for replica in replicas:
            callers.plain(replica, protocol).call("echo")
        assert executions(replicas, "loaded") == loaded
        assert sorted(executions(replicas)) == sorted(executions(replicas, "finished"))
