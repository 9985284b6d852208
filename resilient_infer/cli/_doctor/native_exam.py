"""The questions put to a replica that speaks one of the native client's protocols."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

from ..._codec.errors import Malformed
from ..._native.codec import Codec, Encoded
from ..._protocols.http_status import json_object
from ..._protocols.v2 import SERVER_OVER_HTTP, V2Grpc, V2Http, name_and_version
from ..._transport.base import Connection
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
            about = self._fetch(Encoded(SERVER_OVER_HTTP, json_object))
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
        protocol = self._protocol
        rows = protocol.index(self._ask(protocol.index_request)) if isinstance(protocol, V2Grpc | V2Http) else None
        if rows is None:
            names = protocol.list_models(self._ask)
            return None if names is None else {name: [] for name in names}
        ready = [each for each in rows if each["state"] == "READY"]
        names = sorted({each["name"] for each in ready})
        return {name: _in_order([each.get("version") for each in ready if each["name"] == name]) for name in names}


def _in_order(versions: list[object]) -> list[str]:
    return sorted({str(each) for each in versions if each}, key=lambda version: (len(version), version))
