"""The questions put to one replica."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Literal

from ..._codec.errors import Malformed
from ..._core.terms import CallSpec, Kind, Question, Route
from ..._native.codec import Codec, Encoded
from ..._native.tls import Tls
from ..._native.v2_grpc_messages import parse
from ..._protocols import messages
from ..._protocols.base import ServerProtocol
from ..._protocols.http_status import error_text, json_object
from ..._protocols.native import PROTOCOLS
from ..._protocols.v2 import V2Http, name_and_version
from ..._records import Outcome
from ..._runtime.request import time_until
from ..._runtime.session import Session
from ..._transport.base import Connection, Headers, Reply
from ..._transport.http_terms import HttpMessage, is_web_page
from ..._transport.tls import name_of
from .port import Port, inspect_port

State = Literal["ready", "not ready", "unreachable", "no answer", "error", "leaving", "not checked"]

_STATES: dict[Outcome, State] = {Outcome.NOT_SENT: "unreachable", Outcome.DEADLINE: "no answer"}
# The status shown for a 200 that is a web page, as from a gateway's sign-in or a site that serves every path.
WEB_PAGE = "web page"
UNROUTED = ("404", "405", "UNIMPLEMENTED", WEB_PAGE)


@dataclass
class Result:
    """`state` is that of the model, if one was named and the protocol can tell."""

    address: str
    state: State
    server: str = ""
    version: str = ""
    round_trip: float | None = None
    models: dict[str, list[str]] | None = None  # the ready ones and their versions; None if it does not say
    error: str = ""
    status: str = ""  # of the reply that was the error
    port: Port | None = None
    other_protocol: str = ""  # one that the replica answers, if it does not know ours


@dataclass
class Exam:
    session: Session
    codec: Codec
    tls: Tls | None
    headers: Headers = field(repr=False)
    model: str
    timeout: float

    @property
    def protocol(self) -> str:
        return self.codec.name

    @property
    def is_grpc(self) -> bool:
        return self.protocol.endswith("grpc")

    @property
    def can_ask_about_model(self) -> bool:
        try:
            self.codec.check_readiness(self.model)
        except NotImplementedError:
            return False
        return True

    def examine(self, address: str) -> Result:
        """Takes the timeout at most, and as long again to look into a failure."""
        runtime, result = self.session.runtime, Result(address, "error")
        try:
            with contextlib.closing(runtime.transport.connect(Route(address))) as connection:
                _Visit(self, connection, result).run()
        except Exception as error:
            result.state, result.error = "error", f"{type(error).__name__}: {error}"
        if result.round_trip is None and not result.other_protocol and result.status != WEB_PAGE:
            name = (self.tls and self.tls.server_name) or name_of(runtime.target.authority or address)
            result.port = inspect_port(address, name, self.timeout)
        return result


class _Visit:
    def __init__(self, exam: Exam, connection: Connection, result: Result) -> None:
        self._exam, self._connection, self._result = exam, connection, result
        self._protocol = exam.session.runtime.protocol
        self._deadline = monotonic() + exam.timeout

    def run(self) -> None:
        exam, result = self._exam, self._result
        if not self._check(""):
            if result.status in UNROUTED:
                result.other_protocol = self._other_protocol()
            return
        # Time a second question, since the first also had to connect.
        started = monotonic()
        if not self._check(""):
            return
        result.round_trip = monotonic() - started
        self._identify()
        if not exam.model:
            result.models = self._all_models()
        elif exam.can_ask_about_model and self._check(exam.model):
            result.models = {exam.model: self._versions()} if result.state == "ready" else {}

    def _ask(self, message: object) -> Reply:
        return self._connection.call(message, self._exam.headers, time_until(self._deadline))

    def _readiness(self, protocol: ServerProtocol, model: str) -> tuple[State, Reply]:
        message = protocol.question(Question.MODEL_READY if model else Question.SERVER_READY, model)
        reply = self._ask(message)
        if reply.status == "OK" and is_web_page(reply.body):
            return "error", Reply(WEB_PAGE, message="the reply is a web page")
        verdict = protocol.classify(CallSpec(Kind.CHECK, model), message, reply)
        if verdict.outcome is Outcome.SUCCESS:
            return "ready", reply
        is_no = verdict.outcome is Outcome.NOT_READY or (model and reply.status in ("404", "NOT_FOUND"))
        return "not ready" if is_no else _STATES.get(verdict.outcome, "error"), reply

    def _check(self, model: str) -> bool:
        """Asks whether it is ready. True if it gave an answer, be that yes or no."""
        result = self._result
        result.state, reply = self._readiness(self._protocol, model)
        if result.state in ("ready", "not ready"):
            return True
        result.status, result.error = reply.status, error_text(reply)
        return False

    def _other_protocol(self) -> str:
        alike = (name for name in PROTOCOLS if name.endswith("grpc") == self._exam.is_grpc)
        return next((name for name in alike if self._readiness(PROTOCOLS[name](), "")[0] == "ready"), "")

    def _fetch(self, encoded: Encoded[dict[str, Any]]) -> dict[str, Any]:
        reply = self._ask(encoded.message)
        with contextlib.suppress(Malformed):
            return encoded.decode(reply) if reply.status == "OK" else {}
        return {}

    def _identify(self) -> None:
        protocol = self._exam.protocol
        if protocol.startswith("v2"):
            about = self._fetch(self._exam.codec.metadata("", ""))
        elif protocol == "kserve-v1":  # KServe speaks V2 on the same port
            about = self._fetch(Encoded(V2Http().question(Question.SERVER, ""), json_object))
        else:
            info = None if self._exam.is_grpc else json_object(self._ask(HttpMessage("OPTIONS", ""))).get("info")
            about = {"name": "torchserve", "version": info.get("version") if isinstance(info, dict) else ""}
        self._result.server, self._result.version = name_and_version(about)

    def _versions(self) -> list[str]:
        if not self._exam.protocol.startswith("v2"):
            return []
        versions = self._fetch(self._exam.codec.metadata(self._exam.model, "")).get("versions")
        return _in_order(versions) if isinstance(versions, list) else []

    def _all_models(self) -> dict[str, list[str]] | None:
        if self._exam.protocol == "kserve-v1":
            names = json_object(self._ask(self._protocol.question(Question.SERVER_READY, ""))).get("models")
            return {str(name): [] for name in names} if isinstance(names, list) else None
        if not self._exam.protocol.startswith("v2"):
            return None
        message = self._protocol.question(Question.INDEX, "")
        reply = self._ask(message if self._exam.is_grpc else HttpMessage(message.method, message.path, b"{}"))
        if reply.status != "OK":
            return None
        models: dict[str, list[object]] = {}
        try:
            for name, version, state in _index(reply, is_grpc=self._exam.is_grpc):
                if state in ("READY", "State.READY"):  # the second is MLServer's, over gRPC
                    models.setdefault(str(name), []).append(version)
        except (Malformed, ValueError, TypeError, AttributeError):
            return None
        return {name: _in_order(versions) for name, versions in sorted(models.items())}


def _index(reply: Reply, *, is_grpc: bool) -> list[tuple[object, object, object]]:
    if is_grpc:
        return [
            (each.name, each.version, each.state) for each in parse(messages.RepositoryIndexResponse, reply.body).models
        ]
    return [(each.get("name"), each.get("version"), each.get("state")) for each in json.loads(reply.body)]


def _in_order(versions: list[object]) -> list[str]:
    return sorted({str(each) for each in versions if each}, key=lambda version: (len(version), version))
