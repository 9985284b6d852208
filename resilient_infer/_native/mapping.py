"""`map`: its arguments, and the loops that feed a `Job` and yield its results, for threads and for asyncio."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Generator, Iterator, Mapping
from functools import partial
from operator import length_hint
from time import monotonic
from typing import Any

from .._cancel import CancelToken
from .._core.terms import Ending
from .._runtime.request import checked_timeout
from .._runtime.tasks import cancel_and_wait
from .._triton import dispatch
from .._triton.group import Group
from .calls import Calls, Inference, Options, checked_count
from .inputs import is_frame
from .job import Entry, Job
from .progress import Progress, reporting

# Room comes with an answer, or with a new replica. Nothing announces the second, so it is looked for this often.
LOOK_EVERY = 0.5
SLOW_READ = 0.002  # seconds; an input that takes longer is doing work of its own, which replies are not to wait for
LOOP_TURNS = 10  # enough for a request to be sent, or for a reply to reach the consumer


def new_job(calls: Calls, model: str, options: Options, inference: Inference, concurrency: Any, errors: Any) -> Job:
    if not isinstance(errors, str) or errors not in ("raise", "return"):
        raise ValueError(f"errors must be 'raise' or 'return', not {errors!r}")
    timeout, most = checked_timeout("timeout", options.timeout), _checked_count("concurrency", concurrency, least=1)
    prepare = calls.for_each(model, options, inference)
    if timeout is None:
        timeout = checked_timeout("timeout", calls.session.policy._for_model(model).timeout)
    return Job(calls.session, prepare, timeout, most, returns_errors=errors == "return")


def new_progress(model: str, requests: Any, progress: Any, total: Any) -> Progress:
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise TypeError(f"progress must be True, False or a function, not {progress!r}")
    total = _checked_count("total", total, least=0)
    return reporting(progress, model, (length_hint(requests) or None) if total is None else total)


def _checked_count(name: str, value: Any, *, least: int) -> int | None:
    return None if value is None else checked_count(name, value, least=least, wanted="a whole number or None")


def iterator(requests: Any) -> Iterator[Any]:
    """One request is iterable too, and each of its keys, columns or characters would be sent."""
    if isinstance(requests, Mapping | str | bytes | bytearray | memoryview) or is_frame(requests):
        raise TypeError(f"requests must be a list or a generator of requests, not one {type(requests).__name__}")
    if isinstance(requests, AsyncIterable) and not hasattr(requests, "__iter__"):
        raise TypeError("requests is an async iterator, which only AsyncClient takes")
    try:
        return iter(requests)  # type: ignore[no-any-return]
    except TypeError:
        if hasattr(requests, "__iter__"):
            raise
        raise TypeError(f"requests must be a list or a generator, not a {type(requests).__name__}") from None


def async_iterator(requests: Any) -> AsyncIterator[Any] | Iterator[Any]:
    return aiter(requests) if isinstance(requests, AsyncIterable) else iterator(requests)


def results(
    job: Job, requests: Iterator[Any], progress: Progress, token: CancelToken | None
) -> Generator[Any, None, None]:
    """The input is read on the caller's thread, so it may be tied to that, as a database's cursor is."""
    group: Group[Entry] = Group()

    def collect(timeout: float) -> None:
        for ended in group.take(timeout):
            job.ended(*ended)

    def start_one() -> bool:
        """Returns whether the input was slow."""
        began = monotonic()
        try:
            payload = next(requests)
        except Exception as error:
            job.input_ended(None if isinstance(error, StopIteration) else error)
            return False
        is_slow = monotonic() > began + SLOW_READ
        if call := job.add(payload):
            group.start(call[0], dispatch.for_inference(job.session, call[1]))
        return is_slow

    is_input_slow = False
    with progress as report, group.until_left(token):
        while not job.is_over:
            # Two for each result, so that the fleet fills while results are handed over.
            for _ in range(2):
                collect(0)
                if job.has_room() and not (is_input_slow and job.is_behind):
                    is_input_slow = start_one()
            if job.has_result:
                yield _next_result(job, report)
            elif not (job.has_room() or job.is_over):
                collect(LOOK_EVERY)


async def async_results(
    job: Job, requests: AsyncIterator[Any] | Iterator[Any], progress: Progress
) -> AsyncGenerator[Any, None]:
    """The input is read by a task of its own, so results come while it has nothing to give."""
    with progress as report:
        feeder = _Feeder(job, requests)
        try:
            while not job.is_over:
                if job.has_result:
                    feeder.changed.set()
                    yield _next_result(job, report)
                else:
                    feeder.news.clear()
                    await feeder.news.wait()
        finally:
            await feeder.stop()


def _next_result(job: Job, report: Callable[[], object]) -> Any:
    result = job.take()
    report()
    return result


class _Feeder:
    def __init__(self, job: Job, requests: AsyncIterator[Any] | Iterator[Any]) -> None:
        self._job, self._loop = job, asyncio.get_running_loop()
        self.changed, self.news = asyncio.Event(), asyncio.Event()  # for this object's task, and for the consumer
        self._timer = self._loop.call_later(LOOK_EVERY, self._look)
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._spawn(self._feed(requests), self._input_ended)

    async def stop(self) -> None:
        self._timer.cancel()
        self._job.input_ended(None)
        await cancel_and_wait(self._tasks)

    async def _feed(self, requests: AsyncIterator[Any] | Iterator[Any]) -> None:
        job = self._job
        with contextlib.suppress(StopIteration, StopAsyncIteration):
            while job.wants_more:
                busy_until = monotonic() + SLOW_READ
                while job.has_room() and monotonic() < busy_until:
                    self._start(next(requests) if isinstance(requests, Iterator) else await anext(requests))
                if job.has_room():  # an input that never awaits would keep the loop from the calls, whose time runs
                    for _ in range(LOOP_TURNS):
                        await asyncio.sleep(0)
                elif job.wants_more:
                    self.changed.clear()
                    await self.changed.wait()

    def _start(self, payload: Any) -> None:
        job = self._job
        if not job.wants_more:
            return  # a request has failed while the input was awaited
        if call := job.add(payload):
            self._spawn(dispatch.run_async(job.session, call[1]), partial(self._call_ended, call[0]))
        else:
            self.news.set()

    def _spawn(self, work: Any, done: Callable[[asyncio.Task[Any]], None]) -> None:
        self._tasks[task := self._loop.create_task(work)] = None
        task.add_done_callback(self._tasks.pop)
        task.add_done_callback(done)

    def _input_ended(self, task: asyncio.Task[None]) -> None:
        self._job.input_ended(_error_of(task))
        self.news.set()

    def _call_ended(self, entry: Entry, task: asyncio.Task[Ending]) -> None:
        if (error := _error_of(task)) is None:
            self._job.ended(entry, task.result(), monotonic())
        else:
            self._job.broke(entry, error)
        self.changed.set()
        if self._job.has_result:
            self.news.set()

    def _look(self) -> None:
        self._timer = self._loop.call_later(LOOK_EVERY, self._look)
        self.changed.set()


def _error_of(task: asyncio.Task[Any]) -> BaseException | None:
    return asyncio.CancelledError() if task.cancelled() else task.exception()
