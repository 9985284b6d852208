"""Listing, loading and unloading models in the V2 protocol's repository extension, and Triton's configurations."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from urllib.parse import quote

from .._codec.errors import Malformed
from .._core.terms import Question
from .._protocols import messages
from .._protocols.base import Change, replies_in
from .._protocols.kserve_v1 import KServeV1
from .._protocols.messages import V2_SERVICE
from .._protocols.paths import model_path
from .._protocols.triton_streams import config_request
from .._protocols.v2 import KSERVE_MODELS, SERVER_OVER_GRPC, SERVER_OVER_HTTP, V2Grpc, V2Http, named_by_kserve
from .._transport.base import Reply
from .._transport.grpc import GrpcMessage
from .._transport.http_terms import HttpMessage
from . import triton_config, v2_grpc_messages
from .codec import JSON, Codec, Encoded, json_object, no_web_page, to_json
from .dialects import Choice, Dialect, Step

_GRPC, _HTTP = V2Grpc(), V2Http()
_NOT_LOADED = ("404", "NOT_FOUND")  # KServe and MLServer refuse to unload such a model, and Triton does not


def names_in(read: Callable[[Reply], list[str] | None], reply: Reply) -> list[str]:
    """Of all the replicas that were asked."""
    lists = [read(each) for each in replies_in(reply)]
    if None in lists:
        raise Malformed("it is not a list of models")
    return sorted({name for each in lists for name in each or ()})


def changed(reply: Reply) -> None:
    for each in replies_in(reply):
        no_web_page(each)


class HttpChange(HttpMessage, Change):
    def __init__(self, method: str, path: str, body: bytes | None, model: str, needless: tuple[str, ...]) -> None:
        super().__init__(method, path, body)
        self.model, self.needless = model, needless


class GrpcRepository(Codec):
    def list_models(self) -> Encoded[list[str]]:
        return Encoded(_GRPC.index_request, partial(names_in, _GRPC.loaded_in))

    def load_model(self, model: str, parameters: Mapping[str, Any]) -> Encoded[None]:
        return Encoded(_GrpcChange("RepositoryModelLoad", model, _with_config_as_text(parameters), ()), changed)

    def unload_model(self, model: str, version: str) -> Encoded[None]:
        _refuse_version(self, version)
        return Encoded(_GrpcChange("RepositoryModelUnload", model, {}, _NOT_LOADED), changed)

    def model_config(self, model: str, version: str) -> Encoded[dict[str, Any]]:
        return Encoded(config_request(model, version), triton_config.decode)


class HttpRepository(Codec):
    def list_models(self) -> Encoded[list[str]]:
        return Encoded(_Listing(), partial(names_in, _HTTP.loaded_in))

    def load_model(self, model: str, parameters: Mapping[str, Any]) -> Encoded[None]:
        body = to_json({"parameters": _with_config_as_text(parameters)} if parameters else {})
        return Encoded(HttpMessage("POST", f"v2/repository/models/{quote(model)}/load", body), changed, JSON)

    def unload_model(self, model: str, version: str) -> Encoded[None]:
        _refuse_version(self, version)
        path = f"v2/repository/models/{quote(model)}/unload"
        return Encoded(HttpChange("POST", path, b"{}", model, _NOT_LOADED), changed, JSON)

    def model_config(self, model: str, version: str) -> Encoded[dict[str, Any]]:
        return Encoded(HttpMessage("GET", model_path(model, version, "config")), lambda reply: json_object(reply.body))


class KServeV1Repository(HttpRepository):
    """KServe loads and unloads by V2's routes, which it has on the same port."""

    def list_models(self) -> Encoded[list[str]]:
        return Encoded(KServeV1().question(Question.INDEX, ""), partial(names_in, named_by_kserve))

    def model_config(self, model: str, version: str) -> Encoded[dict[str, Any]]:
        return Codec.model_config(self, model, version)


class _Listing(HttpMessage, Choice):
    question = SERVER_OVER_HTTP

    def __init__(self) -> None:
        index = _HTTP.index_request
        super().__init__(index.method, index.path, index.body)

    def describe_server(self, reply: Reply) -> dict[str, Any]:
        return json_object(reply.body)

    def encoded_for(self, dialect: Dialect) -> Step:
        return Step(KSERVE_MODELS) if dialect.has_own_repository else Step(self, JSON)


class _GrpcChange(GrpcMessage, Choice, Change):
    question = SERVER_OVER_GRPC

    def __init__(self, method: str, model: str, parameters: Mapping[str, Any], needless: tuple[str, ...]) -> None:
        request = messages.RepositoryModelRequest(model_name=model)
        if unfit := v2_grpc_messages.set_parameters(request, parameters):
            raise TypeError(f"the parameter {unfit[0]!r} must be a bool, an integer or a string")
        super().__init__(V2_SERVICE + method, request.SerializeToString())
        self.model, self.needless = model, needless

    def describe_server(self, reply: Reply) -> dict[str, Any]:
        return v2_grpc_messages.server_metadata(reply)

    def encoded_for(self, dialect: Dialect) -> Step:
        if dialect.has_own_repository:  # and it reports an internal error even when it has made the change
            raise NotImplementedError("KServe cannot load or unload a model over gRPC; use 'v2-http' or 'kserve-v1'")
        return Step(self)


def _with_config_as_text(parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    """Triton wants JSON in a string, and `model_config` gives a dict."""
    config = parameters.get("config")
    return {**parameters, "config": to_json(config).decode()} if isinstance(config, Mapping) else parameters


def _refuse_version(codec: Codec, version: str) -> None:
    if version:
        codec.lacks("way to unload one version", "leave version= out to unload them all")
