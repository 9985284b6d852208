"""KServe's V1 protocol."""

from __future__ import annotations

from .._core.terms import Finding, Question, Server
from .._transport.base import Reply
from .._transport.http import HttpMessage
from . import kserve
from .family import Ask, OverHttp, finding
from .paths import v1_path
from .v2 import named_by_kserve


class KServeV1(OverHttp):
    lists_models = True

    def question(self, question: Question, model: str, version: str = "") -> HttpMessage:
        """V1 has no versions, and says nothing of the server but which models it has."""
        return HttpMessage("GET", v1_path(model) if question is Question.MODEL_READY else "v1/models")

    def list_models(self, ask: Ask) -> list[str] | None:
        return named_by_kserve(ask(self.question(Question.INDEX, "")))

    def _identify(self, ask: Ask) -> Server:
        return kserve.TRAITS

    def _find_model(self, ask: Ask, model: tuple[str, str], health: Reply, server: Server | None) -> Finding:
        return finding(self._yes_or_no(ask(self.question(Question.MODEL_READY, *model)) if model[0] else health))
