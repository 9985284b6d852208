"""The language models of a fleet: from the user's functions to tokens, whichever replica is asked."""

from __future__ import annotations

import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

LanguageModel = Callable[[str], str | Iterable[str]]

REMEMBERED = 1024  # streamed completions


def tokenize(text: str) -> list[str]:
    """A token is a word, with the white space before it."""
    return re.findall(r"\s*\S+|\s+", text)


@dataclass
class _Completion:
    model: str
    prompt: str
    text: str = ""


class LanguageModels:
    """The replicas share this, so that one can go on with a completion that another began."""

    def __init__(self, functions: Mapping[str, LanguageModel]) -> None:
        self._functions = dict(functions)
        self.names = list(functions)
        self._streamed: deque[_Completion] = deque(maxlen=REMEMBERED)
        self._lock = threading.Lock()

    def answer(self, model: str, prompt: str, prefill: str) -> Iterator[str]:
        """The tokens that follow `prefill`. If the answer does not begin with that, all of its tokens."""
        given = self._functions[model](prompt)
        tokens = chain.from_iterable(map(tokenize, [given] if isinstance(given, str) else given))
        start = ""
        while len(start) < len(prefill) and (token := next(tokens, "")):
            start += token
        yield from tokenize(start.removeprefix(prefill))
        yield from tokens

    def complete(self, model: str, prompt: str, *, is_streamed: bool) -> Iterator[str]:
        """A prompt does not show where its prefill begins, so it is compared with the streams that came before."""
        if not is_streamed:
            yield from self.answer(model, prompt, "")
            return
        with self._lock:
            begun = (each.prompt for each in reversed(self._streamed) if _goes_on_from(each, model, prompt))
            original = next(begun, prompt)
            completion = _Completion(model, original, prompt[len(original) :])
            self._streamed.append(completion)
        for token in self.answer(model, original, completion.text):
            completion.text += token
            yield token


def _goes_on_from(earlier: _Completion, model: str, prompt: str) -> bool:
    is_longer = len(prompt) > len(earlier.prompt)
    return earlier.model == model and is_longer and (earlier.prompt + earlier.text).startswith(prompt)
