"""`map` with no concurrency given: beside clients that were tuned, through restarts, and as its fleet grows."""

import re
import signal
import subprocess
import time
from functools import partial

import pytest

from resilient_infer import Client
from tests.support.installing import SERVERS, install

from .bench import Model, interleaved
from .job_clients import AsyncMapping, Gathering, Mapping, StockCallbacks, StockTasks, row
from .results import Result, middle, number, ratios

BATCHER = Model(0.3, batch=64)
OURS = {"sync": Mapping, "asyncio": AsyncMapping, "sync with `timeout=10`": partial(Mapping, timeout=10)}
STOCK = {"grpc": {"asyncio": StockTasks, "`async_infer`": StockCallbacks}, "http": {"asyncio": StockTasks}}
CALM = 3.0  # between restarts


def _addresses(replicas, wire):
    return [each.address if wire == "grpc" else each.http_address for each in replicas]


def _drain(replicas):
    """Requests that a run has left behind are ahead of these."""
    for replica in replicas:
        with Client(replica.address) as client:
            client.infer("model", {"DATA": row(0)})


def quick_model(bench):
    yield from _throughput(bench, "a 2 ms model", Model(0.002, batch=1), (2, 4, 8, 16, 32, 64), seconds=8, rounds=5)


def batcher(bench):
    yield from _throughput(bench, "a 300 ms batcher", BATCHER, (64, 128, 192, 256), seconds=30, rounds=2)


def _throughput(bench, case, model, levels, seconds, rounds):
    seconds, rounds, levels = bench.size((seconds, rounds, levels), (2, 1, levels[:1]))
    replicas = bench.tritons("ab", {"model": model})

    def rate(worker, *args, seconds=seconds):
        _drain(replicas)
        run = worker.call("run", seconds, *args)
        assert not run.failed
        return run.rate

    for wire, peers in STOCK.items():
        with bench.part() as part:
            arguments = _addresses(replicas, wire), wire, "model"
            stock = {name: part.worker(kind, *arguments) for name, kind in peers.items()}
            trial = partial(rate, seconds=3 * seconds / 8)  # a shorter one ranks a batcher's levels by their start-up
            tried = {(name, each): trial(stock[name], each) for name in stock for each in levels}
            name, each = max(tried, key=tried.get)
            variants = {name: partial(rate, part.worker(kind, *arguments)) for name, kind in OURS.items()}
            rates = interleaved(variants | {"stock": partial(rate, stock[name], each)}, rounds, lambda run: run())
        _drain(replicas)
        beside = (
            f"stock {middle(rates['stock'])} a second ({name}, {each} for each replica); "
            f"perf_analyzer {_perf_analyzer(arguments[0], wire, each, seconds)}"
        )
        for style in OURS:
            ours, what = rates[style], f"`map`, {style}, `v2-{wire}`, {case}"
            against = ratios(ours, rates["stock"])
            yield Result(
                f"{what}: against the best stock", against, " times", f"ours {middle(ours)}; {beside}", at_least=0.95
            )
            if model is BATCHER:
                capacity = len(replicas) * model.batch / model.seconds
                yield Result(f"{what}: over 30 s", [each / capacity for each in ours], " of capacity", at_least=0.9)


def _perf_analyzer(addresses, wire, each, seconds):
    """One process for each replica, since it takes one address."""
    try:
        command = ["bash", SERVERS / "perf_analyzer.sh", "run", install("perf_analyzer"), "-m", "model", "-i", wire]
    except (pytest.skip.Exception, pytest.fail.Exception):
        return "could not be installed"
    command += ["--async", "--shape", "DATA:16", "--concurrency-range", str(each), "--stability-percentage", "1000"]
    command += ["--measurement-interval", str(1000 * seconds // 3)]  # it takes three measurements
    running = [subprocess.Popen([*command, "-u", address], stdout=subprocess.PIPE, text=True) for address in addresses]
    found = [re.search(r"Throughput: ([\d.]+) infer/sec", process.communicate()[0]) for process in running]
    return number(sum(float(match[1]) for match in found)) if all(found) else "failed"


def gathering(bench):
    """What a new user writes in place of `map`."""
    replicas, count = bench.tritons("ab", {"model": Model(0.002, batch=1)}), bench.size(20_000, 500)
    for wire, most in (("grpc", 4), ("http", None)):
        with bench.part() as part:
            failed = part.worker(Gathering, _addresses(replicas, wire), wire, "model").call("run", count, most)
        setting = f"`max_in_flight={most}`" if most else "1,024 descriptors"
        yield Result(f"`asyncio.gather` of {count:,} calls, `v2-{wire}`, {setting}: failed", [failed], at_most=0)


def restarts(bench):
    replicas = bench.tritons("abc", {"model": Model(0.002, batch=64)})
    cases = [
        ("sync", "grpc", 1_000_000),
        ("asyncio", "grpc", 100_000),
        ("sync", "http", 100_000),
        ("asyncio", "http", 100_000),
    ]
    for style, wire, count in bench.size(cases, [("sync", "grpc", 20_000)]):
        with bench.part() as part:
            worker, stops = part.worker(OURS[style], _addresses(replicas, wire), wire, "model"), 0
            worker.ask("run", None, count)
            while not worker.has_answered(CALM):
                replica, stops = replicas[stops % len(replicas)], stops + 1
                replica.stop(signal.SIGKILL if stops % 2 else signal.SIGTERM)
                replica.start().wait_ready()
            run = worker.answer()
        assert run.count == count
        what, settled = f"`map`, {style}, `v2-{wire}`, {count:,} rows through a rolling restart", len(run.memory) // 4
        yield Result(
            f"{what}: failed", [run.failed], beside=f"{stops} restarts; {number(run.rate)} a second", at_most=0
        )
        early, late = max(run.memory[:settled]), max(run.memory[settled:])
        beside = f"{number(early)} MB in the first quarter"
        yield Result(f"{what}: peak memory after the first quarter", [late / early], " times", beside, at_most=1.1)


def growing(bench):
    before, after = bench.size((10, 16), (1, 3))
    for case, model in (("a 20 ms model", Model(0.02, batch=1)), ("a 300 ms batcher", BATCHER)):
        with bench.part() as part:
            replicas, listing = part.tritons("abc", {"model": model}), part.folder / "replicas.txt"
            listing.write_text("\n".join(_addresses(replicas[:2], "grpc")))
            worker = part.worker(Mapping, f"file://{listing}", "grpc", "model")
            worker.call("run", 1)  # it has started up
            _drain(replicas)
            worker.ask("run", before + after)
            time.sleep(before)
            listing.write_text("\n".join(_addresses(replicas, "grpc")))
            times = worker.answer().answered_at

        def rate(start, end, times=times):
            return sum(start <= at < end for at in times) / (end - start)

        two, three = rate(0.4 * before, before), rate(before + after / 4, before + 5 * after / 8)
        yield Result(
            f"`map`, {case}, a third replica joins two: throughput from 4 s to 10 s later",
            [three / two],
            " times",
            f"{number(two)} a second before",
            at_least=1.4,
        )
