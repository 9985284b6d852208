import ast
import asyncio
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from resilient_infer import cli
from resilient_infer.cli import _demo
from resilient_infer.discovery._target import parse_url
from resilient_infer.testing import Fleet

from .support.clients import Clients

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
README_BLOCKS = re.findall(
    r"^```(python|py|diff)\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE
)


def test_every_example_is_run_by_some_test():
    found = {path.relative_to(ROOT / "examples").as_posix() for path in (ROOT / "examples").rglob("*.py")}
    assert found == {*SCRIPTS, *HEAVY_SCRIPTS, *RUN_ELSEWHERE}
    assert [test for test, words in RUN_ELSEWHERE.values() if words not in (ROOT / "tests" / test).read_text()] == []
    assert README_BLOCKS


@pytest.mark.parametrize(
    "example", [*SCRIPTS, *(pytest.param(each, marks=pytest.mark.infrastructure) for each in HEAVY_SCRIPTS)]
)
def test_an_example_runs(example):
    done = subprocess.run([sys.executable, ROOT / "examples" / example], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "calls succeeded" in done.stdout


def aim_at(fleet, tree, code):
    """Checks each client's target, and puts the fake fleet in its place."""
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("Client"):
            target = call.args[0] if call.args else next(k.value for k in call.keywords if k.arg in ("url", "target"))
            if ast.unparse(target).startswith("fleet"):  # the block makes its own
                continue
            is_http = "http" in ast.unparse(call) or "resilient_infer.http" in code
            assert isinstance(target, ast.Constant), "a target must be written as a string"
            parse_url(target.value, http=is_http)
            target.value = fleet.http_url if is_http else fleet.url


@pytest.mark.parametrize("number", range(len(README_BLOCKS)))
def test_the_code_in_the_readme_runs(number):
    """A block may take `inputs`, `array` and `image` as given. Its models answer with whatever outputs it names."""
    language, code = README_BLOCKS[number]
    if language == "diff":
        code = "\n".join(line[2:] for line in code.splitlines() if not line.startswith("-"))
    array, words = np.ones((1, 3), np.float32), re.findall(r'"([\w-]+)"', code)
    with Clients("http" if "resilient_infer.http" in code else "grpc") as clients:
        names = {"__name__": "__main__", "array": array, "image": array, "inputs": clients.inputs(INPUT=array)}
    with Fleet(1, models=dict.fromkeys(words, lambda inputs: dict.fromkeys(words, array))) as fleet:
        tree = ast.parse(code)
        aim_at(fleet, tree, code)
        if running := eval(compile(tree, "README.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
            asyncio.run(running)
        assert fleet[0].executions or ".infer(" not in code or "Fleet(" in code
    names.clear()


def test_the_demo_fails_if_a_resilient_call_does(monkeypatch, capsys):
    def trouble(fleet):
        for replica in fleet:
            replica.fail()
        while not fleet[0].executions > 5:
            yield "every model raises", 0.1

    monkeypatch.setattr(_demo, "_trouble", trouble)
    assert cli.main(["demo"]) == 1
    assert "resilient_infer failed: [StatusCode.INTERNAL]" in capsys.readouterr().out
