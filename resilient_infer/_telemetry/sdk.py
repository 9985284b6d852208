"""What we record with, given the providers that the program has set up."""

from __future__ import annotations

import functools
import os
from importlib.metadata import PackageNotFoundError, version

from opentelemetry import context, metrics, trace

from . import names
from .calls import Origin
from .harmless import harmless
from .metrics import Clusters, Metrics


class Sdk:
    def __init__(self, tracer: trace.Tracer | None, metrics: Metrics) -> None:
        self.tracer, self.metrics = tracer, metrics

    @harmless
    def origin(self) -> Origin:
        return Origin(self.tracer, self.metrics, context.get_current())


_by_provider: dict[int, tuple[object, Metrics]] = {}


def current(clusters: Clusters) -> Sdk | None:
    if names.SCOPE in map(str.strip, os.environ.get(names.DISABLED, "").split(",")):
        return None
    tracers, meters = trace.get_tracer_provider(), metrics.get_meter_provider()
    has_traces = not isinstance(tracers, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
    # The providers that come with OpenTelemetry's API record nothing.
    has_metrics = not type(meters).__module__.startswith("opentelemetry.metrics")
    if not (has_traces or has_metrics):
        return None
    if id(meters) not in _by_provider:  # instruments are made once, though a tracer may come later
        meter = meters.get_meter(names.SCOPE, _version()) if has_metrics else metrics.NoOpMeter(names.SCOPE)
        _by_provider.setdefault(id(meters), (meters, Metrics(meter, clusters)))
    return Sdk(tracers.get_tracer(names.SCOPE, _version()) if has_traces else None, _by_provider[id(meters)][1])


@functools.cache
def _version() -> str:
    try:
        return version("resilient-infer")
    except PackageNotFoundError:
        return ""
