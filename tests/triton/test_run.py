"""An unedited tritonclient program under `resilient-infer run --config`, through the death of a replica."""

import contextlib
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from ..support import triton
from ..support.waiting import PATIENCE, wait_until
from . import unedited_program

pytestmark = pytest.mark.triton

PROGRAM = Path(unedited_program.__file__)
UVICORN = ["uvicorn", "--workers", "2", "--host", "127.0.0.1", "--port", "0", "--lifespan", "on"]
COMMANDS = {
    "alone": [PROGRAM, "alone"],
    "spawn": [PROGRAM, "spawn"],
    "subprocess": [PROGRAM, "subprocess"],
    # On a busy machine, uvicorn would replace a worker that is slow to answer its ping.
    "uvicorn": [*UVICORN, "--timeout-worker-healthcheck", "120", "--app-dir", PROGRAM.parent, f"{PROGRAM.stem}:app"],
}
CALLERS = {"alone": 1, "spawned": 1, "child": 1, "uvicorn": 2}


@contextlib.contextmanager
def running(command, folder, log):
    environment = {
        "CALLERS": str(folder / "callers"),
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        "PYTHONPATH": str(folder / "site"),
    }
    with subprocess.Popen(
        [sys.executable, "-m", "resilient_infer", "run", "--config", "settings.toml", *command],
        cwd=folder,
        env=os.environ | environment,
        stdout=log,
        stderr=log,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_no_process_of_the_program_sees_a_replica_die(launch, tmp_path):
    callers, output = tmp_path / "callers", tmp_path / "output"
    callers.mkdir()
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(f"import os; open(f'{tmp_path}/site/{{os.getpid()}}', 'w').close()")

    def all_have(event):
        assert not list(callers.glob("*.failed")), output.read_text()
        assert not [each for each in processes.values() if each.poll()], output.read_text()
        return Counter(path.name.partition(".")[0] for path in callers.glob(f"*.{event}")) == CALLERS

    with launch("ab", ["sleepy"]) as (doomed, survivor), output.open("w") as log, contextlib.ExitStack() as stack:
        (tmp_path / "settings.toml").write_text(
            f"[policy]\ntimeout = {PATIENCE}\n"
            f"[targets]\n'{unedited_program.URL}' = '{doomed.address},{survivor.address}'"
        )
        triton.restore([doomed, survivor])
        processes = {name: stack.enter_context(running(each, tmp_path, log)) for name, each in COMMANDS.items()}
        wait_until(lambda: all_have("a") and all_have("b"), "both replicas have answered every process")
        wait_until(
            lambda: doomed.count("started") > doomed.count("finished") + doomed.count("cancelled"), "a call runs"
        )
        doomed.stop()
        (callers / "stop").touch()
        wait_until(lambda: all_have("done"), "every process has made a further call")
        processes["uvicorn"].terminate()
        assert {name: each.wait(PATIENCE) for name, each in processes.items()} == dict.fromkeys(COMMANDS, 0)
    assert [
        path.name for path in callers.glob("*.done") if not (tmp_path / "site" / path.name.split(".")[1]).exists()
    ] == []
