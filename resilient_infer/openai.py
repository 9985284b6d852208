"""OpenAI's own clients, over our transport. `base_url` may be any target, such as "a:8000,b:8000/v1"."""

from __future__ import annotations

import logging
import os
import re
import ssl
import urllib.request
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx

try:
    import openai
except ModuleNotFoundError as error:
    raise ImportError("resilient_infer.openai needs OpenAI's SDK: pip install 'resilient-infer[openai]'") from error

from ._httpx.transports import AsyncTransport, Transport
from ._native.http_options import SYSTEM_TLS
from ._native.tls import Tls
from ._transport.tls import build_context, follow
from .discovery._address import split_scheme
from .discovery._target import Destination, Url, parse_url, redirects_of
from .policy import Policy

__all__ = ["AsyncOpenAI", "OpenAI"]

_log = logging.getLogger("resilient_infer")

# The SDK needs a URL, which a list or a service is not. This name never resolves, and is never sent.
_REPLICAS = "replicas.invalid"
# The SDK's own ten minutes. Its 5 s for connecting would also end the wait for a replica, which `max_wait` limits.
_TIMEOUT = httpx.Timeout(600.0)


class _Client(httpx.Client):
    """`settings` are the policy and the TLS that it was made with, for the copies that the SDK makes of a client."""

    settings: tuple[httpx.URL, Policy | None, Any]


class _AsyncClient(httpx.AsyncClient):
    settings: tuple[httpx.URL, Policy | None, Any]


def _arguments(
    base_url: Any, policy: Policy | None, tls: Any, options: dict[str, Any], *, is_async: bool
) -> dict[str, Any]:
    """For the official constructor."""
    given = options.get("http_client")
    if isinstance(base_url, openai.NotGiven):
        base_url = None
    if base_url is None and not (options.get("provider") or options.get("data_residency")):
        base_url = os.environ.get("OPENAI_BASE_URL")
    official = options if base_url is None else options | {"base_url": base_url}
    if isinstance(given, _Client | _AsyncClient):
        url, its_policy, its_tls = given.settings
        if base_url is None or str(base_url).rstrip("/") == str(url).rstrip("/"):
            return official
        given, policy, tls = None, policy or its_policy, tls or its_tls
    if base_url is None or given is not None:
        if policy is not None or tls or not (base_url is None or _as_one_url(base_url)):
            raise ValueError(
                "policy and tls need a base_url"
                if given is None
                else "an http_client is used as it is: make it an httpx client with a resilient_infer transport, "
                "and give that the target, policy and tls"
            )
        if base_url is not None and _is_replaced(base_url):
            _log.warning("[targets] does not replace the base_url of an OpenAI client that is given an http_client")
        return official
    client = _new_client(base_url, policy, tls, is_async=is_async)
    return {"max_retries": 0, **options, "base_url": str(client.settings[0]), "http_client": client}


def _as_one_url(base_url: Any) -> httpx.URL | None:
    """The SDK has a URL type of its own, so that is known only by having a scheme."""
    text = str(base_url).strip() if isinstance(base_url, str) or hasattr(base_url, "scheme") else ""
    is_one = split_scheme(text)[0] in ("http", "https") and not any(each in text.partition("?")[0] for each in ",\n")
    return httpx.URL(text) if is_one else None


def _is_replaced(url: object) -> bool:
    return bool(redirects_of(str(url), http=True))


def _url_for(destination: Destination, host: str, default_path: str) -> httpx.URL:
    return httpx.URL(f"{'https' if destination.tls else 'http'}://{host}{destination.base_path or default_path}")


def _new_client(base_url: Any, policy: Policy | None, tls: Any, *, is_async: bool) -> _Client | _AsyncClient:
    target, security, proxy = base_url, tls, None
    if (url := _as_one_url(base_url)) is None:
        url = _url_for(parse_url(target, http=True, tls=bool(tls)), _REPLICAS, "/v1")
    elif _is_replaced(url):
        destination = parse_url(target := str(url), http=True, tls=bool(tls))
        is_one_host = re.fullmatch(r"(\[.*\]|[\w.-]+):\d+", destination.target.label)
        url = _url_for(destination, destination.target.label if is_one_host else _REPLICAS, "")
    else:
        target = f"{url.scheme}://{url.netloc.decode()}"
    if (
        url.host != _REPLICAS
    ):  # as the SDK does, it follows the environment's proxies and trusts the system's authorities
        proxies = {} if urllib.request.proxy_bypass(url.netloc.decode()) else urllib.request.getproxies()
        if proxy := proxies.get(url.scheme) or proxies.get("all"):
            proxy = proxy if "://" in proxy else f"http://{proxy}"
        security = follow(SYSTEM_TLS, build_context)() if url.scheme == "https" and tls in (True, False) else tls
    transport: Any = (_AsyncTransport if is_async else _Transport)(target, policy=policy, tls=security, proxy=proxy)
    # Only requests for this URL are ours. A redirect to another host goes there, by httpx's own transport.
    mounts = {f"{url.scheme}://{url.netloc.decode()}": transport}
    # Left to make that transport itself, httpx would also mount it for each host in NO_PROXY, ahead of ours.
    elsewhere: Any = httpx.AsyncHTTPTransport() if is_async else httpx.HTTPTransport()
    kind = _AsyncClient if is_async else _Client
    client = kind(transport=elsewhere, mounts=mounts, timeout=_TIMEOUT, follow_redirects=True)
    client.settings = url, policy, tls
    return client


def _without_stand_in(request: httpx.Request) -> httpx.Request:
    if request.headers.get("host") == _REPLICAS:  # each replica is then sent its own name
        del request.headers["host"]
    return request


class _Explained(httpx.SyncByteStream, httpx.AsyncByteStream):
    """The SDK would say only "Connection error." of a stream that was cut. Its own exceptions it leaves as they are."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._inner
        except httpx.TransportError as error:
            raise _explained(error) from error

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for piece in self._inner:
                yield piece
        except httpx.TransportError as error:
            raise _explained(error) from error

    def close(self) -> None:
        self._inner.close()

    async def aclose(self) -> None:
        await self._inner.aclose()


def _explained(error: httpx.TransportError) -> openai.APIConnectionError:
    request: Any = error.request
    is_timeout = isinstance(error, httpx.TimeoutException)
    explained = openai.APITimeoutError(request) if is_timeout else openai.APIConnectionError(request=request)
    explained.message, explained.args = str(error), (str(error),)
    return explained


def _explaining(response: httpx.Response) -> httpx.Response:
    if response.headers.get("content-type", "").startswith("text/event-stream"):
        response.stream = _Explained(response.stream)
    return response


class _Transport(Transport):
    _is_openai_sdk = True

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        return _explaining(super().handle_request(_without_stand_in(request)))


class _AsyncTransport(AsyncTransport):
    _is_openai_sdk = True

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        return _explaining(await super().handle_async_request(_without_stand_in(request)))


class OpenAI(openai.OpenAI):
    """The official class, whose other arguments it takes. Its own retries are off, unless `max_retries` is given.

    Without a `base_url`, or with an `http_client`, it is the official class unchanged.
    """

    def __init__(
        self,
        *,
        base_url: Url | httpx.URL | None = None,
        policy: Policy | None = None,
        tls: bool | Tls | ssl.SSLContext = False,
        **options: Any,
    ) -> None:
        super().__init__(**_arguments(base_url, policy, tls, options, is_async=False))


class AsyncOpenAI(openai.AsyncOpenAI):
    """`OpenAI` for asyncio."""

    def __init__(
        self,
        *,
        base_url: Url | httpx.URL | None = None,
        policy: Policy | None = None,
        tls: bool | Tls | ssl.SSLContext = False,
        **options: Any,
    ) -> None:
        super().__init__(**_arguments(base_url, policy, tls, options, is_async=True))
