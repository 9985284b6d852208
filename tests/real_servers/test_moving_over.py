"""What people who come from `requests` or KServe's client need, and their first mistakes."""

import asyncio
import io
import itertools
import subprocess
import sys

import numpy as np
import pytest

from resilient_infer import CancelToken, InferenceError, Policy, Reason

from ..support import servers
from ..support.servers import TorchServe, url
from ..support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.servers

MANAGEMENT = "torchserve-management"
ONE = {"INPUT0": np.array([1])}
PATIENT = Policy(timeout=PATIENCE)  # so that a mistake which is waited out fails as DEADLINE
_names = (f"spare{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def _kserves(launch):
    with launch(servers.KServe, "ab") as made:
        yield made


@pytest.fixture(scope="module")
def _torchserves(launch):
    with launch(TorchServe, "ab") as made:
        yield made


def failure_of(call, *args, **options):
    with pytest.raises(InferenceError) as raised:
        call(*args, **options)
    return raised.value


def test_pasted_urls_and_explanations(native, kserve, torchserve):
    v1 = native(f"http://{kserve.http_address}/v1/models/async:predict", "kserve-v1")
    assert v1.predict("async", {"instances": [1]}).json()["predictions"] == [1]
    assert v1.explain("async", {"instances": [2]}).json()["explanations"] == [2]
    assert native(f"http://{kserve.http_address}/v2/models/async/infer", "v2-http").infer("async", ONE)["OUTPUT0"] == 1
    client = native(f"http://{torchserve.http_address}/predictions/echo", "torchserve-http")
    assert "explained" not in client.predict("echo", {"echo": 1}).json()
    assert client.explain("echo", {"echo": 1}).json()["explained"]


def test_the_servers_take_query_parameters(native, kserve, torchserve):
    query = {"text": "a&b=é #1", "top": 3, "unset": None}
    client = native(torchserve.http_address, "torchserve-http")
    assert client.predict("echo", {"echo": 1}, query_params=query).json()["echo"] == 1
    assert native(kserve.http_address, "v2-http").infer("async", ONE, query_params=query)["OUTPUT0"] == 1
    assert native(kserve.http_address, "kserve-v1").predict("async", {"instances": []}, query_params=query).content


@pytest.mark.parametrize("protocol", ["torchserve-http", "torchserve-grpc"])
def test_files_and_text_fields(native, torchserve, tmp_path, protocol):
    client, image, document = (
        native(url([torchserve], protocol), protocol),
        tmp_path / 'a "cat".jpg',
        tmp_path / "a.json",
    )
    image.write_bytes(content := bytes(range(256)))
    document.write_text('{"echo": 7}')
    with image.open("rb") as opened:
        for data in (image, opened, content):
            got = client.predict("echo", {"data": data, "text": "a cat", "top": 3}).json()["echo"]
            assert got == {"data": content.decode("latin-1"), "text": "a cat", "top": "3"}
    for payload in (document, io.BytesIO(document.read_bytes()), io.StringIO(document.read_text())):
        assert client.predict("echo", payload).json()["echo"] == 7


def test_a_file_for_kserve(native, kserve, tmp_path):
    (path := tmp_path / "input.json").write_text('{"instances": [7]}')
    assert native(kserve.http_address, "kserve-v1").predict("async", path).json()["predictions"] == [7]


def test_an_async_token_function(native, kserve, launch):
    numbers = itertools.count()

    async def token():
        await asyncio.sleep(0)
        return {"authorization": f"Bearer {next(numbers)}"}

    if not native.is_async:
        with pytest.raises(TypeError, match="only AsyncClient can await"):
            native(kserve.http_address, "kserve-v1", headers=token)
        return
    client = native(kserve.http_address, "kserve-v1", headers=token)
    assert [client.explain("async", {"instances": []}).json()["authorization"] for _ in "ab"] == [
        "Bearer 0",
        "Bearer 1",
    ]
    with launch(TorchServe, "a", environment={"TOKEN_AUTH": "1", "NO_MODEL_API": "1"}) as guarded:
        [server] = servers.restore(guarded)

        async def key(kind="inference"):
            return {"authorization": f"Bearer {await asyncio.to_thread(server.key, kind)}"}

        async def management_key():
            return await key("management")

        for protocol in ("torchserve-http", "torchserve-grpc"):
            assert (
                native(url(guarded, protocol), protocol, headers=key).predict("echo", {"echo": 1}).json()["echo"] == 1
            )
        admin = native(url(guarded, MANAGEMENT), MANAGEMENT, headers=management_key)
        assert admin.list_models() == ["echo"]
        assert "--enable-model-api" in str(failure_of(admin.load_model, "other"))


@pytest.mark.parametrize("protocol", ["v2-http", "kserve-v1"])
def test_loading_and_unloading_on_kserve(native, kserves, protocol):
    name, client = next(_names), native(url(kserves, protocol), protocol, policy=PATIENT)
    singles = [native(each.http_address, "kserve-v1") for each in kserves]
    assert failure_of(client.unload_model, "async").reason is Reason.NOT_ALLOWED
    client.load_model(name)
    assert [name in each.list_models() for each in singles] == [True, True]
    singles[0].unload_model(name)
    assert client.list_models() == ["async", "blocking", name]
    client.unload_model(name)
    assert [each.list_models() for each in singles] == [["async", "blocking"]] * 2
    assert "does not exist" in failure_of(client.unload_model, name).message()
    assert failure_of(client.load_model, "absent").attempts[-1].kind == "first"


def test_a_model_that_someone_else_has_unloaded_everywhere_stays_unloaded(native, kserves):
    name, client = next(_names), native(url(kserves, "v2-http"), "v2-http", policy=PATIENT)
    client.load_model(name)
    for each in kserves:
        native(each.http_address, "kserve-v1").unload_model(name)
    assert failure_of(client.infer, name, ONE).reason is Reason.UNKNOWN_MODEL and name not in client.list_models()


def test_a_replica_that_has_lost_a_model_gets_it_again(native, kserves):
    name, client = next(_names), native(url(kserves, "v2-http"), "v2-http", policy=PATIENT)
    client.load_model(name)
    single = native(kserves[0].http_address, "kserve-v1")
    single.unload_model(name)
    wait_until(lambda: client.infer(name, ONE).replica == kserves[0].http_address, "it answers again")
    client.unload_model(name)


@pytest.mark.parametrize("protocol", ["v2-grpc", "v2-http"])
def test_loading_and_unloading_on_mlserver(native, mlserver, protocol):
    client = native(url([mlserver], protocol), protocol, policy=PATIENT)
    assert "has loaded 'async', 'blocking'" in str(failure_of(client.infer, "asnyc", ONE))
    client.unload_model("async")
    assert client.list_models() == ["blocking"]
    client.load_model("async")
    assert client.list_models() == ["async", "blocking"] and client.infer("async", ONE)["OUTPUT0"] == 1


def test_torchserves_management(native, torchserves):
    name, admin = next(_names), native(url(torchserves, MANAGEMENT), MANAGEMENT, policy=PATIENT)
    singles = [native(url([each], MANAGEMENT), MANAGEMENT) for each in torchserves]
    assert admin.is_ready() and admin.is_ready("echo") and not admin.is_ready(name)
    assert admin.metadata("echo")["modelVersion"] == admin.model_config("echo", version="1.0")["modelVersion"] == "1.0"
    assert "has loaded 'echo'" in str(failure_of(admin.metadata, name))
    singles[0].load_model(name, parameters={"url": "echo"})
    assert admin.list_models() == ["echo", name]
    admin.load_model(name, parameters={"url": "echo"})  # which the first has already
    for each in torchserves:
        assert native(each.http_address, "torchserve-http").predict(name, {"echo": 1}).json()["replica"] == each.name
    assert failure_of(admin.load_model, name, parameters={"url": "echo"}).status() == "409"
    for workers in (2, 0):
        admin.scale_workers(name, workers)
        assert [len(each.metadata(name)["workers"]) for each in singles] == [workers] * 2
    admin.unload_model(name)
    assert [each.list_models() for each in singles] == [["echo"]] * 2
    assert failure_of(admin.load_model, "echo", parameters={"url": "echo"}).status() == "409"
    assert failure_of(admin.unload_model, "echo").reason is Reason.NOT_ALLOWED, "a load that failed makes no owner"
    assert "protocol" not in str(failure_of(admin.scale_workers, "absent", 1))
    assert "absent.mar" in failure_of(admin.load_model, "absent").message()
    if not native.is_async:
        (token := CancelToken()).cancel()
        assert failure_of(admin.scale_workers, "echo", 0, cancel=token).reason is Reason.CANCELLED


def test_the_other_wire(native, kserve, torchserve):
    for server in (kserve, torchserve):
        for address, protocol, advised in (
            (f"http://{server.http_address}", "v2-grpc", "protocol='v2-http'"),
            (server.address, "v2-http", "protocol='v2-grpc'"),
        ):
            client = native(address, protocol, policy=PATIENT)
            for error in (
                failure_of(client.infer, "async", ONE),
                *map(failure_of, [client.list_models, client.is_ready]),
            ):
                assert error.reason is Reason.CALLER_ERROR and advised in str(error)


def test_the_other_servers_protocol(native, kserve, torchserve):
    error = failure_of(
        native(f"{kserve.http_address}/ml", "torchserve-http").predict, "async", b"", query_params={"key": "secret"}
    )
    assert "POST /ml/predictions/async, with protocol='torchserve-http'" in str(error) and "secret" not in str(error)
    assert "end the address sooner" in str(
        failure_of(native(f"{kserve.http_address}/v1", "kserve-v1").predict, "async", {})
    )
    assert "not use TLS" in str(failure_of(native(f"https://{kserve.http_address}", "kserve-v1").predict, "async", {}))
    assert "'torchserve-grpc'" in str(failure_of(native(torchserve.address).infer, "echo", ONE))
    assert "'v2-http'" in str(failure_of(native(kserve.address).list_models))
    with pytest.raises(NotImplementedError, match="over gRPC; use 'v2-http'"):
        native(kserve.address).load_model("spare")
    for protocol in ("v2-grpc", "v2-http"):
        assert "Only Triton" in str(failure_of(native(url([kserve], protocol), protocol).model_config, "async"))


def test_an_unknown_model_on_kserve(native, kserve):
    errors = [
        failure_of(native(kserve.http_address, "v2-http").infer, "asnyc", ONE),
        failure_of(native(kserve.http_address, "kserve-v1").predict, "asnyc", {"instances": []}),
    ]
    for error in errors:
        assert error.message() == "Model with name asnyc does not exist." and "loaded 'async', 'blocking'" in str(error)


def test_tritons_configurations_can_be_read_beside_kserves_messages(kserve):
    [messages] = kserve._installation.glob("venv/lib/*/site-packages/kserve/protocol/grpc/grpc_predict_v2_pb2.py")
    code = "import runpy, sys, resilient_infer._native.triton_config as c\n"
    code += "c._config_type(); runpy.run_path(sys.argv[1])"
    assert subprocess.run([sys.executable, "-c", code, messages]).returncode == 0
