"""Calls are cancelled at seeded random moments in each phase of their life, and nothing is left of them."""

import asyncio
import contextlib
import gc
import threading
import time
import warnings
from concurrent.futures import Future
from functools import partial
from random import Random

import anyio
import grpc.aio
import httpx
import pytest
import tenacity

from resilient_infer import CancelToken, InferenceError, Policy, Reason
from resilient_infer._core import endpoints
from resilient_infer._runtime import registry
from resilient_infer.events import HedgeWithheld, Resent
from resilient_infer.testing import Fleet

from ..support.waiting import PATIENCE, all_leftovers, open_connections, until
from . import kinds

pytestmark = pytest.mark.filterwarnings("error::ResourceWarning")

SEED = 1
CANCELS = 8  # in each phase
LARGE = 1 << 19  # 4 MB, which takes many writes and reads
WORTH_A_HEDGE = 0.012  # briefer calls are not hedged
POLICY = Policy(backoff=tenacity.wait_fixed(PATIENCE))


@pytest.fixture(autouse=True)
def without_earlier_garbage():
    """The servers of other tests may have left sockets to the collector, which would be held against these tests."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)
        gc.collect()


# Each way to cancel starts a call, and returns its future and the function that cancels it.


def by_task(new, client, model, size):
    async def call():
        await kinds.echo(client, model, size)

    task = asyncio.ensure_future(call())
    return task, task.cancel


def by_token(new, client, model, size):
    token = CancelToken()
    return asyncio.ensure_future(asyncio.to_thread(kinds.echo, client, model, size, cancel=token)), token.cancel


def by_context(new, client, model, size):
    (sent, inputs), ended = kinds.request(client, size), Future()

    def callback(result, error):
        try:
            ended.set_exception(error) if error else ended.set_result(kinds.check(result, sent))
        except AssertionError as wrong:
            ended.set_exception(wrong)

    return asyncio.wrap_future(ended), client.async_infer(model, inputs, callback).cancel


def by_closing(new, client, model, size):
    def call():
        try:
            kinds.echo(own, model, size)
        except (ValueError, RuntimeError) as error:
            assert "closed" in str(error)  # before it began

    own = new()
    return asyncio.ensure_future(asyncio.to_thread(call)), own.close


class Trial:
    def __init__(self, kind, way, fleet, gate, events):
        self.new = partial(kinds.new, kind, kinds.url(kind, fleet), policy=POLICY)
        self.client, self.way, self.fleet, self.gate, self.events = self.new(), way, fleet, gate, events
        self.core = registry.current.runtimes()[0].cluster
        self.random, self.cancelled = Random(SEED), 0

    async def answers(self, count):
        """A reply that was left unread on a connection would show here, as another call's answer."""
        for _ in range(count):
            await asyncio.wait_for(self.way(self.new, self.client, "echo", 2)[0], PATIENCE)

    async def moments(self):
        for _ in range(int(2 ** self.random.uniform(0, 6)) - 1):
            await asyncio.sleep(0)
            time.sleep(0)  # for the other threads

    async def cancel_one(self, reached, *, from_start, size=2):
        """Some moments after the call began, or after it reached the phase. A second cancel meets the clean-up."""
        call, cancel = self.way(self.new, self.client, "echo", size)
        if not from_start:
            await until(lambda: call.done() or reached(), "the call has reached the phase")
        for _ in range(self.random.choice([1, 1, 2])):
            await self.moments()
            cancel()
        await until(call.done, "the call has ended")
        error = None if call.cancelled() else call.exception()
        if isinstance(error, InferenceError):
            assert error.reason in (Reason.CANCELLED, Reason.CLOSED, Reason.BUDGET, Reason.NO_RETRY_LEFT)
        elif error is not None:
            raise error
        self.cancelled += call.cancelled() or error is not None
        assert not self.core.usage.calls and not self.core.waiters.calls

    async def cancel_several(self, reached, size=2):
        for number in range(CANCELS):
            await self.cancel_one(reached, from_start=number % 2, size=size)

    def is_sent(self):
        return any(attempt.call for each in [*self.core.membership.members] for attempt in [*each.attempts])

    @contextlib.contextmanager
    def every_replica(self, harm, repair):
        for replica in self.fleet:
            harm(replica)
        yield
        for replica in self.fleet:
            getattr(replica, repair)()

    async def connecting_and_sending(self):
        with self.every_replica(lambda replica: replica.freeze(), "recover"):
            await self.cancel_several(self.is_sent)
            await self.cancel_several(self.is_sent, LARGE)

    async def hedging(self):
        def copies():
            return [each for each in self.events if isinstance(each, Resent) and each.kind == "hedge"]

        def decisions():
            return len(copies()) + sum(isinstance(each, HedgeWithheld) for each in self.events)

        self.events.clear()
        with self.every_replica(lambda replica: replica.slow(WORTH_A_HEDGE), "recover"):
            for _ in range(20):
                await self.answers(25)
                self.gate.clear()
                before = decisions()
                await self.cancel_one(lambda before=before: decisions() > before, from_start=False)
                self.gate.set()
                if len(copies()) >= 2:
                    return
        raise AssertionError("no call was hedged")

    async def reading(self):
        def executions():
            return sum(replica.executions for replica in self.fleet)

        for _ in range(CANCELS):
            before = executions()
            await self.cancel_one(lambda before=before: executions() > before, from_start=False, size=LARGE)
            await self.answers(3)

    async def backing_off(self):
        def has_been_refused():
            runners = [*self.client._resilient_session.runners]
            return not runners or any(len(runner.call.history) == len(self.fleet) for runner in runners)

        with self.every_replica(lambda replica: replica.fail("queue full"), "recover"):
            await self.cancel_several(lambda: self.core.usage.calls and not self.is_sent() and has_been_refused())

    async def waiting(self):
        with self.every_replica(lambda replica: replica.crash(), "start"):
            await self.cancel_several(lambda: self.core.waiters.calls)


@pytest.mark.parametrize(
    ("kind", "way"),
    [
        *((kind, by_task) for kind in kinds.ASYNC),
        ("Client v2-grpc", by_token),
        ("Client v2-http", by_token),
        ("grpc", by_context),
        ("grpc", by_closing),
        ("http", by_closing),
    ],
)
def test_nothing_is_left_of_a_call_wherever_it_is_cancelled(kind, way, events, monkeypatch, caplog):
    gate = threading.Event()

    async def main(fleet):
        trial = Trial(kind, way, fleet, gate, events)
        for phase in (trial.connecting_and_sending, trial.hedging, trial.reading, trial.backing_off, trial.waiting):
            await phase()
            await trial.answers(4)
        assert trial.cancelled > 2 * CANCELS
        await until(lambda: not all_leftovers(), "nothing is counted")
        if (closing := trial.client.close()) is not None:
            await closing
        monkeypatch.setattr(endpoints, "IDLE_AFTER", 0)

    async def nothing_left(fleet):
        await until(lambda: not registry.current.runtimes()[0].monitor.is_running, "the monitor has stopped")
        await until(lambda: not open_connections() and len(asyncio.all_tasks()) == 1, "no task is left")
        await until(lambda: not any(port._connections for each in fleet for port in each._ports), "no socket is open")

    async def run(fleet):
        # grpc.aio hands the next loop what was left of an earlier test's, and logs an error as it does.
        async with grpc.aio.insecure_channel(fleet[0].address) as channel:
            await channel.unary_unary("/inference.GRPCInferenceService/ServerLive")(b"")
        caplog.clear()
        await main(fleet)
        await nothing_left(fleet)

    gate.set()
    with Fleet(2, models={"echo": lambda inputs: gate.wait(PATIENCE) and inputs}) as fleet:
        try:
            asyncio.run(run(fleet))
        finally:
            gate.set()
    gc.collect()
    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []


@pytest.mark.parametrize("replicas", [1, 2], ids=["awaited", "raced"])
def test_a_cancel_that_anyio_swallows_still_ends_the_call(replicas, monkeypatch):
    connect = anyio.connect_tcp

    class Fetching(httpx.Auth):
        def auth_flow(self, request):
            yield httpx.Request("GET", f"http://{issuer[0].http_address}/token")

    async def swallowing(*args, **options):
        stream = await connect(*args, **options)
        calls[0].cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return stream

    async def main(client):
        calls.append(by_task(None, client, "echo", 2)[0])
        await until(calls[0].done, "the call has ended")
        assert calls[0].cancelled()

    calls = []
    monkeypatch.setattr(anyio, "connect_tcp", swallowing)
    with Fleet(replicas) as fleet, Fleet(1) as issuer:
        issuer[0].freeze()
        asyncio.run(main(kinds.new("AsyncClient v2-http", fleet.http_url, auth=Fetching())))
