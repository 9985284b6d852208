"""What all protocols share: looking up a reply in the tables of failures, and the steps of a probe."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .._core.terms import CallSpec, Finding, Kind, ProbeResult, Progress, Question, Scope, Server, Verdict
from .._records import Outcome
from .._transport.base import Reply, Source
from .._triton.core.terms import TritonSpec, UnknownRegion
from . import grpc_status, http_status, kserve, mlserver, modelmesh, torchserve, triton
from .base import ANY_STATUS, FAULT, LOST, REJECTED, SUCCESS, Change, Replies, doubted, header, proven

Ask = Callable[[Any], Reply]

UNKNOWN_SERVER = Server(survives_cancel=False, answers_while_busy=False)

_NO = Verdict(Outcome.NOT_READY, scope=Scope.MODEL, is_answer=True)
_UNDELIVERED = (Outcome.NOT_SENT, Outcome.LOST)
# Most servers speak more than one protocol, and no two share a wording, so every protocol reads them all.
_TABLES = (torchserve.classify, triton.classify, kserve.classify, mlserver.classify)


class Family(ABC):
    is_grpc = lists_models = False
    on_other_wire = ""

    @abstractmethod
    def question(self, question: Question, model: str, version: str = "") -> Any: ...

    @abstractmethod
    def _failure(self, spec: CallSpec, reply: Reply) -> Verdict: ...

    @abstractmethod
    def _yes_or_no(self, reply: Reply) -> bool | None:
        """The answer of a health method. None if the reply is not one."""

    @abstractmethod
    def _identify(self, ask: Ask) -> Server | None:
        """None if the server could not be asked."""

    @abstractmethod
    def _find_model(self, ask: Ask, model: tuple[str, str], health: Reply, server: Server | None) -> Finding:
        """`health` is the server's reply about itself."""

    def classify(self, spec: CallSpec, message: Any, reply: Reply) -> Verdict:
        if reply.status == "OK":
            return SUCCESS if spec.kind is not Kind.CHECK or self._yes_or_no(reply) else _NO
        if isinstance(message, Change) and reply.status in message.needless and _names(reply, message.model):
            return SUCCESS  # a gateway's 404 does not name the model
        if reply.status == ANY_STATUS:  # on a stream, a model that raised cannot be told from a bad request
            return _by_source(spec, triton.classify(spec, reply) or REJECTED, reply.source, raised=REJECTED)
        verdict = _by_source(spec, self._failure(spec, reply), reply.source, raised=FAULT)
        if spec.kind is Kind.CHECK and self._means_no(reply, verdict):
            # Keep the outcome of a proxy's error, or it would count as a reply from the server and end its ejection.
            return replace(verdict, is_answer=True) if verdict.outcome in _UNDELIVERED else _NO
        if TritonSpec.of(spec).stream is not None and verdict.outcome not in (Outcome.NOT_SENT, Outcome.CALLER_ERROR):
            # A stream that requests share broke, so any of them may have run.
            return replace(LOST, waiting_helps=verdict.waiting_helps and verdict.scope is not Scope.QUEUE)
        return verdict

    def _means_no(self, reply: Reply, verdict: Verdict) -> bool:
        """Whether a health method returns False for this failure, where otherwise it would raise."""
        return verdict.outcome in (Outcome.NOT_READY, Outcome.UNKNOWN_MODEL) or self._yes_or_no(reply) is False

    def probe(self, ask: Ask, model: tuple[str, str] | None, identify: bool) -> ProbeResult:
        health = ask(self.question(Question.SERVER_READY, ""))
        outcome = self._outcome(health)
        if outcome is Outcome.DEADLINE:
            return ProbeResult(Finding.SILENT)
        if outcome in _UNDELIVERED:
            return ProbeResult(Finding.UNREACHABLE, reply=health)
        server = self._identify(ask) if identify or model else None
        return ProbeResult(Finding.ANSWERED if model is None else self._find_model(ask, model, health, server), server)

    def is_serving(self, spec: CallSpec, reply: Reply) -> bool | None:
        verdict = SUCCESS if reply.status == "OK" else self._failure(CallSpec(Kind.QUERY, spec.model), reply)
        is_lost_by_proxy = verdict.progress is Progress.LOST and verdict.scope is Scope.ENDPOINT
        if is_lost_by_proxy or verdict.progress is Progress.PROBABLY_NOT_RUN:
            return None  # a proxy replied, so the server's answer is not known
        is_away = verdict.outcome in (*_UNDELIVERED, Outcome.NOT_READY, Outcome.UNKNOWN_MODEL)
        return False if is_away else self._yes_or_no(reply)

    def _outcome(self, reply: Reply) -> Outcome:
        return self.classify(CallSpec(Kind.QUERY), None, reply).outcome

    def answer(self, question: Question, reply: Reply) -> object:
        return self._yes_or_no(reply)

    def merge(self, spec: CallSpec, replies: list[Reply]) -> Reply:
        return Replies("OK", each=replies)

    def list_models(self, ask: Ask) -> list[str] | None:
        return None


class OverGrpc(Family):
    is_grpc = True
    on_other_wire = "pass protocol='v2-http' ('kserve-v1' for KServe's V1 routes, 'torchserve-http' for TorchServe)"

    def _failure(self, spec: CallSpec, reply: Reply) -> Verdict:
        words = modelmesh.unwrapped(spec.model, reply)
        verdict = next(filter(None, (table(spec, words) for table in _TABLES)), None) or grpc_status.classify(reply)
        return replace(verdict, retry_after=grpc_status.pushback(reply)) if verdict.outcome is Outcome.BUSY else verdict


class OverHttp(Family):
    on_other_wire = "pass protocol='v2-grpc' ('torchserve-grpc' for TorchServe)"

    def _failure(self, spec: CallSpec, reply: Reply) -> Verdict:
        verdict = self._look_up(spec, reply)
        is_for_now = verdict.outcome in (Outcome.BUSY, Outcome.NOT_READY, Outcome.NOT_SENT)
        return replace(verdict, retry_after=http_status.retry_after(reply)) if is_for_now else verdict

    def _look_up(self, spec: CallSpec, reply: Reply) -> Verdict:
        if (text := http_status.server_words(reply)) is not None:
            words = Reply(reply.status, message=text)
            # KServe and MLServer run on uvicorn. Triton's text from one of them was passed on by a model that has run.
            is_python = header(reply, "server") == "uvicorn"
            for table in _TABLES:
                if not (is_python and table is triton.classify) and (verdict := table(spec, words)):
                    is_own = table is torchserve.classify and not is_python and http_status.is_torchserves(reply)
                    return proven(verdict) if is_own else verdict
        return http_status.classify(reply)

    def _means_no(self, reply: Reply, verdict: Verdict) -> bool:
        return super()._means_no(reply, verdict) or (reply.status.isdigit() and verdict.outcome in _UNDELIVERED)

    def _yes_or_no(self, reply: Reply) -> bool | None:
        if reply.status == "OK":  # older KServe says no with a 200
            return http_status.json_object(reply).get("ready") not in (False, "False")
        words = http_status.server_words(reply)
        if reply.status == "400":  # MLServer says no with an empty 400, and so does Triton about the server
            return False if words in (None, triton.MODEL_NOT_READY) else None
        return False if reply.status == "503" and words is not None else None  # KServe says no with a 503


def _by_source(spec: CallSpec, verdict: Verdict, source: Source | None, *, raised: Verdict) -> Verdict:
    """Corrects a table's verdict if it is known who produced the error. `raised` is the verdict if the model did."""
    is_about_connection = verdict.is_refusal and verdict.scope is Scope.ENDPOINT
    is_about_server = verdict.progress is Progress.UNCONFIRMED or isinstance(verdict, UnknownRegion)
    if source is Source.MODEL and (is_about_connection or is_about_server):
        return raised
    if source is Source.FRONT_END or spec.kind in (Kind.QUERY, Kind.CHECK, Kind.CONTROL):  # no model had the request
        return proven(verdict)
    return doubted(verdict) if source is Source.IN_DOUBT else verdict


def _names(reply: Reply, model: str) -> bool:
    words = http_status.server_words(reply) if reply.status.isdigit() else reply.message
    return words is not None and words.startswith("Model ") and model in words


def finding(is_ready: bool | None) -> Finding:
    return {True: Finding.READY, False: Finding.NOT_READY, None: Finding.ANSWERED}[is_ready]
