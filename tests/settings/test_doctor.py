"""What `doctor` says of the settings, and of what it has not checked."""

import json
import os

import pytest

from resilient_infer import cli

DEAD = "127.0.0.1:1"


def test_it_shows_each_setting_with_its_source_and_follows_targets(fleet, tmp_path, monkeypatch, capsys):
    path = tmp_path / "settings.toml"
    path.write_text(
        "[policy]\ntimeout = 1\nmax_wait = inf\n[models.billing]\nidempotent = false\n"
        f"[targets]\n'{DEAD}' = 'http://{fleet[0].http_address}'\n'localhost:2' = 'localhost:3'"
    )
    monkeypatch.setenv("RESILIENT_INFER_TIMEOUT", "2.5")
    assert cli.main(["doctor", DEAD, "--config", str(path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["target"], report["protocol"]) == (fleet[0].http_address, "v2-http")
    policy, models, targets = (report["settings"][key] for key in ("policy", "models", "targets"))
    assert policy["timeout"] == {"value": 2.5, "source": "RESILIENT_INFER_TIMEOUT"}
    assert policy["max_wait"] == {"value": "inf", "source": f"{path} [policy]"}
    assert policy["hedging"] == {"value": True, "source": "default"}
    assert models == {"billing": {"idempotent": {"value": False, "source": f"{path} [models.billing]"}}}
    assert [(each["old"], each["applied"]) for each in targets] == [(DEAD, True), ("localhost:2", False)]

    assert cli.main(["doctor", DEAD, "--config", str(path)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "timeout = 2.5 from RESILIENT_INFER_TIMEOUT" in text and "hedging" not in text
    assert f"idempotent = false for billing from {path} [models.billing]" in text
    assert f"{DEAD} -> http://{fleet[0].http_address} (used here) from {path} [targets]" in text
    assert "RESILIENT_INFER_CONFIG" not in os.environ


def test_it_says_that_ready_replicas_may_still_fail_calls(fleet, capsys):
    for replica in fleet:
        replica.fail()
    assert cli.main(["doctor", fleet.url]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "Settings: the defaults." in text and "Not checked: whether calls succeed. No model was run" in text


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[policy]\ntimout = 5", "[policy]: there is no setting 'timout'; did you mean timeout?"),
        ("[targets]\n'a:1' = 'b:1/v1,c:99999'", "[targets], the target for 'a:1': the port of 'c:99999'"),
        ("[targets]\n'a:1' = 'grpc://b:99999'", "[targets], the target for 'a:1': the port of 'b:99999'"),
    ],
)
def test_bad_settings(config, capsys, content, words):
    path = config(content)
    with pytest.raises(SystemExit) as caught:
        cli.main(["doctor", DEAD])
    assert caught.value.code == 2
    assert capsys.readouterr().err.startswith(f"resilient-infer doctor: bad settings: {path} {words}")
