"""TorchServe's own inference API."""

from __future__ import annotations

from dataclasses import replace

from google.protobuf.message import DecodeError

from .._core.terms import CallSpec, Finding, Question, Scope, Server, Verdict
from .._records import Outcome
from .._transport.base import Reply
from .._transport.grpc import GrpcMessage
from .._transport.http import HttpMessage
from . import http_status, messages, modelmesh, torchserve
from .base import REJECTED, WORKER_RESTARTS, proven
from .family import Ask, Family, OverGrpc, OverHttp
from .paths import versioned_path

DEFAULT_MAX_REQUEST_SIZE = 6_553_500  # TorchServe's, in bytes

# TorchServe stops a worker whose reply is over max_response_size or later than responseTimeout, and sending that
# request again would stop another. It reports this exactly as it does a crash, after which a second try helps. The
# one sign is the request: it is not resent if it is this many times larger than any that the model has answered.
OUTSIZED_FACTOR = 2
SMALL_REQUEST = 1024  # bytes; any model is taken to have answered a request of this size
_KILLED_FROM_OUTSIDE = ("507", "RESOURCE_EXHAUSTED")  # the statuses for a worker that got SIGKILL
_KILLED_ITS_WORKER = replace(WORKER_RESTARTS, outcome=Outcome.CALLER_ERROR, scope=Scope.REQUEST)

# With "Partial Healthy", some of its models work.
_HEALTH = {"Healthy": True, "Partial Healthy": True, "Unhealthy": False}


class _TorchServe(Family):
    def __init__(self) -> None:
        self._largest_answered: dict[str, int] = {}  # the size of a request, for each model

    def classify(self, spec: CallSpec, message: object, reply: Reply) -> Verdict:
        verdict = super().classify(spec, message, reply)
        usual_size = self._largest_answered.get(spec.model, SMALL_REQUEST)
        if verdict.outcome is Outcome.SUCCESS and spec.size > usual_size:
            self._largest_answered[spec.model] = spec.size
        is_outsized = spec.size > OUTSIZED_FACTOR * usual_size
        if is_outsized and verdict == WORKER_RESTARTS and reply.status not in _KILLED_FROM_OUTSIDE:
            return _KILLED_ITS_WORKER
        return verdict

    def _identify(self, ask: Ask) -> Server:
        return torchserve.TRAITS

    def _find_model(self, ask: Ask, model: tuple[str, str], health: Reply, server: Server | None) -> Finding:
        # The inference port cannot say whether a model has workers. READY lets one call try, and a refusal is cheap.
        return Finding.READY if self._yes_or_no(health) else Finding.ANSWERED


class TorchServeGrpc(_TorchServe, OverGrpc):
    def question(self, question: Question, model: str, version: str = "") -> GrpcMessage:
        """Ping is the only method that runs no model."""
        return GrpcMessage(messages.TORCHSERVE_SERVICE + "Ping", b"")

    def _failure(self, spec: CallSpec, reply: Reply) -> Verdict:
        # A request that is too large gets no status: its stream is just reset.
        if reply.status == "CANCELLED" and "RST_STREAM" in reply.message and spec.size > DEFAULT_MAX_REQUEST_SIZE:
            return REJECTED
        own = torchserve.classify(spec, modelmesh.unwrapped(spec.model, reply))
        return super()._failure(spec, reply) if own is None else proven(own)

    def _yes_or_no(self, reply: Reply) -> bool | None:
        try:
            health = messages.TorchServeHealthResponse.FromString(reply.body if reply.status == "OK" else b"").health
        except DecodeError:
            return None
        return _health(Reply("OK", health))


class TorchServeHttp(_TorchServe, OverHttp):
    def question(self, question: Question, model: str, version: str = "") -> HttpMessage:
        if question is Question.MODEL_READY:  # this describes the model if it is registered
            return HttpMessage("OPTIONS", versioned_path("predictions", model, version))
        return HttpMessage("GET", "ping")

    def classify(self, spec: CallSpec, message: object, reply: Reply) -> Verdict:
        is_partly_healthy = reply.status == "207" and _health(reply)
        return super().classify(spec, message, Reply("OK", reply.body) if is_partly_healthy else reply)

    def _yes_or_no(self, reply: Reply) -> bool | None:
        return True if reply.status == "OK" else _health(reply)


def _health(reply: Reply) -> bool | None:
    return _HEALTH.get(str(http_status.json_object(reply).get("status")))
