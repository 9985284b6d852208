"""The gRPC messages of the V2 protocol and of TorchServe.

They live in a pool of their own, since tritonclient, KServe and MLServer each claim the same names in the default
one. They are built at import, since generated code suits only some releases of protobuf.
"""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

V2_SERVICE = "/inference.GRPCInferenceService/"
TORCHSERVE_SERVICE = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/"

_PACKAGE = "resilient_infer"
_Field = descriptor_pb2.FieldDescriptorProto
_pool = descriptor_pool.DescriptorPool()


def _message(name: str, /, **fields: str) -> Any:
    """Fields are numbered from 1. Each is a type, after "repeated", "oneof GROUP", or "map" if keyed by strings.

    One that ends in "= NUMBER" has that number.
    """
    file = descriptor_pb2.FileDescriptorProto(name=f"{name}.proto", package=_PACKAGE, syntax="proto3")
    message = file.message_type.add(name=name)
    groups: list[str] = []

    def add(owner: descriptor_pb2.DescriptorProto, field_name: str, kind: str) -> _Field:
        field = owner.field.add(name=field_name, number=len(owner.field) + 1, label=_Field.LABEL_OPTIONAL)
        if kind.islower():
            field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
            return field
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".{_PACKAGE}.{kind}"
        if "." not in kind and f"{kind}.proto" not in file.dependency:
            file.dependency.append(f"{kind}.proto")
        return field

    for field_name, declaration in fields.items():
        declaration, _, number = declaration.partition(" = ")
        *modifiers, kind = declaration.split()
        if modifiers == ["map"]:
            entry = message.nested_type.add(name=f"{field_name.title()}Entry")
            entry.options.map_entry = True
            add(entry, "key", "string")
            add(entry, "value", kind)
            kind = f"{name}.{entry.name}"
        field = add(message, field_name, kind)
        field.number = int(number or field.number)
        if modifiers[:1] == ["oneof"]:
            if modifiers[1] not in groups:
                groups.append(message.oneof_decl.add(name=modifiers[1]).name)
            field.oneof_index = groups.index(modifiers[1])
        elif modifiers:
            field.label = _Field.LABEL_REPEATED
    _pool.AddSerializedFile(file.SerializeToString())
    descriptor = _pool.FindMessageTypeByName(f"{_PACKAGE}.{name}")
    factory: Any = message_factory
    if hasattr(factory, "GetMessageClass"):
        return factory.GetMessageClass(descriptor)
    return factory.MessageFactory(_pool).GetPrototype(descriptor)  # protobuf 4.21


def as_document(message: Any) -> dict[str, Any]:
    """As the same reply is over HTTP. Unlike protobuf's own conversion, this keeps 64-bit numbers as numbers."""
    fields = (each for each in message.DESCRIPTOR.fields if not each.has_presence or message.HasField(each.name))
    return {each.name: _value(each, getattr(message, each.name)) for each in fields}


def _value(field: Any, value: Any) -> Any:
    if isinstance(value, str | bytes | int | float):
        named = field.enum_type and field.enum_type.values_by_number.get(value)
        return named.name if named else value
    if hasattr(value, "DESCRIPTOR"):
        return as_document(value)
    if hasattr(value, "items"):
        return {str(key): _value(field.message_type.fields_by_name["value"], each) for key, each in value.items()}
    return [_value(field, each) for each in value]


# The requests of ServerLive, ServerReady, ServerMetadata and Ping are empty.
ServerLiveResponse = _message("ServerLiveResponse", live="bool")
ServerReadyResponse = _message("ServerReadyResponse", ready="bool")
ModelReadyRequest = _message("ModelReadyRequest", name="string", version="string")
ModelReadyResponse = _message("ModelReadyResponse", ready="bool")
ServerMetadataResponse = _message(
    "ServerMetadataResponse", name="string", version="string", extensions="repeated string"
)
ModelMetadataRequest = _message("ModelMetadataRequest", name="string", version="string")
ModelConfigRequest = _message("ModelConfigRequest", name="string", version="string")
TransactionPolicy = _message("TransactionPolicy", decoupled="bool")
ConfigExcerpt = _message(
    "ConfigExcerpt", name="string", max_batch_size="int32 = 4", model_transaction_policy="TransactionPolicy = 19"
)
ConfigExcerptResponse = _message("ConfigExcerptResponse", config="ConfigExcerpt")
ModelIndex = _message("ModelIndex", name="string", version="string", state="string", reason="string")
RepositoryIndexResponse = _message("RepositoryIndexResponse", models="repeated ModelIndex")
InferParameter = _message(
    "InferParameter",
    bool_param="oneof parameter_choice bool",
    int64_param="oneof parameter_choice int64",
    string_param="oneof parameter_choice string",
    double_param="oneof parameter_choice double",  # KServe and MLServer have neither this nor the next
    uint64_param="oneof parameter_choice uint64",
)
UnparsedConfigResponse = _message("UnparsedConfigResponse", config="bytes")
# To load or unload. Its parameters are like an inference's as far as those hold a bool, an integer or a string.
RepositoryModelRequest = _message(
    "RepositoryModelRequest", repository_name="string", model_name="string", parameters="map InferParameter"
)
# The next two messages have one field more than Triton's, at the end.
TensorDescription = _message(
    "TensorDescription", name="string", datatype="string", shape="repeated int64", parameters="map InferParameter"
)
ModelDescription = _message(
    "ModelDescription",
    name="string",
    versions="repeated string",
    platform="string",
    inputs="repeated TensorDescription",
    outputs="repeated TensorDescription",
    extras="map bytes",  # the protocol has strings here, as `properties`, and MLServer has its `parameters`
)
InferTensorContents = _message(
    "InferTensorContents",
    bool_contents="repeated bool",
    int_contents="repeated int32",
    int64_contents="repeated int64",
    uint_contents="repeated uint32",
    uint64_contents="repeated uint64",
    fp32_contents="repeated float",
    fp64_contents="repeated double",
    bytes_contents="repeated bytes",
)
InferTensor = _message(  # inputs and outputs have the same fields
    "InferTensor",
    name="string",
    datatype="string",
    shape="repeated int64",
    parameters="map InferParameter",
    contents="InferTensorContents",
)
InferRequestedOutput = _message("InferRequestedOutput", name="string", parameters="map InferParameter")
ModelInferRequest = _message(
    "ModelInferRequest",
    model_name="string",
    model_version="string",
    id="string",
    parameters="map InferParameter",
    inputs="repeated InferTensor",
    outputs="repeated InferRequestedOutput",
    raw_input_contents="repeated bytes",
)
ModelInferResponse = _message(
    "ModelInferResponse",
    model_name="string",
    model_version="string",
    id="string",
    parameters="map InferParameter",
    outputs="repeated InferTensor",
    raw_output_contents="repeated bytes",
)
ModelStreamInferResponse = _message(
    "ModelStreamInferResponse", error_message="string", infer_response="ModelInferResponse"
)

PredictionsRequest = _message(
    "PredictionsRequest",
    model_name="string",
    model_version="string",
    input="map bytes",
    sequence_id="oneof sequence string",
)
Status = _message("Status", code="int32", message="string")
PredictionResponse = _message(
    "PredictionResponse", prediction="bytes", sequence_id="oneof sequence string", status="Status"
)
TorchServeHealthResponse = _message("TorchServeHealthResponse", health="string")
