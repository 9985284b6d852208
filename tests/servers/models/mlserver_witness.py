"""An MLServer model whose output RECEIVED describes its inputs as MLServer presents them.

The parameter `view` chooses "arrays", "inputs" or "request" as the content types decode them, or "frame" or "base64".
"""

from exec_log import execution
from mlserver import MLModel
from mlserver.codecs import Base64Codec, NumpyCodec, PandasCodec, StringCodec
from mlserver.types import InferenceResponse
from witness import describe


class Witness(MLModel):
    async def predict(self, payload):
        with execution("-"):
            words = describe(self.view(payload, payload.parameters.view))
        return InferenceResponse(model_name=self.name, outputs=[StringCodec.encode_output("RECEIVED", [words])])

    def view(self, payload, name):
        if name in ("request", "frame"):
            return self.decode_request(payload, PandasCodec if name == "frame" else None)
        default = {"arrays": NumpyCodec, "base64": Base64Codec}.get(name)
        decoded = {each.name: self.decode(each, default) for each in payload.inputs}
        return {name: getattr(value, "root", value) for name, value in decoded.items()}
