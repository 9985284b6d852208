"""The request that has a server go on from text which another has delivered.

A server that ignored the request would start a new answer, so only those that are known to honour it are asked. The
functions that need to ask the server something are generators, which yield a question and are sent its reply.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

from .._protocols.http_status import json_object
from .._protocols.openai import LLAMA_CPP, SGLANG, TRITON, VLLM
from .._transport.base import Reply
from .._transport.http_terms import HttpMessage
from .prompt import LIMITS, Prompt
from .splice import Prefill

T = TypeVar("T")
Asking = Generator[HttpMessage, Reply, T]

# With sampling, a continuation may not repeat the few tokens that it has to. Another try costs little more than those.
TRIES = 5
CONTEXT = 200  # characters before the text, which are all that can change how it is divided into tokens


class Dialect(NamedTuple):
    continues_chat: bool = True
    may_trim: bool = False  # a chat template may drop the white space at the end of a message, and we cannot tell
    shows_template: bool = False
    tokenize_field: str | None = "prompt"  # None if it has no route for that
    completion_limit: int | None = 16  # on the tokens of a completion that gives none


DIALECTS = {
    LLAMA_CPP: Dialect(shows_template=True, tokenize_field="content", completion_limit=None),
    VLLM: Dialect(may_trim=True),
    SGLANG: Dialect(),
    TRITON: Dialect(continues_chat=False, tokenize_field=None),
}


def prefill_lengths(dialect: Dialect, prompt: Prompt, pieces: list[str]) -> list[int]:
    """How many of the delivered pieces to give the server, for each try. It has to repeat the others.

    A server finds a stop string only in what it generates, so a prefill never ends in the start of one. It had better
    not end in white space, which would be divided into other tokens than it was generated in.
    """
    if prompt.is_chat and not dialect.continues_chat:
        return []
    starts = tuple(stop[:end] for stop in prompt.stops for end in range(1, len(stop)))
    best = _longest(pieces, lambda text: text.endswith(starts) or text[-1].isspace())
    most = best if prompt.is_chat and dialect.may_trim else _longest(pieces, lambda text: text.endswith(starts))
    return list(dict.fromkeys([best, most])) if most == len(pieces) else [best, *[most] * (TRIES - 1)]


def _longest(pieces: list[str], is_unfit: Callable[[str], bool]) -> int:
    count, text = len(pieces), "".join(pieces)
    while count and is_unfit(text):
        count -= 1
        text = text.removesuffix(pieces[count])
    return count


def request_for(dialect: Dialect, prompt: Prompt, pieces: list[str]) -> Asking[tuple[bytes, Prefill] | None]:
    """The body, and what its reply is to be corrected by. None if the server would not go on from just that text."""
    text, fields = "".join(pieces), dict(prompt.fields)
    if not text:
        return _encoded(fields), Prefill("", 0, 0, is_at_limit=False)
    if prompt.is_chat:
        fields["messages"] = [*fields["messages"], {"role": "assistant", "content": text}]
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
        before = ""
        if dialect.shows_template:  # whether it continues depends on its flags, its version and the model's template
            before = yield from _rendered(prompt.fields)
            if not before or (yield from _rendered(fields)) != before + text:
                return None
    else:
        before, fields["prompt"] = fields["prompt"], fields["prompt"] + text
    without = yield from _count(dialect, prompt, before[-CONTEXT:])
    together = yield from _count(dialect, prompt, before[-CONTEXT:] + text)
    # Each piece took a token at least, and usually no more.
    added = len(pieces) if without is None or together is None else together - without
    spent = max(added, len(pieces))
    is_at_limit = _lower_limits(fields, spent, None if prompt.is_chat else dialect.completion_limit)
    return _encoded(fields), Prefill(text, added, spent, is_at_limit)


def _lower_limits(fields: dict[str, Any], spent: int, default: int | None) -> bool:
    """True if nothing is left of a limit."""
    limits = {name: value for name in LIMITS if isinstance(value := fields.get(name), int | float) and value >= 0}
    if not limits and default is not None and "max_tokens" not in fields:
        limits["max_tokens"] = default
    fields |= {name: max(1, int(limit) - spent) for name, limit in limits.items()}
    if isinstance(least := fields.get("min_tokens"), int):
        fields["min_tokens"] = max(0, least - spent)
    return bool(limits) and all(limit <= spent for limit in limits.values())


def _rendered(fields: dict[str, Any]) -> Asking[str]:
    reply = yield HttpMessage("POST", "apply-template", _encoded(fields))
    rendered = json_object(reply).get("prompt")
    return rendered if isinstance(rendered, str) else ""


def _count(dialect: Dialect, prompt: Prompt, text: str) -> Asking[int | None]:
    if dialect.tokenize_field is None or not text:
        return None if text else 0
    fields = {"model": prompt.fields.get("model"), dialect.tokenize_field: text, "add_special_tokens": False}
    tokens = json_object((yield HttpMessage("POST", "tokenize", _encoded(fields)))).get("tokens")
    return len(tokens) if isinstance(tokens, list) else None


def _encoded(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields).encode()
