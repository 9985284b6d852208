"""A model's configuration from Triton over gRPC, in the form that it has over HTTP."""

from __future__ import annotations

import runpy
import sys
from functools import cache
from pathlib import Path
from typing import Any

import tritonclient

from .._protocols import messages
from .._transport.base import Reply
from .v2_grpc_messages import parse


def decode(reply: Reply) -> dict[str, Any]:
    return _document(parse(_config_type(), parse(messages.ModelConfigResponse, reply.body).config))


@cache
def _config_type() -> Any:
    """Importing its package would also define the names of the V2 protocol, which then clash with kserve's."""
    if (loaded := sys.modules.get("tritonclient.grpc.model_config_pb2")) is not None:
        return loaded.ModelConfig
    return runpy.run_path(str(Path(tritonclient.__path__[0], "grpc", "model_config_pb2.py")))["ModelConfig"]


def _document(message: Any) -> dict[str, Any]:
    """Unlike protobuf's own conversion, this keeps 64-bit numbers as numbers."""
    fields = (each for each in message.DESCRIPTOR.fields if not each.has_presence or message.HasField(each.name))
    return {each.name: _value(each, getattr(message, each.name)) for each in fields}


def _value(field: Any, value: Any) -> Any:
    if isinstance(value, str | bytes | int | float):
        named = field.enum_type and field.enum_type.values_by_number.get(value)
        return named.name if named else value
    if hasattr(value, "DESCRIPTOR"):
        return _document(value)
    if hasattr(value, "items"):
        return {str(key): _value(field.message_type.fields_by_name["value"], each) for key, each in value.items()}
    return [_value(field, each) for each in value]
