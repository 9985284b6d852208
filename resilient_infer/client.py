"""One client for Triton, KServe, MLServer and TorchServe, in plain NumPy, bytes and JSON."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import httpx
from numpy.typing import ArrayLike

from ._cancel import CancelToken
from ._core.affinity import Affinity
from ._native import mapping
from ._native.calls import Calls, Inference, Options, Prepared, Query, checked_token
from ._native.connections import Keys
from ._native.control import Control
from ._native.headers import GivenHeaders
from ._native.http_options import HttpOptions
from ._native.inputs import DataFrame
from ._native.misplaced import explains_settings
from ._native.outputs import Outputs
from ._native.prediction import Prediction
from ._native.sessions import ChannelOptions, Security, open_session
from ._native.streams import AsyncStream, Stream
from ._native.tls import Tls
from ._pickling import PicklesAsSettings
from ._records import Replica
from ._triton import dispatch
from .discovery._target import Url
from .policy import Policy

__all__ = ["AsyncClient", "Client", "Outputs", "Prediction", "Tls"]

T = TypeVar("T")


class _Base(PicklesAsSettings):
    _is_async = False

    @explains_settings
    def __init__(
        self,
        target: Url,
        protocol: Literal[
            "v2-grpc", "v2-http", "kserve-v1", "torchserve-grpc", "torchserve-http", "torchserve-management"
        ] = "v2-grpc",
        *,
        policy: Policy | None = None,
        headers: GivenHeaders = None,
        tls: Security = False,
        replica_keys: Keys | None = None,
        channel_options: ChannelOptions | None = None,
        auth: httpx.Auth | tuple[str, str] | Callable[[httpx.Request], httpx.Request] | None = None,
        proxy: str | httpx.URL | httpx.Proxy | None = None,
        http2: bool = False,
    ) -> None:
        """Connects to nothing until the first call.

        `headers` go with every call and probe; a function is called for each, so that tokens can rotate. On
        `AsyncClient` it may be an async function.
        `replica_keys` gives TorchServe's inference key for an address. `channel_options` are gRPC's, and `auth`,
        `proxy` and `http2` are httpx's.
        """
        over_http = HttpOptions(auth, proxy, bool(http2))
        self._session, codec = open_session(target, protocol, policy, tls, replica_keys, channel_options, over_http)
        self._calls = Calls(self._session, codec, headers, is_async=self._is_async)
        self._control = Control(self._calls)
        self._resilient_session = self._session

    def replicas(self) -> tuple[Replica, ...]:
        """A snapshot of every replica. For a target that is looked up, it is empty until the first call."""
        return self._session.replicas()


class Client(_Base):
    """Any number of threads may share one.

    `timeout` is in seconds and covers the whole call, with its waits and retries. `idempotent` overrides the policy.
    The steps of a sequence go to one replica, in order. Calls with the same `affinity` prefer the same replica. A
    failed call raises `InferenceError`, and a method that the protocol lacks raises `NotImplementedError`.
    `query_params` are added to the URL over HTTP. For any other route of a server, use `Transport` with httpx.
    """

    def infer(
        self,
        model: str,
        inputs: Mapping[str, ArrayLike] | DataFrame,
        *,
        outputs: Sequence[str] | None = None,
        parameters: Mapping[str, Any] | None = None,
        input_parameters: Mapping[str, Mapping[str, Any]] | None = None,
        request_id: str = "",
        version: str | int | None = None,
        timeout: float | None = None,
        headers: GivenHeaders = None,
        idempotent: bool | None = None,
        sequence_id: int | str | None = None,
        sequence_start: bool = False,
        sequence_end: bool = False,
        affinity: Affinity = None,
        query_params: Query | None = None,
        cancel: CancelToken | None = None,
    ) -> Outputs:
        """Runs a model on named arrays, over "v2-grpc" or "v2-http". Returns new, writable arrays.

        Each column of a pandas DataFrame is an input. `input_parameters` has parameters for single inputs, by their
        names. Without `outputs` it returns all that the model has.
        """
        inference = Inference(
            idempotent, sequence_id, sequence_start, sequence_end, outputs, parameters, input_parameters, request_id,
            affinity, query_params,
        )  # fmt: skip
        prepared = self._calls.infer(model, inputs, Options(version, timeout, headers), inference)
        return self._run(prepared, cancel)

    def predict(
        self,
        model: str,
        payload: object,
        *,
        version: str | int | None = None,
        timeout: float | None = None,
        headers: GivenHeaders = None,
        idempotent: bool | None = None,
        sequence_id: int | str | None = None,
        sequence_start: bool = False,
        sequence_end: bool = False,
        affinity: Affinity = None,
        query_params: Query | None = None,
        cancel: CancelToken | None = None,
    ) -> Prediction:
        """Sends bytes, text, an open file or a `Path` as they are, and anything else as JSON.

        On TorchServe, a dict with bytes or a file among its values is sent as named fields. Over "v2-http" this is
        Triton's `generate`.
        """
        inference = Inference(
            idempotent, sequence_id, sequence_start, sequence_end, affinity=affinity, query_params=query_params
        )
        prepared = self._calls.predict(model, payload, Options(version, timeout, headers), inference)
        return self._run(prepared, cancel)

    def stream(
        self,
        model: str,
        payload: object,
        *,
        outputs: Sequence[str] | None = None,
        parameters: Mapping[str, Any] | None = None,
        input_parameters: Mapping[str, Mapping[str, Any]] | None = None,
        version: str | int | None = None,
        timeout: float | None = None,
        headers: GivenHeaders = None,
        idempotent: bool | None = None,
        sequence_id: int | str | None = None,
        sequence_start: bool = False,
        sequence_end: bool = False,
        affinity: Affinity = None,
        query_params: Query | None = None,
        cancel: CancelToken | None = None,
    ) -> Stream:
        """Starts a call with many results. It is retried only before the first, and leaving the loop cancels it.

        Over "v2-grpc" the payload and the items are arrays, as for `infer`. Otherwise they are as for `predict`.
        """
        inference = Inference(
            idempotent, sequence_id, sequence_start, sequence_end, outputs, parameters, input_parameters, "",
            affinity, query_params,
        )  # fmt: skip
        prepared = self._calls.stream(model, payload, Options(version, timeout, headers), inference)
        return Stream(self._session, prepared, checked_token(cancel))

    def map(
        self,
        model: str,
        requests: Iterable[Any],
        *,
        timeout: float | None = None,
        concurrency: int | None = None,
        errors: Literal["raise", "return"] = "raise",
        progress: bool | Callable[[int], object] | None = False,
        total: int | None = None,
        outputs: Sequence[str] | None = None,
        parameters: Mapping[str, Any] | None = None,
        input_parameters: Mapping[str, Mapping[str, Any]] | None = None,
        request_id: str = "",
        version: str | int | None = None,
        headers: GivenHeaders = None,
        idempotent: bool | None = None,
        query_params: Query | None = None,
        cancel: CancelToken | None = None,
    ) -> Generator[Any, None, None]:
        """Yields a result for each request, in order: as `infer` does or, where the protocol lacks it, as `predict`.

        It reads `requests` as it goes. Without a `concurrency` it finds how many calls keep the fleet full. `timeout`
        is for each request, and does not run while that queues here. With `errors="return"`, a request that fails
        yields its `InferenceError`. `progress` is True for a bar, or a function that is given the count of results.
        `total` tells the bar how many a generator has. Closing or dropping the generator cancels its calls.
        """
        inference = Inference(
            idempotent, None, False, False, outputs, parameters, input_parameters, request_id, None, query_params
        )
        job = mapping.new_job(self._calls, model, Options(version, timeout, headers), inference, concurrency, errors)
        report = mapping.new_progress(model, requests, progress, total)
        return mapping.results(job, mapping.iterator(requests), report, checked_token(cancel))

    def is_ready(
        self,
        model: str | None = None,
        *,
        version: str | int | None = None,
        timeout: float | None = None,
        headers: GivenHeaders = None,
        cancel: CancelToken | None = None,
    ) -> bool:
        """Whether any replica says that the model, or without one the server, is ready. Waits out no outage.

        A replica that has just been failing the model's calls does not count, whatever it says.
        """
        return self._run(self._calls.is_ready(model, Options(version, timeout, headers)), cancel)

    def metadata(
        self,
        model: str | None = None,
        *,
        version: str | int | None = None,
        timeout: float | None = None,
        headers: GivenHeaders = None,
        cancel: CancelToken | None = None,
    ) -> dict[str, Any]:
        """What a replica says of the model, or without one of the server. On TorchServe this is "describe"."""
        return self._run(self._calls.metadata(model, Options(version, timeout, headers)), cancel)

    def explain(
        self,
        model: str,
        payload: object,
        *,
        version: str | int | None = None,
        timeout: float | None = None,
        headers: GivenHeaders = None,
        idempotent: bool | None = None,
        affinity: Affinity = None,
        query_params: Query | None = None,
        cancel: CancelToken | None = None,
    ) -> Prediction:
        """Like `predict`, on KServe's `:explain` over "kserve-v1", or TorchServe's `/explanations` over HTTP."""
        inference = Inference(idempotent, None, False, False, affinity=affinity, query_params=query_params)
        prepared = self._calls.explain(model, payload, Options(version, timeout, headers), inference)
        return self._run(prepared, cancel)

    def model_config(
        self,
        model: str,
        *,
        version: str | int | None = None,
        timeout: float | None = None,
        headers: GivenHeaders = None,
        cancel: CancelToken | None = None,
    ) -> dict[str, Any]:
        """A model's configuration on one replica: Triton's, or over "torchserve-management" the same as `metadata`."""
        prepared = self._control.model_config(model, Options(version, timeout, headers))
        return self._run(prepared, cancel)

    def list_models(
        self, *, timeout: float | None = None, headers: GivenHeaders = None, cancel: CancelToken | None = None
    ) -> list[str]:
        """The names of the models that any replica has loaded, sorted."""
        prepared = self._control.list_models(Options(None, timeout, headers))
        return self._run(prepared, cancel)

    def load_model(
        self,
        model: str,
        *,
        parameters: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        headers: GivenHeaders = None,
        cancel: CancelToken | None = None,
    ) -> None:
        """Loads or reloads a model on every replica: first on one, so that a model which is broken stops there.

        On Triton, `parameters` may hold a "config". Over "torchserve-management" this registers the model, and they are
        TorchServe's own: by default "url" is the name with ".mar", and "initial_workers" is 1.
        """
        prepared = self._control.load_model(model, parameters, Options(None, timeout, headers))
        self._run(prepared, cancel)

    def unload_model(
        self,
        model: str,
        *,
        version: str | int | None = None,
        timeout: float | None = None,
        headers: GivenHeaders = None,
        cancel: CancelToken | None = None,
    ) -> None:
        """Unloads a model from every replica. Only TorchServe takes a `version`.

        With several replicas, this process must have loaded the model, or the policy must have `unload_any_model`.
        """
        prepared = self._control.unload_model(model, Options(version, timeout, headers))
        self._run(prepared, cancel)

    def scale_workers(
        self,
        model: str,
        min_workers: int,
        max_workers: int | None = None,
        *,
        version: str | int | None = None,
        timeout: float | None = None,
        headers: GivenHeaders = None,
        cancel: CancelToken | None = None,
    ) -> None:
        """Sets a model's workers on every replica, over "torchserve-management", and returns once they have started."""
        prepared = self._control.scale_workers(model, min_workers, max_workers, Options(version, timeout, headers))
        self._run(prepared, cancel)

    def close(self) -> None:
        """Cancels the calls in flight."""
        self._session.close()

    def __enter__(self: T) -> T:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, prepared: Prepared[T], cancel: CancelToken | None) -> T:
        return prepared.conclude(dispatch.for_threads(self._session, prepared.request).run(checked_token(cancel)))


class AsyncClient(_Base):
    """`Client` for asyncio. Cancelling a task cancels its call. It may be made outside a loop, and used in several."""

    _is_async = True

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, ArrayLike] | DataFrame,
        *,
        outputs: Sequence[str] | None = None,
        parameters: Mapping[str, Any] | None = None,
        input_parameters: Mapping[str, Mapping[str, Any]] | None = None,
        request_id: str = "",
        version: str | int | None = None,
        timeout: float | None = None,
        headers: GivenHeaders = None,
        idempotent: bool | None = None,
        sequence_id: int | str | None = None,
        sequence_start: bool = False,
        sequence_end: bool = False,
        affinity: Affinity = None,
        query_params: Query | None = None,
    ) -> Outputs:
        """As `Client.infer`."""
        inference = Inference(
            idempotent, sequence_id, sequence_start, sequence_end, outputs, parameters, input_parameters, request_id,
            affinity, query_params,
        )  # fmt: skip
        prepared = self._calls.infer(model, inputs, Options(version, timeout, headers), inference)
        return await self._run(prepared)

    async def predict(
        self,
        model: str,
        payload: object,
        *,
        version: str | int | None = None,
        timeout: float | None = None,
        headers: GivenHeaders = None,
        idempotent: bool | None = None,
        sequence_id: int | str | None = None,
        sequence_start: bool = False,
        sequence_end: bool = False,
        affinity: Affinity = None,
        query_params: Query | None = None,
    ) -> Prediction:
        """As `Client.predict`."""
        inference = Inference(
            idempotent, sequence_id, sequence_start, sequence_end, affinity=affinity, query_params=query_params
        )
        prepared = self._calls.predict(model, payload, Options(version, timeout, headers), inference)
        return await self._run(prepared)

    def stream(
        self,
        model: str,
        payload: object,
        *,
        outputs: Sequence[str] | None = None,
        parameters: Mapping[str, Any] | None = None,
        input_parameters: Mapping[str, Mapping[str, Any]] | None = None,
        version: str | int | None = None,
        timeout: float | None = None,
        headers: GivenHeaders = None,
        idempotent: bool | None = None,
        sequence_id: int | str | None = None,
        sequence_start: bool = False,
        sequence_end: bool = False,
        affinity: Affinity = None,
        query_params: Query | None = None,
    ) -> AsyncStream:
        """As `Client.stream`, for `async for`. It is not awaited."""
        inference = Inference(
            idempotent, sequence_id, sequence_start, sequence_end, outputs, parameters, input_parameters, "",
            affinity, query_params,
        )  # fmt: skip
        prepared = self._calls.stream(model, payload, Options(version, timeout, headers), inference)
        return AsyncStream(self._session, prepared)

    def map(
        self,
        model: str,
        requests: Iterable[Any] | AsyncIterable[Any],
        *,
        timeout: float | None = None,
        concurrency: int | None = None,
        errors: Literal["raise", "return"] = "raise",
        progress: bool | Callable[[int], object] | None = False,
        total: int | None = None,
        outputs: Sequence[str] | None = None,
        parameters: Mapping[str, Any] | None = None,
        input_parameters: Mapping[str, Mapping[str, Any]] | None = None,
        request_id: str = "",
        version: str | int | None = None,
        headers: GivenHeaders = None,
        idempotent: bool | None = None,
        query_params: Query | None = None,
    ) -> AsyncGenerator[Any, None]:
        """As `Client.map`, for `async for`. It is not awaited, and also takes an async iterator."""
        inference = Inference(
            idempotent, None, False, False, outputs, parameters, input_parameters, request_id, None, query_params
        )
        job = mapping.new_job(self._calls, model, Options(version, timeout, headers), inference, concurrency, errors)
        report = mapping.new_progress(model, requests, progress, total)
        return mapping.async_results(job, mapping.async_iterator(requests), report)

    async def is_ready(
        self,
        model: str | None = None,
        *,
        version: str | int | None = None,
        timeout: float | None = None,
        headers: GivenHeaders = None,
    ) -> bool:
        """As `Client.is_ready`."""
        return await self._run(self._calls.is_ready(model, Options(version, timeout, headers)))

    async def metadata(
        self,
        model: str | None = None,
        *,
        version: str | int | None = None,
        timeout: float | None = None,
        headers: GivenHeaders = None,
    ) -> dict[str, Any]:
        """As `Client.metadata`."""
        return await self._run(self._calls.metadata(model, Options(version, timeout, headers)))

    async def explain(
        self,
        model: str,
        payload: object,
        *,
        version: str | int | None = None,
        timeout: float | None = None,
        headers: GivenHeaders = None,
        idempotent: bool | None = None,
        affinity: Affinity = None,
        query_params: Query | None = None,
    ) -> Prediction:
        """As `Client.explain`."""
        inference = Inference(idempotent, None, False, False, affinity=affinity, query_params=query_params)
        prepared = self._calls.explain(model, payload, Options(version, timeout, headers), inference)
        return await self._run(prepared)

    async def model_config(
        self,
        model: str,
        *,
        version: str | int | None = None,
        timeout: float | None = None,
        headers: GivenHeaders = None,
    ) -> dict[str, Any]:
        """As `Client.model_config`."""
        prepared = self._control.model_config(model, Options(version, timeout, headers))
        return await self._run(prepared)

    async def list_models(self, *, timeout: float | None = None, headers: GivenHeaders = None) -> list[str]:
        """As `Client.list_models`."""
        prepared = self._control.list_models(Options(None, timeout, headers))
        return await self._run(prepared)

    async def load_model(
        self,
        model: str,
        *,
        parameters: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        headers: GivenHeaders = None,
    ) -> None:
        """As `Client.load_model`."""
        prepared = self._control.load_model(model, parameters, Options(None, timeout, headers))
        await self._run(prepared)

    async def unload_model(
        self,
        model: str,
        *,
        version: str | int | None = None,
        timeout: float | None = None,
        headers: GivenHeaders = None,
    ) -> None:
        """As `Client.unload_model`."""
        prepared = self._control.unload_model(model, Options(version, timeout, headers))
        await self._run(prepared)

    async def scale_workers(
        self,
        model: str,
        min_workers: int,
        max_workers: int | None = None,
        *,
        version: str | int | None = None,
        timeout: float | None = None,
        headers: GivenHeaders = None,
    ) -> None:
        """As `Client.scale_workers`."""
        prepared = self._control.scale_workers(model, min_workers, max_workers, Options(version, timeout, headers))
        await self._run(prepared)

    async def close(self) -> None:
        """Cancels the calls in flight."""
        self._session.close()

    async def __aenter__(self: T) -> T:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _run(self, prepared: Prepared[T]) -> T:
        return prepared.conclude(await dispatch.run_async(self._session, prepared.request))
