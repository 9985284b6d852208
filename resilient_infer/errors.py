"""The errors that calls raise. `except InferenceServerException` catches all of them."""

from __future__ import annotations

from itertools import groupby
from typing import Any

from tritonclient.utils import InferenceServerException

from ._records import Attempt, Reason

__all__ = ["InferenceError", "SequenceLostError"]

_LINES_AT_EACH_END = 3


class InferenceError(InferenceServerException):
    """A call failed. Status and message are those that `tritonclient` would give.

    `attempts` lists what was tried, oldest first, and `reason` says why nothing more was. For a request of `map`,
    `index` is its place in the input, from 0.
    """

    index: int | None = None
    _advice = ""  # on the cause and its fix
    _shows_advice = False  # in `str`, which for a drop-in must read as tritonclient's does

    def __init__(
        self,
        msg: str | None,
        status: str | None = None,
        debug_details: str | None = None,
        *,
        reason: Reason = Reason.CALLER_ERROR,
        attempts: tuple[Attempt, ...] = (),
    ) -> None:
        InferenceServerException.__init__(self, msg, status, debug_details)
        self.reason = reason
        self.attempts = attempts
        # Not in the message, which programs compare. A plain rejection or cancel needs no explaining.
        if len(attempts) > 1 or reason not in (Reason.CALLER_ERROR, Reason.CANCELLED):
            self.__notes__ = [self.account()]

    def __str__(self) -> str:
        text: str = InferenceServerException.__str__(self)
        if (
            self._shows_advice
            and self.reason is Reason.CALLER_ERROR
            and self._status in (None, "StatusCode.UNAVAILABLE")
        ):
            text = f"{self._advice}. The connection failed with: {text}"  # which is long, and says less
        elif self._shows_advice:
            text = f"{text.rstrip('. ')}. {self._advice}."
        return text if self.index is None else f"{text} (the request at index {self.index})"

    def _advise(self, advice: str, *, is_shown: bool) -> None:
        if advice:
            self._advice, self._shows_advice = advice, is_shown
            if hasattr(self, "__notes__") or not is_shown:
                self.__notes__ = [self.account()]

    def account(self) -> str:
        """Why the call was given up, and what was tried, in a few lines. Tracebacks show it from Python 3.11."""
        runs = [list(run) for _, run in groupby(self.attempts, lambda each: (each.replica, each.kind, each.outcome))]
        lines = [_describe(run) for run in runs]
        if len(lines) > 2 * _LINES_AT_EACH_END + 1:
            left_out = sum(map(len, runs[_LINES_AT_EACH_END:-_LINES_AT_EACH_END]))
            lines[_LINES_AT_EACH_END:-_LINES_AT_EACH_END] = [f"... {left_out} more ..."]
        heading = f"resilient_infer gave up{'' if lines else ' with no attempt'}: {self.reason.value}"
        advice = [f"{self._advice}."] if self._advice and not self._shows_advice else []
        return "\n  ".join([heading, *lines, *advice])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (None,), self.__dict__


class SequenceLostError(InferenceError):
    """The state of a sequence is gone with its replica. Start the sequence again."""


def _describe(run: list[Attempt]) -> str:
    last = run[-1]
    times = f" ({len(run)} times)" if len(run) > 1 else ""
    duration = f"{last.duration * 1000:.0f} ms" if last.duration < 1 else f"{last.duration:.1f} s"
    return f"{last.kind} to {last.replica}: {last.outcome.value} after {duration}{times}"
