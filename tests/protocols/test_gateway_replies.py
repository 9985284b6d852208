"""What callers see of the replies that gateways give in a server's place."""

import json
import time
from email.utils import formatdate

import grpc
import numpy as np
import pytest

from resilient_infer import InferenceError, Outcome, Policy, Reason

from ..native.wire import raw_grpc
from ..support.http_callers import ONCE
from ..support.scripted import scripted_http
from .test_intermediaries import WORDS

X = {"X": np.int32([1])}
ANSWER = json.dumps({"outputs": [{"name": "Y", "datatype": "INT32", "shape": [1], "data": [7]}]}).encode()
REPLIES = [*(each[:2] for each in WORDS), *((status, "") for status in ("408", "429", "502", "503", "504"))]


def refusing(status, words="", headers=None, times=1):
    """A script that refuses inferences, and the times at which they came."""
    came = []

    def answer(request):
        if request.command == "GET":
            return 200, {}, b'{"name": "triton"}'
        came.append(time.monotonic())
        return (int(status), headers or {}, words.encode()) if len(came) <= times else (200, {}, ANSWER)

    return answer, came


def test_no_reply_of_a_proxy_lets_work_run_again(http_callers):
    for status, words in REPLIES:
        answer, came = refusing(status, words)
        with scripted_http(answer) as (address, _), pytest.raises(InferenceError) as caught:
            http_callers.new(address, policy=ONCE)("m", X)
        assert (len(came), caught.value.reason) == (1, Reason.NOT_IDEMPOTENT), (status, words)
        assert caught.value.attempts[-1].outcome is not Outcome.NOT_SENT


@pytest.mark.parametrize(("status", "words"), [("408", ""), ("429", ""), ("503", "no healthy upstream")])
def test_an_idempotent_call_is_sent_again(http_callers, status, words):
    answer, came = refusing(status, words)
    with scripted_http(answer) as (address, _):
        assert http_callers.new(address)("m", X)("Y") == 7
    assert len(came) == 2


@pytest.mark.parametrize("http_callers", ["http", "native.aio"], indirect=True)
@pytest.mark.parametrize("status", ["429", "503"])
@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(http_callers, status, as_date):
    answer, came = refusing(status, headers={"Retry-After": formatdate(1_000_001, usegmt=True) if as_date else 1})

    def with_a_wrong_clock(request):
        request.date_time_string = lambda: formatdate(1_000_000, usegmt=True)
        return answer(request)

    with scripted_http(with_a_wrong_clock) as (address, _):
        assert http_callers.new(address)("m", X)("Y") == 7
    assert came[1] - came[0] >= 1


@pytest.mark.parametrize("value", ["-1", "soon", "1.5", "Fri, 31 Dec 1999 23:59:59 GMT", "Fri, 31 Dec 99999999999 1:1"])
def test_a_retry_after_that_is_past_or_malformed_asks_for_no_pause(http_clients, value):
    answer, came = refusing("429", headers={"Retry-After": value})
    with scripted_http(answer) as (address, _):
        assert http_clients.new(address, deadline=30).infer("m", http_clients.inputs(**X)).as_numpy("Y") == 7
    assert len(came) == 2


def test_a_pause_for_maintenance_does_not_outlast_max_wait(http_clients):
    answer, came = refusing("503", headers={"Retry-After": 3600}, times=100)
    with scripted_http(answer) as (address, _), pytest.raises(InferenceError) as caught:
        http_clients.new(address, policy=Policy(max_wait=0.2)).infer("m", http_clients.inputs(**X))
    assert (caught.value.reason, caught.value.status(), len(came)) == (Reason.OUTAGE, "503", 1)


def test_a_proxy_that_answers_the_check_of_a_refusal_proves_nothing(http_callers):
    def answer(request):
        if request.command == "POST":
            return 503, {}, b'{"error": "Server not ready"}'
        return (502, {}, b"Bad Gateway") if "/models/" in request.path else (200, {}, b'{"name": "triton"}')

    with scripted_http(answer) as (address, _), pytest.raises(InferenceError) as caught:
        http_callers.new(address, policy=ONCE)("m", X)
    assert (caught.value.reason, len(caught.value.attempts)) == (Reason.NOT_IDEMPOTENT, 1)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_refused_connection_is_waited_out_even_if_the_server_is_back_by_the_check(grpc_clients, host):
    """The script gives the channel's words itself, which is how that race looks to the client."""
    came = []

    def infer(body, context):
        came.append(body)
        if len(came) == 1:
            words = f"failed to connect to all addresses; last error: UNKNOWN: ipv4:{address}: Connection refused"
            context.abort(grpc.StatusCode.UNAVAILABLE, words)
        return [b""]

    with raw_grpc(ModelInfer=infer) as address:
        grpc_clients.new(address.replace("127.0.0.1", host)).infer("m", [], client_timeout=30)
    assert len(came) == 2


def test_a_retry_policy_in_the_channels_arguments_repeats_nothing(grpc_clients):
    came = []

    def fail(body, context):
        came.append(body)
        context.abort(grpc.StatusCode.UNAVAILABLE, "failed on request")

    retry = {"maxAttempts": 4, "initialBackoff": "0.01s", "maxBackoff": "0.01s", "backoffMultiplier": 1}
    config = {"methodConfig": [{"name": [{}], "retryPolicy": retry | {"retryableStatusCodes": ["UNAVAILABLE"]}}]}
    arguments = [("grpc.service_config", json.dumps(config))]
    with raw_grpc(ModelInfer=fail) as address:
        with pytest.raises(Exception, match="failed on request"):
            grpc_clients.stock(address, channel_args=arguments).infer("m", [])
        assert len(came) == 4
        with pytest.raises(InferenceError, match="failed on request"):
            grpc_clients.new(address, channel_args=arguments, policy=ONCE).infer("m", [])
    assert len(came) == 5
