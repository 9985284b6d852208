"""Requests for the EndpointSlices of one service, which another thread can interrupt."""

from __future__ import annotations

import contextlib
import json
import socket
import ssl
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any
from urllib.parse import quote

import httpx

from .access import Access, Identity
from .credentials import Credentials
from .problems import Forbidden, Problem, Refusal, Throttled, Unauthorized
from .route import proxy_for, tls_context
from .service import ServicePort

CONNECT_TIMEOUT = 5.0  # also the longest that an interruption takes, since connecting cannot be cut short
REPLY_TIMEOUT = 10.0  # a list of one service takes milliseconds, and a frozen server never ends a request
_MAX_QUOTED = 500  # characters of an error's body, which a proxy may make a whole page


class Api:
    """Each request has a connection of its own, made with the credentials of that moment."""

    def __init__(self, target: ServicePort, credentials: Credentials, stopped: threading.Event) -> None:
        self.namespace = target.namespace or ""  # known after the first request, if the target has none
        self._target, self._credentials, self._stopped = target, credentials, stopped
        self._server = "the Kubernetes API server"
        self._token = ""
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None

    def list(self) -> dict[str, Any]:
        with self._request({}, REPLY_TIMEOUT) as response:
            return self._decode(response.read(), "items")

    def watch(self, version: str, seconds: int) -> Generator[dict[str, Any], None, None]:
        """The changes since `version`, until the server ends the watch after `seconds`."""
        query = {"watch": "1", "resourceVersion": version, "allowWatchBookmarks": "1", "timeoutSeconds": str(seconds)}
        with self._request(query, seconds + REPLY_TIMEOUT) as response:
            for line in _lines(response.iter_bytes()):
                event = self._decode(line, "object")
                if event.get("type") == "ERROR":
                    status = event["object"]
                    cause = self._safe(f"{status.get('code')}: {status.get('message')}")
                    raise Problem(f"{self._server} ended the watch with {cause}")
                yield event

    def interrupt(self) -> None:
        """Ends the request that is under way. Call it after setting `stopped`."""
        with self._lock, contextlib.suppress(OSError):
            if self._socket is not None:
                self._socket.shutdown(socket.SHUT_RDWR)  # closing would not wake a thread that reads

    @contextlib.contextmanager
    def _request(self, query: dict[str, str], read_timeout: float) -> Iterator[httpx.Response]:
        access = self._credentials.access()
        self.namespace = self._target.namespace or access.namespace
        # Percent-encoding leaves dots as they are, and the path would then lead to every namespace.
        if self.namespace in (".", ".."):
            raise Refusal(f"the namespace of {access.origin} cannot be {self.namespace!r}")
        path = f"/apis/discovery.k8s.io/v1/namespaces/{quote(self.namespace, safe='')}/endpointslices"
        query = {"labelSelector": f"kubernetes.io/service-name={self._target.service}", **query}
        timeout = httpx.Timeout(CONNECT_TIMEOUT, read=read_timeout)
        try:
            with (
                self._client(access) as client,
                client.stream(
                    "GET", path, params=query, timeout=timeout, extensions={"trace": self._trace}
                ) as response,
            ):
                if response.status_code != httpx.codes.OK:
                    raise self._explain(response, access)
                self._credentials.keep_to(access)
                yield response
        except httpx.TimeoutException:
            raise Problem(f"{self._server} does not answer") from None
        except httpx.HTTPError as error:
            cause = self._safe(str(error) or type(error).__name__)
            if _is_untrusted(error):
                raise Refusal(f"{self._server} is not trusted by {access.origin}: {cause}") from None
            raise Problem(f"the connection to {self._server} failed: {cause}") from None
        finally:
            self._hold(None)

    def _client(self, access: Access) -> httpx.Client:
        try:
            url = httpx.URL(access.server)
        except (httpx.InvalidURL, ValueError):
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
            raise Refusal(f"the server of {access.origin} is not a URL such as https://host:6443")
        self._server = f"the Kubernetes API server at {url.netloc.decode()}"
        # As in kubectl, credentials go only over TLS. `kubectl proxy` adds its own.
        identity = self._credentials.identity(access, self._stopped) if url.scheme == "https" else Identity()
        self._token = identity.token
        headers = [("Accept", "application/json"), ("User-Agent", "resilient-infer"), *access.headers]
        if identity.token:
            headers.append(("Authorization", f"{identity.scheme} {identity.token}"))
        encoded = httpx.Headers(headers, encoding="utf-8")  # the names of users need not be ASCII
        context, proxy = tls_context(access, identity), proxy_for(access, url.scheme, url.host)
        try:
            return httpx.Client(base_url=url, headers=encoded, verify=context, proxy=proxy, trust_env=False)
        except ImportError:
            raise Refusal(f"the SOCKS proxy of {access.origin} needs `pip install httpx[socks]`") from None
        except (httpx.InvalidURL, ValueError):
            # These errors would quote the proxy's password.
            raise Refusal(f"the proxy of {access.origin} is not an http, https or socks5 URL") from None

    def _trace(self, event: str, info: dict[str, Any]) -> None:
        if event.endswith(".connect_tcp.complete"):
            # Keep a duplicate of the socket, since TLS takes the descriptor away from the original.
            self._hold(info["return_value"].get_extra_info("socket").dup())
            if self._stopped.is_set():
                self.interrupt()

    def _hold(self, new: socket.socket | None) -> None:
        with self._lock:
            old, self._socket = self._socket, new
        if old is not None:
            old.close()

    def _explain(self, response: httpx.Response, access: Access) -> Problem:
        response.read()
        try:
            message = self._safe(response.json()["message"])
        except (ValueError, LookupError, TypeError, AttributeError):
            message = self._safe(response.text)
        code = response.status_code
        summary = f"{self._server} answered {code}: {message}"
        if code == httpx.codes.UNAUTHORIZED:
            self._credentials.rejected()
            cause = f"The credentials of {access.origin} are missing, wrong or expired"
            return Unauthorized(". ".join(filter(None, (summary, cause, access.advice))))
        if code == httpx.codes.FORBIDDEN:
            return Forbidden(summary, message, self.namespace)
        if code == httpx.codes.NOT_FOUND:  # an unknown service or namespace is an empty list
            return Refusal(f"{summary}. Check the server of {access.origin}, which must be Kubernetes 1.21 or later")
        if code == httpx.codes.BAD_REQUEST:
            return Refusal(summary)
        seconds = response.headers.get("Retry-After", "")  # the API server never gives a date
        return Throttled(summary, float(seconds)) if seconds.isdecimal() else Problem(summary)

    def _decode(self, body: bytes, key: str) -> dict[str, Any]:
        with contextlib.suppress(ValueError):
            if isinstance(decoded := json.loads(body), dict) and key in decoded:
                return decoded
        raise Problem(f"{self._server} sent something other than EndpointSlices")

    def _safe(self, text: str) -> str:
        """Removes the credentials, since a proxy's error page may repeat the request's headers."""
        text = text.replace(self._token, "[token]") if self._token else text
        return " ".join(text.split())[:_MAX_QUOTED]


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """httpx's `iter_lines` also splits at characters that JSON leaves unescaped, such as U+0085."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from filter(bytes.strip, lines)


def _is_untrusted(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None
