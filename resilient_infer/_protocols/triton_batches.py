"""A Triton inference as a batch of rows: its parts, the model's limit on them, and one reply made of theirs.

This works on encoded requests and replies, so that it serves every client of either wire.
"""

from __future__ import annotations

import contextlib
import json
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from google.protobuf.message import DecodeError

from .._codec import rows, wire_format
from .._codec.errors import Malformed
from .._codec.inflate import ENCODINGS
from .._codec.rows import Rows, Unsplittable
from .._codec.tensors import Description
from .._codec.v2_grpc import RAW_INPUTS, RAW_OUTPUTS, request_parts
from .._codec.v2_http import binary_offsets, split_body
from .._core.terms import CallSpec
from .._transport.base import Headers, Reply
from .._transport.grpc import GrpcMessage
from .._transport.http_terms import JSON_LENGTH, HttpMessage
from . import http_status, messages, triton_streams
from .base import header
from .triton import TOO_MANY_ROWS

_MALFORMED = (Malformed, DecodeError, ValueError, LookupError, TypeError, AttributeError, RecursionError, zlib.error)
_OF_A_BODY = ("content-type", "content-encoding", "content-length", JSON_LENGTH)


class Batch(ABC):
    inputs: Sequence[Description]
    replaced_headers: Sequence[str] = ()  # the caller's own, which hold for the whole request alone

    @abstractmethod
    def config_request(self, spec: CallSpec) -> Any: ...

    @abstractmethod
    def part(self, taken: range) -> tuple[Any, Headers]:
        """A message, and the headers that describe it. Raises `Unsplittable`."""

    @abstractmethod
    def error(self, message: str) -> Reply:
        """In the form of the server's answer to a batch that is too large."""

    @abstractmethod
    def _max_batch_size(self, config: Reply) -> int: ...

    @abstractmethod
    def _join(self, replies: Sequence[Reply], counts: Sequence[int]) -> Reply: ...

    def limit_in_config(self, config: Reply) -> int:
        """0 for a model that takes no batches, and for a reply that is no configuration."""
        with contextlib.suppress(*_MALFORMED):
            return max(0, self._max_batch_size(config))
        return 0

    def join(self, replies: Sequence[Reply], counts: Sequence[int]) -> Reply:
        """`counts` has the rows that each part was sent. Raises `Unsplittable`."""
        try:
            return self._join(replies, counts)
        except _MALFORMED:
            raise Unsplittable("the reply to a part is malformed") from None


def batch_of(message: object) -> Batch | None:
    """None for anything but a V2 inference. One that is malformed is left for the server to judge."""
    with contextlib.suppress(*_MALFORMED):
        if isinstance(message, GrpcMessage) and message.method == messages.V2_SERVICE + "ModelInfer":
            return _GrpcBatch(message)
        if isinstance(message, HttpMessage) and message.inference_headers is not None:
            return _HttpBatch(message, {name.lower(): value for name, value in message.inference_headers})
    return None


def limit_in_refusal(reply: object, model: str) -> int:
    """0 unless the reply is Triton's refusal of too many rows for this model."""
    if not isinstance(reply, Reply) or reply.status not in ("INVALID_ARGUMENT", "400"):
        return 0
    refusal = TOO_MANY_ROWS.match(http_status.server_words(reply) or reply.message)
    return int(refusal[2]) if refusal and refusal[3] == model else 0


class _GrpcBatch(Batch):
    def __init__(self, message: GrpcMessage) -> None:
        self._message = message
        self._head, self._raws = wire_format.split_off(message.body, RAW_INPUTS)
        self.inputs = _described(messages.ModelInferRequest.FromString(self._head).inputs)

    def config_request(self, spec: CallSpec) -> GrpcMessage:
        return replace(triton_streams.config_request(spec.model, spec.version), credentials=self._message.credentials)

    def part(self, taken: range) -> tuple[GrpcMessage, Headers]:
        request, whole, contents = messages.ModelInferRequest.FromString(self._head), self._message, self._contents
        for tensor in request.inputs:
            tensor.shape[0] = len(taken)
        body = b"".join(request_parts(request.SerializeToString(), [each.take(taken) for each in contents]))
        return GrpcMessage(whole.method, body, whole.compression, whole.credentials, whole.wants_metadata), ()

    @cached_property
    def _contents(self) -> list[Rows]:
        if len(self._raws) != len(self.inputs):
            raise Unsplittable("an input has no raw contents")
        return list(map(Rows, self.inputs, self._raws))

    def error(self, message: str) -> Reply:
        return Reply("INVALID_ARGUMENT", message=message)

    def _max_batch_size(self, config: Reply) -> int:
        return int(messages.ConfigExcerptResponse.FromString(config.body).config.max_batch_size)

    def _join(self, replies: Sequence[Reply], counts: Sequence[int]) -> Reply:
        heads, raws = zip(*(wire_format.split_off(each.body, RAW_OUTPUTS) for each in replies), strict=True)
        responses = list(map(messages.ModelInferResponse.FromString, heads))
        rows.require_one_version([each.model_version for each in responses])
        shapes = rows.joined_shapes([_described(each.outputs) for each in responses], counts)
        pieces: dict[str, list[memoryview]] = {name: [] for name in shapes}
        for response, contents in zip(responses, raws, strict=True):
            for output, raw in zip(response.outputs, contents, strict=True):
                pieces[output.name].append(raw)
        for output in responses[0].outputs:
            output.shape[:] = shapes[output.name]
        body = [responses[0].SerializeToString()]
        for each in pieces.values():
            body += (wire_format.field_head(RAW_OUTPUTS, sum(map(len, each))), *each)
        return replace(replies[0], body=b"".join(body))


def _described(tensors: Sequence[Any]) -> list[Description]:
    return [(each.name, each.datatype, tuple(each.shape)) for each in tensors]


class _HttpBatch(Batch):
    # A compressed reply would have to be inflated here, where the caller's limit on its size is not known.
    replaced_headers = (*_OF_A_BODY, "accept-encoding")

    def __init__(self, message: HttpMessage, headers: dict[str, Any]) -> None:
        self._message, self._encoding, body = message, headers.get("content-encoding"), message.body or b""
        if self._encoding is not None:
            body = zlib.decompress(body, ENCODINGS[self._encoding])
        document, self._binary = split_body(body, headers.get(JSON_LENGTH))
        self._document = json.loads(document)
        self._kept = [(name, headers[name]) for name in ("content-type", "content-encoding") if name in headers]
        self.inputs = _listed(self._document["inputs"])

    def config_request(self, spec: CallSpec) -> HttpMessage:
        path, mark, query = self._message.path.partition("?")
        return HttpMessage("GET", f"{path.removesuffix('infer')}config{mark}{query}")

    def part(self, taken: range) -> tuple[HttpMessage, Headers]:
        inputs, raws = [], []
        for tensor, contents in zip(self._document["inputs"], self._contents, strict=True):
            inputs.append(_with_contents(tensor, [len(taken), *tensor["shape"][1:]], piece := contents.take(taken)))
            raws += [] if isinstance(piece, list) else [piece]
        head = json.dumps({**self._document, "inputs": inputs}).encode()
        body = b"".join([head, *raws])
        if self._encoding is not None:
            deflater = zlib.compressobj(wbits=ENCODINGS[self._encoding])
            body = deflater.compress(body) + deflater.flush()
        return HttpMessage("POST", self._message.path, body), (*self._kept, (JSON_LENGTH, str(len(head))))

    @cached_property
    def _contents(self) -> list[Rows]:
        binary = memoryview(b"".join(attached)) if (attached := self._message.attachments) else self._binary
        try:
            contents = _contents_of(self._document["inputs"], binary)
        except _MALFORMED:
            raise Unsplittable("an input has no data, or not as much as it says") from None
        return [Rows(each, contents[each[0]]) for each in self.inputs]

    def error(self, message: str) -> Reply:
        return Reply("400", json.dumps({"error": message}).encode())

    def _max_batch_size(self, config: Reply) -> int:
        return int(http_status.json_object(config)["max_batch_size"])

    def _join(self, replies: Sequence[Reply], counts: Sequence[int]) -> Reply:
        texts, binaries = zip(*(split_body(each.body, header(each, JSON_LENGTH)) for each in replies), strict=True)
        documents = list(map(json.loads, texts))
        rows.require_one_version([each.get("model_version") for each in documents])
        shapes = rows.joined_shapes([_listed(each["outputs"]) for each in documents], counts)
        parts = [_contents_of(each["outputs"], binary) for each, binary in zip(documents, binaries, strict=True)]
        outputs, raws = [], []
        for tensor in documents[0]["outputs"]:
            pieces = [part[tensor["name"]] for part in parts]
            whole: Any = b"".join(pieces) if isinstance(pieces[0], memoryview) else _chained(pieces)
            outputs.append(_with_contents(tensor, shapes[tensor["name"]], whole))
            raws += [] if isinstance(whole, list) else [whole]
        head = json.dumps({**documents[0], "outputs": outputs}).encode()
        kept = [each for each in replies[0].headers if each[0].lower() not in _OF_A_BODY]
        return Reply("OK", b"".join([head, *raws]), headers=(*kept, (JSON_LENGTH, str(len(head)))))


def _listed(tensors: Sequence[dict[str, Any]]) -> list[Description]:
    return [(each["name"], each["datatype"], tuple(map(int, each["shape"]))) for each in tensors]


def _contents_of(tensors: list[dict[str, Any]], binary: memoryview) -> dict[str, Any]:
    """For each name, a view of `binary` or a list of values."""
    offsets = binary_offsets(tensors, binary)
    contents: dict[str, Any] = {}
    for tensor in tensors:
        if (start := offsets.get(name := tensor["name"])) is not None:
            contents[name] = binary[start : start + tensor["parameters"]["binary_data_size"]]
        else:
            contents[name] = _chained([tensor["data"]])
    return contents


def _chained(lists: Sequence[Any]) -> list[Any]:
    """Raises `TypeError` for what is not a list."""
    return [value for each in lists for value in list.__iter__(each)]


def _with_contents(tensor: dict[str, Any], shape: list[int], contents: Any) -> dict[str, Any]:
    if isinstance(contents, list):
        return {**tensor, "shape": shape, "data": contents}
    return {**tensor, "shape": shape, "parameters": {**tensor["parameters"], "binary_data_size": len(contents)}}
