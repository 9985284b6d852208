"""The native client on real TorchServe."""

import pytest

from resilient_infer import InferenceError, Reason

from ..support import servers
from ..support.native_clients import NUMERIC, assert_same, extremes
from ..support.servers import TorchServe
from ..support.waiting import all_leftovers, wait_until

pytestmark = pytest.mark.servers

TORCHSERVE = pytest.mark.parametrize("protocol", ["torchserve-grpc", "torchserve-http"])


@pytest.fixture(scope="module")
def _guarded(launch):
    """Two that want keys, and batch sequences. A worker takes the next sequence once the last has gone idle."""
    batching = "sequenceBatching: true\nmaxNumSequence: 64\nmaxSequenceJobQueueSize: 8\nsequenceMaxIdleMSec: 300"
    with launch(TorchServe, "ab", environment={"TOKEN_AUTH": "1", "MODEL_YAML": batching}) as made:
        yield made


@pytest.fixture
def guarded(_guarded):
    return servers.restore(_guarded)


def connect(native, server, protocol, **options):
    return native(server.address_for(protocol), protocol=protocol, **options)


@TORCHSERVE
def test_map_with_more_requests_than_the_queue_holds(native, torchserve, protocol):
    results = connect(native, torchserve, protocol).map(
        "echo", ({"echo": each} for each in range(150)), concurrency=150
    )
    assert [each.json()["echo"] for each in results] == list(range(150))


@TORCHSERVE
def test_torchserve_predict(native, torchserve, protocol):
    client, text = connect(native, torchserve, protocol), '{"echo": "ü"}'
    for payload in ({"echo": "ü"}, text, text.encode(), {"data": text.encode()}):
        assert client.predict("echo", payload, version="1.0").json() == {"echo": "ü", "replica": "a"}
    assert client.is_ready()
    with pytest.raises(InferenceError, match="input rejected on request") as caught:
        client.predict("echo", {"fail": "invalid"})
    assert (
        caught.value.status() == {"torchserve-grpc": "StatusCode.INVALID_ARGUMENT", "torchserve-http": "400"}[protocol]
    )
    with pytest.raises(InferenceError, match="Model version: 9 does not exist"):
        client.predict("echo", {}, version=9)


def test_torchserve_says_which_models_it_has(native, torchserve):
    client = connect(native, torchserve, "torchserve-http")
    assert (client.is_ready("echo"), client.is_ready("nope")) == (True, False)
    assert torchserve.seen("started") == []


def test_torchserves_v2_route_gets_json(native, torchserve):
    client = connect(native, torchserve, "v2-http")
    for datatype in NUMERIC:
        assert_same(client.infer("echo", {"X": extremes(datatype)})["OUTPUT0"], extremes(datatype))
    assert len(torchserve.seen("started")) == len(NUMERIC)


@TORCHSERVE
def test_a_stream_has_one_item_for_each_message(native, torchserve, protocol):
    long = "x" * 300_000
    *parts, last = connect(native, torchserve, protocol).stream("echo", {"chunks": 100, "echo": long}, timeout=60)
    assert [part.json()["chunk"] for part in parts] == list(range(100))
    assert last.json()["echo"] == long


def test_over_http_either_method_suits_either_handler(native, torchserve):
    client = connect(native, torchserve, "torchserve-http")
    assert client.predict("echo", {"chunks": 2}).content.count(b"replica") == 3
    (item,) = client.stream("echo", {"echo": "x" * 300_000})
    assert len(item.json()["echo"]) == 300_000
    assert torchserve.seen("loaded") == []


@TORCHSERVE
def test_a_handler_that_fails_midway_raises_and_is_not_repeated(native, torchserve, protocol):
    got = []
    with pytest.raises(InferenceError):
        got.extend(connect(native, torchserve, protocol).stream("echo", {"chunks": 2, "delay": 0.05, "fail": "late"}))
    assert [item.json()["chunk"] for item in got] == [0, 1][: len(got)] != []
    assert len(torchserve.seen("started")) == 1


@TORCHSERVE
def test_streams_that_are_left_cost_torchserve_no_worker(native, torchserve, protocol):
    client = connect(native, torchserve, protocol)
    for _ in range(10):
        for _ in client.stream("echo", {"chunks": 40}):
            break
    assert client.predict("echo", {"echo": 1}, timeout=60).json()["echo"] == 1
    wait_until(lambda: not all_leftovers(), "they are drained")
    assert (len(torchserve.seen("finished")), torchserve.seen("loaded")) == (11, [])


@TORCHSERVE
def test_the_deadline_frees_the_caller_while_torchserve_runs_on(native, torchserve, protocol):
    client = connect(native, torchserve, protocol)
    assert client.is_ready()
    with pytest.raises(InferenceError) as caught:
        client.predict("echo", {"delay": 1.2}, timeout=0.7)
    assert caught.value.reason is Reason.DEADLINE
    wait_until(lambda: torchserve.seen("finished"), "it ends")


@TORCHSERVE
def test_each_replica_gets_its_own_key(native, guarded, protocol):
    keys = {each.address_for(protocol): each.key() for each in guarded}
    for address in keys:
        assert native(address, protocol=protocol, replica_keys=keys.get).is_ready()
    with pytest.raises(InferenceError, match="Token Authorization failed"):
        native(list(keys), protocol=protocol).is_ready()
    with pytest.raises(InferenceError, match="Token Authorization failed"):
        native(list(keys), protocol=protocol).predict("echo", {}, timeout=60)


def test_torchserve_sequences_stay_on_their_replicas(native, guarded):
    keys = {each.http_address: each.key() for each in guarded}
    client = native(list(keys), protocol="torchserve-http", replica_keys=keys)

    def replicas(sequence):
        flags = [{"sequence_start": step == 0, "sequence_end": step == 4} for step in range(5)]
        return {
            client.predict("echo", {}, sequence_id=sequence, timeout=60, **each).json()["replica"] for each in flags
        }

    assert [len(replicas(f"{native.is_async}-{number}")) for number in range(4)] == [1] * 4
