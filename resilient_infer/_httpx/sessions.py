"""The sessions of one transport: one for each API that its requests have used, and each prefix of its paths."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import httpx

from .._native.http_options import HttpOptions
from .._native.sessions import Security, open_http, security_for
from .._records import Replica
from .._runtime.session import Session
from .._transport.http_terms import HttpSettings
from ..discovery._target import Destination, Url, parse_url
from ..policy import Policy
from .routes import PLAIN, Api

MAX_SESSIONS = 64  # paths are the caller's own, so there can be any number of prefixes


class Sessions:
    def __init__(self, url: Url, policy: Policy | None, tls: Security, options: HttpOptions) -> None:
        self._tls, self._options = tls, options
        self._destination = parse_url(url, http=True, tls=bool(tls))
        self._secure: Destination | None = None  # for requests with https://; parsed now, since [targets] can change
        with contextlib.suppress(ValueError):
            self._secure = parse_url(url, http=True, tls=True)
        self.base_path = self._destination.base_path
        self._unused = self._open(PLAIN, "", policy, needs_tls=False)  # so that bad arguments are refused now
        self.policy = self._unused.policy
        self._by_route: dict[tuple[Api, str, bool], Session] = {}

    def get(self, api: Api, prefix: str, scheme: str) -> Session:
        if scheme not in ("http", "https"):
            raise httpx.UnsupportedProtocol("the URL of a request must begin with 'http://' or 'https://'")
        key = api, prefix, scheme == "https" and not self._destination.tls
        if (session := self._by_route.get(key)) is None:
            session = self._by_route.setdefault(key, self._open(api, prefix, self.policy, needs_tls=key[2]))
            for oldest in list(self._by_route)[:-MAX_SESSIONS]:
                self._by_route.pop(oldest, None)  # its calls keep it for as long as they need it
        return session

    def _open(self, api: Api, prefix: str, policy: Policy | None, *, needs_tls: bool) -> Session:
        destination = self._secure if needs_tls else self._destination
        if destination is None:  # what was meant for https is never sent in the clear
            raise httpx.UnsupportedProtocol("the URL of the request has https://, and the target has http://")
        target, transport = open_http(
            destination._replace(base_path=prefix),
            security_for(destination, self._tls),
            self._options,
            HttpSettings(is_verbatim=True, ping_path=api.ping_path),
        )
        transport.wire = replace(transport.wire, **dict(api.wire))
        return Session(target, transport, api.protocol(), policy)

    def replicas(self) -> tuple[Replica, ...]:
        return tuple(each for session in list(self._by_route.values()) or [self._unused] for each in session.replicas())

    def close(self) -> None:
        """Later requests open new ones, as they open new connections in httpx's own transports."""
        self._unused.close()
        with contextlib.suppress(KeyError):
            while True:
                self._by_route.popitem()[1].close()
