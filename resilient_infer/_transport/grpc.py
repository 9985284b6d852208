"""The gRPC transport: the options and credentials of its channels, which carry bytes that are already encoded."""

from __future__ import annotations

import itertools
import json
import os
import urllib.request
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import grpc
import grpc.aio

from .._core.terms import Route, Wire
from .base import CONNECT_TIMEOUT, Reply
from .grpc_async import AsyncGrpcConnection
from .grpc_sync import GrpcConnection
from .grpc_terms import GrpcMessage as GrpcMessage
from .grpc_tls import ChannelTls, TlsFiles as TlsFiles, follow_files
from .http_terms import socket_path

_DEFAULT_OPTIONS = {
    "grpc.min_reconnect_backoff_ms": int(CONNECT_TIMEOUT * 1000),  # despite its name, the time to connect
    # By default a returning server goes unnoticed for 10 s or more.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
}
_FIXED_OPTIONS = {
    # Channels with equal options then share a socket, which `_CONNECTION` keeps to those of one connection.
    "grpc.use_local_subchannel_pool": 0,
    # With no retry policy, gRPC resends only what the server's HTTP/2 says it never took, as after a GOAWAY.
    "grpc.enable_retries": 1,
    # A policy would multiply our retries, and could repeat a call that is not idempotent. DNS could bring one.
    "grpc.service_config_disable_resolution": 1,
}
# An option of our own. Without it, a new connection would inherit the socket and the back-off of an old one.
_CONNECTION = "resilient_infer.connection"
_connection_numbers = itertools.count()

_NAME_OPTIONS = ("grpc.ssl_target_name_override", "grpc.default_authority")
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")

Options = dict[str, Any]


class GrpcTransport:
    wire = Wire()
    writes_hold_caller = starts_thread_when_idle = True

    def __init__(
        self, options: Options, security: grpc.ChannelCredentials | TlsFiles | None, authority: str | None
    ) -> None:
        """`authority` is the name to present when an address that was looked up is dialled."""
        self._options = {**_DEFAULT_OPTIONS, **options, **_FIXED_OPTIONS}
        if "grpc.service_config" in options:
            self._options["grpc.service_config"] = _without_retries(options["grpc.service_config"])
        if authority is not None:
            # Proxy rules match names. They did not apply to this one, so they must not to its addresses.
            self._options["grpc.enable_http_proxy"] = 0
            if not any(name in options for name in _NAME_OPTIONS):
                self._options["grpc.default_authority"] = authority
        self._security = security
        self.cancels_on_own_socket = security is not None  # grpcio takes no two secure channels for equal
        self._certificates = follow_files(security) if isinstance(security, TlsFiles) else None

    @property
    def identity(self) -> Hashable:
        return (
            "grpc",
            self._security,
            tuple(sorted((key, repr(value)) for key, value in self._options.items())),
        )

    def connect(self, route: Route) -> GrpcConnection:
        return GrpcConnection(*self._opener(grpc, route.address), route.address)

    def connect_async(self, route: Route) -> AsyncGrpcConnection:
        return AsyncGrpcConnection(*self._opener(grpc.aio, route.address), route.address)

    def is_direct(self, route: Route) -> bool:
        host = route.address.rpartition(":")[0]
        return socket_path(route.address) is not None or not ("/" in route.address or uses_proxy(host, self._options))

    def unreachable(self, message: str) -> Reply:
        return Reply("UNAVAILABLE", message=message)

    def _opener(self, api: Any, address: str) -> tuple[Callable[[], Any], ChannelTls | None]:
        """A function that opens channels, which share one socket unless they are secure."""
        options = [*self._options.items(), (_CONNECTION, next(_connection_numbers))]
        if self._security is None:
            return partial(api.insecure_channel, address, options=options), None
        if self._certificates is None:
            return partial(api.secure_channel, address, self._security, options=options), None
        name = next((self._options[key] for key in _NAME_OPTIONS if key in self._options), address)
        tls = ChannelTls(self._certificates, name)
        return partial(api.secure_channel, address, tls.loaded.credentials, options=options), tls


def _without_retries(service_config: Any) -> Any:
    try:
        config = json.loads(service_config)
        for method in config.get("methodConfig", ()):
            method.pop("retryPolicy", None)
            method.pop("hedgingPolicy", None)
    except (ValueError, TypeError, AttributeError):
        return service_config  # gRPC refuses it, and says why
    return json.dumps(config)


def uses_proxy(host: str, options: Options) -> bool:
    """Whether gRPC would reach this name through an HTTP proxy, which then resolves it."""
    if not options.get("grpc.enable_http_proxy", 1):
        return False
    if not options.get("grpc.http_proxy") and not any(os.environ.get(name) for name in _PROXY_VARIABLES):
        return False
    exempt = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy") or ""  # noqa: SIM112
    bypass: Callable[..., bool] = vars(urllib.request)["proxy_bypass_environment"]
    return not bypass(host, {"no": exempt})
