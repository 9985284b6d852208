"""`patch()` and `resilient-infer run`, each in a process of its own."""

import os
import subprocess
import sys

import pytest

from ..support.clients import KINDS

SHOW = "print(*(sys.modules['tritonclient.' + kind].InferenceServerClient.__module__.split('.')[0] for kind in KINDS))"
SCRIPT = """
import atexit, os, sys
import helper
from tritonclient.http import InferenceServerClient

print(__name__, sys.argv[1:], InferenceServerClient.__module__.split(".")[0])
assert os.path.isabs(__file__)
atexit.register(lambda: sys.modules["__main__"].helper)
sys.exit(3)
"""


def python(*arguments, cwd=None, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env={**os.environ, **environment})


@pytest.mark.parametrize(
    "steps",
    [
        "patch(); import tritonclient.grpc.aio, tritonclient.http.aio",
        "import tritonclient.grpc.aio, tritonclient.http.aio; patch(); patch()",
        "patch(); import resilient_infer.grpc.aio, resilient_infer.http.aio",
        "import resilient_infer.grpc, tritonclient.http; patch(); import tritonclient.grpc.aio, tritonclient.http.aio",
    ],
)
def test_every_order_of_imports(steps):
    check = """
for kind in KINDS:
    ours = sys.modules["resilient_infer." + kind].InferenceServerClient
    assert sys.modules["tritonclient." + kind].InferenceServerClient is ours
    assert sum(base.__name__ == "InferenceServerClient" for base in ours.__mro__) == 2
"""
    done = python("-c", f"import sys; from resilient_infer import patch; KINDS = {KINDS}; {steps}; {SHOW}{check}")
    assert (done.stdout, done.stderr) == ("resilient_infer " * 3 + "resilient_infer\n", "")


def test_patching_imports_no_client():
    code = (
        "import sys, resilient_infer as r; print(r.patch(), [m for m in sys.modules if m.endswith(('grpc', 'gevent'))])"
    )
    assert python("-c", code).stdout == "True []\n"


@pytest.mark.once
def test_a_late_patch_warns_once_and_names_the_modules(tmp_path):
    modules = {
        "plain": "from tritonclient.grpc import InferenceServerClient",
        "renamed": "from tritonclient.http.aio import InferenceServerClient as Client",
        "subclass": "import tritonclient.http\nclass Mine(tritonclient.http.InferenceServerClient): pass",
        "in_time": "import numpy, tritonclient.grpc.aio as client, resilient_infer.grpc\narray = numpy.zeros(3)",
        "instance": "import tritonclient.grpc as g\nclient = g.InferenceServerClient('127.0.0.1:1')",
        "lazy": "raise SystemExit('it was loaded')",
    }
    for name, source in modules.items():
        (tmp_path / f"{name}.py").write_text(source)
    code = """
import importlib.util, sys, plain, renamed, subclass, instance, in_time, resilient_infer
spec = importlib.util.find_spec("lazy")
sys.modules["lazy"] = importlib.util.module_from_spec(spec)
importlib.util.LazyLoader(spec.loader).exec_module(sys.modules["lazy"])
print(resilient_infer.patch(), resilient_infer.patch())
del sys.modules["lazy"]
"""
    done = python("-W", "always::RuntimeWarning", "-c", code, cwd=tmp_path)
    assert (done.stdout, done.stderr.count("Warning")) == ("True True\n", 1)
    assert (
        "<string>:6: RuntimeWarning: patch() came too late for instance, plain, renamed, subclass, where" in done.stderr
    )


def test_the_policy_reaches_clients_that_other_code_makes(fleet):
    code = f"""
import resilient_infer
resilient_infer.patch(policy=resilient_infer.Policy(idempotent=False))
import tritonclient.grpc
try:
    tritonclient.grpc.InferenceServerClient({fleet.url!r}).infer("echo", [])
except tritonclient.utils.InferenceServerException as error:
    print(error.reason.name)
"""
    for replica in fleet:
        replica.fail()
    assert python("-c", code).stdout == "NOT_IDEMPOTENT\n"


@pytest.mark.parametrize(
    ("disable", "owner"), [("", "resilient_infer"), ("0", "resilient_infer"), ("1", "tritonclient")]
)
@pytest.mark.parametrize("program", [["app/script.py"], ["-m", "script"]])
def test_run(tmp_path, program, disable, owner):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/helper.py").touch()
    (tmp_path / "app/script.py").write_text(SCRIPT)
    cwd = tmp_path / "app" if "-m" in program else tmp_path
    done = python("-m", "resilient_infer", "run", *program, "--help", "-m", cwd=cwd, RESILIENT_INFER_DISABLE=disable)
    assert (done.returncode, done.stdout, done.stderr) == (3, f"__main__ ['--help', '-m'] {owner}\n", "")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "name a script"), (["absent.py"], "no script 'absent.py'"), (["-m", "absent.child"], "no module named")],
)
def test_run_says_what_is_missing(arguments, words):
    done = python("-m", "resilient_infer", "run", *arguments)
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (2, True, False)
