"""The protocols of the httpx transports, whose requests are the caller's own and whose replies are not decoded."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .._codec.inflate import inflate_start
from .._core.terms import CallSpec, Finding, Kind, Question, Server, Verdict
from .._records import Outcome
from .._transport.base import Reply
from .._transport.http import HttpMessage
from .._transport.http_terms import MAX_ERROR_BODY
from . import http_status
from .base import BUSY, SUCCESS, doubted, header
from .family import UNKNOWN_SERVER, Ask, OverHttp
from .kserve_v1 import KServeV1
from .openai import OpenAi
from .torchserve_api import TorchServeHttp
from .v2 import V2Http

HEALTH_PATH = "health"  # the commonest, and a 404 shows just as well that the server is there


def readable(reply: Reply) -> Reply:
    """An error whose text can be matched, although the caller is to get it compressed."""
    encoding = (header(reply, "content-encoding") or "").lower()
    return replace(reply, body=inflate_start(reply.body[:MAX_ERROR_BODY], encoding, MAX_ERROR_BODY))


class _Verbatim(OverHttp):
    lists_models = False  # the caller gets the server's reply as it is
    on_other_wire = ""

    def classify(self, spec: CallSpec, message: Any, reply: Reply) -> Verdict:
        if reply.status.isdigit():
            if int(reply.status) < 400 and spec.kind is not Kind.CHECK:
                return SUCCESS
            reply = readable(reply)
        verdict = super().classify(spec, message, reply)
        # Without proof that it did not run, such a request is not resent. Once its body has been read, none will do.
        return doubted(verdict) if message is not None and message.upload and message.upload.has_begun else verdict


class VerbatimV2(_Verbatim, V2Http):
    pass


class VerbatimKServeV1(_Verbatim, KServeV1):
    pass


class VerbatimTorchServe(_Verbatim, TorchServeHttp):
    pass


class VerbatimOpenAi(_Verbatim, OpenAi):
    pass


class PlainHttp(_Verbatim):
    """For routes of which nothing is known, so that only HTTP's own statuses and a proxy's words have a meaning."""

    def question(self, question: Question, model: str, version: str = "") -> HttpMessage:
        return HttpMessage("GET", HEALTH_PATH)

    def _look_up(self, spec: CallSpec, reply: Reply) -> Verdict:
        # A proxy that has no server says 503, but so may the route itself, and a caller should not wait for that.
        verdict = http_status.classify(reply)
        return BUSY if verdict.outcome is Outcome.NOT_READY and reply.status == "503" else verdict

    def _identify(self, ask: Ask) -> Server:
        return UNKNOWN_SERVER

    def _find_model(self, ask: Ask, model: tuple[str, str], health: Reply, server: Server | None) -> Finding:
        return Finding.READY if health.status == "OK" else Finding.ANSWERED
