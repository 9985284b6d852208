"""Each way in which TorchServe fails, provoked on the real server and read by the protocols."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from resilient_infer import Outcome
from resilient_infer._core.terms import Finding, Scope, Server
from resilient_infer._protocols.http_status import error_text
from resilient_infer._triton.core.terms import SequenceStep

from ..support import servers
from ..support.plain import TORCHSERVE, Plain, request
from ..support.servers import TorchServe
from ..support.waiting import wait_until

pytestmark = pytest.mark.servers


@pytest.fixture(params=TORCHSERVE)
def plain(request, torchserve):
    with Plain(request.param, torchserve.address_for(request.param)) as made:
        yield made


@contextlib.contextmanager
def both(server, headers=None):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Plain(each, server.address_for(each), headers)) for each in TORCHSERVE]


def outcomes(plains, **options):
    return {plain.verdict("echo", **options).outcome for plain in plains}


def test_an_answer(plain):
    assert plain.verdict("echo").outcome is Outcome.SUCCESS


def test_prediction_failed_has_run(plain, torchserve):
    assert plain.verdict("echo", fail="raise", tag="x").outcome is Outcome.FAULT
    assert plain.reply.status in ("503", "UNAVAILABLE")
    assert error_text(plain.reply).startswith("Prediction failed")
    assert torchserve.seen("started") == ["x"]


def test_malformed_json_looks_like_a_fault(torchserve):
    with Plain("torchserve-http", torchserve.http_address) as plain:
        assert plain.verdict("echo", replace(request(plain.name, "echo"), body=b"{")).outcome is Outcome.FAULT


def test_input_that_the_handler_rejects(plain):
    assert plain.verdict("echo", fail="invalid").outcome is Outcome.CALLER_ERROR


@pytest.mark.parametrize("code", [429, 500, 503, 507])
@pytest.mark.parametrize(
    "words",
    [
        'Model "echo" has no worker to serve inference request.',
        "Model not found: echo",
        "Server not ready",
        "Model with name echo is not ready.",
        "no healthy upstream",
        "failed to connect to all addresses",
    ],
)
def test_a_handler_that_quotes_another_server_has_run(plain, words, code):
    assert plain.verdict("echo", fail="invalid", words=words, code=code).outcome is Outcome.FAULT


def test_an_unknown_model_or_version(plain):
    assert plain.verdict("nope").outcome is Outcome.UNKNOWN_MODEL
    assert plain.verdict("echo", version="9").outcome is Outcome.UNKNOWN_MODEL


def test_a_request_that_is_too_large(plain):
    assert plain.verdict("echo", echo="x" * 7_000_000).outcome is Outcome.CALLER_ERROR
    assert plain.reply.status in ("413", "CANCELLED")


def test_a_probe_runs_no_model_and_learns_the_traits(plain, torchserve):
    result = plain.probe("echo")
    assert (result.finding, result.server) == (Finding.READY, Server(survives_cancel=False, answers_while_busy=True))
    assert [plain.check().outcome, plain.check("echo").outcome] == [Outcome.SUCCESS] * 2
    assert plain.check("nope").is_answer or plain.name == "torchserve-grpc"  # which has no way to ask
    assert not torchserve.seen("started")


def test_no_workers(torchserve):
    torchserve.scale(0)
    with both(torchserve) as plains, Plain("kserve-v1", torchserve.http_address) as v1:
        assert outcomes([*plains, v1]) == {Outcome.NOT_READY}
        assert [plain.reply.status for plain in plains] == ["INTERNAL", "503"]
        assert outcomes(plains, sequence=SequenceStep("s", False, False)) == {Outcome.BUSY}
    torchserve.scale(1)
    assert not torchserve.seen("started")


def test_a_worker_that_dies(plain):
    verdict = plain.verdict("echo", fail="exit")
    assert (verdict.outcome, verdict.scope is Scope.MODEL) == (Outcome.LOST, True)
    assert plain.verdict("echo").outcome is Outcome.SUCCESS  # it waits in the queue for the next worker


def test_a_server_that_is_killed(torchserve):
    with both(torchserve) as plains, ThreadPoolExecutor() as pool:
        calls = [pool.submit(plain.verdict, "echo", delay=60) for plain in plains]
        wait_until(lambda: torchserve.seen("started") and torchserve.queued(), "one call runs and one waits")
        torchserve.kill()
        assert {(call.result().outcome, call.result().scope is Scope.MODEL) for call in calls} == {
            (Outcome.LOST, False)
        }
    with both(torchserve) as plains:
        assert outcomes(plains) == {Outcome.NOT_SENT}
        assert {plain.probe().finding for plain in plains} == {Finding.UNREACHABLE}


@pytest.fixture(scope="module")
def _strict(launch):
    environment = {"TOKEN_AUTH": "1", "MODEL_YAML": "responseTimeout: 3"}
    with launch(TorchServe, "s", ["job_queue_size=1"], environment) as made:
        yield made


@pytest.fixture
def strict(_strict):
    """It checks tokens, queues one request, and gives a handler three seconds."""
    [server] = servers.restore(_strict)
    with both(server, {"authorization": f"Bearer {server.key()}"}) as plains:
        yield server, plains


@pytest.mark.parametrize("headers", [None, {"authorization": "Bearer wrong"}])
def test_a_token_that_is_refused(strict, headers):
    with both(strict[0], headers) as plains:
        assert outcomes(plains) == {Outcome.CALLER_ERROR}
        assert {plain.probe("echo").finding for plain in plains} == {Finding.ANSWERED}
        assert {plain.check().outcome for plain in plains} == {Outcome.CALLER_ERROR}


def test_a_full_queue_and_a_handler_that_takes_too_long(strict):
    server, plains = strict
    with ThreadPoolExecutor() as pool:
        slow = [pool.submit(plains[0].verdict, "echo", delay=60, tag="runs")]
        wait_until(lambda: server.seen("started"), "one call runs")
        slow.append(pool.submit(plains[1].verdict, "echo", delay=60, tag="waits"))
        wait_until(server.queued, "one call waits")
        assert outcomes(plains) == {Outcome.NOT_READY}
        assert all(call.result().scope is Scope.MODEL for call in slow)
    assert server.seen("started") == ["runs", "waits"]


def test_sigterm_cuts_rest_calls(strict):
    server, (_, over_http) = strict
    with ThreadPoolExecutor() as pool:
        call = pool.submit(over_http.verdict, "echo", delay=60)
        wait_until(lambda: server.seen("started"), "the call runs")
        server.stop()
        assert call.result().outcome is Outcome.LOST


def test_no_job_ticket_and_sigterm_lets_a_grpc_call_finish(launch):
    with launch(TorchServe, "t", environment={"MODEL_YAML": "useJobTicket: true"}) as replicas:
        [server] = servers.restore(replicas)
        with both(server) as plains, ThreadPoolExecutor() as pool:
            wait_until(lambda: plains[0].verdict("echo").outcome is Outcome.SUCCESS, "the worker offers a ticket")

            def occupy():  # the next ticket comes just after the reply
                return wait_until(lambda: plains[0].verdict("echo", delay=3, tag="x").outcome is Outcome.SUCCESS, "x")

            call = pool.submit(occupy)
            wait_until(lambda: "x" in server.seen("started"), "the call runs")
            assert outcomes(plains) == {Outcome.NOT_READY}
            server.stop()
            assert call.result() and server.seen("started").count("x") == 1
