"""`Policy(split_batches=True)` on real Triton, in every client."""

import json
import queue
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import tritonclient.http as stock
from tritonclient.utils import shared_memory

from resilient_infer import CancelToken, Client, InferenceError, Policy, Reason
from resilient_infer._triton import splitting
from resilient_infer.events import CallFailed

from ..support import triton
from ..support.clients import KINDS, Clients
from ..support.waiting import PATIENCE, all_leftovers, wait_until

pytestmark = pytest.mark.triton

SPLIT = Policy(split_batches=True, hedging=False)
X = np.arange(3000, dtype=np.float32).reshape(1000, 3)
TEXT = np.array([[f"{'é' * (row % 7)}{row}".encode(), b"\0" * (row % 3)] for row in range(1000)], object)


@pytest.fixture(scope="module")
def _servers(launch):
    with launch("ab", ["rows"]) as made:
        yield made


@pytest.fixture
def reload(replicas):
    """Changes the model's configuration on some replicas, until the test ends."""
    originals = {}

    def load(servers, **settings):
        for server in servers:
            with stock.InferenceServerClient(server.http_address) as client:
                original = originals.setdefault(server, client.get_model_config("rows") | {"dynamic_batching": {}})
                client.load_model("rows", config=json.dumps(original | settings))

    yield load
    load(list(originals))


@pytest.fixture(params=["v2-grpc", "v2-http"])
def connect(request, replicas):
    """Makes a sync native client."""

    def new(policy=SPLIT, servers=replicas):
        addresses = [each.address if request.param == "v2-grpc" else each.http_address for each in servers]
        made.append(Client(addresses, request.param, policy=policy))
        return made[-1]

    made = []
    yield new
    wait_until(lambda: not all_leftovers(), "nothing is counted")
    for client in made:
        client.close()


def parts(*servers):
    return sorted(int(line.split()[1]) for server in servers for line in server._events.read_text().splitlines())


def assert_right(y, shout):
    assert (y.dtype, y.tolist()) == (np.float32, (2 * X).tolist())
    assert shout.tolist() == [[each + b"!" for each in row] for row in TEXT.tolist()]


@pytest.mark.parametrize("protocol", ["v2-grpc", "v2-http"])
def test_a_native_client_gets_one_result_from_parts_on_every_replica(native, replicas, protocol, events):
    client = native(
        [each.address if "grpc" in protocol else each.http_address for each in replicas], protocol, policy=SPLIT
    )
    outputs = client.infer("rows", {"X": X, "TEXT": TEXT}, parameters={"seconds": "0.01"}, timeout=PATIENCE)
    assert_right(outputs["Y"], outputs["SHOUT"])
    assert outputs["Y"].flags.writeable
    assert parts(*replicas) == [40] + [64] * 15 and all(map(parts, replicas))
    assert not [event for event in events if isinstance(event, CallFailed)]


def test_a_drop_in_does_too(clients, replicas):
    client = clients.new(replicas, policy=SPLIT)
    result = client.infer("rows", clients.inputs(X=X, TEXT=TEXT), request_id="mine", parameters={"seconds": "0.01"})
    assert_right(result.as_numpy("Y"), result.as_numpy("SHOUT"))
    response = result.get_response() if clients.is_http else result.get_response(as_json=True)
    assert (response["id"], response["model_version"]) == ("mine", "1")
    assert parts(*replicas) == [40] + [64] * 15 and all(map(parts, replicas))


@pytest.mark.parametrize("rows", [64, 1000])
@pytest.mark.parametrize("kind", ["grpc", "http"])
def test_async_infer_splits(replicas, kind, rows):
    with Clients(kind) as clients:
        client, box = clients.new(replicas, policy=SPLIT), queue.SimpleQueue()
        for _ in range(2):  # the second time, the limit is known
            if kind == "http":
                box.put(client.async_infer("rows", clients.inputs(X=X[:rows])).get_result())
            else:
                client.async_infer("rows", clients.inputs(X=X[:rows]), lambda result, error: box.put(error or result))
            assert box.get(timeout=PATIENCE).as_numpy("Y").tolist() == (2 * X[:rows]).tolist()


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_tensors_as_json_and_compressed_bodies(replicas, compression):
    with Clients("http") as clients:
        x, text = clients.inputs(X=X, TEXT=TEXT)
        x.set_data_from_numpy(X, binary_data=False)
        wanted = partial(clients.module.InferRequestedOutput, binary_data=False)
        result = clients.new(replicas, policy=SPLIT).infer(
            "rows",
            [x, text],
            outputs=[wanted("Y"), wanted("SHOUT", binary_data=True)],
            request_compression_algorithm=compression,
            response_compression_algorithm=compression,
        )
    assert_right(result.as_numpy("Y"), result.as_numpy("SHOUT"))


def test_it_is_off_unless_asked_for_and_can_be_set_for_one_model(connect):
    with pytest.raises(InferenceError, match="batch-size must be <= 64"):
        connect(Policy()).infer("rows", {"X": X})
    assert len(connect(Policy(models={"rows": {"split_batches": True}})).infer("rows", {"X": X})["Y"]) == 1000


@pytest.mark.parametrize(("connect", "idempotent"), [("v2-grpc", True), ("v2-http", False)], indirect=["connect"])
def test_the_limit_follows_a_reload(connect, replicas, reload, monkeypatch, idempotent):
    def sizes(rows):
        replicas[0].forget()
        outputs = client.infer("rows", {"X": X[:rows]}, idempotent=idempotent)
        assert outputs["Y"].tolist() == (2 * X[:rows]).tolist()
        return parts(replicas[0])

    client = connect(servers=replicas[:1])
    assert sizes(100) == [36, 64]
    reload(replicas[:1], max_batch_size=30)
    assert sizes(50) == [20, 30]
    reload(replicas[:1], max_batch_size=200)
    monkeypatch.setattr(splitting, "LIMIT_HOLDS", 0)
    assert sizes(300) == [100, 200]


@pytest.mark.parametrize("connect", ["v2-grpc"], indirect=True)
def test_replicas_may_differ_in_their_limits(connect, replicas, reload):
    reload(replicas[:1], max_batch_size=10)
    for _ in range(2):
        assert connect().infer("rows", {"X": X})["Y"].tolist() == (2 * X).tolist()
    assert sum(parts(*replicas)) == 2000


def test_parts_of_two_versions_are_not_joined(connect, replicas, reload):
    reload(replicas[:1], version_policy={"specific": {"versions": [2]}})
    client = connect()
    with pytest.raises(InferenceError, match="answered by versions 1 and 2"):
        client.infer("rows", {"X": X}, parameters={"seconds": "0.01"})
    assert client.infer("rows", {"X": X}, version=1)["Y"].tolist() == (2 * X).tolist()


def test_parts_wait_out_a_full_queue(replicas, reload):
    reload(replicas[:1], dynamic_batching={"default_queue_policy": {"max_queue_size": 1}})
    assert (
        Client(replicas[0].address, policy=SPLIT).infer("rows", {"X": X}, parameters={"seconds": "0.02"})["Y"].tolist()
        == (2 * X).tolist()
    )


@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        ({"X": X, "TEXT": TEXT[:999]}, {}, r"first axes of its inputs differ, since 'TEXT' has the shape \[999, 2\]"),
        ({"X": X}, {"sequence_id": 5, "sequence_start": True}, "it is a step of a sequence"),
        ({"X": X}, {"parameters": {"shape": "total"}}, r"output 'Y' has the shape \[1, 3\]"),
        ({"X": X}, {"parameters": {"shape": "ragged"}}, r"FP32 \[64, 64\] in one part, and FP32 \[40, 40\] in another"),
    ],
)
def test_what_cannot_be_cut_or_joined_is_refused(connect, replicas, inputs, options, words):
    with pytest.raises(InferenceError, match=f"1000 rows for 'rows', which takes 64, cannot be split: .*{words}"):
        connect().infer("rows", inputs, **options)
    assert bool(parts(*replicas)) == ("parameters" in options)


@pytest.mark.parametrize("kind", KINDS[::2])
def test_shared_memory_is_refused(replicas, kind):
    name = f"resilient_infer_split_{replicas[0].grpc_port}"
    region = shared_memory.create_shared_memory_region(name, f"/{name}", X.nbytes)
    with Clients(kind) as clients:
        client, (x,) = clients.new(replicas, policy=SPLIT), clients.inputs(X=X)
        try:
            client.register_system_shared_memory(name, f"/{name}", X.nbytes)
            x.set_shared_memory(name, X.nbytes)
            with pytest.raises(InferenceError, match="cannot be split: it uses shared memory"):
                client.infer("rows", [x])
        finally:
            client.unregister_system_shared_memory(name)
            shared_memory.destroy_shared_memory_region(region)


def test_a_part_that_is_rejected_fails_the_call_with_its_error(connect):
    with pytest.raises(InferenceError, match="X is negative") as caught:
        connect().infer("rows", {"X": np.where(X == 2000, np.float32(-1), X)})
    assert caught.value.reason is Reason.CALLER_ERROR


@pytest.mark.parametrize("reason", [Reason.DEADLINE, Reason.CANCELLED, Reason.CLOSED])
def test_one_deadline_or_cancel_ends_all_parts(connect, replicas, reason):
    client, token, many = connect(), CancelToken(), np.zeros((64_000, 1), np.float32)
    timeout = 0.3 if reason is Reason.DEADLINE else None
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(
            client.infer, "rows", {"X": many}, parameters={"seconds": "0.03"}, timeout=timeout, cancel=token
        )
        if timeout is None:
            wait_until(lambda: parts(*replicas), "a part runs")
            (token.cancel if reason is Reason.CANCELLED else client.close)()
        assert call.exception().reason is reason
    for server in replicas:  # behind whatever is still in its queue
        connect(Policy(), [server]).infer("rows", {"X": X[:1]})
    assert len(parts(*replicas)) < 500


def test_in_map_the_deadline_does_not_run_while_parts_queue(replicas):
    with Client(replicas[0].address, policy=Policy(split_batches=True, max_in_flight=1)) as client:
        options = {"parameters": {"seconds": "0.05"}, "concurrency": 15, "timeout": 1}
        results = client.map("rows", ({"X": X[start : start + 100]} for start in range(15)), **options)
        assert [each["Y"].tolist() for each in results] == [(2 * X[at : at + 100]).tolist() for at in range(15)]


def test_only_the_parts_on_a_replica_that_dies_run_again(_servers):
    a, b = triton.restore(_servers)
    with Client([a.address, b.address], policy=SPLIT) as client, ThreadPoolExecutor(1) as pool:
        call = pool.submit(client.infer, "rows", {"X": X, "TEXT": TEXT}, parameters={"seconds": "0.1"})
        wait_until(lambda: len(parts(a)) >= 2, "a part has been answered")
        a.stop()
        assert_right(call.result()["Y"], call.result()["SHOUT"])
    assert len(parts(b)) < 16 < len(parts(a, b))
