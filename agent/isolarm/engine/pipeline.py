"""Runs one source's stages in order, from batches to alerts, and is their only facade."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from isolarm.api import Alert, Batch, Lines
from isolarm.engine.detection.feedback import Verdict
from isolarm.engine.detection.source import Detection
from isolarm.engine.detection.status import StreamCounts, StreamStatus, StreamStatuses
from isolarm.engine.events import WindowTable
from isolarm.engine.exclusions import ExclusionMatcher
from isolarm.engine.ingest.ingestor import Ingestor, ParsedBatch, join_strings
from isolarm.engine.protocols import IncidentHandler, ScorerContext, WindowScorer
from isolarm.engine.settings import SourceSettings
from isolarm.engine.signals import MovementFinder, MovementWindow, Signals
from isolarm.engine.windowing.clock import IDLE_FLUSH_SECONDS, WATERMARK_MARGIN_SECONDS
from isolarm.engine.windowing.holds import WatermarkHolds
from isolarm.engine.windowing.timeline import Timeline
from isolarm.engine.windowing.windower import DAY, HOUR
from isolarm.registry import Registry
from isolarm.state import Record, State

RETENTION_SECONDS = 15 * DAY
"""A series is evicted after this long without a sample, or after an hour at `max_series`."""
MIN_RETENTION_WINDOWS = 32
MAX_IGNORED_DOWNTIME = 30.0
"""Too short for a reboot, so a source that resumes from its position has missed nothing."""


def compute_retention(step: float, seconds: float = RETENTION_SECONDS) -> float:
    """Return how long idle state is kept: `seconds`, or longer for a long `step`."""
    return max(seconds, MIN_RETENTION_WINDOWS * step)


def create_detection(context: ScorerContext) -> Detection:
    source, settings, step, state, _ = context
    return Detection(source, step, settings.zone, settings.detect, state)


class _Stages(NamedTuple):
    """The stages that cannot be created until the step is known."""

    timeline: Timeline
    scorer: WindowScorer


class RuntimeState(NamedTuple):
    """What is not stored, but must survive when a pipeline is reloaded for a rollback."""

    received: dict[str, int]
    skipped: dict[str, int]
    has_timestamps: bool
    rejected_series_count: int
    backlog: Collection[str]
    awaits_first_batch: bool
    last_data_at: float


class Pipeline:
    def __init__(
        self,
        name: str,
        settings: SourceSettings,
        registry: Registry,
        state: State,
        handler: IncidentHandler,
        *,
        rereadable: bool = False,
        sort_tables: bool = False,
        create_scorer: Callable[[ScorerContext], WindowScorer] = create_detection,
        on_windows: Callable[[str, WindowTable], None] | None = None,
        on_signals: Callable[[str, Signals, bool], None] | None = None,
    ) -> None:
        """`on_signals` is passed the source's name, and whether it has read its history."""
        self.name, self.settings, self._on_signals = name, settings, on_signals
        self._state, self._handler, self._rereadable = state, handler, rereadable
        self._create_scorer, self._on_windows = create_scorer, on_windows
        self._exclusions = ExclusionMatcher(handler.silencer, name, settings.labels)
        self.ingestor = Ingestor(
            settings, registry, state.get_child("intake"), sort_tables=sort_tables
        )
        self.position: Record[Any] = Record(state, "position", Any, None)
        self._is_caught_up = Record(state, "caught up", bool, False)
        self.backlog: Collection[str] = ()
        self.is_skipping_failures = False
        """A last resort: windows close unscored, and buffered lines that raise are dropped."""
        self._awaits_first_batch = rereadable
        self._last_data_at = self._next_eviction_at = -math.inf
        self._caught_up_at: float | None = None
        self._read_until = math.inf
        """The time of the last tick, before which no further input can have arrived."""
        self._holds = WatermarkHolds(item.origin for item in self.ingestor.parsers.list_unflushed())
        self._watermark = -math.inf
        """The greatest watermark so far, before `_holds` limited it."""
        self._rejected_series_count = 0
        self._movements = MovementFinder(name, settings.labels, settings.detect)
        self._stages: _Stages | None = None
        if self.ingestor.step is not None:
            self._get_stages()

    def ingest(self, batch: Batch, now: float) -> None:
        batch = join_strings(batch)
        if batch.data or math.isinf(self._last_data_at):
            self._last_data_at = now
        self.backlog, self._awaits_first_batch = batch.backlog, False
        if not self.backlog or self._caught_up_at is None:
            self._caught_up_at = now
        counts = self.ingestor.received, self.ingestor.skipped
        previous_count = sum(map(Counter.total, counts)) + sum(batch.dropped.values())
        self._add_batches(self.ingestor.ingest(batch), now)
        if isinstance(batch.data, Lines) and batch.data.data:
            has_output = sum(map(Counter.total, counts)) > previous_count
            self._hold_watermark(batch.data.origin, now, has_output=has_output)
        self._holds.release(batch.ended)
        for origin in batch.ended if self._stages else ():
            self._get_stages().timeline.clock.remove_origin(origin)
        if self.backlog:
            self._flush_origins(self._holds.list_due(now, self.backlog), now)
            if self._stages:
                clock = self._stages.timeline.clock
                self._set_watermark(clock.compute_backlog_watermark(self.backlog, now))
        elif self.in_history:
            self._flush_origins(self._holds.list_due(math.inf, ()), now)
            self._advance_watermark(now, is_idle=True)
            self._is_caught_up.save(True)
            self.announce_open_incidents()
        if batch.position is not None:
            self.position.save(batch.position)

    def tick(self, now: float) -> None:
        """Close the windows that are due, given that all input up to `now` was ingested."""
        if self.backlog or self._awaits_first_batch:
            return
        if math.isinf(self._last_data_at):
            self._last_data_at = now
        self._caught_up_at, self._read_until = max(self._caught_up_at or now, now), now
        self._flush_origins(self._holds.list_due(now, ()), now)
        is_idle = now - self._last_data_at >= IDLE_FLUSH_SECONDS
        if is_idle:
            self._add_batches(self.ingestor.flush_rows(), now)
        self._advance_watermark(now, is_idle=is_idle)

    def announce_open_incidents(self) -> None:
        """Report each open incident as opened, unless the source is still reading its history."""
        if self._stages and not self.in_history:
            self._report_alerts(self._stages.scorer.end_history())

    def record_stall(self, start: float, end: float) -> None:
        """Record that the source was not read from `start` to `end`, because the engine was busy.

        That is downtime if the source missed input, or if its data has only its time of arrival.
        """
        if self._stages is None or (self._can_resume and self.ingestor.has_timestamps):
            return
        # A listener buffers its input with the arrival times, which covers a short stall.
        if end - start >= self._stages.timeline.step * (0.25 if self._can_resume else 1.0):
            self._stages.timeline.record_downtime(start, end)
            self._stages.scorer.record_downtime(start, end)

    def record_downtime(self, start: float, end: float) -> None:
        """Record that no input was read from `start` to `end`, or that the wall clock jumped."""
        if self._caught_up_at is not None:
            self._caught_up_at = min(self._caught_up_at + end - start, end)
        if self._stages is None or (self._can_resume and 0 <= end - start < MAX_IGNORED_DOWNTIME):
            return
        timeline, scorer = self._stages
        if end < start:
            # The holds would otherwise not be due until the wall clock had caught up again.
            self._flush_origins(self._holds.list_due(math.inf, self.backlog), start)
            timeline.truncate_downtimes(end)
            # A source whose event time is before `end` is unaffected by the wall clock's jump.
            if max(timeline.closed_until, timeline.clock.max_event_time) > end:
                timeline.record_downtime(start, start)
                self._rewind_clock(remove_origins=True)
                timeline.truncate_downtimes(end)
            start = end
        timeline.record_downtime(start, end)
        scorer.record_downtime(start, end)
        self._last_data_at = end

    def finish(self, now: float) -> Iterator[float]:
        """Close all windows at the end of input, yielding the fraction done of a sorted table."""
        self._flush_origins(self._holds.list_due(math.inf, ()), now)
        self._add_batches(self.ingestor.flush_rows(), now)
        for batch, fraction in self.ingestor.drain():
            self._add_batches([batch], now)
            clock = self._get_stages().timeline.clock
            self._close_windows(clock.compute_backlog_watermark([batch.origin], now))
            yield fraction
        if self._stages:
            timeline = self._stages.timeline
            for time in timeline.clock.resolve_suspect_times(now):
                timeline.discard(time)
            timeline.record_downtime(timeline.clock.max_event_time, timeline.clock.max_event_time)
            self._flush_windows()

    def save(self) -> None:
        """Add the open windows to the state. Call this before each transaction."""
        if self._stages:
            self._stages.timeline.windower.save()

    def get_runtime_state(self) -> RuntimeState:
        ingestor = self.ingestor
        return RuntimeState(
            dict(ingestor.received),
            dict(ingestor.skipped),
            ingestor.has_timestamps,
            self._rejected_series_count,
            self.backlog,
            self._awaits_first_batch,
            self._last_data_at,
        )

    def set_runtime_state(self, state: RuntimeState) -> None:
        ingestor = self.ingestor
        for counter, counts in (
            (ingestor.received, state.received),
            (ingestor.skipped, state.skipped),
        ):
            counter.clear()
            counter.update(counts)
        ingestor.has_timestamps = state.has_timestamps
        self._rejected_series_count = state.rejected_series_count
        self.backlog, self._awaits_first_batch = state.backlog, state.awaits_first_batch
        self._last_data_at = state.last_data_at

    def compute_lag(self, now: float) -> float:
        """Return the longest time that any input can have waited while this process ran."""
        if self._caught_up_at is None:
            return 0.0
        read_until = self._caught_up_at
        if self._stages and (event_time := self._stages.timeline.clock.max_event_time) <= now:
            read_until = max(read_until, event_time)
        return max(now - read_until, 0.0)

    @property
    def in_history(self) -> bool:
        """Whether the source is still reading what preceded its first start."""
        return self._rereadable and not self._is_caught_up.value

    @property
    def latest_event_time(self) -> float:
        """The latest timestamp that has been read, ignoring those in the future."""
        return self._stages.timeline.clock.latest_time if self._stages else -math.inf

    @property
    def _can_resume(self) -> bool:
        return self._rereadable and self.position.value is not None

    @property
    def scorer(self) -> WindowScorer | None:
        return self._stages.scorer if self._stages else None

    def count_streams(self) -> StreamCounts:
        return self.scorer.count_streams() if isinstance(self.scorer, Detection) else StreamCounts()

    def get_stream_statuses(self) -> StreamStatuses | None:
        return self.scorer.get_stream_statuses() if isinstance(self.scorer, Detection) else None

    def list_streams(self) -> list[StreamStatus]:
        return list(self.get_stream_statuses() or ())

    def explain_alert(self, alert: Alert) -> Alert:
        """Add log evidence to a firing `alert` that has only its stream's own labels."""
        if alert.status != "firing":
            return alert
        return self._get_stages().timeline.metric_extractor.explain_alert(alert)

    def refresh_charts(self, alert: Alert) -> Alert:
        """Extend the charts of a firing `alert` to the latest window."""
        if alert.status != "firing" or not isinstance(self.scorer, Detection):
            return alert
        charts = self.scorer.get_charts(self._remove_static_labels(alert))
        return replace(alert, charts=charts or alert.charts)

    def record_feedback(
        self, alert: Alert, verdict: Verdict | None, note: str | None
    ) -> list[Alert]:
        """Apply a user's verdict, and return the open incidents whose muting it changed."""
        if not isinstance(self.scorer, Detection):
            return []
        alert = self._remove_static_labels(self.refresh_charts(alert))
        return self.scorer.record_feedback(alert, verdict, note)

    def accept_incident(self, alert: Alert) -> bool:
        """Take the current level of an open incident as normal. Return whether that resolved it."""
        if not isinstance(self.scorer, Detection):
            return False
        resolutions = self.scorer.accept_incident(self._remove_static_labels(alert))
        self._report_alerts(resolutions)
        return bool(resolutions)

    def _remove_static_labels(self, alert: Alert) -> Alert:
        static = self.settings.labels
        labels = {name: value for name, value in alert.labels.items() if name not in static}
        return replace(alert, labels=labels)

    def _get_stages(self) -> _Stages:
        if self._stages is None:
            step, settings, get_state = self.ingestor.step, self.settings, self._state.get_child
            assert step is not None
            timeline = Timeline(settings, step, get_state("timeline"), self.ingestor.skipped)
            context = ScorerContext(
                self.name, settings, step, get_state("detection"), self.in_history
            )
            self._stages = _Stages(timeline, self._create_scorer(context))
        return self._stages

    def _add_batches(self, batches: Iterable[ParsedBatch], now: float) -> None:
        for batch in batches:
            for remove_origins in self._get_stages().timeline.add(batch, now, self._read_until):
                self._rewind_clock(remove_origins=remove_origins)
            self._report_signals([])

    def _hold_watermark(self, origin: str, now: float, *, has_output: bool) -> None:
        limit = self._watermark
        if has_output:  # Only the lines after the last record can still be buffered.
            limit += WATERMARK_MARGIN_SECONDS
            if self._stages:
                limit = max(limit, self._stages.timeline.clock.get_last_time(origin))
        self._holds.record_input(origin, limit, now, has_output=has_output)

    def _flush_origins(self, origins: Collection[str], now: float) -> None:
        for origin in origins:
            try:
                self._add_batches(self.ingestor.flush_origins([origin]), now)
            except Exception:
                if not self.is_skipping_failures:
                    raise
                self.ingestor.skipped["failed_batches"] += 1
                self.ingestor.parsers.remove_origin(origin)
        self._holds.release(origins)

    def _rewind_clock(self, *, remove_origins: bool = False) -> None:
        self._flush_windows()
        self._get_stages().timeline.rewind(remove_origins=remove_origins)
        self._next_eviction_at = self._watermark = -math.inf

    def _advance_watermark(self, now: float, *, is_idle: bool) -> None:
        if self._stages is None:
            return
        timeline = self._stages.timeline
        if is_idle:
            for time in timeline.clock.resolve_suspect_times(now):
                timeline.discard(time)
        watermark = timeline.clock.compute_live_watermark(now, self._last_data_at, is_idle=is_idle)
        self._set_watermark(watermark)

    def _set_watermark(self, watermark: float) -> None:
        self._watermark = max(self._watermark, watermark)
        limited = self._holds.limit_watermark(watermark, self.backlog)
        if limited < watermark:
            self._get_stages().timeline.clock.record_hold(watermark - limited)
        self._close_windows(limited)

    def _flush_windows(self) -> None:
        watermark = self._get_stages().timeline.windower.get_flush_watermark()
        if watermark is not None:
            self._close_windows(watermark)

    def _close_windows(self, watermark: float) -> None:
        timeline, scorer = self._get_stages()
        previous_end = timeline.closed_until
        closed = timeline.close(watermark)
        if closed is None and timeline.closed_until == previous_end:
            return
        table = closed.table if closed else WindowTable.from_batches([])
        if closed:
            if self._on_windows:
                self._on_windows(self.name, table)
            timeline.metric_extractor.versions.add_table(table)
            self._report_signals([])
            self._exclusions.mark_excluded_windows(table)
            table.values[closed.partial_cells] = math.nan
            timeline.metric_extractor.successors.mask_replaced_counts(table)
        if self.is_skipping_failures:
            self.ingestor.skipped["failed_windows"] += len(table.starts)
            if math.isfinite(previous_end):
                scorer.record_downtime(previous_end, timeline.closed_until)
        else:
            self._report_alerts(scorer.score_windows(table, timeline.closed_until))
            self._report_movements(table, scorer)
            timeline.metric_extractor.release_windows(timeline.closed_until)
            self._evict_idle_series()

    def _evict_idle_series(self) -> None:
        """Evict series hourly, or at once while new ones are being rejected."""
        timeline, scorer = self._get_stages()
        rejected_count = self.ingestor.skipped["max_series"]
        is_full = rejected_count > self._rejected_series_count
        if timeline.closed_until < self._next_eviction_at and not is_full:
            return
        self._next_eviction_at = timeline.closed_until + HOUR
        self._rejected_series_count = rejected_count
        retention = compute_retention(timeline.step, HOUR if is_full else RETENTION_SECONDS)
        cutoff = timeline.compute_cutoff(retention)
        for labels, metrics in timeline.windower.evict_idle_series(cutoff):
            if metrics is None:
                self._report_alerts(scorer.remove_stream(labels))
                timeline.metric_extractor.remove_stream(labels)
            for metric in metrics or ():
                self._report_alerts(scorer.remove_metric(labels, metric))

    def _report_movements(self, table: WindowTable, scorer: WindowScorer) -> None:
        if self._on_signals and isinstance(scorer, Detection):
            ranges, step = scorer.expected_ranges, self._get_stages().timeline.step
            self._report_signals(self._movements.find_movements(table, ranges, step))

    def _report_signals(self, windows: list[MovementWindow]) -> None:
        """Report the movements in `windows`, and the changes of version that have been found."""
        versions = self._get_stages().timeline.metric_extractor.versions
        signals = Signals(windows, versions.pop_events(self.name, self.settings.labels))
        if signals and self._on_signals:
            self._on_signals(self.name, signals, not self.in_history)

    def _report_alerts(self, alerts: Iterable[Alert]) -> None:
        labeled = [
            replace(alert, labels=alert.labels | self.settings.labels)
            for alert in map(self.explain_alert, alerts)
        ]
        self._handler.handle_alerts(labeled, announce=not self.in_history)
