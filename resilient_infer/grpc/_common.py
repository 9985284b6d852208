"""What the sync and asyncio clients share."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import grpc
from tritonclient.grpc import InferInput, InferRequestedOutput, service_pb2, service_pb2_grpc
from tritonclient.grpc._utils import _get_inference_request, _grpc_compression_type
from tritonclient.utils import InferenceServerException, raise_error

from .._client_base import ClientBase
from .._codec.v2_grpc import INPUTS, REQUESTED_OUTPUTS, Raw
from .._core.affinity import Affinity, key_for
from .._plugins import PluginHeaders
from ._endings import to_error
from ._input import InferInput as OurInput, as_field
from ._requests import NO_HEADERS, Inference, stub_affinity
from ._result import InferResult

Class = TypeVar("Class", bound=type)

_Request: Any = service_pb2.ModelInferRequest  # type: ignore[attr-defined]
_GETTERS = OurInput._get_tensor, OurInput._get_content
_UNCOMPRESSED = _grpc_compression_type(None)
# Much of a large call's cost is faulting memory in, so an input of this many bytes is held once and not twice.
SHARE_FROM = 4 << 20


class GrpcClientBase(ClientBase):
    def _use_channel(self, channel: Any) -> None:
        self._channel = channel
        self._client_stub: Any = service_pb2_grpc.GRPCInferenceServiceStub(channel)

    def _get_metadata(self, headers: Mapping[str, Any] | None) -> PluginHeaders:
        if self._plugin is not None:
            self._share_plugin_with_probes()
        elif headers is None:
            return NO_HEADERS
        return PluginHeaders(self._plugin, headers)

    def _inference(
        self,
        model_name: str,
        inputs: Sequence[InferInput],
        model_version: str,
        outputs: Sequence[InferRequestedOutput] | None,
        request_id: str,
        sequence_id: int | str,
        sequence_start: bool,
        sequence_end: bool,
        priority: int,
        timeout: int | None,
        client_timeout: float | None,
        headers: Mapping[str, Any] | None,
        compression_algorithm: str | None,
        parameters: Mapping[str, Any] | None,
        affinity: Affinity,
    ) -> Inference:
        metadata = self._get_metadata(headers)
        if type(model_version) is not str:
            raise_error("model version must be a string")
        if request_id == "" and sequence_id == 0 and priority == 0 and timeout is None and not parameters:
            model, head = _plain_start(model_name, model_version)
        else:
            start = _get_inference_request(
                model_name, (), model_version, request_id, None, sequence_id, sequence_start, sequence_end, priority,
                timeout, parameters,
            )  # fmt: skip
            model, head = start.model_name, start.SerializeToString()
        contents: list[Raw] = []
        large = None
        # An input is read directly unless its getters may have been replaced, in its class or by a third attribute.
        plain = OurInput if (OurInput._get_tensor, OurInput._get_content) == _GETTERS else None
        for each in inputs:
            if type(each) is plain and (declared := each._resilient_pending) and len(held := each._resilient_dict) == 2:
                head += declared[3]
                if type(content := held["_raw_content"]) is bytes and len(content) >= SHARE_FROM:
                    large = each, len(contents)
            else:
                head += as_field(INPUTS, each._get_tensor(), _Request.InferInputTensor)
                content = each._get_content()
            if content is not None:
                contents.append(content if type(content) is bytes else _as_raw(content))
        if outputs is not None:
            for output in outputs:
                head += as_field(REQUESTED_OUTPUTS, output._get_tensor(), _Request.InferRequestedOutputTensor)
        compression = _UNCOMPRESSED if compression_algorithm is None else _grpc_compression_type(compression_algorithm)
        key = None if affinity is None else key_for(affinity)
        return Inference(model, model_version, head, contents, large, client_timeout, metadata, compression, key)

    @contextlib.contextmanager
    def _stub_arguments(self, method: str, inference: Inference) -> Iterator[dict[str, Any]]:
        """For a stub that has been wrapped or replaced, and for printing: both need the whole message."""
        arguments = inference.whole()
        if self._verbose:
            print(f"{method}, metadata {inference.metadata}\n{arguments['request']}")
        before = stub_affinity.set(inference.affinity)
        try:
            yield arguments
        finally:
            stub_affinity.reset(before)

    def _to_result(self, response: Any) -> InferResult:
        if isinstance(response, InferResult):
            return response
        if self._verbose:
            print(response)
        return InferResult(response)


def _as_raw(content: Any) -> Raw:
    view = memoryview(content)
    return view if view.ndim == view.itemsize == 1 and view.contiguous else bytes(view)


@functools.lru_cache(1024)
def _plain_start(model_name: str, model_version: str) -> tuple[str, bytes]:
    """The model's name as text, and what comes before the tensors in a request that has no id or parameters."""
    start = _Request()
    start.model_name, start.model_version = model_name, model_version  # the constructor would take None for a name
    return start.model_name, start.SerializeToString()


@contextlib.contextmanager
def _our_errors() -> Iterator[None]:
    try:
        yield
    except InferenceServerException as error:
        if isinstance(error.__context__, grpc.RpcError):
            raise to_error(error.__context__) from None
        raise


def restore_errors(client: Class) -> Class:
    """Stock's methods build a new error from a code and a text. This makes them raise ours, which has the attempts."""
    for name, method in inspect.getmembers(client, inspect.isfunction):
        if method.__module__.startswith("tritonclient.") and "client_timeout" in inspect.signature(method).parameters:
            setattr(client, name, _wrap(method))
    return client


def _wrap(method: Callable[..., Any]) -> Callable[..., Any]:
    if not inspect.iscoroutinefunction(method):
        return _our_errors()(method)

    @functools.wraps(method)
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _our_errors():
            return await method(*args, **kwargs)

    return wrapper
