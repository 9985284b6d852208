"""From a constructor's arguments to a session."""

from __future__ import annotations

import ssl
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import grpc

from .._protocols import torchserve_management
from .._protocols.native import PROTOCOLS
from .._runtime.opening import open_grpc, open_target
from .._runtime.session import Session
from .._transport.base import Transport
from .._transport.grpc import TlsFiles
from .._transport.http import HttpTransport
from .._transport.http_auth import AuthTransport
from .._transport.http_terms import HttpSettings
from .._transport.tls import build_context, follow
from ..discovery._target import Destination, Target, Url, parse_url
from ..policy import Policy
from .codec import Codec
from .connections import Keys, NativeTransport
from .http_options import HttpOptions
from .pasted import ambiguous_route, without_route
from .payloads import KServeV1Codec, TorchServeGrpcCodec, TorchServeHttpCodec
from .tls import Tls
from .torchserve_management import TorchServeManagementCodec
from .v2_grpc import V2GrpcCodec
from .v2_http import V2HttpCodec

Security: TypeAlias = bool | Tls | ssl.SSLContext | grpc.ChannelCredentials
ChannelOptions: TypeAlias = Mapping[str, str | int] | Sequence[tuple[str, str | int]]

# gRPC's own limit on replies is 4 MB, which one batch of images exceeds.
_SIZE_LIMITS = dict.fromkeys(("grpc.max_send_message_length", "grpc.max_receive_message_length"), 2**31 - 1)


class Family(NamedTuple):
    codec: type[Codec]
    ping_path: str | None = None  # None for gRPC
    wire: Mapping[str, bool] = {}  # where its server differs from what the transport assumes


FAMILIES = {
    "v2-grpc": Family(V2GrpcCodec),
    "v2-http": Family(V2HttpCodec, HttpSettings.ping_path),
    "kserve-v1": Family(KServeV1Codec, "v1/models"),
    # A cancel that arrives with the reply makes TorchServe restart the worker.
    "torchserve-grpc": Family(TorchServeGrpcCodec, wire={"cancel_stops_work": False, "cancel_harms_server": True}),
    "torchserve-http": Family(TorchServeHttpCodec, "ping", {"awaits_late_replies": True}),
    "torchserve-management": Family(TorchServeManagementCodec, torchserve_management.PING_PATH),
}


def open_session(
    url: Url,
    protocol: str,
    policy: Policy | None,
    tls: Security,
    keys: Keys | None,
    channel_options: ChannelOptions | None,
    over_http: HttpOptions,
) -> tuple[Session, Codec]:
    if not isinstance(protocol, str) or protocol not in FAMILIES:
        raise ValueError(f"protocol must be one of {', '.join(map(repr, FAMILIES))}, not {protocol!r}")
    if not (keys is None or isinstance(keys, Mapping) or callable(keys)):
        raise TypeError("replica_keys must be a mapping or a function from an address to its key")
    family = FAMILIES[protocol]
    destination = parse_url(without_route(url, protocol), http=family.ping_path is not None, tls=bool(tls))
    security = security_for(destination, tls)
    if family.ping_path is None:
        if over_http != HttpOptions():
            raise ValueError(f"auth, proxy and http2 are for HTTP; with {protocol!r} use headers and channel_options")
        target, transport = _grpc(destination.target, security, channel_options or {})
    else:
        if channel_options:
            raise ValueError(f"channel_options are for gRPC, not for {protocol!r}")
        target, transport = open_http(
            destination, security, over_http, HttpSettings(decompresses=True, ping_path=family.ping_path)
        )
    wire = replace(transport.wire, **family.wire)
    session = Session(target, NativeTransport(transport, wire, keys), PROTOCOLS[protocol](), policy)
    return session, family.codec(protocol, destination.base_path, ambiguous_route(url, protocol))


def security_for(destination: Destination, tls: Security) -> Security | None:
    return None if not destination.tls else Tls() if tls is True or not tls else tls


def _grpc(target: Target, security: object, given: ChannelOptions) -> tuple[Target, Transport]:
    try:
        options: dict[str, Any] = _SIZE_LIMITS | dict(given)
    except (TypeError, ValueError):
        raise TypeError(f"channel_options must be a mapping or a list of pairs, not {given!r}") from None
    for name, value in options.items():
        if not isinstance(name, str) or not isinstance(value, str | bytes | int):
            raise TypeError(f"the channel option {name!r} must be named by a string, and be a string or an integer")
    if isinstance(security, Tls):
        if security.server_name is not None:
            options["grpc.ssl_target_name_override"] = security.server_name
        security = TlsFiles(*security._paths())
    elif not (security is None or isinstance(security, grpc.ChannelCredentials)):
        raise TypeError(f"over gRPC, tls must be a bool, a Tls or a grpc.ChannelCredentials, not {security!r}")
    return open_grpc(target, options, security)


def open_http(
    destination: Destination, security: object, options: HttpOptions, settings: HttpSettings
) -> tuple[Target, Transport]:
    options.check()
    settings = replace(settings, base_path=destination.base_path, alpn=options.alpn, proxy=options.parsed_proxy())
    context: Callable[[], ssl.SSLContext] | None = None
    if isinstance(security, Tls):
        config = security._for_http(options.alpn)
        context = follow(config, build_context)
        settings = replace(settings, server_name=security.server_name, tls_identity=config)
    elif isinstance(security, ssl.SSLContext):
        context, settings = lambda: security, replace(settings, tls_identity=security)
    elif security is not None:
        raise TypeError(f"over HTTP, tls must be a bool, a Tls or an ssl.SSLContext, not {security!r}")

    def open_plain(target: Target) -> tuple[Target, Transport]:
        target = target if options.proxy is None else target.unresolved()
        own = replace(settings, authority=target.authority)
        if options.auth is None:
            return target, HttpTransport(own, context)
        return target, AuthTransport(own, context, options.auth, options.proxy)

    return open_target(destination.target, open_plain)
