"""What the gRPC drop-ins add to the V2 protocol: how each of Triton's methods is routed."""

from __future__ import annotations

from typing import Any

from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from .._core.terms import CallSpec, Kind, Verdict
from .._transport.base import Reply
from .._triton.core.terms import Operation, SequenceStep, TritonSpec
from .messages import V2_SERVICE, as_document
from .triton import SEQUENCE_MARK, SHARED_MEMORY_MARK
from .triton_merge import Merging
from .v2 import V2Grpc

_messages: Any = service_pb2
_RESPONSES = {"index": "RepositoryIndexResponse", "statistics": "ModelStatisticsResponse"}


def describe(method: str, request: Any, size: int) -> CallSpec:
    name = method.removeprefix(V2_SERVICE)
    if name == "ModelInfer":
        return describe_inference(Kind.INFER, request, size)
    if name in ("ServerLive", "ServerReady"):
        return CallSpec(Kind.CHECK)
    if name in ("ModelReady", "ModelMetadata", "ModelConfig"):
        return CallSpec(Kind.CHECK if name == "ModelReady" else Kind.QUERY, request.name, request.version)
    if name in ("RepositoryIndex", "ModelStatistics"):
        return TritonSpec(
            Kind.QUERY, operation=Operation.MERGE, subject="index" if name == "RepositoryIndex" else "statistics"
        )
    if name in ("RepositoryModelLoad", "RepositoryModelUnload"):
        operation = Operation.LOAD if name == "RepositoryModelLoad" else Operation.UNLOAD
        return TritonSpec(Kind.CONTROL, operation=operation, subject=request.model_name)
    if name in ("TraceSetting", "LogSettings") and request.settings:
        subject = f"trace/{request.model_name}" if name == "TraceSetting" else "log"
        return TritonSpec(Kind.CONTROL, operation=Operation.SETTINGS, subject=subject)
    if name in ("TraceSetting", "LogSettings", "ServerMetadata"):
        return CallSpec(Kind.QUERY)
    memory, _, action = name.partition("SharedMemory")
    if action in ("Register", "Unregister"):
        return TritonSpec(Kind.CONTROL, operation=Operation[action.upper()], subject=f"{memory.lower()}/{request.name}")
    return TritonSpec(Kind.QUERY if action == "Status" else Kind.CONTROL, uses_shared_memory=True)


def parse_request(encoded: bytes) -> Any:
    return _messages.ModelInferRequest.FromString(encoded)


def describe_encoded(model: str, version: str, head: bytes, size: int) -> CallSpec:
    """`head` is the request without its raw contents. Searching that is far quicker than walking the message."""
    if SEQUENCE_MARK in head or SHARED_MEMORY_MARK in head:
        return describe_inference(Kind.INFER, parse_request(head), size)
    return CallSpec(Kind.INFER, model, version, size)


def describe_inference(kind: Kind, request: Any, size: int) -> TritonSpec:
    spec = TritonSpec(kind, request.model_name, request.model_version, size)
    parameters = request.parameters
    if "sequence_id" in parameters:
        given = parameters["sequence_id"]
        sequence_id = given.string_param or given.int64_param or given.uint64_param
        if sequence_id:
            start, end = (
                flag in parameters and parameters[flag].bool_param for flag in ("sequence_start", "sequence_end")
            )
            spec.sequence = SequenceStep(sequence_id, start, end)
    for tensors in (request.inputs, request.outputs):
        for tensor in tensors:
            if "shared_memory_region" in tensor.parameters:
                spec.uses_shared_memory = True
    return spec


class TritonGrpc(Merging, V2Grpc):
    on_other_wire = "the client of resilient_infer.http"

    def _means_no(self, reply: Reply, verdict: Verdict) -> bool:
        return False  # stock raises for any status but OK

    def _read(self, what: str, reply: Reply) -> Any:
        try:
            data = as_document(getattr(_messages, _RESPONSES[what]).FromString(reply.body))
        except DecodeError as error:
            raise ValueError(error) from None
        return data["models"] if what == "index" else data

    def _write(self, what: str, data: Any) -> bytes:
        message = ParseDict({"models": data} if what == "index" else data, getattr(_messages, _RESPONSES[what])())
        body: bytes = message.SerializeToString()
        return body
