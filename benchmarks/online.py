"""An online service: a whole outage under gunicorn, a standby, and keys."""

import contextlib
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from resilient_infer import Client, Failover
from tests.support.installing import install
from tests.support.load import Load
from tests.support.service import ARRAYS, THREADS, WORKERS, service
from tests.support.triton import Triton, restore

from .results import Result, middle

OUTAGE, RATE = 10.0, 20  # seconds, and calls a second
PROTOCOLS = {"v2-grpc": "address", "v2-http": "http_address"}


def sleepy_tritons(bench, names):
    replicas = [Triton(install("triton"), bench.folder, name, ["sleepy"]) for name in names]
    for replica in replicas:
        bench.stack.callback(replica.close)
    return restore(replicas)


def one_outage(replicas, get, seconds):
    """The slowest reply of the other route, and how long after a replica's return the last call failed."""

    def timed(path):
        began = time.monotonic()
        return get(path), began, time.monotonic()

    def call_for(seconds):
        for number in range(int(seconds * RATE)):
            calls.append(browsers.submit(timed, "/predict"))
            if number % 5 == 0:
                checks.append(browsers.submit(timed, "/health"))
            time.sleep(1 / RATE)

    with ThreadPoolExecutor(600) as browsers:
        list(browsers.map(get, ["/predict"] * 100))
        calls, checks = [], []
        for replica in replicas:
            replica.stop()
        call_for(seconds)
        back = browsers.submit(lambda: replicas[0].start().wait_ready() and time.monotonic())
        while not back.done():
            call_for(0.25)
        call_for(3)
    restore(replicas)
    answers = [each.result() for each in calls]
    last_failure = max(ended for answer, _, ended in answers if answer != replicas[0].address)
    assert answers[-1][0] == replicas[0].address
    return max(ended - began for _, began, ended in (each.result() for each in checks)), last_failure - back.result()


def outage(bench):
    replicas, figures = sleepy_tritons(bench, "ab"), {}
    for name, more in {"fast": {"fail_fast_after": 0.5}, "plain": {}}.items():
        with service(replicas, bench.folder, timeout=5, **more) as get:
            rounds = bench.size(3, 1) if more else 1
            figures[name] = list(
                zip(*(one_outage(replicas, get, bench.size(OUTAGE, 2)) for _ in range(rounds)), strict=True)
            )
    yield Result(
        f"gunicorn, {WORKERS} workers of {THREADS} threads, in an outage: the slowest reply of another route",
        list(figures["fast"][0]),
        " s",
        f"with only `timeout=5`: {middle(figures['plain'][0], ' s')}",
        at_most=1,
    )
    yield Result("From a replica's return to the last call that fails", list(figures["fast"][1]), " s", at_most=2)


def failover(bench):
    *primaries, standby = replicas = sleepy_tritons(bench, "abc")
    for harm in ("stop", "freeze"):
        early, failed, moved, returned = [], [], [], []
        for _ in range(bench.size(3, 1)):
            with contextlib.ExitStack() as stack:
                loads = []
                for protocol, address in PROTOCOLS.items():
                    target = Failover([getattr(each, address) for each in primaries], getattr(standby, address))
                    client = stack.enter_context(Client(target, protocol))
                    loads.append(stack.enter_context(Load(partial(answerer, client, 20), 4, may_fail=True)))
                time.sleep(3)
                early.append(sum(answer == standby.name for load in loads for *_, answer in load.answers))
                harmed = time.monotonic()
                for each in primaries:
                    getattr(each, harm)()
                moved.append(max(load.first_answer_from(standby.name, since=0) for load in loads) - harmed)
                time.sleep(3)
                restore(primaries[:1])
                back = time.monotonic()
                time.sleep(12)
            last = max(ended for load in loads for _, ended, answer in load.answers if answer == standby.name)
            returned.append(last - back)
            failed.append(sum(len(load.failures) for load in loads))
            restore(replicas)
            time.sleep(1)
        what = "killed" if harm == "stop" else "frozen"
        yield Result(f"Both primaries {what}: calls that the standby answered before", [sum(early)], at_most=0)
        yield Result("Failed calls", [sum(failed)], at_most=0)
        yield Result("Until the standby answers", moved, " s", at_most=1 if harm == "stop" else None)
        yield Result("From a primary's return until the standby's last answer", returned, " s", at_most=10)


def answerer(client, delay_ms, key=None):
    arrays = ARRAYS | {"DELAY_MS": np.float32([delay_ms])}
    return client.infer("sleepy", arrays, timeout=10, affinity=key)["REPLICA"][0].decode()


def affinity(bench):
    replicas, keys = sleepy_tritons(bench, "abc"), [f"user-{number}" for number in range(bench.size(1500, 90))]
    addresses = [each.address for each in replicas]

    def homes(label):
        """By a client that shares nothing with the others, as in another process."""
        with Client(addresses, channel_options={"grpc.primary_user_agent": label}) as client:
            return [answerer(client, 5, key) for key in keys]

    def throughput(key):
        with Client(addresses) as client, Load(partial(answerer, client, 50, key), 12) as load:
            time.sleep(bench.size(4, 1))
        return len(load.answers)

    one, other = homes("one"), homes("other")
    same = sum(mine == theirs for mine, theirs in zip(one, other, strict=True))
    yield Result("Keys that reach the same replica from two clients", [100 * same / len(keys)], "%", at_least=99)
    yield Result(
        "The busiest replica's keys, over the mean", [3 * max(Counter(one).values()) / len(keys)], at_most=1.15
    )
    ratios = [throughput("hot") / throughput(None) for _ in range(3)]
    yield Result("12 callers with one key on 12 instances: throughput, over that without a key", ratios, at_least=0.8)
    replicas[0].stop()
    moved = [old != new for old, new in zip(one, homes("later"), strict=True) if old != "a"]
    yield Result("Keys of the other replicas that move when one is killed", [100 * np.mean(moved)], "%", at_most=1)
