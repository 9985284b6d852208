"""The protocols whose requests are opaque: KServe's V1, and TorchServe's two."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import httpx

from .._core.terms import Kind
from .._protocols.messages import TORCHSERVE_SERVICE, PredictionResponse, PredictionsRequest
from .._protocols.paths import v1_path, versioned_path
from .._runtime.body import Reader
from .._transport.base import Headers, Reply
from .._transport.grpc import GrpcMessage
from .._transport.http_terms import HttpMessage
from . import files
from .codec import JSON, Ask, Codec, Encoded, json_prediction, to_bytes, with_query
from .prediction import Prediction
from .repository import KServeV1Repository
from .v2_grpc_messages import parse

# TorchServe's headers for sequences, and the argument that sets each.
SEQUENCE_HEADERS = {f"ts_request_{name}": name for name in ("sequence_id", "sequence_start", "sequence_end")}

EXPLAIN = Kind.STREAM  # an explanation takes many times as long as a prediction, so it is not timed with those

_BYTES = (bytes, bytearray, memoryview)


class KServeV1Codec(KServeV1Repository):
    def predict(self, ask: Ask) -> Encoded[Prediction]:
        return self._encode(ask, "predict")

    def explain(self, ask: Ask) -> Encoded[Prediction]:
        return self._encode(ask, "explain")

    def _encode(self, ask: Ask, action: str) -> Encoded[Prediction]:
        if ask.sequence is not None:
            self.lacks("sequences", "Triton and TorchServe have")
        path = with_query(f"{v1_path(ask.model, ask.version)}:{action}", ask.query)
        return Encoded(HttpMessage("POST", path, to_bytes(ask.payload)), json_prediction, JSON)


class TorchServeHttpCodec(Codec):
    def sequence_id(self, given: int | str) -> str:
        if (text := str(given)) != text.strip():
            raise ValueError(f"sequence_id goes in a header, so it cannot begin or end with a space: {given!r}")
        return text

    def predict(self, ask: Ask) -> Encoded[Prediction]:
        message, headers = self._encode(ask)
        return Encoded(message, _whole_body, headers)

    def explain(self, ask: Ask) -> Encoded[Prediction]:
        message, headers = self._encode(ask, "explanations")
        return Encoded(message, _whole_body, headers)

    def stream(self, ask: Ask) -> Encoded[Prediction]:
        self.refuse_tensor_options(ask)
        message, headers = self._encode(ask)
        return Encoded(message, Prediction, headers, _AsTheyCome)

    def _encode(self, ask: Ask, route: str = "predictions") -> tuple[HttpMessage, Headers]:
        if (inputs := _named_inputs(ask.payload)) is not None:
            parts = {name: _part(ask.payload[name], content) for name, content in inputs.items()}
            form = httpx.Request("POST", "/", files=parts)
            body, content_type = form.read(), form.headers["content-type"]
        else:
            body, content_type = to_bytes(ask.payload), _content_type(ask.payload)
        headers = [("content-type", content_type)]
        if (step := ask.sequence) is not None:
            values = str(step.id), "true" * step.start, "true" * step.end
            headers += [(name, value) for name, value in zip(SEQUENCE_HEADERS, values, strict=True) if value]
        return HttpMessage("POST", with_query(versioned_path(route, ask.model, ask.version), ask.query), body), headers


class TorchServeGrpcCodec(Codec):
    def check_readiness(self, model: str) -> None:
        if model:
            self.lacks("readiness for a model", "ask about the server, or use 'torchserve-http'")

    def predict(self, ask: Ask) -> Encoded[Prediction]:
        return Encoded(self._encode(ask, "Predictions"), lambda reply: _prediction(reply.body))

    def stream(self, ask: Ask) -> Encoded[Prediction]:
        self.refuse_tensor_options(ask)
        return Encoded(self._encode(ask, "StreamPredictions"), _prediction, new_reader=_AsTheyCome)

    def _encode(self, ask: Ask, method: str) -> GrpcMessage:
        # The server reads the id only in StreamPredictions2. There, in 0.12, nothing marks the end of a step's
        # replies, and a handler's error is never sent: it kills the worker, with every sequence that it holds.
        if ask.sequence is not None:
            self.lacks("sequences", "use 'torchserve-http', since over gRPC a step that fails kills the worker")
        inputs = _named_inputs(ask.payload) or {"data": to_bytes(ask.payload)}
        request = PredictionsRequest(model_name=ask.model, model_version=ask.version, input=inputs)
        return GrpcMessage(TORCHSERVE_SERVICE + method, request.SerializeToString(), wants_metadata=True)


class _AsTheyCome(Reader):
    def read(self, piece: bytes) -> Iterator[bytes]:
        yield piece

    def end(self, reply: Reply) -> Reply:
        return reply


def _named_inputs(payload: Any) -> dict[str, bytes] | None:
    """A mapping that JSON could not carry is a form. Its values are each sent as a whole payload would be."""
    if isinstance(payload, Mapping) and any(map(_is_binary, payload.values())):
        return {name: to_bytes(value) for name, value in payload.items()}
    return None


def _is_binary(value: object) -> bool:
    return isinstance(value, _BYTES) or files.is_file(value)


def _part(given: object, content: bytes) -> tuple[str | None, bytes, str | None]:
    """The file name, content and type of one part of a form. A text field has neither name nor type."""
    return (files.name_of(given), content, _content_type(given)) if _is_binary(given) else (None, content, None)


def _content_type(payload: Any) -> str:
    if _is_binary(payload):
        return "application/octet-stream"
    return "text/plain; charset=utf-8" if isinstance(payload, str) else "application/json"


def _whole_body(reply: Reply) -> Prediction:
    return Prediction(bytes(reply.body))  # a handler may return anything, even a web page


def _prediction(body: bytes) -> Prediction:
    return Prediction(parse(PredictionResponse, body).prediction)
