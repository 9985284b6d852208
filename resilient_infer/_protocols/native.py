"""The protocols of the native client, by name. Nothing here imports `tritonclient.grpc`, gevent or aiohttp."""

from __future__ import annotations

from collections.abc import Callable

from .base import ServerProtocol
from .error_bodies import CheckedV2Http
from .kserve_v1 import KServeV1
from .torchserve_api import TorchServeGrpc, TorchServeHttp
from .torchserve_management import TorchServeManagement
from .v2 import V2Grpc

PROTOCOLS: dict[str, Callable[[], ServerProtocol]] = {
    "v2-grpc": V2Grpc,
    "v2-http": CheckedV2Http,
    "kserve-v1": KServeV1,
    "torchserve-grpc": TorchServeGrpc,
    "torchserve-http": TorchServeHttp,
    "torchserve-management": TorchServeManagement,
}
