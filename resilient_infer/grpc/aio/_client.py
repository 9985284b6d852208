"""The asyncio gRPC client."""

from __future__ import annotations

from collections.abc import AsyncIterable, Mapping, Sequence
from typing import Any

import grpc
import tritonclient.grpc as stock
from tritonclient.grpc.aio import InferenceServerClient as StockClient

from ..._client_base import AsyncClientBase
from ..._core.affinity import Affinity
from ..._triton import dispatch
from ...discovery._target import Url
from ...policy import Policy
from .._common import GrpcClientBase, restore_errors
from .._endings import result_of, to_error
from .._requests import Path, open_session
from .._result import InferResult
from ._channel import ClusterChannel, UnaryMethod, rpc_error
from ._stream import Results


@restore_errors
class InferenceServerClient(GrpcClientBase, AsyncClientBase, StockClient):
    """`tritonclient.grpc.aio.InferenceServerClient` for a fleet of replicas. It is tied to no event loop.

    `url` may also be a list of addresses, or a name with several. The other arguments are stock's.
    """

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
        self._set_up(session, verbose)
        self._use_channel(ClusterChannel(session))

    async def infer(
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
                ending = await dispatch.run_async(method.session, method.prepare_inference(inference))
                return result_of(ending, rpc_error)
            with self._stub_arguments("infer", inference) as arguments:
                return self._to_result(await method(**arguments))
        except grpc.RpcError as error:
            raise to_error(error) from None

    def stream_infer(
        self,
        inputs_iterator: AsyncIterable[dict[str, Any]],
        stream_timeout: float | None = None,
        headers: Mapping[str, Any] | None = None,
        compression_algorithm: str | None = None,
    ) -> Results:
        """Send each dict of `infer` arguments on a stream. Iterate over the return value for `(result, error)`."""
        stock_client: Any = StockClient
        responses = stock_client.stream_infer(self, inputs_iterator, stream_timeout, headers, compression_algorithm)
        return Results(responses._grpc_call, self._verbose)
