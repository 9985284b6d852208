"""A drop-in replacement for `tritonclient.grpc`."""

import sys

from tritonclient.grpc import (
    MAX_GRPC_MESSAGE_SIZE as MAX_GRPC_MESSAGE_SIZE,
    InferenceServerClientPlugin,
    InferenceServerException,
    InferRequestedOutput,
    KeepAliveOptions,
    Request,
    model_config_pb2 as model_config_pb2,
    raise_error_grpc as raise_error_grpc,
    service_pb2 as service_pb2,
    service_pb2_grpc as service_pb2_grpc,
)

from .. import _patch
from ..utils import *  # noqa: F403
from ._client import InferenceServerClient
from ._input import InferInput
from ._result import InferResult

__all__ = [
    "InferInput",
    "InferRequestedOutput",
    "InferResult",
    "InferenceServerClient",
    "InferenceServerClientPlugin",
    "InferenceServerException",
    "KeepAliveOptions",
    "Request",
]

# Programs also import these by their paths, as in `import tritonclient.grpc.model_config_pb2`.
sys.modules[f"{__name__}.model_config_pb2"] = model_config_pb2
sys.modules[f"{__name__}.service_pb2"] = service_pb2
sys.modules[f"{__name__}.service_pb2_grpc"] = service_pb2_grpc

_patch.client_defined(__name__)
