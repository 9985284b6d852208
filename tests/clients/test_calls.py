"""All four clients, against the fake fleet."""

import asyncio
import gc
import logging
import pickle
import socket
import threading
import weakref
from functools import partial

import numpy as np
import pytest
import tenacity

from resilient_infer import InferenceError, Outcome, Policy, Reason, events as event_stream
from resilient_infer._runtime import registry
from resilient_infer.events import CallFailed, ReplicaChanged, Resent, Waiting
from resilient_infer.testing import Fleet

from ..support.clients import Clients
from ..support.load import Load
from ..support.waiting import all_leftovers, open_connections, wait_until


def error_of(call, *args, **options):
    with pytest.raises(InferenceError) as caught:
        call(*args, **options)
    return caught.value


@pytest.mark.parametrize("fault", ["stop", "crash", "freeze", "drain", "model error", "dead worker"])
def test_a_fault_on_one_replica_fails_no_call(fleet, clients, fault):
    with Load(partial(clients.echo, clients.new(fleet)), callers=4) as load:
        load.wait_for(100)
        getattr(fleet[0], fault, partial(fleet[0].fail, fault))()
        load.wait_for(300)


def test_the_snapshot_says_why_a_replica_is_out(fleet, clients, events):
    client = clients.new(fleet)
    fleet[0].crash()
    fleet[1].fail("dead worker")
    for _ in range(6):
        clients.echo(client)
    seen = [next(each for each in client.replicas() if each.address == clients.url([one])) for one in fleet]
    assert (seen[0].state, seen[0].why, seen[0].latency) == ("out", "it cannot be reached", None)
    assert (seen[1].state, seen[1].models_out) == ("up", {"echo": "a worker of the model died"})
    assert (seen[2].state, seen[2].models_out, seen[2].in_flight, seen[2].latency > 0) == ("up", {}, 0, True)
    assert pickle.loads(pickle.dumps(seen)) == seen
    changes = {(event.replica, event.model) for event in events if isinstance(event, ReplicaChanged)}
    assert changes == {(seen[0].address, ""), (seen[1].address, "echo")}


def test_an_error_lists_its_attempts_and_pickles(fleet, clients, events):
    for replica in fleet:
        replica.fail()
    error = error_of(clients.echo, clients.new(fleet))
    assert [(each.kind, each.outcome) for each in error.attempts] == [
        ("first", Outcome.FAULT),
        ("retry", Outcome.FAULT),
    ]
    assert error.status() == ("500" if clients.is_http else "StatusCode.INTERNAL")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.attempts, copy.reason) == (
        type(error),
        str(error),
        error.attempts,
        error.reason,
    )
    assert [type(event) for event in events] == [Resent, CallFailed]


def test_a_full_queue_backs_off_by_the_policys_strategy(fleet, clients):
    asked = []

    def backoff(state):
        asked.append(state.attempt_number)
        return tenacity.wait_fixed(0.01)(state)

    fleet[0].fail("queue full", times=2)
    clients.echo(clients.new([fleet[0]], policy=Policy(backoff=backoff)))
    assert (asked, fleet[0].executions) == ([1, 2], 1)


def test_a_long_wait_is_logged_once_with_its_cause(fleet, clients, events, caplog):
    fleet[0].crash()
    client = clients.new([fleet[0]], deadline=50)
    with caplog.at_level(logging.WARNING), Load(partial(clients.echo, client), callers=5) as load:
        wait_until(lambda: any(isinstance(event, Waiting) for event in events), "the wait is reported")
        fleet[0].start()
        load.wait_for(5)
    assert len([record for record in caplog.records if "waiting" in record.message]) == 1
    assert "it cannot be reached" in caplog.text


def test_health_methods_need_one_yes_and_never_wait(fleet, clients):
    client = clients.new(fleet)
    fleet[0].crash()
    fleet[1].freeze()
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("echo")) == (True,) * 3
    assert client.is_model_ready("nope") is False
    for replica in fleet:
        replica.crash()
    assert len(error_of(client.is_server_ready).attempts) == 3


@pytest.mark.parametrize(("version", "cancellations"), [("2.58.0", 0), ("2.59.0", 1)])
def test_a_losing_hedge_is_cancelled_only_on_a_triton_that_survives_it(grpc_clients, events, version, cancellations):
    with Fleet(2, latency=0.015, version=version) as fleet:
        client = grpc_clients.new(fleet, policy=Policy(hedging=False))
        for _ in range(30):
            grpc_clients.echo(client)
        client, before = grpc_clients.new(fleet), fleet[0].executions
        fleet[0].slow(1.5)
        wait_until(lambda: grpc_clients.echo(client) and fleet[0].executions > before, "a call has gone there")
        wait_until(lambda: not all_leftovers() and fleet[0].cancellations >= cancellations, "the loser has ended")
        assert fleet[0].cancellations == cancellations
        assert any(event.kind == "hedge" for event in events)
        fleet[0].recover()
        fleet[1].crash()
        grpc_clients.echo(client)  # the connection still works


def test_a_plugin_runs_for_each_attempt_and_leaves_the_callers_headers_alone(fleet, clients):
    threads, headers = [], {"x-given": "1"}

    def plugin(request):
        if "x-given" in request.headers:  # probes carry no call's headers
            threads.append(threading.current_thread())
        request.headers["authorization"] = "token"

    client = clients.new(fleet)
    client.register_plugin(plugin)
    error_of(clients.echo, client, "nope", headers=headers)
    assert (len(threads), headers) == (3, {"x-given": "1"})


def test_the_callers_own_mistakes_reach_it_and_count_against_no_replica(fleet, clients, events):
    client = clients.new(fleet)
    for _ in range(5):
        with pytest.raises(Exception, match=r"(?i)metadata|header|execute_batch"):
            clients.echo(client, headers={"x-one": "1\r\nx-two: 2"})
    client.register_plugin(lambda request: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        clients.echo(client)
    assert sum(replica.executions for replica in fleet) == 0
    assert not [event for event in events if isinstance(event, ReplicaChanged | Resent)]
    assert not all_leftovers()


def test_a_hook_that_raises_harms_no_call(fleet, clients, caplog):
    unsubscribe = event_stream.subscribe(lambda event: 1 / 0)
    try:
        fleet[0].crash()
        client = clients.new(fleet)
        for _ in range(3):
            clients.echo(client)
        wait_until(lambda: "an event hook raised" in caplog.text, "it is logged")
    finally:
        unsubscribe()


def test_clients_share_what_is_learnt_and_the_last_to_close_lets_go(fleet, clients):
    fleet[0].crash()
    for _ in range(4):
        client = clients.new(fleet)
        clients.echo(client)
        client.close()
    (runtime,) = registry.current.runtimes()
    assert [each.state for each in client.replicas()].count("out") == 1
    wait_until(lambda: not runtime.monitor.is_running, "the monitor has stopped")
    assert not open_connections()


def test_a_name_is_looked_up_again_after_a_failure(clients, monkeypatch):
    with Fleet(1) as fleet:
        port, real = clients.url(fleet).split(":")[1], socket.getaddrinfo
        listed = ["127.0.0.2"]  # nothing listens there

        def resolve(host, *args, **options):
            return real(listed[0] if host == "models.test" else host, *args, **options)

        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        client = clients.new(f"dns:///models.test:{port}")
        with Load(partial(clients.echo, client), callers=1) as load:
            wait_until(lambda: [each.state for each in client.replicas()] == ["out"], "the first address is tried")
            listed[0] = "127.0.0.1"
            load.wait_for(1)
        assert [each.address for each in client.replicas()] == [f"127.0.0.1:{port}"]


def test_a_name_that_does_not_exist_is_named(clients, monkeypatch):
    def resolve(*args, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    client = clients.new("typo.test:1", policy=Policy(max_wait=0.1))
    for call in (client.is_server_live, partial(clients.echo, client)):
        assert "DNS resolution failed for typo.test:1" in str(error_of(call))


@pytest.mark.parametrize("kind", ["grpc.aio", "http.aio"])
def test_an_asyncio_client_is_made_outside_a_loop_and_used_in_several(fleet, kind):
    clients = Clients(kind)
    client = clients.module.InferenceServerClient(clients.url(fleet))
    for number in range(3):
        result = asyncio.run(client.infer("echo", clients.inputs(X=np.array([number]))))
        assert result.as_numpy("X").item() == number
    assert not registry.current.runtimes()[0].connections._loop_pools


@pytest.mark.parametrize("kind", ["grpc", "http"])
def test_a_dropped_client_is_collected_and_its_monitor_stops(fleet, kind):
    clients = Clients(kind)
    client = clients.module.InferenceServerClient(clients.url(fleet))
    clients.echo(client)
    gone = weakref.ref(client)
    del client
    gc.collect()
    assert gone() is None
    wait_until(lambda: not registry.current.runtimes()[0].monitor.is_running, "the monitor has stopped")


def test_too_many_waiters_is_a_clear_error(fleet, clients):
    fleet[0].crash()
    client = clients.new([fleet[0]], policy=Policy(max_waiters=1))
    with Load(partial(clients.echo, client), callers=1):
        wait_until(lambda: len(registry.current.runtimes()[0].cluster.waiters.calls) == 1, "one call waits")
        error = error_of(clients.echo, client)
        fleet[0].start()
    assert (error.reason, "max_waiters" in str(error)) == (Reason.TOO_MANY_WAITERS, True)
