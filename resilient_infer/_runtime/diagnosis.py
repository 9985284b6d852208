"""Finds the cause of a newcomer's first failures, by asking the server. This blocks, so it runs on a thread of its own.

It is done only for a target or a model that has never answered, so a service at work pays nothing for it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

from .._core.endpoints import Attempt
from .._core.terms import Route, Verdict
from .._protocols.base import TLS_REFUSED, ServerProtocol
from .._records import Outcome
from .._transport.base import Reply, Transport
from .._transport.port import inspect_port, may_be_wrong_port
from .._transport.tls import name_of
from ..discovery._target import Target

PORT_TIMEOUT = 1.5  # for three short exchanges, so that the error still comes within two seconds
FINDING_HOLDS = 2.0  # so that a loop of failing calls does not ask each time
MODELS_SHOWN = 20
MAX_FINDINGS = 1024

_OTHER_WIRE = replace(TLS_REFUSED, why="its port speaks another protocol")

Ask = Callable[[Any], Reply]


class Diagnosis:
    def __init__(
        self, target: Target, transport: Transport, protocol: ServerProtocol, has_answered: Callable[[], bool]
    ) -> None:
        self._targets, self._transport, self._protocol = target.parts or (target,), transport, protocol
        self._has_answered = has_answered
        self._findings: dict[tuple[str, str], tuple[str, float]] = {}  # the advice, and until when it holds

    def applies(self, attempt: Attempt, verdict: Verdict, reply: Reply) -> bool:
        if verdict.outcome is Outcome.UNKNOWN_MODEL:
            return self._protocol.lists_models and not attempt.candidate.model.was_seen
        return (verdict.is_refusal or verdict.outcome is Outcome.LOST) and self._doubts_port(attempt.route, reply)

    def explain(self, attempt: Attempt, verdict: Verdict, reply: Reply, ask: Ask) -> tuple[Verdict, Reply]:
        route = attempt.route
        if verdict.outcome is Outcome.UNKNOWN_MODEL:
            return verdict, replace(reply, advice=self._recall("models", route, partial(self._of_models, route, ask)))
        advice = self._recall("port", route, partial(self._of_port, route))
        return _OTHER_WIRE if advice else verdict, replace(reply, advice=advice)

    def is_wrong_port(self, route: Route, failure: Reply) -> bool:
        return self._doubts_port(route, failure) and bool(self._recall("port", route, partial(self._of_port, route)))

    def _doubts_port(self, route: Route, failure: Reply) -> bool:
        return may_be_wrong_port(failure) and self._transport.is_direct(route) and not self._has_answered()

    def _recall(self, subject: str, route: Route, find: Callable[[], str]) -> str:
        advice, until = self._findings.get((subject, route.address), ("", 0.0))
        if monotonic() >= until:
            advice = find()
            if len(self._findings) >= MAX_FINDINGS:
                self._findings = {}
            self._findings[subject, route.address] = advice, monotonic() + FINDING_HOLDS
        return advice

    def _of_models(self, route: Route, ask: Ask) -> str:
        if (names := self._protocol.list_models(ask)) is None:
            return ""
        more = f" and {len(names) - MODELS_SHOWN} more" * (len(names) > MODELS_SHOWN)
        return f"{route.address} has loaded {', '.join(map(repr, names[:MODELS_SHOWN])) or 'no model'}{more}"

    def _of_port(self, route: Route) -> str:
        address, is_grpc = route.address, self._protocol.is_grpc
        port = inspect_port(address, name_of(self._targets[route.priority].authority or address), PORT_TIMEOUT)
        ours, other = (port.speaks_grpc, port.speaks_http) if is_grpc else (port.speaks_http, port.speaks_grpc)
        if ours or not other:
            return ""
        theirs, wanted = ("HTTP", "gRPC") if is_grpc else ("gRPC", "HTTP")
        instead = self._protocol.on_other_wire and f", or {self._protocol.on_other_wire}"
        return f"{address} speaks {theirs}, and this client {wanted}. Use the server's {wanted} port{instead}"
