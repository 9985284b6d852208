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

default_policy: Policy | None = None  # `patch` can set it
# Each Host that a client keeps may have a thread and connections, so it lets go of the one that it used longest ago.
MAX_HOSTS = 256


class Cancellable(Protocol):
    def cancel(self, reason: Reason) -> object: ...


class Session:
    def __init__(self, target: Target, transport: Transport, protocol: ServerProtocol, policy: Policy | None) -> None:
        _check_argument(policy)
        self.policy = policy or default_policy or Policy.from_env()
        self.closed = False
        self._token = object()
        self._attach(target, transport, protocol)

    def _attach(self, target: Target, transport: Transport, protocol: ServerProtocol) -> None:
        self.runners: set[Cancellable] = set()
        self._by_host: dict[str, ClusterRuntime] = {}  # in the order of their last use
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

    def runtime_for(self, host: str | None) -> ClusterRuntime:
        """An ingress leads each Host header to another service, so each has its own health, budgets and probes."""
        plain = self.runtime
        if host is None:
            return plain
        with self._registry.lock:
            runtime = self._by_host.pop(host, None)
            if runtime is None:
                runtime = self._registry.attach(self._token, plain.target, plain.transport, plain.protocol, host)
            self._by_host[host] = runtime
            if len(self._by_host) > MAX_HOSTS:
                self._leave(self._by_host.pop(next(iter(self._by_host))))
        if self.closed:
            self._leave(runtime)
        return runtime

    def replicas(self) -> tuple[Replica, ...]:
        """If calls have given Host headers, each replica appears once for each of those, in alphabetical order."""
        plain = self.runtime
        with self._registry.lock:
            runtimes = [self._by_host[host] for host in sorted(self._by_host)] or [plain]
        return tuple(replica for runtime in runtimes for replica in runtime.decide(runtime.cluster.snapshot))

    def close(self) -> None:
        """Cancel this client's calls."""
        self.closed = True
        runners = list(self.runners) if self._registry is registry.current else []
        for runner in runners:
            runner.cancel(Reason.CLOSED)
        self._detach()

    def _detach(self) -> None:
        for runtime in (self._runtime, *self._by_host.copy().values()):
            self._leave(runtime)

    def _leave(self, runtime: ClusterRuntime) -> None:
        runtime.clients.discard(self._token)
        if not runtime.is_inherited:
            runtime.monitor.client_left()

    def __del__(self) -> None:
        if hasattr(self, "_runtime"):
            self._detach()
