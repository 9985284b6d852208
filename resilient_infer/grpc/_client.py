"""The sync gRPC client."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import grpc
import tritonclient.grpc as stock
from tritonclient.grpc._client import CallContext
from tritonclient.grpc._utils import _grpc_compression_type, get_cancelled_error
from tritonclient.utils import raise_error

from .. import _forks
from .._core.affinity import Affinity
from .._error_types import for_callback
from .._triton import dispatch
from ..discovery._target import Url
from ..policy import Policy
from ._channel import ClusterChannel, UnaryMethod, rpc_error
from ._common import GrpcClientBase, restore_errors
from ._endings import result_of, to_error
from ._requests import Path, open_session
from ._result import InferResult
from ._rpc import Rpc
from ._stream import CallbackStream


@restore_errors
class InferenceServerClient(GrpcClientBase, stock.InferenceServerClient):
    """`tritonclient.grpc.InferenceServerClient` for a fleet of replicas. Safe to share between threads.

    `url` may also be a list of addresses, or a name with several. The other arguments are stock's.
    """

    _latest_stream: tuple[int, Any] = (0, None)

    def __init__(
        self,
        url: Url,
        verbose: bool = False,
        ssl: bool = False,
        root_certificates: Path | None = None,
        private_key: Path | None = None,
        certificate_chain: Path | None = None,
        creds: grpc.ChannelCredentials | None = None,
        keepalive_options: stock.KeepAliveOptions | None = None,
        channel_args: Sequence[tuple[str, Any]] | None = None,
        *,
        policy: Policy | None = None,
    ) -> None:
        files = (root_certificates, private_key, certificate_chain)
        session = open_session(url, ssl, files, creds, keepalive_options, channel_args, policy)
        channel = ClusterChannel(session)
        self._callbacks = channel.callbacks
        self._set_up(session, verbose)
        self._use_channel(channel)

    @property
    def _stream(self) -> Any:
        """A parent's stream is none of its child's."""
        generation, stream = self._latest_stream
        return stream if generation == _forks.generation else None

    @_stream.setter
    def _stream(self, stream: Any) -> None:
        self._latest_stream = _forks.generation, stream

    def __del__(self) -> None:
        # Stock closes here. Ours need not, and must not: a finaliser can run while any lock is held.
        if self._stream is not None:
            self._stream.end_requests()

    def infer(
        self,
        model_name: str,
        inputs: Sequence[stock.InferInput],
        model_version: str = "",
        outputs: Sequence[stock.InferRequestedOutput] | None = None,
        request_id: str = "",
        sequence_id: int | str = 0,
        sequence_start: bool = False,
        sequence_end: bool = False,
        priority: int = 0,
        timeout: int | None = None,
        client_timeout: float | None = None,
        headers: Mapping[str, Any] | None = None,
        compression_algorithm: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        *,
        affinity: Affinity = None,
    ) -> InferResult:
        """Run an inference. `client_timeout`, in seconds, covers all waiting and every attempt."""
        inference = self._inference(
            model_name, inputs, model_version, outputs, request_id, sequence_id, sequence_start,
            sequence_end, priority, timeout, client_timeout, headers, compression_algorithm, parameters, affinity,
        )  # fmt: skip
        method = self._client_stub.ModelInfer
        try:
            if type(method) is UnaryMethod and not self._verbose:
                runner = dispatch.for_inference(method.session, method.prepare_inference(inference))
                return result_of(runner.run(), rpc_error)
            with self._stub_arguments("infer", inference) as arguments:
                return self._to_result(method(**arguments))
        except grpc.RpcError as error:
            raise to_error(error) from None

    def async_infer(
        self,
        model_name: str,
        inputs: Sequence[stock.InferInput],
        callback: Callable[..., object],
        model_version: str = "",
        outputs: Sequence[stock.InferRequestedOutput] | None = None,
        request_id: str = "",
        sequence_id: int | str = 0,
        sequence_start: bool = False,
        sequence_end: bool = False,
        priority: int = 0,
        timeout: int | None = None,
        client_timeout: float | None = None,
        headers: Mapping[str, Any] | None = None,
        compression_algorithm: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        *,
        affinity: Affinity = None,
    ) -> CallContext:
        """Start an inference. `callback(result=, error=)` is called once, on a background thread."""
        inference = self._inference(
            model_name, inputs, model_version, outputs, request_id, sequence_id, sequence_start,
            sequence_end, priority, timeout, client_timeout, headers, compression_algorithm, parameters, affinity,
        )  # fmt: skip
        method = self._client_stub.ModelInfer
        try:
            if type(method) is UnaryMethod and not self._verbose:
                future = method.start_inference(inference)
            else:
                with self._stub_arguments("async_infer", inference) as arguments:
                    future = method.future(**arguments)
        except grpc.RpcError as error:
            raise to_error(error) from None
        if self._verbose:
            print(f"Sent request '{request_id}'" if request_id else "Sent request")
        deliver = partial(self._deliver, future, callback)
        if not future.add_callback(deliver):
            self._callbacks.submit(deliver)
        return CallContext(future)

    def start_stream(
        self,
        callback: Callable[..., object],
        stream_timeout: float | None = None,
        headers: Mapping[str, Any] | None = None,
        compression_algorithm: str | None = None,
    ) -> None:
        """Start this client's stream. `callback(result=, error=)` is called for each response, in order."""
        if self._stream is not None:
            raise_error(
                "cannot start another stream with one already running. "
                "'InferenceServerClient' supports only a single active stream at a given time."
            )
        stream = CallbackStream(callback, self._verbose)
        stream.listen(
            self._client_stub.ModelStreamInfer(
                stream.requests(),
                metadata=self._get_metadata(headers),
                timeout=stream_timeout,
                compression=_grpc_compression_type(compression_algorithm),
            )
        )
        self._stream = stream

    def _deliver(self, future: Any, callback: Callable[..., object]) -> None:
        result = error = None
        try:
            result = self._to_result(future.result())
        except grpc.RpcError as failure:
            error = to_error(failure)
        except grpc.FutureCancelledError:
            error = to_error(future) if isinstance(future, Rpc) else get_cancelled_error()
        callback(result=result, error=error and for_callback(error))
