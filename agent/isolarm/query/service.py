"""The queries and the feedback command that the API and the page run on the engine's thread."""

import heapq
import importlib.metadata
import time
from typing import Protocol

from msgspec.structs import replace

from isolarm.alerting.manager import AlertManager
from isolarm.api import Alert, InputError
from isolarm.query.actions import GroupActions, explain_unacceptable
from isolarm.query.incidents import IncidentReader
from isolarm.query.models import (
    FeedbackRequest,
    IncidentReport,
    IncidentSearch,
    Page,
    SourceReport,
    Status,
    StreamReport,
    StreamSearch,
    WorkerReport,
    to_datetime,
)
from isolarm.store.incidents import Incident
from isolarm.util.masking import to_printable

MAX_STATUS_INCIDENTS = 10
_CATEGORIES = ("critical", "warning", "held")


class SourceView(Protocol):
    """Access to the sources, which are local in a daemon and remote in a cluster."""

    def list_source_names(self) -> list[str]: ...

    def list_source_reports(self, now: float) -> list[SourceReport]: ...

    def list_worker_reports(self) -> list[WorkerReport]: ...

    def search_streams(self, search: StreamSearch, now: float) -> Page[StreamReport]: ...

    def refresh_charts(self, alert: Alert) -> Alert:
        """Extend the charts of a firing `alert` to the latest window, where that is local."""

    def record_feedback(self, incident: Incident) -> list[Alert]:
        """Pass the verdict of `incident` to detection; return the alerts whose muting changed."""

    def accept_incident(self, alert: Alert) -> None:
        """Pass an open incident to detection, which resolves it: at once, or later in a cluster.

        Raise `InputError` if detection is known to have resolved nothing.
        """


class QueryService:
    def __init__(self, alerts: AlertManager, sources: SourceView, started_at: float) -> None:
        self.alerts, self.sources, self._started_at = alerts, sources, started_at
        self._version = importlib.metadata.version("isolarm")
        self.incidents = IncidentReader(
            alerts.store, lambda incident_id: alerts.find_suppression(incident_id, time.time())
        )
        self.actions = GroupActions(self)

    def get_status(self) -> Status:
        alerts, now = self.alerts, time.time()
        ranked = [
            (self._rank_alert(alert, now), -alert.started_at.timestamp(), alert.id)
            for alert in alerts.list_open_alerts()
        ]
        ranks = [rank for rank, *_ in ranked]
        urgent = [
            alerts.store.get(key) for *_, key in heapq.nsmallest(MAX_STATUS_INCIDENTS, ranked)
        ]
        reports = self.incidents.build_reports([incident for incident in urgent if incident])
        return Status(
            version=self._version,
            started_at=to_datetime(self._started_at),
            as_of=to_datetime(now),
            open={category: ranks.count(rank) for rank, category in enumerate(_CATEGORIES)},
            incidents=[report.remove_charts() for report in reports],
            problems=alerts.list_health_alerts(),
            sources=self.sources.list_source_reports(now),
            sinks=alerts.dispatcher.list_sink_statuses(),
            silences=alerts.silencer.list_silences(now),
            unannounced=alerts.unannounced.value,
            workers=self.sources.list_worker_reports(),
        )

    def get_incident(self, id_prefix: str) -> IncidentReport:
        """Return an incident, with its charts up to date."""
        return self._refresh_charts(self.incidents.get(id_prefix))

    def search_incidents(self, search: IncidentSearch) -> Page[IncidentReport]:
        """Return one page of incidents, with their charts up to date."""
        page = self.incidents.search(search)
        return Page([self._refresh_charts(report) for report in page.items], page.total)

    def record_feedback(self, id_prefix: str, feedback: FeedbackRequest | None) -> IncidentReport:
        """Set the verdict on an incident, or remove it if `feedback` is None."""
        incident, now = self.alerts.store.get_by_prefix(id_prefix), time.time()
        alert = incident.alert
        if feedback:
            note = to_printable(feedback.note or "").strip() or None
            incident = Incident(alert, incident.announced, feedback.verdict, note, alert.severity)
        elif incident.verdict:
            incident = Incident(alert, incident.announced)
        else:
            raise InputError(f"incident {alert.id} has no verdict to undo")
        changed_alerts = self.sources.record_feedback(incident)
        self.alerts.update_incident(incident, now)
        self.alerts.update_muting(changed_alerts, now)
        return self.get_incident(alert.id)

    def accept_incident(self, id_prefix: str) -> IncidentReport:
        """Take an open incident's current level as normal."""
        alert = self.alerts.store.get_by_prefix(id_prefix).alert
        if reason := explain_unacceptable(alert):
            raise InputError(f"incident {alert.id} cannot be accepted: {reason}")
        self.sources.accept_incident(alert)
        return self.get_incident(alert.id)

    def _refresh_charts(self, report: IncidentReport) -> IncidentReport:
        return replace(report, alert=self.sources.refresh_charts(report.alert))

    def _rank_alert(self, alert: Alert, now: float) -> int:
        suppression = self.alerts.find_suppression(alert.id, now)
        is_held = suppression is not None and suppression.is_requested
        return _CATEGORIES.index("held" if is_held else alert.severity)
