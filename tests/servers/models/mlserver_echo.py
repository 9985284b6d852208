"""Echo models for MLServer, with the same v2 interface as kserve_echo.py."""

import asyncio
import time

from exec_log import REPLICA, execution, is_held
from mlserver import MLModel
from mlserver.codecs import NumpyCodec, StringCodec
from mlserver.errors import InferenceError, MLServerError, ModelNotFound, ModelNotReady
from mlserver.types import InferenceResponse, ResponseOutput

REFUSALS = {"not ready": ModelNotReady, "not found": ModelNotFound, "busy": lambda name: MLServerError("quota", 429)}


def echo(tensor):
    if tensor.datatype == "BYTES":  # NumpyCodec would take them for one buffer
        return ResponseOutput(name="OUTPUT0", datatype="BYTES", shape=tensor.shape, data=list(tensor.data))
    return NumpyCodec.encode_output("OUTPUT0", NumpyCodec.decode_input(tensor))


class Async(MLModel):
    async def load(self):
        while is_held():
            await asyncio.sleep(0.02)
        return True

    async def wait(self, seconds):
        await asyncio.sleep(seconds)

    async def predict(self, payload):
        given = payload.parameters.model_dump() if payload.parameters else {}
        with execution(given.get("tag", "-")):
            await self.wait(float(given.get("delay", 0)))
            if given.get("fail") in REFUSALS:
                raise REFUSALS[given["fail"]](self.name)
            if given.get("fail") == "invalid":
                raise InferenceError(given.get("words", "input rejected on request"))
            if given.get("fail"):
                raise RuntimeError(given.get("words", "failed on request"))
            return InferenceResponse(
                model_name=self.name,
                outputs=[
                    echo(payload.inputs[0]),
                    StringCodec.encode_output("REPLICA", [REPLICA]),
                ],
            )


class Blocking(Async):
    async def wait(self, seconds):
        time.sleep(seconds)
