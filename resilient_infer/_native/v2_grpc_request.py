"""An inference over gRPC, in the form in which each server hands its model what the caller gave."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from itertools import accumulate, islice
from operator import attrgetter
from typing import Any

from .._codec import tensors
from .._codec.errors import Malformed
from .._codec.v2_grpc import TYPED_FIELDS, request_parts, set_typed_contents
from .._protocols import messages
from .._protocols.v2 import SERVER_OVER_GRPC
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
_DESCRIPTION, _RAW = attrgetter("name", "datatype", "shape"), attrgetter("raw")
_METHOD = messages.V2_SERVICE + "ModelInfer"


def _head(
    model: str,
    version: str,
    inputs: Sequence[tensors.Description],
    outputs: Sequence[str],
    request_id: str = "",
    parameters: Mapping[str, Any] | None = None,
    input_parameters: Mapping[str, Mapping[str, Any]] | None = None,
) -> tuple[bytes, Sequence[str]]:
    """A request without its raw contents, and the names of the parameters whose types some servers cannot read."""
    request = messages.ModelInferRequest(model_name=model, model_version=version, id=request_id)
    exotic = set_parameters(request, parameters or {})
    for name in outputs:
        request.outputs.add(name=name)
    for name, datatype, shape in inputs:
        described = request.inputs.add(name=name, datatype=datatype, shape=shape)
        if input_parameters and name in input_parameters:
            exotic += set_parameters(described, input_parameters[name])
    return request.SerializeToString(), exotic


_plain_head = lru_cache(256)(_head)


class InferRequest(GrpcMessage, Choice):
    """Holds the raw form, which costs one copy and suits Triton. Any other is made from that."""

    question = SERVER_OVER_GRPC

    def __init__(self, ask: Ask, parameters: Mapping[str, Any]) -> None:
        inputs = ask.v2_inputs()
        described = tuple(map(_DESCRIPTION, inputs))
        if parameters or ask.input_parameters or ask.request_id or len(inputs) > tensors.MOST_REMEMBERED:
            self._head, self._exotic = _head(
                ask.model, ask.version, described, ask.outputs, ask.request_id, parameters, ask.input_parameters
            )
        else:
            self._head, self._exotic = _plain_head(ask.model, ask.version, described, ask.outputs)
        parts = request_parts(self._head, map(_RAW, inputs))
        super().__init__(_METHOD, b"".join(parts), wants_metadata=True)
        self._inputs = tensors.viewed_in(self.body, inputs, islice(accumulate(map(len, parts)), 2, None, 2))
        self._model = ask.model, ask.version
        self._content_type = parameters.get(CONTENT_TYPE)
        self._input_parameters = ask.input_parameters

    @property
    def _own_types(self) -> dict[str, Any]:
        return {name: each.get(CONTENT_TYPE) for name, each in self._input_parameters.items()}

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
        own_types = self._own_types
        if all(each.datatype != "BYTES" or own_types.get(each.name) for each in self._inputs):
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
        return Step(GrpcMessage(self.method, b"".join(parts), wants_metadata=True))
