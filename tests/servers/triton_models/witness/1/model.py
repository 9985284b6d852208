"""Describes the inputs that it is given, in RECEIVED. With none, its only output is the one named "error".

An input is named after its datatype and its number of dimensions, such as INT8_2.
"""

import sys
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

sys.path.append(str(Path(__file__).parents[3] / "models"))
from witness import describe

DATATYPES = ["BOOL", "FP16", "FP32", "FP64", "BYTES", *(f"{u}INT{n}" for u in ("", "U") for n in (8, 16, 32, 64))]


def answer(request):
    inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
    name, words = ("RECEIVED", describe(dict(sorted(inputs.items())))) if inputs else ("error", "none")
    return pb.InferenceResponse([pb.Tensor(name, np.array([words], object))])


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        for datatype in DATATYPES:
            kind = "TYPE_" + datatype.replace("BYTES", "STRING")
            for rank in (1, 2):
                config.add_input(
                    {"name": f"{datatype}_{rank}", "data_type": kind, "dims": [-1] * rank, "optional": True}
                )
        return config

    def execute(self, requests):
        return [answer(request) for request in requests]
