"""Rolls, crashes and freezes a fake fleet while a stock client and a resilient one call it."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tritonclient.grpc

from .. import grpc as resilient_grpc
from ..policy import Policy
from ..testing import Fleet

RATE = 50  # calls a second from each client: light enough for a laptop that also runs the fleet
DEADLINE = 3.0
LATENCY = 0.02


class Caller:
    """Calls at a steady rate, however slow the answers are."""

    def __init__(self, name: str, client: Any) -> None:
        self.name, self._client = name, client
        self.latencies: list[float] = []
        self.failures: list[str] = []

    def run(self, stop: threading.Event) -> None:
        started = time.monotonic()
        with self._client, ThreadPoolExecutor(int(RATE * DEADLINE)) as pool:
            for number in itertools.count():
                if stop.wait(max(0.0, started + number / RATE - time.monotonic())):
                    return
                pool.submit(self._call, number)

    def _call(self, number: int) -> None:
        sent = np.array([number], dtype=np.int64)
        inputs = [tritonclient.grpc.InferInput("X", [1], "INT64")]
        inputs[0].set_data_from_numpy(sent)
        started = time.monotonic()
        try:
            answer = self._client.infer("echo", inputs, client_timeout=DEADLINE).as_numpy("X")
            if not np.array_equal(answer, sent):
                self.failures.append(f"wrong answer: {answer} for {sent}")
        except Exception as error:
            self.failures.append(str(error))
        self.latencies.append(time.monotonic() - started)


def _trouble(fleet: Fleet) -> Iterator[tuple[str, float]]:
    """Causes one fault at a time. For each it yields a description, and how long to leave the fault in place."""
    yield "all replicas healthy", 1.0
    for number, replica in enumerate(fleet, 1):
        replica.drain()
        yield f"rolling restart: replica {number} drains", 0.7
        replica.stop()
        replica.start()
        yield f"rolling restart: replica {number} is back", 0.8
    fleet[0].crash()
    yield "replica 1 crashes", 1.0
    fleet[0].start()
    fleet[1].fail("dead worker")
    yield "replica 2 loses its workers", 1.5
    fleet[1].recover()
    fleet[2].freeze()
    yield "replica 3 freezes", DEADLINE + 0.5
    fleet[2].recover()
    yield "all replicas healthy", 0.5


def run() -> int:
    logging.getLogger("resilient_infer").addHandler(logging.NullHandler())  # warnings would break up the table
    print(f"3 fake Triton replicas, {RATE} calls/s from each client, {DEADLINE:g} s deadline.\n")
    with Fleet(3, latency=LATENCY) as fleet:
        round_robin = [("grpc.lb_policy_name", "round_robin")]
        stock = Caller("tritonclient", tritonclient.grpc.InferenceServerClient(fleet.url, channel_args=round_robin))
        ours = Caller("resilient_infer", resilient_grpc.InferenceServerClient(fleet.url, policy=Policy()))
        _show_progress(fleet, [stock, ours])
    print(f"\n{'client':<17}{'calls':>7}{'failed':>8}{'p50 ms':>9}{'p99 ms':>9}{'max ms':>9}")
    for caller in (stock, ours):
        p50, p99, worst = np.percentile(caller.latencies, [50, 99, 100]) * 1000
        print(
            f"{caller.name:<17}{len(caller.latencies):>7}{len(caller.failures):>8}{p50:>9.0f}{p99:>9.0f}{worst:>9.0f}"
        )
    print("\ntritonclient used round robin. Latencies include failed calls.")
    for failure in dict.fromkeys(ours.failures):
        print(f"resilient_infer failed: {failure}")
    return 1 if ours.failures else 0


def _show_progress(fleet: Fleet, callers: list[Caller]) -> None:
    stop = threading.Event()
    threads = [threading.Thread(target=caller.run, args=(stop,)) for caller in callers]
    for thread in threads:
        thread.start()
    print(f"{'failed calls so far:':>44}" + "".join(f"{caller.name:>17}" for caller in callers))
    try:
        for what, seconds in _trouble(fleet):
            print(f"{what:<44}", end="", flush=True)
            time.sleep(seconds)
            print("".join(f"{len(caller.failures):>17}" for caller in callers), flush=True)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
