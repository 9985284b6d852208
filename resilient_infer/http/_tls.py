"""The TLS arguments of the sync client, which are geventhttpclient's."""

from __future__ import annotations

import os
import ssl
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import certifi

from .._transport.tls import Rotating, TlsConfig, build_context, follow

Factory = Callable[..., ssl.SSLContext]


def follow_options(options: Mapping[str, Any], factory: Factory | None, insecure: bool) -> Rotating[ssl.SSLContext]:
    # As in stock, `insecure` skips only the name check. Skipping the rest takes an unverified context.
    attributes = {"check_hostname": not insecure}
    attributes |= {name: options[name] for name in ("options", "verify_flags") if name in options}
    config = TlsConfig(
        authorities=_absolute(options.get("ca_certs", certifi.where())),
        certificate=_absolute(options.get("certfile")),
        key=_absolute(options.get("keyfile")),
        may_prompt=True,
        ciphers=options.get("ciphers"),
        attributes=tuple(attributes.items()),
        factory=factory or ssl.create_default_context,
    )
    return follow(config, _build_for_any_thread)


def _absolute(path: Any) -> str | None:
    """The process may change its folder before it next connects."""
    return os.path.abspath(os.fsdecode(path)) if path else None


def _build_for_any_thread(config: TlsConfig) -> ssl.SSLContext:
    context = build_context(config)
    if context.sslsocket_class is not ssl.SSLSocket:  # gevent's sockets belong to one thread
        vars(context).update(sslsocket_class=ssl.SSLSocket, wrap_socket=partial(ssl.SSLContext.wrap_socket, context))
    return context
