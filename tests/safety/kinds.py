"""Every kind of client behind one call, `echo`, which is a coroutine for those of asyncio."""

import importlib
import itertools
import os

import numpy as np

import resilient_infer

SYNC = ["grpc", "http", "Client v2-grpc", "Client v2-http"]
ASYNC = ["grpc.aio", "http.aio", "AsyncClient v2-grpc", "AsyncClient v2-http"]
SYNC_HTTP = [kind for kind in SYNC if "http" in kind]

_numbers = itertools.count(1)


def url(kind, replicas):
    return ",".join(each.http_address if "http" in kind else each.address for each in replicas)


def new(kind, url, **options):
    name, _, protocol = kind.partition(" ")
    if protocol:
        return getattr(resilient_infer, name)(url, protocol, **options)
    return importlib.import_module(f"resilient_infer.{kind}").InferenceServerClient(url, **options)


def is_native(client):
    return not hasattr(client, "register_plugin")


def request(client, size=2):
    """An array that no other call of any process sends, and the inputs that carry it."""
    sent = np.tile(np.array([os.getpid(), next(_numbers)], np.int64), size // 2 + 1)[:size]
    if is_native(client):
        return sent, {"X": sent}
    module = importlib.import_module("tritonclient.http" if hasattr(client, "_post") else "tritonclient.grpc")
    tensor = module.InferInput("X", [size], "INT64")
    tensor.set_data_from_numpy(sent)
    return sent, [tensor]


def check(result, sent):
    got = result.as_numpy("X") if hasattr(result, "as_numpy") else result["X"]
    assert np.array_equal(got, sent), f"wrong answer: {got[:2]} for {sent[:2]}"


def echo(client, model="echo", size=2, **options):
    sent, inputs = request(client, size)
    result = client.infer(model, inputs, **options)

    async def later():
        check(await result, sent)

    return later() if hasattr(result, "__await__") else check(result, sent)
