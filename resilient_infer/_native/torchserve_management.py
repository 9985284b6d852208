"""The native client's methods on TorchServe's management port."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from .._codec.errors import Malformed
from .._protocols.paths import versioned_path
from .._protocols.torchserve_management import ALL_MODELS, registered
from .._transport.base import Reply
from .._transport.http_terms import HttpMessage
from .codec import Ask, Codec, Encoded, checked_query, with_query
from .repository import HttpChange, changed, names_in

_WAIT = {"synchronous": True}  # by default some calls return before the workers have started


class TorchServeManagementCodec(Codec):
    def predict(self, ask: Ask) -> NoReturn:
        self.lacks("inference", "use another client, with 'torchserve-http' on port 8080")

    infer = explain = stream = predict

    def metadata(self, model: str, version: str) -> Encoded[dict[str, Any]]:
        if not model:
            self.lacks("metadata of the server", "name a model")
        if version == "all":
            raise ValueError("metadata describes one version; name it, or leave it out for the default one")
        return Encoded(HttpMessage("GET", versioned_path("models", model, version)), _description)

    model_config = metadata

    def list_models(self) -> Encoded[list[str]]:
        return Encoded(ALL_MODELS, partial(names_in, registered))

    def load_model(self, model: str, parameters: Mapping[str, Any]) -> Encoded[None]:
        if "model_name" in parameters:
            raise ValueError("the client sets the parameter 'model_name' itself, to the name that you give it")
        # TorchServe's own default is no worker, and such a model refuses every call.
        query = {"url": f"{model}.mar", "initial_workers": 1, **_WAIT, **checked_query(parameters), "model_name": model}
        return Encoded(HttpChange("POST", with_query("models", query), b"", model, ("409",)), changed)

    def unload_model(self, model: str, version: str) -> Encoded[None]:
        return Encoded(HttpChange("DELETE", versioned_path("models", model, version), None, model, ("404",)), changed)

    def scale_workers(self, model: str, version: str, least: int, most: int) -> Encoded[None]:
        query = {"min_worker": least, "max_worker": most, **_WAIT}
        return Encoded(HttpMessage("PUT", with_query(versioned_path("models", model, version), query), b""), changed)


def _description(reply: Reply) -> dict[str, Any]:
    try:
        [described] = json.loads(reply.body)
    except (ValueError, TypeError, RecursionError):
        described = None
    if not isinstance(described, dict):
        raise Malformed("it does not describe a model")
    return described
