"""The V2 (Open Inference) protocol, which Triton, KServe and MLServer speak."""

from __future__ import annotations

import json
from abc import abstractmethod
from typing import Any

from google.protobuf.message import DecodeError

from .._core.terms import Finding, Question, Server
from .._records import Outcome
from .._transport.base import Reply
from .._transport.grpc import GrpcMessage
from .._transport.http import HttpMessage
from . import http_status, kserve, messages, mlserver, triton
from .family import UNKNOWN_SERVER, Ask, Family, OverGrpc, OverHttp, finding
from .paths import model_path
from .triton_merge import Record, model_states

_METHODS = {Question.SERVER: "ServerMetadata", Question.SERVER_READY: "ServerReady", Question.INDEX: "RepositoryIndex"}
SERVER_OVER_GRPC = GrpcMessage(messages.V2_SERVICE + _METHODS[Question.SERVER], b"")
SERVER_OVER_HTTP = HttpMessage("GET", "v2")
_REQUESTS = {
    Question.SERVER: SERVER_OVER_HTTP,
    Question.SERVER_READY: HttpMessage("GET", "v2/health/ready"),
    Question.INDEX: HttpMessage("POST", "v2/repository/index", b"{}"),  # MLServer refuses an empty body
}
KSERVE_MODELS = HttpMessage("GET", "v2/models")  # it has no index


def named_by_kserve(reply: Reply) -> list[str] | None:
    names = http_status.json_object(reply).get("models") if reply.status == "OK" else None
    return sorted(map(str, names)) if isinstance(names, list) else None


def name_and_version(metadata: dict[str, Any]) -> tuple[str, str]:
    """Of the server's program. Triton's `--id` changes the name that it gives, but only Triton has this extension."""
    extensions = metadata.get("extensions")
    is_triton = isinstance(extensions, list) and "schedule_policy" in extensions
    return "triton" if is_triton else str(metadata.get("name") or ""), str(metadata.get("version") or "")


def server_traits(name: str, version: str) -> Server:
    if name == "triton":
        return triton.traits(version)
    return {"kserve": kserve.TRAITS, "mlserver": mlserver.TRAITS}.get(name, UNKNOWN_SERVER)


class _V2(Family):
    lists_models = True

    @abstractmethod
    def _server_metadata(self, reply: Reply) -> dict[str, Any]:
        """Empty if the reply is anything else."""

    @abstractmethod
    def _rows(self, reply: Reply) -> list[Record] | None:
        """Those of the repository index. None if the reply is anything else."""

    @property
    def index_request(self) -> Any:
        return self.question(Question.INDEX, "")

    def index(self, reply: Reply) -> list[Record] | None:
        """Each row has a name, and may have a version, a state and a reason."""
        rows = self._rows(reply) if reply.status == "OK" else None
        # Over gRPC, MLServer writes "State.READY".
        return rows and [each | {"state": str(each.get("state")).removeprefix("State.")} for each in rows]

    def loaded_in(self, reply: Reply) -> list[str] | None:
        rows = self.index(reply)
        return None if rows is None else sorted({each["name"] for each in rows if each["state"] == "READY"})

    def list_models(self, ask: Ask) -> list[str] | None:
        return self.loaded_in(ask(self.index_request))

    def answer(self, question: Question, reply: Reply) -> object:
        return model_states(self.index(reply) or []) if question is Question.INDEX else super().answer(question, reply)

    def _identify(self, ask: Ask) -> Server | None:
        reply = ask(self.question(Question.SERVER, ""))
        if self._outcome(reply) in (Outcome.DEADLINE, Outcome.NOT_SENT, Outcome.LOST):
            return None
        return server_traits(*name_and_version(self._server_metadata(reply)))

    def _find_model(self, ask: Ask, model: tuple[str, str], health: Reply, server: Server | None) -> Finding:
        is_ready = self._yes_or_no(ask(self.question(Question.MODEL_READY, *model)) if model[0] else health)
        # Only Triton lets us tell a model that is gone from one that is on its way. By default it is not ready
        # while any model loads. With --strict-readiness=false it is, and then only its index shows the load.
        is_triton = server is not None and server.answers_while_busy
        if is_ready is False and is_triton and self._yes_or_no(health) and not self._is_on_its_way(ask, *model):
            return Finding.MISSING
        return finding(is_ready)

    def _is_on_its_way(self, ask: Ask, name: str, version: str) -> bool:
        """False if the index is restricted, not routed or slow, so that a call to an unloaded model never hangs."""
        # The load may have ended since the model was asked about, so READY counts too.
        return any(
            each["name"] == name and version in ("", each.get("version")) and each["state"] in ("LOADING", "READY")
            for each in self.index(ask(self.index_request)) or ()
        )


class V2Grpc(_V2, OverGrpc):
    def question(self, question: Question, model: str, version: str = "") -> GrpcMessage:
        if question is not Question.MODEL_READY:
            return GrpcMessage(messages.V2_SERVICE + _METHODS[question], b"")
        request = messages.ModelReadyRequest(name=model, version=version)
        return GrpcMessage(messages.V2_SERVICE + "ModelReady", request.SerializeToString())

    def _yes_or_no(self, reply: Reply) -> bool | None:
        # The replies of all three health methods are one bool, in field 1.
        try:
            return bool(messages.ServerReadyResponse.FromString(reply.body).ready) if reply.status == "OK" else None
        except DecodeError:
            return None

    def _server_metadata(self, reply: Reply) -> dict[str, Any]:
        try:
            server = messages.ServerMetadataResponse.FromString(reply.body if reply.status == "OK" else b"")
        except DecodeError:
            return {}
        return messages.as_document(server)

    def _rows(self, reply: Reply) -> list[Record] | None:
        try:
            rows = messages.RepositoryIndexResponse.FromString(reply.body).models
        except DecodeError:
            return None
        return list(map(messages.as_document, rows))


class V2Http(_V2, OverHttp):
    def question(self, question: Question, model: str, version: str = "") -> HttpMessage:
        return _REQUESTS.get(question) or HttpMessage("GET", model_path(model, version, "ready"))

    def _server_metadata(self, reply: Reply) -> dict[str, Any]:
        return http_status.json_object(reply)

    def _rows(self, reply: Reply) -> list[Record] | None:
        try:
            rows = json.loads(reply.body)
        except (ValueError, RecursionError):
            return None
        is_index = isinstance(rows, list) and all(
            isinstance(each, dict) and isinstance(each.get("name"), str) for each in rows
        )
        return rows if is_index else None

    def loaded_in(self, reply: Reply) -> list[str] | None:
        names = named_by_kserve(reply)
        return super().loaded_in(reply) if names is None else names

    def list_models(self, ask: Ask) -> list[str] | None:
        names = super().list_models(ask)
        return self.loaded_in(ask(KSERVE_MODELS)) if names is None else names
