"""What to tell a caller whose request was rejected, where the server's own words do not lead to the fix."""

from __future__ import annotations

import re

from .._codec.tensors import DTYPES
from .._protocols.http_status import server_words
from .._transport.base import Reply
from .._transport.grpc import GrpcMessage
from .._transport.http_terms import HttpMessage

_WRONG_DATATYPE = re.compile(r"input '(?P<name>.*)' data-type is '(?P<given>\w+)', but .* expects '(?P<wanted>\w+)'")
_HTTP_PROTOCOLS = (
    "Triton, KServe and MLServer take 'v2-http', KServe also 'kserve-v1', and TorchServe 'torchserve-http' or, on "
    "port 8081, 'torchserve-management'"
)
_GRPC_PROTOCOLS = "Triton, KServe and MLServer take 'v2-grpc', and TorchServe 'torchserve-grpc'"
# Methods that only some servers of the V2 protocol have, by the end of their paths.
_OF_SOME_SERVERS = {
    ("/ModelConfig", "/config"): "Only Triton has model_config; try metadata",
    ("/RepositoryIndex",): "KServe lists its models only over 'v2-http' and 'kserve-v1'",
    ("/ModelStreamInfer", "/generate_stream", "/generate"): "Only Triton has this method; try infer",
}


def advise(protocol: str, base_path: str, message: object, reply: Reply) -> str:
    """For a reply that says nothing of a missing model."""
    if isinstance(message, HttpMessage):
        path = f"{base_path}/{message.path.partition('?')[0]}"  # a query may hold a secret
        if reply.status == "405" and protocol == "torchserve-management" and message.method in ("POST", "DELETE"):
            return "TorchServe registers and unregisters models only if it is started with --enable-model-api"
        if reply.status in ("404", "405") and not (server_words(reply) or "").startswith("Model "):
            if base_path.endswith(("/v1", "/v2", "/models", "/predictions")):
                return f"The request was {message.method} {path}. The client adds the route, so end the address sooner"
            return f"The request was {message.method} {path}, with protocol={protocol!r}. {_why(path, _HTTP_PROTOCOLS)}"
    elif isinstance(message, GrpcMessage) and reply.status == "UNIMPLEMENTED":
        return f"The method was {message.method}, with protocol={protocol!r}. {_why(message.method, _GRPC_PROTOCOLS)}"
    return ""


def _why(path: str, usual: str) -> str:
    return next((words for endings, words in _OF_SOME_SERVERS.items() if path.endswith(endings)), usual)


def on_words(words: str) -> str:
    if "WRONG_VERSION_NUMBER" in words:
        return "That port does not use TLS; write http:// in the address, and leave tls= out"
    if (found := _WRONG_DATATYPE.search(words)) is None or (dtype := DTYPES.get(found["wanted"])) is None:
        return ""
    of_python = {"FP64": ", and Python's floats are FP64", "INT64": ", and Python's integers are INT64"}
    return (
        f"Inputs are never cast{of_python.get(found['given'], '')}. "
        f"Give {found['name']!r} as numpy.asarray(values, dtype=numpy.{dtype.name})"
    )
