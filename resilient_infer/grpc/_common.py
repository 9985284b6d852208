"""What the sync and asyncio clients share."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import grpc
from tritonclient.grpc import InferInput, InferRequestedOutput, service_pb2_grpc
from tritonclient.grpc._utils import _get_inference_request, _grpc_compression_type
from tritonclient.utils import InferenceServerException, raise_error

from .._client_base import ClientBase
from .._plugins import PluginHeaders
from ._endings import to_error
from ._requests import Inference
from ._result import InferResult

Class = TypeVar("Class", bound=type)


class GrpcClientBase(ClientBase):
    def _use_channel(self, channel: Any) -> None:
        self._channel = channel
        self._client_stub: Any = service_pb2_grpc.GRPCInferenceServiceStub(channel)

    def _get_metadata(self, headers: Mapping[str, Any] | None) -> PluginHeaders:
        if self._plugin is not None:
            self._share_plugin_with_probes()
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
    ) -> Inference:
        metadata = self._get_metadata(headers)
        if type(model_version) is not str:
            raise_error("model version must be a string")
        outline = _get_inference_request(
            model_name=model_name,
            inputs=(),
            model_version=model_version,
            request_id=request_id,
            outputs=outputs,
            sequence_id=sequence_id,
            sequence_start=sequence_start,
            sequence_end=sequence_end,
            priority=priority,
            timeout=timeout,
            parameters=parameters,
        )
        contents = []
        for each in inputs:
            outline.inputs.append(each._get_tensor())
            if (content := each._get_content()) is not None:
                contents.append(content if type(content) is bytes else bytes(memoryview(content)))
        return Inference(outline, contents, client_timeout, metadata, _grpc_compression_type(compression_algorithm))

    def _stub_arguments(self, method: str, inference: Inference) -> dict[str, Any]:
        """For a stub that has been wrapped or replaced, and for printing: both need the whole message."""
        arguments = inference.whole()
        if self._verbose:
            print(f"{method}, metadata {inference.metadata}\n{arguments['request']}")
        return arguments

    def _to_result(self, response: Any) -> InferResult:
        if isinstance(response, InferResult):
            return response
        if self._verbose:
            print(response)
        return InferResult(response)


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
