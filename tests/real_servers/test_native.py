"""The native client on real KServe and MLServer, and inside KServe's own process."""

import importlib.util
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest

from resilient_infer import CancelToken, Client, InferenceError, Policy, Reason
from resilient_infer.events import ReplicaChanged

from ..support.installing import SERVERS, install
from ..support.native_clients import NUMERIC, assert_same, extremes
from ..support.waiting import wait_until

pytestmark = pytest.mark.servers

V2 = pytest.mark.parametrize("protocol", ["v2-grpc", "v2-http"])
PYTHON_SERVERS = pytest.mark.parametrize("kind", ["kserve", "mlserver"])

EXAMPLE = Path(__file__).parents[2] / "examples" / "kserve" / "transformer.py"
ON_LOOPBACK = """
import runpy, sys, kserve_echo
kserve_echo.listen_on_loopback_only()
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
OURS_FIRST = """
import sys
from resilient_infer import Client
import kserve
for protocol, address in zip(("v2-grpc", "v2-http"), sys.argv[1:]):
    with Client(address, protocol=protocol) as client:
        print(client.infer("async", {"INPUT0": [7]}, timeout=60)["OUTPUT0"])
try:
    import tritonclient.grpc
except TypeError as error:
    print("duplicate symbol" in str(error))
"""


@pytest.fixture
def server(request, kind):
    return request.getfixturevalue(kind)


def connect(native, server, protocol, **options):
    return native(server.address_for(protocol), protocol=protocol, **options)


def echo(client, array, model="async", **options):
    return client.infer(model, {"INPUT0": array}, timeout=60, **options)["OUTPUT0"]


@V2
@PYTHON_SERVERS
def test_every_numeric_datatype_runs_the_model_once(native, server, protocol):
    client = connect(native, server, protocol)
    for datatype in NUMERIC:
        assert_same(echo(client, extremes(datatype), parameters={"tag": datatype}), extremes(datatype))
    assert server.seen("started") == list(NUMERIC)


@V2
@PYTHON_SERVERS
def test_map_with_splitting_on_sends_each_request_whole(native, server, protocol, events):
    client, batches = (
        connect(native, server, protocol, policy=Policy(split_batches=True)),
        np.arange(60).reshape(-1, 3, 1),
    )
    results = client.map("async", ({"INPUT0": batch} for batch in batches))
    assert [each["OUTPUT0"].tolist() for each in results] == batches.tolist()
    assert len(server.seen("started")) == 20 and not [each for each in events if isinstance(each, ReplicaChanged)]


def test_map_over_v1(native, kserve):
    results = connect(native, kserve, "kserve-v1").map("async", ({"instances": [number]} for number in range(20)))
    assert [each.json()["predictions"] for each in results] == [[number] for number in range(20)]


@V2
@PYTHON_SERVERS
def test_awkward_arrays(native, server, protocol):
    client, grid = connect(native, server, protocol), np.arange(12, dtype=np.int32).reshape(3, 4)
    assert_same(echo(client, grid.T[::2]), grid.T[::2])
    assert_same(echo(client, grid.astype(">f8")), grid.astype(np.float64))
    assert_same(echo(client, np.zeros((0, 3), np.float32)), np.zeros((0, 3), np.float32))
    assert echo(client, np.int16(7)).item() == 7


@V2
@PYTHON_SERVERS
def test_strings(native, server, protocol):
    answer = connect(native, server, protocol).infer("async", {"INPUT0": np.array([["ü", ""], ["a", "bc"]])})
    assert answer["OUTPUT0"].tolist() == [["ü".encode(), b""], [b"a", b"bc"]]
    assert answer["REPLICA"].item() == b"a"


def test_mlserver_takes_any_bytes_over_grpc(native, mlserver):
    client = connect(native, mlserver, "v2-grpc")
    for items in ([b"\xff\0", b"", bytes(range(256)) * 1000], [b""], []):
        assert_same(echo(client, np.array([items], object)), np.array([items], object))


@pytest.mark.parametrize(("kind", "protocol"), [("kserve", "v2-grpc"), ("kserve", "v2-http"), ("mlserver", "v2-grpc")])
def test_infinities(native, server, protocol):
    sent = np.float32([[np.inf, -np.inf] + ([np.nan] if server.script == "kserve" else [])])
    assert_same(echo(connect(native, server, protocol), sent), sent)


def test_what_json_cannot_carry_to_or_from_mlserver_is_an_error(native, mlserver):
    client = connect(native, mlserver, "v2-http")
    for array, problem in ((np.float32([[np.inf]]), "an infinity"), ([[b"\xff"]], "not UTF-8")):
        with pytest.raises(ValueError, match=problem):
            echo(client, array)
    assert mlserver.seen("started") == []
    with pytest.raises(InferenceError, match="a null, which may stand for NaN or for infinity"):
        echo(client, np.float32([[np.nan]]))
    assert len(mlserver.seen("finished")) == 1, "the NaN reached the model"


@V2
@PYTHON_SERVERS
def test_outputs_errors_readiness_and_metadata(native, server, protocol):
    client = connect(native, server, protocol)
    assert list(client.infer("async", {"INPUT0": [[1]]}, outputs=["REPLICA"])) == ["REPLICA"]
    with pytest.raises(InferenceError) as caught:
        echo(client, [[1]], parameters={"fail": "invalid"})
    assert caught.value.message() == "input rejected on request"
    assert caught.value.status() == {"v2-grpc": "StatusCode.INVALID_ARGUMENT", "v2-http": "400"}[protocol]
    assert (client.is_ready(), client.is_ready("async"), client.is_ready("nope")) == (True, True, False)
    assert (client.metadata()["name"], client.metadata("async")["name"]) == (server.script, "async")


@PYTHON_SERVERS
def test_a_parameter_that_grpc_would_lose_is_refused(native, server):
    with pytest.raises(ValueError, match="would lose the parameter 'delay'"):
        echo(connect(native, server, "v2-grpc"), [[1]], parameters={"delay": 0.01})
    assert server.seen("started") == []
    assert echo(connect(native, server, "v2-http"), [[1]], parameters={"delay": 0.01}).item() == 1


@V2
@PYTHON_SERVERS
def test_a_stream_from_a_server_without_tritons_streams_is_an_error(native, server, protocol):
    with pytest.raises(InferenceError):
        list(connect(native, server, protocol).stream("async", {"INPUT0": [[1]]}, timeout=60))


def test_kserve_v1(native, kserve):
    client = connect(native, kserve, "kserve-v1")
    for payload in ({"instances": np.int8([[1, 2]])}, b'{"instances": [[1, 2]]}', '{"instances": [[1, 2]]}'):
        assert client.predict("async", payload).json() == {"predictions": [[1, 2]], "replica": "a"}
    assert (client.is_ready(), client.is_ready("async"), client.is_ready("cold")) == (True, True, False)
    with pytest.raises(InferenceError, match="Model with name nope does not exist") as caught:
        client.predict("nope", {"instances": [1]})
    assert caught.value.status() == "404"


def test_a_token_stops_kserves_model(kserve):
    token, parameters = CancelToken(), {"delay": 60, "tag": "token"}
    with Client(kserve.address) as client, ThreadPoolExecutor() as pool:
        call = pool.submit(echo, client, [[1]], parameters=parameters, cancel=token)
        wait_until(lambda: kserve.seen("started") == ["token"], "it runs")
        token.cancel()
        assert call.exception().reason is Reason.CANCELLED
        wait_until(lambda: kserve.seen("CancelledError") == ["token"], "the model sees it")


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Starts KServe's interpreter, with our package and those of its dependencies that KServe lacks."""
    folder = tmp_path_factory.mktemp("packages")
    for name in ("resilient_infer", "tenacity"):
        (folder / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (folder, SERVERS / "models")))}
    program = install("kserve") / "venv" / "bin" / "python"
    return lambda *args, **options: subprocess.Popen([program, "-c", *args], env=environment, cwd=folder, **options)


def test_kserve_can_be_imported_after_the_native_client(python, kserve):
    program = python(OURS_FIRST, kserve.address, kserve.http_address, stdout=subprocess.PIPE, text=True)
    assert program.communicate()[0].split() == ["[7]", "[7]", "True"]


def test_kserves_own_client_is_answered_over_our_transport_while_a_replica_is_down(python, kserve):
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        target = f"127.0.0.1:{down.getsockname()[1]},{kserve.http_address}"
        example = EXAMPLE.with_name("rest_client.py")
        program = python(ON_LOOPBACK, example, target, "async", stdout=subprocess.PIPE, text=True)
        assert program.communicate()[0].split() == [f"[{number}]" for number in range(10)]


def test_the_transformer_example_imports_kserve_first_and_answers_while_a_predictor_is_down(python, kserve):
    with socket.socket() as reserved, socket.socket() as down, httpx.Client(trust_env=False, timeout=60) as http:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        down.bind(("127.0.0.1", 0))
        port, predictors = reserved.getsockname()[1], f"{kserve.address},127.0.0.1:{down.getsockname()[1]}"
        flags = ("--model_name=async", f"--predictor_host={predictors}", f"--http_port={port}", "--enable_grpc=false")

        def is_listening():
            assert transformer.poll() is None, "the transformer exited"
            with socket.socket() as trial:
                return trial.connect_ex(("127.0.0.1", port)) == 0

        with python(ON_LOOPBACK, EXAMPLE, *flags) as transformer:
            try:
                wait_until(is_listening, "the transformer listens", timeout=120)
                url = f"http://127.0.0.1:{port}/v1/models/async:predict"
                replies = [http.post(url, json={"instances": [[0, 255]]}).json() for _ in range(6)]
            finally:
                transformer.kill()
    assert replies == [{"predictions": [[0, 1]]}] * 6
    assert len(kserve.seen("finished")) == 6
