"""Not decoupled. Echoes X as Y, and sends the final flag on its own afterwards. It notes both ends in SLEEPY_LOG.

Triton 2.51 can crash if, between the two, it writes the response to an earlier request of the same stream.
"""

import os
import uuid

import triton_python_backend_utils as pb


def note(event):
    with open(os.environ["SLEEPY_LOG"], "a") as log:
        log.write(f"{event} {uuid.uuid4()}\n")


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            note("started")
            sender = request.get_response_sender()
            sender.send(pb.InferenceResponse([pb.Tensor("Y", request.inputs()[0].as_numpy())]))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
            note("finished")
