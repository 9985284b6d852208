"""One answer of a language model on one fake process, token by token, under that process's faults."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from time import monotonic

from .._threads import elastic_pool
from ._server import Failure, Process, Refusal

# llama.cpp has no queue to fill and no worker to lose, so those texts are SGLang's and vLLM's.
_FAILURES: dict[Failure, tuple[str, str]] = {
    "model error": ("INTERNAL", "RuntimeError: injected failure"),
    "dead worker": ("INTERNAL", "EngineCore encountered an issue. See stack trace (above) for the root cause."),
    "queue full": ("UNAVAILABLE", "The request queue is full."),
}
_LOOK_EVERY = 0.02  # seconds, so that `recover` ends the wait for a slow token


def raise_for(failure: Failure | None) -> None:
    if failure is not None:
        raise Refusal(*_FAILURES[failure])


class Generation:
    def __init__(self, process: Process, tokens: Iterator[str], limit: int | None, stops: list[str]) -> None:
        self._process, self._tokens, self._limit, self._stops = process, tokens, limit, stops
        self.count = 0

    async def run(self, emit: Callable[[str], Awaitable[None]]) -> str:
        """Returns the finish reason. Text that may be the start of a stop string is held back, as servers hold it."""
        starts = tuple(stop[:end] for stop in self._stops for end in range(1, len(stop)))
        held, reason = "", "length"
        while self.count != self._limit:
            if not (token := await self._next_token()):
                reason = "stop"
                break
            held += token
            if found := [held.index(stop) for stop in self._stops if stop in held]:
                held, reason = held[: min(found)], "stop"
                break
            if not held.endswith(starts):
                await emit(held)
                held = ""
        if held:
            await emit(held)
        return reason

    async def _next_token(self) -> str:
        """Empty at the end of the answer."""
        made: Future[str] = Future()
        made.set_running_or_notify_cancel()
        elastic_pool.run(lambda: self._make_token(made))  # the user's function may block
        if token := await asyncio.wrap_future(made):
            began = monotonic()
            while (left := began + self._process.latency - monotonic()) > 0:
                await asyncio.sleep(min(left, _LOOK_EVERY))
            raise_for(self._process.failure_while_running())
            self.count += 1
        return token

    def _make_token(self, made: Future[str]) -> None:
        with contextlib.suppress(RuntimeError):  # the fleet has been closed
            try:
                token = next(self._tokens, "")
            except Exception as error:
                made.set_exception(Refusal("INTERNAL", f"{type(error).__name__}: {error}"))
            else:
                made.set_result(token)
