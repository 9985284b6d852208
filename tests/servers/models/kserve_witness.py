"""KServe with the echo models and `witness`, whose output RECEIVED describes its inputs as KServe presents them.

The parameter `view` chooses "arrays", "lists", "parameters", or "decoded" as by KServe's own runtimes.
"""

import kserve
from exec_log import execution
from kserve.utils.utils import get_predict_input
from kserve_echo import Async, Blocking, listen_on_loopback_only, options
from witness import describe

VIEWS = {
    "arrays": lambda request: {each.name: each.as_numpy() for each in request.inputs},
    "lists": lambda request: {each.name: each.data for each in request.inputs},
    "parameters": lambda request: {each.name: sorted((each.parameters or {}).items()) for each in request.inputs},
    "decoded": get_predict_input,
}


class Witness(kserve.Model):
    def predict(self, payload, headers=None):
        with execution("-"):
            words = describe(VIEWS[options(payload)["view"]](payload))
        output = kserve.InferOutput("RECEIVED", [1], "BYTES", [words])
        return kserve.InferResponse("none", self.name, [output], use_binary_outputs=payload.use_binary_outputs)


if __name__ == "__main__":
    listen_on_loopback_only()
    models = [Witness("witness"), Blocking("blocking"), Async("async")]
    for model in models:
        model.ready = True
    kserve.ModelServer().start(models)
