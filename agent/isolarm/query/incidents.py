"""Reads the incident table, with or without a running daemon."""

from collections.abc import Callable

from msgspec.structs import asdict

from isolarm.delivery.suppression import Suppression, SuppressionReason
from isolarm.query.models import IncidentReport, IncidentSearch, Page
from isolarm.store.incidents import Incident, IncidentStore


class IncidentReader:
    def __init__(
        self,
        store: IncidentStore,
        find_suppression: Callable[[str], Suppression | None] = lambda _incident_id: None,
    ) -> None:
        self._store, self._find_suppression = store, find_suppression

    def search(self, search: IncidentSearch, *, with_charts: bool = True) -> Page[IncidentReport]:
        incidents, total = self._store.search(
            search.q, search.show, search.stopped_by, search.limit, search.offset
        )
        reports = self.build_reports(incidents)
        return Page(reports if with_charts else [item.remove_charts() for item in reports], total)

    def get(self, id_prefix: str) -> IncidentReport:
        return self.build_reports([self._store.get_by_prefix(id_prefix)])[0]

    def build_reports(self, incidents: list[Incident]) -> list[IncidentReport]:
        has_false_verdict = any(incident.verdict == "false" for incident in incidents)
        stopped_counts = self._store.count_stopped() if has_false_verdict else {}
        return [
            self._build_report(item, stopped_counts.get(item.alert.id, 0)) for item in incidents
        ]

    def _build_report(self, incident: Incident, stopped_count: int) -> IncidentReport:
        alert, is_held = incident.alert, bool(incident.outgoing_alert.muted)
        not_sent = alert.muted if is_held else None
        if not incident.announced:
            not_sent = str(Suppression(SuppressionReason.HISTORY))
        elif not is_held and (suppression := self._find_suppression(alert.id)):
            not_sent, is_held = str(suppression), suppression.is_requested
        is_held = is_held and alert.status == "firing"
        return IncidentReport(
            **asdict(incident), not_sent=not_sent, stopped=stopped_count, is_held=is_held
        )
