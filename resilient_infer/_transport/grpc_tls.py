"""The certificate files of gRPC channels, and what gRPC leaves unsaid when they are refused."""

from __future__ import annotations

import os
import re
import ssl
import threading
from dataclasses import replace
from math import inf
from pathlib import Path
from time import monotonic
from typing import NamedTuple
from urllib.parse import unquote

import grpc

from .base import Reply
from .tls import Rotating, TlsConfig, build_context, follow, name_of
from .tls_refusal import find_refusal

FINDING_HOLDS = 1.0  # as long as gRPC may repeat one failure without connecting again

_NOT_CONNECTED = "failed to connect to all addresses"
_HUNG_UP = re.compile(r"ipv[46]:(\S+):(\d+): .*(Socket closed|reset by peer|Broken pipe|Secure read|Unwrap|Decryption)")
# nginx completes the handshake with any certificate, and then refuses each request.
_BAD_REQUEST = ("Received http2 header with status: 400", "Stream removed (Received http2 header with status: 400")


class TlsFiles(NamedTuple):
    root_certificates: str | None
    private_key: str | None
    certificate_chain: str | None


class Loaded(NamedTuple):
    credentials: grpc.ChannelCredentials
    context: ssl.SSLContext  # with the same certificates


def follow_files(files: TlsFiles) -> Rotating[Loaded]:
    if (files.private_key is None) != (files.certificate_chain is None):
        raise ValueError("private_key and certificate_chain must be given together")
    authorities, key, certificate = (None if path is None else os.fsdecode(path) for path in files)
    config = TlsConfig(
        authorities=authorities,
        trusts_system=authorities is None,
        certificate=certificate,
        key=key,
        alpn=("h2",),
        ciphers="DEFAULT:@SECLEVEL=1",  # so as to refuse no key that gRPC accepts
        attributes=(("check_hostname", False),),  # the context carries no request
    )
    return follow(config, _load)


def _load(config: TlsConfig) -> Loaded:
    """gRPC accepts any bytes, and then fails each connection as if the server were down. `ssl` checks them."""
    paths = config.authorities, config.key, config.certificate
    contents = [None if path is None else Path(os.fsdecode(path)).read_bytes() for path in paths]
    return Loaded(grpc.ssl_channel_credentials(*contents), build_context(config))


class ChannelTls:
    """The certificates of one channel, which keeps them even when it connects again."""

    def __init__(self, latest: Rotating[Loaded], authority: str | bytes) -> None:
        self._latest = latest
        self._server_name = name_of(os.fsdecode(authority))
        self.loaded = latest()
        self._lock = threading.Lock()
        self._refusal: str | None = None
        self._found_at = -inf

    def may_explain(self, reply: Reply) -> bool:
        return reply.message.startswith((_NOT_CONNECTED, *_BAD_REQUEST))

    def explain(self, reply: Reply, timeout: float | None) -> Reply:
        """May block, for a second at most."""
        if self._latest() is not self.loaded:
            # The request was not sent, so it gets a new channel.
            return Reply("UNAVAILABLE", message=f"{_NOT_CONNECTED}; the certificate files have changed")
        if reply.message.startswith(_BAD_REQUEST):
            return replace(reply, message=f"{reply.message} (a proxy may not accept the client certificate)")
        hung_up = _HUNG_UP.search(reply.message)
        if hung_up is None:
            return reply
        with self._lock:
            if monotonic() - self._found_at > FINDING_HOLDS:
                address = unquote(hung_up[1]).strip("[]"), int(hung_up[2])
                self._refusal = find_refusal(address, self._server_name, self.loaded.context, timeout)
                self._found_at = monotonic()
            return replace(reply, message=f"{reply.message}; {self._refusal}") if self._refusal else reply
