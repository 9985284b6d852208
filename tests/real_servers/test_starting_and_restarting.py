"""Servers start late and are replaced, and no call of the native client, or of httpx over our transport, fails."""

import random
import time
from functools import partial

import pytest

from resilient_infer import Policy

from ..support import servers
from ..support.load import Load
from ..support.plain import KSERVE, TORCHSERVE, V2
from ..support.servers import KServe, MLServer, TorchServe
from ..support.waiting import wait_until, wait_until_left_to_probes

pytestmark = pytest.mark.servers


@pytest.mark.parametrize(
    ("kind", "protocols", "refusal"), [(KServe, KSERVE, "refused"), (MLServer, V2, "is not ready yet")]
)
def test_calls_wait_for_a_server_that_is_still_starting(launch, callers, kind, protocols, refusal):
    with launch(kind, "a") as [server]:
        echoes = callers.ours([server], protocols, policy=Policy(idempotent=False))
        calls = [callers.submit(echo, "async") for echo in echoes for _ in range(3)]
        server.start(held=True)
        if kind is MLServer:
            server.wait_listening()
            wait_until(lambda: all(echo.client.replicas()[0].models_out for echo in echoes), "MLServer has said no")
            wait_until_left_to_probes(calls)
        wait_until(lambda: all(echo.is_refused() for echo in echoes), "every client has been refused")
        for protocol in protocols:
            with pytest.raises(RuntimeError, match=refusal):
                callers.plain(server, protocol).call("async")
        assert not any(call.done() for call in calls)
        server.release()
        assert {call.result() for call in calls} == {"a"}
        assert len(server.seen("started")) == len(calls)


def unevenly(echo, model, delay):
    """Clients share their counts, so a caller that never paused would always get the place that it had just left."""
    time.sleep(random.uniform(0, delay / 2))
    return echo(model, delay=delay)


@pytest.mark.parametrize(
    ("kind", "protocols", "model"),
    [(KServe, KSERVE, "async"), (MLServer, V2, "async"), (TorchServe, TORCHSERVE, "echo")],
)
def test_a_rolling_restart_fails_no_call(launch, callers, kind, protocols, model, record_property):
    with launch(kind, "ab") as replicas, callers:
        servers.restore(replicas)
        delay = 0.02 if kind is TorchServe else 0.2  # its one worker takes all the callers in turn
        loads = [
            callers.enter_context(Load(partial(unevenly, echo, model, delay), callers=2))
            for echo in callers.ours(replicas, protocols)
        ]
        over_httpx = callers.over_httpx(replicas, protocols)
        loads += [callers.enter_context(Load(partial(unevenly, each, model, delay), callers=1)) for each in over_httpx]
        controls = [
            callers.enter_context(Load(partial(plain.call, model, delay=delay), callers=1, may_fail=True))
            for plain in (callers.plain(replicas[-1], protocol) for protocol in protocols)
        ]
        for replica in replicas:
            for load in loads:
                load.wait_for(6)
            replica.stop()
            gone = time.monotonic()
            replica.start().wait_ready()
            for load in loads:
                load.first_answer_from(replica.name, since=gone)
        for reply in (echo.post("nope") for echo in over_httpx):
            assert (reply.status_code, "nope" in reply.text) == (404, True)
    assert all(control.failures for control in controls)
    record_property("calls", [len(load.answers) for load in loads])
