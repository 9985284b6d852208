"""What an online service needs, on real Triton. The benchmarks `outage`, `failover` and `affinity` time it."""

import contextlib
import pickle
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from resilient_infer import Client, Failover, InferenceError, Outcome, Outputs, Policy
from resilient_infer._core import failover, health_check
from resilient_infer.events import FailedOver

from ..support.clients import KINDS, Clients
from ..support.load import Load
from ..support.plain import V2
from ..support.service import ARRAYS, service
from ..support.triton import restore
from ..support.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.triton

KEYS = [f"user-{number}" for number in range(90)]


@pytest.fixture(scope="module")
def _servers(launch):
    with launch("abc", ["sleepy", "running_total"]) as made:
        yield made


def url(replicas, protocol):
    return [each.http_address if protocol == "v2-http" else each.address for each in replicas]


def name_of(replicas, result):
    """Checks what the result says of its replica against what the model says."""
    [owner] = [each for each in replicas if each.owns(result.replica)]
    assert result["REPLICA"][0].decode() == owner.name
    return owner.name


@pytest.mark.parametrize("protocol", V2)
def test_a_result_says_who_answered(replicas, native, protocol):
    client = native(url(replicas, protocol), protocol)
    for number in range(40):  # enough for replies that are alike to skip the parser
        result = client.infer("sleepy", ARRAYS, request_id="seven" * (number % 2), outputs=["REPLICA"])
        assert (result.id, result.model_version) == ("seven" * (number % 2), "1")
        assert name_of(replicas, result) and isinstance(result, Outputs) and isinstance(result, dict)
    assert (result.attempts[-1].replica, result.attempts[-1].outcome) == (result.replica, Outcome.SUCCESS)
    assert protocol == "v2-grpc" or result.headers["Content-Type"] == "application/octet-stream"
    copy = pickle.loads(pickle.dumps(result))
    assert (copy.replica, copy.attempts, copy.headers, copy.id) == (
        result.replica,
        result.attempts,
        result.headers,
        "seven",
    )
    if protocol == "v2-grpc":
        [item] = client.stream("sleepy", ARRAYS)
        assert name_of(replicas, item) and item.model_version == "1"
    else:
        generated = client.predict("sleepy", {"DELAY_MS": 0.5, "DATA": 1.5})
        assert generated.model_version == "1" and any(each.owns(generated.replica) for each in replicas)


ELSEWHERE = """
import sys, numpy as np, resilient_infer
client, arrays = resilient_infer.Client(sys.argv[1]), {"DELAY_MS": np.float32([0]), "DATA": np.float32([1])}
print(*(client.infer("sleepy", arrays, affinity=key)["REPLICA"][0].decode() for key in sys.argv[2:]))
"""


def test_affinity(replicas):
    def homes():
        return [name_of(replicas, client.infer("sleepy", ARRAYS, affinity=key)) for key in KEYS]

    # Affinity yields to a replica that seems slow, as any may on a busy machine, so each key gets several tries.
    def usual(find):
        return [Counter(each).most_common(1)[0][0] for each in zip(*(find() for _ in range(3)), strict=True)]

    with Client(url(replicas, "v2-grpc"), policy=Policy(hedging=False)) as client:
        before = usual(homes)
        assert min(Counter(before)[name] for name in "abc") >= 10
        command = [sys.executable, "-c", ELSEWHERE, ",".join(reversed(url(replicas, "v2-grpc"))), *KEYS * 3]
        printed = subprocess.check_output(command, text=True).split()
        assert (
            usual(iter([printed[at : at + len(KEYS)] for at in range(0, len(printed), len(KEYS))]).__next__) == before
        )

        slow = ARRAYS | {"DELAY_MS": np.float32([300])}
        with ThreadPoolExecutor(9) as threads:
            hot = threads.map(lambda _: client.infer("sleepy", slow, affinity="hot").replica, range(9))
            assert len(set(hot)) > 1

    with Client(
        url(replicas, "v2-grpc"), policy=Policy(hedging=False), channel_options={"grpc.primary_user_agent": "new"}
    ) as client:
        replicas[0].stop()
        assert {old for old, new in zip(before, usual(homes), strict=True) if old != new} == {"a"}


def test_a_whole_outage_under_gunicorn(replicas, tmp_path):
    only = replicas[0]
    with (
        service([only], tmp_path, timeout=PATIENCE, fail_fast_after=0.5) as get,
        Load(partial(get, "/predict"), 12) as load,
    ):
        load.first_answer_from(only.address, since=0)
        only.stop()
        stopped = time.monotonic()
        load.first_answer_from("OUTAGE", since=stopped)
        load.wait_for(200)  # which would take a quarter of an hour if each call held its thread
        assert get("/health") == "alive"
        only.start().wait_ready()
        load.first_answer_from(only.address, since=stopped)
    assert {answer for *_, answer in load.answers} == {only.address, "OUTAGE"}
    summaries = [line for line in (tmp_path / "service.log").read_text().splitlines() if "failed: no replica" in line]
    assert 0 < len(summaries) < 30


@pytest.mark.parametrize("harm", ["freeze", "stop"])
def test_failover(replicas, events, monkeypatch, harm):
    monkeypatch.setattr(failover, "HOLD_DOWN", 1.0)
    *primaries, standby = replicas
    with contextlib.ExitStack() as stack:
        loads = []
        for kind in KINDS:
            clients = stack.enter_context(Clients(kind))
            client = clients.new(Failover(clients.url(primaries), clients.url([standby])), PATIENCE)
            loads.append(stack.enter_context(Load(partial(clients.sleepy, client, 20), callers=2)))
        for load in loads:
            load.wait_for(40)
        assert not standby.seen("started")
        for each in primaries:
            getattr(each, harm)()
        for load in loads:
            load.first_answer_from(standby.name, since=0)
        restore(primaries[:1])
        back = time.monotonic()
        for load in loads:
            load.first_answer_from(primaries[0].name, since=back)
        wait_until(lambda: [each.priority for each in events if isinstance(each, FailedOver)][-1] == 0, "it is told")


def test_a_sequence_stays_on_the_standby(replicas, monkeypatch):
    monkeypatch.setattr(failover, "HOLD_DOWN", 0.0)
    primary, standby = replicas[0], replicas[2]
    step = {"INPUT": np.int32([[1]])}
    with Client(Failover(primary.address, standby.address), policy=Policy(timeout=PATIENCE)) as client:
        client.infer("sleepy", ARRAYS)
        with Clients("grpc") as clients:
            admin = clients.stock([primary])
            admin.unload_model("running_total")
            wait_until(lambda: not admin.is_model_ready("running_total"), "it is unloaded")
            assert client.infer("running_total", step, sequence_id=1, sequence_start=True).replica == standby.address
            assert client.infer("sleepy", ARRAYS).replica == primary.address
            admin.load_model("running_total")
        steps = 1

        def has_returned():
            nonlocal steps
            steps += 1
            kept = client.infer("running_total", step, sequence_id=1)
            assert (kept.replica, kept["OUTPUT"].item()) == (standby.address, steps)
            new = client.infer("running_total", step, sequence_id=2, sequence_start=True, sequence_end=True)
            return new.replica == primary.address

        wait_until(has_returned, "new sequences start on the primary")
        assert has_returned()


def test_readiness_with_dead_workers(replicas, monkeypatch):
    only = replicas[0]
    with Client(only.address) as client, Clients("grpc") as clients:
        client.infer("sleepy", ARRAYS)
        only.kill_stubs("sleepy")
        with pytest.raises(InferenceError):
            client.infer("sleepy", ARRAYS, timeout=PATIENCE)
        assert (client.is_ready("sleepy"), client.is_ready("running_total")) == (False, True)
        assert clients.new([only]).is_model_ready("sleepy"), "as stock says"
        monkeypatch.setattr(health_check, "FAILURE_HOLDS", 10 * PATIENCE)  # so that only the restart can end it
        only.stop()
        assert not client.is_ready("sleepy")
        only.start()
        wait_until(lambda: client.is_ready("sleepy"), "it is ready, without a call")
