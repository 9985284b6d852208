"""A batch job, with `map` or with a pool of stock's calls. These classes run in client processes.

Each request is one row that carries its number, and every answer is checked against it.
"""

import asyncio
import contextlib
import importlib
import itertools
import queue
import resource
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from resilient_infer import AsyncClient, Client, InferenceError, Policy

SAMPLE_EVERY = 1000  # results


class Run(NamedTuple):
    answered_at: list  # seconds from the start; kept only for a run of a given time
    count: int
    failed: int
    seconds: float
    memory: list  # resident MB, at each sample

    @property
    def rate(self):
        return self.count / self.seconds


class Tally:
    """A run of `seconds` ends with its last answer within them, so that a batch that was cut off does not count."""

    def __init__(self, seconds=None):
        self._seconds, self._began = seconds, time.monotonic()
        self._answered_at, self._memory, self._count, self._failed, self._last = [], [], 0, 0, 0.0

    def add(self, number, answer):
        """False once the time is up."""
        now = time.monotonic() - self._began
        if self._seconds is not None:
            if now > self._seconds:
                return False
            self._answered_at.append(now)
        elif self._count % SAMPLE_EVERY == 0:
            self._memory.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20)
        if isinstance(answer, InferenceError):
            self._failed += 1
        else:
            assert answer.shape == (1, 16) and answer.item(0) == number, "wrong answer"
        self._count, self._last = self._count + 1, now
        return True

    def run(self):
        return Run(self._answered_at, self._count, self._failed, self._last, self._memory)


def row(number):
    return np.full((1, 16), number, np.float32)


def _requests(count):
    return ({"DATA": row(number)} for number in itertools.islice(itertools.count(), count))


def _out(result):
    return result if isinstance(result, InferenceError) else result["OUT"]


class Mapping:
    """Every run has a new client and a new job, so it includes the start-up."""

    def __init__(self, target, wire, model, timeout=None):
        self._arguments, self._model = (target, f"v2-{wire}"), model
        self._options = {"errors": "return", "timeout": timeout}

    def run(self, seconds, count=None):
        tally = Tally(seconds)
        with Client(*self._arguments) as client:
            for number, result in enumerate(client.map(self._model, _requests(count), **self._options)):
                if not tally.add(number, _out(result)):
                    break
        return tally.run()


class AsyncMapping(Mapping):
    async def run(self, seconds, count=None):
        tally, numbers = Tally(seconds), itertools.count()
        client = AsyncClient(*self._arguments)
        async with client, contextlib.aclosing(client.map(self._model, _requests(count), **self._options)) as results:
            async for result in results:
                if not tally.add(next(numbers), _out(result)):
                    break
        return tally.run()


class Gathering(Mapping):
    async def run(self, count, max_in_flight):
        """Returns how many failed."""
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))  # Linux's default
        async with AsyncClient(*self._arguments, policy=Policy(max_in_flight=max_in_flight)) as client:
            calls = (client.infer(self._model, request) for request in _requests(count))
            results, tally = await asyncio.gather(*calls, return_exceptions=True), Tally()
        for number, result in enumerate(results):
            tally.add(number, _out(result))
        return tally.run().failed


class StockTasks:
    """A client for each replica, each with a fixed number of callers. Nothing is put in order."""

    def __init__(self, addresses, wire, model):
        self._addresses, self._model, self._wire = addresses, model, wire
        self._module = importlib.import_module(f"tritonclient.{wire}")

    def _inputs(self, number):
        return [self._module.InferInput("DATA", [1, 16], "FP32").set_data_from_numpy(row(number))]

    async def run(self, seconds, each):
        tally, numbers, is_http = Tally(seconds), itertools.count(), self._wire == "http"
        # Otherwise Triton compresses its replies to stock, and stock opens at most 100 sockets.
        options, settings = ({"headers": {"Accept-Encoding": "identity"}}, {"conn_limit": 0}) if is_http else ({}, {})
        kind = importlib.import_module(f"tritonclient.{self._wire}.aio").InferenceServerClient

        async def caller(client):
            for number in numbers:
                result = await client.infer(self._model, self._inputs(number), **options)
                if not tally.add(number, result.as_numpy("OUT")):
                    return

        clients = [kind(address, **settings) for address in self._addresses]
        await asyncio.gather(*map(caller, clients * each))
        await asyncio.gather(*(client.close() for client in clients))
        return tally.run()


class StockCallbacks(StockTasks):
    """The same with gRPC's `async_infer`."""

    def run(self, seconds, each):
        tally, numbers, answers = Tally(seconds), itertools.count(), queue.SimpleQueue()

        def send(client):
            number = next(numbers)
            client.async_infer(
                self._model, self._inputs(number), lambda result, error: answers.put((client, number, result))
            )

        clients = list(map(self._module.InferenceServerClient, self._addresses))
        for client in clients * each:
            send(client)
        running = len(clients) * each
        while running:
            client, number, result = answers.get()
            if tally.add(number, result.as_numpy("OUT")):
                send(client)
            else:
                running -= 1
        for client in clients:
            client.close()
        return tally.run()
