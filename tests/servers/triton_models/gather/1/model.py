"""Decoupled: answers no request until it has X[0] of them, and then each with its X[1]."""

import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        self.held = []

    def execute(self, requests):
        for request in requests:
            x = request.inputs()[0].as_numpy()
            self.held.append((request.get_response_sender(), x[1:2].copy()))
            if len(self.held) == x[0]:
                for sender, y in self.held:
                    response = pb.InferenceResponse([pb.Tensor("Y", y)])
                    sender.send(response, flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
                self.held.clear()
