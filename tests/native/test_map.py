"""`map` on the fake fleet."""

import _thread
import asyncio
import itertools
import pickle
import signal
import threading
import time

import numpy as np
import pytest

from resilient_infer import AsyncClient, CancelToken, Client, InferenceError, Policy, Reason
from resilient_infer._native import job
from resilient_infer.testing import Fleet

from ..support.native_clients import assert_no_other_task
from ..support.waiting import PATIENCE, all_leftovers, until, wait_until

ENDLESS = 2 * PATIENCE
UNHEDGED = Policy(hedging=False)


def requests(count=None, read=None):
    for number in itertools.islice(itertools.count(), count):
        if read is not None:
            read.append(number)
        yield {"X": np.array([number])}


def numbers(results):
    return [each if isinstance(each, InferenceError) else each["X"].item() for each in results]


def picky(inputs):
    if inputs["X"].item() % 10 == 7:
        raise ValueError("unlucky")
    return inputs


@pytest.fixture(scope="module")
def _shared():
    with Fleet(2, models={"echo": lambda inputs: inputs, "picky": picky}) as made:
        yield made


@pytest.fixture
def client(native, _shared):
    return native(_shared.url)


@pytest.mark.parametrize("protocol", ["v2-grpc", "v2-http"])
def test_results_are_in_order_though_answers_are_not_and_a_replica_dies(native, protocol):
    def uneven(inputs):
        time.sleep(0.02 * (inputs["X"].item() % 16 == 0))
        return inputs

    with Fleet(2, models={"m": uneven}) as fleet:
        results = native(fleet.url if "grpc" in protocol else fleet.http_url, protocol).map("m", requests(150))
        first = numbers(itertools.islice(results, 50))
        fleet[0].crash()
        assert first + numbers(results) == list(range(150))


def test_no_requests_give_no_results(client):
    assert list(client.map("echo", [])) == []


@pytest.mark.parametrize(("concurrency", "most_bytes", "window"), [(3, 0, 3 * job.WINDOW), (None, 1, 3)])
def test_a_slow_answer_holds_back_the_input_at_the_end_of_the_window(
    native, monkeypatch, concurrency, most_bytes, window
):
    def slow_first(inputs):
        if inputs["X"].item() == 0:
            wait_until(lambda: len(read) >= window - (concurrency is None), "the window is full")
            time.sleep(0.05)  # for any request too many to show
            read_by_then.append(len(read))
        return inputs

    monkeypatch.setattr(job, "MOST_BYTES", most_bytes)
    read, read_by_then = [], []
    with Fleet(2, models={"m": slow_first}) as fleet:
        results = native(fleet.url, policy=UNHEDGED).map("m", requests(60, read), concurrency=concurrency)
        assert not read and numbers(results) == list(range(60))
    assert read_by_then[0] <= window


def test_a_concurrency_that_is_given_is_reached_and_kept_to(native):
    together, running, most = threading.Barrier(4), set(), []

    def model(inputs):
        running.add(number := inputs["X"].item())
        most.append(len(running))
        together.wait(PATIENCE)
        running.remove(number)
        return inputs

    with Fleet(1, models={"m": model}) as fleet:
        assert numbers(native(fleet.url).map("m", requests(20), concurrency=np.int64(4))) == list(range(20))
    assert max(most) == 4


def test_a_failure_comes_after_the_results_before_it_and_says_which_request_it_was(client):
    got, read = [], []
    with pytest.raises(InferenceError, match=r"unlucky \(the request at index 7\)") as caught:
        got.extend(client.map("picky", requests(read=read), concurrency=4))
    assert numbers(got) == list(range(7)) and len(read) <= 7 + 4 * job.WINDOW
    assert caught.value.index == pickle.loads(pickle.dumps(caught.value)).index == 7
    assert "index" not in caught.value.message()


def test_failures_can_take_the_place_of_their_results(client):
    got = numbers(client.map("picky", requests(30), errors="return"))
    assert [each.index if isinstance(each, InferenceError) else each for each in got] == list(range(30))
    assert [each.index for each in got if isinstance(each, InferenceError)] == [7, 17, 27]


@pytest.mark.parametrize(
    ("bad", "kind"), [({"X": [[1], []]}, ValueError), (None, TypeError), ({"X": ["\ud800"]}, ValueError)]
)
def test_a_request_that_cannot_be_encoded_fails_alone(client, bad, kind):
    given, got = [*requests(3), bad, *requests(1)], []
    with pytest.raises(kind, match="index 3") as caught:
        got.extend(client.map("echo", given))
    assert numbers(got) == [0, 1, 2] and pickle.loads(pickle.dumps(caught.value)).index == 3
    *before, error, after = numbers(client.map("echo", given, errors="return"))
    assert (before, error.index, error.reason, after) == ([0, 1, 2], 3, Reason.CALLER_ERROR, 0)


@pytest.mark.parametrize("errors", ["raise", "return"])
def test_an_error_of_the_input_comes_as_it_is_after_the_results_before_it(client, errors):
    def broken():
        yield from requests(20)
        raise problem

    got, problem = [], ValueError("line 21 is not JSON")
    with pytest.raises(ValueError) as caught:
        got.extend(client.map("echo", broken(), errors=errors, concurrency=8))
    assert caught.value is problem and numbers(got) == list(range(20))


def test_a_slow_input_holds_back_no_reply_and_no_result(native, _shared):
    def slow():
        for request in requests(24, read):
            time.sleep(0.01)
            yield request

    async def in_a_loop():
        async with AsyncClient(_shared.url) as client:
            await client.infer("echo", next(requests()))
            return [len(read) async for _ in client.map("echo", slow(), concurrency=24)]

    read = []
    if native.is_async:
        read_by_then = asyncio.run(in_a_loop())
    else:
        read_by_then = [len(read) for _ in native(_shared.url).map("echo", slow(), concurrency=24)]
    assert min(count - number for number, count in enumerate(read_by_then[6:10], 6)) < 6


def test_large_replies_bound_the_concurrency(native, monkeypatch):
    monkeypatch.setattr(job, "MOST_BYTES", 40_000)
    read = []
    with Fleet(1, models={"m": lambda inputs: {"X": np.zeros(10_000, np.uint8)}}, latency=0.01) as fleet:
        ahead = [len(read) - number for number, _ in enumerate(native(fleet.url).map("m", requests(40, read)))]
    assert max(ahead[10:]) <= 5


def test_a_buffer_that_the_input_reuses_is_copied(client):
    def reusing(buffer=np.zeros(5000, np.int64)):  # noqa: B008
        for number in range(30):
            buffer[:] = number
            yield {"X": buffer}

    assert [set(each["X"]) for each in client.map("echo", reusing(), outputs=iter(["X"]))] == [{n} for n in range(30)]


def test_the_timeout_does_not_run_in_the_queue(native):
    with Fleet(1, latency=0.1) as fleet:
        client = native(fleet.url, policy=Policy(max_in_flight=1, max_waiters=1))
        assert numbers(client.map("echo", requests(16), concurrency=16, timeout=1.2)) == list(range(16))
        fleet[0].slow(ENDLESS)
        with pytest.raises(InferenceError) as caught:
            list(client.map("echo", requests(1), timeout=0.05))
        assert caught.value.reason is Reason.DEADLINE


def test_an_outage_and_a_full_queue_are_waited_out(native):
    with Fleet(1) as fleet:
        results = native(fleet.url, policy=Policy(backoff=lambda _: 0.001)).map("echo", requests(100), concurrency=4)
        got = numbers(itertools.islice(results, 5))
        fleet[0].fail("queue full", times=30)
        got += numbers(itertools.islice(results, 55))
        fleet[0].stop()
        restart = threading.Timer(0.2, fleet[0].start)
        restart.start()
        assert got + numbers(results) == list(range(100))
        restart.join()


@pytest.fixture
def stalling():
    """After one answer, three requests run for ever."""
    with Fleet(1) as fleet:

        def given():
            yield from requests(1)
            wait_until(lambda: fleet[0].executions, "the first request has its latency")
            fleet[0].slow(ENDLESS)
            yield from requests()

        fleet.given = given()
        yield fleet
        wait_until(lambda: fleet[0].cancellations == 3 and not all_leftovers(), "the server has seen the cancels")
        assert fleet[0].executions == 4


def when_running(fleet, action):
    def wait():
        wait_until(lambda: fleet[0].executions == 4, "the requests run")
        action()

    threading.Thread(target=wait).start()


@pytest.mark.parametrize("how", ["ctrl-c", "token", "close"])
def test_ending_a_sync_job_cancels_what_is_in_flight(stalling, how, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    client, token = Client(stalling.url), CancelToken()
    when_running(stalling, {"ctrl-c": _thread.interrupt_main, "token": token.cancel, "close": client.close}[how])
    with pytest.raises(KeyboardInterrupt if how == "ctrl-c" else InferenceError):
        list(client.map("echo", stalling.given, concurrency=3, errors="return", cancel=token))


def test_leaving_the_loop_cancels_what_is_in_flight():
    with Fleet(1) as fleet, Client(fleet.url) as client:

        def given():
            yield from requests(1)
            wait_until(lambda: fleet[0].executions, "the first request has its latency")
            fleet[0].slow(ENDLESS)
            yield from requests(1)
            wait_until(lambda: fleet[0].executions == 2, "the second request runs")

        for _ in client.map("echo", given(), concurrency=3):
            wait_until(lambda: fleet[0].executions == 2, "the second request runs")
            break
        assert not all_leftovers()
        wait_until(lambda: fleet[0].cancellations == 1, "the server has seen the cancel")


@pytest.mark.parametrize("how", ["break", "cancel", "close"])
def test_ending_an_asyncio_job_cancels_what_is_in_flight_and_the_input(how):
    async def given():
        try:
            yield next(requests())
            await answered.wait()  # so a result must come while the input has nothing to give
            fleet[0].slow(ENDLESS)
            for request in requests(2):
                yield request
            await asyncio.sleep(ENDLESS)
        finally:
            closed.append(True)

    async def consume():
        async for _ in client.map("echo", given(), concurrency=3, errors="return"):
            answered.set()
            if how == "break":
                await until(lambda: fleet[0].executions == 3, "the requests run")
                break

    async def main():
        task = asyncio.create_task(consume())
        await until(lambda: fleet[0].executions == 3, "the requests run")
        if how == "cancel":
            task.cancel()
        elif how == "close":
            await client.close()
        await asyncio.wait([task])
        assert task.cancelled() or (task.exception() and task.exception().reason) == reasons[how]
        await until(lambda: closed and fleet[0].cancellations == 2, "the server has seen the cancels")
        if how == "break":  # Python closes a dropped generator in a task that nobody awaits
            await until(lambda: len(asyncio.all_tasks()) == 1, "the generator is closed")
        if how != "close":  # whose connections close in tasks of their own
            await assert_no_other_task()

    answered, closed, reasons = asyncio.Event(), [], {"break": None, "close": Reason.CLOSED}
    with Fleet(1) as fleet:
        client = AsyncClient(fleet.url)
        asyncio.run(main())
    assert not all_leftovers()


def test_a_failure_sends_an_old_triton_no_cancel(native):
    def model(inputs):
        if inputs["X"].item() == 0:
            wait_until(lambda: fleet[0].executions >= 3, "the others run")
            raise ValueError("unlucky")
        over.wait(PATIENCE)
        return inputs

    over = threading.Event()
    with Fleet(1, models={"m": model}) as fleet:
        with pytest.raises(InferenceError, match="unlucky"):
            list(native(fleet.url).map("m", requests(), concurrency=3))
        assert [left["abandoned"] for left in all_leftovers()] == [2]
        over.set()
        wait_until(lambda: not all_leftovers(), "they have ended")


def test_progress_is_a_bar_or_a_count(client, capsys):
    counts = []
    assert len(list(client.map("echo", requests(5), progress=counts.append))) == 5
    assert counts == [1, 2, 3, 4, 5] and not capsys.readouterr().err
    for given, options in ((list(requests(5)), {}), (requests(5), {"total": 5})):
        list(client.map("echo", given, progress=True, **options))
        last = capsys.readouterr().err.rpartition("\r")[2]
        assert last.startswith("echo: 100%") and " 5/5 [00:0" in last and "<00:00" in last and "requests" in last


async def _async_requests():
    yield


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"concurrency": 0}, "concurrency must be at least 1"),
        ({"concurrency": 2.0}, "concurrency must be a whole number"),
        ({"errors": "ignore"}, "errors must be 'raise' or 'return'"),
        ({"progress": "yes"}, "progress must be True, False or a function"),
        ({"total": -1}, "total must be at least 0"),
        ({"timeout": "1"}, "timeout must be a number"),
        ({"version": "a/b"}, "not a version"),
        ({"outputs": "X"}, "outputs must be a list"),
        ({"headers": {"a": 1}}, "the header 'a'"),
        ({"model": ""}, "cannot be the name"),
        ({"requests": {"X": [1]}}, "not one dict"),
        ({"requests": "text"}, "not one str"),
        ({"requests": 5}, "not a int"),
    ],
)
@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_a_bad_argument_raises_before_the_loop(kind, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        kind("localhost:1").map(**{"model": "echo", "requests": [], **options})


def test_what_a_client_or_a_protocol_lacks_is_refused():
    with pytest.raises(TypeError, match="only AsyncClient"):
        Client("localhost:1").map("echo", _async_requests())
    with pytest.raises(NotImplementedError, match="has no outputs="):
        Client("localhost:1", "kserve-v1").map("echo", [], outputs=["X"])
