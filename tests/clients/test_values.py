"""Policies, targets, and the tables from failure to outcome."""

import dataclasses
import pickle
from math import inf

import pytest

from resilient_infer import Outcome, Policy
from resilient_infer._core.terms import CallSpec, Kind, Progress
from resilient_infer._protocols import triton_merge, v2
from resilient_infer._protocols.base import ANY_STATUS
from resilient_infer._protocols.triton_grpc import TritonGrpc
from resilient_infer._transport.base import Reply
from resilient_infer._transport.grpc import uses_proxy
from resilient_infer._triton.core.terms import StreamPin, TritonSpec


def test_a_policy_is_a_frozen_value():
    settings = {"m": {"idempotent": False}}
    policy = Policy(hedging=False, models=settings)
    settings["m"]["idempotent"] = True
    for each in (policy, pickle.loads(pickle.dumps(policy)), dataclasses.replace(policy, max_wait=1)):
        assert (each._for_model("m").idempotent, each._for_model("m").hedging) == (False, False)
        assert each._for_model("other").idempotent
    assert hash(Policy()) == hash(Policy())
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.hedging = True


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"idempotent": "no"}, "idempotent must be True or False"),
        ({"max_attempts": 0}, "max_attempts must be at least 1"),
        ({"max_attempts": True}, "max_attempts must be a whole number"),
        ({"max_wait": -1}, "max_wait must be at least 0"),
        ({"max_wait": float("nan")}, "max_wait must be at least 0"),
        ({"backoff": 0.1}, "tenacity wait strategy"),
        ({"models": {"m": Policy()}}, "dict of settings"),
        ({"models": {"m": {"hedge": False}}}, "no setting 'hedge'"),
        ({"models": {"m": {"max_wait": "1"}}}, r"models\['m'\]: max_wait"),
    ],
)
def test_a_bad_policy_is_refused(settings, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Policy(**settings)


def test_a_name_behind_a_proxy_is_left_to_the_proxy(monkeypatch):
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", ".svc")
    assert [uses_proxy(host, {}) for host in ("models.test", "triton.ml.svc")] == [True, False]
    assert not uses_proxy("models.test", {"grpc.enable_http_proxy": 0})


UNKNOWN = "Request for unknown model: "


@pytest.mark.parametrize(
    ("status", "message", "outcome"),
    [
        ("NOT_FOUND", UNKNOWN + "'m' is not found", Outcome.UNKNOWN_MODEL),
        ("NOT_FOUND", UNKNOWN + "'m' version 7 is not found", Outcome.UNKNOWN_MODEL),
        ("NOT_FOUND", UNKNOWN + "'m' has no available versions", Outcome.NOT_READY),
        ("UNAVAILABLE", UNKNOWN + "'m' version 1 is not at ready state", Outcome.NOT_READY),
        ("UNAVAILABLE", UNKNOWN + "'inner' version 1 is not at ready state", Outcome.FAULT),
        ("INTERNAL", "Failed to process the request(s), message: " + UNKNOWN + "'m' is not found", Outcome.FAULT),
        ("UNAVAILABLE", "Server exiting", Outcome.NOT_READY),
        ("UNAVAILABLE", "GRPC server is shutting down and has stopped accepting new requests.", Outcome.NOT_READY),
        ("UNAVAILABLE", "[request id: r] Exceeds maximum queue size", Outcome.BUSY),
        ("UNAVAILABLE", "Request timeout expired", Outcome.BUSY),
        ("INTERNAL", "Stub process 'm_0_0' is not healthy.", Outcome.LOST),
        ("NOT_FOUND", "Unable to find shared memory region: 'r'", Outcome.CALLER_ERROR),
        ("UNAVAILABLE", "failed to connect to all addresses; last error: UNAVAILABLE: Socket closed", Outcome.NOT_SENT),
        ("UNAVAILABLE", "Stream removed (Socket closed)", Outcome.LOST),
        ("UNAVAILABLE", "Stream removed (ping timeout)", Outcome.LOST),
        ("UNAVAILABLE", "Too many pings", Outcome.LOST),
        ("INTERNAL", "Received RST_STREAM with error code 2", Outcome.LOST),
        ("CANCELLED", "CANCELLED", Outcome.LOST),
        ("UNAVAILABLE", "the model's database is down", Outcome.FAULT),
        (
            "RESOURCE_EXHAUSTED",
            "Stream removed (CLIENT: Received message larger than max (9 vs. 5))",
            Outcome.CALLER_ERROR,
        ),
        ("UNAUTHENTICATED", "", Outcome.CALLER_ERROR),
        ("DEADLINE_EXCEEDED", "Deadline Exceeded", Outcome.DEADLINE),
    ],
)
def test_what_a_grpc_failure_means(status, message, outcome):
    assert TritonGrpc().classify(CallSpec(Kind.INFER, "m"), None, Reply(status, message=message)).outcome is outcome


STOPPING = "[request id: r] Server is stopping, scheduler for model has stopped accepting new inference requests"
STEP = "in ensemble 'm', "
RAISED = "Failed to process the request(s) for model 'm_0_0', message: TritonModelException: "
CALLED = "Model inner - Error when running inference: "


@pytest.mark.parametrize(
    ("status", "message", "outcome", "may_have_run"),
    [
        ("UNAVAILABLE", STOPPING, Outcome.NOT_READY, False),
        ("UNAVAILABLE", STEP + STOPPING, Outcome.NOT_READY, True),
        ("UNAVAILABLE", STEP + STEP + STOPPING, Outcome.NOT_READY, True),
        ("NOT_FOUND", STEP + UNKNOWN + "'inner' has no available versions", Outcome.NOT_READY, True),
        ("UNAVAILABLE", STEP + UNKNOWN + "'inner' version 1 is not at ready state", Outcome.NOT_READY, True),
        ("INTERNAL", CALLED + "Server not ready", Outcome.NOT_READY, True),
        ("INTERNAL", RAISED + CALLED + "Server not ready\n\nAt:\n", Outcome.NOT_READY, True),
        ("INTERNAL", STEP + RAISED + CALLED + STOPPING, Outcome.NOT_READY, True),
        ("UNAVAILABLE", STEP + "[request id: r] Exceeds maximum queue size", Outcome.BUSY, True),
        ("INTERNAL", RAISED + CALLED + "Exceeds maximum queue size", Outcome.BUSY, True),
        ("INTERNAL", "Stub process is not healthy.", Outcome.LOST, False),
        ("INTERNAL", "Failed to obtain the health mutex.", Outcome.LOST, False),
        ("INTERNAL", STEP + RAISED + "Stub process 'inner_0_1' is not healthy.", Outcome.LOST, False),
    ],
)
def test_what_triton_says_as_it_stops_or_of_an_inner_model(status, message, outcome, may_have_run):
    for code in (status, ANY_STATUS):  # a stream gives the words alone
        verdict = TritonGrpc().classify(CallSpec(Kind.INFER, "m"), None, Reply(code, message=message))
        assert (verdict.outcome, verdict.progress is Progress.PROBABLY_NOT_RUN) == (outcome, may_have_run)


@pytest.mark.parametrize(
    "words",
    [
        "Server not ready",
        "[StatusCode.UNAVAILABLE] " + STOPPING,
        "bad prompt: " + CALLED + STOPPING,
        CALLED + "Failed for execute the inference request. Model 'inner' is not ready.",
    ],
)
def test_a_python_model_that_quotes_another_server_or_names_a_missing_model_is_at_fault(words):
    reply = Reply("INTERNAL", message=RAISED + words)
    assert TritonGrpc().classify(CallSpec(Kind.INFER, "m"), None, reply).outcome is Outcome.FAULT


@pytest.mark.parametrize(
    ("status", "message"), [("INTERNAL", "Internal error from Core"), ("UNAVAILABLE", "Server exiting")]
)
def test_whatever_breaks_a_stream_loses_its_requests(status, message):
    assert (
        TritonGrpc()
        .classify(TritonSpec(Kind.STREAM, "m", stream=StreamPin()), None, Reply(status, message=message))
        .outcome
        is Outcome.LOST
    )


@pytest.mark.parametrize(("value", "seconds"), [("250", 0.25), ("-1", inf), ("soon", inf)])
def test_pushback(value, seconds):
    reply = Reply("RESOURCE_EXHAUSTED", trailers=[("grpc-retry-pushback-ms", value)])
    assert TritonGrpc().classify(CallSpec(Kind.INFER, "m"), None, reply).retry_after == seconds


@pytest.mark.parametrize(
    ("name", "version", "safe"),
    [("triton", "2.58.9", False), ("triton", "2.100.0dev", True), ("triton", "", False), ("other", "9.0", False)],
)
def test_which_servers_survive_a_cancel(name, version, safe):
    assert v2.server_traits(name, version).survives_cancel is safe


def test_statistics_add_up_by_model_version_and_batch_size():
    def stats(version, last, batch_size):
        batches = [{"batch_size": batch_size, "compute_infer": {"count": 1}}]
        return {"name": "m", "version": version, "last_inference": last, "inference_count": 2, "batch_stats": batches}

    replicas = [[stats("1", 5, 1), stats("2", 1, 1)], [stats("1", 9, 1)], [stats("1", 7, 4)]]
    one, two = triton_merge.statistics([{"model_stats": each} for each in replicas])["model_stats"]
    assert (one["last_inference"], one["inference_count"], two) == (9, 6, stats("2", 1, 1))
    assert [(row["batch_size"], row["compute_infer"]["count"]) for row in one["batch_stats"]] == [(1, 2), (4, 1)]


@pytest.mark.parametrize(
    ("status", "message", "is_announced"),
    [
        ("UNAVAILABLE", "Cancelling all calls", True),
        ("CANCELLED", "CANCELLED", True),
        ("UNAVAILABLE", "Socket closed", False),
        ("CANCELLED", "the model gave up", False),
    ],
)
@pytest.mark.parametrize("spec", [CallSpec(Kind.INFER, "m"), TritonSpec(Kind.STREAM, "m", stream=StreamPin())])
def test_a_loss_says_whether_the_server_announced_its_stop(spec, status, message, is_announced):
    verdict = TritonGrpc().classify(spec, None, Reply(status, message=message))
    assert (verdict.outcome, verdict.waiting_helps) == (Outcome.LOST, is_announced)
