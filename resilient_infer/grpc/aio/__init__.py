"""A drop-in replacement for `tritonclient.grpc.aio`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # with the star, a checker would see nothing, or stock's classes in place of ours
    from tritonclient.grpc.aio import (
        InferenceServerClientBase as InferenceServerClientBase,
        raise_error as raise_error,
        raise_error_grpc as raise_error_grpc,
    )
else:
    from tritonclient.grpc.aio import *  # noqa: F403

from ... import _patch
from .. import (
    MAX_GRPC_MESSAGE_SIZE as MAX_GRPC_MESSAGE_SIZE,
    InferenceServerClientPlugin as InferenceServerClientPlugin,
    InferenceServerException as InferenceServerException,
    InferInput as InferInput,
    InferRequestedOutput as InferRequestedOutput,
    InferResult as InferResult,
    KeepAliveOptions as KeepAliveOptions,
    Request as Request,
    model_config_pb2 as model_config_pb2,
    service_pb2 as service_pb2,
    service_pb2_grpc as service_pb2_grpc,
)
from . import auth as auth
from ._client import InferenceServerClient as InferenceServerClient

_patch.client_defined(__name__)
