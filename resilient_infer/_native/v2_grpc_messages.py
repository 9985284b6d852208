"""What the messages of the V2 protocol over gRPC hold besides tensors: parameters and metadata."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from google.protobuf.message import DecodeError

from .._codec.errors import Malformed
from .._protocols import messages
from .._protocols.messages import V2_SERVICE
from .._transport.base import Reply
from .._transport.grpc import GrpcMessage

_LATER_FIELDS = ("double_param", "uint64_param")
_PARAMETER_TAGS = (b"\x08", b"\x10", b"\x1a")  # how an InferParameter begins, and no text does


def parse(kind: Any, body: bytes) -> Any:
    try:
        return kind.FromString(body)
    except DecodeError:
        raise Malformed(f"it is not a {kind.DESCRIPTOR.name}") from None


def set_parameters(target: Any, parameters: Mapping[str, Any]) -> list[str]:
    """Returns the names of the parameters whose types KServe and MLServer cannot read."""
    exotic = []
    for name, value in parameters.items():
        field = _parameter_field(name, value)
        setattr(target.parameters[name], field, value)
        if field in _LATER_FIELDS:
            exotic.append(name)
    return exotic


def _parameter_field(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return "bool_param"
    if isinstance(value, int):
        if not -(1 << 63) <= value < 1 << 64:
            raise ValueError(f"the parameter {name!r} does not fit in 64 bits")
        return "int64_param" if value < 1 << 63 else "uint64_param"
    if isinstance(value, float | str):
        return "double_param" if isinstance(value, float) else "string_param"
    raise TypeError(f"over gRPC the parameter {name!r} must be a bool, int, float or str, not {value!r}")


def server_metadata(reply: Reply) -> dict[str, Any]:
    return messages.as_document(parse(messages.ServerMetadataResponse, reply.body))


def model_metadata_request(model: str, version: str) -> GrpcMessage:
    request = messages.ModelMetadataRequest(name=model, version=version)
    return GrpcMessage(V2_SERVICE + "ModelMetadata", request.SerializeToString())


def model_metadata(reply: Reply) -> dict[str, Any]:
    model = parse(messages.ModelDescription, reply.body)
    parameters, properties = {}, {}
    for name, value in model.extras.items():
        if value.startswith(_PARAMETER_TAGS):
            parameters[name] = parse(messages.InferParameter, value)
        else:
            properties[name] = value.decode(errors="replace")
    return {
        "name": model.name,
        "versions": list(model.versions),
        "platform": model.platform,
        "inputs": list(map(_described, model.inputs)),
        "outputs": list(map(_described, model.outputs)),
        **_parameters(parameters),
        **({"properties": properties} if properties else {}),
    }


def _described(tensor: Any) -> dict[str, Any]:
    described = {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
    return described | _parameters(tensor.parameters)


def _parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON has them, where the key is left out if there are none."""
    values = parameter_values(parameters)
    return {"parameters": values} if values else {}


def parameter_values(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, each in parameters.items() for _, value in each.ListFields()}
