"""The result of an inference."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tritonclient.grpc as stock
from google.protobuf.json_format import MessageToJson
from tritonclient.grpc import service_pb2

from .._codec.decoder import DROP_IN
from .._codec.errors import Malformed
from .._codec.v2_grpc import Raw, raw_positions, read_output, split_response
from .._failures import stock_decoding_error

_parse: Any = service_pb2.ModelInferResponse.FromString  # type: ignore[attr-defined]


class InferResult(stock.InferResult):
    """Also reads typed contents, which KServe and MLServer send where Triton sends raw bytes."""

    def __init__(self, result: Any) -> None:
        stock.InferResult.__init__(self, result)

    def as_numpy(self, name: str) -> Any:
        """The named output as an array, or None if there is no such output."""
        return _array(name, self._result.outputs, self._result.raw_output_contents)

    def get_output(self, name: str, as_json: bool = False) -> Any:
        """The named output's message, or a dict of it. None if there is no such output."""
        output = stock.InferResult.get_output(self, name)
        if as_json and output is not None:
            return json.loads(MessageToJson(output, preserving_proto_field_name=True))
        return output


class _LargeResult(InferResult):
    """Makes arrays that are views of the reply. The whole message is parsed only for a caller who asks for it."""

    def __init__(self, body: bytes, outline: Any, raws: Sequence[Raw]) -> None:
        self._body, self._outline, self._raws = body, outline, raws

    @cached_property
    def _result(self) -> Any:
        return _parse(self._body)

    def as_numpy(self, name: str) -> Any:
        if "_result" in vars(self):  # the caller has had the whole message, and may have changed it
            return super().as_numpy(name)
        return _array(name, self._outline.outputs, self._raws)

    def __reduce__(self) -> tuple[Any, ...]:
        return InferResult, (self._result,)


def decode_result(body: bytes) -> InferResult:
    """Raises protobuf's `DecodeError`."""
    rest, views = split_response(body)
    return _LargeResult(body, _parse(rest), views) if views else InferResult(_parse(body))


def _array(name: str, outputs: Sequence[Any], raws: Sequence[Raw]) -> Any:
    try:
        for index, output in enumerate(outputs):
            if output.name == name:
                return read_output(output, raws, raw_positions(outputs, raws)[index], DROP_IN)
    except Malformed as problem:
        raise stock_decoding_error(problem) from None
    return None
