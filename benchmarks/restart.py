"""Servers get SIGTERM and start again, in turn, while their addresses stay listed."""

import signal
import time
from functools import partial

import httpx

from resilient_infer import Transport
from tests.support import servers
from tests.support.echoes import HttpxEcho
from tests.support.load import Load

from . import peers, plot
from .bench import OUTPUT, ROOT, Model, executions
from .open_loop import Traffic, Variant, failures, percentile, poisson
from .results import Result, number
from .tail import SIGMA

RATE = 30  # for each client. Together they use a quarter of the fleet, so they can share a model
CALM = 3.0  # before, between and after the restarts
LONGEST = 170.0
OURS = "resilient_infer"


def restart(bench):
    replicas = bench.tritons("abc", {"model": Model(0.020, sigma=SIGMA, instances=bench.size(4, 2))})
    direct = ([replica.address for replica in replicas], "model")
    variants = {
        OURS: Variant(peers.ours, direct),
        "stock": Variant(peers.stock, direct),
        "stock, round robin and best settings": Variant(peers.best_settings, direct),
        "stock, round robin in a tenacity loop": Variant(peers.tenacious, direct),
        "stock behind HAProxy": Variant(peers.stock, ([bench.haproxy(replicas)], "model")),
    }
    traffic, stop_file, outages = Traffic(bench, variants), bench.folder / "stop", []
    began = traffic.start(poisson(RATE, LONGEST), stop_file)
    for replica in replicas[: bench.size(3, 1)]:
        time.sleep(CALM)
        stopped = time.monotonic() - began
        replica.stop(signal.SIGTERM)
        replica.start().wait_ready()
        outages.append((stopped, time.monotonic() - began))
    time.sleep(CALM)
    stop_file.touch()
    assert time.monotonic() - began < LONGEST, "the calls ended before the restarts did"
    calls, executed = traffic.finish(), executions(replicas)

    path = bench.size(ROOT / "docs", OUTPUT) / "rolling-restart.svg"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(plot.svg(calls, outages))
    print(f"  (wrote {path})")

    def summary(name):
        return f"{name}: {failures(calls[name])} failed, p99 {number(percentile(calls[name], 0.99))} ms"

    repeated = sum(executed[call.id] > 1 for call in calls[OURS])
    yield Result(
        f"Rolling restart of three replicas: failed calls of {len(calls[OURS]):,}",
        [failures(calls[OURS])],
        beside="; ".join([f"{summary(OURS)}, {repeated} executed twice", *map(summary, list(calls)[1:])]),
        at_most=0,
    )


def over_httpx(bench):
    for kind, protocol, model, health in (
        (servers.KServe, "kserve-v1", "async", "/v2/health/ready"),
        (servers.TorchServe, "torchserve-http", "echo", "/ping"),
    ):
        with bench.part() as part:
            replicas = servers.restore(part.servers(kind, "abc"))
            clients = {
                "ours": httpx.Client(transport=Transport(servers.url(replicas, "http")), base_url="http://model"),
                "httpx behind HAProxy": httpx.Client(
                    base_url=f"http://{part.haproxy(replicas, http=True, health=health)}", trust_env=False
                ),
            }
            calls = {name: HttpxEcho(part.stack.enter_context(each), protocol) for name, each in clients.items()}
            ours, theirs = (Load(partial(call, model, delay=0.02), 3, may_fail=True) for call in calls.values())
            with ours, theirs:
                for replica in replicas[: bench.size(3, 1)]:
                    time.sleep(CALM)
                    replica.restart()
                time.sleep(CALM)
            assert calls["ours"].post("nope").status_code == 404
        yield Result(
            f"httpx through a rolling restart of three {kind.__name__} replicas: failed calls",
            [len(ours.failures)],
            beside="; ".join(
                f"{name} {len(load.failures)} of {len(load.answers) + len(load.failures):,}"
                for name, load in zip(calls, (ours, theirs), strict=True)
            ),
            at_most=0,
        )
