"""The streams of one source of one agent that belong to a partition."""

import math
import time
from collections.abc import Iterable, Mapping
from zoneinfo import ZoneInfo

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from isolarm.api import Alert
from isolarm.cluster.encoded_windows import WindowDecoder
from isolarm.cluster.messages import (
    AlertEvent,
    AlertOrigin,
    FeedbackMessage,
    FeedConfig,
    FeedUpdate,
    RecordDowntime,
    RecordEvents,
    RemoveStream,
    ScoreWindows,
    SignalMessage,
    list_detector_names,
)
from isolarm.cluster.wire import split_into_chunks
from isolarm.config.loading import Config
from isolarm.daemon.health import ErrorTracker
from isolarm.daemon.supervision import SupervisedRegistry
from isolarm.delivery.silencer import Silencer
from isolarm.engine.detection.source import Detection
from isolarm.engine.detection.status import StreamCounts
from isolarm.engine.events import resolve_alert
from isolarm.engine.exclusions import ExclusionMatcher
from isolarm.engine.settings import SourceSettings
from isolarm.engine.signals import MovementFinder, Signals
from isolarm.state import Record, State


class FeedState(Struct, forbid_unknown_fields=True):
    sender: str
    config: FeedConfig
    in_history: bool
    """Whether its open incidents have yet to be announced."""
    last_seen_at: float
    scored_until: float
    has_gap: bool
    """Whether messages have been lost since `scored_until`."""
    is_removed: bool
    """Whether its agent has removed the source. The state is kept in case that is reverted."""


class Feed:
    """Scores a feed and buffers its alerts for the notifier."""

    def __init__(
        self,
        feed_id: str,
        state: State,
        initial: FeedState | None,
        config: Config,
        silencer: Silencer,
        events: list[AlertEvent],
        signals: list[SignalMessage],
    ) -> None:
        """`initial` is None for a stored feed. Output is appended to `events` and `signals`."""
        self._record = Record(state, "feed", FeedState | None, initial)
        assert self._record.value is not None
        self.id, self.state = feed_id, self._record.value
        self._events, self._signals, self._decoder = events, signals, WindowDecoder()
        feed_config = self.state.config
        self._exclusions = ExclusionMatcher(
            silencer, feed_config.source, feed_config.labels, {"agent": feed_config.agent}
        )
        spec = config.sources.get(feed_config.source)
        local = (
            config.resolve_source_settings(spec) if spec else SourceSettings(detect=config.detect)
        )
        self._registry = SupervisedRegistry(feed_config.source, local, config.registry)
        self._detector_errors = ErrorTracker(time.time())
        detect = self._registry.settings.detect
        settings = feed_config.parse_settings().model_copy(update={"detectors": detect.detectors})
        # Incident ids derive from `feed_id`, which is unique across agents.
        zone, detection_state = ZoneInfo(feed_config.zone), state.get_child("detection")
        self._detection = Detection(feed_id, feed_config.step, zone, settings, detection_state)
        static_labels = self._add_labels({})
        self._movements = MovementFinder(feed_config.source, static_labels, settings)

    def handle_alerts(
        self, alerts: Iterable[Alert], *, announce: bool, is_muting_update: bool = False
    ) -> None:
        for alert in alerts:
            origin = AlertOrigin(self.state.sender, self.id, alert.labels)
            source, labels = self.state.config.source, self._add_labels(alert.labels)
            labeled = replace(alert, source=source, labels=labels)
            self._events.append(AlertEvent(labeled, origin, announce, is_muting_update))

    def apply_update(self, update: FeedUpdate, now: float) -> None:
        state, detection = self.state, self._detection
        state.last_seen_at, state.is_removed = now, False
        self.mark_changed()
        if state.in_history and not update.in_history:
            state.in_history = False
            self.handle_alerts(detection.end_history(), announce=True)
        match call := update.call:
            case ScoreWindows():
                self.handle_alerts(self._score_windows(call), announce=not state.in_history)
            case RecordEvents(events):
                labeled = [replace(item, labels=self._add_labels(item.labels)) for item in events]
                self._report_signals(Signals(events=labeled))
            case RecordDowntime():
                detection.record_downtime(call.start, call.end)
            case RemoveStream(labels, None):
                self.handle_alerts(detection.remove_stream(labels), announce=not state.in_history)
            case RemoveStream(labels, str(metric)):
                alerts = detection.remove_metric(labels, metric)
                self.handle_alerts(alerts, announce=not state.in_history)

    def record_feedback(self, message: FeedbackMessage) -> None:
        charts = self._detection.get_charts(message.alert) or message.alert.charts
        alert = replace(message.alert, source=self.id, charts=charts)
        changed = self._detection.record_feedback(alert, message.verdict, message.note)
        self.handle_alerts(changed, announce=not self.state.in_history, is_muting_update=True)

    def accept_incident(self, alert: Alert) -> None:
        alerts = self._detection.accept_incident(alert)
        self.handle_alerts(alerts, announce=not self.state.in_history)

    def resolve_incidents(self, resolution: str, now: float) -> None:
        """Resolve the open incidents for the notifier. Another update announces them again."""
        alerts = self._detection.list_open_incidents()
        resolved = [resolve_alert(alert, resolution, now) for alert in alerts]
        self.handle_alerts(resolved, announce=not self.state.in_history)
        self.state.in_history = True
        self.mark_changed()

    def count_streams(self) -> StreamCounts:
        return self._detection.count_streams()

    def check_detectors(self, now: float) -> str | None:
        """Return the summary of a health alert about this feed's detectors, if one is due."""
        source, expected = self.state.config.source, self.state.config.detectors
        if expected and expected != list_detector_names(self._registry.settings.detect):
            return f"a worker's config names other detectors for {source} than an agent's"
        error = self._registry.get_detector_error()
        problem = self._detector_errors.check_detectors(error, now).get("detectors")
        return problem and f"the source {source} {problem}"

    def mark_changed(self) -> None:
        self._record.mark_changed()

    def _report_signals(self, signals: Signals) -> None:
        if signals:
            self._signals.append(SignalMessage(signals, announce=not self.state.in_history))

    def _add_labels(self, stream_labels: Mapping[str, str]) -> dict[str, str]:
        return {"agent": self.state.config.agent, **stream_labels, **self.state.config.labels}

    def _score_windows(self, call: ScoreWindows) -> list[Alert]:
        state, table = self.state, self._decoder.decode_windows(call.windows)
        if table.labels:
            self._exclusions.mark_excluded_windows(table)
        if state.has_gap:
            resumed_at = float(table.starts.min()) if table.labels else call.until
            if -math.inf < state.scored_until < resumed_at:
                self._detection.record_downtime(state.scored_until, resumed_at)
        state.has_gap = False
        if call.until > -math.inf:
            state.scored_until = call.until
        older = np.full(call.older_stream_count, -np.inf)
        self._detection.share_budget(np.concatenate([older, call.stream_start_times]))
        alerts = self._detection.score_windows(table, call.until)
        ranges = self._detection.expected_ranges
        for chunk in split_into_chunks(
            self._movements.find_movements(table, ranges, state.config.step)
        ):
            self._report_signals(Signals(chunk))
        return alerts
