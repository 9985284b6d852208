"""Arguments, errors, cancellation and leaks."""

import asyncio
import gc
import inspect
import os
import pickle
import ssl
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from resilient_infer import AsyncClient, CancelToken, Client, InferenceError, Policy, Reason, Tls
from resilient_infer._runtime import registry

from ..support.native_clients import assert_no_other_task
from ..support.waiting import PATIENCE, all_leftovers, open_connections, wait_until
from .wire import raw_http, refusing, response

X = {"X": np.int64([7])}


@pytest.fixture(params=["v2-grpc", "v2-http"])
def target(request, fleet):
    return fleet.url if request.param == "v2-grpc" else fleet.http_url, request.param


def executions(fleet):
    return sum(replica.executions for replica in fleet)


def run_python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def test_importing_the_package_does_not_import_the_native_client():
    assert run_python("import sys, resilient_infer; print({'grpc', 'httpx'} & set(sys.modules))") == "set()"


def test_it_needs_neither_the_http_extra_nor_tritons_messages(fleet):
    code = f"""
import asyncio, sys
sys.modules.update(dict.fromkeys(["aiohttp", "gevent", "geventhttpclient", "tritonclient.grpc", "tritonclient.http"]))
from resilient_infer import AsyncClient, Client
for target in [({fleet.url!r}, "v2-grpc"), ({fleet.http_url!r}, "v2-http")]:
    print(Client(*target).infer("echo", {{"X": [1]}})["X"], asyncio.run(AsyncClient(*target).is_ready()), end=" ")
"""
    assert run_python(code) == "[1] True [1] True"


def test_the_two_clients_differ_only_in_cancel():
    public = [name for name in dir(Client) if not name.startswith("_")]
    calling = {"infer", "predict", "explain", "stream", "map", "is_ready", "metadata", "replicas", "close"}
    assert {*public} == calling | {"list_models", "load_model", "unload_model", "model_config", "scale_workers"}
    for name in public:
        ours, theirs = (dict(inspect.signature(getattr(kind, name)).parameters) for kind in (Client, AsyncClient))
        ours.pop("cancel", None)
        if name == "map":  # which on asyncio takes an async iterator too
            ours["requests"] = ours["requests"].replace(annotation="Iterable[Any] | AsyncIterable[Any]")
        assert ours == theirs


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"protocol": "grpc"}, ValueError, "protocol must be one of 'v2-grpc'"),
        ({"policy": {}}, TypeError, "policy must be"),
        ({"headers": ["a"]}, TypeError, "headers must be a mapping"),
        ({"headers": {"a b": "c"}}, ValueError, "not the name of a header"),
        ({"headers": {"a": 1}}, TypeError, "must have a string"),
        ({"headers": {"a": "secret\n"}}, ValueError, "of one line"),
        ({"replica_keys": "secret"}, TypeError, "replica_keys must be"),
        ({"http2": True}, ValueError, "are for HTTP"),
        ({"channel_options": {"a": 1.5}}, TypeError, "channel option 'a'"),
        ({"channel_options": ["a"]}, TypeError, "list of pairs"),
        ({"tls": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}, TypeError, "over gRPC, tls must be"),
        ({"tls": Tls(ca="missing.pem")}, FileNotFoundError, "missing.pem"),
        ({"protocol": "v2-http", "tls": Tls(ca="missing.pem")}, FileNotFoundError, "missing.pem"),
        ({"protocol": "v2-http", "tls": "yes"}, TypeError, "over HTTP, tls must be"),
        ({"protocol": "v2-http", "channel_options": {"a": 1}}, ValueError, "are for gRPC"),
        ({"protocol": "v2-http", "auth": "secret"}, TypeError, "auth must be"),
        ({"protocol": "v2-http", "proxy": "ftp://127.0.0.1"}, ValueError, "proxy"),
    ],
)
def test_a_bad_setting_is_refused_by_the_constructor(options, error, words):
    with pytest.raises(error, match=words) as caught:
        Client("127.0.0.1:1", **options)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"model": None}, ValueError, "cannot be the name of a model"),
        ({"model": 3}, TypeError, "model must be a name"),
        ({"inputs": [np.ones(1)]}, TypeError, "inputs must map names to arrays"),
        ({"inputs": {0: [1]}}, TypeError, "name of an input"),
        ({"inputs": {"X": np.ones(1, complex)}}, TypeError, "'X' has dtype complex128"),
        ({"inputs": {"X": [1, "a"]}}, TypeError, "'X' must hold numbers, or strings"),
        ({"inputs": {"X": None}}, TypeError, "has a NoneType"),
        ({"inputs": {"X": [[1], [1, 2]]}}, ValueError, "'X' is not an array"),
        ({"outputs": "Y"}, TypeError, "outputs must be a list"),
        ({"parameters": [1]}, TypeError, "parameters must map"),
        ({"parameters": {"a": object()}}, TypeError, "object"),
        ({"parameters": {"sequence_id": 1}}, ValueError, "pass sequence_id="),
        ({"version": "1/../2"}, ValueError, "not a version"),
        ({"version": 1.0}, TypeError, "version must be"),
        ({"timeout": "1"}, TypeError, "timeout must be"),
        ({"idempotent": "no"}, TypeError, "idempotent must be"),
        ({"request_id": 1}, TypeError, "request_id must be"),
        ({"sequence_start": True}, ValueError, "need a sequence_id"),
        ({"sequence_id": 0}, ValueError, "positive integer"),
        ({"sequence_id": 1.5}, TypeError, "sequence_id must be"),
        ({"cancel": True}, TypeError, "CancelToken"),
    ],
)
@pytest.mark.parametrize("protocol", ["v2-grpc", "v2-http"])
def test_a_bad_argument_is_refused_before_anything_is_sent(protocol, arguments, error, words):
    with refusing() as address, Client(address, protocol) as client, pytest.raises(error, match=words):
        client.infer(**{"model": "m", "inputs": X} | arguments)
    assert not open_connections()


@pytest.mark.parametrize(
    ("protocol", "method", "options", "advice"),
    [
        ("v2-grpc", "predict", {}, "use infer"),
        ("v2-http", "stream", {"outputs": ["Y"]}, "put them in the payload"),
        ("v2-http", "predict", {"sequence_id": 1}, "use infer"),
        ("kserve-v1", "infer", {}, "use predict"),
        ("kserve-v1", "stream", {}, "use predict"),
        ("kserve-v1", "predict", {"sequence_id": 1}, "no sequences"),
        ("torchserve-http", "infer", {}, "use predict"),
        ("torchserve-http", "metadata", {}, "'v2-grpc'"),
        ("torchserve-grpc", "predict", {"sequence_id": 1}, "use 'torchserve-http'"),
        ("torchserve-grpc", "is_ready", {}, "ask about the server"),
    ],
)
def test_what_a_protocol_lacks_is_refused_at_once(native, protocol, method, options, advice):
    arguments = ("m",) if method in ("metadata", "is_ready") else ("m", X)
    with refusing() as address, pytest.raises(NotImplementedError, match=f"{protocol}.*{advice}"):
        getattr(native(address, protocol), method)(*arguments, **options)


def test_what_torchserve_is_sent(native):
    with raw_http(lambda _: response(200, b"\xff")) as (address, requests):
        client = native(f"http://{address}/base", "torchserve-http")
        assert client.predict("a b", b"\0", version="2.0", sequence_id=7, sequence_start=True).content == b"\xff"
        client.predict("m", [np.float32(1)], headers={"Content-Type": "x/y"})
        with pytest.raises(ValueError, match="pass sequence_id="):
            client.predict("m", b"", headers={"ts_request_sequence_id": "7"})
        for name in ("../models", "..", "m\0other"):
            with pytest.raises(ValueError, match="cannot be the name"):
                client.predict(name, b"")
    first, second = requests
    assert (first.path, first.body, second.body) == ("/base/predictions/a%20b/2.0", b"\0", b"[1.0]")
    sequence = {name: value for name, value in first.headers.items() if name.startswith("ts_")}
    assert sequence == {"ts_request_sequence_id": "7", "ts_request_sequence_start": "true"}
    assert [request.headers["content-type"] for request in requests] == ["application/octet-stream", "x/y"]


@pytest.mark.parametrize("fault", ["crash", "drain", "freeze"])
def test_no_call_fails_when_a_replica_does(native, fleet, target, fault):
    client = native(*target)
    for number in range(40):
        if number == 20:
            getattr(fleet[0], fault)()
        assert client.infer("echo", {"X": [number]}, timeout=PATIENCE)["X"].tolist() == [number]
    fleet[0].crash()  # which ends any attempt that was left to run there


@pytest.mark.parametrize(("policy", "idempotent", "runs"), [(True, None, 2), (True, False, 1), (False, True, 2)])
def test_idempotent_overrides_the_policy_and_errors_pickle(native, fleet, target, policy, idempotent, runs):
    for replica in fleet:
        replica.fail("model error")
    with pytest.raises(InferenceError) as caught:
        native(*target, policy=Policy(idempotent=policy)).infer("echo", X, idempotent=idempotent)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.reason, copy.attempts) == (str(caught.value), caught.value.reason, caught.value.attempts)
    assert copy.status() in ("StatusCode.INTERNAL", "500")
    assert len(copy.attempts) == executions(fleet) == runs


@pytest.mark.parametrize("protocol", ["v2-grpc", "v2-http", "kserve-v1", "torchserve-grpc", "torchserve-http"])
def test_a_server_that_is_down_is_not_ready_and_calls_say_why(native, protocol):
    with refusing() as address:
        client = native(address, protocol, policy=Policy(max_wait=0))
        assert client.is_ready() is False
        with pytest.raises(InferenceError, match=r"refused|Connect call failed") as caught:
            (client.infer if protocol.startswith("v2") else client.predict)("m", X)
    assert pickle.loads(pickle.dumps(caught.value)).reason is Reason.OUTAGE


def test_the_deadline_holds_against_a_reply_that_trickles(native):
    def trickle(request):
        request.send(b"HTTP/1.1 200 OK\r\nContent-Length: 100000\r\n\r\n")
        while True:
            request.send(b"x")
            time.sleep(0.01)

    with raw_http(trickle) as (address, _), pytest.raises(InferenceError) as caught:
        native(address, "kserve-v1").predict("m", {}, timeout=0.2)
    assert caught.value.reason is Reason.DEADLINE


@pytest.mark.parametrize("reason", [Reason.CANCELLED, Reason.CLOSED])
def test_another_thread_can_end_a_call(fleet, target, reason):
    token = CancelToken() if reason is Reason.CANCELLED else None
    for replica in fleet:
        replica.slow(PATIENCE)
    with Client(*target) as client, ThreadPoolExecutor() as pool:
        call = pool.submit(client.infer, "echo", X, cancel=token)
        wait_until(lambda: executions(fleet), "it runs")
        (token.cancel if token else client.close)()
        assert call.exception().reason is reason
        with pytest.raises(InferenceError) as later:
            client.infer("echo", X, cancel=token)
    assert (later.value.reason, executions(fleet), all_leftovers()) == (reason, 1, [])


def test_a_cancelled_task_leaves_nothing(fleet, target):
    async def main():
        async with AsyncClient(*target) as client:
            task = asyncio.create_task(client.infer("echo", X))
            await asyncio.to_thread(wait_until, lambda: executions(fleet), "it runs")
            task.cancel()
            await asyncio.wait([task])
            assert (task.cancelled(), all_leftovers()) == (True, [])
            await assert_no_other_task()

    for replica in fleet:
        replica.slow(PATIENCE)
    asyncio.run(main())


def test_an_array_that_changes_during_the_call_does_not_change_the_request(fleet, target):
    async def main():
        async with AsyncClient(*target) as client:
            task = asyncio.create_task(client.infer("echo", {"X": (array := np.int64([1]))}))
            await asyncio.sleep(0)
            array[0] = 2
            return await task

    assert asyncio.run(main())["X"].tolist() == [1]


def test_one_asyncio_client_serves_successive_loops(target):
    client = AsyncClient(*target)
    assert [asyncio.run(client.infer("echo", X))["X"].item() for _ in range(2)] == [7, 7]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_a_client_for_each_request_shares_sockets_and_is_freed(fleet):
    def call():
        with Client(fleet.http_url, "v2-http") as client:
            client.infer("echo", X)
        return weakref.ref(client)

    call()
    before = len(os.listdir("/proc/self/fd"))
    clients = [call() for _ in range(100)]
    assert len(os.listdir("/proc/self/fd")) < before + 30
    gc.collect()
    assert (len(registry.current.runtimes()), any(client() for client in clients)) == (1, False)


def test_numbers_from_numpy_serve_as_versions(target):
    with Client(*target) as client:
        assert client.infer("echo", X, version=np.int64(1))["X"] == 7


def test_to_torchserve_a_number_and_its_digits_are_one_sequence(native):
    with raw_http(lambda _: response(200, b"a")) as (one, _), raw_http(lambda _: response(200, b"b")) as (other, _):
        client = native([one, other], "torchserve-http")
        for number in range(1, 17):
            first = client.predict("m", b"", sequence_id=number, sequence_start=True)
            assert client.predict("m", b"", sequence_id=str(number), sequence_end=True) == first


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"headers": {"TS_Request_Sequence_Id": "b"}}, "pass sequence_id= in place"),
        ({"headers": {"ts_request_sequence_id": "b"}, "sequence_id": "a"}, "pass sequence_id= in place"),
        ({"headers": {"ts_request_sequence_start": "true"}, "sequence_id": "a"}, "pass sequence_start= in place"),
        ({"headers": {"ts_request_sequence_end": "true"}, "sequence_id": "a"}, "pass sequence_end= in place"),
        ({"sequence_id": "a "}, "begin or end with a space"),
    ],
)
def test_torchserve_is_told_of_no_other_sequence_than_the_one_that_is_pinned(options, words):
    with raw_http(lambda _: response()) as (address, requests), Client(address, "torchserve-http") as client:
        with pytest.raises(ValueError, match=words):
            client.predict("m", b"", **options)
        assert not requests


@pytest.mark.parametrize("protocol", ["v2-http", "kserve-v1", "torchserve-http"])
def test_a_grpc_port_that_is_used_as_http_is_named(native, fleet, protocol):
    client = native(fleet[0].address, protocol, policy=Policy(max_wait=0))
    with pytest.raises(InferenceError, match="is this the server's HTTP port"):
        (client.infer if protocol == "v2-http" else client.predict)("echo", X)


@pytest.mark.parametrize("protocol", ["v2-http", "kserve-v1", "torchserve-http"])
def test_a_sign_in_page_passes_for_neither_readiness_nor_json(native, protocol):
    page = b"<!DOCTYPE html><title>Sign in</title>"
    with raw_http(lambda _: response(200, page), pings=True) as (address, _):
        client = native(address, protocol)
        with pytest.raises(InferenceError, match="it is a web page"):
            client.is_ready("m")
        if protocol == "torchserve-http":
            assert client.predict("m", {}).content == page
        else:
            with pytest.raises(InferenceError, match="it is a web page"):
                client.predict("m", {})
