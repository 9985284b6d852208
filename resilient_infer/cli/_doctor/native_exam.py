"""The questions put to a replica that speaks one of the native client's protocols."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from ..._codec.errors import Malformed
from ..._core.terms import Question
from ..._native.codec import Codec, Encoded
from ..._native.v2_grpc_messages import parse
from ..._protocols import messages
from ..._protocols.http_status import json_object
from ..._protocols.v2 import V2Http, name_and_version
from ..._transport.base import Connection, Reply
from ..._transport.http_terms import HttpMessage
from .exam import Exam, Result, Visit


@dataclass
class NativeExam(Exam):
    codec: Codec

    @property
    def can_ask_about_model(self) -> bool:
        try:
            self.codec.check_readiness(self.model)
        except NotImplementedError:
            return False
        return True

    def _visit(self, connection: Connection, result: Result) -> None:
        _NativeVisit(self, connection, result).run()


class _NativeVisit(Visit):
    _exam: NativeExam

    def run(self) -> None:
        exam, result = self._exam, self._result
        if not self._greet():
            return
        self._identify()
        if not exam.model:
            result.models = self._all_models()
        elif exam.can_ask_about_model and self._check(exam.model):
            result.models = {exam.model: self._versions()} if result.state == "ready" else {}
        if result.server == "kserve" and not exam.is_grpc:
            result.has_openai_below = self._has_openai_below()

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
