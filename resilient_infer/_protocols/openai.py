"""OpenAI's protocol, as llama.cpp, vLLM, SGLang and the front ends of Triton and KServe speak it.

The wordings of llama.cpp are those of build 9222. The others come from their sources.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .._core.terms import CallSpec, Finding, Question, Server, Verdict
from .._records import Outcome
from .._transport.base import Reply
from .._transport.http import HttpMessage
from .base import BUSY, FAULT, MODEL, NOT_READY, UNKNOWN_MODEL, Rule, first_match
from .family import UNKNOWN_SERVER, Ask, OverHttp
from .http_status import json_object, openai_words

# This is the one route that all of them have. Their health routes differ, and SGLang's runs the model.
MODELS_PATH = "v1/models"

# What each server gives as the owner of its models.
LLAMA_CPP, VLLM, SGLANG, TRITON = "llamacpp", "vllm", "sglang", "Triton Inference Server"

# These run their models apart from their HTTP front ends.
_TRAITS = Server(survives_cancel=True, answers_while_busy=True)

_RULES = (
    Rule(("503",), r"Loading model\Z", NOT_READY),  # llama.cpp
    Rule(("400",), rf"model '{MODEL}' not found", UNKNOWN_MODEL),  # llama.cpp as a router
    Rule(("404",), rf"The model `{MODEL}` does not exist", UNKNOWN_MODEL),  # vLLM
    Rule(("400",), rf"Unknown model: {MODEL}\Z", UNKNOWN_MODEL),  # Triton
    Rule(("503",), r".", BUSY),  # the full queues of vLLM and SGLang, and a gateway's own words
)

# OpenAI's SDK retries a 500 at the same address after half a second. With nowhere else to go, so do we.
_PASSING_FAULT = replace(FAULT, waiting_helps=True, retry_after=0.5)


def listed_models(reply: Reply) -> list[dict[str, Any]]:
    """Empty if the reply is not a list of models."""
    listed = json_object(reply).get("data") if reply.status == "OK" else None
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def server_name(reply: Reply) -> str:
    """One of the names above, from the list of models. Empty for any other server, and for a gateway to several."""
    owners = {str(each.get("owned_by")) for each in listed_models(reply)}
    return owners.pop() if len(owners) == 1 and owners <= {LLAMA_CPP, VLLM, SGLANG, TRITON} else ""


class OpenAi(OverHttp):
    def question(self, question: Question, model: str, version: str = "") -> HttpMessage:
        return HttpMessage("GET", MODELS_PATH)

    def _look_up(self, spec: CallSpec, reply: Reply) -> Verdict:
        words = Reply(reply.status, message=openai_words(reply) or "")
        verdict = first_match(_RULES, words, spec.model) or super()._look_up(spec, reply)
        return _PASSING_FAULT if verdict is FAULT else verdict

    def _yes_or_no(self, reply: Reply) -> bool | None:
        return False if reply.status == "503" and openai_words(reply) else super()._yes_or_no(reply)

    def _identify(self, ask: Ask) -> Server | None:
        reply = ask(self.question(Question.SERVER, ""))
        if self._outcome(reply) not in (Outcome.SUCCESS, Outcome.CALLER_ERROR, Outcome.FAULT):
            return None
        return _TRAITS if server_name(reply) else UNKNOWN_SERVER

    def _find_model(self, ask: Ask, model: tuple[str, str], health: Reply, server: Server | None) -> Finding:
        # Some servers answer to any name, so a model that is not listed may still be there.
        is_listed = any(each.get("id") == model[0] for each in listed_models(health))
        if is_listed or (server_name(health) == LLAMA_CPP and len(listed_models(health)) == 1):
            return Finding.READY
        return Finding.NOT_READY if self._yes_or_no(health) is False else Finding.ANSWERED
