"""`Policy.from_env()`: variables, the file, and what is said of a bad setting."""

import dataclasses
import os
import pickle
import re
from pathlib import Path

import pytest

from resilient_infer import Client, Policy, Transport
from resilient_infer._runtime import session
from resilient_infer._settings import file, kinds, sources, variables

ROOT = Path(__file__).parent.parent.parent
SAMPLE = Path(__file__).with_name("version_1.toml").read_text(encoding="utf-8")


def refusal():
    with pytest.raises(ValueError) as caught:
        Policy.from_env()
    return str(caught.value)


def test_every_setting_can_be_given_outside_code_and_is_documented():
    names = {each.name for each in dataclasses.fields(Policy)}
    assert names == {*kinds.KINDS, "backoff", "models"}
    assert names <= set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/policy.md").read_text(), re.MULTILINE))


def test_every_variable_that_the_package_reads_is_known(monkeypatch, caplog):
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "resilient_infer").rglob("*.py"))
    names = set(re.findall(r'"(RESILIENT_INFER_\w+)"', source))
    assert "RESILIENT_INFER_DISABLE" in names
    for name in names:
        monkeypatch.setenv(name, "1")
    variables._mention_once.cache_clear()
    assert (Policy.from_env(), caplog.messages) == (Policy(), [])


@pytest.mark.parametrize(
    "saved",
    [SAMPLE, "\ufeff" + SAMPLE, SAMPLE.replace("\n", "\r\n"), SAMPLE.strip()],
    ids=["clean", "BOM", "CRLF", "end"],
)
def test_version_1_of_the_file_still_opens(config, saved):
    config(saved)
    assert Policy.from_env() == Policy(
        timeout=5,
        fail_fast_after=0.5,
        hedging=False,
        max_attempts=2,
        max_wait=30,
        max_waiters=1000,
        max_in_flight=8,
        resume_streams=False,
        prefix_affinity=False,
        split_batches=True,
        models={"billing": {"idempotent": False, "timeout": None}, "résumé-3.1": {"timeout": 60.5}},
    )
    assert [(each.old, each.new) for each in sources.redirects()] == [
        ("localhost:8001", "k8s://triton.ml:grpc"),
        ("localhost:8000", "127.0.0.1:1,127.0.0.1:2"),
    ]


def test_a_variable_comes_before_the_file_and_a_model_before_both(config, monkeypatch):
    config("[policy]\ntimeout = 1\nmax_wait = 2\nmax_attempts = 7\n[models.slow]\ntimeout = 60")
    for name, text in {"TIMEOUT": "3", "MAX_WAIT": "none", "MAX_ATTEMPTS": " "}.items():
        monkeypatch.setenv(f"RESILIENT_INFER_{name}", text)
    assert Policy.from_env() == Policy(timeout=3, max_attempts=7, models={"slow": {"timeout": 60}})


@pytest.mark.parametrize(
    ("name", "texts", "value"),
    [
        ("split_batches", ["True", "TRUE", "yes", "On", "1", " true\r"], True),
        ("hedging", ["False", "off", "NO", "0", '"false"'], False),
        ("timeout", ["2.5", " 2.5 ", "2.50", "25e-1", "'2.5'"], 2.5),
        ("timeout", ["none", "None", "null", "", "  "], None),
        ("max_waiters", ["2000", "2_000", "+2000"], 2000),
    ],
)
def test_values_as_people_type_them(config, monkeypatch, name, texts, value):
    for text in texts:
        with monkeypatch.context() as patched:
            patched.setenv(f"RESILIENT_INFER_{name.upper()}", text)
            patched.delenv("RESILIENT_INFER_CONFIG", raising=False)
            assert Policy.from_env() == Policy(**{name: value}), text
        config(f"[policy]\n{name} = '''{text}\n'''")
        assert Policy.from_env() == Policy(**{name: value}), text


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("TIMEOUT", "5ms", "not '5ms': it takes no unit"),
        ("TIMEOUT", "2,5", "not '2,5': a comma"),
        ("TIMEOUT", "0", "above 0"),
        ("TIMEOUT", "nan", "at least 0"),
        ("MAX_WAIT", "off", "max_wait must be a number of seconds or None, not 'off'"),
        ("MAX_WAITERS", "10.000", "a whole number, not '10.000'"),
        ("MAX_ATTEMPTS", "0", "at least 1"),
        ("IDEMPOTENT", "none", "True or False, not 'none'"),
        ("BACKOFF", "1", "only in code"),
        ("TIMOUT", "5", "did you mean RESILIENT_INFER_TIMEOUT?"),
        ("timeout", "5", "did you mean RESILIENT_INFER_TIMEOUT?"),
        ("MAX_INFLIGHT", "5", "did you mean RESILIENT_INFER_MAX_IN_FLIGHT?"),
        ("CONFG", "a.toml", "did you mean RESILIENT_INFER_CONFIG?"),
    ],
)
def test_a_bad_variable(monkeypatch, name, text, words):
    monkeypatch.setenv(f"RESILIENT_INFER_{name}", text)
    assert (said := refusal()).startswith(f"RESILIENT_INFER_{name}: ") and words in said


def test_variables_of_kubernetes_are_ignored_and_others_are_logged_once(monkeypatch, caplog):
    variables._mention_once.cache_clear()
    of_services = ["SERVICE_HOST", "SERVICE_PORT_GRPC", "PORT", "PORT_80_TCP", "PORT_80_TCP_ADDR", "CONFIG_PORT"]
    for name in (*of_services, "MODEL"):
        monkeypatch.setenv(f"RESILIENT_INFER_{name}", "x")
    assert Policy.from_env() == Policy()
    monkeypatch.setenv("RESILIENT_INFER_CONFIG_FILE", "x")
    assert Policy.from_env() == Policy()
    assert [each.split()[0] for each in caplog.messages] == ["RESILIENT_INFER_MODEL", "RESILIENT_INFER_CONFIG_FILE"]
    assert caplog.messages[1].endswith("did you mean RESILIENT_INFER_CONFIG?")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[policy]\ntimout = 5", "[policy]: there is no setting 'timout'; did you mean timeout?"),
        ("[policy]\nMax-Wait = 5", "did you mean max_wait?"),
        ("[policy]\ncolour = 5", "use timeout, fail_fast_after"),
        ("[policy]\ntimeout = true", "[policy]: timeout must be a number of seconds or None, not True"),
        ("[policy]\nhedging = 2", "hedging must be True or False"),
        ("[policy]\ntimeout = [5]", "timeout must be"),
        ("[policy]\nbackoff = 1", "only in code"),
        ("[policy.models.a]\ntimeout = 1", "under the heading [models.NAME]"),
        ("[models.a]\nidempotant = false", "[models.a]: there is no setting 'idempotant'; did you mean idempotent?"),
        ("[models.a]\ntimeout = '5 s'", "[models.a]: timeout must be a number of seconds or None, not '5 s'"),
        ("[models.llama-3.1.b]\ntimeout = 5", 'needs quotes: [models."llama-3.1.b"]'),
        ("[models]\ntimeout = 5", "under [models.NAME]"),
        ("[polcy]\ntimeout = 5", "there is no table [polcy]; did you mean [policy]?"),
        ("[model.a]\ntimeout = 5", "did you mean [models.NAME]?"),
        ("[[targets]]\na = 'b'", "single brackets"),
        ("timeout = 5\n[policy]", "put timeout under [policy]"),
        ("version = 2", "reads version 1 of the format, not 2"),
        ("[targets]\ntriton.ml = 'a:1'", "'triton' begins a url that needs quotes"),
        ("[targets]\nlocalhost:8001 = 'a:1'", "in \"localhost:8001 = 'a:1'\". In TOML"),
        ("[targets]\n'a:1' = 8001", "the line for 'a:1' must look like"),
        ("[targets]\ntimeout = '5'", "put it under [policy]"),
        ("[policy]\nhedging = False\n", "in 'hedging = False'. In TOML, true and false are in lower case"),
        ("[policy]\rtimeout = 5", "LF or CRLF"),
        ("[policy]\ntimeout =\u00a05", "invisible character U+00A0"),
        ("[policy]\ntimeout = 2,5", "in 'timeout = 2,5'"),
        ("[policy]\ntimeout = 5".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_file(config, content, words):
    path = config(content)
    assert (said := refusal()).startswith(str(path)) and words in said


def test_an_empty_file_sets_nothing_and_is_logged_once(config, caplog):
    path = config("")
    assert Policy.from_env() == Policy.from_env() == Policy()
    assert caplog.messages == [f"the settings file {path} is empty"]


def test_a_file_that_cannot_be_read(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    for name, words in {"absent": "No such file", "": "a directory", "pipe": "not a regular file"}.items():
        monkeypatch.setenv("RESILIENT_INFER_CONFIG", str(tmp_path / name))
        assert f"{tmp_path / name} (RESILIENT_INFER_CONFIG" in (said := refusal()) and words in said


def test_asking_again_reads_nothing_and_yet_sees_a_change(config, monkeypatch):
    for seconds in range(1, 10):  # all of one size, and faster than the file's times can tell
        config(f"[policy]\ntimeout = {seconds}")
        assert Policy.from_env().timeout == seconds
    monkeypatch.setattr(file, "SETTLES_AFTER", -60)
    first = Policy.from_env()
    with monkeypatch.context() as patched:
        patched.delattr(file, "_content")
        assert Policy.from_env() is first
    config("[policy]\ntimeout = 10")
    assert Policy.from_env().timeout == 10
    monkeypatch.setenv("RESILIENT_INFER_TIMEOUT", "11")
    assert Policy.from_env().timeout == 11


def test_a_client_takes_it_unless_code_gives_a_policy(clients, monkeypatch):
    def policy_of(**options):
        return clients.new("127.0.0.1:1", **options)._resilient_session.policy

    monkeypatch.setenv("RESILIENT_INFER_TIMEOUT", "5")
    assert policy_of() == Policy(timeout=5)
    monkeypatch.setenv("RESILIENT_INFER_TIMEOUT", "soon")
    with pytest.raises(ValueError, match="RESILIENT_INFER_TIMEOUT"):
        policy_of()
    assert policy_of(policy=Policy(hedging=False)) == Policy(hedging=False)
    monkeypatch.setattr(session, "default_policy", Policy(max_wait=1))
    assert policy_of() == Policy(max_wait=1)


def test_the_native_client_and_the_transport_take_it_and_a_pickle_keeps_it(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setenv("RESILIENT_INFER_IDEMPOTENT", "no")
        pickled = pickle.dumps(Client("127.0.0.1:1"))
        assert Transport("127.0.0.1:1")._sessions.policy == Policy(idempotent=False)
    assert pickle.loads(pickled)._resilient_session.policy == Policy(idempotent=False)


def test_a_relative_path_holds_after_the_program_changes_its_directory(tmp_path, monkeypatch):
    (tmp_path / "beside the program.toml").write_text("[policy]\ntimeout = 5")
    monkeypatch.setenv("RESILIENT_INFER_CONFIG", "beside the program.toml")
    for folder in (tmp_path, tmp_path.parent):
        monkeypatch.chdir(folder)
        assert Policy.from_env().timeout == 5
