"""The result of an inference."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import tritonclient.grpc as stock
from google.protobuf.json_format import MessageToJson
from tritonclient.grpc import service_pb2

from .._codec.decoder import DROP_IN
from .._codec.errors import Malformed
from .._codec.layouts import ResponseReader
from .._codec.v2_grpc import Raw, raw_positions, read_output
from .._failures import stock_decoding_error
from .._stock_like import DefersMessage, deferred

_parse: Any = service_pb2.ModelInferResponse.FromString  # type: ignore[attr-defined]
_reader = ResponseReader(_parse)


class InferResult(DefersMessage, stock.InferResult):
    """Also reads typed contents, which KServe and MLServer send where Triton sends raw bytes."""

    _result = deferred("_result")
    # The outputs, the raw contents, and the message or its bytes.
    _resilient_pending: tuple[Sequence[Any], Sequence[Raw], Any] | None

    def __init__(self, result: Any) -> None:
        stock.InferResult.__init__(self, result)

    def _make_message(self, pending: Any) -> tuple[str, Any]:
        return "_result", _parse(pending[2]) if isinstance(pending[2], bytes) else pending[2]

    def as_numpy(self, name: str) -> Any:
        """The named output as an array, or None if there is no such output."""
        if (pending := self._resilient_pending) is not None:
            outputs, raws, _ = pending
        else:
            message = self._result
            outputs, raws = message.outputs, message.raw_output_contents
        try:
            for index, output in enumerate(outputs):
                if output.name == name:
                    position = index if len(raws) == len(outputs) else raw_positions(outputs, raws)[index]
                    return read_output(output, raws, position, DROP_IN)
        except Malformed as problem:
            raise stock_decoding_error(problem) from None
        return None

    def get_output(self, name: str, as_json: bool = False) -> Any:
        """The named output's message, or a dict of it. None if there is no such output."""
        output = stock.InferResult.get_output(self, name)
        if as_json and output is not None:
            return json.loads(MessageToJson(output, preserving_proto_field_name=True))
        return output


def decode_result(body: bytes) -> InferResult:
    """Raises protobuf's `DecodeError`."""
    result = object.__new__(InferResult)
    result._resilient_pending = _reader.read(body)[:3]
    return result
