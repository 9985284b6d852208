"""The questions put to one replica, as far as all protocols share them."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Literal

from ..._core.terms import CallSpec, Kind, Question, Route
from ..._native.tls import Tls
from ..._protocols.base import ServerProtocol
from ..._protocols.http_status import error_text, json_object
from ..._protocols.native import PROTOCOLS
from ..._protocols.openai import MODELS_PATH, OpenAi
from ..._records import Outcome
from ..._runtime.request import time_until
from ..._runtime.session import Session
from ..._transport.base import Connection, Headers, Reply
from ..._transport.http_terms import HttpMessage, is_web_page
from ..._transport.port import Port, inspect_port
from ..._transport.tls import name_of

State = Literal["ready", "not ready", "unreachable", "needs a key", "no answer", "error", "leaving", "not checked"]

_STATES: dict[Outcome, State] = {Outcome.NOT_SENT: "unreachable", Outcome.DEADLINE: "no answer"}
# The status shown for a 200 that is a web page, as from a gateway's sign-in or a site that serves every path.
WEB_PAGE = "web page"
# The status shown for a 200 from /v1/models in the form of the other protocol that has that route.
OTHER_FORM = "other form"
UNROUTED = ("404", "405", "UNIMPLEMENTED", WEB_PAGE, OTHER_FORM)
UNAUTHORIZED = ("401", "403", "UNAUTHENTICATED", "PERMISSION_DENIED")

OPENAI = "openai"
ALL_PROTOCOLS: dict[str, Callable[[], ServerProtocol]] = {**PROTOCOLS, OPENAI: OpenAi}
KSERVE_PREFIX = "openai"  # of the paths at which KServe speaks OpenAI's protocol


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
    speaks_openai: bool = False  # even if only to refuse us
    has_openai_below: bool = False  # at KServe's prefix
    takes_any_name: bool = False  # for its one model
    cut_streams: dict[str, str] | None = None  # "continued" or "replayed", for "chat" and "completions"


@dataclass
class Exam(ABC):
    session: Session
    protocol: str
    tls: Tls | None
    headers: Headers = field(repr=False)
    model: str
    timeout: float

    @property
    def is_grpc(self) -> bool:
        return self.session.runtime.protocol.is_grpc

    @property
    def can_ask_about_model(self) -> bool:
        return True

    @abstractmethod
    def _visit(self, connection: Connection, result: Result) -> None: ...

    def examine(self, address: str) -> Result:
        """Takes the timeout at most, and as long again to look into a failure."""
        runtime, result = self.session.runtime, Result(address, "error")
        try:
            with contextlib.closing(runtime.transport.connect(Route(address))) as connection:
                self._visit(connection, result)
        except Exception as error:
            result.state, result.error = "error", f"{type(error).__name__}: {error}"
        if result.round_trip is None and not result.other_protocol and result.status not in (WEB_PAGE, OTHER_FORM):
            name = (self.tls and self.tls.server_name) or name_of(runtime.target.authority or address)
            result.port = inspect_port(address, name, self.timeout)
        return result


class Visit:
    def __init__(self, exam: Exam, connection: Connection, result: Result) -> None:
        self._exam, self._connection, self._result = exam, connection, result
        self._protocol = exam.session.runtime.protocol
        self._deadline = monotonic() + exam.timeout

    def _greet(self) -> bool:
        """Asks about the server as a whole. True if it answers in our protocol."""
        result = self._result
        if not self._check(""):
            if result.status in UNROUTED:
                result.other_protocol = self._other_protocol()
            return False
        # Time a second question, since the first also had to connect.
        started = monotonic()
        if not self._check(""):
            return False
        result.round_trip = monotonic() - started
        return True

    def _ask(self, message: object) -> Reply:
        return self._connection.call(message, self._exam.headers, time_until(self._deadline))

    def _readiness(self, protocol: ServerProtocol, model: str) -> tuple[State, Reply]:
        message = protocol.question(Question.MODEL_READY if model else Question.SERVER_READY, model)
        reply = self._ask(message)
        if reply.status == "OK" and is_web_page(reply.body):
            return "error", Reply(WEB_PAGE, message="the reply is a web page")
        if self._is_in_other_form(protocol, message, reply):
            return "error", Reply(OTHER_FORM, message="its list of models is in the form of another protocol")
        verdict = protocol.classify(CallSpec(Kind.CHECK, model), message, reply)
        if verdict.outcome is Outcome.SUCCESS:
            return "ready", reply
        is_no = verdict.outcome is Outcome.NOT_READY or (model and reply.status in ("404", "NOT_FOUND"))
        return "not ready" if is_no else _STATES.get(verdict.outcome, "error"), reply

    def _is_in_other_form(self, protocol: ServerProtocol, message: object, reply: Reply) -> bool:
        is_listing = isinstance(message, HttpMessage) and message.path == MODELS_PATH and reply.status == "OK"
        return is_listing and is_model_list(reply) != isinstance(protocol, OpenAi)

    def _check(self, model: str) -> bool:
        """Asks whether it is ready. True if it gave an answer, be that yes or no."""
        result = self._result
        result.state, reply = self._readiness(self._protocol, model)
        result.speaks_openai = is_model_list(reply) or is_openai_error(reply)
        if result.state in ("ready", "not ready"):
            return True
        result.status, result.error = reply.status, error_text(reply)
        return False

    def _other_protocol(self) -> str:
        alike = (name for name in ALL_PROTOCOLS if ALL_PROTOCOLS[name]().is_grpc == self._exam.is_grpc)
        return next((name for name in alike if self._readiness(ALL_PROTOCOLS[name](), "")[0] == "ready"), "")

    def _has_openai_below(self) -> bool:
        return is_model_list(self._ask(HttpMessage("GET", f"{KSERVE_PREFIX}/{MODELS_PATH}")))


def is_model_list(reply: Reply) -> bool:
    """In OpenAI's form. KServe's V1 has the same route, with only a list of names as "models"."""
    return reply.status == "OK" and isinstance(json_object(reply).get("data"), list)


def is_openai_error(reply: Reply) -> bool:
    """The second form is how vLLM and SGLang refuse a key."""
    error = json_object(reply).get("error")
    return (isinstance(error, dict) and "type" in error) or error == "Unauthorized"
