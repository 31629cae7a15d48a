"""Groups each stream's anomalous windows into incidents, which open once and resolve once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from isolarm.api import Alert, Chart, Labels
from isolarm.api.alerts import Severity
from isolarm.engine.detection import tuning
from isolarm.engine.detection.feedback import FeedbackStore
from isolarm.engine.detection.thresholds import CRITICAL_MARGIN
from isolarm.engine.detection.window import ScoredWindow
from isolarm.engine.explanation.metrics import explain_anomaly, explain_breach
from isolarm.engine.incidents.alerts import create_alert, create_resolution, get_labels, to_datetime
from isolarm.engine.incidents.incident import Incident, count_resolve_windows
from isolarm.state import SavedDict, State

CASCADE_WINDOWS = 8
"""Metrics that become anomalous within this many windows of the first belong to its incident."""
SEPARATE_EXCESS = 2 * tuning.GROSS_RATIO
"""Later, a metric with this tail excess that is part of no open incident opens its own."""
EVENT_GAP_FRACTION = 0.6
"""After this fraction of the time that resolves an event, another one is a new incident."""
MAX_OPEN_INCIDENTS = 8
MAX_RECURRENCE_SECONDS = 13 * 3600.0
"""Incidents on the same metrics that begin this close together may be one recurring problem."""

Explainer = Callable[[], dict[str, Any]]


class IncidentTracker:
    def __init__(self, source: str, feedback: FeedbackStore, state: State) -> None:
        self._source, self._feedback = source, feedback
        self.alerts = SavedDict(state.get_child("alerts"), str, Alert)
        """Each open incident, by id, as it opened or last escalated."""
        self._incidents = SavedDict(state.get_child("incidents"), str, Incident)
        self._recent_starts = SavedDict(
            state.get_child("recent starts"), Labels, list[tuple[float, list[str]]]
        )
        """When a stream's latest incidents began, and on which metrics."""
        self.by_stream: dict[Labels, dict[str, Incident]] = {}
        """The open incidents of each stream that has any, by id, oldest first."""
        for key, incident in sorted(self._incidents.items(), key=lambda item: item[1].sequence):
            self.by_stream.setdefault(get_labels(self.alerts[key]), {})[key] = incident
        self._active_ids: set[str] = set()
        """The incidents that the current window continues."""

    def track_window(self, window: ScoredWindow) -> list[Alert]:
        """Return the alerts that `window` causes."""
        self._active_ids.clear()
        alerts = []
        for column in np.flatnonzero(window.get_field("is_breached")).tolist():
            alerts += self._handle_breach(window, column)
        # To continue an incident, the built-in votes suffice.
        is_open = window.labels in self.by_stream
        if (
            window.builtin_score >= window.threshold
            if is_open
            else window.reaches(window.threshold)
        ):
            alerts += self._handle_anomaly(window)
        for key, incident in list(self.by_stream.get(window.labels, {}).items()):
            is_active = key in self._active_ids or incident.is_ongoing(window)
            if is_active and self.alerts[key].muted and self._has_outgrown(key, window):
                explain = partial(explain_anomaly, window, window.blame)
                alerts += self._escalate(key, window, "warning", explain, unmute=True)
            incident.advance(window, is_active=is_active)
            self._incidents.mark_changed(key)
            if incident.quiet_count >= incident.resolve_after_windows:
                alerts.append(self.resolve(key, incident.end, incident.get_resolution(window)))
        return alerts

    def resolve(self, key: str, end: float, resolution: str) -> Alert:
        alert = self.alerts.pop(key)
        charts = self._incidents.pop(key).create_charts(alert)
        labels = get_labels(alert)
        del self.by_stream[labels][key]
        if not self.by_stream[labels]:
            del self.by_stream[labels]
        return create_resolution(alert, end, resolution, charts=charts)

    def remove_stream(self, labels: Labels, end: float, resolution: str) -> list[Alert]:
        self._recent_starts.pop(labels, None)
        return [self.resolve(key, end, resolution) for key in list(self.by_stream.get(labels, ()))]

    def get_charts(self, key: str) -> list[Chart]:
        return self._incidents[key].create_charts(self.alerts[key]) if key in self.alerts else []

    def _handle_breach(self, window: ScoredWindow, column: int) -> list[Alert]:
        name, severity = window.columns.names[column], window.columns.rules[column].limit_severity
        explain = partial(explain_breach, window, column)
        if key := self._find_breach_owner(window, column):
            alerts = self._escalate(key, window, severity, explain, unmute=True)
        else:
            alerts = [self._open(window, severity, explain, [name])]
            key = alerts[0].id
        self._active_ids.add(key)
        incident = self._incidents[key]
        if not window.columns.rules[column].is_user_limit:
            incident.last_event_window = incident.window_count
        for names in (incident.metrics, incident.breached_metrics):
            if name not in names:
                names.append(name)
        return alerts

    def _find_breach_owner(self, window: ScoredWindow, column: int) -> str | None:
        """A user's limit joins an incident only if that sends an alert which names it."""
        name, rule = window.columns.names[column], window.columns.rules[column]
        incidents = self.by_stream.get(window.labels, {})
        is_full = len(incidents) >= MAX_OPEN_INCIDENTS
        if not rule.is_user_limit:
            return self._find_event_owner(window, is_full=is_full)
        for key, incident in reversed(incidents.items()):
            if name in incident.breached_metrics:
                return key
        for key, incident in reversed(incidents.items()):
            is_related = name in incident.metrics or not incident.window_count
            escalates = rule.limit_severity == "critical" != self.alerts[key].severity
            if is_full or (is_related and escalates):
                return key
        return None

    def _find_event_owner(self, window: ScoredWindow, *, is_full: bool) -> str | None:
        """An event joins recent events or a young incident. A long anomaly must not hide it."""
        max_gap = round(EVENT_GAP_FRACTION * count_resolve_windows(window.step, is_event=True))
        for key, incident in reversed(self.by_stream.get(window.labels, {}).items()):
            if incident.last_event_window is None:
                is_related = incident.is_event or incident.window_count < CASCADE_WINDOWS
                is_related &= incident.quiet_count < max_gap
            else:
                is_related = incident.window_count - incident.last_event_window <= max_gap
            if is_full or is_related:
                return key
        return None

    def _handle_anomaly(self, window: ScoredWindow) -> list[Alert]:
        names, blame = window.columns.names, window.blame
        is_involved = (window.ratios.max(axis=1) > tuning.EXCURSION_RATIO) | (
            blame >= blame.max() / 4
        )
        incidents = self.by_stream.get(window.labels, {})
        owners = {name: key for key, incident in incidents.items() for name in incident.metrics}
        is_new = np.zeros(len(names), bool)
        for column in np.flatnonzero(is_involved).tolist():
            if owner := owners.get(names[column]):
                self._active_ids.add(owner)
            is_new[column] = not owner or self._is_surpassed(owner, window, column)
        new_metrics = [names[column] for column in np.flatnonzero(is_new).tolist()]

        newest = next(reversed(incidents), None)
        if newest is None:
            explain = partial(explain_anomaly, window, blame)
            return [self._open(window, self._get_severity(window), explain, new_metrics)]
        if incidents[newest].window_count < CASCADE_WINDOWS and not self.alerts[newest].muted:
            incidents[newest].metrics += new_metrics
        elif new_metrics and len(incidents) < MAX_OPEN_INCIDENTS:
            is_separate = window.excesses[is_new].max() >= SEPARATE_EXCESS
            if is_separate and window.reaches(window.threshold):
                explain = partial(explain_anomaly, window, blame * is_new)
                return [self._open(window, self._get_severity(window), explain, new_metrics)]

        key = owners.get(names[int(blame.argmax())], newest)
        self._active_ids.add(key)
        if (
            self.alerts[key].severity == "critical"
            or window.builtin_score <= incidents[key].max_score
        ):
            return []
        incidents[key].max_score = window.builtin_score
        explain = partial(explain_anomaly, window, blame)
        return self._escalate(key, window, self._get_severity(window), explain, unmute=False)

    def _get_severity(self, window: ScoredWindow) -> Severity:
        return "critical" if window.reaches(window.threshold + CRITICAL_MARGIN) else "warning"

    def _is_surpassed(self, key: str, window: ScoredWindow, column: int) -> bool:
        """Return whether `column` leads the incident, and now has a different problem."""
        incident = self._incidents[key]
        is_lead = incident.lead == window.columns.names[column]
        if not is_lead or incident.window_count < CASCADE_WINDOWS or incident.breached_metrics:
            return False
        is_critical = self.alerts[key].severity == "critical"
        return incident.is_surpassed(window, column, is_critical=is_critical)

    def _create_alert(self, window: ScoredWindow, severity: Severity, explain: Explainer) -> Alert:
        fields = explain()
        fields.update(severity=severity, measured_at=to_datetime(window.end))
        subject = f"{fields['trigger']} {fields['causes'][0].metric}"
        return create_alert(
            self._source, window.labels, subject, window.start, window.end, **fields
        )

    def _open(
        self, window: ScoredWindow, severity: Severity, explain: Explainer, metrics: list[str]
    ) -> Alert:
        alert = self._feedback.apply(self._create_alert(window, severity, explain))
        incidents = self.by_stream.setdefault(window.labels, {})
        sequence = max((incident.sequence for incident in incidents.values()), default=0) + 1
        incident = Incident.create(alert, metrics, window, sequence)
        for earlier in incidents.values():
            if earlier.lead == incident.lead:
                incident.max_offsets = earlier.max_offsets
        if not incident.is_limit:
            incident.await_recurrence(self._record_start(window, incident))
        self._active_ids.add(alert.id)
        self.alerts[alert.id] = alert
        self._incidents[alert.id] = incidents[alert.id] = incident
        return alert

    def _record_start(self, window: ScoredWindow, incident: Incident) -> list[float]:
        """Return the windows between the latest starts on the same lead, while they are close."""
        starts = self._recent_starts.get(window.labels, [])
        times = [time for time, metrics in starts if incident.lead in metrics][-2:]
        latest = window.start, list(incident.metrics)
        self._recent_starts[window.labels] = [*starts[1 - MAX_OPEN_INCIDENTS :], latest]
        gaps: list[float] = []
        for gap in np.diff([*times, window.start]).tolist():
            gaps = [*gaps, gap / window.step] if 0 < gap < MAX_RECURRENCE_SECONDS else []
        return gaps

    def _has_outgrown(self, key: str, window: ScoredWindow) -> bool:
        distances = dict(zip(window.columns.names, np.abs(window.offsets).tolist(), strict=True))
        duration = self._incidents[key].window_count * window.step
        return self._feedback.has_outgrown(self.alerts[key], distances, duration)

    def _escalate(
        self,
        key: str,
        window: ScoredWindow,
        severity: Severity,
        explain: Explainer,
        *,
        unmute: bool,
    ) -> list[Alert]:
        """Return an escalation, which describes `window`, if the severity or muting changes."""
        previous = self.alerts[key]
        is_worse = severity == "critical" != previous.severity
        if not is_worse and not (unmute and previous.muted):
            return []
        alert = self._create_alert(window, "critical" if is_worse else previous.severity, explain)
        kept = (
            "id",
            "started_at",
            "detected_at",
            "note",
            *(() if unmute else ("muted", "muted_by")),
        )
        self.alerts[key] = replace(alert, **{name: getattr(previous, name) for name in kept})
        self._incidents[key].add_traces(alert.charts)
        return [replace(self.alerts[key], event="escalated")]
