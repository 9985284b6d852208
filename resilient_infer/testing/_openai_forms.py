"""The requests and replies of OpenAI's protocol, in the forms that llama.cpp gives them."""

from __future__ import annotations

import secrets
import time
from dataclasses import dataclass
from typing import Any

from .._protocols.openai import LLAMA_CPP
from ._language import tokenize
from ._server import Refusal

Document = dict[str, Any]

_ERRORS = {
    "INVALID_ARGUMENT": (400, "invalid_request_error"),
    "INTERNAL": (500, "server_error"),
    "UNAVAILABLE": (503, "unavailable_error"),
}


def bad_request(message: str) -> Refusal:
    return Refusal("INVALID_ARGUMENT", message)


def error(refusal: Refusal) -> tuple[int, Document]:
    code, kind = _ERRORS[refusal.status]
    return code, {"error": {"code": code, "message": refusal.message, "type": kind}}


def model_list(names: list[str]) -> Document:
    listed = [{"id": name, "object": "model", "created": int(time.time()), "owned_by": LLAMA_CPP} for name in names]
    return {"object": "list", "data": listed}


@dataclass
class Input:
    prompt: str  # what the user's function is given
    prefill: str  # the start of the answer, as a last message of the assistant's gives it
    rendered: str  # all that a real model would read


def chat_input(fields: Document) -> Input:
    messages = fields.get("messages")
    if not messages or not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise bad_request("'messages' is required")
    turns = [(each.get("role"), _text_of(each.get("content"))) for each in messages]
    prefill = turns.pop()[1] if turns[-1][0] == "assistant" else ""
    history = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
    prompt = next((text for role, text in reversed(turns) if role == "user"), "")
    return Input(prompt, prefill, f"{history}<|im_start|>assistant\n{prefill}")


def _text_of(content: object) -> str:
    if isinstance(content, list):
        return "\n".join(str(part["text"]) for part in content if isinstance(part, dict) and "text" in part)
    return content if isinstance(content, str) else ""


def completion_input(fields: Document) -> Input:
    if not isinstance(prompt := fields.get("prompt"), str):
        raise bad_request("the fake fleet needs one string as 'prompt'")
    return Input(prompt, "", prompt)


def limit_of(fields: Document) -> int | None:
    limit = next((fields[name] for name in ("max_completion_tokens", "max_tokens") if fields.get(name) is not None), -1)
    if not isinstance(limit, int):
        raise bad_request("'max_tokens' must be a whole number")
    return None if limit < 0 else limit


class Replies:
    """The whole reply to one request, or its chunks."""

    def __init__(self, model: str, given: Input, *, is_chat: bool) -> None:
        self._is_chat, self._prompt_tokens = is_chat, len(tokenize(given.rendered))
        self._identity = {"id": f"chatcmpl-{secrets.token_hex(16)}", "created": int(time.time()), "model": model}

    def whole(self, text: str, reason: str, count: int) -> Document:
        if not self._is_chat:
            return self._chunk(text, reason) | self._usage(count)
        choice = {"index": 0, "finish_reason": reason, "message": {"role": "assistant", "content": text}}
        return self._identity | {"object": "chat.completion", "choices": [choice]} | self._usage(count)

    def opening(self) -> list[Document]:
        return [self._delta({"role": "assistant", "content": None}, None)] if self._is_chat else []

    def piece(self, text: str) -> Document:
        return self._chunk(text, None)

    def closing(self, reason: str, count: int, *, wants_usage: bool) -> list[Document]:
        last = self._chunk("", reason)
        if not self._is_chat:  # llama.cpp gives the usage of a completion unasked
            return [last | self._usage(count)]
        return [last, last | {"choices": []} | self._usage(count)] if wants_usage else [last]

    def _chunk(self, text: str, reason: str | None) -> Document:
        if self._is_chat:
            return self._delta({"content": text} if text else {}, reason)
        choice = {"index": 0, "finish_reason": reason, "text": text, "logprobs": None}
        return self._identity | {"object": "text_completion", "choices": [choice]}

    def _delta(self, delta: Document, reason: str | None) -> Document:
        choice = {"index": 0, "finish_reason": reason, "delta": delta}
        return self._identity | {"object": "chat.completion.chunk", "choices": [choice]}

    def _usage(self, count: int) -> Document:
        prompt = self._prompt_tokens
        return {"usage": {"prompt_tokens": prompt, "completion_tokens": count, "total_tokens": prompt + count}}
