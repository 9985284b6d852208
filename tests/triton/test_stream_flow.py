"""A stream holds back whoever is faster than the other end, and never so that a program waits for good."""

import asyncio
import contextlib
import gc
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

import resilient_infer.grpc as sync
import resilient_infer.grpc.aio as aio
from resilient_infer import Policy
from resilient_infer.testing import Fleet

from ..support.streams import Stream
from ..support.triton import restore
from ..support.waiting import PATIENCE, all_leftovers, until, wait_until

pytestmark = pytest.mark.triton

MEGABYTE = 1 << 18  # in values
COUNT = 100


@pytest.fixture(scope="module")
def _server(launch):
    with launch("a", ["flood", "gather", "relay"]) as made:
        yield made


@pytest.fixture
def server(_server):
    return restore(_server)[0]


def x(*values):
    return [sync.InferInput("X", [len(values)], "INT32").set_data_from_numpy(np.int32(values))]


def megabyte(first):
    return [sync.InferInput("X", [MEGABYTE], "INT32").set_data_from_numpy(np.full(MEGABYTE, first, np.int32))]


async def each_of(requests):
    for request in requests:
        yield request


def run(program):
    return asyncio.run(asyncio.wait_for(program, PATIENCE))


def settled(read):
    """The value once it has stopped changing. Nothing announces that something is not going to happen."""
    value = None
    while value != (value := read()):
        time.sleep(0.3)
    return value


@pytest.fixture
def megabytes_received(monkeypatch):
    """How much gRPC has handed to Python."""
    sizes, parse = [], service_pb2.ModelStreamInferResponse

    class Counting:
        def __call__(self, **fields):
            return parse(**fields)

        def FromString(self, body):
            sizes.append(len(body))
            return parse.FromString(body)

    monkeypatch.setattr(service_pb2, "ModelStreamInferResponse", Counting())
    return lambda: sum(sizes) >> 20


@pytest.mark.parametrize("is_decoupled", [True, False])
def test_responses_stay_with_the_server_while_the_callback_is_busy(server, megabytes_received, is_decoupled):
    resume, read = threading.Event(), []
    with sync.InferenceServerClient(server.address) as client:
        client.start_stream(lambda result, error: resume.wait() and read.append(result.as_numpy("Y")[0]))
        try:
            if is_decoupled:
                client.async_stream_infer("flood", x(COUNT, MEGABYTE))
            for number in range(0 if is_decoupled else COUNT):
                client.async_stream_infer("relay", megabyte(number))
            wait_until(lambda: server.seen("finished") or len(server.seen("started")) == COUNT, "the model has done")
            assert settled(megabytes_received) < 10
        finally:
            resume.set()
    assert read == list(range(COUNT))
    assert megabytes_received() == COUNT


def test_responses_stay_with_the_server_while_nobody_iterates(server, megabytes_received):
    async def program():
        async with aio.InferenceServerClient(server.address) as client:
            results = client.stream_infer(each_of([{"model_name": "flood", "inputs": x(COUNT, MEGABYTE)}]))
            await until(lambda: server.seen("finished"), "the model has done")
            assert await asyncio.to_thread(settled, megabytes_received) < 10
            return [result.as_numpy("Y")[0] async for result, _ in results]

    assert run(program()) == list(range(COUNT))


def test_a_cancel_frees_a_stream_that_is_held_back_and_discards_what_was_not_read(server):
    resume, heard = threading.Event(), []
    with sync.InferenceServerClient(server.address) as client:
        client.start_stream(lambda result, error: (heard.append(error), resume.wait()))
        client.async_stream_infer("flood", x(COUNT, MEGABYTE))
        wait_until(lambda: heard and server.seen("finished"), "the model has done")
        server.damaged = True  # this Triton may not survive the cancel
        with ThreadPoolExecutor() as pool:
            pool.submit(client.stop_stream, cancel_requests=True)
            wait_until(lambda: not client.replicas()[0].in_flight, "the request has ended")
            resume.set()
    assert [error and error.status() for error in heard] == [None, "StatusCode.CANCELLED"]


def test_a_stream_that_is_dropped_unread_runs_to_its_end(server):
    async def program():
        async with aio.InferenceServerClient(server.address) as client:
            async for _ in client.stream_infer(each_of([{"model_name": "flood", "inputs": x(COUNT, MEGABYTE)}])):
                break
            gc.collect()
            await until(lambda: not all_leftovers(), "nothing is counted")

    run(program())
    assert len(server.seen("finished")) == 1


def test_a_caller_may_send_everything_before_it_reads_anything(server):
    count = 300  # more than is kept for resending at first

    async def program():
        sent = asyncio.Event()

        async def requests():
            for number in range(count):
                yield {"model_name": "relay", "inputs": megabyte(number)}
            sent.set()

        async with aio.InferenceServerClient(server.address) as client:
            results = client.stream_infer(requests())
            await sent.wait()
            return [result.as_numpy("Y")[0] async for result, _ in results]

    assert run(program()) == list(range(count))


def test_a_model_may_wait_for_more_requests_than_are_kept_at_first(server, grpc_clients):
    count, stream = 4200, Stream(grpc_clients, grpc_clients.new([server]))
    for number in range(count):
        stream.send("gather", x(count, number))
    assert sorted(result.as_numpy("Y").item() for result, _ in stream.stop()) == list(range(count))


def test_a_reader_may_make_calls_that_need_a_slot_which_its_stream_holds(server):
    async def program():
        async with aio.InferenceServerClient(server.address, policy=Policy(max_in_flight=2)) as client:
            results = client.stream_infer(each_of({"model_name": "relay", "inputs": megabyte(n)} for n in range(30)))
            return [
                (await client.infer("relay", x(each.as_numpy("Y")[0]))).as_numpy("Y")[0] async for each, _ in results
            ]

    assert run(program()) == list(range(30))


def test_so_may_the_callback_of_a_decoupled_one(server):
    read = []
    with sync.InferenceServerClient(server.address, policy=Policy(max_in_flight=1)) as client:

        def callback(result, error):
            read.append(result if read else client.infer("relay", x(1), client_timeout=PATIENCE))

        client.start_stream(callback)
        client.async_stream_infer("flood", x(20, MEGABYTE))
    assert len(read) == 20


@pytest.mark.parametrize("kind", ["sync", "asyncio"])
def test_a_replica_that_dies_while_it_is_held_back_does_not_hold_the_sender(kind):
    taken, enough = [], threading.Event()

    def requests():
        while not enough.is_set():
            taken.append(len(taken))
            yield {"model_name": "echo", "inputs": megabyte(taken[-1])}

    def crash_and_wait(fleet):
        busy = wait_until(lambda: next((each for each in fleet if each.executions), None), "one runs requests")
        settled(taken.__len__)
        enough.set()
        busy.crash()
        wait_until(lambda: sum(each.executions for each in fleet) > busy.executions, "the requests have moved")

    async def program(fleet):
        async with aio.InferenceServerClient(fleet.url) as client:
            results = client.stream_infer(each_of(requests()))
            await asyncio.to_thread(crash_and_wait, fleet)
            return [result.as_numpy("X")[0] async for result, _ in results]

    def through_the_stub(fleet):
        with sync.InferenceServerClient(fleet.url) as client:
            described = [{"name": "X", "datatype": "INT32", "shape": [MEGABYTE]}]
            responses = client._client_stub.ModelStreamInfer(
                service_pb2.ModelInferRequest(
                    model_name="echo", inputs=described, raw_input_contents=[each["inputs"][0]._get_content()]
                )
                for each in requests()
            )
            crash_and_wait(fleet)
            return [sync.InferResult(each.infer_response).as_numpy("X")[0] for each in responses]

    with Fleet(2) as fleet:
        assert (through_the_stub(fleet) if kind == "sync" else run(program(fleet))) == taken


def test_a_stream_that_is_dropped_while_its_sender_is_held_back_runs_to_its_end():
    async def program(fleet):
        async with aio.InferenceServerClient(fleet.url) as client:
            async for _ in client.stream_infer(
                each_of({"model_name": "echo", "inputs": megabyte(n)} for n in range(60))
            ):
                break
            await until(lambda: fleet[0].executions == 60 and not all_leftovers(), "all have run")

    with Fleet(1) as fleet:
        run(program(fleet))


@contextlib.contextmanager
def server_that_stops_reading():
    """After the first request. Triton cannot show this, as it reads without limit."""
    release = threading.Event()

    class Service(service_pb2_grpc.GRPCInferenceServiceServicer):
        def ModelStreamInfer(self, requests, context):
            yield service_pb2.ModelStreamInferResponse(infer_response={"id": next(requests).id, "model_version": "1"})
            release.wait()

    server = grpc.server(ThreadPoolExecutor(2))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        release.set()
        server.stop(None).wait()


def test_an_endless_source_is_held_back_by_a_server_that_does_not_read():
    taken = []

    async def program(address):
        async with aio.InferenceServerClient(address) as client:
            endless = (taken.append(n) or {"model_name": "m", "inputs": megabyte(n)} for n in itertools.count())
            await anext(results := client.stream_infer(each_of(endless)))
            await asyncio.to_thread(settled, taken.__len__)
            results.cancel()

    with server_that_stops_reading() as address:
        run(program(address))
    assert len(taken) < 50


def test_so_is_one_that_is_given_to_the_stub():
    taken, body = [], bytes(4 * MEGABYTE)
    with server_that_stops_reading() as address, sync.InferenceServerClient(address) as client:
        endless = (
            taken.append(n) or service_pb2.ModelInferRequest(model_name="m", raw_input_contents=[body])
            for n in itertools.count()
        )
        next(responses := client._client_stub.ModelStreamInfer(endless))
        assert settled(taken.__len__) < 50
        responses.cancel()


def test_an_endless_source_waits_out_an_outage():
    taken = []

    async def program(fleet):
        async with aio.InferenceServerClient(fleet.url) as client:
            endless = (taken.append(n) or {"model_name": "echo", "inputs": megabyte(n)} for n in itertools.count())
            results = client.stream_infer(each_of(endless))
            await until(lambda: len(taken) >= 256, "as much is kept as may be")
            await asyncio.sleep(1.5)  # by when the limit would have been raised, had the requests reached a server
            assert len(taken) == 256
            results.cancel()

    with Fleet(1) as fleet:
        fleet[0].crash()
        run(program(fleet))
