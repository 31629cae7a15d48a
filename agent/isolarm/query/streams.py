"""Describes the sources and streams of local pipelines."""

import bisect
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from isolarm.api import Alert, Ints
from isolarm.delivery.suppression import Suppression
from isolarm.engine.detection.status import StreamStatuses
from isolarm.engine.pipeline import Pipeline
from isolarm.query.models import (
    Page,
    SourceReport,
    SourceState,
    StreamReport,
    StreamSearch,
    StreamState,
    to_datetime,
)
from isolarm.util.formatting import format_stream_name

_STATES: tuple[StreamState, ...] = ("incident", "silent", "learning", "normal")
_SORT_RANKS = np.array([0, 0, 1, 2])


def describe_source(pipeline: Pipeline, source_type: str) -> SourceReport:
    counts, ingestor = pipeline.count_streams(), pipeline.ingestor
    state: SourceState = "watching"
    if pipeline.backlog:
        state = "catching up"
    elif counts.learning == counts.streams:
        state = "learning" if counts.streams else "waiting"
    return SourceReport(
        name=pipeline.name,
        type=source_type,
        state=state,
        formats=sorted(ingestor.parsers.formats),
        step=ingestor.step,
        streams=counts.streams,
        learning=counts.learning,
        warm_up_seconds=counts.warm_up_seconds,
        series=counts.series,
        last_window=to_datetime(counts.last_window) if counts.streams else None,
        received=dict(+ingestor.received),
        dropped=dict(+ingestor.skipped),
    )


def search_streams(
    pipelines: Iterable[Pipeline],
    open_alerts: Iterable[Alert],
    search: StreamSearch,
    find_suppression: Callable[[str, Mapping[str, str]], Suppression | None] = lambda *_: None,
) -> Page[StreamReport]:
    """Return one page of the matching streams, those with an incident first."""
    alerts: dict[str | None, Alert] = {alert.id: alert for alert in open_alerts}
    sources = [
        (pipeline, statuses)
        for pipeline in pipelines
        if search.source in (None, pipeline.name) and (statuses := pipeline.get_stream_statuses())
    ]
    parts = [np.empty((3, 0), np.int64)]
    for number, (pipeline, statuses) in enumerate(sources):
        states = _compute_states(statuses, alerts)
        indices = _find_matches(pipeline, statuses, states, search)
        parts.append(np.array([np.full(len(indices), number), indices, states[indices]]))
    matches = np.concatenate(parts, axis=1).T
    page = np.argsort(_SORT_RANKS[matches[:, 2]], kind="stable")[search.offset :][: search.limit]
    reports = []
    for number, index, state_code in matches[page].tolist():
        pipeline, statuses = sources[number]
        stream = statuses.get_status(statuses.labels[index])
        labels = stream.labels | pipeline.settings.labels
        alert, suppression = alerts.get(stream.incident), find_suppression(pipeline.name, labels)
        report = StreamReport(
            source=pipeline.name,
            labels=labels,
            state=_STATES[state_code],
            metrics=stream.metrics,
            windows=stream.windows,
            last_window=to_datetime(stream.last_window),
            warm_up=stream.warm_up,
            warm_up_seconds=stream.warm_up_seconds,
            drift=stream.drift,
            score=stream.score,
            threshold=stream.threshold,
            incident=stream.incident,
            severity=alert.severity if alert else None,
            quiet=str(suppression) if suppression else None,
        )
        reports.append(report)
    return Page(reports, len(matches))


def _compute_states(statuses: StreamStatuses, alerts: Mapping[str | None, Alert]) -> Ints:
    """Return each stream's index into `_STATES`."""
    states = np.where(statuses.is_learning, _STATES.index("learning"), _STATES.index("normal"))
    for labels, incident_id in statuses.incidents.items():
        if alert := alerts.get(incident_id):
            state = _STATES.index("silent" if alert.trigger == "silence" else "incident")
            states[bisect.bisect_left(statuses.labels, labels)] = state
    return states


def _find_matches(
    pipeline: Pipeline, statuses: StreamStatuses, states: Ints, search: StreamSearch
) -> Ints:
    indices = np.arange(len(states))
    if search.show:
        indices = indices[states == _STATES.index(search.show)]
    if terms := search.q.lower().split():
        static_labels = pipeline.settings.labels
        names = (
            format_stream_name(pipeline.name, dict(statuses.labels[index]) | static_labels).lower()
            for index in indices.tolist()
        )
        indices = indices[
            np.fromiter((all(term in name for term in terms) for name in names), bool)
        ]
    return indices
