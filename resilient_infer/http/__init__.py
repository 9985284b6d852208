"""A drop-in replacement for `tritonclient.http`. It needs the `http` extra."""

try:
    import tritonclient.http  # noqa: F401
except RuntimeError as error:
    raise RuntimeError("HTTP support is not installed; install resilient-infer with its 'http' extra") from error

from tritonclient.http import (
    InferenceServerClientPlugin,
    InferenceServerException,
    InferRequestedOutput,
    InferResult,
    Request,
)

from .. import _patch
from ..utils import *  # noqa: F403
from ._background import InferAsyncRequest
from ._client import InferenceServerClient
from ._input import InferInput

__all__ = [
    "InferAsyncRequest",
    "InferInput",
    "InferRequestedOutput",
    "InferResult",
    "InferenceServerClient",
    "InferenceServerClientPlugin",
    "InferenceServerException",
    "Request",
]

_patch.client_defined(__name__)
