"""The native client's methods in the V2 protocol over HTTP, and on Triton's `generate` routes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from itertools import accumulate, islice
from typing import Any

import numpy as np

from .._codec import tensors
from .._codec.decoder import NATIVE
from .._codec.tensors import Tensor
from .._codec.v2_http import binary_offsets, describe_input, read_output, split_body
from .._protocols.base import header
from .._protocols.paths import inference_path, model_path
from .._protocols.v2 import SERVER_OVER_HTTP
from .._transport.base import Reply
from .._transport.http_terms import JSON_LENGTH, HttpMessage
from .codec import JSON, Ask, Encoded, json_object, no_web_page, to_bytes, to_json, with_query
from .dialects import Choice, Dialect, Step
from .events import Events
from .outputs import Outputs, collect
from .prediction import Prediction, generated
from .repository import HttpRepository
from .results import details_in

# The JSON before binary tensors is mostly the same from one reply to the next, so that of recent ones is kept.
LONGEST_KEPT = 2048
_recent_object = lru_cache(256)(json_object)
_NONE: Mapping[str, Any] = {}


class V2HttpCodec(HttpRepository):
    has_infer = True

    def infer(self, ask: Ask) -> Encoded[Outputs]:
        return Encoded(_Inference(ask), partial(_decode, ask.outputs))

    def predict(self, ask: Ask) -> Encoded[Prediction]:
        return Encoded(self._generate(ask, "generate"), lambda reply: generated(bytes(no_web_page(reply).body)), JSON)

    def stream(self, ask: Ask) -> Encoded[Prediction]:
        self.refuse_tensor_options(ask)
        return Encoded(self._generate(ask, "generate_stream"), generated, JSON, Events)

    def _generate(self, ask: Ask, action: str) -> HttpMessage:
        if ask.sequence is not None:
            self.lacks(f"sequences on {action}", "use infer, or stream over 'v2-grpc'")
        return HttpMessage(
            "POST", with_query(model_path(ask.model, ask.version, action), ask.query), to_bytes(ask.payload)
        )

    def metadata(self, model: str, version: str) -> Encoded[dict[str, Any]]:
        message = HttpMessage("GET", model_path(model, version, "").removesuffix("/")) if model else SERVER_OVER_HTTP
        return Encoded(message, lambda reply: json_object(reply.body))


class _Inference(HttpMessage, Choice):
    """Holds the binary form, which costs one copy. JSON is made from that, once, if a replica needs it."""

    question = SERVER_OVER_HTTP

    def __init__(self, ask: Ask) -> None:
        inputs = ask.v2_inputs()
        self._options = options = ask.outputs, ask.request_id, ask.v2_parameters(), ask.input_parameters
        described = tuple([(each[:3], len(each.raw)) for each in inputs])
        if any(options[1:]) or len(inputs) > tensors.MOST_REMEMBERED:
            head = _document(described, *options, wants_binary=True)
        else:
            head = _plain_document(described, ask.outputs, wants_binary=True)
        parts = [head, *[each.raw for each in inputs]]
        super().__init__("POST", with_query(inference_path(ask.model, ask.version), ask.query), body := b"".join(parts))
        self._headers = (("content-type", "application/octet-stream"), (JSON_LENGTH, str(len(head))))
        self.inference_headers = self._headers
        self._inputs = tensors.viewed_in(body, inputs, islice(accumulate(map(len, parts)), 1, None))
        self._as_json: dict[Dialect, HttpMessage] = {}

    def describe_server(self, reply: Reply) -> dict[str, Any]:
        document = json_object(reply.body)
        # TorchServe serves V2 inference without this route for metadata, so it is known by its error.
        return {"name": "torchserve"} if document.get("type") == "ResourceNotFoundException" else document

    def encoded_for(self, dialect: Dialect) -> Step:
        dialect.check_datatypes(self._inputs)
        for each in self._inputs if dialect.reads_inputs_as_lists else ():
            if not tensors.is_utf8(each):
                raise ValueError(f"input {each.name!r} has bytes that are not UTF-8, which KServe takes only over gRPC")
        if dialect.takes_binary:
            return Step(self, self._headers)
        if dialect not in self._as_json:
            try:
                described = [(each[:3], _json_values(each, dialect)) for each in self._inputs]
            except ValueError:
                if dialect.takes_binary is None:
                    # JSON cannot carry the input, so binary is the only form that might work.
                    return Step(self, self._headers)
                raise
            body = _document(described, *self._options, wants_binary=dialect.takes_binary is None)
            self._as_json[dialect] = HttpMessage("POST", self.path, body)
        return Step(self._as_json[dialect], JSON)


def _document(
    inputs: Sequence[tuple[tensors.Description, list[Any] | int]],
    outputs: Sequence[str],
    request_id: str = "",
    parameters: Mapping[str, Any] = _NONE,
    input_parameters: Mapping[str, Mapping[str, Any]] = _NONE,
    *,
    wants_binary: bool,
) -> bytes:
    wish = {"parameters": {"binary_data": True}} if wants_binary else {}
    optional = {
        "id": request_id,
        "parameters": {**parameters, **({"binary_data_output": True} if wants_binary else {})},
        "outputs": [{"name": name, **wish} for name in outputs],
    }
    described = [describe_input(each, input_parameters.get(each[0], _NONE), data) for each, data in inputs]
    return to_json({"inputs": described, **{key: value for key, value in optional.items() if value}})


_plain_document = lru_cache(256)(_document)


def _json_values(tensor: Tensor, dialect: Dialect) -> list[Any]:
    def refusal(what: str) -> ValueError:
        return ValueError(f"input {tensor.name!r} has {what}, and this server takes only JSON over HTTP; use gRPC")

    array = NATIVE.from_raw(*tensor).ravel()
    if tensor.datatype == "BYTES":
        try:
            return [item.decode() for item in array]
        except UnicodeDecodeError:
            raise refusal("bytes that are not UTF-8") from None
    if tensor.datatype in ("FP16", "BF16"):
        if dialect.takes_binary is None:  # Triton and KServe refuse these in JSON
            raise refusal(tensor.datatype)
        array = array.astype(np.float32)
    values: list[Any] = array.tolist()
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return values
    if np.isinf(array).any() or not dialect.reads_null_as_nan:
        raise refusal("an infinity" if np.isinf(array).any() else "a NaN")
    return [None if value != value else value for value in values]


def _decode(wanted: Sequence[str], reply: Reply) -> Outputs:
    document, binary = split_body(reply.body, header(reply, JSON_LENGTH))
    parse = _recent_object if binary and len(document) <= LONGEST_KEPT else json_object
    outputs: Any = (response := parse(document)).get("outputs")
    offsets = binary_offsets(outputs, binary)
    arrays = ((each["name"], read_output(each, binary, offsets, NATIVE)) for each in outputs)
    return collect(arrays, wanted, details_in(response))
