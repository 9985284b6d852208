"""Names one port of a Kubernetes Service."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ServicePort:
    service: str
    namespace: str | None  # None for the pod's own, or that of the kubeconfig's context
    port: int | str | None  # None if the service has only one
