"""The behaviour of one fake Triton process, whatever protocol it is reached by."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from tritonclient import utils

from ._language import LanguageModels

Tensors = Mapping[str, "np.ndarray[Any, Any]"]
Model = Callable[[Tensors], Tensors]
Failure = Literal["model error", "dead worker", "queue full"]

FAILURES: dict[Failure, tuple[str, str]] = {
    "model error": (
        "INTERNAL",
        "Failed to process the request(s) for model '{model}_0_0', message: RuntimeError: injected failure",
    ),
    "dead worker": ("INTERNAL", "Stub process '{model}_0_0' is not healthy."),
    "queue full": ("UNAVAILABLE", "[request id: {request_id}] Exceeds maximum queue size"),
}


class Refusal(Exception):
    def __init__(self, status: str, message: str) -> None:
        self.status, self.message = status, message


@dataclass
class Job:
    model: str
    version: str
    id: str
    inputs: Tensors
    outputs: list[str]  # empty for all


@dataclass
class Counts:
    """A replica's counts, which are kept across its restarts."""

    executions: int = 0
    cancellations: int = 0


class Process:
    def __init__(
        self, models: Mapping[str, Model], latency: float, version: str, language_models: LanguageModels, counts: Counts
    ) -> None:
        self.language_models = language_models
        self.models, self.latency, self.version = models, latency, version
        self.draining = False
        self.exiting = False
        self.killed = threading.Event()
        self.running = 0
        self.changed = threading.Condition()
        self._counts = counts
        self._failure: Failure | None = None
        self._failures_left: int | None = None

    def fail(self, failure: Failure | None, times: int | None) -> None:
        with self.changed:
            self._failure, self._failures_left = failure, times

    def require_serving(self, message: str) -> None:
        if self.draining:
            raise Refusal("UNAVAILABLE", message)

    def require_model(self, name: str, version: str, *, over_http: bool = False) -> Model:
        # Triton unloads its models only once every HTTP connection has closed.
        is_unloaded = self.exiting if over_http else self.draining
        unknown = f"Request for unknown model: '{name}'"
        if name not in self.models:
            raise Refusal("NOT_FOUND", f"{unknown} is not found")
        if version not in ("", "1"):
            raise Refusal("NOT_FOUND", f"{unknown} version {version} is not found")
        if is_unloaded and version:
            raise Refusal("UNAVAILABLE", f"{unknown} version 1 is not at ready state")
        if is_unloaded:
            raise Refusal("NOT_FOUND", f"{unknown} has no available versions")
        return self.models[name]

    def describe(self, name: str, version: str, *, over_http: bool = False) -> dict[str, Any]:
        self.require_model(name, version, over_http=over_http)
        return {"name": name, "versions": ["1"], "platform": "python"}

    def has_model(self, name: str, version: str) -> bool:
        return name in self.models and version in ("", "1")

    def infer(self, job: Job, cancelled: threading.Event | None) -> Tensors:
        """Over HTTP there is no `cancelled`, since Triton does not notice a disconnect."""
        name, request_id = job.model, job.id or "<id_unknown>"
        with contextlib.ExitStack() as stack:
            with self.changed:  # so that `stop` either refuses the request or waits for it
                model = self.require_model(name, job.version, over_http=cancelled is None)
                latency, failure = self.latency, stack.enter_context(self.execution())
            if failure is not None:
                status, text = FAILURES[failure]
                raise Refusal(status, text.format(model=name, request_id=request_id))
            if (cancelled or self.killed).wait(latency):
                self.count_cancellation()
                raise Refusal("CANCELLED", "cancelled")
            outputs = _run(name, model, job.inputs)
            for wanted in job.outputs:
                if wanted not in outputs:
                    unexpected = f"unexpected inference output '{wanted}' for model '{name}'"
                    raise Refusal("INVALID_ARGUMENT", f"[request id: {request_id}] {unexpected}")
            return {wanted: outputs[wanted] for wanted in job.outputs or outputs}

    @contextlib.contextmanager
    def execution(self) -> Iterator[Failure | None]:
        """Counts a request as running, and gives the failure that it is to meet."""
        with self.changed:
            failure = self._next_failure()
            self._counts.executions += failure != "queue full"
            self.running += 1
            self.changed.notify_all()
        try:
            yield failure
        finally:
            with self.changed:
                self.running -= 1
                self.changed.notify_all()

    def failure_while_running(self) -> Failure | None:
        """A full queue does not touch a request that has left it."""
        with self.changed:
            return None if self._failure == "queue full" else self._next_failure()

    def count_cancellation(self) -> None:
        with self.changed:
            self._counts.cancellations += not self.killed.is_set()

    def _next_failure(self) -> Failure | None:
        if self._failures_left is not None:
            if self._failures_left == 0:
                return None
            self._failures_left -= 1
        return self._failure


def _run(name: str, model: Model, inputs: Tensors) -> Tensors:
    try:
        return {output: np.asarray(value) for output, value in model(inputs).items()}
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        raise Refusal(
            "INTERNAL", f"Failed to process the request(s) for model '{name}_0_0', message: {message}"
        ) from error


def decode_tensor(datatype: str, shape: Any, raw: bytes) -> Any:
    if datatype == "BYTES":
        return utils.deserialize_bytes_tensor(raw).reshape(shape)
    return np.frombuffer(raw, utils.triton_to_np_dtype(datatype)).reshape(shape)


def encode_tensor(array: Any) -> tuple[str, bytes]:
    if array.dtype.kind == "U":
        array = array.astype(object)
    datatype = utils.np_to_triton_dtype(array.dtype)
    if datatype == "BYTES":
        return datatype, utils.serialize_byte_tensor(array).item() if array.size else b""
    return datatype, array.tobytes()
