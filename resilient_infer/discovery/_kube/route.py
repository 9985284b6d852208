"""The way to the API server: TLS, and any proxy."""

from __future__ import annotations

import contextlib
import ipaddress
import ssl
import urllib.request
from typing import Any

from ..._transport.tls import BadAuthorities, TlsConfig, build_context
from .access import Access, Identity
from .problems import Refusal


class _Context(ssl.SSLContext):
    """Verifies `server_name`, if set. httpx's own option for that does not reach through a proxy."""

    server_name = ""

    def wrap_socket(self, *args: Any, **options: Any) -> ssl.SSLSocket:
        return super().wrap_socket(*args, **self._named(options))

    def wrap_bio(self, *args: Any, **options: Any) -> ssl.SSLObject:
        return super().wrap_bio(*args, **self._named(options))

    def _named(self, options: dict[str, Any]) -> dict[str, Any]:
        return {**options, "server_hostname": self.server_name} if self.server_name else options


def tls_context(access: Access, identity: Identity) -> ssl.SSLContext:
    def new_context() -> _Context:
        # From Python 3.13, create_default_context rejects the authorities of older clusters, which kubectl accepts.
        context = _Context(ssl.PROTOCOL_TLS_CLIENT)
        context.server_name = access.server_name
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    config = TlsConfig(
        authorities=None if access.is_insecure else access.authority or None,
        trusts_system=not (access.is_insecure or access.authority),
        verifies=not access.is_insecure,
        certificate=identity.certificate or None,
        key=identity.key,
        factory=new_context,
    )
    try:
        return build_context(config)
    except BadAuthorities:
        raise Refusal(f"the certificate authority of {access.origin} is not a PEM certificate") from None
    except OSError as error:
        raise Refusal(
            f"cannot load the client certificate of {access.origin}, "
            f"which must be PEM with a matching key that is not encrypted: {error}"
        ) from None


def proxy_for(access: Access, scheme: str, host: str) -> str | None:
    if access.proxy:
        return access.proxy
    # A pod's proxy settings are for leaving the cluster, and seldom exempt the API server's address.
    if not access.context:
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(scheme)
    if not proxy or host == "localhost" or _is_in_exempt_network(host, proxies.get("no", "")):
        return None
    return None if urllib.request.proxy_bypass(host) else proxy if "://" in proxy else f"http://{proxy}"


def _is_in_exempt_network(host: str, no_proxy: str) -> bool:
    """kubectl exempts loopback, and reads CIDR ranges in NO_PROXY. urllib does neither."""
    for network in ("127.0.0.0/8", "::1", *no_proxy.split(",")):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(network.strip(), strict=False):
                return True
    return False
