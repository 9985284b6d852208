"""What belongs to one client object: its policy, its calls in flight, and whether it is closed."""

from __future__ import annotations

from typing import Protocol

from .._protocols.base import ServerProtocol
from .._records import Reason, Replica
from .._transport.base import Transport
from ..discovery._target import Target
from ..policy import Policy, _check_argument
from . import registry
from .hub import Hub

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
        self.flights: set[Cancellable] = set()
        self._hub = registry.current.attach(self._token, target, transport, protocol)
        self._registry = registry.current

    @property
    def hub(self) -> Hub:
        if self._registry is not registry.current:  # the process has forked
            with registry.current.lock:
                if self._registry is not registry.current:
                    self._attach(self._hub.target, self._hub.transport, self._hub.protocol)
            if self.closed:
                self._detach()
        return self._hub

    def replicas(self) -> tuple[Replica, ...]:
        hub = self.hub
        return hub.decide(hub.cluster.snapshot)

    def close(self) -> None:
        """Cancel this client's calls."""
        self.closed = True
        flights = list(self.flights) if self._registry is registry.current else []
        for flight in flights:
            flight.cancel(Reason.CLOSED)
        self._detach()

    def _detach(self) -> None:
        self._hub.clients.discard(self._token)
        if not self._hub.is_inherited:
            self._hub.monitor.client_left()

    def __del__(self) -> None:
        if hasattr(self, "_hub"):
            self._detach()
