"""An inference over gRPC, in the form in which each server hands its model what the caller gave."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from .._codec import tensors
from .._codec.errors import Malformed
from .._codec.v2_grpc import TYPED_FIELDS, request_parts, set_typed_contents
from .._protocols import messages
from .._transport.base import Reply
from .._transport.grpc import GrpcMessage
from . import content_types, v2_grpc_messages
from .codec import Ask
from .content_types import CONTENT_TYPE, NUMPY, PANDAS, STRING
from .dialects import UNKNOWN, Choice, Dialect, Step
from .v2_grpc_messages import set_parameters

# Bytes of numbers from which typed contents cost KServe more than the rest of the call. They can also take ten times
# the room, and so pass its limit on a request's size.
LARGE = 32 * 1024
_WITHHELD = ("PERMISSION_DENIED", "UNAUTHENTICATED", "UNIMPLEMENTED")


class InferRequest(GrpcMessage, Choice):
    """Holds the raw form, which costs one copy and suits Triton. Any other is made from that."""

    question = v2_grpc_messages.SERVER_METADATA

    def __init__(self, ask: Ask, parameters: Mapping[str, Any]) -> None:
        inputs = ask.v2_inputs()
        request = messages.ModelInferRequest(model_name=ask.model, model_version=ask.version, id=ask.request_id)
        self._exotic = set_parameters(request, parameters)
        for name in ask.outputs:
            request.outputs.add(name=name)
        for tensor in inputs:
            described = request.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
            if tensor.name in ask.input_parameters:
                self._exotic += set_parameters(described, ask.input_parameters[tensor.name])
        self._head = request.SerializeToString()
        parts = request_parts(self._head, [each.raw for each in inputs])
        super().__init__(messages.V2_SERVICE + "ModelInfer", b"".join(parts))
        self._inputs = tensors.viewed_in(self.body, inputs, list(accumulate(map(len, parts)))[2::2])
        self._model = ask.model, ask.version
        self._content_type = parameters.get(CONTENT_TYPE)
        self._own_types = {name: each.get(CONTENT_TYPE) for name, each in ask.input_parameters.items()}

    def describe_server(self, reply: Reply) -> dict[str, Any]:
        return v2_grpc_messages.server_metadata(reply)

    def encoded_for(self, dialect: Dialect) -> Step:
        dialect.check_datatypes(self._inputs)
        if self._exotic and dialect.drops_float_parameters:
            raise ValueError(
                f"over gRPC this server would lose the parameter {self._exotic[0]!r}, as it has no type for "
                f"fractions or numbers beyond int64; send a string, or use 'v2-http'"
            )
        # Only KServe and MLServer read a content type, so an unknown server is taken to be either, or to hide one.
        is_either = self._content_type is not None and dialect == UNKNOWN
        is_typed = (dialect.reads_inputs_as_lists or is_either) and self._should_be_typed(dialect)
        if not (dialect.has_content_types or is_either):
            return self._encoded(is_typed, ())
        if all(each.datatype != "BYTES" or self._own_types.get(each.name) for each in self._inputs):
            return self._encoded(is_typed, self._to_mark({}))
        # The answer is not kept, since a model can be loaded anew with other settings at any time.
        question = v2_grpc_messages.model_metadata_request(*self._model)
        return Step(question, then=partial(self._for_model, dialect, is_typed))

    def _should_be_typed(self, dialect: Dialect) -> bool:
        is_large = sum(len(each.raw) for each in self._inputs if each.datatype != "BYTES") >= LARGE
        if self._content_type == NUMPY or (is_large and self._content_type != PANDAS):
            return False  # such a model reads arrays, which KServe also makes of raw contents
        # KServe answers typed contents in kind, and cannot do that with bytes that are not UTF-8.
        unfit = next(
            (each for each in self._inputs if each.datatype not in TYPED_FIELDS or not tensors.is_utf8(each)), None
        )
        if unfit is not None and dialect.reads_inputs_as_lists and self._content_type == PANDAS:
            what = "bytes that are not UTF-8" if unfit.datatype == "BYTES" else unfit.datatype
            raise ValueError(f"input {unfit.name!r} has {what}, which over gRPC KServe cannot put in a DataFrame")
        return unfit is None

    def _for_model(self, dialect: Dialect, is_typed: bool, answer: Reply) -> Step | Reply:
        model: dict[str, Any] = {}
        if answer.status == "OK":
            with contextlib.suppress(Malformed):
                model = v2_grpc_messages.model_metadata(answer)
        elif dialect.has_content_types and (answer.status not in _WITHHELD or self._content_type in (PANDAS, STRING)):
            # MLServer fails this question as it would the inference. Guessing instead could override the model's
            # settings.
            return answer
        return self._encoded(is_typed, self._to_mark(model))

    def _to_mark(self, model: Mapping[str, Any]) -> list[str]:
        return list(content_types.to_mark_as_strings(self._inputs, self._own_types, self._content_type, model))

    def _encoded(self, is_typed: bool, as_strings: Sequence[str]) -> Step:
        if not (is_typed or as_strings):
            return Step(self)
        request = messages.ModelInferRequest.FromString(self._head)
        for described, tensor in zip(request.inputs, self._inputs, strict=True):
            if tensor.name in as_strings:
                set_parameters(described, {CONTENT_TYPE: STRING})
            if is_typed:
                set_typed_contents(described.contents, tensor)
        parts = request_parts(request.SerializeToString(), [] if is_typed else [each.raw for each in self._inputs])
        return Step(GrpcMessage(self.method, b"".join(parts)))
