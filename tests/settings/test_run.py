"""`resilient-infer run` with options, commands and children."""

import ast
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import tritonclient

from resilient_infer import _startup, cli
from resilient_infer.cli import _command

pytestmark = pytest.mark.once

RUN = [sys.executable, "-m", "resilient_infer", "run"]
OWNER = "from tritonclient.grpc import InferenceServerClient as Client; print(Client.__module__.split('.')[0])"


def finish(command, cwd=None, **environment):
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment)
    return done.returncode, done.stdout, done.stderr


def as_a_child(python, code, *folders, **environment):
    """As a program under `run` would start it."""
    path = os.pathsep.join(map(str, [_startup.FOLDER, *folders]))
    return finish([python, "-c", code], cwd=os.sep, PYTHONPATH=path, **environment)


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


def test_a_shell_script_gets_its_arguments_as_they_are_and_its_children_the_settings(tmp_path):
    (tmp_path / "my settings.toml").write_text("[policy]\ntimeout = 5\n[targets]\n'a:1' = 'x:2'\n'b:1' = 'x:1'")
    code = """
from tritonclient.grpc import InferenceServerClient as Client
sessions = [Client(f"{host}:1")._resilient_session for host in "abcd"]
print(sessions[0].policy.timeout, *(each.runtime.target.label for each in sessions))
"""
    write_program(tmp_path / "start", '#!/bin/sh\nprintf "%s|" "$@"\ncd /\n"$PYTHON" -c "$CODE"\nexit 7')
    outer = ["--config", "my settings.toml", "--target", "b:1=file:listed", "--target=c:1 = outer:1"]
    inner = [*RUN, "--target", "c:1=first:1", "--target", "c:1=last:1", "--"]
    command = [*RUN, *outer, *inner, "start", "--config", "$HOME; a b", "", "--help"]
    assert finish(command, tmp_path, PYTHON=sys.executable, CODE=code) == (
        7,
        f"--config|$HOME; a b||--help|5 x:2 file://{tmp_path}/listed last:1 d:1\n",
        "",
    )


def test_a_command_takes_over_the_process_and_its_signals():
    command = [*RUN, "sh", "-c", 'echo $$ "$PYTHONPATH"; kill -PIPE $$']
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(["mine", _startup.FOLDER])}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        assert process.stdout.read() == f"{process.pid} {_startup.FOLDER}{os.pathsep}mine\n"
    assert process.returncode == -signal.SIGPIPE


def test_what_counts_as_a_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scripts = {"plain": "print(1)", "tool": "#!/usr/bin/env python3\n", "a.py": "#!/bin/sh\n", "sh.pyz": "PK\0"}
    commands = {"start": "#!/bin/sh\n", "start.sh": "echo", "binary": "\x7fELF\0", "server": f"#!{tmp_path}/python\n"}
    for name, text in (scripts | commands).items():
        write_program(tmp_path / name, text)
    for folder in ("sh", "env"):
        (tmp_path / folder).mkdir()
    (tmp_path / "env/__main__.py").touch()
    assert {name for name in (*scripts, *commands, "sh", "env", "absent") if _command.find(name)} == {*commands, "sh"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--config", "absent.toml"], "absent.toml (RESILIENT_INFER_CONFIG or --config) cannot be read"),
        (["--config", "bad.toml"], "did you mean timeout?"),
        (["--config", ""], "--config needs the name of a file"),
        (["--target", "a:1"], "must be OLD=NEW"),
        (["--target", "a:1=b:99999"], "--target, the target for 'a:1': the port"),
        (["--confg=bad.toml"], "unrecognized arguments: --confg"),
    ],
)
def test_bad_options_and_settings_fail_before_the_program_starts(tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(_command, "find", lambda name: pytest.fail("the program was about to start"))
    (tmp_path / "bad.toml").write_text("[policy]\ntimout = 5")
    with pytest.raises(SystemExit) as caught:
        cli.main(["run", *arguments, "program"])
    assert caught.value.code == 2 and words in capsys.readouterr().err


def test_a_script_that_cannot_be_executed(tmp_path):
    (tmp_path / "start.sh").write_text("echo")
    status, _, said = finish([*RUN, "start.sh"], tmp_path)
    assert status == 2 and "'start.sh' cannot be run: Permission denied" in said


def test_disabled_it_starts_the_program_whatever_the_settings():
    command = [*RUN, "--config", "absent.toml", "sh", "-c", 'echo "$PYTHONPATH"']
    assert finish(command, RESILIENT_INFER_DISABLE="1", PYTHONPATH="mine") == (0, "mine\n", "")
    assert as_a_child(sys.executable, OWNER, RESILIENT_INFER_DISABLE="1") == (0, "tritonclient\n", "")


def test_a_child_that_needs_no_client_gets_nothing_but_the_hook():
    assert [path.name for path in Path(_startup.FOLDER).iterdir() if path.name != "__pycache__"] == ["sitecustomize.py"]
    code = "import sys; print(sys.path); print(*sys.modules)"
    (path, modules), (usual_path, usual) = (
        printed.splitlines()
        for _, printed, _ in (
            as_a_child(sys.executable, code),
            finish([sys.executable, "-c", code], os.sep, PYTHONPATH=""),
        )
    )
    assert path == usual_path
    added = {name.partition(".")[0] for name in {*modules.split()} - {*usual.split()}}
    assert added <= {"__future__", "importlib", "warnings"}


@pytest.mark.parametrize(
    "imports",
    [
        "import tritonclient.grpc.aio, tritonclient.http.aio",
        "import resilient_infer.http.aio, resilient_infer.grpc.aio",
        "import gevent.monkey; gevent.monkey.patch_all(); import tritonclient.http.aio, tritonclient.grpc.aio",
    ],
)
def test_a_child_is_patched_and_its_own_sitecustomize_runs(tmp_path, imports):
    (tmp_path / "sitecustomize.py").write_text("print('mine'); MINE = True")
    code = f"""{imports}
import sitecustomize, sys
modules = [sys.modules["tritonclient." + kind] for kind in ("grpc", "grpc.aio", "http", "http.aio")]
print(sitecustomize.MINE, {{each.InferenceServerClient.__module__.split(".")[0] for each in modules}})
"""
    assert as_a_child(sys.executable, code, tmp_path) == (0, "mine\nTrue {'resilient_infer'}\n", "")


def test_an_error_in_the_users_sitecustomize_is_reported_as_usual(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import absent")
    usual = finish([sys.executable, "-c", "print(1)"], PYTHONPATH=str(tmp_path))
    assert "absent" in usual[2] and as_a_child(sys.executable, "print(1)", tmp_path) == usual


def test_a_child_whose_environment_lacks_the_package(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    python = tmp_path / "other/bin/python"
    assert as_a_child(python, "print(1)") == (0, "1\n", "")
    # It borrows tritonclient from our environment, where this package may be too.
    hidden = "import sys; sys.modules['resilient_infer'] = None; "
    status, printed, said = as_a_child(python, hidden + OWNER, sysconfig.get_path("purelib"))
    assert (status, printed, said.count("\n")) == (0, "tritonclient\n", 1)
    assert said.startswith(f"tritonclient.grpc is not patched in this process, since {python} cannot import")


def test_the_files_that_every_child_loads_suit_an_old_python():
    folder = Path(_startup.FOLDER)
    for path, version in ((folder / "sitecustomize.py", (3, 4)), (folder.with_name("hook.py"), (3, 7))):
        assert ast.parse(path.read_text(), feature_version=version).body


def test_a_child_that_has_tritonclient_in_a_zip_file(tmp_path):
    installed = Path(tritonclient.__path__[0])
    with zipfile.ZipFile(tmp_path / "libraries.zip", "w") as archive:
        for each in installed.rglob("*.py"):
            archive.write(each, each.relative_to(installed.parent))
    code = f"import tritonclient.http as http; {OWNER}; print('.zip' in http.__file__)"
    assert as_a_child(sys.executable, code, tmp_path / "libraries.zip") == (0, "resilient_infer\nTrue\n", "")


def test_a_child_that_lacks_one_of_our_dependencies_keeps_stock(tmp_path):
    (tmp_path / "httptools.py").write_text("raise ModuleNotFoundError('no httptools')")
    status, printed, logged = as_a_child(sys.executable, OWNER, tmp_path)
    assert (status, printed) == (0, "tritonclient\n") and "is not patched" in logged


def test_what_only_looks_like_python_is_a_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sh").write_text("notes")
    script = write_program(tmp_path / "start", "#!/opt/python/bin/bash\n")
    assert (_command.find("sh"), _command.find("start")) == (shutil.which("sh"), str(script))
