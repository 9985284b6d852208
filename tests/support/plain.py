"""A client of the real servers' echo models that is nothing but grpcio or httpx: one address, and one try."""

import json

import grpc
import httpx

from resilient_infer._core.terms import CallSpec, Kind, Question
from resilient_infer._protocols import messages
from resilient_infer._protocols.http_status import error_text
from resilient_infer._protocols.native import PROTOCOLS
from resilient_infer._transport.base import Reply
from resilient_infer._transport.grpc_terms import GrpcMessage, failure
from resilient_infer._transport.http import BROKEN, NOT_CONNECTED, TIMED_OUT, HttpMessage
from resilient_infer._triton.core.terms import TritonSpec

from .waiting import PATIENCE

V2 = ["v2-grpc", "v2-http"]
KSERVE = [*V2, "kserve-v1"]
TORCHSERVE = ["torchserve-grpc", "torchserve-http"]


def request(protocol, model, version="", shape=(2,), **options):
    """`options` are those of the models, such as `delay`, `fail` and `tag`."""
    if protocol == "v2-grpc":
        message = messages.ModelInferRequest(model_name=model, model_version=version, raw_input_contents=[bytes(8)])
        message.inputs.add(name="INPUT0", datatype="FP32", shape=shape)
        for name, value in options.items():
            message.parameters[name].string_param = str(value)
        return GrpcMessage(messages.V2_SERVICE + "ModelInfer", message.SerializeToString())
    if protocol == "torchserve-grpc":
        data = {"data": json.dumps(options).encode()}
        message = messages.PredictionsRequest(model_name=model, model_version=version, input=data)
        return GrpcMessage(messages.TORCHSERVE_SERVICE + "Predictions", message.SerializeToString())
    if protocol == "v2-http":
        tensor = {"name": "INPUT0", "datatype": "FP32", "shape": shape, "data": [0, 0]}
        path = f"v2/models/{model}{version and f'/versions/{version}'}/infer"
        body = {"inputs": [tensor], "parameters": options}
    elif protocol == "kserve-v1":
        path, body = f"v1/models/{model}:predict", {"instances": [0], **options}
    else:
        path, body = f"predictions/{model}{version and f'/{version}'}", options
    return HttpMessage("POST", path, json.dumps(body).encode())


class Plain:
    def __init__(self, protocol, address, headers=None):
        self.name, self.protocol, self.headers = protocol, PROTOCOLS[protocol](), headers or {}
        if protocol.endswith("grpc"):
            self._wire = grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
        else:
            self._wire = httpx.Client(base_url=f"http://{address}", trust_env=False, verify=False)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._wire.close()

    def send(self, message, timeout=PATIENCE):
        if isinstance(message, GrpcMessage):
            try:
                return Reply("OK", self._wire.unary_unary(message.method)(message.body, timeout, self.headers.items()))
            except grpc.RpcError as error:
                return failure(error)
        headers = {"Content-Type": "application/json", "Connection": "close", **self.headers}
        try:
            got = self._wire.request(
                message.method, message.path, content=message.body, headers=headers, timeout=timeout
            )
        except httpx.TransportError as error:
            status = {httpx.ConnectError: NOT_CONNECTED, httpx.ReadTimeout: TIMED_OUT}.get(type(error), BROKEN)
            return Reply(status, message=str(error))
        status = "OK" if got.status_code == 200 else str(got.status_code)
        return Reply(status, got.content, headers=list(got.headers.items()))

    def call(self, model, timeout=PATIENCE, **options):
        """Raises for anything but an answer."""
        reply = self.send(request(self.name, model, **options), timeout)
        if reply.status != "OK":
            raise RuntimeError(f"{reply.status}: {error_text(reply)}")

    def verdict(self, model, message=None, sequence=None, **options):
        """What the protocol makes of the server's reply, which is kept in `reply`."""
        message = message or request(self.name, model, **options)
        self.reply = self.send(message)
        spec = TritonSpec(Kind.INFER, model, size=len(message.body), sequence=sequence)
        return self.protocol.classify(spec, message, self.reply)

    def check(self, model=""):
        message = self.protocol.question(Question.MODEL_READY if model else Question.SERVER_READY, model)
        return self.protocol.classify(CallSpec(Kind.CHECK, model), message, self.send(message))

    def probe(self, model=None, timeout=PATIENCE):
        return self.protocol.probe(lambda message: self.send(message, timeout), model and (model, ""), True)
