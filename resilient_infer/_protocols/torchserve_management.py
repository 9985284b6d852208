"""TorchServe's management API, which has a port of its own."""

from __future__ import annotations

from .._core.terms import Finding, Question, Server
from .._transport.base import Reply
from .._transport.http import HttpMessage
from . import torchserve
from .family import Ask, OverHttp, finding
from .http_status import json_object
from .paths import versioned_path

PING_PATH = "models?limit=1"
ALL_MODELS = HttpMessage("GET", "models?limit=1000000")  # it pages by 100, and takes any limit


def registered(reply: Reply) -> list[str] | None:
    rows = json_object(reply).get("models")
    return [str(each.get("modelName")) for each in rows if isinstance(each, dict)] if isinstance(rows, list) else None


class TorchServeManagement(OverHttp):
    lists_models = True

    def question(self, question: Question, model: str, version: str = "") -> HttpMessage:
        return HttpMessage(
            "GET", versioned_path("models", model, version) if question is Question.MODEL_READY else PING_PATH
        )

    def list_models(self, ask: Ask) -> list[str] | None:
        return registered(ask(ALL_MODELS))

    def _identify(self, ask: Ask) -> Server:
        return torchserve.TRAITS

    def _find_model(self, ask: Ask, model: tuple[str, str], health: Reply, server: Server | None) -> Finding:
        return finding(self._yes_or_no(ask(self.question(Question.MODEL_READY, *model))))
