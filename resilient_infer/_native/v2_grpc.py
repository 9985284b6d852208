"""The native client's methods in the V2 protocol over gRPC."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from .._codec.decoder import NATIVE
from .._codec.errors import Malformed
from .._codec.layouts import ResponseReader
from .._codec.tensors import Array
from .._codec.v2_grpc import Raw, raw_positions, read_output
from .._protocols import messages, triton_streams
from .._protocols.base import ANY_STATUS
from .._protocols.messages import V2_SERVICE
from .._protocols.v2 import SERVER_OVER_GRPC
from .._runtime.body import Reader, Subrequest
from .._transport.base import Reply
from .._transport.grpc import GrpcMessage
from . import v2_grpc_messages
from .codec import Ask, Encoded
from .outputs import Outputs, collect
from .repository import GrpcRepository
from .results import Details
from .v2_grpc_messages import parameter_values, parse
from .v2_grpc_request import InferRequest

_responses = ResponseReader(partial(parse, messages.ModelInferResponse))


class V2GrpcCodec(GrpcRepository):
    has_infer = True

    def infer(self, ask: Ask) -> Encoded[Outputs]:
        return Encoded(InferRequest(ask, ask.v2_parameters()), partial(_decode, ask.outputs))

    def stream(self, ask: Ask) -> Encoded[Outputs]:
        # Only Triton has these streams, so the server need not be asked what it is.
        body = InferRequest(ask, ask.v2_parameters() | {triton_streams.WANT_FINAL: True}).body
        decode = partial(_decode_item, ask.outputs)
        return Encoded(
            GrpcMessage(V2_SERVICE + "ModelStreamInfer", body),
            decode,
            new_reader=partial(_Reader, ask.model, ask.version),
        )

    def metadata(self, model: str, version: str) -> Encoded[dict[str, Any]]:
        if not model:
            return Encoded(SERVER_OVER_GRPC, v2_grpc_messages.server_metadata)
        return Encoded(v2_grpc_messages.model_metadata_request(model, version), v2_grpc_messages.model_metadata)


def _decode(wanted: Sequence[str], reply: Reply) -> Outputs:
    outputs, raws, _, response = _responses.read(reply.body)
    return collect(_arrays(outputs, raws), wanted, _details(response))


def _decode_item(wanted: Sequence[str], response: Any) -> Outputs:
    arrays = _arrays(response.outputs, response.raw_output_contents)
    return collect(arrays, wanted, _details(response), may_be_partial=True)


def _details(response: Any) -> Details:
    parameters = response.parameters
    return response.id, response.model_version, parameter_values(parameters) if parameters else None


def _arrays(outputs: Sequence[Any], raws: Sequence[Raw]) -> list[tuple[str, Array]]:
    positions, arrays = raw_positions(outputs, raws), []
    for index, output in enumerate(outputs):
        arrays.append((output.name, read_output(output, raws, positions[index], NATIVE)))
    return arrays


class _Reader(Reader):
    def __init__(self, model: str, version: str) -> None:
        self._model, self._version = model, version
        self._responses = 0
        self._failure: Reply | None = None
        self._is_whole = False
        self._closing: Reply | None = None  # of the stream, while the model's configuration is asked for

    def read(self, piece: bytes) -> Iterator[Any]:
        try:
            message = parse(messages.ModelStreamInferResponse, piece)
        except Malformed as problem:
            yield Reply("", raised=problem)
            return
        response = message.infer_response
        self._responses += 1
        self._is_whole = triton_streams.is_final(response)
        if message.error_message == self._model:
            yield Reply("", raised=Malformed("it looks like MLServer's, whose streams are not supported"))
        elif message.error_message:
            source = triton_streams.source_of(response)
            self._failure = self._failure or Reply(ANY_STATUS, message=message.error_message, source=source)
            # After a last response the stream ends by itself, and a cancel that races it can crash an older Triton.
            if not self._is_whole:
                yield self._failure
        elif self._failure is None and response.outputs:
            yield response

    def end(self, reply: Reply) -> Reply | Subrequest:
        if self._closing is not None:
            self._is_whole, reply = triton_streams.is_decoupled(reply) is False, self._closing
        elif reply.status == "OK" and not self._is_whole and self._responses == 1:
            self._closing, question = reply, triton_streams.config_request(self._model, self._version)
            return Subrequest(question, is_streamed=False, timeout=triton_streams.CONFIG_TIMEOUT)
        if self._failure is None and reply.status == "OK" and not self._is_whole:
            return Reply("UNAVAILABLE", message="Stream removed before its last response")
        return self._failure or reply
