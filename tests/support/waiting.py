import asyncio
import gc
import threading
import time

from resilient_infer._runtime import registry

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

    def count(fleet, now):
        standings = [each for node in fleet.roster.members for each in node.standings.values()]
        return len(fleet.waiters) if all(fleet.judge.is_unready(each, now) for each in standings) else 0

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


def leftovers(fleet):
    """Every count in the core that should be zero once no call is running."""
    counts = {"calls": fleet.calls, "abandoned": fleet.abandoned, "waiters": len(fleet.waiters)}
    counts["queued"] = len(fleet.waiters.queued)
    for node in list(fleet.roster.nodes.values()):
        counts[f"attempts on {node.route}"] = len(node.attempts)
        counts[f"running on {node.route}"] = node.peer.running
        counts[f"admitted to {node.route}"] = len(node.health._admitted)
        for model, standing in list(node.standings.items()):
            where = f"{model.label} on {node.route}"
            counts[f"attempts of {where}"] = len(standing.attempts)
            counts[f"limited of {where}"] = standing.limit.running
            counts[f"admitted of {where}"] = len(standing.health._admitted)
    for model in list(fleet._models.values()):
        counts[f"calls of {model.label}"] = model.calls
        counts[f"loans of {model.label}"] = model.retries.on_loan
    counts["steps"] = sum(pin.last is not None for pin in list(fleet.affinity._sequences.values()))
    return {name: count for name, count in counts.items() if count}


def all_leftovers():
    return [left for runtime in registry.current.runtimes() if (left := leftovers(runtime.cluster))]


def open_connections():
    runtimes = registry.current.runtimes()
    return [slot for runtime in runtimes for pool in runtime.connections.pools() for slot in list(pool._current)]
