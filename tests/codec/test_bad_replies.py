"""Whatever a server sends, each client gives a clear error in bounded time and memory, and never a wrong array."""

import asyncio
import contextlib
import functools
import gzip
import json
import pickle
import re
import select
import time
import tracemalloc

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from resilient_infer import AsyncClient, Client, InferenceError, Policy, Reason
from resilient_infer._native import sessions
from resilient_infer._transport import http_socket
from resilient_infer._transport.http_terms import MAX_ERROR_BODY, HttpSettings
from resilient_infer.http import _common

from ..native.wire import CHUNKED, chunk, raw_grpc, raw_http, response
from ..support.clients import Clients

LIMIT = 4 << 20  # stands in for the real limit, which no test should fill
GRPC_LIMIT = [("grpc.max_receive_message_length", LIMIT)]
ONCE = Policy(idempotent=False)
PAGE = b"<!DOCTYPE html><html><body>Please sign in</body></html>"
OK = b"HTTP/1.1 200 OK\r\n"


@pytest.fixture(params=["drop-in", "drop-in.aio", "native", "native.aio"])
def infer(request, monkeypatch):
    """Gets the output Y from an address, over HTTP unless told otherwise."""
    monkeypatch.setattr(_common, "MAX_BODY", LIMIT)
    monkeypatch.setattr(sessions, "HttpSettings", functools.partial(HttpSettings, max_body=LIMIT))
    is_native, suffix = request.param.startswith("native"), ".aio" * request.param.endswith(".aio")

    def drop_in(address, wire, deadline):
        limit = {"max_response_size": LIMIT} if wire == "http" else {"channel_args": GRPC_LIMIT}
        with Clients(wire + suffix) as clients:
            return clients.infer(clients.new(address, deadline, policy=ONCE, **limit), "m", []).as_numpy("Y")

    def native(address, wire, deadline):
        options = {"protocol": f"v2-{wire}", "policy": ONCE, "channel_options": GRPC_LIMIT if wire == "grpc" else None}
        if not suffix:
            with Client(address, **options) as client:
                return client.infer("m", {}, timeout=deadline)["Y"]

        async def call():
            async with AsyncClient(address, **options) as client:
                return (await client.infer("m", {}, timeout=deadline))["Y"]

        return asyncio.run(call())

    return lambda address, wire="http", deadline=None: (native if is_native else drop_in)(address, wire, deadline)


@contextlib.contextmanager
def serving(script):
    """`script` is a list that holds how to answer an inference: bytes, or a function of the request."""

    def answer(request):
        if request.method == "GET":
            return response(200, b'{"name": "triton"}')
        if callable(script[0]):
            return script[0](request)
        request.send(script[0])
        return request.hang_up()

    with raw_http(answer) as (address, _):
        yield address


def error_from(infer, reply, **options):
    with serving([reply]) as address, pytest.raises(InferenceError) as caught:
        infer(address, **options)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    return caught.value


def tensor(raw, size=None, shift=0, **described):
    output = {"name": "Y", "datatype": "INT32", "shape": [2], **described}
    if "data" not in output:
        output["parameters"] = {"binary_data_size": len(raw) if size is None else size}
    head = json.dumps({"outputs": [output]}).encode() + b" "
    return response(200, head + raw, Inference_Header_Content_Length=len(head) + shift)


TWO = np.int32([1, 2]).tobytes()
LARGE = bytes(1 << 17)
BAD_OVER_HTTP = {
    "cut off": (tensor(TWO)[:-1], "complete"),
    "large and cut off": (tensor(LARGE, shape=[1 << 15])[:-1], "complete"),
    "not HTTP": (b"SSH-2.0-OpenSSH\r\n\r\n", "not HTTP|illegal status line"),
    "two lengths": (OK + b"Content-Length: 2\r\nContent-Length: 3\r\n\r\n{} ", "Content-Length"),
    "a negative length": (OK + b"Content-Length: -2\r\n\r\n{}", "Content-Length"),
    "a bad chunk": (CHUNKED + b"zz\r\n{}\r\n", "chunk"),
    "a web page": (response(200, PAGE, Content_Type="text/html"), "web page"),
    "an error page": (response(500, PAGE, Content_Type="text/html"), "Please sign in"),
    "no body": (response(200), "JSON"),
    "deep JSON": (response(200, b"[" * 100_000), "JSON"),
    "the JSON ends early": (tensor(TWO, shift=-1), "bytes"),
    "the JSON ends late": (tensor(TWO, shift=100), "are JSON"),
    "too few bytes": (tensor(TWO[:4], size=8), "bytes|lacks"),
    "a negative size": (tensor(TWO, size=-8), "binary_data_size|lacks"),
    "the wrong shape": (tensor(TWO, shape=[3]), "shape"),
    "an enormous shape": (tensor(TWO, shape=[1 << 62, 1 << 62]), "shape"),
    "an unknown datatype": (tensor(TWO, datatype="INT33"), "INT33"),
    "half a string": (tensor(b"\xff\xff\xff\xffab", datatype="BYTES", shape=[1]), "middle of a string"),
    "a fraction": (tensor(b"", data=[1, 2.5]), "INT32"),
    "corrupt gzip": (response(200, b"not gzip", Content_Encoding="gzip"), "gzip"),
    "short gzip": (response(200, gzip.compress(b'{"outputs": []}')[:-4], Content_Encoding="gzip"), "Incomplete gzip"),
    "a declared size beyond the limit": (OK + b"Content-Length: 999999999999\r\n\r\n", "larger than the limit"),
}


def test_bad_replies_over_http(infer):
    with serving([tensor(TWO)]) as address:
        assert infer(address).tolist() == [1, 2]
    for name, (reply, words) in BAD_OVER_HTTP.items():
        assert re.search(words, str(error_from(infer, reply))), name


def test_bad_replies_over_grpc(infer):
    def message(*raws, outputs=1, **described):
        output = {"name": "Y", "datatype": "INT32", "shape": [2], **described}
        others = [{**output, "name": f"Z{number}"} for number in range(1, outputs)]
        return service_pb2.ModelInferResponse(outputs=[output, *others], raw_output_contents=raws).SerializeToString()

    bad = [
        (PAGE, "deserializing|not a ModelInferResponse"),
        (message(LARGE, shape=[1 << 15])[:-1], "deserializing|not a ModelInferResponse"),
        (message(TWO[:7]), "7 bytes"),
        (message(LARGE), "shape"),
        (message(), "shape"),
        (message(TWO, outputs=2), "1 raw contents for 2 outputs"),
        (message(b"\x09\0\0\0ab", datatype="BYTES", shape=[1]), "middle of a string"),
        (message(bytes(2 * LIMIT)), "larger than max|too large"),
    ]
    replies = [message(TWO)]

    def answer(request, context):
        context.set_compression(grpc.Compression.Gzip)
        return replies[-1:]

    with raw_grpc(ModelInfer=answer) as address:
        assert infer(address, "grpc").tolist() == [1, 2]
        for reply, words in bad:
            replies.append(reply)
            with pytest.raises(InferenceError, match=words):
                infer(address, "grpc")


def endless(start, piece, pause=0.0):
    def answer(request):
        request.send(start)
        while not select.select([request.socket], [], [], pause)[0]:  # until the client leaves
            request.send(piece)

    return answer


@functools.cache
def bomb():
    return response(200, gzip.compress(bytes(LIMIT)) * 100, Content_Encoding="gzip")


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (endless(CHUNKED, chunk(LARGE)), "larger than the limit"),
        (endless(OK + b"\r\n", LARGE), "larger than the limit"),
        (endless(OK, b"Again: and again\r\n" * 1000), "longer than|too long"),
        (endless(b"", b"HTTP/1.1 100 Continue\r\n\r\n" * 1000), "longer than"),
        (endless(CHUNKED + b"0\r\nTrailer: ", b"x" * 1000), "longer than"),
        (endless(b"HTTP/1.1 500 -\r\n\r\n", b"x" * len(LARGE)), r"\[500\] xxx"),
        (lambda request: bomb(), "larger than the limit|exceeds max_response_size"),
    ],
    ids=["chunks", "until closed", "head", "interim replies", "trailer", "error page", "gzip"],
)
def test_a_reply_without_end_takes_bounded_memory(infer, reply, words):
    bomb()
    error_from(infer, response(400))  # whatever is loaded on first use
    tracemalloc.start()
    try:
        error = error_from(infer, reply)
        assert tracemalloc.get_traced_memory()[1] < 3 * LIMIT
    finally:
        tracemalloc.stop()
    assert re.search(words, str(error))
    assert len(error.debug_details() or "") <= MAX_ERROR_BODY


@pytest.mark.parametrize("start", [OK + b"Slow: ", OK + b"Content-Length: 99999\r\n\r\n"], ids=["head", "body"])
def test_a_dripping_reply_times_out(infer, start, monkeypatch):
    monkeypatch.setattr(http_socket, "WAITS_OF_GRACE", 1)
    error = error_from(infer, endless(start, b"x", pause=0.02), deadline=0.3)
    assert error.reason is Reason.DEADLINE


def test_network_timeout_limits_each_wait_and_not_the_reply():
    def in_steps(request):
        whole = tensor(TWO)
        for start in range(0, len(whole), 16):
            request.send(whole[start : start + 16])
            time.sleep(0.1)

    with serving([in_steps]) as address, Clients("http") as clients:
        assert clients.new(address, network_timeout=1.0).infer("m", []).as_numpy("Y").tolist() == [1, 2]


def test_a_web_page_is_no_sign_that_a_model_was_loaded(http_clients):
    with raw_http(lambda _: response(200, PAGE)) as (address, _), pytest.raises(InferenceError, match="web page"):
        http_clients.new(address).load_model("m")


def test_what_follows_a_reply_is_never_taken_for_the_next(http_clients):
    replies = [tensor(TWO), tensor(TWO) + tensor(np.int32([8, 9]).tobytes())]
    with serving([lambda _: replies.pop()]) as address:
        assert http_clients.new(address).infer("m", []).as_numpy("Y").tolist() == [1, 2]
    assert not replies
