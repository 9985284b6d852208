"""One streamed reply: which of its events may be delivered yet, and whether it came to its end.

Two kinds of event are held back. Those before the first token wait for it, since until then another attempt may win.
A finish reason waits until nothing else is owed, so that a cut before the usage is a cut like any other.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .._transport.base import Reply
from .._transport.http_terms import BROKEN
from .events import Event, Splitter, only_adds_output
from .prompt import Prompt
from .splice import Diverged, Splice

_DONE = b"data: [DONE]\n\n"
_NOT_FINISHED = ("abort", "error")  # vLLM and SGLang give these finish reasons when they stop


@dataclass(slots=True)
class ErrorEvent(Reply):
    """An error that came within a stream, with the status that it names."""

    raw: bytes = b""


class Answer:
    def __init__(self, prompt: Prompt, splice: Splice | None, *, may_resume: bool) -> None:
        """`splice` is None if the caller has had no output yet. The events are then passed on as they are."""
        self._splice, self._may_resume = splice, may_resume
        self._choices, self._awaits_usage = prompt.choices, prompt.wants_usage
        self._splitter = Splitter()
        self._held: list[Event] = []
        self._ready: list[Event] = []
        self._finished: dict[object, bool] = {}  # by choice
        self._means_its_finishes = False  # KServe gives a finish reason with every token
        self.has_output = False
        self.is_whole = False  # nothing more is owed, so the rest is passed on and a cut does no harm
        self.is_foreign = False  # its events are not OpenAI's, so they are passed on unread
        self.lacks_only_usage = False  # it has ended as a whole answer does, if its server never gives any

    @property
    def withheld_finish(self) -> bytes:
        """What the caller is still to get if the answer was finished, and no other attempt can add the rest."""
        return b"".join(each.raw for each in self._held) if self._is_finished and self.has_output else b""

    def can_pass_unread(self, piece: bytes) -> bool:
        """True of most pieces. `read` would release such a one as it is, and learn nothing from it."""
        is_flowing = self.has_output and not (self._splice or self._held or self._splitter.rest or self.is_foreign)
        return is_flowing and self._finished.get(0) is False and only_adds_output(piece)

    def read(self, piece: bytes) -> Iterator[list[Event] | Reply]:
        """A successful `Reply` has the last bytes of the stream as its body."""
        ending = next(filter(None, map(self._take, self._splitter.feed(piece))), None)
        ready, self._ready = self._ready, []
        yield from filter(None, (ready, ending))

    def end(self) -> Reply:
        """The reply's body has ended properly, or has broken off after an answer that is whole."""
        last = Event.parse(bytes(self._splitter.rest))  # some servers leave out the last blank line
        if self.is_foreign:
            return Reply("OK", last.raw)
        last.raw += b"\n\n"
        if (last.is_done or last.chunk is not None or last.error) and (ending := self._take(last)):
            return ending
        self._held[:0] = self._ready
        self.lacks_only_usage = self._means_its_finishes and self._is_finished and self._has_every_choice
        return self._close(_DONE) if self._is_finished and not self._owes_more else _cut()

    def _take(self, event: Event) -> Reply | None:
        is_unknown = event.data and event.chunk is None and not (event.error or event.is_done)
        self.is_foreign |= bool(is_unknown) and self._splice is None and not self._finished
        if self.is_foreign:
            self._ready, self._held = [*self._ready, *self._held, event], []
            return None
        if event.is_done:
            return self._close(event.raw) if self._is_finished or self._may_lack_a_finish else _cut()
        if event.error:
            return ErrorEvent(_status_of(event.error), event.data, raw=event.raw)
        if any(each.text in _NOT_FINISHED for each in event.finishes):
            return _cut()
        self._note(event)
        try:
            self._hold(event)
        except Diverged as problem:
            return Reply("", raised=problem.with_traceback(None))
        return None

    def _note(self, event: Event) -> None:
        self._finished |= {each.channel[0]: False for each in event.pieces if each.channel[0] not in self._finished}
        self._finished |= {each.channel[0]: True for each in event.finishes}
        self._means_its_finishes |= event.has_output and not event.finishes
        if event.chunk is not None and event.chunk.get("usage") and self._is_finished:
            self._awaits_usage = False

    def _hold(self, event: Event) -> None:
        """And releases what need not wait any more."""
        splice, held = self._splice, self._held
        if splice is None:
            held.append(event)
        else:
            rest = event if event.chunk is None else splice.apply(event)
            # Comments and emptied chunks say nothing before the new part has begun.
            if rest is not None and (rest.pieces or rest.is_figures or self.has_output):
                held.append(rest)
        if splice is not None and not splice.has_caught_up:
            return
        self.is_whole |= self._is_finished and self._means_its_finishes and not self._owes_more
        last = next((at for at in reversed(range(len(held))) if held[at].has_output), None)
        count = last if last is not None and held[last].finishes and not self.is_whole else len(held)
        self.has_output = self.has_output or any(each.has_output for each in held[:count])
        if self.has_output:
            self._ready += held[:count]
            del held[:count]

    @property
    def _is_finished(self) -> bool:
        return bool(self._finished) and all(self._finished.values())

    @property
    def _owes_more(self) -> bool:
        return self._awaits_usage or not self._has_every_choice

    @property
    def _has_every_choice(self) -> bool:
        return len(self._finished) >= self._choices

    @property
    def _may_lack_a_finish(self) -> bool:
        """A server that gives no finish reasons is believed once a replay has ended at the very same place."""
        if self._splice is None:
            return self.has_output and not self._may_resume
        return self._splice.is_replay and self._splice.has_caught_up and not self.has_output

    def _close(self, last: bytes) -> Reply:
        if self._splice is not None and not self._splice.has_caught_up:
            return Reply("", raised=Diverged())
        return Reply("OK", b"".join(each.raw for each in self._held) + last)


def _cut() -> Reply:
    return Reply(BROKEN, message="the stream ended before its answer did")


def _status_of(error: object) -> str:
    fields = error if isinstance(error, dict) else {}
    code = str(fields.get("code"))
    if len(code) == 3 and code.isascii() and code.isdigit() and "400" <= code < "600":
        return code
    return "400" if fields.get("type") == "invalid_request_error" else "500"
