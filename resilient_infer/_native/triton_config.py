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
    return messages.as_document(parse(_config_type(), parse(messages.UnparsedConfigResponse, reply.body).config))


@cache
def _config_type() -> Any:
    """Importing its package would also define the names of the V2 protocol, which then clash with kserve's."""
    if (loaded := sys.modules.get("tritonclient.grpc.model_config_pb2")) is not None:
        return loaded.ModelConfig
    return runpy.run_path(str(Path(tritonclient.__path__[0], "grpc", "model_config_pb2.py")))["ModelConfig"]
