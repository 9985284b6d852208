"""What all four drop-in clients share."""

from __future__ import annotations

from functools import partial
from typing import TypeVar

from tritonclient._client import InferenceServerClientBase

from ._pickling import PicklesAsSettings
from ._plugins import apply_plugin
from ._records import Replica
from ._runtime.session import Session

Client = TypeVar("Client")


class ClientBase(PicklesAsSettings, InferenceServerClientBase):
    def _set_up(self, session: Session, verbose: bool) -> None:
        """Takes the place of stock's constructor, which would make connections of its own."""
        InferenceServerClientBase.__init__(self)
        self._resilient_session = session  # a name that subclasses are unlikely to have used
        self._verbose = verbose

    def replicas(self) -> tuple[Replica, ...]:
        """A snapshot of every replica. For a DNS name it is empty until the first call."""
        return self._resilient_session.replicas()

    def _share_plugin_with_probes(self, host: str | None = None) -> None:
        runtime = self._resilient_session.runtime_for(host)
        runtime.probe_headers = partial(apply_plugin, self._plugin, {"Host": host} if host else None)


class AsyncClientBase(ClientBase):
    async def __aenter__(self: Client) -> Client:
        return self

    async def __aexit__(self, type: object, value: object, traceback: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close, and cancel the calls in flight."""
        self._resilient_session.close()
