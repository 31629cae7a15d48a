"""What one sink has been sent about each group, and when the group's next update is due."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from isolarm.api import Alert, Group
from isolarm.api.message import list_mentions
from isolarm.api.sinks import GroupEvent, GroupMode, GroupUpdate
from isolarm.delivery.queues import (
    CLOCK_TOLERANCE_SECONDS,
    LATE_AFTER_SECONDS,
    LATE_REMARK,
    Entry,
    IncidentQueue,
    add_remark,
)
from isolarm.delivery.settings import HEALTH_SOURCE
from isolarm.state import SavedDict, State

UPDATE_INTERVAL_SECONDS = 300.0
"""The minimum interval between two updates about one group, for a throttled sink."""
RETENTION_SECONDS = 24 * 3600.0
"""How long a resolved conversation is retained, in case its group reopens."""
MAX_RESOLVED = 1000
MAX_MEMBERS_WITH_CHARTS = 12
_EXPIRY_INTERVAL_SECONDS = 60.0

GroupGetter = Callable[[str], Group | None]


class Conversation(Struct):
    sent_at: float
    """The time of the latest message."""
    member_ids: list[str] = []
    """The incidents that the sink has been sent since the group last opened."""
    receipt: Any = None
    updated_at: float | None = None
    """The time of the latest message other than the opening and a resolution."""
    reminded_at: float | None = None
    action_count: int = 0
    shown_action_count: int = 0


class PendingUpdate(NamedTuple):
    """The changes to one group that are due."""

    group_id: str
    entries_by_incident: dict[str, list[Entry]]
    action_count: int
    time: float
    is_late: bool

    def list_alerts(self) -> list[Alert]:
        alerts = [entry.alert for entries in self.entries_by_incident.values() for entry in entries]
        return [add_remark(alert, LATE_REMARK) for alert in alerts] if self.is_late else alerts


class Conversations:
    def __init__(
        self, state: State, queues: Mapping[str, IncidentQueue], get_group: GroupGetter
    ) -> None:
        self._queues, self._get_group = queues, get_group
        self._conversations = SavedDict(state.get_child("conversations"), str, Conversation)
        self._members = SavedDict(state.get_child("members"), str, Alert)
        """The alert that the sink was last sent, for each incident in a conversation."""
        self._expired_at = 0.0

    def get_receipt(self, group_id: str) -> Any:
        conversation = self._conversations.get(group_id)
        return conversation.receipt if conversation else None

    def clear(self) -> None:
        self._conversations.clear()
        self._members.clear()

    def record_action(self, group_id: str) -> None:
        """Schedule an update that shows a new action on the group."""
        if conversation := self._conversations.get(group_id):
            conversation.action_count += 1
            self._conversations.mark_changed(group_id)

    def admit_reminder(self, alert: Alert, now: float, interval: float) -> bool:
        """Return False if another incident has caused the group's reminder for this `interval`."""
        if not (alert.group and alert.id in self._members):
            return True
        if conversation := self._conversations.get(alert.group.id):
            reminded_at = conversation.reminded_at
            if reminded_at is not None and 0 <= now - reminded_at < interval:
                return False
            conversation.reminded_at = now
            self._conversations.mark_changed(alert.group.id)
        return True

    def list_due(
        self,
        pending: Mapping[str, IncidentQueue],
        mode: GroupMode,
        now: float,
        wait: float,
        *,
        combine_late: bool,
    ) -> list[PendingUpdate]:
        """Return the updates that may be sent at `now`, in the order of `pending`."""
        committed: dict[str, dict[str, list[Entry]]] = {}
        for incident_id, queue in pending.items():
            entries = [entry for entry in queue.entries if not entry.awaits_commit]
            if queue.group_id and entries:
                committed.setdefault(queue.group_id, {})[incident_id] = entries
        for group_id, item in self._conversations.items():
            if item.shown_action_count < item.action_count and group_id not in committed:
                open_ids = filter(self._is_open, item.member_ids)
                if any(open_ids) or (mode == "immediate" and self._list_members(group_id)):
                    committed[group_id] = {}
        updates = []
        for group_id, selected in committed.items():
            conversation = self._conversations.get(group_id)
            heads = [entries[0] for entries in selected.values()]
            if heads and not any(entry.is_due(now, wait) for entry in heads):
                continue
            due_at = min((entry.queued_at for entry in heads), default=now)
            is_throttled = mode == "throttled" and conversation is not None
            since = self._find_interval_start(group_id, selected) if is_throttled else None
            if since is not None:
                if since - CLOCK_TOLERANCE_SECONDS <= now < since + UPDATE_INTERVAL_SECONDS:
                    continue
                due_at = max(due_at, since + UPDATE_INTERVAL_SECONDS)
            is_late = combine_late and now - due_at > LATE_AFTER_SECONDS
            if not (is_late or is_throttled):  # An opening is sent before its resolution.
                selected = {key: entries[:1] for key, entries in selected.items()}
            action_count = conversation.action_count if conversation else 0
            updates.append(PendingUpdate(group_id, selected, action_count, now, is_late))
        return updates

    def build_update(self, pending: PendingUpdate) -> GroupUpdate:
        alerts, previous = pending.list_alerts(), self._list_members(pending.group_id)
        members = self._merge_members(pending.group_id, alerts)
        event = self._select_event(pending.group_id, alerts, members)
        mentions = list_mentions(members)
        if event == "updated":
            known_mentions = {alert.mention for alert in previous}
            mentions = [mention for mention in mentions if mention not in known_mentions]
        group = self._get_group(pending.group_id) or Group(
            id=pending.group_id,  # The group has expired during an outage of the sink.
            incident_count=len(members),
            started_at=min(alert.started_at for alert in members),
        )
        return GroupUpdate(
            members, group, event, mentions, has_new_critical=self._has_new_critical(alerts)
        )

    def record_sent(self, pending: PendingUpdate, receipt: Any) -> None:
        """Record a delivered update. Call this before its entries leave their queues."""
        group_id, alerts = pending.group_id, pending.list_alerts()
        members = self._merge_members(group_id, alerts)
        event, was_open = self._select_event(group_id, alerts, members), self._was_open(group_id)
        is_new = group_id not in self._conversations
        conversation = self._conversations.setdefault(group_id, Conversation(pending.time))
        if is_new and (group := self._get_group(group_id)) and group.actions:
            # An action taken while the opening was being sent found no conversation to update.
            conversation.action_count = int(group.actions[-1].time.timestamp() >= int(pending.time))
        if not is_new and not (was_open and event == "resolved"):
            conversation.updated_at = pending.time
        conversation.sent_at = pending.time
        conversation.receipt = conversation.receipt if receipt is None else receipt
        member_ids = [alert.id for alert in members]
        for incident_id in set(conversation.member_ids).difference(member_ids):
            self._members.pop(incident_id, None)
        conversation.member_ids = member_ids
        chart_count = int(len(members) <= MAX_MEMBERS_WITH_CHARTS)
        for alert in alerts:
            charts = alert.charts[:chart_count]
            self._members[alert.id] = replace(alert, group=None, remarks=[], charts=charts, cuts=[])
        self.dismiss_actions(pending)

    def dismiss_actions(self, pending: PendingUpdate) -> None:
        """Stop the actions that `pending` covers from causing another update."""
        if conversation := self._conversations.get(pending.group_id):
            conversation.shown_action_count = pending.action_count
            self._conversations.mark_changed(pending.group_id)

    def expire(self, now: float) -> None:
        if abs(now - self._expired_at) < _EXPIRY_INTERVAL_SECONDS:
            return
        self._expired_at = now
        resolved = [
            (conversation.sent_at, group_id)
            for group_id, conversation in self._conversations.items()
            if not any(key in self._queues for key in conversation.member_ids)
        ]
        for index, (sent_at, group_id) in enumerate(sorted(resolved, reverse=True)):
            if index >= MAX_RESOLVED or now - sent_at > RETENTION_SECONDS:
                for incident_id in self._conversations.pop(group_id).member_ids:
                    self._members.pop(incident_id, None)

    def _find_interval_start(
        self, group_id: str, selected: Mapping[str, list[Entry]]
    ) -> float | None:
        """Return the time from which a throttled update waits, or None if it does not wait."""
        conversation = self._conversations[group_id]
        alerts = [entry.alert for entries in selected.values() for entry in entries]
        event = self._select_event(group_id, alerts, self._merge_members(group_id, alerts))
        was_critical = any(alert.severity == "critical" for alert in self._list_members(group_id))
        has_new_critical = self._has_new_critical(alerts)
        if event == "resolved" and self._was_open(group_id):
            return None
        if has_new_critical and not was_critical:
            return None
        has_action = conversation.shown_action_count < conversation.action_count
        is_urgent = has_new_critical or has_action or event != "updated"
        return conversation.updated_at if is_urgent else conversation.sent_at

    def _select_event(
        self, group_id: str, alerts: Sequence[Alert], members: Sequence[Alert]
    ) -> GroupEvent:
        """Return what the new `alerts` mean for the group, whose incidents become `members`."""
        if all(alert.status == "resolved" for alert in members):
            return "resolved" if alerts else "updated"
        if not self._was_open(group_id):
            return "reopened" if group_id in self._conversations else "opened"
        previous = self._list_members(group_id)
        if _has_open_critical(members) and not _has_open_critical(previous):
            return "escalated"
        if any(alert.source == HEALTH_SOURCE and alert.event == "escalated" for alert in alerts):
            return "escalated"  # A health alert has a new cause.
        return "reminder" if any(alert.event == "reminder" for alert in alerts) else "updated"

    def _merge_members(self, group_id: str, alerts: Sequence[Alert]) -> list[Alert]:
        """Return the latest of the new `alerts` for each incident, and then the other members."""
        changed = {alert.id: alert for alert in alerts}
        if not self._was_open(group_id) and any(key not in self._members for key in changed):
            return list(changed.values())
        unchanged = (alert for alert in self._list_members(group_id) if alert.id not in changed)
        return [*changed.values(), *unchanged]

    def _list_members(self, group_id: str) -> list[Alert]:
        """Return the members, except those whose resolution was dropped or has been refused."""
        return [
            alert
            for alert in self._list_sent_alerts(group_id)
            if alert.status == "resolved" or self._is_open(alert.id)
        ]

    def _list_sent_alerts(self, group_id: str) -> list[Alert]:
        conversation = self._conversations.get(group_id)
        member_ids = conversation.member_ids if conversation else []
        return [self._members[key] for key in member_ids if key in self._members]

    def _has_new_critical(self, alerts: Sequence[Alert]) -> bool:
        """Return whether any of `alerts` is critical, and was not last sent as that."""
        sent = (self._members.get(alert.id) for alert in alerts if _has_open_critical([alert]))
        return any(alert is None or not _has_open_critical([alert]) for alert in sent)

    def _was_open(self, group_id: str) -> bool:
        """Return whether the sink's last message showed the group as open."""
        return any(alert.status == "firing" for alert in self._list_sent_alerts(group_id))

    def _is_open(self, incident_id: str) -> bool:
        queue = self._queues.get(incident_id)
        if queue is None or not queue.is_open_at_sink:
            return False
        return not (queue.error and queue.entries[-1].alert.status == "resolved")


def _has_open_critical(alerts: Sequence[Alert]) -> bool:
    return any(alert.severity == "critical" and alert.status == "firing" for alert in alerts)
