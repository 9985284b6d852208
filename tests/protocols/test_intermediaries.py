"""Envoy, Istio, Knative and ModelMesh, by the codes and texts of their sources. nginx is also run for real."""

import json

import pytest

from resilient_infer import InferenceError, Outcome, Policy
from resilient_infer._core.terms import CallSpec, Finding, Kind, Progress
from resilient_infer._protocols.http_status import MAX_PAGE, error_text
from resilient_infer._protocols.native import PROTOCOLS
from resilient_infer._protocols.triton_grpc import TritonGrpc
from resilient_infer._protocols.triton_http import TritonHttp
from resilient_infer._transport.base import Reply
from resilient_infer._triton.core.terms import StreamPin, TritonSpec

from ..support.scripted import scripted_http

OVER_GRPC = [TritonGrpc(), *(make() for name, make in PROTOCOLS.items() if name.endswith("grpc"))]
OVER_HTTP = [TritonHttp(), *(make() for name, make in PROTOCOLS.items() if not name.endswith("grpc"))]
CALL = CallSpec(Kind.INFER, "m")

RESET = "upstream connect error or disconnect/reset before headers. "
PAGE = "<html>\r\n<head><title>502 Bad Gateway</title></head>\r\n</html>\r\n"
WORDS = [
    ("503", "no healthy upstream", Outcome.NOT_SENT),
    ("503", RESET + "reset reason: connection failure", Outcome.NOT_SENT),
    ("503", RESET + "reset reason: local connection failure", Outcome.NOT_SENT),
    (
        "503",
        RESET + "reset reason: remote connection failure, transport failure reason: delayed connect error: 111",
        Outcome.NOT_SENT,
    ),
    ("503", RESET + "reset reason: connection timeout", Outcome.NOT_SENT),
    ("503", RESET + "reset reason: remote refused stream reset", Outcome.NOT_SENT),
    ("503", RESET + "reset reason: overflow", Outcome.BUSY),
    ("503", RESET + "reset reason: connection termination", Outcome.LOST),
    ("503", RESET + "reset reason: remote reset", Outcome.LOST),
    ("503", RESET + "reset reason: local reset", Outcome.LOST),
    ("502", RESET + "reset reason: protocol error", Outcome.LOST),
    ("503", RESET + "retried and the latest reset reason: remote connection failure", Outcome.LOST),
    ("504", "upstream request timeout", Outcome.LOST),
    ("429", "local_rate_limited", Outcome.BUSY),
    ("503", "pending request queue full\n", Outcome.BUSY),
    ("503", "context deadline exceeded\n", Outcome.BUSY),
    ("404", 'Error getting active endpoint: revision.serving.knative.dev "m" not found\n', Outcome.NOT_READY),
    ("500", "Error getting active endpoint: timeout\n", Outcome.NOT_READY),
    ("502", "dial tcp 127.0.0.1:8080: connect: connection refused\n", Outcome.NOT_SENT),
    ("502", "timed out dialing 127.0.0.1:8080 after 2.01s\n", Outcome.NOT_SENT),
    ("504", "activator request timeout", Outcome.LOST),
    ("504", "request timeout", Outcome.LOST),
]
ENVOY_CODES = {"404": "UNIMPLEMENTED", "500": "UNKNOWN"}


def verdicts(protocols, reply, spec=CALL):
    """The one that they all give."""
    [verdict] = {protocol.classify(spec, None, reply) for protocol in protocols}
    return verdict


def findings(protocols, reply):
    return {protocol.probe(lambda message: reply, ("m", ""), True).finding for protocol in protocols}


@pytest.mark.parametrize(("status", "words", "outcome"), WORDS)
def test_what_the_words_of_a_proxy_mean(status, words, outcome):
    over_http = verdicts(OVER_HTTP, Reply(status, words.encode()))
    over_grpc = verdicts(OVER_GRPC, Reply(ENVOY_CODES.get(status, "UNAVAILABLE"), message=words))
    for verdict in (over_http, over_grpc):
        assert (verdict.outcome, verdict.progress is Progress.PROBABLY_NOT_RUN) == (
            outcome,
            outcome is not Outcome.LOST,
        )


@pytest.mark.parametrize(
    ("status", "outcome", "may_have_run"),
    [
        ("502", Outcome.LOST, False),
        ("504", Outcome.LOST, False),
        ("503", Outcome.NOT_READY, True),
        ("429", Outcome.BUSY, True),
        ("408", Outcome.LOST, False),
        ("404", Outcome.CALLER_ERROR, False),
    ],
)
def test_what_the_bare_status_of_a_proxy_means(status, outcome, may_have_run):
    code = ENVOY_CODES.get(status, "UNAVAILABLE")
    for verdict in (
        *(verdicts(OVER_HTTP, Reply(status, body)) for body in (b"", b"EOF\n", PAGE.encode(), b"\xff[")),
        verdicts(OVER_GRPC, Reply(code, message=f"Received http2 header with status: {status}")),
    ):
        assert (verdict.outcome, verdict.progress is Progress.PROBABLY_NOT_RUN) == (outcome, may_have_run)


@pytest.mark.parametrize(("status", "words"), [each[:2] for each in WORDS if each[0].startswith("5")])
def test_a_model_that_quotes_a_proxy_may_have_run(status, words):
    assert verdicts(OVER_HTTP, Reply(status, json.dumps({"error": words}).encode())).outcome is Outcome.FAULT
    assert verdicts(OVER_GRPC, Reply("UNAVAILABLE", message=f"my call failed: {words}")).outcome is Outcome.FAULT
    passed_on = Reply("UNAVAILABLE", message=words, trailers=[("x-envoy-upstream-service-time", "3")])
    assert verdicts(OVER_GRPC, passed_on).outcome in (Outcome.LOST, Outcome.FAULT)


def test_a_probe_through_a_proxy():
    assert findings(OVER_HTTP, Reply("502", PAGE.encode())) == {Finding.UNREACHABLE}
    assert findings(OVER_HTTP, Reply("503", b"no healthy upstream")) == {Finding.UNREACHABLE}
    assert findings(OVER_GRPC, Reply("UNAVAILABLE", message="no healthy upstream")) == {Finding.UNREACHABLE}
    # It may route calls and not probes.
    for status in ("404", "401", "403", "503"):
        assert findings(OVER_HTTP, Reply(status, PAGE.encode())) == {Finding.ANSWERED}
    assert findings(OVER_GRPC, Reply("UNIMPLEMENTED")) == {Finding.ANSWERED}


def test_a_health_method_says_no_without_taking_the_proxy_for_the_server():
    verdict = verdicts(OVER_HTTP, Reply("502", PAGE.encode()), CallSpec(Kind.CHECK))
    assert (verdict.outcome, verdict.is_answer) == (Outcome.LOST, True)


def test_a_refusal_keeps_its_meaning_on_a_stream_of_one_request():
    refusal = Reply("UNAVAILABLE", message="Server exiting")
    assert verdicts(OVER_GRPC, refusal, TritonSpec(Kind.STREAM, "m")).outcome is Outcome.NOT_READY
    assert verdicts(OVER_GRPC, refusal, TritonSpec(Kind.STREAM, "m", stream=StreamPin())).outcome is Outcome.LOST


PREDICTIONS = "org.pytorch.serve.grpc.inference.InferenceAPIsService/Predictions"
MODEL_INFER = "inference.GRPCInferenceService/ModelInfer"
NO_WORKER = 'Model "{}" has no worker to serve inference request. Please use scale workers API to add workers.'
JAVA = "\norg.pytorch.serve.http.InternalServerException"


@pytest.mark.parametrize(
    ("method", "code", "words", "outcome"),
    [
        (
            PREDICTIONS,
            "INTERNAL",
            NO_WORKER.format("m__isvc-409d074e44") + "\nInternalServerException.()",
            Outcome.NOT_READY,
        ),
        (PREDICTIONS, "INTERNAL", NO_WORKER.format("m"), Outcome.NOT_READY),
        (PREDICTIONS, "INTERNAL", NO_WORKER.format("other__isvc-409d074e44"), Outcome.FAULT),
        (PREDICTIONS, "RESOURCE_EXHAUSTED", "Worker died." + JAVA, Outcome.LOST),
        (PREDICTIONS, "UNAVAILABLE", "Prediction failed" + JAVA, Outcome.FAULT),
        (MODEL_INFER, "INVALID_ARGUMENT", "Model m__ksp-0a1b with version  is not ready yet.", Outcome.NOT_READY),
        (MODEL_INFER, "NOT_FOUND", "Request for unknown model: 'm__isvc-0a1b' is not found", Outcome.UNKNOWN_MODEL),
        (MODEL_INFER, "UNAVAILABLE", "Exceeds maximum queue size", Outcome.BUSY),
        (MODEL_INFER, "UNAVAILABLE", "io exception", Outcome.FAULT),
        (MODEL_INFER, "INVALID_ARGUMENT", "unexpected shape for input 'x'", Outcome.CALLER_ERROR),
    ],
)
def test_what_modelmesh_wraps(method, code, words, outcome):
    reply = Reply(code, message=f"{method}: {code}: {words}")
    assert {protocol.classify(CALL, None, reply).outcome for protocol in OVER_GRPC} == {outcome}


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (b'{"error": "bad shape"}', "bad shape"),
        (b'{"code": 503, "type": "InternalServerException", "message": "Prediction failed"}', "Prediction failed"),
        (b'{"detail": "Not Found"}', '{"detail": "Not Found"}'),
        (b"no healthy upstream\n", "no healthy upstream"),
        (b"\xff", "\ufffd"),
        (b"[" * 100_000, "[" * MAX_PAGE),
        (b"", "the reply has status 500 and no body"),
    ],
    ids=range(7),
)
def test_the_text_of_an_error(body, text):
    assert error_text(Reply("500", body)) == text


@pytest.mark.parametrize("body", [PAGE.encode(), b"RBAC: access denied", b"\xff\xfe page", b'["page"]'])
def test_a_drop_in_keeps_the_body_of_a_proxy(http_clients, body):
    with scripted_http(lambda request: (403, {}, body)) as (address, _), pytest.raises(InferenceError) as caught:
        http_clients.echo(http_clients.new(address, policy=Policy(max_wait=0)))
    assert (caught.value.status(), caught.value.message()) == ("403", body.decode(errors="replace").strip())
