"""Does its work, and then passes on the error of a service that it has called. Without one it echoes X as Y.

The request parameters `code` and `words` give that error. With `until`, it first waits for a file of that path.
It notes "started" in SLEEPY_LOG.
"""

import json
import os
import time
import uuid

import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        with open(os.environ["SLEEPY_LOG"], "a") as log:
            log.write(f"started {request.request_id() or uuid.uuid4()}\n")
        given = json.loads(request.parameters())
        while "until" in given and not os.path.exists(given["until"]):
            time.sleep(0.005)
        if "words" in given:
            return pb.InferenceResponse(error=pb.TritonError(given["words"], getattr(pb.TritonError, given["code"])))
        return pb.InferenceResponse([pb.Tensor("Y", request.inputs()[0].as_numpy())])
