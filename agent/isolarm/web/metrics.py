"""The daemon's Prometheus metrics. They need no token, so they must contain no monitored data."""

from collections.abc import Iterator
from typing import Literal

from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.registry import Collector

from isolarm.query.models import Status

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4

_FAMILIES: dict[str, tuple[Literal["gauge", "counter"], str]] = {
    "info": ("gauge", "The version that is running."),
    "status_timestamp_seconds": ("gauge", "When the engine reported this status."),
    "open_incidents": ("gauge", "Open incidents: critical, warning or held back."),
    "problems": ("gauge", "Open alerts about the daemon's own health."),
    "silences": ("gauge", "Active silences."),
    "unannounced_incidents": ("counter", "Incidents that ended without a notification."),
    "source_up": ("gauge", "1 unless the source is failing."),
    "source_streams": ("gauge", "Streams."),
    "source_learning_streams": ("gauge", "Streams that are still warming up."),
    "source_series": ("gauge", "Series."),
    "source_last_window_timestamp_seconds": ("gauge", "The start of the latest window."),
    "source_lag_seconds": ("gauge", "The longest that any input can have been waiting."),
    "source_received": ("counter", "Records, rows and samples read."),
    "source_dropped": ("counter", "Input that was dropped."),
    "sink_up": ("gauge", "1 unless the sink is failing."),
    "sink_sent": ("counter", "Alerts delivered."),
    "sink_queued": ("gauge", "Alerts waiting to be sent."),
    "sink_failed": ("gauge", "Incidents whose alerts failed permanently."),
    "sink_dropped": ("counter", "Alerts that were dropped."),
}


def render_metrics(status: Status) -> bytes:
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


class _StatusCollector(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> list[Metric]:
        families = {
            name: Metric(f"isolarm_{name}", help_text, kind)
            for name, (kind, help_text) in _FAMILIES.items()
        }
        for name, labels, value in _iter_samples(self._status):
            family = families[name]
            suffix = "_total" if family.type == "counter" else ""
            family.add_sample(family.name + suffix, labels, value)
        return list(families.values())


def _iter_samples(status: Status) -> Iterator[tuple[str, dict[str, str], float]]:
    yield "info", {"version": status.version}, 1
    yield "status_timestamp_seconds", {}, status.as_of.timestamp()
    yield "problems", {}, len(status.problems)
    yield "silences", {}, len(status.silences)
    for state, count in status.open.items():
        yield "open_incidents", {"state": state}, count
    for reason, count in status.unannounced.items():
        yield "unannounced_incidents", {"reason": reason}, count
    for source in status.sources:
        labels = {"source": source.name}
        yield "source_up", labels, source.state != "failing"
        yield "source_streams", labels, source.streams
        yield "source_learning_streams", labels, source.learning
        yield "source_series", labels, source.series
        yield "source_lag_seconds", labels, source.lag
        if source.last_window:
            yield "source_last_window_timestamp_seconds", labels, source.last_window.timestamp()
        for kind, count in source.received.items():
            yield "source_received", labels | {"kind": kind}, count
        for reason, count in source.dropped.items():
            yield "source_dropped", labels | {"reason": reason}, count
    for sink in status.sinks:
        labels = {"sink": sink.name}
        yield "sink_up", labels, sink.healthy
        yield "sink_sent", labels, sink.sent
        yield "sink_queued", labels, sink.queued
        yield "sink_failed", labels, sink.failed
        for reason, count in sink.dropped.items():
            yield "sink_dropped", labels | {"reason": reason}, count
