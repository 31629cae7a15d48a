"""The messages between agents, partitions and the notifier.

Spools and streams store them, so tags and field names are part of the storage format.
"""

from typing import Any, Literal

from msgspec import Struct, field

from isolarm.api import Alert, ChangeEvent, Labels
from isolarm.cluster.encoded_windows import EncodedWindows
from isolarm.delivery.silencer import Silence
from isolarm.engine.detection.feedback import Verdict
from isolarm.engine.detection.settings import DetectSettings
from isolarm.engine.detection.status import StreamCounts
from isolarm.engine.signals import Signals
from isolarm.query.models import SourceReport, WorkerReport


class FeedConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """The settings that a worker needs to score a feed, which is one source of one agent."""

    agent: str
    source: str
    step: float
    zone: str
    labels: dict[str, str]
    detect: dict[str, Any]
    detectors: list[str]
    """Names only: detectors are code, which a worker loads only from its own config."""

    def parse_settings(self) -> DetectSettings:
        # Merged top-level and source keys may be invalid together, so validate them one by one.
        values = {
            key: getattr(DetectSettings.model_validate({key: value}), key)
            for key, value in self.detect.items()
        }
        return DetectSettings().model_copy(update=values)


def dump_detect_settings(settings: DetectSettings) -> dict[str, Any]:
    """Return the keys that were set, in the config's syntax."""
    values = settings.model_dump(mode="json", exclude_unset=True, exclude={"detectors"})
    if "false_alerts" in values:
        values["false_alerts"] = f"{settings.false_alerts!r}/1s"
    return values


def list_detector_names(settings: DetectSettings) -> list[str]:
    return [spec.name for spec in settings.detectors or ()]


class ScoreWindows(Struct, tag="Observe"):
    windows: EncodedWindows
    until: float
    older_stream_count: int = field(name="older")
    """How many of the source's streams, in all partitions, began before these windows."""
    stream_start_times: list[float] = field(name="births")
    """When the other streams began."""


class RecordDowntime(Struct, tag="Downtime"):
    start: float
    end: float


class RemoveStream(Struct, tag="Forget"):
    labels: Labels
    metric: str | None
    """If set, only this metric is removed."""


class RecordEvents(Struct, tag=True):
    events: list[ChangeEvent]


ScorerCall = ScoreWindows | RecordDowntime | RecordEvents | RemoveStream | None


class FeedUpdate(Struct, tag="Update"):
    """From an agent to a partition: one call to a source's `WindowScorer`."""

    feed: str
    config: FeedConfig = field(name="profile")
    in_history: bool
    call: ScorerCall


class RemoveFeed(Struct, tag="Retire"):
    feed: str


class FeedbackMessage(Struct, tag="Judge"):
    """From the notifier to every partition: a verdict."""

    feed: str
    alert: Alert
    verdict: Verdict | None
    note: str | None


class AcceptIncident(Struct, tag=True):
    """From the notifier to every partition. Only the one with the incident acts on it."""

    feed: str
    alert: Alert


class SilenceUpdate(Struct, tag="Silences"):
    """From the notifier to every partition: silences that were added or ended."""

    changed: list[Silence]


PartitionMessage = FeedUpdate | RemoveFeed | FeedbackMessage | AcceptIncident | SilenceUpdate


class AlertOrigin(Struct, array_like=True):
    sender: str
    feed: str
    labels: dict[str, str]
    """The stream's own labels, without `agent` and the source's static labels."""


class AlertEvent(Struct):
    """From a partition to the notifier."""

    alert: Alert
    origin: AlertOrigin
    announce: bool
    is_muting_update: bool = field(name="revision")
    """Whether only `muted` has changed, through feedback."""


class SignalMessage(Struct):
    """From a partition to the notifier, before the alerts of the same windows."""

    signals: Signals
    announce: bool


NotifierMessage = list[AlertEvent] | SignalMessage


class AgentReport(Struct, tag=True):
    name: str
    sources: list[SourceReport]
    problems: list[Alert]
    """The agent's health alerts, if it has no sink of its own."""


WorkerPart = Literal["restart", "windows", "detectors", "checkpoint"]


class WorkerHeartbeat(Struct, tag="WorkerNews"):
    report: WorkerReport
    stream_counts: dict[str, StreamCounts] = field(name="tallies")
    problems: dict[WorkerPart, str]
