"""One blocking interface to `Client` and `AsyncClient`, so that each test covers both."""

import asyncio
import contextlib
import threading

import numpy as np
import pytest

import resilient_infer

from .clients import Blocking
from .waiting import PATIENCE, all_leftovers, wait_until

NUMERIC = {
    "BOOL": np.bool_,
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}


def extremes(datatype):
    """Two rows of the values that a careless codec would change."""
    dtype = np.dtype(NUMERIC[datatype])
    if dtype.kind == "b":
        return np.array([[True, False], [False, True]])
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        return np.array([[limits.min, limits.max], [limits.tiny, 0.1]], dtype)
    return np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max], [1, 2]], dtype)


def assert_same(got, sent):
    assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
    np.testing.assert_array_equal(got, sent)
    assert got.flags.writeable


async def assert_no_other_task():
    """Ours must have ended already. gRPC's own end once it has confirmed a cancellation, and so may a probe."""
    others = asyncio.all_tasks() - {asyncio.current_task()}
    ours = [task for task in others if "resilient_infer/_" in repr(task.get_stack())]
    assert all("run_from_thread" in task.get_coro().__qualname__ for task in ours), ours
    assert not others or not (await asyncio.wait(others, timeout=PATIENCE))[1]


@contextlib.contextmanager
def background_loop():
    """Yields a function that runs a coroutine there and returns its result."""
    started, state = threading.Event(), {}

    async def serve():
        state.update(loop=asyncio.get_running_loop(), stop=asyncio.Event())
        started.set()
        await state["stop"].wait()

    thread = threading.Thread(target=asyncio.run, args=(serve(),))
    thread.start()
    started.wait()
    try:
        yield lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, state["loop"]).result()
    finally:
        state["loop"].call_soon_threadsafe(state["stop"].set)
        thread.join()


class _BlockingClient(Blocking):
    def stream(self, *args, **options):
        async def begin():
            return self.client.stream(*args, **options)

        return _BlockingStream(self._run(begin()), self._run)

    def map(self, *args, **options):
        return _BlockingStream(self.client.map(*args, **options), self._run)


class _BlockingStream:
    def __init__(self, stream, run):
        self._stream, self._run = stream, run

    def __iter__(self):
        return _BlockingStream(aiter(self._stream), self._run)

    def __next__(self):
        async def step(stream):
            return await anext(stream, None)

        if (item := self._run(step(self._stream))) is None:
            raise StopIteration
        return item

    def close(self):
        async def close():
            await self._stream.aclose()

        self._run(close())


@pytest.fixture(params=["sync", "asyncio"])
def native(request):
    """Makes clients, closes them, and checks that nothing is still counted."""
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(background_loop()) if request.param == "asyncio" else None

        def new(*args, **options):
            kind = resilient_infer.AsyncClient if run else resilient_infer.Client
            client = _BlockingClient(kind(*args, **options), run) if run else kind(*args, **options)
            stack.callback(client.close)
            return client

        new.is_async = run is not None
        yield new
        wait_until(lambda: not all_leftovers(), "nothing is counted")
