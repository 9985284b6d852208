"""Real libraries built on tritonclient, unchanged, under `resilient-infer run`."""

import subprocess
import sys
from pathlib import Path

import pytest

from ..support.environments import make_environment
from ..support.installing import SERVERS
from ..support.triton import restore

pytestmark = [pytest.mark.triton, pytest.mark.install, pytest.mark.timeout(900)]
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    requirements = [f"{HERE.parent.parent}[http]", "--requirement", SERVERS / "pins/third_party.txt"]
    return make_environment(tmp_path_factory.mktemp("third_party") / "venv", sys.executable, requirements)


@pytest.fixture(scope="module")
def servers(launch):
    with launch("a", ["sleepy"]) as (first,), launch("b", ["sleepy"], beside=first) as (second,):
        yield [first, second]


@pytest.mark.parametrize("client", ["pytriton-grpc", "pytriton-http", "tritony"])
def test_it_survives_a_killed_replica(programs, servers, client, tmp_path):
    first, _ = restore(servers)
    address = f"fleet.test:{first.http_port if client.endswith('http') else first.grpc_port}"
    command = [programs / "resilient-infer", "run", HERE / "third_party_program.py", client, address]
    errors = tmp_path / "stderr"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with errors.open("w") as stderr, subprocess.Popen(command, stderr=stderr, **pipes) as program:
        try:
            before = [program.stdout.readline().strip() for _ in range(40)]
            first.stop()
            after = [program.stdout.readline().strip() for _ in range(200)]
            program.communicate(timeout=30)
        finally:
            program.kill()
    assert (program.returncode, errors.read_text()) == (0, "")  # tritony logs each of its own retries
    assert (set(before), set(after[-20:])) == ({"a", "b"}, {"b"})
