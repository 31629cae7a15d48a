"""The records in a sink's outbox."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from isolarm.api import Alert
from isolarm.state import SavedDict, State

CLOCK_TOLERANCE_SECONDS = 5.0
"""How far the time of a tick may lag the time that a sink worker reports."""
LATE_AFTER_SECONDS = 300.0
"""Alerts that have been due for this long are sent as one message or digest."""
MAX_THREADS = 5
"""Updates to more chat threads than this are combined into one new message."""

LATE_REMARK = "Delivered late, after an outage."


class Entry(Struct):
    alert: Alert
    queued_at: float
    awaits_commit: bool = True
    """Whether the transaction that saves this entry has yet to run."""

    def is_due(self, now: float, wait: float) -> bool:
        # The wait has a lower bound too, so that a clock set back cannot prolong it.
        return not self.awaits_commit and not self.queued_at <= now < self.queued_at + wait


class IncidentQueue(Struct):
    """The pending alerts of one incident for one sink, in order."""

    entries: list[Entry] = []
    is_open_at_sink: bool = False
    """Whether the last alert that the sink received was a firing one."""
    receipt: Any = None
    resend_alert: Alert | None = None
    """The alert to repeat, for a sink with `resend_every`."""
    attempt_count: int = 0
    error: str | None = None
    """Set when delivery of the entries has failed permanently."""
    group_id: str | None = None
    """None for a digest, and for an incident from format 1 state. Those are sent individually
    until they resolve, because the service knows them by their own id or receipt."""

    def is_late(self, now: float) -> bool:
        return now - self.entries[0].queued_at > LATE_AFTER_SECONDS


def load_queues(state: State) -> SavedDict[str, IncidentQueue]:
    return SavedDict(state.get_child("queues"), str, IncidentQueue)


def add_remark(alert: Alert, remark: str) -> Alert:
    return replace(alert, remarks=[*alert.remarks, remark])
