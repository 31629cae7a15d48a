"""Groups. A group holds the incidents, of any sources, that belong to one outage."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

ReasonKind = Literal[
    "first",
    "largest",
    "coincident",
    "resource",
    "failure",
    "no_data",
    "dependency",
    "change",
    "no_incident",
]
ActionKind = Literal["acknowledge", "unacknowledge", "silence", "false_alarm", "accept"]


class SuspectReason(Struct, frozen=True):
    """One fact that determined a suspect's rank."""

    kind: ReasonKind
    subject: str | None = None
    """What the fact refers to: the next suspect, a dependent service, or an event's text."""
    seconds: float | None = None
    """The lead over `subject` for `first`, or the time since the event for `change`."""


class Suspect(Struct, frozen=True, kw_only=True):
    """A stream and metric that may be a group's root cause."""

    source: str
    labels: dict[str, str]
    metric: str | None
    """None if the stream has no data."""
    reason: str
    """`reasons` as text, such as "began 8 s before api"."""
    reasons: list[SuspectReason] = []
    summary: str = ""
    """What the stream shows: its incident's summary, or the metric's value and expected range."""
    incident_id: str | None = None
    """None for a stream that moved without opening an incident."""


class ChangeEvent(Struct, frozen=True):
    """A deploy or another change."""

    time: datetime
    text: str
    source: str | None = None
    """None for an event that may concern any source."""
    labels: dict[str, str] = {}


class GroupAction(Struct, frozen=True):
    """An action that a user took on a group."""

    kind: ActionKind
    user: str
    time: datetime


class Group(Struct, frozen=True, kw_only=True):
    """A snapshot of a group."""

    id: str
    incident_count: int
    """The incidents since the group last opened, including resolved ones."""
    acknowledged_by: str | None = None
    suspects: list[Suspect] = []
    """Likeliest first."""
    is_cause_likely: bool = False
    """Whether the evidence sets the first suspect apart from the others."""
    status: Literal["firing", "resolved"] = "firing"
    open_count: int = 1
    """The incidents that have not resolved."""
    started_at: datetime
    """The start of the earliest incident since the group last opened."""
    occurrence_count: int = 1
    """How often the group has opened in the last 24 hours, including this time."""
    events: list[ChangeEvent] = []
    """The changes shortly before `started_at`, latest first."""
    actions: list[GroupAction] = []
    """The actions since the group last opened, oldest first."""
