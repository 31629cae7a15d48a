"""The one owner of open incidents, in the daemon, a cluster's notifier and replay."""

import functools
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from datetime import tzinfo

import numpy as np
import structlog
from msgspec.structs import replace

from isolarm.alerting.action_tokens import ActionTokens
from isolarm.alerting.group_log import GroupLog
from isolarm.alerting.notifications import AlertRouter, OpenIncident
from isolarm.api import Alert
from isolarm.api.alerts import Severity
from isolarm.correlation.correlator import Correlator
from isolarm.correlation.down_targets import DownTargets
from isolarm.delivery.dispatcher import Dispatcher
from isolarm.delivery.health import create_health_alert
from isolarm.delivery.inhibition import InhibitorIndex
from isolarm.delivery.queues import IncidentQueue
from isolarm.delivery.settings import HEALTH_SOURCE, AlertSettings, SinkSpec
from isolarm.delivery.silencer import Silencer
from isolarm.delivery.suppression import Suppression, SuppressionReason
from isolarm.engine.events import resolve_alert
from isolarm.engine.explanation import copy_explanation
from isolarm.engine.signals import Signals
from isolarm.state import Record, SavedDict, State
from isolarm.state.retention_clock import RetentionClock
from isolarm.store.incidents import Incident, IncidentStore

MAX_OPEN_INCIDENTS = 50_000
"""Beyond this count, the oldest announced incident is resolved."""
IMMEDIATE_HEALTH_UPDATES, HEALTH_UPDATE_SECONDS = 3, 600.0
"""After this many new causes of one health incident, further ones are sent this far apart."""
MAX_HEALTH_CAUSES = 100

log = structlog.get_logger()


class AlertManager:
    """Records incidents, suppresses them or routes their alerts. It reads no clock."""

    def __init__(
        self,
        settings: AlertSettings,
        sinks: Mapping[str, SinkSpec],
        zone: tzinfo,
        state: State,
        store: IncidentStore,
        router: AlertRouter | None = None,
    ) -> None:
        """A `router` replaces the sinks, as in replay."""
        self.store = store
        self._open = SavedDict(state.get_child("open"), str, OpenIncident)
        self._unannounced_open = {
            incident.alert.id: incident.alert for incident in store.list_open(self._open)
        }
        """Open incidents of sources that are still reading their history."""
        self._received: list[tuple[Alert, bool]] = []
        self._signals, self._history_signals = Signals(), Signals()
        self._health_ids = {
            frozenset(incident.alert.labels.items()): incident_id
            for incident_id, incident in self._open.items()
            if incident.alert.source == HEALTH_SOURCE
        }
        self._health_causes: dict[str, deque[str]] = {}
        """The causes that have been sent, by the id of an open health incident."""
        self.retention_clock = RetentionClock(state.get_child("retention clock"))
        store.retention_time = self.retention_clock.time
        self.health_labels: dict[str, str] = {}
        """Labels that are added to every health alert."""
        self.unannounced = Record(state, "unannounced", dict[str, int], {})
        """The incidents that ended without any notification, by `SuppressionReason`."""
        self.silencer = Silencer(settings.maintenance, zone, state.get_child("silences"))
        self.correlator = Correlator(state.get_child("correlation"))
        self._down_targets = DownTargets(
            self._select_open_sinks, self._open, state.get_child("down targets")
        )
        self.groups = GroupLog(self.correlator, state.get_child("group log"))
        self.action_tokens = ActionTokens(self.correlator, state.get_child("action tokens"))
        self.dispatcher = Dispatcher(
            state.get_child("sinks"), self.report_health, self.groups.get_group
        )
        self._router = router or self.dispatcher
        self.reconfigure(settings, sinks, zone)
        self._group_migrated_incidents()

    def reconfigure(
        self, settings: AlertSettings, sinks: Mapping[str, SinkSpec], zone: tzinfo
    ) -> None:
        """Apply a new config. A new sink is notified of an open incident at its next alert."""
        self.settings, self.sinks, self.zone = settings, sinks, zone
        self.correlator.configure(settings.correlation)
        self.silencer.maintenance, self.silencer.zone = settings.maintenance, zone
        for sink, queues in self.dispatcher.configure(settings, sinks).items():
            self._reroute_queues(sink, queues)
        self._index_inhibitors()

    def handle_alerts(self, alerts: Iterable[Alert], *, announce: bool) -> None:
        """Buffer `alerts` until `process_alerts`, so that simultaneous ones can inhibit others."""
        self._received += [(alert, announce) for alert in alerts]

    def handle_signals(self, signals: Signals, *, announce: bool) -> None:
        """Buffer movements and changes until `process_alerts`."""
        (self._signals if announce else self._history_signals).extend(signals)

    def process_alerts(self, now: float) -> list[Alert]:
        """Record and route the buffered alerts, and return those that were to be announced."""
        received, self._received = self._received, []
        signals, self._signals = self._signals, Signals()
        self.correlator.learn_signals(self._history_signals, now)
        self._history_signals = Signals()
        alerts = []
        for alert, announce in received:
            self._unannounced_open.pop(alert.id, None)
            if announce:
                alerts.append(alert)
                continue
            incident = self._record_alert(alert, False, now)
            if alert.status == "firing":
                self._unannounced_open[alert.id] = incident.alert
        alerts += self._down_targets.pop_released(now)
        alerts += self.correlator.pop_joint_resolutions(now, self._down_targets.is_target_down)
        alerts = self._down_targets.merge_alerts(alerts, now)
        announced = [
            alert
            if alert.source == HEALTH_SOURCE
            else self._record_alert(alert, True, now).outgoing_alert
            for alert in self.correlator.add_alerts(alerts, now, signals)
        ]
        self._route_alerts(announced, now)
        for group_id in self.correlator.pop_revised_ids():
            self._announce_suspects(group_id, now)
        return announced

    def resolve_source(self, source: str, resolution: str, now: float) -> None:
        """Buffer a resolution for each open incident of `source`."""
        self._down_targets.remove_source(source)
        for alert in self.list_open_alerts():
            if alert.source == source and (incident := self.store.get(alert.id)):
                resolved = resolve_alert(incident.alert, resolution, now)
                self.handle_alerts([resolved], announce=incident.announced)

    def update_incident(self, incident: Incident, now: float) -> None:
        """Store a changed verdict or muting, and route the incident again if it is open."""
        self.store.put(incident, now)
        if incident.announced and incident.alert.status == "firing":
            self._route_alerts([incident.outgoing_alert], now)

    def update_muting(self, alerts: Iterable[Alert], now: float) -> None:
        """Copy the muting of `alerts`, which feedback has changed, to their incidents."""
        for alert in alerts:
            if incident := self.store.get(alert.id):
                updated = replace(incident.alert, muted=alert.muted, muted_by=alert.muted_by)
                self.update_incident(replace(incident, alert=updated), now)

    def report_health(
        self,
        labels: Mapping[str, str],
        problem: str | None,
        now: float,
        severity: Severity = "warning",
        *,
        is_new_event: bool = False,
    ) -> None:
        """Open or update the health incident with `labels`, or resolve it if `problem` is None.

        An update is sent if `problem` has a new cause, or if `is_new_event`.
        """
        labels = {**self.health_labels, **labels}
        key = frozenset(labels.items())
        incident = self._open.get(self._health_ids.get(key, ""))
        if problem and not incident:
            alert = create_health_alert(labels, problem, now, severity)
            if not self._down_targets.is_covered(alert, now):
                self._health_ids[key] = alert.id
                self._route_health_alert(alert, now)
        elif incident and not problem:
            del self._health_ids[key]
            self._health_causes.pop(incident.alert.id, None)
            self._route_health_alert(resolve_alert(incident.alert, "recovered", now), now)
        elif incident and problem and (is_new_event or problem != incident.alert.summary):
            self._update_health_incident(incident, problem, is_new_event, now)

    def tick(self, now: float) -> None:
        """Send reminders, escalations, and the alerts whose suppression has ended."""
        self.store.retention_time = self.retention_clock.update(now)
        self.silencer.expire(self.retention_clock.time)
        self.groups.expire(now)
        self._send_due_alerts(now)
        self.dispatcher.tick(now)
        for labels in [dict(key) for key in self._health_ids]:
            if "sink" in labels and not self.dispatcher.is_failing(labels["sink"], now):
                self.report_health(labels, None, now)

    def list_open_alerts(self) -> list[Alert]:
        """Return the latest alert of each open incident, except health incidents."""
        announced = (incident.alert for incident in self._open.values())
        alerts = [alert for alert in announced if alert.source != HEALTH_SOURCE]
        return [*alerts, *self._unannounced_open.values()]

    def list_health_alerts(self) -> list[Alert]:
        return [self._open[key].alert for key in self._health_ids.values() if key in self._open]

    def find_suppression(self, incident_id: str, now: float) -> Suppression | None:
        """Return why an open incident sends no alerts at `now`, if it does not."""
        incident = self._open.get(incident_id)
        if incident is None:
            return None
        if suppression := self._find_requested_suppression(incident.alert, now):
            return suppression
        is_routed = incident.notified_sinks or self._router.select_sinks(incident.alert)
        return None if is_routed else Suppression(SuppressionReason.UNROUTED)

    def find_group_silence(self, group_id: str | None, now: float) -> Suppression | None:
        """Return the silence that an action on the group created, if it is in force at `now`."""
        silence_id = self.groups.get_silence_id(group_id)
        if silence_id and any(item.id == silence_id for item in self.silencer.list_silences(now)):
            return Suppression(SuppressionReason.SILENCE, silence_id)
        return None

    def _announce_suspects(self, group_id: str, now: float) -> None:
        """Send a group's new ranking, as an update of its first incident that has been sent."""
        for incident_id in self.correlator.list_incident_ids(group_id):
            incident = self._open.get(incident_id)
            if (
                incident
                and incident.notified_sinks
                and self._select_open_sinks(incident.alert, now)
            ):
                incident.alert = replace(incident.alert, group=self.groups.get_group(group_id))
                incident.send_update(self._router, now)
                self._open.mark_changed(incident_id)
                return

    def _route_health_alert(self, alert: Alert, now: float) -> None:
        alerts = self._down_targets.merge_alerts([alert], now)
        self._route_alerts(self.correlator.add_alerts(alerts, now), now)

    def _select_open_sinks(self, alert: Alert, now: float) -> list[str]:
        """Return the sinks that `alert` would be sent to, which is none if it is suppressed."""
        is_suppressed = self._find_requested_suppression(alert, now)
        return [] if is_suppressed else self._router.select_sinks(alert)

    def _group_migrated_incidents(self) -> None:
        """Give a group to each open incident from format 1 state, so that it can take actions."""
        migrated = [incident for incident in self._open.values() if incident.alert.group is None]
        if migrated:
            now = max(incident.received_at for incident in migrated)
            for alert in self.correlator.add_alerts([item.alert for item in migrated], now):
                self._open[alert.id].alert = alert
                self._open.mark_changed(alert.id)

    def _send_due_alerts(self, now: float) -> None:
        """Send the pending alerts, reminders and escalations of the open incidents."""
        interval = self.settings.remind_every
        has_escalations = any(route.escalate for route in self.settings.routes)
        get_group = functools.cache(self.groups.get_group)
        is_acknowledged = functools.cache(self.groups.is_acknowledged)
        measure_wait = functools.cache(self.groups.measure_unacknowledged_time)
        for incident_id, incident in self._open.items():
            if incident.is_pending:
                self._announce_incident(incident, now)
                continue
            needs_reminder = bool(interval) and now - incident.notified_at >= interval
            if not (needs_reminder or has_escalations):
                continue
            group_id = self.correlator.get_group_id(incident_id)
            if is_acknowledged(group_id) or self._find_requested_suppression(incident.alert, now):
                continue
            delays_by_sink = {
                sink: delay
                for delay, sink in self.dispatcher.list_escalations(incident.alert)
                if sink not in incident.notified_sinks
                if group_id and measure_wait(group_id, now) >= delay
            }
            if group_id and (needs_reminder or delays_by_sink):
                incident.alert = replace(incident.alert, group=get_group(group_id))
            if needs_reminder:
                incident.send_reminder(self._router, now)
            for sink, delay in delays_by_sink.items():
                incident.send_escalation(self._router, sink, delay, now)
            if needs_reminder or delays_by_sink:
                self._open.mark_changed(incident_id)

    def _update_health_incident(
        self, incident: OpenIncident, problem: str, is_new_event: bool, now: float
    ) -> None:
        alert, cause = incident.alert, _extract_cause(problem)
        initial_causes = deque([_extract_cause(alert.summary)], MAX_HEALTH_CAUSES)
        causes = self._health_causes.setdefault(alert.id, initial_causes)
        is_new = is_new_event or cause not in causes
        is_recent = 0 <= now - incident.notified_at < HEALTH_UPDATE_SECONDS
        if is_new and not is_new_event and is_recent and len(causes) > IMMEDIATE_HEALTH_UPDATES:
            return  # The caller reports a problem repeatedly, for as long as it lasts.
        incident.alert = replace(alert, summary=problem)
        self._open.mark_changed(alert.id)
        if is_new:
            causes.append(cause)
            if not self._find_requested_suppression(incident.alert, now):
                incident.send_update(self._router, now)

    def _record_alert(self, alert: Alert, announce: bool, now: float) -> Incident:
        incident = self.store.get(alert.id) or Incident(alert, announce)
        previous = incident.alert
        # The log lines behind an incident are gone when it resolves or is announced again.
        if alert.status == "resolved" or (alert.event == "opened" and previous.evidence):
            alert = copy_explanation(alert, previous)
        incident = replace(incident, alert=alert, announced=incident.announced or announce)
        self.store.put(incident, now)
        return incident

    def _route_alerts(self, alerts: Sequence[Alert], now: float) -> None:
        if not alerts:
            return
        silenced_ids = {alert.id for alert in alerts if self._was_silenced_throughout(alert)}
        for _ in silenced_ids:
            self._count_unannounced(SuppressionReason.ENDED_WHILE_SILENCED)
        alerts = [alert for alert in alerts if alert.id not in silenced_ids]
        self.groups.end_acknowledgements(alerts, self._open, now)
        alerts = [self.groups.add_actions(alert) for alert in alerts]
        self._index_inhibitors(alerts)
        for alert in alerts:
            if alert.status == "resolved":
                self._resolve_incident(alert, now)
                continue
            incident = self._open.setdefault(alert.id, OpenIncident(alert, now, now, {}, True, 0))
            incident.alert, incident.is_pending = alert, True
            self._open.mark_changed(alert.id)
            self._announce_incident(incident, now)
        while len(self._open) > MAX_OPEN_INCIDENTS:
            oldest = next(iter(self._open.values())).alert
            resolution = f"not followed beyond {MAX_OPEN_INCIDENTS} open incidents"
            (resolved,) = self.correlator.add_alerts([resolve_alert(oldest, resolution, now)], now)
            self._resolve_incident(resolved, now)
        self._index_inhibitors()

    def _announce_incident(self, incident: OpenIncident, now: float) -> None:
        # Another source may report the inhibiting incident slightly later, so wait for it.
        is_new = 0 <= now - incident.received_at < self.settings.group_wait
        if is_new and self._inhibitors.can_be_inhibited(incident.alert):
            return
        if not self._find_requested_suppression(incident.alert, now):
            incident.notify_sinks(self._router, now)
            self._open.mark_changed(incident.alert.id)

    def _resolve_incident(self, alert: Alert, now: float) -> None:
        incident = self._open.pop(alert.id, None)
        if incident is None:
            return
        suppression = self._find_requested_suppression(incident.alert, now)
        if incident.is_pending and not suppression:
            incident.notify_sinks(self._router, now)
        incident.send_resolution(self._router, alert, now)
        if not incident.notified_sinks:
            self._count_unannounced(
                suppression.reason if suppression else SuppressionReason.UNROUTED
            )

    def _reroute_queues(self, sink: str, queues: Mapping[str, IncidentQueue]) -> None:
        """Route again the open incidents that the removed `sink` had not yet been sent."""
        discarded_count = 0
        for incident_id, queue in queues.items():
            if queue.entries and (incident := self._open.get(incident_id)):
                incident.notified_sinks.pop(sink, None)
                incident.is_pending = True
                self._open.mark_changed(incident_id)
            elif queue.entries:
                discarded_count += len(queue.entries)
                self._count_unannounced(SuppressionReason.SINK_REMOVED)
        if queues:
            log.warning(
                "a sink was removed",
                sink=sink,
                discarded_alerts=discarded_count,
                left_unresolved=sum(queue.is_open_at_sink for queue in queues.values()),
            )

    def _was_silenced_throughout(self, alert: Alert) -> bool:
        """Return whether an incident that was detected late began and ended while silenced."""
        if alert.ended_at is None or alert.id in self._open:
            return False
        times = np.array([alert.started_at.timestamp(), alert.ended_at.timestamp() - 0.001])
        return not self.silencer.get_learnable_mask(alert.source, alert.labels, times).any()

    def _find_requested_suppression(self, alert: Alert, now: float) -> Suppression | None:
        if alert.muted:
            return Suppression(SuppressionReason.FEEDBACK)
        if suppression := self.silencer.find_alert_suppression(alert, now):
            return suppression
        # A group's silence covers the warnings that join it later, but no new critical incident.
        group_id = self.correlator.get_group_id(alert.id) if alert.severity == "warning" else None
        if suppression := self.find_group_silence(group_id, now):
            return suppression
        inhibitor = self._inhibitors.find_inhibitor(alert)
        return Suppression(SuppressionReason.INHIBITED, inhibitor.id) if inhibitor else None

    def _index_inhibitors(self, new_alerts: Iterable[Alert] = ()) -> None:
        alerts = {}
        if self.settings.inhibit:
            alerts = {key: incident.alert for key, incident in self._open.items()}
            alerts |= {alert.id: alert for alert in new_alerts if alert.status == "firing"}
        unmuted = (alert for alert in alerts.values() if not alert.muted)
        self._inhibitors = InhibitorIndex(self.settings.inhibit, unmuted)

    def _count_unannounced(self, reason: SuppressionReason) -> None:
        counts = self.unannounced.value
        self.unannounced.save(counts | {reason.value: counts.get(reason, 0) + 1})


def _extract_cause(problem: str) -> str:
    """Return `problem` without its numbers, which change while the cause stays the same."""
    return re.sub(r"\d+(?:[.,]\d+)*", "", problem)
