"""What belongs to one client object: its policy, its calls in flight, and whether it is closed."""

from __future__ import annotations

from typing import Protocol

from .._protocols.base import ServerProtocol
from .._records import Reason, Replica
from .._transport.base import Transport
from ..discovery._target import Target
from ..policy import Policy, _check_argument
from . import registry
from .cluster_runtime import ClusterRuntime

default_policy = Policy()  # `patch` can replace it


class Cancellable(Protocol):
    def cancel(self, reason: Reason) -> object: ...


class Session:
    def __init__(self, target: Target, transport: Transport, protocol: ServerProtocol, policy: Policy | None) -> None:
        _check_argument(policy)
        self.policy = policy or default_policy
        self.closed = False
        self._token = object()
        self._attach(target, transport, protocol)

    def _attach(self, target: Target, transport: Transport, protocol: ServerProtocol) -> None:
        self.runners: set[Cancellable] = set()
        self._runtime = registry.current.attach(self._token, target, transport, protocol)
        self._registry = registry.current

    @property
    def runtime(self) -> ClusterRuntime:
        if self._registry is not registry.current:  # the process has forked
            with registry.current.lock:
                if self._registry is not registry.current:
                    self._attach(self._runtime.target, self._runtime.transport, self._runtime.protocol)
            if self.closed:
                self._detach()
        return self._runtime

    def replicas(self) -> tuple[Replica, ...]:
        runtime = self.runtime
        return runtime.decide(runtime.cluster.snapshot)

    def close(self) -> None:
        """Cancel this client's calls."""
        self.closed = True
        runners = list(self.runners) if self._registry is registry.current else []
        for runner in runners:
            runner.cancel(Reason.CLOSED)
        self._detach()

    def _detach(self) -> None:
        self._runtime.clients.discard(self._token)
        if not self._runtime.is_inherited:
            self._runtime.monitor.client_left()

    def __del__(self) -> None:
        if hasattr(self, "_runtime"):
            self._detach()
