"""Records the actions that users take on groups, and how long each group has awaited one."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import replace

from isolarm.alerting.notifications import OpenIncident
from isolarm.api import Alert
from isolarm.api.groups import ActionKind, Group, GroupAction
from isolarm.correlation.correlator import Correlator
from isolarm.state import SavedDict, State

MAX_ACTIONS = 20
"""The number of actions that are retained for each group."""
_EXPIRY_INTERVAL_SECONDS = 60.0


class GroupRecord(Struct):
    first_incident_id: str
    """Identifies one occurrence of the group. The record does not apply after a reopening."""
    actions: list[GroupAction] = []
    is_acknowledged: bool = False
    silence_id: str | None = None
    """One of the silences that the latest `silence` action created."""
    escalation_started_at: float | None = None
    """When an incident that a route escalates was first announced."""


class GroupLog:
    def __init__(self, correlator: Correlator, state: State) -> None:
        self._correlator = correlator
        self._records = SavedDict(state, str, GroupRecord)
        self._expired_at = 0.0

    def get_group(self, group_id: str) -> Group | None:
        """Return the correlator's current snapshot of a group, with its actions."""
        group, record = self._correlator.get_group(group_id), self._find_record(group_id)
        return replace(group, actions=record.actions) if group and record else group

    def record_action(
        self, group_id: str, kind: ActionKind, user: str, now: float, silence_id: str | None = None
    ) -> None:
        record = self._find_record(group_id) or self._create_record(group_id)
        action = GroupAction(kind, user, datetime.fromtimestamp(int(now), UTC))
        record.actions = [*record.actions, action][-MAX_ACTIONS:]
        record.silence_id = silence_id or record.silence_id
        self._records.mark_changed(group_id)
        if kind in ("acknowledge", "unacknowledge"):
            record.is_acknowledged = kind == "acknowledge"
            self._correlator.set_acknowledged_by(group_id, user if record.is_acknowledged else None)

    def end_acknowledgements(
        self, alerts: Iterable[Alert], open_incidents: Mapping[str, OpenIncident], now: float
    ) -> None:
        """Undo the acknowledgement of each group that `alerts` turn critical.

        `open_incidents` is the state before `alerts`. The delay of an escalation starts again.
        """
        group_ids = {
            self._correlator.get_group_id(item.id) for item in alerts if _is_critical(item)
        }
        for group_id in group_ids:
            if not (group_id and self.is_acknowledged(group_id)):
                continue
            members = map(open_incidents.get, self._correlator.list_incident_ids(group_id))
            if not any(member and _is_critical(member.alert) for member in members):
                self._records[group_id].escalation_started_at = None
                self.record_action(group_id, "unacknowledge", "isolarm (now critical)", now)

    def add_actions(self, alert: Alert) -> Alert:
        """Return `alert` with the actions in its snapshot of the group."""
        if alert.group and (record := self._find_record(alert.group.id)):
            user = alert.group.acknowledged_by if record.is_acknowledged else None
            group = replace(alert.group, actions=record.actions, acknowledged_by=user)
            return replace(alert, group=group)
        return alert

    def measure_unacknowledged_time(self, group_id: str, now: float) -> float:
        """Return the seconds since the first call for this occurrence, or 0 if acknowledged."""
        record = self._find_record(group_id) or self._create_record(group_id)
        if record.escalation_started_at is None or now < record.escalation_started_at:
            record.escalation_started_at = now
            self._records.mark_changed(group_id)
        return 0.0 if record.is_acknowledged else now - record.escalation_started_at

    def expire(self, now: float) -> None:
        if abs(now - self._expired_at) >= _EXPIRY_INTERVAL_SECONDS:
            self._expired_at = now
            for group_id in [key for key in self._records if not self._find_record(key)]:
                del self._records[group_id]

    def is_acknowledged(self, group_id: str | None) -> bool:
        record = self._find_record(group_id or "")
        return bool(record and record.is_acknowledged)

    def get_silence_id(self, group_id: str | None) -> str | None:
        record = self._find_record(group_id or "")
        return record.silence_id if record else None

    def _create_record(self, group_id: str) -> GroupRecord:
        record = GroupRecord(self._correlator.list_incident_ids(group_id)[0])
        self._records[group_id] = record
        return record

    def _find_record(self, group_id: str) -> GroupRecord | None:
        record = self._records.get(group_id)
        if record and self._correlator.list_incident_ids(group_id)[:1] == [
            record.first_incident_id
        ]:
            return record
        return None


def _is_critical(alert: Alert) -> bool:
    return alert.status == "firing" and alert.severity == "critical" and not alert.muted
