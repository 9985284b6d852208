"""`resilient-infer doctor` on servers that speak OpenAI's protocol."""

import contextlib
import json

import pytest

from resilient_infer import cli
from resilient_infer.testing import Fleet

from ..support.scripted import scripted_http

NOT_FOUND = 404, {"detail": "Not Found"}
BAD_KEY = 401, {"error": {"message": "Invalid API Key", "type": "authentication_error", "code": 401}}
LOADING = 503, {"error": {"message": "Loading model", "type": "unavailable_error", "code": 503}}


@pytest.fixture
def doctor(capsys):
    def run(*arguments):
        cli.main(["doctor", *arguments, "--json"])
        report = json.loads(capsys.readouterr().out)
        for level in ("problem", "note"):
            report[level] = {each["code"]: each["text"] for each in report["advice"] if each["level"] == level}
        return report

    return run


def listing(owner, *names, **more):
    return 200, {"object": "list", "data": [{"id": name, "owned_by": owner, **more} for name in names]}


@contextlib.contextmanager
def serving(routes, otherwise=NOT_FOUND):
    def answer(request):
        status, document = routes.get(request.path, otherwise)
        return status, {}, json.dumps(document).encode()

    with scripted_http(answer) as (address, requests):
        yield address, requests
    assert not [each for each in requests if each.command == "POST" and "completions" in each.path]


def test_a_healthy_fleet(doctor, capsys):
    with Fleet(2, language_models={"b": str, "a": str}) as fleet:
        assert cli.main(["doctor", f"{fleet.http_url}/v1"]) == 0
        text = " ".join(capsys.readouterr().out.split())
        assert "ready llama.cpp" in text and "a, b" in text and "A chat or a completion that is cut" in text
        assert f"OpenAI(base_url='{fleet.http_url}/v1')" in text
        assert "It lists a, b" in doctor(f"{fleet.http_url}/v1", "--model", "c")["problem"]["model-not-ready"]
        assert doctor(f"http://{fleet[0].http_address}")["protocol"] == "v2-http"
        assert [each.executions for each in fleet] == [0, 0]


@pytest.mark.parametrize(
    ("target", "owner", "server", "chat", "completions"),
    [
        ("{}", "vllm", "vllm", "continued", "continued"),
        ("http://{}", "sglang", "sglang", "continued", "continued"),
        ("http://{}/v1/", "Triton Inference Server", "triton", "replayed", "continued"),
        ("{}/v1", "llamacpp", "llama.cpp", "replayed", "continued"),  # it does not show its template
        ("{}/v1", "acme", None, "replayed", "replayed"),
    ],
)
def test_each_server_and_form_of_target(doctor, target, owner, server, chat, completions):
    with serving({"/v1/models": listing(owner, "m")}) as (address, _):
        report = doctor(target.format(address), "--model", "m", "--timeout", "1.5")
    [replica] = report["replicas"]
    assert (report["protocol"], report["status"], replica["server"]) == ("openai", "healthy", server)
    assert replica["cut_streams"] == {"chat": chat, "completions": completions}
    assert ("/v1" in report["note"]["client"]) == (target != "{}")


@pytest.mark.parametrize(
    ("routes", "otherwise", "state", "code"),
    [
        ({}, LOADING, "not ready", "not-ready"),
        ({"/v1/models": listing("llamacpp", "m")}, BAD_KEY, "needs a key", "unauthorized"),
        ({"/v1/models": (401, {"error": "Unauthorized"})}, NOT_FOUND, "needs a key", "unauthorized"),
        (
            {"/v1/models": (200, {"models": ["m"]}), "/openai/v1/models": listing("", "m")},
            NOT_FOUND,
            "error",
            "base-path",
        ),
    ],
)
def test_a_server_that_cannot_be_used(doctor, monkeypatch, routes, otherwise, state, code):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    with serving(routes, otherwise) as (address, requests):
        report = doctor(f"http://{address}", "--timeout", "1.5")
    assert (report["protocol"], report["replicas"][0]["state"], list(report["problem"])) == ("openai", state, [code])
    assert not [each for each in requests if "authorization" in each.headers]


def test_kserve_is_told_apart(doctor):
    routes = {"/v1/models": (200, {"models": ["m"]})}
    with serving(routes) as (address, _):
        assert "--protocol kserve-v1" in doctor(f"{address}/v1")["problem"]["wrong-protocol"]
        routes |= {
            "/v2/health/ready": (200, {}),
            "/v2": (200, {"name": "kserve"}),
            "/openai/v1/models": listing("", "m"),
        }
        assert "also-openai" in doctor(f"http://{address}")["note"]
        assert doctor(f"{address}/openai/v1", "--model", "m")["status"] == "healthy"
        for protocol in ("kserve-v1", "v2-http"):
            report = doctor(f"{address}/openai", "--protocol", protocol)
            assert "--protocol openai" in report["problem"]["wrong-protocol"]


def test_v2_below_a_path_that_ends_in_v1(doctor):
    with serving({"/v1/v2/health/ready": (200, {})}) as (address, _):
        report = doctor(f"http://{address}/v1", "--timeout", "1.5")
    assert (report["protocol"], report["status"]) == ("v2-http", "healthy")


@pytest.mark.parametrize(
    ("owner", "problems", "note"),
    [("llamacpp", ["models-mixed"], "any-model-name"), ("vllm", ["model-not-ready"], "client")],
)
def test_replicas_with_different_models(doctor, owner, problems, note):
    with (
        serving({"/v1/models": listing(owner, "a")}) as (one, _),
        serving({"/v1/models": listing(owner, "b")}) as (two, _),
    ):
        report = doctor(f"{one},{two}/v1", "--model", "a")
        assert ("models-differ" in doctor(f"{one},{two}/v1")["note"]) == (owner == "vllm")
    assert (report["status"], list(report["problem"])) == ("degraded", problems) and note in report["note"]


def test_a_router_is_not_made_to_load_a_model(doctor):
    with serving({"/v1/models": listing("llamacpp", "a", "b", status={"value": "unloaded"})}) as (address, requests):
        assert doctor(f"{address}/v1")["replicas"][0]["cut_streams"] is None
    assert {each.command for each in requests} == {"GET"}
