"""Work that may not be repeated runs once, even if the model ends it with its own server's words for a refusal."""

import pytest

from resilient_infer import InferenceError, Policy

pytestmark = pytest.mark.servers

ONCE = Policy(idempotent=False)
NO_WORKER = 'Model "echo" has no worker to serve inference request. Please use scale workers API to add workers.'


def assert_runs_once(server, clients, model, **options):
    for echo in clients:
        before = len(server.seen("started"))
        with pytest.raises(InferenceError) as caught:
            echo(model, timeout=10, **options)
        assert (len(server.seen("started")) - before, len(caught.value.attempts)) == (1, 1), echo.protocol
        assert not echo.is_refused()


@pytest.mark.parametrize("fail", ["not ready", "not found", "busy"])
def test_on_kserve(kserve, callers, fail):
    clients = callers.ours([kserve], ["v2-grpc", "v2-http", "kserve-v1"], policy=ONCE)
    assert_runs_once(kserve, clients, "async", fail=fail)


@pytest.mark.parametrize("fail", ["not ready", "not found", "busy"])
def test_on_mlserver(mlserver, callers, fail):
    assert_runs_once(mlserver, callers.ours([mlserver], ["v2-grpc", "v2-http"], policy=ONCE), "async", fail=fail)


@pytest.mark.parametrize(
    ("code", "words"),
    [(503, NO_WORKER), (500, NO_WORKER), (404, "Model not found: echo"), (429, "quota"), (503, "no healthy upstream")],
)
def test_on_torchserve(torchserve, callers, code, words):
    clients = callers.ours([torchserve], ["torchserve-grpc", "torchserve-http"], policy=ONCE)
    assert_runs_once(torchserve, clients, "echo", fail="invalid", code=code, words=words)
