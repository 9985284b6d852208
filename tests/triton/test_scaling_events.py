"""Replicas stop, crash, freeze and return, and no call fails."""

import contextlib
import signal
import threading
import time
from functools import partial

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from resilient_infer import InferenceError, Outcome
from resilient_infer._runtime import registry
from resilient_infer.events import ReplicaChanged

from ..support.clients import KINDS, Clients
from ..support.load import Load
from ..support.registries import own_registry
from ..support.triton import restore
from ..support.waiting import all_leftovers, wait_until

pytestmark = pytest.mark.triton


@contextlib.contextmanager
def every_kind():
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Clients(kind)) for kind in KINDS], stack


def apart(clients, label=None):
    """Options under which a gRPC client shares nothing that it learns with the others."""
    return {} if clients.is_http else {"channel_args": [("grpc.primary_user_agent", f"{clients.kind} {label}")]}


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
def test_rolling_restart_fails_no_call(replicas, how, record_property):
    with every_kind() as (kinds, stack):
        loads = []
        for clients in kinds:
            call = partial(clients.sleepy, clients.new(replicas, **apart(clients)), 20)
            loads.append(stack.enter_context(Load(call, callers=3)))
        assert len(registry.current.runtimes()) == len(kinds)
        round_robin = [("grpc.lb_policy_name", "round_robin")]
        stock = kinds[0].stock("ipv4:" + kinds[0].url(replicas), channel_args=round_robin)
        control = stack.enter_context(Load(partial(kinds[0].sleepy, stock, 20), callers=3, may_fail=True))
        delays = []
        for replica in replicas:
            for load in loads:
                load.wait_for(60)
            replica.stop(how)
            gone = time.monotonic()
            replica.start().wait_ready()
            ready = time.monotonic()
            delays += [load.first_answer_from(replica.name, since=gone) - ready for load in loads]
    assert max(delays) < 3
    if how is signal.SIGTERM:
        assert control.failures, "the restart should be one that stock notices"
    record_property("calls", [len(load.answers) for load in loads])
    record_property("stock", (len(control.answers), len(control.failures)))
    record_property("slowest return", max(delays))


def taken_out(events, replica):
    return [e for e in events if isinstance(e, ReplicaChanged) and e.state == "out" and replica.owns(e.replica)]


def run_until_it_survives(run, replicas, kind, events):
    """`run` harms the first replica. The fault to be shown is a broken replica that still says it is ready.

    Triton 2.51 sometimes aborts when its stubs are killed under load, since they share locks with it. No call may
    fail then either, but the run is repeated.
    """
    for _ in range(5):
        logged = len(replicas[0].output())
        with own_registry(), Clients(kind) as clients:
            run(clients)
        if replicas[0].is_running():
            return
        assert "boost::interprocess::lock_exception" in replicas[0].output()[logged:]
        restore(replicas)
        events.clear()
    pytest.fail("Triton aborted in every run")


# A sync client blocks in calls as short as the first, and can race copies of the others.
@pytest.mark.parametrize(("callers", "delay_ms"), [(1, 0), pytest.param(50, 20, marks=pytest.mark.alone)])
@pytest.mark.parametrize("harm", ["freeze", "kill_stubs"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_broken_replica_fails_no_call(replicas, kind, events, harm, callers, delay_ms, record_property):
    def run(clients):
        slowest = break_one_under_load(replicas, clients, events, harm, callers, delay_ms)
        assert not any(taken_out(events, replica) for replica in replicas[1:])
        assert slowest[0] < 3  # the sync HTTP client has no deadline that would enforce it
        record_property("slowest call", max(slowest))
        if harm == "kill_stubs":
            wait_until(lambda: not replicas[0].is_running() or says_it_is_ready(replicas[0]), "it says it is ready")

    run_until_it_survives(run, replicas, kind, events)


def says_it_is_ready(replica):
    with Clients("grpc") as clients, contextlib.suppress(InferenceServerException):
        return clients.stock([replica]).is_model_ready("sleepy")


def break_one_under_load(replicas, clients, events, harm, callers, delay_ms):
    """Returns the slowest call with a deadline, and the slowest without."""
    with contextlib.ExitStack() as stack:
        loads = []
        for deadline in (3, None):
            client = clients.new(replicas, deadline, **apart(clients, deadline))
            loads.append(stack.enter_context(Load(partial(clients.sleepy, client, delay_ms), callers)))
        assert len(registry.current.runtimes()) == 2 or clients.kind == "http.aio"
        for load in loads:
            load.wait_for(300)
        getattr(replicas[0], harm)()
        wait_until(lambda: len(taken_out(events, replicas[0])) >= len(registry.current.runtimes()), "it is taken out")
        for load in loads:
            load.wait_for(300)
    return [max(ended - began for began, ended, _ in load.answers) for load in loads]


def test_a_replica_that_is_frozen_before_the_first_call(replicas, clients):
    replicas[0].freeze()
    client = clients.new(replicas, deadline=3)
    with Load(partial(clients.sleepy, client, 5), callers=6) as load:
        wait_until(lambda: any(each.state == "out" for each in client.replicas()), "it is taken out")
        load.wait_for(50)
        thawed = time.monotonic()
        replicas[0].thaw()
        load.first_answer_from(replicas[0].name, since=thawed)
    wait_until(lambda: not all_leftovers(), "every count is back to zero")


def ejected_models():
    """The breakers of the models that are out on some replica."""
    members = registry.current.runtimes()[0].cluster.membership.members
    return [each.breaker for connection in members for each in list(connection.failing) if each.breaker.cause]


@pytest.mark.parametrize("kind", ["grpc", "http.aio"])
def test_trials_of_a_replica_with_dead_stubs_fail_no_call_and_its_restart_ends_them(replicas, kind, events):
    broken = replicas[0]

    def has_failed_two_trials():
        return any(breaker._until - breaker._ejected_at > 3 for breaker in ejected_models())

    def run(clients):
        with Load(partial(clients.sleepy, clients.new(replicas, deadline=3), 5), callers=4) as load:
            load.wait_for(100)
            broken.kill_stubs()
            wait_until(lambda: has_failed_two_trials() or not broken.is_running(), "two trials have failed")
            if not broken.is_running():
                return
            assert taken_out(events, broken)
            (breaker,) = ejected_models()
            broken.stop()
            wait_until(lambda: breaker._ejections == 0, "its past is forgiven")
            gone = time.monotonic()
            assert breaker._until <= gone
            broken.start().wait_ready()
            load.first_answer_from(broken.name, since=gone)

    run_until_it_survives(run, replicas, kind, events)


def test_the_only_replica_is_down_for_ten_seconds_with_a_client_for_each_call(replicas):
    only = replicas[0]

    def call(clients):
        client = clients.new([only], deadline=20, **apart(clients))
        try:
            return clients.sleepy(client, 20)
        finally:
            client.close()

    with every_kind() as (kinds, stack):
        loads = [stack.enter_context(Load(partial(call, clients), callers=3)) for clients in kinds]
        for load in loads:
            load.wait_for(10)
        only.stop()
        gone = time.monotonic()
        threading.Event().wait(10)  # the length of the outage is what is being tested
        only.start().wait_ready()
        for load in loads:
            load.first_answer_from(only.name, since=gone)
            assert max(ended - began for began, ended, _ in load.answers) > 10


def test_a_wait_that_runs_out_names_the_real_cause(replicas, clients):
    replicas[0].stop()
    with pytest.raises(InferenceError, match=r"Connection refused|Connect call failed") as caught:
        clients.sleepy(clients.new(replicas[:1], deadline=0.5), 0)
    assert caught.value.status() == (None if clients.is_http else "StatusCode.UNAVAILABLE")
    assert {attempt.outcome for attempt in caught.value.attempts} == {Outcome.NOT_SENT}


@pytest.mark.parametrize("traffic", ["busy", "idle"])
def test_our_http_connections_let_a_stopping_triton_exit(launch, http_clients, traffic, record_property):
    with launch("ab", ["simple"]) as servers:
        stopping, _ = restore(servers)
        client = http_clients.new(servers)
        with Load(partial(add, http_clients, client), callers=4 if traffic == "busy" else 0):
            for _ in range(50):
                add(http_clients, client)
            began = time.monotonic()
            assert stopping.stop(signal.SIGTERM) == 0
            took = time.monotonic() - began
    assert took < 15
    record_property("seconds to exit", took)


def add(clients, client):
    ones = np.ones((1, 16), np.int32)
    assert client.infer("simple", clients.inputs(INPUT0=ones, INPUT1=ones)).as_numpy("OUTPUT0").sum() == 32
