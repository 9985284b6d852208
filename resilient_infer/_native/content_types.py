"""The `content_type` parameters, by which KServe and MLServer choose how to decode a request for their model.

JSON hands MLServer's models BYTES as `str`, and gRPC as `bytes`, unless the input has a content type that decodes
them. One that a request names overrides the model's settings, so those are read before one is added. It also
overrides a default in the model's code, which cannot be read, so it is added only for a table or for strings.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .._codec.tensors import Tensor, is_utf8

CONTENT_TYPE = "content_type"
NUMPY, PANDAS, STRING = "np", "pd", "str"


def content_type(described: Mapping[str, Any]) -> Any:
    """Of a model or a tensor, as metadata describes it."""
    return described.get("parameters", {}).get(CONTENT_TYPE)


def to_mark_as_strings(
    inputs: Sequence[Tensor], own: Mapping[str, Any], of_request: Any, model: Mapping[str, Any]
) -> Iterator[str]:
    """The inputs that need the content type "str" over gRPC. `own` has the content type that each was given."""
    declared = {each["name"]: content_type(each) for each in model.get("inputs", ())}
    of_request = of_request or content_type(model)
    for tensor in inputs:
        if tensor.datatype != "BYTES":
            continue
        of_input = own.get(tensor.name) or declared.get(tensor.name)
        if of_input == NUMPY or (not of_input and of_request == NUMPY and len(inputs) == 1):
            raise ValueError(
                f"over gRPC, MLServer's content type {NUMPY!r} would cut the strings of input {tensor.name!r} to one "
                f"length; give it the content type {STRING!r} in input_parameters, or use 'v2-http'"
            )
        if not of_input and of_request in (PANDAS, STRING) and is_utf8(tensor):
            yield tensor.name
