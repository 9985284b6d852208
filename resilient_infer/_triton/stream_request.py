"""One request on a Triton stream. It is a call of the core, whose attempts go on streams that it shares with others."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from .._core.endpoints import Attempt
from .._runtime.request import Request
from .._runtime.session import Session
from .._runtime.threads import ThreadDriver
from .._runtime.workers import Worker
from .._transport.base import Reply, Source
from .core.terms import TritonSpec


@dataclass(slots=True)
class Response:
    """One response, as far as a stream must understand it."""

    id: str
    is_final: bool
    error: str
    payload: Any
    source: Source = Source.FRONT_END  # of the error
    model: str = ""  # Triton names none in an error of its front end
    size: int = 0  # the bytes that count against what may go unread


class StreamRequest(ThreadDriver):
    call: Any  # of the kind that the core makes for a stream
    is_copied = False  # it has had two attempts at once
    last_response: Response | None = None  # of its latest attempt, until the core has decided what that means
    unanswered_on: object = None  # the wire stream of its latest attempt, until that has had its last response
    _committed: Attempt | None = None

    def __init__(
        self,
        session: Session,
        request: Request,
        request_id: str,
        context: object,
        place: Callable[[StreamRequest, Attempt], None],
        sender: Worker,
    ) -> None:
        """`place` puts an attempt on the wire. `sender` is the stream's own, so that resends keep their order."""
        super().__init__(session, request)
        self.id, self.context, self._place, self._sender = request_id, context, place, sender
        self.sequence = TritonSpec.of(request.spec).sequence
        self.model_and_version = request.spec.model, request.spec.version

    @property
    def may_change_server(self) -> bool:
        """Whether a new connection to the same address may reach another server."""
        return bool(self.runtime.cluster.membership.all_dedicated)

    def send(self, attempt: Attempt) -> None:
        self.is_copied |= len(self.call.live) > 1
        if self.watch is not None:  # a wire stream's headers stand for all its requests, so they name the span of none
            self.watch.attempt_began(self.call, attempt, self.request.message, ())
        try:
            self._place(self, attempt)
        except Exception as error:
            self.report(attempt, Reply("", raised=error))

    def _send_soon(self, attempt: Attempt) -> None:
        self._sender.submit(partial(self.request.in_context, self.send, attempt))

    def commit(self, attempt: Attempt) -> bool:
        if is_committed := super().commit(attempt):
            self._committed = attempt
        return is_committed

    def has_dropped(self, attempt: Attempt) -> bool:
        """Whether nothing that the attempt receives will reach the caller."""
        has_lost = self.is_copied and self._committed not in (None, attempt)
        return has_lost or attempt.aborted or self.call.ending is not None
