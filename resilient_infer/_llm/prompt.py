"""What a request for a chat or a completion asks, as far as resuming and affinity depend on it."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")

# A request is continued only if all its fields are known to allow that. Servers keep adding ways to constrain an
# answer, such as a schema or a grammar, and each would start again in the middle.
_HARMLESS = frozenset(
    (
        *LIMITS,
        *("model", "messages", "prompt", "stream", "stream_options", "chat_template_kwargs", "reasoning_effort"),
        *("stop", "stop_token_ids", "min_tokens", "ignore_eos"),
        *("temperature", "top_p", "top_k", "min_p", "typical_p", "seed", "logit_bias"),
        *("frequency_penalty", "presence_penalty", "repetition_penalty", "repeat_penalty"),
        *("cache_prompt", "cache_salt", "prompt_cache_key", "priority", "service_tier", "timings_per_token"),
        *("user", "safety_identifier", "metadata", "store", "parallel_tool_calls"),
    )
)
_NEUTRAL = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "logprobs": False,  # a continuation is given text, which may not be the tokens that they were reported for
    "tools": [],
    "tool_choice": "none",
    "response_format": {"type": "text"},
}

# Where the model's first turn begins in a prompt that holds a conversation, in the usual templates.
_FIRST_ANSWER = re.compile(
    r"(<\|im_start\|>|<\|start_header_id\|>|<\|start\|>|<\|)assistant|<start_of_turn>model|\[/INST\]"
    r"|^(### )?(Assistant|ASSISTANT|AI|Response):",
    re.MULTILINE,
)


@dataclass(frozen=True, slots=True)
class Prompt:
    fields: dict[str, Any]
    is_chat: bool

    @property
    def wants_usage(self) -> bool:
        options = self.fields.get("stream_options")
        return isinstance(options, dict) and bool(options.get("include_usage"))

    @property
    def choices(self) -> int:
        """How many the answer should have. A completion may be asked of a list of prompts, or of one in tokens."""
        given, each = self.fields.get("prompt"), self.fields.get("n")
        prompts = sum(not isinstance(item, int) for item in given) if isinstance(given, list) else 1
        return max(1, prompts) * (each if isinstance(each, int) else 1)

    @property
    def stops(self) -> list[str]:
        stop = self.fields.get("stop")
        return [each for each in (stop if isinstance(stop, list) else [stop]) if isinstance(each, str)]

    @property
    def can_be_continued(self) -> bool:
        if self.is_chat:
            messages = self.fields.get("messages")
            last = messages[-1] if isinstance(messages, list) and messages else None
            is_plain = isinstance(last, dict) and last.get("role") != "assistant"  # servers differ on what that means
        else:
            is_plain = isinstance(self.fields.get("prompt"), str)
        return is_plain and all(_is_harmless(name, value) for name, value in self.fields.items())

    @property
    def affinity(self) -> bytes:
        """The same for each turn of a conversation, and different for conversations that share a system prompt."""
        start = self.fields.get("prompt_cache_key") or self._first_turn()
        return blake2b(json.dumps([self.fields.get("model"), start], sort_keys=True).encode(), digest_size=16).digest()

    def _first_turn(self) -> object:
        given = self.fields.get("messages" if self.is_chat else "prompt")
        if isinstance(given, str):
            answer = _FIRST_ANSWER.search(given)
            return given[: answer.start()] if answer else given
        if not self.is_chat or not isinstance(given, list):
            return given
        # Frameworks put documents and the like into further messages of the user's, so all those count.
        roles = [each.get("role") if isinstance(each, dict) else None for each in given]
        asked = roles.index("user") if "user" in roles else 0
        return given[: roles.index("assistant", asked)] if "assistant" in roles[asked:] else given


def _is_harmless(name: str, value: object) -> bool:
    neutral = _NEUTRAL.get(name)  # the type counts, since `logprobs=0` asks for some
    return name in _HARMLESS or value is None or (value == neutral and type(value) is type(neutral))
