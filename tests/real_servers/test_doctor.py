"""`resilient-infer doctor`, and each piece of its advice."""

import contextlib
import json
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from resilient_infer import cli
from resilient_infer.cli._doctor import survey

from ..support import triton
from ..support.certificates import Authority, tls_front
from ..support.installing import SERVERS, install
from ..support.scripted import scripted_http
from ..support.servers import KServe, MLServer, TorchServe
from ..support.waiting import wait_until
from ..targets.fronts import nginx

pytestmark = [pytest.mark.servers, pytest.mark.triton]
V2 = ["v2-grpc", "v2-http"]


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    authority = Authority(tmp_path_factory.mktemp("pki"), "authority")
    return authority.path, authority.issue("models.test"), authority.issue("caller")


@pytest.fixture(scope="module")
def real(launch, tmp_path_factory, pki):
    """The Tritons have versions 1 and 2 of "simple". The second speaks gRPC over TLS."""
    folder, installation = tmp_path_factory.mktemp("doctor"), install("triton")
    shutil.copytree(SERVERS / "triton_models" / "simple", folder / "models" / "other")
    config = folder / "models" / "other" / "config.pbtxt"
    config.write_text(config.read_text().replace('"simple"', '"other"'))
    shutil.copytree(SERVERS / "triton_models" / "simple", folder / "models" / "simple")
    (folder / "models" / "simple" / "1").rename(folder / "models" / "simple" / "2")
    secure = ["--grpc-use-ssl=1", f"--grpc-server-cert={pki[1][0]}", f"--grpc-server-key={pki[1][1]}"]
    made = {
        "old": triton.Triton(installation, folder, "old", ["simple"]),
        "new": triton.Triton(installation, folder, "new", ["simple", "other"], repository=folder / "models"),
        "secure": triton.Triton(installation, folder, "secure", [], flags=secure),
    }
    with contextlib.ExitStack() as stack:
        for each in made.values():
            stack.callback(each.close)
        (made["kserve"],) = stack.enter_context(launch(KServe, "k", environment={"COLD_MODEL": "1"}))
        (made["mlserver"],) = stack.enter_context(launch(MLServer, "m"))
        (made["torchserve"],) = stack.enter_context(launch(TorchServe, "t", environment={"TOKEN_AUTH": "1"}))
        for each in made.values():
            each.start()
        yield {name: each.wait_ready() for name, each in made.items()}
    assert not [name for name in ("kserve", "mlserver", "torchserve") if made[name].seen("started")], "a model ran"


@pytest.fixture
def doctor(capsys):
    def run(target, protocol, *options):
        status = cli.main(["doctor", target, "--protocol", protocol, "--json", "--timeout", "20", *options])
        report = json.loads(capsys.readouterr().out)
        assert status == {"healthy": 0, "degraded": 1, "down": 3}[report["status"]]
        for level in ("problem", "note"):
            report[level] = {each["code"]: each for each in report["advice"] if each["level"] == level}
        return report

    return run


def url(protocol, *replicas):
    return ",".join(each.address if protocol.endswith("grpc") else each.http_address for each in replicas)


def key_of(server):
    return ["--header", f"Authorization: Bearer {server.key()}"] if isinstance(server, TorchServe) else []


@pytest.mark.parametrize(
    ("name", "protocol", "model", "server", "version", "versions"),
    [
        *(("old", protocol, "simple", "triton", "2.", ["1"]) for protocol in V2),
        *(("kserve", protocol, "async", "kserve", "0.", []) for protocol in (*V2, "kserve-v1")),
        *(("mlserver", protocol, "async", "mlserver", "1.", []) for protocol in V2),
        ("torchserve", "torchserve-http", "echo", "torchserve", "0.", []),
    ],
)
def test_a_healthy_server_and_a_model_that_it_lacks(real, doctor, name, protocol, model, server, version, versions):
    target, key = url(protocol, real[name]), key_of(real[name])
    report = doctor(target, protocol, "--model", model, *key)
    (replica,) = report["replicas"]
    assert (report["status"], replica["address"], replica["state"]) == ("healthy", target, "ready")
    assert (replica["server"], replica["version"][:2], replica["models"]) == (server, version, {model: versions})
    assert replica["round_trip"] > 0
    is_unsafe = (server, protocol) == ("triton", "v2-grpc")
    assert set(report["note"]) == {"one-address", *["cancel-unsafe"] * is_unsafe}
    report = doctor(target, protocol, "--model", "typo", *key)
    assert (report["status"], set(report["problem"])) == ("down", {"model-not-ready"})


def test_torchserve_over_grpc_cannot_tell_of_models(real, doctor):
    report = doctor(real["torchserve"].address, "torchserve-grpc", "--model", "echo", *key_of(real["torchserve"]))
    assert (report["status"], report["replicas"][0]["server"]) == ("healthy", "torchserve")
    assert "model-not-checked" in report["note"]


@pytest.mark.parametrize("protocol", V2)
def test_without_a_model_it_asks_about_the_server(real, doctor, protocol):
    assert doctor(url(protocol, real["mlserver"]), protocol)["replicas"][0]["models"] == {"async": [], "blocking": []}
    assert set(doctor(url(protocol, real["kserve"]), protocol, "--model", "cold")["problem"]) == {"model-not-ready"}


@pytest.mark.parametrize(
    ("name", "route", "protocol"),
    [
        ("kserve", "v1/models/async:predict", "kserve-v1"),
        ("kserve", "v2/models/async/infer", "v2-http"),
        ("torchserve", "predictions/echo", "torchserve-http"),
    ],
)
def test_a_pasted_url_chooses_its_protocol(real, capsys, name, route, protocol):
    cli.main(["doctor", f"http://{real[name].http_address}/{route}", "--json", "--timeout", "20", *key_of(real[name])])
    report = json.loads(capsys.readouterr().out)
    (replica,) = report["replicas"]
    assert (report["protocol"], replica["server"]) == (protocol, name)
    assert name == "torchserve" or "async" in replica["models"]


def test_a_server_that_is_still_loading(launch, doctor):
    with launch(MLServer, "l") as (loading,):
        loading.start(held=True).wait_listening()
        for protocol in V2:
            wait_until(lambda p=protocol: set(doctor(url(p, loading), p)["problem"]) == {"not-ready"}, "it says so")


@pytest.mark.infrastructure
def test_a_unix_socket_and_a_proxy_whose_server_is_gone(real, doctor):
    with tempfile.TemporaryDirectory() as folder, socket.socket() as closed:  # pytest's own is too long for a socket
        closed.bind(("127.0.0.1", 0))
        gone, path = f"127.0.0.1:{closed.getsockname()[1]}", f"{folder}/triton.sock"
        with nginx(Path(folder), real["old"], f"listen unix:{path};", path):
            assert doctor(f"unix:{path}", "v2-http")["status"] == "healthy"
            assert set(doctor(f"unix:{path}", "v2-grpc")["problem"]) == {"http-port"}
        path = f"{folder}/gone.sock"
        with nginx(Path(folder), SimpleNamespace(address=gone, http_address=gone), f"listen unix:{path};", path):
            report = doctor(f"unix:{path}", "v2-http")
    assert set(report["problem"]) == {"error"} and "502 Bad Gateway" in report["replicas"][0]["error"]


@pytest.mark.parametrize("protocol", V2)
@pytest.mark.parametrize("options", [[], ["--model", "simple"]])
def test_replicas_with_different_versions(real, doctor, protocol, options):
    report = doctor(url(protocol, real["old"], real["new"]), protocol, *options)
    assert (report["status"], set(report["problem"])) == ("degraded", {"model-versions"})
    text = report["problem"]["model-versions"]["text"]
    assert f"1 on {url(protocol, real['old'])}" in text and f"2 on {url(protocol, real['new'])}" in text
    assert "one-address" not in report["note"]
    assert ("models-differ" in report["note"]) == (not options)


@pytest.mark.parametrize("name", ["old", "kserve", "mlserver", "torchserve"])
def test_the_port_of_the_other_transport(real, doctor, name):
    family = "torchserve" if name == "torchserve" else "v2"
    for address, protocol, code, right in (
        (real[name].address, f"{family}-http", "grpc-port", f"{family}-grpc"),
        (real[name].http_address, f"{family}-grpc", "http-port", f"{family}-http"),
    ):
        report = doctor(address, protocol)
        assert (report["status"], set(report["problem"])) == ("down", {code})
        assert f"--protocol {right}" in report["problem"][code]["text"]


@pytest.mark.parametrize(("wrong", "right"), [("torchserve-grpc", "v2-grpc"), ("torchserve-http", "v2-http")])
def test_another_servers_protocol(real, doctor, wrong, right):
    assert f"--protocol {right}" in doctor(url(wrong, real["mlserver"]), wrong)["problem"]["wrong-protocol"]["text"]


def test_a_wrong_base_path(real, doctor):
    assert set(doctor(f"{real['kserve'].http_address}/api", "v2-http")["problem"]) == {"not-a-model-server"}


@pytest.mark.parametrize("protocol", ["v2-http", "kserve-v1", "torchserve-http"])
def test_a_sign_in_page_is_not_healthy(doctor, protocol):
    with scripted_http(lambda _: (200, {}, b"<html>Sign in</html>")) as (address, _):
        report = doctor(address, protocol, "--model", "m")
    assert (report["status"], set(report["problem"])) == ("down", {"not-a-model-server"})


@pytest.mark.parametrize("protocol", ["torchserve-grpc", "torchserve-http"])
def test_a_missing_key(real, doctor, protocol):
    assert set(doctor(url(protocol, real["torchserve"]), protocol)["problem"]) == {"unauthorized"}


def test_tls_mismatches_with_triton(real, doctor, pki):
    trust, name = ["--ca", pki[0]], ["--server-name", "models.test"]
    for target, protocol, options, problems in (
        (real["secure"].address, "v2-grpc", [*trust, *name], []),
        (real["secure"].address, "v2-grpc", [], ["tls-needed"]),
        (real["secure"].address, "v2-http", [], ["tls-needed", "grpc-port"]),
        (real["secure"].address, "v2-grpc", name, ["tls-untrusted"]),
        (real["secure"].address, "v2-grpc", trust, ["tls-name"]),
        (real["old"].address, "v2-grpc", ["--tls"], ["tls-unexpected"]),
        (f"https://{real['old'].http_address}", "v2-http", [], ["tls-unexpected"]),
    ):
        assert list(doctor(target, protocol, *options)["problem"]) == problems, (protocol, options)


@pytest.mark.parametrize(("protocol", "alpn"), [("v2-grpc", "h2"), ("v2-http", "http/1.1")])
def test_tls_mismatches_with_a_proxy_that_wants_a_certificate(real, doctor, pki, protocol, alpn):
    trust, name = ["--ca", pki[0]], ["--server-name", "models.test"]
    identity = ["--cert", pki[2][0], "--key", pki[2][1]]
    with tls_front(url(protocol, real["old"]), pki[1], client_authority=pki[0], alpn=alpn) as port:
        for options, problems in (
            ([*trust, *name, *identity], []),
            ([*trust, *name], ["tls-client"]),
            ([*trust, *identity], ["tls-name"]),
            ([*name, *identity], ["tls-untrusted"]),
            ([], ["tls-needed"]),
        ):
            assert list(doctor(f"127.0.0.1:{port}", protocol, *options)["problem"]) == problems, options


def test_a_lookup_that_hangs(doctor, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **options: released.wait() and [])
    report = doctor("models.test:8000", "v2-http", "--timeout", "0.1")
    released.set()
    assert "did not answer within 0.1 s" in report["problem"]["lookup"]["text"]


def test_kinds_of_target(real, doctor, tmp_path, monkeypatch):
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *args, **options: look_up("127.0.0.1", *args, **options))
    monkeypatch.setenv("no_grpc_proxy", "models.test")
    address, listing = real["old"].address, tmp_path / "replicas"
    listing.write_text(f"{address}\n")
    for target, note in (
        (f"dns:///models.test:{real['old'].grpc_port}", "one-address"),
        (f"lb://{address}", "behind-balancer"),
        (listing.as_uri(), "cancel-unsafe"),
    ):
        report = doctor(target, "v2-grpc")
        assert [(each["address"], each["state"]) for each in report["replicas"]] == [(address, "ready")]
        assert set(report["note"]) == {note, "cancel-unsafe"}
    listing.unlink()
    report = doctor(listing.as_uri(), "v2-grpc")
    assert (report["status"], report["replicas"]) == ("down", [])
    assert str(listing) in report["problem"]["lookup"]["text"]


@pytest.mark.parametrize("protocol", V2)
def test_a_frozen_replica(real, doctor, protocol):
    real["new"].freeze()
    try:
        report = doctor(url(protocol, real["new"]), protocol, "--timeout", "1")
    finally:
        real["new"].thaw()
    assert (report["replicas"][0]["state"], set(report["problem"])) == ("no answer", {"no-answer"})


def test_a_huge_silent_fleet_takes_no_longer_and_fits_a_screen(capsys, monkeypatch):
    monkeypatch.setattr(survey, "AT_ONCE", 4)
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(300)]
        target = ",".join(f"127.0.0.1:{each.getsockname()[1]}" for each in silent)
        assert cli.main(["doctor", target, "--timeout", "0.3"]) == 3
        for thread in threading.enumerate():
            if thread.name == "resilient_infer doctor":
                thread.join()
    text = capsys.readouterr().out
    assert "resolves to 300 addresses" in text and "Raise --timeout" in text
    assert len(text.splitlines()) < 70 and max(map(len, text.splitlines())) < 320


def next_report(process):
    text = ""
    for line in process.stdout:
        text += line
        if line.startswith(("Healthy: ", "Degraded: ", "Down: ")):
            break
    return text


def test_watching_reports_changes_until_interrupted(real, tmp_path):
    listing = tmp_path / "replicas"
    listing.write_text(real["old"].address)
    command = [sys.executable, "-m", "resilient_infer", "doctor", listing.as_uri(), "--watch", "--timeout", "20"]
    command = ["env", "--default-signal=INT", *command]  # a background job inherits that it is ignored
    with socket.socket() as closed, subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watching:
        try:
            closed.bind(("127.0.0.1", 0))
            assert "triton 2." in (text := next_report(watching)) and text.endswith("Healthy: 1 ready.\n")
            (tmp_path / "new").write_text(f"{real['old'].address}\n127.0.0.1:{closed.getsockname()[1]}")
            (tmp_path / "new").replace(listing)
            assert "No connection can be made" in (text := next_report(watching)) and "Degraded: " in text
        finally:
            watching.send_signal(signal.SIGINT)
    assert watching.returncode == 130


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["127.0.0.1:99999"], "port"),
        (["127.0.0.1:1", "--protocol", "grpc"], "must be one of"),
        (["127.0.0.1:1", "--header", "secret"], "name: value"),
        (["127.0.0.1:1", "--ca", "missing.pem"], "missing.pem"),
        (["http://127.0.0.1:1", "--tls", "--timeout", "0"], "--timeout"),
        (["127.0.0.1:1", "--protocol", "v2-http", "--ca", "missing.pem"], "missing.pem"),
        (["127.0.0.1:1", "--cert", "client.pem"], "together"),
    ],
)
def test_bad_arguments(capsys, arguments, words):
    with pytest.raises(SystemExit) as caught:
        cli.main(["doctor", *arguments])
    assert caught.value.code == 2 and words in capsys.readouterr().err.splitlines()[-1]
