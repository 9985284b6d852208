"""Turns the chunks of a second reply into the rest of the stream that the caller has been reading."""

from __future__ import annotations

from typing import Any, NamedTuple

from .events import FINISH, Channel, Event, Piece
from .transcript import PLAIN_TEXT, Transcript


class Diverged(Exception):
    """The second reply is not known to be the same answer, so none of it may be delivered."""

    def __init__(self) -> None:
        super().__init__("another replica gave a different answer")


class Splice:
    """For a replay, which has to repeat all that was delivered before anything after that counts."""

    is_replay = True

    def __init__(self, delivered: Transcript) -> None:
        self._delivered, self._figures_to_repeat = delivered, delivered.figures if self.is_replay else 0
        self._to_repeat = {channel: "".join(pieces) for channel, pieces in delivered.texts.items()}

    @property
    def has_caught_up(self) -> bool:
        return not self._to_repeat

    def apply(self, event: Event) -> Event | None:
        """The event without what the caller has had already, if there is more to it. Raises `Diverged`."""
        chunk = event.chunk
        assert chunk is not None
        if self._figures_to_repeat and event.is_figures:
            self._figures_to_repeat -= 1
            return None
        finished = {channel[0] for channel in self._to_repeat if channel[1:] == (FINISH,)}
        gone_on, has_repeated = set(), False
        for piece in event.pieces:
            new = self._new_part(piece)
            if new != piece.text:
                _shorten(piece, new)
                has_repeated |= not piece.is_label
            if new and not piece.is_label and piece.key != FINISH:
                gone_on.add(piece.channel[0])
        if gone_on & (finished | {channel[0] for channel in self._to_repeat}):
            raise Diverged
        for choice in chunk["choices"] if has_repeated else ():
            if choice.get("logprobs") and gone_on:  # they cannot be divided as the text is
                raise Diverged
            choice["logprobs"] = None
        if has_repeated and not any(each.get(FINISH) for each in chunk["choices"]) and not gone_on:
            chunk.pop("usage", None)  # some servers count with every token
        return Event.of(chunk | self._delivered.identity)

    def _new_part(self, piece: Piece) -> str:
        if piece.is_label:
            return "" if piece.channel in self._delivered.labels else piece.text
        expected = self._to_repeat.pop(piece.channel, "")
        if not (piece.text.startswith(expected) or expected.startswith(piece.text)):
            raise Diverged
        if rest := expected[len(piece.text) :]:
            self._to_repeat[piece.channel] = rest
        return piece.text[len(expected) :]


class Prefill(NamedTuple):
    """The part of the delivered text that a server is given to go on from."""

    text: str
    prompt_tokens: int  # that it adds to the prompt
    tokens: int  # that the first server spent on it
    is_at_limit: bool  # only the finish reason is missing, but servers do not take a limit of 0


class ContinuedSplice(Splice):
    """For a continuation, which has to repeat only what was delivered after its prefill."""

    is_replay = False

    def __init__(self, delivered: Transcript, prefill: Prefill) -> None:
        super().__init__(delivered)
        self._prefill, self._is_first = prefill, True
        ((channel, text),) = self._to_repeat.items()
        self._to_repeat: dict[Channel, str] = {channel: rest} if (rest := text[len(prefill.text) :]) else {}

    def apply(self, event: Event) -> Event | None:
        chunk = event.chunk
        assert chunk is not None
        output = [each for each in event.pieces if not each.is_label and each.key != FINISH]
        if self._is_first and output and not self._prefill.is_at_limit:
            self._is_first, first = False, output[0]
            # Some servers take the new text for reasoning, or send the prefill back before it.
            if first.channel not in PLAIN_TEXT or (self._prefill.text and first.text.startswith(self._prefill.text)):
                raise Diverged
        if self._prefill.is_at_limit:
            for piece in output:
                _shorten(piece, "")
            for piece in event.finishes:
                piece.holder[FINISH] = "length"
            event = Event.of(chunk)
        if isinstance(usage := chunk.get("usage"), dict):
            self._correct(usage)
        return super().apply(event)

    def _correct(self, usage: dict[str, Any]) -> None:
        """To the numbers of the original request."""
        prompt, completion, prefill = usage.get("prompt_tokens"), usage.get("completion_tokens"), self._prefill
        if not (isinstance(prompt, int) and isinstance(completion, int)):
            return
        prompt = max(0, prompt - prefill.prompt_tokens)
        completion = prefill.tokens + (0 if prefill.is_at_limit else completion)
        usage.update(prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion)
        details = usage.get("prompt_tokens_details")
        if isinstance(details, dict) and isinstance(details.get("cached_tokens"), int):
            details["cached_tokens"] = min(details["cached_tokens"], prompt)


def _shorten(piece: Piece, text: str) -> None:
    if text or piece.key == "text":
        piece.holder[piece.key] = text
    elif piece.key == FINISH:
        piece.holder[FINISH] = None
    else:
        del piece.holder[piece.key]
