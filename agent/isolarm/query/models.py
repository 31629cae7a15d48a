"""The requests and results that the API, the page, the commands and replay's report share."""

from datetime import UTC, datetime
from typing import Annotated, Generic, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace
from pydantic import Field

from isolarm.api import Alert, Options
from isolarm.api.alerts import Severity
from isolarm.delivery.outbox import SinkStatus
from isolarm.delivery.silencer import Silence
from isolarm.engine.detection.feedback import Verdict
from isolarm.store.incidents import Incident, IncidentFilter

MAX_PAGE = 1000
MAX_NOTE = 300

StreamState = Literal["incident", "silent", "learning", "normal"]
SourceState = Literal["failing", "catching up", "waiting", "learning", "watching"]
_Item = TypeVar("_Item")


def to_datetime(timestamp: float) -> datetime:
    return datetime.fromtimestamp(int(timestamp), UTC)


class FeedbackRequest(Options):
    verdict: Verdict
    """Whether the incident was worth an alert."""
    note: Annotated[str, Field(max_length=MAX_NOTE)] | None = None
    """A description of the incident, quoted in alerts about similar ones."""


class Search(Options):
    q: Annotated[str, Field(max_length=200)] = ""
    """Words that must all occur."""
    page: Annotated[int, Field(ge=1, le=1_000_000)] = 1
    """The page number."""
    limit: Annotated[int, Field(ge=1, le=MAX_PAGE)] = 50
    """The page size."""

    @property
    def offset(self) -> int:
        return (self.page - 1) * self.limit


class IncidentSearch(Search):
    show: IncidentFilter | None = None
    """Only incidents of this kind."""
    stopped_by: str | None = None
    """Only those that this incident's verdict has stopped."""


class StreamSearch(Search):
    show: StreamState | None = None
    """Only streams in this state."""
    source: str | None = None
    """Only this source's streams."""


class Page(Struct, Generic[_Item], frozen=True):
    items: list[_Item]
    total: int


class IncidentReport(Incident, frozen=True):
    not_sent: str | None = None
    """Why it sent no alert or, while it is open, why it sends none now."""
    stopped: int = 0
    """How many later incidents its verdict has muted."""
    is_held: bool = False
    """Whether it is open and suppressed by a silence, maintenance, inhibition or feedback."""

    def remove_charts(self) -> "IncidentReport":
        return replace(self, alert=replace(self.alert, charts=[]))


class StreamReport(Struct, frozen=True):
    source: str
    labels: dict[str, str]
    state: StreamState
    metrics: int
    windows: int
    last_window: datetime
    warm_up: float
    warm_up_seconds: float
    drift: float
    score: float | None
    threshold: float | None
    incident: str | None
    severity: Severity | None
    quiet: str | None
    """The silence or maintenance that covers it."""


class SourceReport(Struct, frozen=True, kw_only=True):
    name: str
    type: str
    state: SourceState
    formats: list[str]
    step: float | None
    streams: int
    learning: int
    warm_up_seconds: float = 0.0
    """The time until its youngest stream is warm."""
    series: int
    last_window: datetime | None
    received: dict[str, int]
    dropped: dict[str, int]
    lag: float = 0.0
    """The longest time that any input can have waited, in seconds."""
    last_error: str | None = None
    last_error_at: datetime | None = None


class WorkerReport(Struct, frozen=True, kw_only=True):
    id: str
    host: str
    pid: int
    notifier: bool
    partitions: list[int]
    scored: int
    """The total count of windows scored in those partitions."""
    waiting: int
    """The count of unread messages in those partitions."""
    dropped: dict[str, int]


class Status(Struct, frozen=True, kw_only=True):
    version: str
    started_at: datetime
    as_of: datetime
    open: dict[str, int]
    """Open incidents: critical, warning, and `held` for suppressed ones."""
    incidents: list[IncidentReport]
    """The most urgent open incidents."""
    problems: list[Alert]
    """The open health alerts."""
    sources: list[SourceReport]
    sinks: list[SinkStatus]
    silences: list[Silence]
    unannounced: dict[str, int]
    workers: list[WorkerReport] = []
    """Empty outside a cluster."""
