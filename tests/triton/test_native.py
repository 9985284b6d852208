"""The native client on real Triton."""

import asyncio
import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from resilient_infer import AsyncClient, CancelToken, Client, InferenceError, Reason, SequenceLostError
from resilient_infer._core.terms import Finding, Route

from ..support import triton
from ..support.native_clients import NUMERIC, assert_no_other_task, assert_same, extremes
from ..support.waiting import all_leftovers, wait_until

pytestmark = pytest.mark.triton


@pytest.fixture(scope="module")
def _servers(launch):
    with launch("a", ["every_type", "running_total", "ticker", "sleepy"]) as one, launch("b", ["running_total"]) as two:
        yield one + two


@pytest.fixture
def server(_servers):
    return triton.restore(_servers[:1])[0]


@pytest.fixture
def pair(_servers):
    return triton.restore(_servers)


@pytest.fixture(params=["v2-grpc", "v2-http"])
def protocol(request):
    return request.param


def url(protocol, *servers):
    return [each.address if protocol == "v2-grpc" else each.http_address for each in servers]


@pytest.fixture
def client(native, server, protocol):
    return native(url(protocol, server), protocol=protocol)


def echo(client, **inputs):
    outputs = client.infer("every_type", inputs, outputs=[f"OUT_{name}" for name in inputs], timeout=60)
    return {name.removeprefix("OUT_"): array for name, array in outputs.items()}


def ticks(protocol, count, then="end"):
    return {"COUNT": np.int32([count]), "THEN": [then]} if protocol == "v2-grpc" else {"COUNT": count, "THEN": then}


def tick(item):
    return item["TICK"].item() if isinstance(item, dict) else item.json()["TICK"]


def sleep(delay_ms):
    return {"DELAY_MS": np.float32([delay_ms]), "DATA": np.float32([1])}


def test_every_datatype(client):
    sent = {datatype: extremes(datatype) for datatype in NUMERIC}
    sent["BYTES"] = np.array([[b"\xff\x00a", b""], ["ü".encode(), b"b"]], object)
    got = echo(client, **sent)
    assert list(got) == list(sent)
    for name in sent:
        assert_same(got[name], sent[name])


def test_bfloat16(client):
    sent = np.array([[1.5, -3e38]], pytest.importorskip("ml_dtypes").bfloat16)
    got = echo(client, BF16=sent)["BF16"]
    assert (got.dtype, got.tobytes()) == (sent.dtype, sent.tobytes())


def test_awkward_arrays(client):
    grid = np.arange(12, dtype=np.int32).reshape(3, 4)
    special = np.float32([[np.nan, np.inf, -np.inf]])
    got = echo(client, INT32=grid.T[::2], INT64=grid.astype(">i8"), FP32=special, UINT8=np.uint8([[]]), BYTES=[["é"]])
    assert_same(got["INT32"], grid.T[::2])
    assert_same(got["INT64"], grid.astype(np.int64))
    assert_same(got["FP32"], special)
    assert_same(got["UINT8"], np.uint8([[]]))
    assert got["BYTES"].tolist() == [["é".encode()]]


def test_a_tensor_beyond_grpcs_default_limit(client):
    sent = np.random.default_rng(0).random((2, 700_000))
    assert_same(echo(client, FP64=sent)["FP64"], sent)


def test_versions_parameters_and_ids_reach_the_server(client, server, request):
    name = request.node.name
    assert (
        client.infer("sleepy", sleep(0), version=1, request_id=name, parameters={"scale": 0.5, "on": True})["OUT"] == 1
    )
    assert server.seen("started") == [name]
    with pytest.raises(InferenceError, match="version 7 is not found"):
        client.infer("sleepy", sleep(0), version=7)


def test_an_error_has_the_servers_status_and_words(client, protocol):
    with pytest.raises(InferenceError, match="unexpected shape for input 'FP32'") as caught:
        echo(client, FP32=np.float32([1]))
    assert caught.value.status() == {"v2-grpc": "StatusCode.INVALID_ARGUMENT", "v2-http": "400"}[protocol]
    assert (caught.value.reason, len(caught.value.attempts)) == (Reason.CALLER_ERROR, 1)


def test_readiness_and_metadata(client):
    assert client.is_ready() is client.is_ready("sleepy", version=1) is True
    assert client.is_ready("nope") is client.is_ready("sleepy", version=7) is False
    assert client.metadata()["name"] == "triton"
    assert client.metadata("ticker") == {
        "name": "ticker",
        "versions": ["1"],
        "platform": "python",
        "inputs": [
            {"name": "COUNT", "datatype": "INT32", "shape": [1]},
            {"name": "THEN", "datatype": "BYTES", "shape": [1]},
        ],
        "outputs": [{"name": "TICK", "datatype": "INT32", "shape": [1]}],
    }


def test_predict_is_generate(native, server):
    client = native(server.http_address, protocol="v2-http")
    assert client.predict("sleepy", {"DELAY_MS": 0, "DATA": np.float32([1.5, 2])}).json()["OUT"] == [1.5, 2]


def test_sequences_stay_on_their_replicas(native, pair, protocol):
    client = native(url(protocol, *pair), protocol=protocol)

    def total(sequence):
        for step in range(1, 6):
            flags = {"sequence_id": sequence, "sequence_start": step == 1, "sequence_end": step == 5}
            answer = client.infer("running_total", {"INPUT": np.int32([[step * sequence]])}, **flags)
        return answer["OUTPUT"].item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, range(1, 25))) == [15 * sequence for sequence in range(1, 25)]
    assert all(replica.latency is not None for replica in client.replicas()), "both were used"


def test_a_sequence_whose_replica_died_is_lost(pair):
    clients = [Client(url(protocol, pair[1]), protocol=protocol) for protocol in ("v2-grpc", "v2-http")]
    one = {"INPUT": np.int32([[1]])}
    for sequence, client in enumerate(clients, 100):
        client.infer("running_total", one, sequence_id=sequence, sequence_start=True)
    pair[1].stop()
    for sequence, client in enumerate(clients, 100):
        with client, pytest.raises(SequenceLostError):
            client.infer("running_total", one, sequence_id=sequence)


def test_the_deadline_ends_a_call(client):
    with pytest.raises(InferenceError) as caught:
        client.infer("sleepy", sleep(1000), timeout=0.1)
    assert caught.value.reason is Reason.DEADLINE


def test_a_token_cancels_the_model(server):
    token = CancelToken()
    with Client(server.address) as client, ThreadPoolExecutor() as pool:
        call = pool.submit(client.infer, "sleepy", sleep(60_000), request_id="token", cancel=token)
        wait_until(lambda: "token" in server.seen("started"), "it runs")
        token.cancel()
        assert call.exception().reason is Reason.CANCELLED
        wait_until(lambda: "token" in server.seen("cancelled"), "the model sees it")


@pytest.mark.parametrize("count", [0, 1, 200])
def test_a_stream_gives_every_item_in_order(client, protocol, count):
    assert [tick(item) for item in client.stream("ticker", ticks(protocol, count), timeout=60)] == list(range(count))


def test_a_model_that_is_not_decoupled_streams_one_item(native, server):
    (item,) = native(server.address).stream("sleepy", sleep(0), outputs=["OUT"])
    assert list(item) == ["OUT"]


def test_a_stream_can_be_a_step_of_a_sequence(native, pair):
    client, two = native(url("v2-grpc", *pair)), {"INPUT": np.int32([[2]])}
    client.infer("running_total", two, sequence_id=200, sequence_start=True)
    (item,) = client.stream("running_total", two, sequence_id=200, sequence_end=True)
    assert item["OUTPUT"].item() == 4


@pytest.mark.parametrize("count", [0, 3])
def test_an_error_in_a_stream_is_raised_after_its_items(client, server, protocol, count, request):
    got, then = [], f"fail-{request.node.name}"
    with pytest.raises(InferenceError, match="failed on request") as caught:
        got.extend(tick(item) for item in client.stream("ticker", ticks(protocol, count, then)))
    assert got == list(range(count))
    assert "data:" not in caught.value.message()
    assert server.seen("started") == [then]


def test_a_stream_goes_to_the_replica_that_has_the_model(native, pair, protocol):
    client = native(url(protocol, *pair), protocol=protocol)
    for _ in range(4):
        assert [tick(item) for item in client.stream("ticker", ticks(protocol, 2))] == [0, 1]
    assert [list(replica.models_out) for replica in client.replicas()].count(["ticker"]) == 1


def test_break_cancels_the_model(native, server, request):
    then = f"wait-{request.node.name}"
    stream = native(server.address).stream("ticker", ticks("v2-grpc", 1, then))
    for _ in stream:
        break
    wait_until(lambda: then in server.seen("cancelled"), "the model sees it")


def test_cancelling_the_task_cancels_the_model(server):
    async def consume(client, began):
        async for _ in client.stream("ticker", ticks("v2-grpc", 1, "wait-task")):
            began.set()

    async def main():
        async with AsyncClient(server.address) as client:
            task = asyncio.create_task(consume(client, began := asyncio.Event()))
            await began.wait()
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
            await assert_no_other_task()
            assert not all_leftovers()
            await asyncio.to_thread(wait_until, lambda: "wait-task" in server.seen("cancelled"), "the model sees it")

    asyncio.run(main())


def test_a_probe_tells_a_model_that_is_missing_from_one_that_is_ready(server, protocol):
    with Client(url(protocol, server), protocol) as client:
        runtime = client._session.runtime
        with contextlib.closing(runtime.transport.connect(Route(*url(protocol, server)))) as connection:
            ask = functools.partial(connection.call, headers=(), timeout=60)
            found = [runtime.protocol.probe(ask, (name, ""), True).finding for name in ("sleepy", "nope")]
    assert found == [Finding.READY, Finding.MISSING]
