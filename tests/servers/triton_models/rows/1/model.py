"""Takes batches. Y is twice X, and SHOUT is TEXT with an exclamation mark. Logs "rows <count>" for each request.

It rejects a negative X. Request parameters: `seconds` is how long a batch takes, and `shape` makes a Y that is a
"total" of all the rows, or "ragged": as wide as there are rows.
"""

import json
import os
import time

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        xs = [pb.get_input_tensor_by_name(request, "X").as_numpy() for request in requests]
        with open(os.environ["SLEEPY_LOG"], "a") as log:
            log.writelines(f"rows {len(x)}\n" for x in xs)
        time.sleep(float(json.loads(requests[0].parameters()).get("seconds", 0)))
        return list(map(answer, requests, xs))


def answer(request, x):
    if (x < 0).any():
        return pb.InferenceResponse(error=pb.TritonError("X is negative", pb.TritonError.INVALID_ARG))
    shape, text = json.loads(request.parameters()).get("shape"), pb.get_input_tensor_by_name(request, "TEXT")
    y = x.sum(0, keepdims=True) if shape == "total" else x[:, :1].repeat(len(x), 1) if shape == "ragged" else 2 * x
    shout = np.empty((len(x), 0), object) if text is None else text.as_numpy() + np.array(b"!", object)
    return pb.InferenceResponse([pb.Tensor("Y", y), pb.Tensor("SHOUT", shout)])
