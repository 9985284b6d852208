"""The native client's arguments for HTTP, which it takes in httpx's terms."""

from __future__ import annotations

import base64
import importlib.util
import ssl
from dataclasses import dataclass
from typing import Any

import certifi
import httpx

from .._transport.http_terms import Proxy, header_value
from .._transport.tls import TlsConfig, build_context, follow

_PROXY_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}
# Trusts the system's authorities as well as certifi's, as httpx does for a proxy.
SYSTEM_TLS = TlsConfig(authorities=certifi.where(), trusts_system=True, factory=ssl.create_default_context)


@dataclass(frozen=True)
class HttpOptions:
    auth: Any = None
    proxy: Any = None
    http2: bool = False

    def check(self) -> None:
        auth, proxy = self.auth, self.proxy
        is_pair = isinstance(auth, tuple) and len(auth) == 2 and all(isinstance(part, str | bytes) for part in auth)
        if not (auth is None or is_pair or isinstance(auth, httpx.Auth) or callable(auth)):
            raise TypeError("auth must be an httpx.Auth, a function of the request, or a tuple of user and password")
        if not (proxy is None or isinstance(proxy, str | httpx.URL | httpx.Proxy)):
            raise TypeError(f"proxy must be a URL or an httpx.Proxy, not a {type(proxy).__name__}")
        if self.http2 and importlib.util.find_spec("h2") is None:
            raise ImportError("http2=True needs the package h2: pip install 'resilient-infer[http2]'")

    @property
    def alpn(self) -> tuple[str, ...]:
        return ("http/1.1", "h2") if self.http2 else ("http/1.1",)

    def parsed_proxy(self) -> Proxy | None:
        if self.proxy is None:
            return None
        given = self.proxy if isinstance(self.proxy, httpx.Proxy) else httpx.Proxy(self.proxy)
        url, login = given.url, given.raw_auth
        address = url.netloc.decode() + ("" if url.port else f":{_PROXY_PORTS[url.scheme]}")
        if url.scheme.startswith("socks"):
            return Proxy(address, is_socks=True, login=login)
        headers = [(name.decode(), header_value(name.decode(), value)) for name, value in given.headers.raw]
        if login is not None:
            headers.append(("Proxy-Authorization", b"Basic " + base64.b64encode(b":".join(login))))
        tls = (given.ssl_context or follow(SYSTEM_TLS, build_context)()) if url.scheme == "https" else None
        return Proxy(address, tls=tls, headers=tuple(headers))
