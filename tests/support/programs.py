"""Programs that use a Triton client, made from a seed, and what a caller sees when one is run."""

import asyncio
import itertools
import queue
import random
from dataclasses import dataclass, field

import grpc
import numpy as np
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from .streams import Stream
from .waiting import PATIENCE, wait_until

MODELS = ["relay", "late_final", "running_total", "ticker", "sleepy"]
CODES = ["INTERNAL", "INVALID_ARG", "NOT_FOUND", "UNAVAILABLE", "UNSUPPORTED", "UNKNOWN", "ALREADY_EXISTS"]
STEPS = 6

_runs = itertools.count(100_000)


@dataclass
class Request:
    model: str
    arrays: dict
    options: dict = field(default_factory=dict)
    sequence: int = 0


def generate(seed, is_http):
    """A list of steps, each the name of a method of `Run` and its arguments."""
    rng, sequences = random.Random(seed), itertools.count(1)

    def plain():
        x = np.int32([rng.randrange(1000) for _ in range(rng.choice([0, 1, 3, 40_000]))])
        options = {"request_id": rng.choice(["", "", "same", f"id{rng.randrange(99)}"])}
        options |= rng.choice([{}, {}, {"model_version": "1"}, {"priority": 1}, {"parameters": {"note": "hello"}}])
        return Request("relay", {"X": x}, options)

    def raising():
        request = plain()
        request.options["parameters"] = {"code": rng.choice(CODES), "words": f"failure {rng.randrange(99)}"}
        return request

    def bad():
        request = plain()
        match rng.randrange(6):
            case 0:
                request.model = "absent"
            case 1:
                request.options["model_version"] = rng.choice(["7", "x"])
            case 2:
                request.arrays = {"X": np.float32([1])}
            case 3:
                request.arrays = {"X": np.int32([[1]])}
            case 4:
                request.arrays = {"Z": np.int32([1])}
            case 5:
                request.model, request.arrays = "running_total", {"INPUT": np.int32([[1]])}  # with no sequence
        return request

    def some(*kinds, most=6):
        return [rng.choice(kinds)() for _ in range(rng.randint(1, most))]

    def sequence():
        number, steps = next(sequences), []

        def step(shape=(1, 1), **flags):
            return Request("running_total", {"INPUT": np.full(shape, rng.randrange(99), np.int32)}, flags, number)

        steps += [step()] * (rng.random() < 0.3)  # before its start
        steps.append(step(sequence_start=True))
        steps += [step(shape=rng.choice([(1, 1), (1, 1), (1, 2)])) for _ in range(rng.randrange(4))]
        steps.append(step(sequence_end=True))
        return steps + [step()] * (rng.random() < 0.3)

    def decoupled():
        then = f"{rng.choice(['end', 'fail'])} {rng.randrange(10**9)}"
        return Request(
            "ticker", {"COUNT": np.int32([rng.randrange(4)]), "THEN": np.array([then], object)}, {"request_id": then}
        )

    def late():
        return Request("late_final", {"X": np.int32([rng.randrange(1000)])})

    def interleaved(*series):
        """Each series keeps its own order."""
        turns = [each for items in series for each in [iter(items)] * len(items)]
        rng.shuffle(turns)
        return [next(each) for each in turns]

    def mixed():
        return interleaved(some(plain, raising, bad), *(sequence() for _ in range(rng.randrange(3))))

    steps = [
        lambda: ("in_turn", mixed()),
        lambda: ("in_turn", some(plain, late, decoupled, most=3)),
        lambda: ("together", some(plain, plain, raising, bad)),
        lambda: ("close_and_reopen", plain()),
    ]
    if not is_http:
        steps += [
            lambda: ("stream", mixed()),
            # Triton 2.51 aborts if a decoupled model and another answer on one stream at the same moment.
            lambda: ("stream_decoupled", some(decoupled, most=4)),
            lambda: ("stream_in_turn", some(plain, late, raising, bad)),
            lambda: ("stream_cancelled", some(plain, raising, most=3)),
            lambda: ("abandoned", rng.choice(["cancel", "close"])),
        ]
    return [rng.choice(steps)() for _ in range(STEPS)]


class Run:
    """Of one program, through one client. Gives each step's name, what its caller saw, and its executions."""

    def __init__(self, clients, server, module, connect):
        self._clients, self._server, self._module, self._connect = clients, server, module, connect
        self._client, self._number = connect(), next(_runs)

    def __call__(self, program):
        log = []
        for name, *arguments in program:
            before = self._executions()
            seen = getattr(self, name)(*arguments)
            log.append((name, seen, self._executions() - before))
        self._client.close()
        return log

    def _executions(self):
        """A step of a sequence that ran twice shows in its total instead."""
        return self._server.count("started")

    def _arguments(self, request):
        inputs = [
            self._module.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for name, array in request.arrays.items()
        ]
        sequence = {"sequence_id": self._number * 1000 + request.sequence} if request.sequence else {}
        return (request.model, inputs), request.options | sequence

    def _describe(self, outcome):
        if isinstance(outcome, InferenceServerException):
            return "error", outcome.status(), outcome.message().replace(str(self._number), "")
        if isinstance(outcome, grpc.RpcError):
            return "broken", outcome.code(), outcome.details()
        if isinstance(outcome, BaseException):
            return "raised", type(outcome).__name__
        response = outcome.get_response()
        if isinstance(response, dict):
            names, about = [each["name"] for each in response["outputs"]], (response["model_name"], response.get("id"))
        else:
            names, about = [each.name for each in response.outputs], (response.model_name, response.id)
        return "result", *about, {name: outcome.as_numpy(name).tolist() for name in names}

    def _describe_pair(self, pair):
        if not isinstance(pair, tuple):
            return self._describe(pair)
        result, error = pair
        return *self._describe(error or result), type(error) == InferenceServerException  # noqa: E721

    def _outcome(self, call, *args, **options):
        try:
            return self._describe(call(*args, **options))
        except Exception as error:
            return self._describe(error)

    def _infer(self, request):
        args, options = self._arguments(request)
        return self._outcome(self._client.infer, *args, **options)

    def _start(self, request):
        """Returns a function that waits for its outcome, and one that cancels it."""
        args, options = self._arguments(request)
        if self._clients.is_async:

            async def call():
                try:
                    return self._describe(await self._client.client.infer(*args, **options))
                except (Exception, asyncio.CancelledError) as error:
                    return self._describe(error)

            async def begin():
                return asyncio.ensure_future(call())

            async def wait():
                return await task

            task = self._clients.run(begin())
            return lambda: self._clients.run(wait()), lambda: self._clients.loop.call_soon_threadsafe(task.cancel)
        if self._clients.is_http:
            pending = self._client.async_infer(*args, **options)
            return lambda: self._outcome(pending.get_result), None
        heard = queue.SimpleQueue()
        context = self._client.async_infer(*args, lambda result, error: heard.put((result, error)), **options)
        return lambda: self._describe_pair(heard.get(timeout=PATIENCE)), context.cancel

    def _send(self, stream, request):
        args, options = self._arguments(request)
        stream.send(*args, **options)

    def _while_running(self, begin, end):
        """A cancel that crosses its reply can crash this Triton, so the request is one that does not end by itself."""
        started, cancelled = self._executions(), self._server.count("cancelled")
        begun = begin(Request("sleepy", {"DELAY_MS": np.float32([PATIENCE * 2000]), "DATA": np.float32([1])}))
        wait_until(lambda: self._executions() > started, "it runs")
        seen = end(begun)
        wait_until(lambda: self._server.count("cancelled") > cancelled, "the model sees the cancel")
        return seen

    # The steps

    def in_turn(self, requests):
        return [self._infer(request) for request in requests]

    def together(self, requests):
        return [wait() for wait, _ in [self._start(request) for request in requests]]

    def close_and_reopen(self, request):
        self._client.close()
        seen = self._infer(request)
        self._client = self._connect()
        return seen

    def abandoned(self, how):
        def end(begun):
            wait, cancel = begun
            cancel() if how == "cancel" else self._client.close()
            return wait()

        seen = self._while_running(self._start, end)
        self._client = self._connect() if how == "close" else self._client
        return seen

    def stream(self, requests):
        stream = Stream(self._clients, self._client)
        for request in requests:
            self._send(stream, request)
        return [self._describe_pair(pair) for pair in stream.stop()]

    def stream_decoupled(self, requests):
        """Only the responses to one request have an order. Sorting by id keeps that."""
        return sorted(self.stream(requests), key=lambda seen: seen[2])

    def stream_in_turn(self, requests):
        stream, seen = Stream(self._clients, self._client), []
        for request in requests:
            self._send(stream, request)
            seen.append(self._describe_pair(stream.receive()))
        return seen, [self._describe_pair(pair) for pair in stream.stop()]

    def stream_cancelled(self, requests):
        stream = Stream(self._clients, self._client)
        for request in requests:
            self._send(stream, request)
        seen = [self._describe_pair(stream.receive()) for _ in requests]
        rest = self._while_running(lambda request: self._send(stream, request), lambda _: stream.stop(cancel=True))
        return seen, [self._describe_pair(pair) for pair in rest]
