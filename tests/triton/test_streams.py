"""gRPC streams across replicas."""

import asyncio
import signal
import time

import numpy as np
import pytest

from resilient_infer import Policy, Reason

from ..support.streams import Stream, check, send
from ..support.waiting import all_leftovers, our_threads, wait_for_threads_to_end, wait_until

pytestmark = pytest.mark.triton


@pytest.fixture(scope="module")
def _servers(launch):
    with launch("abc", ["sleepy", "repeat_int32"]) as made:
        yield made


def repeat(clients, stream, values, delays_ms, **options):
    arrays = {"IN": np.array(values, np.int32), "DELAY": np.array(delays_ms, np.uint32), "WAIT": np.zeros(1, np.uint32)}
    stream.send("repeat_int32", clients.inputs(**arrays), **options)


def named(replicas, name):
    return next(replica for replica in replicas if replica.name == name)


@pytest.mark.parametrize("harm", ["SIGTERM", "SIGKILL", "freeze", "kill_stubs"])
def test_a_busy_stream_moves_and_answers_every_request_once_and_in_order(replicas, grpc_clients, harm):
    clients = grpc_clients
    stream = Stream(clients, clients.new(replicas))
    in_flight = [send(clients, stream, 30 * (n % 3), with_id=n % 2) for n in range(10)]

    def step(number):
        in_flight.append(send(clients, stream, 30 * (number % 3), with_id=number % 2))
        return check(stream, in_flight.pop(0))

    (first,) = {step(number) for number in range(30)}
    harmed = named(replicas, first)
    harmed.damaged = True  # even a freeze: after a cancelled stream this Triton no longer exits cleanly
    if harm.startswith("SIG"):
        harmed.process.send_signal(signal.Signals[harm])
    else:
        getattr(harmed, harm)()
    numbers = iter(range(10**6))
    wait_until(lambda: step(next(numbers)) != first, "the stream has moved")
    assert len({step(number) for number in range(50)} - {first}) == 1
    for sent in in_flight:
        check(stream, sent)
    if harm == "SIGTERM":
        assert harmed.process.wait(30) == 0
    assert stream.stop() == []
    wait_until(lambda: not all_leftovers(), "every count is back to zero")


def test_an_idle_stream_lets_a_stopping_triton_exit_and_moves_silently(replicas, grpc_clients, record_property):
    clients = grpc_clients
    stream = Stream(clients, clients.new(replicas))
    first = check(stream, send(clients, stream, 0))
    began = time.monotonic()
    assert named(replicas, first).stop(signal.SIGTERM) == 0
    took = time.monotonic() - began
    assert took < 15
    assert check(stream, send(clients, stream, 0)) != first
    assert stream.stop() == []
    record_property("seconds to exit", took)


def test_delivered_output_is_never_repeated(replicas, grpc_clients):
    clients = grpc_clients
    client = clients.new(replicas)
    stream = Stream(clients, client)
    repeat(clients, stream, [1, 2], [0, 60_000], request_id="begun")
    repeat(clients, stream, [7, 8], [2000, 0], request_id="not begun")
    assert stream.result().as_numpy("OUT").tolist() == [1]
    (busy,) = [each.address for each in client.replicas() if each.in_flight]
    next(replica for replica in replicas if replica.address == busy).stop()
    rest = stream.stop()
    assert [error.reason for _, error in rest if error] == [Reason.NOT_IDEMPOTENT]
    assert [result.as_numpy("OUT").item() for result, _ in rest if result] == [7, 8]


def test_a_request_is_answered_once_if_its_replica_thaws_while_a_copy_runs(replicas, grpc_clients):
    clients = grpc_clients
    stream = Stream(clients, clients.new(replicas))
    frozen = named(replicas, check(stream, send(clients, stream, 0)))
    frozen.damaged = True  # after a cancelled stream this Triton no longer exits cleanly
    slow = send(clients, stream, 4000)
    wait_until(lambda: slow[0] in frozen.seen("started"), "it runs")
    frozen.freeze()
    wait_until(lambda: sum(slow[0] in each.seen("started") for each in replicas) == 2, "its copy runs")
    later = [send(clients, stream, 0) for _ in range(5)]
    frozen.thaw()
    for sent in (slow, *later):
        check(stream, sent)
    assert stream.stop() == []


def test_a_quick_model_is_not_held_up_by_a_decoupled_one(replicas, grpc_clients):
    clients = grpc_clients
    stream = Stream(clients, clients.new(replicas))
    repeat(clients, stream, [1], [3000])
    check(stream, send(clients, stream, 0))
    assert [result.as_numpy("OUT").item() for result, _ in stream.stop()] == [1]


def test_a_request_that_is_not_idempotent_is_lost_but_the_stream_goes_on(replicas, grpc_clients):
    clients = grpc_clients
    stream = Stream(clients, clients.new(replicas, policy=Policy(idempotent=False)))
    running = named(replicas, check(stream, send(clients, stream, 0)))
    request_id, _ = send(clients, stream, 60_000)
    wait_until(lambda: request_id in running.seen("started"), "it runs")
    running.stop()
    _, error = stream.receive()
    assert (error.status(), error.reason) == ("StatusCode.UNAVAILABLE", Reason.NOT_IDEMPOTENT)
    check(stream, send(clients, stream, 0))
    assert stream.stop() == []


@pytest.mark.parametrize("how", ["cancel", "timeout"])
def test_the_model_sees_a_stream_end_and_nothing_is_left(replicas, grpc_clients, how):
    clients, before = grpc_clients, our_threads()
    client = clients.new(replicas)
    stream = Stream(clients, client, stream_timeout=1.5 if how == "timeout" else None)
    request_id, _ = send(clients, stream, 60_000)
    wait_until(lambda: any(request_id in each.seen("started") for each in replicas), "it runs")
    (end,) = stream.stop(cancel=how == "cancel")
    if not clients.is_async:
        assert end[1].status() == ("StatusCode.CANCELLED" if how == "cancel" else "StatusCode.DEADLINE_EXCEEDED")
    else:
        assert isinstance(end, asyncio.CancelledError) if how == "cancel" else end.code().name == "DEADLINE_EXCEEDED"
    wait_until(lambda: any(request_id in each.seen("cancelled") for each in replicas), "the model sees it")
    client.close()
    del stream, end  # they hold grpc.aio's objects
    wait_for_threads_to_end(before)
    wait_until(lambda: not all_leftovers(), "no count is left")
