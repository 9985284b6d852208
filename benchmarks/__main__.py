"""Runs the rows that are named, or all of them. Exits with status 1 if one fails or misses its target."""

import argparse
import contextlib
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from importlib.metadata import version
from pathlib import Path

import pytest

from . import batching, core_scale, cost, jobs, memory, online, overload, restart, results, scaling, streams, tail
from .bench import OUTPUT, ROOT, Bench

# Each takes a `Bench` and yields results. Beside it, roughly how many seconds it needs on two idle cores.
ROWS = {
    "slow-replica": (tail.slow_replica, 110),
    "stalls": (tail.stalls, 70),
    "stalls-16": (tail.stalls_with_many_processes, 90),
    "long-calls": (tail.long_calls, 80),
    "busy": (tail.busy, 70),
    "mixed-sizes": (tail.mixed_sizes, 30),
    "overload": (overload.torchserve, 110),
    "overload-triton": (overload.triton, 75),
    "overload-simulated": (overload.simulated, 30),
    "job-beside-urgent": (overload.job_beside_urgent, 30),
    "batching": (batching.batching, 20),
    "batcher-upsets": (batching.upsets, 40),
    "batcher-tight": (batching.tight, 45),
    "map-quick": (jobs.quick_model, 400),
    "map-batcher": (jobs.batcher, 740),
    "map-restart": (jobs.restarts, 790),
    "map-growing": (jobs.growing, 70),
    "gather": (jobs.gathering, 70),
    "cpu-tiny": (cost.tiny, 100),
    "cpu-payloads": (cost.payloads, 200),
    "cpu-native": (cost.native_client, 70),
    "hedge-armed": (cost.hedge_armed, 30),
    "memory": (memory.memory, 25),
    "kserve-client": (cost.kserve_client, 30),
    "kserve-scaling": (scaling.kserve_scaling, 75),
    "restart": (restart.restart, 50),
    "httpx-restart": (restart.over_httpx, 55),
    "outage": (online.outage, 75),
    "failover": (online.failover, 135),
    "affinity": (online.affinity, 70),
    "llm-faults": (streams.faults, 135),
    "llm-healthy": (streams.healthy, 60),
    "llm-affinity": (streams.affinity, 190),
    "llm-cpu": (streams.cpu, 410),
    "core-scale": (core_scale.core_scale, 30),
}
PACKAGES = ("tritonclient", "grpcio", "httpx", "numpy", "openai")


def setup():
    described = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, capture_output=True, text=True)
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    packages = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    commit = described.stdout.strip() or "unknown"
    return f"Commit {commit}, on {os.cpu_count()} cores of {cpu}, with Python {platform.python_version()}, {packages}"


def run(row, path, *, smoke):
    """Returns whether all went well. Whatever the row started has ended by then."""
    print(row, flush=True)
    conditions = {"setup": setup(), "began": time.strftime("%F %T"), "load_before": os.getloadavg()[0]}
    found, error, began = [], "", time.monotonic()
    try:
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench", ignore_cleanup_errors=True)))
            for result in ROWS[row][0](Bench(stack, folder, smoke)):
                print(result, flush=True)
                found.append(result)
    except (Exception, pytest.skip.Exception, pytest.fail.Exception) as failure:  # how a failed install is told
        traceback.print_exc()
        error = f"{type(failure).__name__}: {failure}"
    conditions["seconds"] = round(time.monotonic() - began)
    results.save(path, row, found, conditions, error)
    print(f"  {'FAILED after' if error else 'took'} {conditions['seconds']} s", flush=True)
    return not error and (smoke or all(result.verdict != "MISSED" for result in found))


def interrupt_once(*_):
    """Servers are in sessions of their own, so only our clean-up stops them. A second signal must not cut it short."""
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, signal.SIG_IGN)
    raise KeyboardInterrupt


def main():
    listed = ", ".join(f"{row} ({seconds} s)" for row, (_, seconds) in ROWS.items())
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=listed)
    parser.add_argument("--smoke", action="store_true", help="only show that the rows work; kept in a file apart")
    parser.add_argument("--table", action="store_true", help="run nothing, and print the saved results as Markdown")
    arguments = parser.parse_args()
    if unknown := [row for row in arguments.rows if row not in ROWS]:
        parser.error(f"no row named {', '.join(unknown)}; use {', '.join(ROWS)}")
    rows, path = arguments.rows or list(ROWS), OUTPUT / ("smoke.json" if arguments.smoke else "results.json")
    if arguments.table:
        print(results.table(results.load(path), rows))
        return 0
    if arguments.smoke:
        print("Smoke size: these figures and verdicts mean nothing.")
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, interrupt_once)
    try:
        bad = [row for row in rows if not run(row, path, smoke=arguments.smoke)]
    except KeyboardInterrupt:
        print(f"Interrupted. The rows that finished are in {path}", file=sys.stderr)
        return 130
    print(f"Saved in {path}." + (f" Failed or missed: {' '.join(bad)}" if bad else ""))
    return 1 if bad else 0


if __name__ == "__main__":
    sys.exit(main())
