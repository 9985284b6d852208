"""The protocols whose requests are opaque: KServe's V1, and TorchServe's two."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

import httpx

from .._protocols.messages import TORCHSERVE_SERVICE, PredictionResponse, PredictionsRequest
from .._protocols.torchserve_api import prediction_path
from .._runtime.body import Reader
from .._transport.base import Headers, Reply
from .._transport.grpc import GrpcMessage
from .._transport.http_terms import HttpMessage
from .codec import JSON, Ask, Codec, Encoded, json_prediction, to_bytes
from .prediction import Prediction
from .v2_grpc_messages import parse

# TorchServe's headers for sequences, and the argument that sets each.
SEQUENCE_HEADERS = {f"ts_request_{name}": name for name in ("sequence_id", "sequence_start", "sequence_end")}

_BYTES = (bytes, bytearray, memoryview)


class KServeV1Codec(Codec):
    def predict(self, ask: Ask) -> Encoded[Prediction]:
        if ask.sequence is not None:
            self.lacks("sequences", "Triton and TorchServe have")
        path = f"v1/models/{quote(ask.model)}" + (f"/versions/{quote(ask.version)}" if ask.version else "")
        return Encoded(HttpMessage("POST", f"{path}:predict", to_bytes(ask.payload)), json_prediction, JSON)


class TorchServeHttpCodec(Codec):
    def sequence_id(self, given: int | str) -> str:
        if (text := str(given)) != text.strip():
            raise ValueError(f"sequence_id goes in a header, so it cannot begin or end with a space: {given!r}")
        return text

    def predict(self, ask: Ask) -> Encoded[Prediction]:
        message, headers = self._encode(ask)
        return Encoded(message, _whole_body, headers)

    def stream(self, ask: Ask) -> Encoded[Prediction]:
        self.refuse_tensor_options(ask)
        message, headers = self._encode(ask)
        return Encoded(message, Prediction, headers, _AsTheyCome)

    def _encode(self, ask: Ask) -> tuple[HttpMessage, Headers]:
        if (files := _named_inputs(ask.payload)) is not None:
            form = httpx.Request("POST", "/", files=files)
            body, content_type = form.read(), form.headers["content-type"]
        else:
            body, content_type = to_bytes(ask.payload), _content_type(ask.payload)
        headers = [("content-type", content_type)]
        if (step := ask.sequence) is not None:
            values = str(step.id), "true" * step.start, "true" * step.end
            headers += [(name, value) for name, value in zip(SEQUENCE_HEADERS, values, strict=True) if value]
        return HttpMessage("POST", prediction_path(ask.model, ask.version), body), headers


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
    if isinstance(payload, Mapping) and payload and all(isinstance(each, _BYTES) for each in payload.values()):
        return {name: bytes(value) for name, value in payload.items()}
    return None


def _content_type(payload: Any) -> str:
    if isinstance(payload, _BYTES):
        return "application/octet-stream"
    return "text/plain; charset=utf-8" if isinstance(payload, str) else "application/json"


def _whole_body(reply: Reply) -> Prediction:
    return Prediction(bytes(reply.body))  # a handler may return anything, even a web page


def _prediction(body: bytes) -> Prediction:
    return Prediction(parse(PredictionResponse, body).prediction)
