"""The real OpenTelemetry SDK, recording in memory."""

import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from .waiting import wait_until

PREFIX = "resilient_infer."


class Recorded(SpanProcessor):
    def __init__(self):
        self.started, self.ended = [], []
        self.tracers = TracerProvider(shutdown_on_exit=False)
        self.tracers.add_span_processor(self)
        self._reader = InMemoryMetricReader()
        self.meters = MeterProvider([self._reader], shutdown_on_exit=False)
        self.span = self.tracers.get_tracer("test").start_as_current_span

    def on_start(self, span, parent_context=None):
        self.started.append(span)

    def on_end(self, span):
        self.ended.append(span)

    def below(self, parent):
        """Its children in the order in which they started, once they have ended."""
        found = [span for span in self.started if span.parent and span.parent.span_id == parent.context.span_id]
        wait_until(lambda: all(span.end_time for span in found), "the spans end")
        return found

    def points(self, name, **labels):
        data = self._reader.get_metrics_data()
        scopes = [scope for each in (data.resource_metrics if data else ()) for scope in each.scope_metrics]
        found = [metric for scope in scopes for metric in scope.metrics if metric.name in (PREFIX + name, name)]
        points = [point for metric in found for point in metric.data.data_points]
        return [point for point in points if labels.items() <= ours(point).items()]

    def total(self, name, **labels):
        """The sum of a counter, or the number of samples in a histogram."""
        return sum(point.count if hasattr(point, "count") else point.value for point in self.points(name, **labels))


def ours(item):
    return {name.removeprefix(PREFIX): value for name, value in item.attributes.items()}


@pytest.fixture
def sdk(monkeypatch):
    """The API lets a process set its providers only once, so this goes round it."""
    recorded = Recorded()
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", recorded.tracers)
    monkeypatch.setattr(metrics._internal, "_METER_PROVIDER", recorded.meters)
    yield recorded
    wait_until(lambda: len(recorded.started) == len(recorded.ended), "every span has ended")
