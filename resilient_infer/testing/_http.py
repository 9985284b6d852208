"""Serves a fake process over Triton's HTTP protocol, and passes on the requests that are OpenAI's."""

from __future__ import annotations

import asyncio
import contextlib
import gzip
import json
import re
import socket
import zlib
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import numpy as np
from tritonclient import utils

from .._threads import elastic_pool
from . import _openai
from ._port import Handler
from ._server import Job, Process, Refusal, decode_tensor, encode_tensor

_STATUSES = {"NOT_FOUND": 404, "INVALID_ARGUMENT": 400, "UNAVAILABLE": 503}
_MODEL = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(|/ready|/config|/infer)")


class _Request(NamedTuple):
    path: str
    headers: dict[str, str]
    body: bytes


class _Response(NamedTuple):
    status: int
    document: object = None
    tensors: bytes | None = None


def serve(process: Process) -> Handler:
    return partial(_serve, process)


async def _serve(process: Process, client: socket.socket, thawed: asyncio.Event) -> None:
    loop, received = asyncio.get_running_loop(), bytearray()
    await thawed.wait()
    if process.draining:
        return
    while (request := await _read(client, received)) is not None:
        await thawed.wait()
        if process.language_models.names and request.path in _openai.PATHS:
            await _openai.Exchange(process, client, thawed).serve(request.path, request.body)
            continue
        answered: Future[_Response] = Future()
        answered.set_running_or_notify_cancel()
        elastic_pool.run(partial(_answer_into, answered, process, request))
        response = await asyncio.wrap_future(answered)
        await thawed.wait()
        await loop.sock_sendall(client, _encode(response))


async def _read(client: socket.socket, received: bytearray) -> _Request | None:
    async def more() -> bool:
        data = await asyncio.get_running_loop().sock_recv(client, 1 << 18)
        received.extend(data)
        return bool(data)

    while (end := received.find(b"\r\n\r\n")) < 0:
        if not await more():
            return None
    first, *lines = received[:end].decode("latin-1").split("\r\n")
    if not first.endswith(("HTTP/1.0", "HTTP/1.1")):  # a gRPC client, say
        return None
    headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    total = end + 4 + int(headers.get("content-length", 0))
    while len(received) < total:
        if not await more():
            return None
    body = bytes(received[end + 4 : total])
    del received[:total]
    return _Request(urlsplit(first.split()[1]).path, headers, body)


def _encode(response: _Response) -> bytes:
    document = b"" if response.document is None else json.dumps(response.document).encode()
    body = document + (response.tensors or b"")
    head = f"HTTP/1.1 {response.status} -\r\nContent-Length: {len(body)}\r\n"
    if response.tensors is not None:
        head += f"Inference-Header-Content-Length: {len(document)}\r\n"
    return head.encode() + b"\r\n" + body


def _answer_into(answered: Future[_Response], process: Process, request: _Request) -> None:
    try:
        response = _answer(process, request)
    except Refusal as refusal:
        response = _Response(_STATUSES.get(refusal.status, 500), {"error": refusal.message})
    except Exception as error:
        response = _Response(400, {"error": f"failed to parse the request: {error!r}"})
    with contextlib.suppress(RuntimeError):  # the fleet has been closed
        answered.set_result(response)


def _answer(process: Process, request: _Request) -> _Response:
    if request.path in ("/v2/health/live", "/v2/health/ready"):
        return _Response(200)
    if request.path == "/v2":
        return _Response(200, {"name": "triton", "version": process.version, "extensions": []})
    match = _MODEL.fullmatch(request.path)
    if match is None:
        raise Refusal("NOT_FOUND", "Not Found")
    name, version, action = unquote(match[1]), match[2] or "", match[3]
    if action == "/ready":
        return (
            _Response(200) if process.has_model(name, version) else _Response(400, {"error": "Model version not ready"})
        )
    metadata = process.describe(name, version, over_http=True)
    if action == "/infer":
        return _infer(process, name, version, request)
    return _Response(200, {"name": name, "backend": "python"} if action else metadata)


def _infer(process: Process, name: str, version: str, request: _Request) -> _Response:
    body = request.body
    if encoding := request.headers.get("content-encoding"):
        body = gzip.decompress(body) if encoding == "gzip" else zlib.decompress(body)
    offset = int(request.headers.get("inference-header-content-length", len(body)))
    document, inputs = json.loads(body[:offset]), {}
    for tensor in document["inputs"]:
        size = tensor.get("parameters", {}).get("binary_data_size")
        if size is None:
            data = [item.encode() if isinstance(item, str) else item for item in tensor["data"]]
            array = np.array(data, utils.triton_to_np_dtype(tensor["datatype"])).reshape(tensor["shape"])
        else:
            array = decode_tensor(tensor["datatype"], tensor["shape"], body[offset : offset + size])
            offset += size
        inputs[tensor["name"]] = array
    binary = {each["name"]: each.get("parameters", {}).get("binary_data") for each in document.get("outputs", ())}
    outputs = process.infer(Job(name, version, document.get("id", ""), inputs, list(binary)), None)
    described, raws = [], []
    for output, array in outputs.items():
        datatype, raw = encode_tensor(array)
        tensor = {"name": output, "datatype": datatype, "shape": array.shape}
        if binary.get(output, document.get("parameters", {}).get("binary_data_output")):
            raws.append(raw)
            described.append(tensor | {"parameters": {"binary_data_size": len(raw)}})
        else:
            data = [item.decode() if isinstance(item, bytes) else item for item in array.ravel().tolist()]
            described.append(tensor | {"data": data})
    answer: dict[str, Any] = {"model_name": name, "model_version": "1", "outputs": described}
    if "id" in document:
        answer["id"] = document["id"]
    return _Response(200, answer, b"".join(raws) if raws else None)
