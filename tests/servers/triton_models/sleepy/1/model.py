"""Sleeps for DELAY_MS, then echoes DATA as OUT. Stops early when cancelled.

A negative DELAY_MS raises, to stand in for a bug in a model. With the request parameter `stall_ms`,
2% of executions take that much longer.

Environment:
  REPLICA_NAME   returned as the output REPLICA
  SLEEPY_LOG     file that gets one "<started|stalled|finished|cancelled> <request id>" line per event
  SLEEPY_LOAD_S  seconds that loading takes
  SLEEPY_GATE    file; loading goes on for as long as it exists
  SLEEPY_BROKEN  file; while it exists, every request is rejected at once as invalid
"""

import json
import os
import random
import time

import numpy as np
import triton_python_backend_utils as pb

STEP_S = 0.005
STALL_SHARE = 0.02


def log(event, request):
    path = os.environ.get("SLEEPY_LOG")
    if path:
        with open(path, "a") as file:
            file.write(f"{event} {request.request_id()}\n")


class TritonPythonModel:
    def initialize(self, args):
        time.sleep(float(os.environ.get("SLEEPY_LOAD_S", "0")))
        while os.path.exists(os.environ.get("SLEEPY_GATE", "")):
            time.sleep(STEP_S)
        self.random = random.Random(os.environ.get("REPLICA_NAME", "") + args["model_instance_name"])
        self.replica = np.array([os.environ.get("REPLICA_NAME", "").encode()], dtype=object)

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        log("started", request)
        if os.path.exists(os.environ.get("SLEEPY_BROKEN", "")):
            return pb.InferenceResponse(error=pb.TritonError("the vocabulary is missing", pb.TritonError.INVALID_ARG))
        delay_ms = float(pb.get_input_tensor_by_name(request, "DELAY_MS").as_numpy()[0])
        if delay_ms < 0:
            raise ValueError("negative delay")
        stall_ms = json.loads(request.parameters()).get("stall_ms")
        if stall_ms and self.random.random() < STALL_SHARE:
            log("stalled", request)
            delay_ms += stall_ms
        end = time.monotonic() + delay_ms / 1000
        while (left := end - time.monotonic()) > 0:
            if request.is_cancelled():
                log("cancelled", request)
                return pb.InferenceResponse(error=pb.TritonError("cancelled", pb.TritonError.CANCELLED))
            time.sleep(min(left, STEP_S))
        data = pb.get_input_tensor_by_name(request, "DATA").as_numpy()
        log("finished", request)
        return pb.InferenceResponse([pb.Tensor("OUT", data), pb.Tensor("REPLICA", self.replica)])
