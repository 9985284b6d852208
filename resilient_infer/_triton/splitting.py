"""An inference with more rows than its model takes: which calls to make for it, and what their endings add up to."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from .._codec import rows
from .._codec.rows import Unsplittable
from .._core.endpoints import Model
from .._core.terms import CUT_SHORT, Bulk, CallSpec, Ending, Kind
from .._protocols.triton_batches import Batch, limit_in_refusal
from .._records import Attempt, Outcome, Reason
from .._runtime.request import Request, deadline_after, time_until
from .._runtime.session import Session
from .._transport.base import Headers, Reply
from .core.terms import TritonSpec

# A limit that a reload has lowered shows in a refusal, and one that it has raised does not. So a call that is about to
# be cut reads the configuration again if it is this many seconds old.
LIMIT_HOLDS = 2.0
# A gateway may have no server for the configuration's route alone, so an outage there is not waited out.
CONFIG_WAIT = 1.0
# Parts in flight: enough for a model's usual instances, and at least enough for several servers behind one address.
PARTS_EACH, PARTS_LEAST = 8, 32

CONFIG = range(0)  # in place of a part's rows, for the call that reads the configuration

# Each model's max_batch_size, and when it was read. 0 is no limit.
_limits: WeakKeyDictionary[Model, tuple[int, float]] = WeakKeyDictionary()


class Split:
    """A driver makes the calls that `requests` gives, and reports each to `ended`, until `ending` is set."""

    ending: Ending | None = None

    def __init__(self, session: Session, request: Request, batch: Batch) -> None:
        request.apply_default_timeout(session.policy)
        self._request, self._batch, spec = request, batch, request.spec
        self._runtime, self._began = session.runtime_for(request.host), monotonic()
        self._deadline, self._unspent = deadline_after(request.timeout), request.timeout
        self._is_resendable = spec.is_idempotent(session.policy._for_model(spec.model))
        self._whole = range(rows.count_rows(batch.inputs))
        self._bulk = Bulk(within=spec.bulk)
        self._unsent = deque([self._whole])
        self._running: dict[range, float | None] = {}  # with the timeout that each was given
        self._refused: dict[range, Ending] = {}  # as too large, until the configuration has been read again
        self._answered: dict[range, Ending] = {}
        # What depends on a server's state goes out at once and whole, so that it keeps its place in its sequence.
        self._obstacle = _obstacle(TritonSpec.of(spec))
        self._limit, self._must_ask = (0, False) if self._obstacle else self._recall()

    @property
    def is_sent_whole(self) -> bool:
        """Whether the next call is the request as it is."""
        return not (self._must_ask or 0 < self._limit < len(self._whole)) and self._whole in self._unsent

    def time_left(self) -> float | None:
        """Where queueing here is not timed, only the time that attempts took is spent."""
        return self._unspent if self._request.spec.queues_untimed else time_until(self._deadline)

    def requests(self) -> Iterator[tuple[range, Request]]:
        """Those that are due, each with its rows."""
        if self._must_ask or self._refused:
            if CONFIG not in self._running:
                yield self._start(CONFIG, self._config_request())
            return
        try:
            while self._unsent and self._has_room():
                taken = self._unsent.popleft()
                if 0 < self._limit < len(taken):
                    self._unsent.appendleft(taken[self._limit :])
                    taken = taken[: self._limit]
                yield self._start(taken, self._request if taken == self._whole else self._part(taken))
        except Unsplittable as problem:
            self.ending = Ending(Reason.CALLER_ERROR, self._refusal(problem))

    def ended(self, taken: range, ending: Ending) -> None:
        if (given := self._running.pop(taken)) is not None and self._unspent is not None:
            self._unspent = max(0.0, min(self._unspent, given - ending.duration))
        if self.ending is not None:
            return
        if taken == CONFIG:
            self._learn(ending)
        elif ending.reason is None and taken != self._whole:
            self._answered[taken] = ending
        elif not 0 < (stated := limit_in_refusal(ending.reply, self._request.spec.model)) < len(taken):
            self.ending = ending
        elif self._obstacle:
            self._limit = stated
            self.ending = Ending(Reason.CALLER_ERROR, self._refusal(self._obstacle), ending.attempts)
        else:
            self._refused[taken] = ending
        if self.ending is None and not (self._unsent or self._running or self._refused):
            self._join()
        elif self.ending is not None and self.ending.reason not in CUT_SHORT:
            self._bulk.fail()

    # The limit

    def _recall(self) -> tuple[int, bool]:
        """The limit as it was last read, and whether to read it again first."""
        if (model := self._model()) is None or (known := _limits.get(model)) is None:
            return 0, True
        limit, read_at = known
        if must_ask := 0 < limit < len(self._whole) and self._began > read_at + LIMIT_HOLDS:
            _limits[model] = limit, self._began  # one call asks, and the others do not wait for that
        return limit, must_ask

    def _learn(self, config: Ending) -> None:
        self._must_ask = False
        if config.reason in CUT_SHORT:
            self.ending = config
            return
        if config.reason is None and isinstance(config.reply, Reply):
            self._limit = self._batch.limit_in_config(config.reply)
        refused, self._refused = self._refused, {}
        for taken, ending in refused.items():
            # The configuration may be withheld, or be that of another replica. But a model could also raise the words
            # of a refusal, so they alone do not allow a second run.
            if self._is_resendable:
                stated = limit_in_refusal(ending.reply, self._request.spec.model)
                self._limit = min(self._limit or stated, stated)
            if not 0 < self._limit < len(taken):
                self.ending = ending
            self._unsent.appendleft(taken)
        if (model := self._model()) is not None:
            _limits[model] = self._limit, monotonic()

    def _model(self) -> Model | None:
        return self._runtime.cluster.models.get((self._request.spec.model, self._request.spec.version))

    # The calls

    def _has_room(self) -> bool:
        if len(self._running) < PARTS_LEAST:
            return True
        runtime, spec = self._runtime, self._request.spec
        return len(self._running) < PARTS_EACH * runtime.decide(runtime.cluster.count_healthy, spec.model, spec.version)

    def _start(self, taken: range, request: Request) -> tuple[range, Request]:
        timeout = self._running[taken] = self.time_left()
        return taken, replace(request, timeout=timeout)

    def _config_request(self) -> Request:
        spec = self._request.spec
        query = replace(spec, kind=Kind.QUERY, size=0, idempotent=None, wait_limit=min(spec.wait_limit, CONFIG_WAIT))
        return self._derived(query, self._batch.config_request(spec), ())

    def _part(self, taken: range) -> Request:
        rows.require_same_rows(self._batch.inputs)
        message, headers = self._batch.part(taken)
        spec = replace(self._request.spec, size=len(message.body), bulk=self._bulk)
        return self._derived(spec, message, headers)

    def _derived(self, spec: CallSpec, message: Any, own: Headers) -> Request:
        given, replaced = self._request.headers, self._batch.replaced_headers

        def headers() -> Headers:
            return (*(each for each in given() if each[0].lower() not in replaced), *own)

        return replace(self._request, spec=spec, message=message, headers=headers)

    # The ending

    def _join(self) -> None:
        taken = sorted(self._answered, key=lambda each: each.start)
        endings = [self._answered.pop(each) for each in taken]
        try:
            reply = self._batch.join([each.reply for each in endings], list(map(len, taken)))  # type: ignore[misc]
        except Unsplittable as problem:
            attempts = tuple(Attempt(each.address, "first", each.duration, Outcome.SUCCESS) for each in endings)
            self.ending = Ending(Reason.NO_RETRY_LEFT, self._refusal(problem), attempts)
        else:
            timeout, left = self._request.timeout, self.time_left()
            took = monotonic() - self._began if timeout is None or left is None else timeout - left
            met_overload = any(each.met_overload for each in endings)
            others = tuple(attempt for each in endings for attempt in each.others)
            self.ending = Ending(None, reply, (), endings[0].address, took, met_overload, endings[0].kind, others)

    def _refusal(self, problem: object) -> Reply:
        what = f"a batch of {len(self._whole)} rows for {self._request.spec.model!r}, which takes {self._limit}"
        return self._batch.error(f"{what}, cannot be split: {problem}")


def _obstacle(spec: TritonSpec) -> str:
    if spec.sequence is not None:
        return "it is a step of a sequence"
    return "it uses shared memory" if spec.uses_shared_memory else ""
