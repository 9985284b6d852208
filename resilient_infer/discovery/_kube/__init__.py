"""Finds the pods of a Kubernetes Service by watching its EndpointSlices."""

from __future__ import annotations

from .._source import Source
from .service import ServicePort


class KubeService(ServicePort):
    def source(self) -> Source:
        # The watch needs httpx and PyYAML, which programs with other targets should not have to load.
        from .watch import SliceSource

        return SliceSource(self)
