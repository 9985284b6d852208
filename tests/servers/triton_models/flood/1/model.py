"""Decoupled: X[0] responses, each of X[1] copies of its number, as fast as it can. Notes "finished" in SLEEPY_LOG."""

import os
import uuid

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            count, size = request.inputs()[0].as_numpy()
            for number in range(count):
                sender.send(pb.InferenceResponse([pb.Tensor("Y", np.full(size, number, np.int32))]))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
            with open(os.environ["SLEEPY_LOG"], "a") as log:
                log.write(f"finished {uuid.uuid4()}\n")
