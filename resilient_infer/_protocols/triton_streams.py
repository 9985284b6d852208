"""What a response on one of Triton's streams says of its request, for the drop-ins and the native client alike.

A model that is not decoupled may send its one response and then the final flag. Triton drops that flag, so only the
model's configuration shows that nothing more will come.
"""

from __future__ import annotations

from typing import Any

from google.protobuf.message import DecodeError

from .._transport.base import Reply, Source
from .._transport.grpc import GrpcMessage
from . import messages

WANT_FINAL = "triton_enable_empty_final_response"
CONFIG_TIMEOUT = 5.0  # seconds; without its configuration by then, a model is taken to be decoupled

_IS_FINAL = "triton_final_response"


def is_final(response: Any) -> bool:
    """Servers other than Triton do not say which response is the last."""
    return _IS_FINAL not in response.parameters or bool(response.parameters[_IS_FINAL].bool_param)


def source_of(response: Any) -> Source:
    """Triton sets this parameter on each response from a queue or a model, and not on its front end's refusals."""
    return Source.MODEL if _IS_FINAL in response.parameters else Source.FRONT_END


def config_request(model: str, version: str) -> GrpcMessage:
    request = messages.ModelConfigRequest(name=model, version=version)
    return GrpcMessage(messages.V2_SERVICE + "ModelConfig", request.SerializeToString())


def is_decoupled(reply: object) -> bool | None:
    """None if `reply`, which is whatever came of `config_request`, does not say."""
    if not isinstance(reply, Reply) or reply.status != "OK":
        return None
    try:
        config = messages.ConfigExcerptResponse.FromString(reply.body).config
    except DecodeError:
        return None
    return bool(config.model_transaction_policy.decoupled) if config.name else None
