"""Mistakes that are refused before anything is sent, and async functions for headers."""

import asyncio
import contextvars
import io
import re
from urllib.parse import parse_qs, urlsplit

import pytest

from resilient_infer import AsyncClient, Client, Failover, InferenceError, Policy, Reason

from .wire import raw_http, response

NOWHERE = "127.0.0.1:1"


@pytest.mark.parametrize(
    ("url", "protocol", "advised"),
    [
        ("http://h/v1/models/m:predict", "v2-grpc", "Client('http://h', protocol='kserve-v1').predict('m', ...)"),
        ("h:80/ml/v1/models/m:explain/", "v2-http", "Client('h:80/ml', protocol='kserve-v1').explain('m', ...)"),
        ("https://h/v2/models/m/infer", "kserve-v1", "Client('https://h', protocol='v2-http').infer('m', ...)"),
        ("h/v2/models/m/versions/2/infer", "v2-http", "protocol='v2-http').infer('m', ..., version='2')"),
        (
            " h:8080/predictions/my%20m\n",
            "v2-grpc",
            "Client('h:8080', protocol='torchserve-http').predict('my m', ...)",
        ),
        ("h/predictions/m/1.0?k=secret", "torchserve-http", "predict('m', ..., version='1.0', query_params=...)"),
        ("http://me:secret@h/predictions/m", "v2-grpc", "cannot hold a user name or password"),
    ],
)
def test_a_pasted_url_is_explained(url, protocol, advised):
    with pytest.raises(ValueError, match=re.escape(advised)) as raised:
        Client(url, protocol)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "protocol", "base_path"),
    [
        ("a:1/ml/predictions/m,b:1/ml/predictions/m", "torchserve-http", "/ml"),
        (["a:1/v2/models/m/infer", "b:1"], "v2-http", ""),
        ("a:1/v2/models/m/infer\r\nb:1/v2/models/m/infer\r\n", "v2-http", ""),
        ("file:///etc/a,b/predictions/m", "v2-grpc", ""),
        ("a:1/predictions/team/gateway", "torchserve-http", "/predictions/team/gateway"),
        (Failover("k8s://a.ml:http/v1/models/m:predict", "b:1/v1/models/m:predict"), "kserve-v1", ""),
        ("a:1/predictions/team", "v2-http", "/predictions/team"),
        ("http://predictions/m", "torchserve-http", "/m"),
    ],
)
def test_a_pasted_url_is_taken_for_its_server(url, protocol, base_path):
    with Client(url, protocol) as client:
        assert client._calls.codec.base_path == base_path


@pytest.mark.parametrize("kind", [Client, AsyncClient])
@pytest.mark.parametrize(
    ("name", "words"),
    [("timeout", "Policy(timeout=2), or timeout="), ("max_retries", "retried by default"), ("x", "argument 'x'")],
)
def test_a_setting_in_the_constructor(kind, name, words):
    with pytest.raises(TypeError, match=re.escape(words)):
        kind(NOWHERE, **{name: 2})


def used_up():
    file = io.BytesIO(b"1")
    file.read()
    return file


@pytest.mark.parametrize(
    ("protocol", "call", "kind", "words"),
    [
        ("torchserve-http", lambda c: c.list_models(), NotImplementedError, "'torchserve-management' on TorchServe's"),
        ("torchserve-grpc", lambda c: c.load_model("m"), NotImplementedError, "port 8081"),
        ("torchserve-management", lambda c: c.predict("m", b""), NotImplementedError, "'torchserve-http' on port 8080"),
        ("torchserve-management", lambda c: c.scale_workers("m", -1), ValueError, "min_workers must be at least 0"),
        ("torchserve-management", lambda c: c.scale_workers("m", 2, 1), ValueError, "max_workers must be at least 2"),
        ("torchserve-management", lambda c: c.scale_workers("m", "2"), TypeError, "must be a whole number"),
        ("torchserve-management", lambda c: c.unload_model("../m"), ValueError, "cannot be the name"),
        ("v2-http", lambda c: c.load_model(None), ValueError, "cannot be the name"),
        ("v2-http", lambda c: c.unload_model("m", version=1), NotImplementedError, "leave version= out"),
        ("v2-grpc", lambda c: c.predict("m", {}), NotImplementedError, "protocol='kserve-v1'"),
        ("v2-http", lambda c: c.infer("m", {"inputs": [{"name": "x"}]}), TypeError, "body of a V2 request"),
        ("v2-http", lambda c: c.explain("m", {}), NotImplementedError, "'kserve-v1'"),
        ("v2-grpc", lambda c: c.load_model("m", parameters={"a": 0.5}), TypeError, "a bool, an integer or a string"),
        ("v2-grpc", lambda c: c.infer("m", {}, query_params={"a": 1}), NotImplementedError, "no query_params"),
        ("kserve-v1", lambda c: c.predict("m", {}, query_params="a=1"), TypeError, "must map names to values"),
        ("kserve-v1", lambda c: c.predict("m", {}, query_params={"a": {}}), TypeError, "parameter 'a' must be"),
        ("kserve-v1", lambda c: c.predict("m", {"a": io.BytesIO()}), TypeError, "can be the whole payload"),
        ("torchserve-http", lambda c: c.predict("m", used_up()), ValueError, r"seek\(0\)"),
        ("torchserve-http", lambda c: c.predict("m", {}, headers=lambda: asyncio.sleep(0)), TypeError, "async def"),
    ],
)
def test_what_cannot_be_sent(native, protocol, call, kind, words):
    with pytest.raises(kind, match=words):
        call(native(NOWHERE, protocol))


def test_torchserves_route_is_still_a_prefix_for_another_model(native):
    with raw_http(lambda request: response()) as (address, requests):
        client = native(f"{address}/predictions/staging", "torchserve-http")
        for model in ("staging", "m"):
            client.predict(model, b"")
    assert [each.path for each in requests] == ["/predictions/staging", "/predictions/staging/predictions/m"]


def test_a_list_of_models_is_asked_for_only_once_the_call_has_failed_and_by_its_own_caller(native):
    def answer(request):
        if request.method == "POST":
            return response(404, b'{"error": "Model with name m does not exist."}')
        return response(200, b'{"models": ["secret"]}') if request.headers.get("user") == "owner" else response(403)

    with (
        raw_http(answer, pings=True) as (lacking, requests),
        raw_http(lambda request: response(200, b"{}")) as (other, _),
    ):
        client = native([lacking, other], "kserve-v1")
        assert [client.predict("m", {}, headers={"user": "any"}).replica for _ in range(4)] == [other] * 4
        assert [each.method for each in requests if each.headers.get("user")] == ["POST"]
        for user in ("owner", "stranger"):
            with pytest.raises(InferenceError) as raised:
                native(lacking, "kserve-v1").predict("m", {}, headers={"user": user})
            assert ("secret" in str(raised.value)) == (user == "owner")


def test_a_gateways_404_is_no_sign_that_a_model_is_unloaded(native):
    with (
        raw_http(lambda request: response()) as (one, _),
        raw_http(lambda request: response(404, b"no route")) as (other, _),
    ):
        client = native([one, other], "kserve-v1", policy=Policy(unload_any_model=True))
        with pytest.raises(InferenceError, match="no route"):
            client.unload_model("m")


def test_query_parameters_stay_text(native):
    query = {"text": "a&b=é #1", "top": [3, 0.5], "on": True, "unset": None, "of": Reason.CLOSED}
    with raw_http(lambda request: response(200, b"{}")) as (address, requests):
        for protocol in ("kserve-v1", "torchserve-http"):
            client = native(address, protocol)
            client.predict("m", {}, query_params=query)
            client.explain("m", {}, query_params=query)
            list(client.map("m", [{}], query_params=query))
        list(client.stream("m", {}, query_params=query))
    sent = [parse_qs(urlsplit(each.path).query) for each in requests if each.method == "POST"]
    assert sent == [{"text": ["a&b=é #1"], "top": ["3", "0.5"], "on": ["true"], "of": [Reason.CLOSED.value]}] * 7


def test_an_async_function_gives_each_attempt_the_headers_of_its_own_caller():
    user, refused = contextvars.ContextVar("user"), set()

    async def token():
        await asyncio.sleep(0)
        return {"authorization": user.get()}

    async def trace():
        await asyncio.sleep(0)
        return {"trace": str(len(refused))}

    def answer(request):
        if request.body == b"0" and not refused:
            refused.add(request.body)
            return response(429)
        return response(200, request.headers["authorization"].encode())

    async def call(client, name):
        user.set(name)
        assert (await client.predict("m", name, headers=trace)).content == name.encode()
        assert [each.content async for each in client.stream("m", name)] == [name.encode()]
        assert [each.content async for each in client.map("m", [name])] == [name.encode()]

    async def main(address):
        async with AsyncClient(address, "torchserve-http", headers=token) as client:
            await asyncio.gather(*(call(client, str(number)) for number in range(10)))

    with raw_http(answer) as (address, requests):
        asyncio.run(main(address))
    assert [each.headers.get("trace") for each in requests if each.body == b"0"][:2] == ["0", "1"]


def test_an_async_function_that_raises_or_hangs():
    async def raises():
        raise PermissionError("no token")

    async def hangs():
        await asyncio.Event().wait()

    async def main():
        async with AsyncClient(NOWHERE, "torchserve-http", policy=Policy(max_in_flight=1)) as client:
            with pytest.raises(PermissionError):
                await client.predict("m", {}, headers=raises)
            with pytest.raises(InferenceError) as raised:
                await client.predict("m", {}, headers=hangs, timeout=0.05)
            assert raised.value.reason is Reason.DEADLINE
            assert [each.in_flight for each in client.replicas()] == [0], "what was never sent holds no slot"

    asyncio.run(main())
