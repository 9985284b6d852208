"""The package as a user gets it: installed elsewhere, with no extras."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from .support.environments import make_environment

pytestmark = [pytest.mark.install, pytest.mark.timeout(600)]
ROOT = Path(__file__).parent.parent


@pytest.fixture
def source(tmp_path):
    """A git repository of the files as they are now, committed or not."""
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "resilient_infer", copy / "resilient_infer", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "source"]):
        subprocess.run(["git", *command], cwd=copy, check=True, capture_output=True)
    return copy


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs(source, tmp_path, origin):
    requirement = f"git+{source.as_uri()}"
    if origin == "wheel":
        subprocess.run([sys.executable, "-m", "build", source], check=True, capture_output=True)
        (requirement,) = (source / "dist").glob("*.whl")
        with zipfile.ZipFile(requirement) as wheel:
            assert {"resilient_infer/py.typed", "resilient_infer/_startup/path/sitecustomize.py"} <= {*wheel.namelist()}
    programs = make_environment(tmp_path / "venv", sys.executable, [requirement], with_pip=origin == "git")
    shutil.rmtree(source)

    demo = subprocess.run([programs / "resilient-infer", "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert (demo.returncode, demo.stderr) == (0, "")
    rows = {row[0]: row for row in map(str.split, demo.stdout.splitlines()) if len(row) == 6}
    assert int(rows["tritonclient"][2]) > 0 == int(rows["resilient_infer"][2])

    show = "from tritonclient.grpc import InferenceServerClient as Client; print(Client.__module__)"
    command = [programs / "resilient-infer", "run", programs / "python", "-c", show]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).startswith("resilient_infer.")

    for module in ("http", "http.aio"):
        command = [programs / "python", "-c", f"import resilient_infer.{module}"]
        assert "its 'http' extra" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
