"""Gives a target its transport, whether or not it has standbys."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import grpc

from .._transport.base import Transport
from .._transport.failover import FailoverTransport
from .._transport.grpc import GrpcTransport, Options, TlsFiles, uses_proxy
from ..discovery._dns import DnsName
from ..discovery._target import Target


def open_target(target: Target, open_plain: Callable[[Target], tuple[Target, Transport]]) -> tuple[Target, Transport]:
    """`open_plain` may change its target, as when a proxy is to resolve the name."""
    if not target.parts:
        return open_plain(target)
    parts, transports = zip(*map(open_plain, target.parts), strict=True)
    return replace(target, parts=parts), FailoverTransport(transports)


def open_grpc(
    target: Target, options: Options, security: grpc.ChannelCredentials | TlsFiles | None
) -> tuple[Target, Transport]:
    def open_plain(target: Target) -> tuple[Target, Transport]:
        if isinstance(target.finder, DnsName) and uses_proxy(target.finder.host, options):
            target = target.unresolved()
        return target, GrpcTransport(options, security, target.authority)

    return open_target(target, open_plain)
