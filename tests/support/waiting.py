import asyncio
import gc
import threading
import time

from resilient_infer._core.probing import would_refuse
from resilient_infer._runtime import registry

from .leftovers import leftovers

PATIENCE = 60.0


def wait_until(condition, what, timeout=PATIENCE):
    """For conditions in other processes and threads that offer nothing to block on."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        time.sleep(0.005)
    return result


async def until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        await asyncio.sleep(0.001)


def wait_until_left_to_probes(calls):
    """For calls that are not idempotent. One fails if its model turns ready between a refusal and the check of it."""

    def count(cluster, now):
        candidates = [each for connection in cluster.membership.members for each in connection.candidates.values()]
        return len(cluster.waiters.calls) if all(would_refuse(each, now) for each in candidates) else 0

    runtimes = registry.current.runtimes
    wait_until(
        lambda: sum(runtime.decide(count, runtime.cluster) for runtime in runtimes()) == len(calls),
        "all wait for a probe",
    )


def our_threads():
    """Those that we or gRPC started: every daemon, as the threads of a test's own helpers end with it."""
    return {thread for thread in threading.enumerate() if thread.daemon}


def wait_for_threads_to_end(before):
    """grpc.aio keeps its one thread while any of its objects exists, and our threads let go of those as they end."""

    def have_ended():
        gc.collect()
        return our_threads() <= before

    wait_until(have_ended, "our threads have ended")


def all_leftovers():
    return [left for runtime in registry.current.runtimes() if (left := leftovers(runtime.triton))]


def open_connections():
    runtimes = registry.current.runtimes()
    return [slot for runtime in runtimes for pool in runtime.connections.pools() for slot in list(pool._current)]
