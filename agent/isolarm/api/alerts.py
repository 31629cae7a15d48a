"""Alerts. An incident is a run of anomalous windows; an alert is one notification about it."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from isolarm.api.findings import Finding
from isolarm.api.groups import Group

Severity = Literal["warning", "critical"]
Trigger = Literal["ensemble", "record", "shock", "limit", "silence", "forecast", "joint"]


class Cause(Struct, frozen=True):
    metric: str
    value: float | None
    expected: tuple[float, float] | None
    """The expected range at that time."""
    share: float
    """The fraction of the score that this metric explains, from 0 to 1."""
    unit: str | None = None
    """The unit of a duration field in a log, such as "ms", if known."""


class PathLength(Struct, frozen=True):
    """The number of splits that the isolation forest needed to isolate a window."""

    mean: float
    typical: float
    normal: list[float] = []
    """Evenly spaced quantiles of the path lengths of normal windows, in ascending order."""
    rarity: int | None = None
    """About one normal window in this many has a path as short; None while a stream is young."""


class Split(Struct, frozen=True):
    """One split on a window's path, in the tree where that path is shortest."""

    metric: str
    view: str
    """The feature that was split, such as "value" or "mean of 16 windows"."""
    side: Literal["below", "above"]
    threshold: float
    """In the metric's own units."""
    remaining: int
    """The number of the tree's normal windows on the same side."""


class Chart(Struct, frozen=True):
    """A cause's latest windows, with the range that was expected of each."""

    metric: str
    times: list[float]
    values: list[float | None]
    low: list[float | None]
    high: list[float | None]


class Alert(Struct, frozen=True, kw_only=True):
    id: str
    """The incident's id, derived from its stream and start time."""
    status: Literal["firing", "resolved"]
    severity: Severity
    source: str
    labels: dict[str, str]
    started_at: datetime
    detected_at: datetime
    """The end of the window that opened the incident."""
    ended_at: datetime | None = None
    measured_at: datetime | None = None
    """The end of the window that the values describe; an escalation advances it."""
    summary: str
    findings: list[Finding] = []
    """The facts that `summary` states. Empty in health alerts and in alerts from format 1 state."""
    causes: list[Cause] = []
    path_length: PathLength | None = None
    votes: dict[str, float] = {}
    evidence: list[str] = []
    """Sample log lines, with secrets masked."""
    event: Literal["opened", "escalated", "reminder", "resolved"] = "opened"
    """The event that caused this alert."""
    resolution: str | None = None
    """How the incident ended, such as "back to normal" or "the new normal"."""
    charts: list[Chart] = []
    link: str | None = None
    """The URL of the incident's page, if `public_url` is configured."""
    remarks: list[str] = []
    """Notes about this delivery, such as that it is late."""
    reminders: int = 0
    """The number of reminders so far, including this one."""
    score: float | None = None
    """The window's rarity, in powers of ten; None for a no-data alert."""
    threshold: float | None = None
    """The score at which an incident opens."""
    trigger: Trigger = "ensemble"
    """The rule that opened the incident."""
    cuts: list[Split] = []
    muted: str | None = None
    """The reason that feedback suppressed this incident, which is recorded but not sent."""
    muted_by: str | None = None
    """The id of the incident whose verdict muted this one."""
    note: str | None = None
    """A user's note on an earlier, similar incident."""
    group: Group | None = None
    """The incident's group at the time of this alert. None if it has not been announced."""
    runbook: str | None = None
    """The URL that a route attaches. It comes from the config, so it is trusted."""
    mention: str | None = None
    """The mention that a route attaches, in the sink's own syntax. Trusted, like `runbook`."""
