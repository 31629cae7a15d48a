"""The actions on a whole group, which the command line, the API, the page and chat share."""

import glob
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator, Field

from isolarm.api import Alert, Group, InputError, Options
from isolarm.api.findings import LimitBreach
from isolarm.api.groups import ActionKind
from isolarm.delivery.settings import StreamMatch
from isolarm.delivery.silencer import MAX_SILENCES, GroupScope
from isolarm.query.models import FeedbackRequest
from isolarm.store.incidents import UnknownIncidentError
from isolarm.util.masking import to_printable

if TYPE_CHECKING:
    from isolarm.query.service import QueryService

SILENCE_SECONDS = 3600.0
MAX_USER_LENGTH = 100


def _normalize_user(user: str) -> str:
    if normalized := to_printable(user).strip():
        return normalized
    raise ValueError("must not be blank")


class ActionRequest(Options):
    action: ActionKind
    user: Annotated[str, Field(max_length=MAX_USER_LENGTH), AfterValidator(_normalize_user)] = "api"
    """The name that is recorded with the action. It is not authenticated."""


def explain_unacceptable(alert: Alert) -> str | None:
    """Return the reason that an incident's level cannot be taken as normal, or None."""
    if alert.status != "firing":
        return "it has already resolved"
    if alert.trigger == "limit" or any(isinstance(item, LimitBreach) for item in alert.findings):
        return "it is beyond a fixed limit; change the limit in the config instead"
    if alert.trigger == "joint":
        return "it is about small movements of several streams; silence it instead"
    if alert.trigger == "silence" or not alert.causes:
        return "it is not about the level of a metric; silence it instead"
    return None


class GroupActions:
    def __init__(self, queries: "QueryService") -> None:
        self._queries, self._alerts = queries, queries.alerts

    def find_group(self, id_prefix: str) -> Group:
        """Return the group whose id, or the id of one of whose incidents, has `id_prefix`."""
        correlator, prefix = self._alerts.correlator, id_prefix.lower()
        group_ids = [
            group_id
            for group_id in correlator.list_group_ids()
            if any(
                key.startswith(prefix)
                for key in (group_id, *correlator.list_incident_ids(group_id))
            )
        ]
        if len(group_ids) > 1:
            raise InputError(f"{id_prefix!r} matches {len(group_ids)} groups: give more of the id")
        if group_ids and (group := self._alerts.groups.get_group(group_ids[0])):
            return group
        raise UnknownIncidentError(f"no open or recent group or incident has the id {id_prefix!r}")

    def apply(
        self, id_prefix: str, request: ActionRequest, incident_count: int | None = None
    ) -> Group:
        """Apply an action and return the group. An action that changes nothing is not recorded.

        `false_alarm` and `accept` apply only to the first `incident_count` members, if it is given.
        """
        group, now = self.find_group(id_prefix), time.time()
        if group.status == "resolved" and request.action != "false_alarm":
            raise InputError(f"group {group.id} has already resolved")
        silence_id = None
        match request.action:
            case "acknowledge":
                is_changed = group.acknowledged_by is None
            case "unacknowledge":
                is_changed = group.acknowledged_by is not None
            case "silence":
                silence_id = self._silence_streams(group, request.user, now)
                is_changed = silence_id is not None
            case "false_alarm":
                is_changed = self._mark_false(group, incident_count)
            case "accept":
                is_changed = self._accept_incidents(group, incident_count)
        if is_changed:
            self._alerts.groups.record_action(
                group.id, request.action, request.user, now, silence_id
            )
            self._alerts.dispatcher.show_action(group.id)
        return self._alerts.groups.get_group(group.id) or group

    def list_acceptable_ids(self, group: Group, incident_count: int | None = None) -> list[str]:
        """Return the group's open incidents whose level can be taken as normal."""
        incident_ids = self._alerts.correlator.list_incident_ids(group.id)[:incident_count]
        incidents = filter(None, map(self._alerts.store.get, incident_ids))
        return [item.alert.id for item in incidents if not explain_unacceptable(item.alert)]

    def _accept_incidents(self, group: Group, incident_count: int | None) -> bool:
        """Return False for a repeat, which a cluster can receive before its incidents resolve."""
        if not (incident_ids := self.list_acceptable_ids(group, incident_count)):
            raise InputError(f"group {group.id} has no open incident whose level can be accepted")
        errors = []
        for incident_id in incident_ids:
            try:
                self._queries.accept_incident(incident_id)
            except InputError as error:
                errors.append(error)
        if len(errors) == len(incident_ids):
            raise errors[0]
        has_resolved = self.list_acceptable_ids(group, incident_count) != incident_ids
        return has_resolved or not any(action.kind == "accept" for action in group.actions[-1:])

    def _silence_streams(self, group: Group, user: str, now: float) -> str | None:
        """Return the id of a new silence, or None if the group is silenced already."""
        silencer = self._alerts.silencer
        members = set(self._alerts.correlator.list_incident_ids(group.id))
        open_alerts = [*self._alerts.list_open_alerts(), *self._alerts.list_health_alerts()]
        alerts = [alert for alert in open_alerts if alert.id in members]
        if self._alerts.find_group_silence(group.id, now):
            alerts = [
                alert
                for alert in alerts
                if alert.severity == "critical" and not silencer.find_alert_suppression(alert, now)
            ]
        matches = _build_matches(alerts)
        if len(silencer.list_silences(now)) + len(matches) > MAX_SILENCES:
            raise InputError(
                f"group {group.id} needs {len(matches)} silences, which would exceed the limit of"
                f" {MAX_SILENCES}; silence its sources instead"
            )
        comment = f"group {group.id}, by {user}"
        silences = [
            silencer.add(match, SILENCE_SECONDS, comment, now, GroupScope(group.id, critical_ids))
            for match, critical_ids in matches
        ]
        return silences[0].id if silences else None

    def _mark_false(self, group: Group, incident_count: int | None) -> bool:
        """Give each incident the verdict `false`. Return whether any verdict changed."""
        incident_ids = self._alerts.correlator.list_incident_ids(group.id)[:incident_count]
        incidents = list(filter(None, map(self._alerts.store.get, incident_ids)))
        if not incidents:
            raise InputError(f"group {group.id} has only health alerts, which take no verdict")
        unmarked = [
            incident
            for incident in incidents
            if (incident.verdict, incident.judged_as) != ("false", incident.alert.severity)
        ]
        for incident in unmarked:
            feedback = FeedbackRequest(verdict="false", note=incident.note)
            self._queries.record_feedback(incident.alert.id, feedback)
        return bool(unmarked)


def _build_matches(alerts: Sequence[Alert]) -> list[tuple[StreamMatch, list[str]]]:
    """Return matches for the streams of `alerts`, each with the ids of its critical incidents.

    Streams that differ in only one label share a match.
    """
    values_by_name: dict[str, set[str]] = defaultdict(set)
    for alert in alerts:
        for name, value in alert.labels.items():
            values_by_name[name].add(value)
    merged_name = max(values_by_name, key=lambda name: len(values_by_name[name]), default=None)
    matches: dict[object, StreamMatch] = {}
    critical_ids: dict[object, list[str]] = defaultdict(list)
    for alert in alerts:
        labels = {name: [glob.escape(value)] for name, value in alert.labels.items()}
        key = alert.source, *(n if n == merged_name else (n, v) for n, v in alert.labels.items())
        if key not in matches:
            matches[key] = StreamMatch(source=[glob.escape(alert.source)], labels=labels)
        elif merged_name in labels:
            matches[key].labels[merged_name] += labels[merged_name]
        if alert.severity == "critical":
            critical_ids[key].append(alert.id)
    return [(match, critical_ids[key]) for key, match in matches.items()]
