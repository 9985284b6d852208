"""Real Triton behind real HAProxy, which clients know as one address."""

import contextlib
import os
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import resilient_infer.utils.shared_memory as shm
from resilient_infer import Client, Policy
from resilient_infer._core import one_address, subset
from resilient_infer._runtime import registry

from ..support.balancer import Balancer
from ..support.clients import KINDS, Clients
from ..support.load import Load
from ..support.waiting import wait_until

pytestmark = [pytest.mark.triton, pytest.mark.infrastructure]
ONES = np.ones((1, 16), np.int32)


@pytest.fixture(scope="module")
def _servers(launch):
    with launch("abc", ["sleepy", "running_total"]) as made:
        yield made


@pytest.fixture
def stack():
    with contextlib.ExitStack() as made:
        yield made


@pytest.fixture
def balancer(replicas, tmp_path):
    return Balancer(tmp_path, replicas)


def native_sleepy(client):
    data = np.random.rand(2).astype(np.float32)
    result = client.infer("sleepy", {"DELAY_MS": np.array([20], np.float32), "DATA": data})
    assert result["OUT"].tolist() == data.tolist(), "wrong answer"
    return result["REPLICA"][0].decode()


def test_a_fleet_grows_from_one_to_three_and_loses_the_first(replicas, balancer, stack, record_property):
    first, _, late = replicas
    late.stop()
    entrances = {name: balancer.entrance() for name in (*KINDS, "v2-http", "stock grpc", "stock http")}
    stack.enter_context(balancer).use("a")
    calls = {}
    for kind in KINDS:
        clients = stack.enter_context(Clients(kind))
        calls[kind] = partial(clients.sleepy, clients.new([entrances[kind]]), 20)
        if not clients.is_async:
            calls[f"stock {kind}"] = partial(clients.sleepy, clients.stock([entrances[f"stock {kind}"]]), 20)
    native = stack.enter_context(Client(entrances["v2-http"].http_address, protocol="v2-http"))
    calls["v2-http"] = partial(native_sleepy, native)
    with contextlib.ExitStack() as running:
        loads = {
            name: running.enter_context(Load(call, 1, may_fail=True) if "stock" in name else Load(call, 8))
            for name, call in calls.items()
        }
        for load in loads.values():
            load.wait_for(20)
        balancer.use("abc")
        scaled = time.monotonic()

        def wait_for_calls_after(seconds):
            for load in loads.values():
                wait_until(lambda load=load: load.answers[-1][0] > scaled + seconds, f"{seconds} s have passed")

        wait_for_calls_after(one_address.LIFETIME[1] - 3)  # most connections have been renewed, some to a closed port
        late.start().wait_ready()
        wait_for_calls_after(40)
        first.stop()
        for name in ("abc", "bc"):
            balancer.use(name)
            for load in loads.values():
                load.wait_for(40)
    shares = {}
    for name, load in loads.items():
        served_by = [answer for began, _, answer in load.answers if 25 <= began - scaled < 39]
        shares[name] = 1 - served_by.count("a") / len(served_by)
    record_property("share of new replicas", shares)
    record_property(
        "calls and failures", {name: (len(each.answers), len(each.failures)) for name, each in loads.items()}
    )
    assert (shares["grpc"] + shares["grpc.aio"]) / 2 >= 0.4
    assert (shares["http"] + shares["http.aio"] + shares["v2-http"]) / 3 >= 0.4
    assert shares["stock grpc"] == shares["stock http"] == 0
    assert loads["stock grpc"].failures and loads["stock http"].failures


@pytest.mark.alone  # the proof that a connection was refused must come before gRPC has connected again
def test_a_call_that_must_not_repeat_is_not_lost_to_a_backend_that_does_not_listen(replicas, balancer, stack):
    replicas[2].stop()
    entrances = {kind: balancer.entrance() for kind in KINDS}
    stack.enter_context(balancer)
    with contextlib.ExitStack() as running:
        loads = []
        for kind, entrance in entrances.items():
            clients = stack.enter_context(Clients(kind))
            client = clients.new([entrance], policy=Policy(idempotent=False))
            loads.append(running.enter_context(Load(partial(clients.sleepy, client, 20), 6)))
        for load in loads:
            load.wait_for(60)
    started = [request for replica in replicas for request in replica.seen("started")]
    assert len(started) == len(set(started)) == sum(len(load.answers) for load in loads)


@pytest.mark.parametrize(("kind", "scheme"), [("grpc", ""), ("grpc.aio", ""), ("http", "lb://"), ("http.aio", "lb://")])
def test_a_frozen_backend_fails_no_call(replicas, balancer, stack, kind, scheme):
    entrance = balancer.entrance()
    stack.enter_context(balancer)
    clients = stack.enter_context(Clients(kind))
    client = clients.new(scheme + clients.url([entrance]), deadline=30)
    with Load(partial(clients.sleepy, client, 20), 4) as load:
        load.wait_for(100)
        victim = next(replica for replica in replicas if replica.name == load.answers[-1][2])
        stack.callback(victim.thaw)
        victim.freeze()
        load.wait_for(100)  # and leaving the block shows that none hangs


@pytest.mark.parametrize("scheme", ["", "lb://"])
def test_state_stays_with_its_server_while_connections_come_and_go(
    replicas, balancer, stack, clients, scheme, monkeypatch
):
    monkeypatch.setattr(one_address, "LIFETIME", (0.2, 0.4))
    entrance = balancer.entrance()
    stack.enter_context(balancer)
    client = clients.new(scheme + clients.url([entrance]))

    def run_sequence(sequence_id):
        for index in range(8):
            clients.sleepy(client, 60)
            step = {"sequence_id": sequence_id, "sequence_start": index == 0, "sequence_end": index == 7}
            result = client.infer("running_total", clients.inputs(INPUT=np.array([[sequence_id]], np.int32)), **step)
            assert result.as_numpy("OUTPUT").item() == sequence_id * (index + 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_sequence, range(1, 5)))
        client.load_model("simple")
        key = f"/resilient_infer_test_{os.getpid()}_{uuid.uuid4().hex}"
        region = shm.create_shared_memory_region("data", key, ONES.nbytes)
        stack.callback(shm.destroy_shared_memory_region, region)
        shm.set_shared_memory_region(region, [ONES])
        client.register_system_shared_memory("data", key, ONES.nbytes)

        def add(_):
            inputs = [clients.module.InferInput("INPUT0", [1, 16], "INT32"), *clients.inputs(INPUT1=ONES)]
            inputs[0].set_shared_memory("data", ONES.nbytes)
            assert client.infer("simple", inputs).as_numpy("OUTPUT0").sum() == 32
            return clients.sleepy(client, 30)

        # Over HTTP, only a declared balancer is worth keeping calls to one socket.
        served_by = set((map if clients.is_http and not scheme else pool.map)(add, range(40)))
    assert len(served_by) > 1
    with Clients("grpc") as direct:
        assert sum(direct.stock([replica]).is_model_ready("simple") for replica in replicas) == 1
    client.unregister_system_shared_memory("data")
    client.unload_model("simple")
    with Clients("grpc") as direct:
        for each in [direct.stock([replica]) for replica in replicas]:
            wait_until(lambda each=each: not each.is_model_ready("simple"), "the model is gone")


def test_500_replicas_cost_32_connections_and_an_idle_client_sends_nothing(balancer, stack, clients, tmp_path):
    hosts = [f"127.1.{number // 250}.{number % 250 + 1}" for number in range(500)]
    port = clients.url([balancer.entrance(hosts)]).split(":")[1]
    stack.enter_context(balancer)
    (tmp_path / "fleet").write_text("".join(f"{host}:{port}\n" for host in hosts))
    client = clients.new(f"file://{tmp_path}/fleet")
    for _ in range(3 * subset.LEAST):
        clients.sleepy(client, 0)
    [runtime] = registry.current.runtimes()
    assert len(client.replicas()) == 500
    assert sum(replica.latency is not None for replica in client.replicas()) <= subset.LEAST
    assert balancer.counts("scur")[port] <= 2 * subset.LEAST + 2, "for calls and for probes"
    wait_until(lambda: not runtime.cluster.is_ticking, "the client is idle")
    schedules = runtime.cluster.prober._schedules
    wait_until(lambda: not any(each.is_running for each in list(schedules.values())), "probes have ended")
    before = balancer.counts("stot")[port], [each.sent_at for each in schedules.values()]
    time.sleep(1.5)  # nothing happens, so there is no event to wait for
    assert (balancer.counts("stot")[port], [each.sent_at for each in schedules.values()]) == before
