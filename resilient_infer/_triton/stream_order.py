"""The order in which a stream's responses reach the caller.

Triton answers in the order of the requests, unless a model is decoupled. Programs rely on that, so when a request has
to be sent again, the answers to later ones are held back for it.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple

from .._core.terms import Ending
from .stream_request import Response


class Delivery(NamedTuple):
    """A response, or the failure of one request, or with no `context` the end of the stream."""

    context: object
    response: Response | None
    failure: Ending | None


class _Turn(NamedTuple):
    model: str
    held: list[Delivery | None]


class Order:
    """Guarded by its stream's lock."""

    def __init__(self, deliver: Callable[[Delivery], None]) -> None:
        self._deliver = deliver
        self._turns: OrderedDict[Hashable, _Turn] = OrderedDict()
        self.decoupled: set[str] = set()  # the models whose responses are passed on as they come

    def add(self, request: Hashable, model: str) -> None:
        if model not in self.decoupled:
            self._turns[request] = _Turn(model, [])

    def offer(self, request: Hashable, delivery: Delivery | None) -> None:
        """Delivers it once every earlier request has had a response. None only lets the later ones go."""
        if (turn := self._turns.get(request)) is not None:
            turn.held.append(delivery)
            self._flush()
        elif delivery is not None:
            self._deliver(delivery)

    def exempt(self, request: Hashable) -> None:
        """It waits for no other request, and none waits for it."""
        self._release(request)
        self._flush()

    def exempt_model(self, model: str) -> None:
        if model not in self.decoupled:
            self.decoupled.add(model)
            for request in [request for request, turn in self._turns.items() if turn.model == model]:
                self._release(request)
            self._flush()

    def _flush(self) -> None:
        while self._turns and self._turns[first := next(iter(self._turns))].held:
            self._release(first)

    def _release(self, request: Hashable) -> None:
        if (turn := self._turns.pop(request, None)) is not None:
            for delivery in filter(None, turn.held):
                self._deliver(delivery)
