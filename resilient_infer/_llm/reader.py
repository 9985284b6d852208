"""One attempt at a stream of tokens: the original request, or else whatever takes over from an attempt before it.

That is a continuation if the request and the server allow one. Otherwise it is a replay: the original again, which is
used only if it repeats what was delivered.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from .._protocols.openai import MODELS_PATH, server_name
from .._runtime.body import Reader, Subrequest
from .._transport.base import Reply
from .._transport.http_terms import BROKEN, HttpMessage, status_code
from .._transport.streamed import Head
from . import continuation
from .answer import Answer
from .continuation import Asking
from .prompt import Prompt
from .splice import ContinuedSplice, Diverged, Splice
from .transcript import Transcript

T = TypeVar("T")
Steps = Generator[Subrequest, Reply, T]

_NOT_NOW = ("429", "502", "503", "504")  # any other reply to a question shows what the server can do
_NOT_UNDERSTOOD = ("400", "422")


class _Unanswered(Exception):
    def __init__(self, reply: Reply) -> None:
        self.reply = reply


class TokenReader(Reader):
    answer: Answer | None = None  # None while the reply is not a stream of events
    _steps: Steps[Reply]

    def __init__(self, prompt: Prompt, delivered: Transcript, *, may_resume: bool) -> None:
        self._prompt, self._delivered, self._may_resume = prompt, delivered, may_resume
        self._splice: Splice | None = None
        self._has_ended = False  # by an event, before the transport has seen the end

    @property
    def is_resumable(self) -> bool:
        return self.answer is not None and not (self.answer.is_foreign or self.answer.is_whole)

    def begin(self, message: Any) -> Subrequest:
        self._steps = self._run(message)
        return next(self._steps)

    def read(self, piece: Head | bytes) -> Iterator[Any]:
        if isinstance(piece, Head) and _has_events(piece):
            self.answer = Answer(self._prompt, self._splice, may_resume=self._may_resume)
        if isinstance(piece, Head) or self.answer is None:
            yield piece
            return
        for item in self.answer.read(piece):
            self._has_ended = isinstance(item, Reply)
            yield item

    def end(self, reply: Reply) -> Reply | Subrequest:
        try:
            return self._steps.send(reply)
        except StopIteration as stop:
            ending: Reply = stop.value
            return ending
        except _Unanswered as unanswered:
            return unanswered.reply

    def _run(self, message: HttpMessage) -> Steps[Reply]:
        if not self._delivered.texts:
            return (yield from self._stream(message, None))
        pieces = self._delivered.plain_text
        if pieces and self._prompt.can_be_continued and (reply := (yield from self._continue(message, pieces))):
            return reply
        return (yield from self._stream(message, Splice(self._delivered)))

    def _continue(self, message: HttpMessage, pieces: list[str]) -> Steps[Reply | None]:
        """None if that could not be done."""
        listing = yield from _ask(message, HttpMessage("GET", MODELS_PATH))
        if (dialect := continuation.DIALECTS.get(server_name(listing))) is None:
            return None
        for length in continuation.prefill_lengths(dialect, self._prompt, pieces):
            prepared = yield from _ask_all(message, continuation.request_for(dialect, self._prompt, pieces[:length]))
            if prepared is None:
                return None
            body, prefill = prepared
            reply = yield from self._stream(replace(message, body=body), ContinuedSplice(self._delivered, prefill))
            if self.answer is not None and self.answer.has_output:
                return reply
            if reply.status in _NOT_UNDERSTOOD:
                return None
            if not isinstance(reply.raised, Diverged):
                return reply
        return None

    def _stream(self, message: HttpMessage, splice: Splice | None) -> Steps[Reply]:
        self._splice, self.answer, self._has_ended = splice, None, False
        reply = yield Subrequest(message)
        return self._ending(reply)

    def _ending(self, reply: Reply) -> Reply:
        if self.answer is None or self._has_ended:
            return reply
        return self.answer.end() if reply.status == "OK" or (reply.status == BROKEN and self.answer.is_whole) else reply


def _has_events(head: Head) -> bool:
    headers = {name: value.lower() for name, value in head.headers}
    is_plain = headers.get("content-encoding", "identity") == "identity"
    return head.status == 200 and is_plain and headers.get("content-type", "").startswith("text/event-stream")


def _ask(like: HttpMessage, question: HttpMessage) -> Steps[Reply]:
    reply = yield Subrequest(replace(question, timeouts=like.timeouts), is_streamed=False)
    if status_code(reply) is None or reply.status in _NOT_NOW:
        raise _Unanswered(replace(reply, is_unsent=True) if reply.status == BROKEN else reply)
    return reply


def _ask_all(like: HttpMessage, asking: Asking[T]) -> Steps[T]:
    try:
        question = next(asking)
        while True:
            question = asking.send((yield from _ask(like, question)))
    except StopIteration as stop:
        result: T = stop.value
        return result
