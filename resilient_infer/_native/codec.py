"""What each protocol makes of a method's arguments, and of the reply."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Generic, NoReturn, TypeVar

import httpx
import numpy as np

from .._codec.errors import Malformed
from .._codec.tensors import Tensor
from .._runtime.body import Reader
from .._transport.base import Headers, Reply
from .._transport.http_terms import is_web_page
from .._triton.core.terms import SequenceStep
from . import files
from .content_types import CONTENT_TYPE, PANDAS
from .inputs import is_frame, to_tensors
from .outputs import Outputs
from .prediction import Prediction

T = TypeVar("T")

JSON = (("content-type", "application/json"),)
_ON_TORCHSERVE = "a client with 'torchserve-management' on TorchServe's port 8081"


@dataclass(slots=True)
class Ask:
    """The arguments of an inference, once checked."""

    model: str
    version: str
    payload: Any = field(repr=False)
    sequence: SequenceStep | None = None
    outputs: tuple[str, ...] = ()
    parameters: Mapping[str, Any] = field(default_factory=dict)
    input_parameters: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    request_id: str = ""
    query: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def v2_inputs(self) -> list[Tensor]:
        inputs = to_tensors(self.payload)
        for name in self.input_parameters:
            if name not in self.payload:
                raise ValueError(f"input_parameters names {name!r}, which is not among the inputs")
        return inputs

    def v2_parameters(self) -> dict[str, Any]:
        step = self.sequence
        flags = {"sequence_id": step.id, "sequence_start": step.start, "sequence_end": step.end} if step else {}
        implied = {CONTENT_TYPE: PANDAS} if is_frame(self.payload) else {}
        return {**implied, **self.parameters, **flags}


@dataclass(slots=True)
class Encoded(Generic[T]):
    message: Any
    decode: Callable[[Any], T]  # of the winning `Reply`, or of each item of a stream; raises `Malformed`
    headers: Headers = ()  # defaults, which the caller's own headers override
    new_reader: Callable[[], Reader] | None = None  # for a stream


class Codec:
    """A protocol overrides the methods that it has."""

    has_infer = False

    def __init__(self, name: str, base_path: str = "", pasted: str = "") -> None:
        """`pasted` was taken off the address as one model's route. For any other model it is a prefix."""
        self.name, self.base_path, self.pasted = name, base_path, pasted

    def infer(self, ask: Ask) -> Encoded[Outputs]:
        self.lacks("infer", "use predict")

    def predict(self, ask: Ask) -> Encoded[Prediction]:
        self.lacks("predict", "use infer, or pass protocol='kserve-v1' for KServe's V1 routes or 'torchserve-http'")

    def explain(self, ask: Ask) -> Encoded[Prediction]:
        self.lacks("explain", "only 'kserve-v1' and 'torchserve-http' have")

    def stream(self, ask: Ask) -> Encoded[Any]:
        self.lacks("stream", "use predict")

    def sequence_id(self, given: int | str) -> int | str:
        """The id as the server will read it, so that ids which are one sequence there go to one replica."""
        return given

    def check_readiness(self, model: str) -> None:
        """Raises if the protocol cannot say whether this model, or with no name the server, is ready."""

    def metadata(self, model: str, version: str) -> Encoded[dict[str, Any]]:
        self.lacks("metadata", f"use 'v2-grpc' or 'v2-http', or {_ON_TORCHSERVE}")

    def model_config(self, model: str, version: str) -> Encoded[dict[str, Any]]:
        self.lacks("model_config", f"use 'v2-grpc' or 'v2-http' on Triton, or {_ON_TORCHSERVE}")

    # Only TorchServe's inference protocols lack the next three.

    def list_models(self) -> Encoded[list[str]]:
        self.lacks("list_models", f"use {_ON_TORCHSERVE}")

    def load_model(self, model: str, parameters: Mapping[str, Any]) -> Encoded[None]:
        self.lacks("load_model", f"use {_ON_TORCHSERVE}")

    def unload_model(self, model: str, version: str) -> Encoded[None]:
        self.lacks("unload_model", f"use {_ON_TORCHSERVE}")

    def scale_workers(self, model: str, version: str, least: int, most: int) -> Encoded[None]:
        self.lacks("scale_workers", f"use {_ON_TORCHSERVE}")

    def lacks(self, what: str, advice: str) -> NoReturn:
        raise NotImplementedError(f"the protocol {self.name!r} has no {what}; {advice}")

    def refuse_tensor_options(self, ask: Ask, method: str = "a stream") -> None:
        if ask.outputs or ask.parameters or ask.input_parameters:
            self.lacks(f"outputs=, parameters= or input_parameters= for {method}", "put them in the payload")


def to_bytes(payload: Any) -> bytes:
    """Bytes, text and a file's content as they are, and anything else as JSON."""
    if files.is_file(payload):
        payload = files.read(payload)
    if isinstance(payload, bytes | bytearray | memoryview):
        return bytes(payload)
    return payload.encode() if isinstance(payload, str) else to_json(payload)


def checked_query(given: object) -> dict[str, list[Any]]:
    """As in requests, a name whose value is None is left out."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"query_params must map names to values, not be this {type(given).__name__}")
    query = {}
    for name, value in given.items():
        values = [] if value is None else value if isinstance(value, list | tuple) else [value]
        query[name] = [each.value if isinstance(each, Enum) else each for each in values]
        if not all(isinstance(each, str | int | float | np.number) for each in query[name]):
            raise TypeError(f"the query parameter {name!r} must be text, a number or a bool, or a list of those")
    return {name: values for name, values in query.items() if values}


def with_query(path: str, query: Mapping[str, Any]) -> str:
    return f"{path}?{httpx.QueryParams(query)}" if query else path


def to_json(document: Any) -> bytes:
    return _ENCODER.encode(document).encode()


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "mM":  # `tolist` would make bare counts of nanoseconds
            raise TypeError(f"a {value.dtype} cannot be sent as JSON")
        if not isinstance(plain := value.tolist(), np.generic):
            return plain
    advice = "; a file can be the whole payload or, on TorchServe, one of its fields" * files.is_file(value)
    raise TypeError(f"a {type(value).__name__} cannot be sent as JSON{advice}")


_ENCODER = json.JSONEncoder(separators=(",", ":"), default=_plain)


def no_web_page(reply: Reply) -> Reply:
    """A gateway's sign-in or maintenance page may come with status 200."""
    if reply.status == "OK" and is_web_page(reply.body):
        raise Malformed("it is a web page; does the target lead to a model server?")
    return reply


def json_prediction(reply: Reply) -> Prediction:
    return Prediction(bytes(no_web_page(reply).body))


def json_object(body: bytes) -> dict[str, Any]:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise Malformed("it is not a JSON object" + (", but a web page" if is_web_page(body) else ""))
    return document
