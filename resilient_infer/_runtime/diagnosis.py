"""Finds the cause of a newcomer's first failures by asking the server, which blocks.

It is done only for a target or a model that has never answered, so a service at work pays nothing for it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from time import monotonic

from .._core.terms import Route, Verdict
from .._protocols.base import TLS_REFUSED, ServerProtocol
from .._protocols.family import Ask
from .._records import Outcome
from .._transport.base import Headers, Reply, Transport
from .._transport.port import inspect_port, may_be_wrong_port
from .._transport.tls import name_of
from ..discovery._target import Target

PORT_TIMEOUT = 1.5  # for three short exchanges, so that the error still comes within two seconds
LIST_TIMEOUT = 0.5  # a server lists its models in milliseconds, and the caller's error waits for this
FINDING_HOLDS = 2.0  # so that a loop of failing calls does not ask each time
MODELS_SHOWN = 20
MAX_FINDINGS = 1024

_OTHER_WIRE = replace(TLS_REFUSED, why="its port speaks another protocol")


class Diagnosis:
    def __init__(
        self, target: Target, transport: Transport, protocol: ServerProtocol, has_answered: Callable[[], bool]
    ) -> None:
        self._targets, self._transport, self._protocol = target.parts or (target,), transport, protocol
        self._has_answered = has_answered
        self._findings: dict[Hashable, tuple[str, float]] = {}  # the advice, and until when it holds

    def doubts_port(self, route: Route, failure: Reply, verdict: Verdict | None = None) -> bool:
        """A failure that ends its call in any case is looked into even if something has answered."""
        if not (may_be_wrong_port(failure) and self._transport.is_direct(route)):
            return False
        if verdict is not None and not (verdict.is_refusal or verdict.outcome is Outcome.LOST):
            return False  # they are a model's words
        return (verdict is not None and verdict.outcome is Outcome.CALLER_ERROR) or not self._has_answered()

    def with_port_checked(self, route: Route, failure: Reply, verdict: Verdict) -> tuple[Verdict, Reply]:
        advice = self._on_port(route)
        return _OTHER_WIRE if advice else verdict, replace(failure, advice=advice)

    def is_wrong_port(self, route: Route, failure: Reply) -> bool:
        return self.doubts_port(route, failure) and bool(self._on_port(route))

    def on_models(self, route: Route, headers: Headers, ask: Ask) -> str:
        """What a server lists may depend on who asks, so it is remembered for these headers alone."""
        return self._recall((route.address, hash(repr(headers))), partial(self._list_models, route, ask))

    def _on_port(self, route: Route) -> str:
        return self._recall(route.address, partial(self._inspect_port, route))

    def _recall(self, key: Hashable, find: Callable[[], str]) -> str:
        advice, until = self._findings.get(key, ("", 0.0))
        if monotonic() >= until:
            advice = find()
            if len(self._findings) >= MAX_FINDINGS:
                self._findings = {}
            self._findings[key] = advice, monotonic() + FINDING_HOLDS
        return advice

    def _list_models(self, route: Route, ask: Ask) -> str:
        if (names := self._protocol.list_models(ask)) is None:
            return ""
        more = f" and {len(names) - MODELS_SHOWN} more" * (len(names) > MODELS_SHOWN)
        return f"{route.address} has loaded {', '.join(map(repr, names[:MODELS_SHOWN])) or 'no model'}{more}"

    def _inspect_port(self, route: Route) -> str:
        address, is_grpc = route.address, self._protocol.is_grpc
        port = inspect_port(address, name_of(self._targets[route.priority].authority or address), PORT_TIMEOUT)
        if not port.speaks_only_other(is_grpc=is_grpc):
            return ""
        theirs, wanted = ("HTTP", "gRPC") if is_grpc else ("gRPC", "HTTP")
        instead = self._protocol.on_other_wire and f", or {self._protocol.on_other_wire}"
        return f"{address} speaks {theirs}, and this client {wanted}. Use the server's {wanted} port{instead}"
