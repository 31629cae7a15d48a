"""The daemon's own pipelines, as a `SourceView` for queries."""

import time
from functools import partial

from msgspec.structs import replace

from isolarm.api import Alert, InputError
from isolarm.daemon.state import DaemonState, log_alerts
from isolarm.query.models import (
    Page,
    SourceReport,
    StreamReport,
    StreamSearch,
    WorkerReport,
    to_datetime,
)
from isolarm.query.streams import describe_source, search_streams
from isolarm.store.incidents import Incident


class LocalSourceView:
    def __init__(self, daemon: DaemonState) -> None:
        self._daemon, self._pipelines = daemon, daemon.pipelines

    def list_source_names(self) -> list[str]:
        return list(self._pipelines)

    def list_source_reports(self, now: float) -> list[SourceReport]:
        return [self._describe_source(name, now) for name in self._pipelines]

    def list_worker_reports(self) -> list[WorkerReport]:
        return []

    def search_streams(self, search: StreamSearch, now: float) -> Page[StreamReport]:
        alerts = self._daemon.alerts
        find = partial(alerts.silencer.find_suppression, now=now)
        return search_streams(self._pipelines.values(), alerts.list_open_alerts(), search, find)

    def refresh_charts(self, alert: Alert) -> Alert:
        pipeline = self._pipelines.get(alert.source)
        return pipeline.refresh_charts(alert) if pipeline else alert

    def record_feedback(self, incident: Incident) -> list[Alert]:
        if pipeline := self._pipelines.get(incident.alert.source):
            return pipeline.record_feedback(incident.alert, incident.verdict, incident.note)
        return []

    def accept_incident(self, alert: Alert) -> None:
        pipeline = self._pipelines.get(alert.source)
        if not (pipeline and pipeline.accept_incident(alert)):
            raise InputError(
                f"incident {alert.id} cannot be accepted: one of its metrics has breached a fixed"
                " limit, or its source no longer tracks it"
            )
        log_alerts(self._daemon.alerts.process_alerts(time.time()))

    def _describe_source(self, name: str, now: float) -> SourceReport:
        pipeline, health = self._pipelines[name], self._daemon.health[name]
        report = describe_source(pipeline, self._daemon.config.sources[name].name)
        return replace(
            report,
            state="failing" if health.is_failing(now) else report.state,
            lag=round(pipeline.compute_lag(now), 1),
            last_error=health.last_error,
            last_error_at=to_datetime(health.last_error_at) if health.last_error_at else None,
        )
