"""Echo models for the KServe model server.

`blocking` sleeps on the event loop, `async` awaits, and `cold` (present only
when COLD_MODEL is set) is registered but not ready. Any model whose name
begins with `spare` can be loaded, and is like `async`.

v1: {"instances": [...], "delay": 0.5, "fail": "raise", "tag": "a"}
v2: input INPUT0 comes back as OUTPUT0, with a BYTES output REPLICA; `delay`
(seconds), `fail` ("raise", "invalid" or one of REFUSALS), `words` (for that error) and `tag` are
request parameters. Over gRPC, send a fractional delay as a string.
With `held`, `blocking` goes on for as long as the file LOAD_GATE exists.
"""

import asyncio
import os
import time

import grpc.aio
import kserve
import numpy as np
import uvicorn
from exec_log import REPLICA, execution, is_held
from fastapi import HTTPException
from grpc_interceptor.exceptions import ResourceExhausted
from kserve.errors import InvalidInput, ModelNotFound, ModelNotReady

REFUSALS = {
    "not ready": lambda name, is_grpc: ModelNotReady(name),
    "not found": lambda name, is_grpc: ModelNotFound(name),
    "busy": lambda name, is_grpc: ResourceExhausted("quota spent") if is_grpc else HTTPException(429, "quota spent"),
}


def plain(value):
    """Unwrap a gRPC InferParameter."""
    if not hasattr(value, "WhichOneof"):
        return value
    kind = value.WhichOneof("parameter_choice")
    if kind is None:  # KServe's schema has no double_param
        raise InvalidInput("send fractional parameters as strings")
    return getattr(value, kind)


def options(payload):
    given = payload if isinstance(payload, dict) else payload.parameters or {}
    return {key: plain(value) for key, value in given.items()}


def reply(name, payload, given):
    if given.get("fail") in REFUSALS:
        raise REFUSALS[given["fail"]](name, getattr(payload, "from_grpc", False))
    if given.get("fail") == "invalid":
        raise InvalidInput(given.get("words", "input rejected on request"))
    if given.get("fail"):
        raise RuntimeError(given.get("words", "failed on request"))
    if isinstance(payload, dict):
        return {"predictions": payload["instances"], "replica": REPLICA}
    source = payload.inputs[0]
    outputs = []
    for output_name, datatype, array in (
        ("OUTPUT0", source.datatype, source.as_numpy()),
        ("REPLICA", "BYTES", np.array([REPLICA], dtype=object)),
    ):
        output = kserve.InferOutput(output_name, list(array.shape), datatype)
        output.set_data_from_numpy(array, binary_data=payload.use_binary_outputs)
        outputs.append(output)
    return kserve.InferResponse(
        response_id=payload.id or "none",
        model_name=name,
        infer_outputs=outputs,
        use_binary_outputs=payload.use_binary_outputs,
        requested_outputs=payload.request_outputs,
    )


class Blocking(kserve.Model):
    def predict(self, payload, headers=None):
        given = options(payload)
        with execution(given.get("tag", "-")):
            time.sleep(float(given.get("delay", 0)))
            while given.get("held") and is_held():
                time.sleep(0.02)
            return reply(self.name, payload, given)


class Async(kserve.Model):
    async def explain(self, payload, headers=None):
        return {"explanations": payload["instances"], "authorization": headers.get("authorization")}

    async def predict(self, payload, headers=None):
        given = options(payload)
        with execution(given.get("tag", "-")):
            await asyncio.sleep(float(given.get("delay", 0)))
            return reply(self.name, payload, given)


class Repository(kserve.ModelRepository):
    def load(self, name):
        if name.startswith("spare"):
            model = Async(name)
            model.ready = True
            self.update(model)


def listen_on_loopback_only():
    """KServe has no bind-address option, so narrow its two listeners here."""
    make_config, make_server = uvicorn.Config, grpc.aio.server

    def config(*args, **kwargs):
        return make_config(*args, **{**kwargs, "host": "127.0.0.1"})

    def server(*args, **kwargs):
        made = make_server(*args, **kwargs)
        add = made.add_insecure_port
        made.add_insecure_port = lambda addr: add("127.0.0.1:" + addr.rsplit(":", 1)[1])
        return made

    uvicorn.Config, grpc.aio.server = config, server


if __name__ == "__main__":
    listen_on_loopback_only()
    while is_held():
        time.sleep(0.02)
    models = [Blocking("blocking"), Async("async")]
    for model in models:
        model.ready = True
    model_server = kserve.ModelServer(registered_models=Repository())
    if os.environ.get("COLD_MODEL"):
        model_server.register_model(Async("cold"))
    model_server.start(models)
