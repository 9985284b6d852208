"""mypy accepts a user's program, with no settings for tritonclient, which ships no types."""

import ast
import importlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from .test_surface import MODULES, public_names

pytestmark = pytest.mark.once

pytest.importorskip("mypy")

PROGRAM = """
import numpy as np
from typing_extensions import assert_type

import resilient_infer
import resilient_infer.grpc as grpcclient
import resilient_infer.grpc.aio as aioclient
import resilient_infer.grpc.model_config_pb2 as config
import resilient_infer.http as httpclient
import resilient_infer.utils.shared_memory as shm
from resilient_infer.grpc.service_pb2 import ModelInferRequest
from resilient_infer.grpc.service_pb2_grpc import GRPCInferenceServiceStub
from resilient_infer.utils import *

data = np.zeros(3, np.float32)
for client in (grpcclient.InferenceServerClient("a:8001"), httpclient.InferenceServerClient("a:8000")):
    tensor = grpcclient.InferInput("X", [3], np_to_triton_dtype(data.dtype))
    tensor.set_data_from_numpy(data)
    try:
        print(client.infer("model", [tensor]).as_numpy("Y"), config.ModelInput.FORMAT_NHWC)
    except resilient_infer.InferenceError as error:
        assert_type(error.reason, resilient_infer.Reason)
    except InferenceServerException as error:
        print(error.message())
shm.destroy_shared_memory_region(shm.create_shared_memory_region("region", "/key", 12))
print(aioclient.InferenceServerClient("a:8001", policy=resilient_infer.Policy()), aioclient.auth.BasicAuth("a", "b"))

# Mistakes are still found, since strict mode reports an ignore that is not needed.
resilient_infer.utils.np_to_triton_type  # type: ignore[attr-defined]
grpcclient.InferenceServerClient("a:8001", policy="fast")  # type: ignore[arg-type]
"""


def exported_names():
    for module in MODULES:
        yield f".{module}", set(public_names(importlib.import_module(f"tritonclient.{module}")))
    for module in ("", ".client", ".errors", ".events", ".policy", ".testing"):
        yield module, importlib.import_module(f"resilient_infer{module}").__all__
    # This one cannot be imported without CUDA.
    source = Path(importlib.util.find_spec("tritonclient.utils.cuda_shared_memory").origin).read_text()
    functions = [node.name for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    yield ".utils.cuda_shared_memory", [name for name in functions if not name.startswith("_")]


def test_a_program_that_uses_every_exported_name(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    lines = []
    for module, names in exported_names():
        lines += [f"import resilient_infer{module}", *(f"resilient_infer{module}.{name}" for name in names)]
        lines += [f"from resilient_infer{module} import {name} as _{len(lines)}_{name}" for name in names]
    (tmp_path / "names.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", "program.py", "names.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
