import subprocess
import sys
from pathlib import Path

import pytest

from resilient_infer import cli
from resilient_infer.cli import _demo

ROOT = Path(__file__).parent.parent
SCRIPTS = ["asyncio_client.py", "native_client.py", "sync_client.py"]
HEAVY_SCRIPTS = ["dask_batch.py"]
# These need real servers or further packages. Each has the test file that runs it, and the words by which it does.
RUN_ELSEWHERE = {
    "fastapi_gateway.py": ("triton/test_observed.py", "fastapi_gateway:app"),
    "file_to_file.py": ("triton/test_jobs.py", "file_to_file.py"),
    "openai_sdk.py": ("real_servers/test_llama.py", "openai_sdk.py"),
    "kserve/rest_client.py": ("real_servers/test_native.py", "rest_client.py"),
    "kserve/transformer.py": ("real_servers/test_native.py", "transformer.py"),
}


def test_every_example_is_run_by_some_test():
    found = {path.relative_to(ROOT / "examples").as_posix() for path in (ROOT / "examples").rglob("*.py")}
    assert found == {*SCRIPTS, *HEAVY_SCRIPTS, *RUN_ELSEWHERE}
    assert [test for test, words in RUN_ELSEWHERE.values() if words not in (ROOT / "tests" / test).read_text()] == []


@pytest.mark.parametrize(
    "example", [*SCRIPTS, *(pytest.param(each, marks=pytest.mark.infrastructure) for each in HEAVY_SCRIPTS)]
)
def test_an_example_runs(example):
    done = subprocess.run([sys.executable, ROOT / "examples" / example], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "calls succeeded" in done.stdout


def test_the_demo_fails_if_a_resilient_call_does(monkeypatch, capsys):
    def trouble(fleet):
        for replica in fleet:
            replica.fail()
        while not fleet[0].executions > 5:
            yield "every model raises", 0.1

    monkeypatch.setattr(_demo, "_trouble", trouble)
    assert cli.main(["demo"]) == 1
    assert "resilient_infer failed: [StatusCode.INTERNAL]" in capsys.readouterr().out
