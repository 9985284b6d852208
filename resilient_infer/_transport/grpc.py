"""gRPC, sync and asyncio: one channel for each connection, carrying bytes that are already encoded."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import re
import traceback
import urllib.request
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

import grpc
import grpc.aio

from .._core.terms import Route, Wire
from .._threads import elastic_pool, start_thread
from . import grpc_interrupts
from .base import CONNECT_TIMEOUT, Cancel, Headers, Reply, Source
from .grpc_connecting import NO_SUCH_METHOD, claims_unsent, source_of
from .grpc_tls import ChannelTls, TlsFiles as TlsFiles, follow_files

_DEFAULT_OPTIONS = {
    "grpc.min_reconnect_backoff_ms": int(CONNECT_TIMEOUT * 1000),  # despite its name, the time to connect
    # By default a returning server goes unnoticed for 10 s or more.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
}
_FIXED_OPTIONS = {
    # Otherwise a new channel inherits the connection, and the back-off, of an old one.
    "grpc.use_local_subchannel_pool": 1,
    # With no retry policy, gRPC resends only what the server's HTTP/2 says it never took, as after a GOAWAY.
    "grpc.enable_retries": 1,
    # A policy would multiply our retries, and could repeat a call that is not idempotent. DNS could bring one.
    "grpc.service_config_disable_resolution": 1,
}
_NAME_OPTIONS = ("grpc.ssl_target_name_override", "grpc.default_authority")
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")

Options = dict[str, Any]


@dataclass(slots=True)
class GrpcMessage:
    method: str
    body: bytes = field(repr=False)
    compression: grpc.Compression | None = None
    credentials: grpc.CallCredentials | None = None
    wants_metadata: bool = False  # of a success; that of a failure is always kept


class GrpcTransport:
    wire = Wire()
    closes_to_cancel = True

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
        self._certificates = follow_files(security) if isinstance(security, TlsFiles) else None

    @property
    def identity(self) -> Hashable:
        return (
            "grpc",
            self._security,
            tuple(sorted((key, repr(value)) for key, value in self._options.items())),
        )

    def connect(self, route: Route) -> GrpcConnection:
        return GrpcConnection(*self._open(grpc, route.address), route.address)

    def connect_async(self, route: Route) -> AsyncGrpcConnection:
        return AsyncGrpcConnection(*self._open(grpc.aio, route.address), route.address)

    def unreachable(self, message: str) -> Reply:
        return Reply("UNAVAILABLE", message=message)

    def _open(self, api: Any, address: str) -> tuple[Any, ChannelTls | None]:
        options = list(self._options.items())
        if self._security is None:
            return api.insecure_channel(address, options=options), None
        if self._certificates is None:
            return api.secure_channel(address, self._security, options=options), None
        name = next((self._options[key] for key in _NAME_OPTIONS if key in self._options), address)
        tls = ChannelTls(self._certificates, name)
        return api.secure_channel(address, tls.loaded.credentials, options=options), tls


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


_CHECK = GrpcMessage(NO_SUCH_METHOD, b"")


class _Channel:
    def __init__(self, channel: Any, tls: ChannelTls | None, address: str) -> None:
        self.channel, self._tls, self._address = channel, tls, address
        self._methods: dict[str, Any] = {}

    def _method(self, name: str) -> Any:
        method = self._methods.get(name)
        if method is None:
            method = self._methods[name] = self.channel.unary_unary(name)
        return method

    def _may_be_tls(self, reply: Reply) -> bool:
        return self._tls is not None and reply.source is None and self._tls.may_explain(reply)


class GrpcConnection(_Channel):
    _closed = is_torn = False

    def explained(self, reply: Reply, timeout: float | None = None) -> Reply:
        """A failure, with what can be found out about its cause. May block."""
        if claims_unsent(reply):
            check = self.call(_CHECK, (), min(timeout or inf, CONNECT_TIMEOUT))
            reply = replace(reply, source=source_of(reply, check, self._address))
        return self._tls.explain(reply, timeout) if self._tls and self._may_be_tls(reply) else reply

    def call(self, message: GrpcMessage, headers: Headers, timeout: float | None, offer: object = None) -> Reply:
        arguments = message.body, timeout, headers, message.credentials, None, message.compression
        try:
            if not message.wants_metadata:
                return Reply("OK", self._method(message.method)(*arguments))
            body, call = self._method(message.method).with_call(*arguments)
        except grpc.RpcError as error:
            return failure(error) if message is _CHECK else self.explained(failure(error), timeout)
        except ValueError as error:
            _hide_metadata(error)
            if not self._closed:
                raise
            return Reply("CANCELLED", message="Channel closed!")
        except BaseException as error:
            self.is_torn |= grpc_interrupts.recover(error)
            raise
        return Reply("OK", body, headers=call.initial_metadata(), trailers=call.trailing_metadata())

    def start(
        self, message: GrpcMessage, headers: Headers, timeout: float | None, done: Callable[[Reply], None]
    ) -> Cancel:
        try:
            future = self._method(message.method).future(
                message.body, timeout, headers, message.credentials, compression=message.compression
            )
            future.add_done_callback(lambda ended: self._finish(_reply_of(ended), timeout, done))
        except BaseException as error:
            _hide_metadata(error)
            self.is_torn |= grpc_interrupts.recover(error)
            raise
        cancel: Cancel = future.cancel
        return cancel

    def _finish(self, reply: Reply, timeout: float | None, done: Callable[[Reply], None]) -> None:
        if reply.status != "OK" and (claims_unsent(reply) or self._may_be_tls(reply)):
            with contextlib.suppress(RuntimeError):  # no thread to be had
                elastic_pool.run(lambda: done(self.explained(reply, timeout)))
                return
            reply = replace(reply, source=Source.IN_DOUBT)
        done(reply)

    def close(self) -> None:
        self._closed = True
        if self.is_torn:  # this cancels the half-started call, but may then wait for it for good
            start_thread("close", self.channel.close)
        else:
            self.channel.close()


class AsyncGrpcConnection(_Channel):
    async def explained(self, reply: Reply, timeout: float | None = None) -> Reply:
        if claims_unsent(reply):
            check = await self.call(_CHECK, (), min(timeout or inf, CONNECT_TIMEOUT))
            reply = replace(reply, source=source_of(reply, check, self._address))
        if self._tls and self._may_be_tls(reply):
            return await asyncio.to_thread(self._tls.explain, reply, timeout)
        return reply

    async def call(self, message: GrpcMessage, headers: Headers, timeout: float | None) -> Reply:
        call = self._method(message.method)(
            message.body,
            timeout=timeout,
            metadata=headers,
            credentials=message.credentials,
            compression=message.compression,
        )
        try:
            return Reply("OK", await call)
        except grpc.RpcError as error:
            reply = failure(error)
        except asyncio.CancelledError as cancel:
            free_call(cancel)
            raise
        except grpc.aio.InternalError:
            if all(_is_legal(name, value) for name, value in headers):
                raise
            return Reply("INTERNAL", message="Invalid metadata")  # as the sync API says; this one names no cause
        return reply if message is _CHECK else await self.explained(reply, timeout)

    async def close(self) -> None:
        await self.channel.close()


def free_call(cancel: asyncio.CancelledError) -> None:
    """On Python 3.10, a call that is cancelled as it begins is left in a cycle, which keeps its socket open."""
    if isinstance(within := cancel.__context__, asyncio.CancelledError):
        traceback.clear_frames(within.__traceback__)


def _hide_metadata(error: BaseException) -> None:
    """grpcio 1.67 quotes the value of a malformed header, which may be a secret."""
    if isinstance(error, ValueError) and str(error).startswith(words := "metadata was invalid"):
        error.args = (words,)


def _is_legal(name: str | bytes, value: str | bytes | None) -> bool:
    key, data = (each.encode() if isinstance(each, str) else each or b"" for each in (name, value))
    return bool(re.fullmatch(rb"[0-9a-z_.-]+", key) and (key.endswith(b"-bin") or re.fullmatch(rb"[ -~]*", data)))


def _reply_of(future: Any) -> Reply:
    if future.code() is not grpc.StatusCode.OK:
        return failure(future)
    return Reply("OK", future.result(), headers=future.initial_metadata(), trailers=future.trailing_metadata())


def failure(error: Any) -> Reply:
    if isinstance(error, grpc.Future) and error.cancelled():
        return Reply("CANCELLED")  # it never gets a debug string, and asking for one would block for good
    # Only values are kept: the error's traceback would keep the request alive.
    return Reply(
        error.code().name,
        message=error.details() or "",
        debug=error.debug_error_string(),
        headers=_pairs(error.initial_metadata()),
        trailers=_pairs(error.trailing_metadata()),
    )


def _pairs(metadata: Iterable[tuple[str, Any]] | None) -> Headers:
    return tuple((key, value) for key, value in metadata or ())
