"""The progress of one open incident, and when and how it ends."""

import math
from typing import Self

import numpy as np
from msgspec import Struct

from isolarm.api import Alert, Chart
from isolarm.engine.detection.window import ScoredWindow
from isolarm.engine.explanation.metrics import create_chart

RESOLVE_SECONDS, MIN_RESOLVE_WINDOWS, MAX_RESOLVE_WINDOWS = 1800.0, 12, 60
"""An incident ends after this long without an anomaly, but within these numbers of windows."""
EVENT_RESOLVE_SECONDS, MIN_EVENT_RESOLVE_WINDOWS = 300.0, 5
"""The same for a breach of a metric's own limit, which reports events and not a state."""
MAX_FLAPPING_FACTOR = 4
"""A relapse doubles the preceding quiet time, up to this multiple of the normal one."""
PERIOD_TOLERANCE = 1.2
"""Gaps between incidents that differ by less than this factor are those of a regular job."""
SURPASSING_FACTOR = 4.0
MAX_READING_GAP = 25 * 3600.0
"""A breach continues between readings that are up to this far apart."""
MAX_TRACE_POINTS, LEADING_TRACE_POINTS = 96, 24

Trace = list[list[float]]
"""Points of time, value, low bound and high bound."""


def count_resolve_windows(step: float, *, is_event: bool = False) -> int:
    seconds = EVENT_RESOLVE_SECONDS if is_event else RESOLVE_SECONDS
    min_windows = MIN_EVENT_RESOLVE_WINDOWS if is_event else MIN_RESOLVE_WINDOWS
    return int(min(max(seconds / step, min_windows), MAX_RESOLVE_WINDOWS))


class Incident(Struct):
    sequence: int
    """Orders the open incidents of a stream."""
    metrics: list[str]
    """The metrics whose anomalies belong to this incident."""
    lead: str
    """The metric that opened it."""
    is_limit: bool
    is_event: bool
    """Whether it opened on a limit from the metric's own hint."""
    began_outside: bool
    """Whether it opened with a value outside its expected range."""
    resolve_after_windows: int
    adoption_count: int
    """How many new levels the lead had adopted when it opened."""
    traces: dict[str, Trace]
    breached_metrics: list[str] = []
    max_offsets: tuple[float, float] = (0.0, 0.0)
    """How far the lead has been below its expected level, and above."""
    max_score: float = 0.0
    trace_stride: int = 1
    window_count: int = 0
    quiet_count: int = 0
    end: float = 0.0
    last_event_window: int | None = None
    """The `window_count` at the latest breach of a limit from a metric's own hint."""

    @classmethod
    def create(cls, alert: Alert, metrics: list[str], window: ScoredWindow, sequence: int) -> Self:
        names, is_limit = window.columns.names, alert.trigger == "limit"
        lead = names.index(alert.causes[0].metric)
        is_event = is_limit and not window.columns.rules[lead].is_user_limit
        traces = {
            chart.metric: window.get_points(names.index(chart.metric), LEADING_TRACE_POINTS + 1)
            for chart in alert.charts
        }
        return cls(
            sequence,
            metrics,
            names[lead],
            is_limit,
            is_event,
            began_outside=not is_limit and bool(window.is_outside[lead]),
            resolve_after_windows=count_resolve_windows(window.step, is_event=is_event),
            adoption_count=int(window.get_series(lead)["adoption_count"]),
            traces={name: points[:-1].tolist() for name, points in traces.items()},
        )

    def add_traces(self, charts: list[Chart]) -> None:
        """Trace the new causes of an escalation, whose own window `advance` will add."""
        for chart in charts:
            points = np.array([chart.times, chart.values, chart.low, chart.high], float).T
            self.traces.setdefault(chart.metric, points[:-1].tolist())

    def create_charts(self, alert: Alert) -> list[Chart]:
        return [create_chart(chart.metric, self.traces[chart.metric]) for chart in alert.charts]

    def is_ongoing(self, window: ScoredWindow) -> bool:
        """Return whether the lead is still outside its routine, however low the window scores."""
        lead = window.find_column(self.lead)
        return not self.is_limit and lead is not None and window.is_in_excursion(lead)

    def await_recurrence(self, gaps: list[float]) -> None:
        """Stay open until the next occurrence, if `gaps`, in windows, are short or regular."""
        if gaps and gaps[-1] < MAX_FLAPPING_FACTOR * self.resolve_after_windows:
            self.resolve_after_windows = max(self.resolve_after_windows, int(2 * gaps[-1]))
        if len(gaps) > 1 and max(gaps[-2:]) < PERIOD_TOLERANCE * min(gaps[-2:]):
            period = int(PERIOD_TOLERANCE * gaps[-1])
            self.resolve_after_windows = max(self.resolve_after_windows, period)

    def is_surpassed(self, window: ScoredWindow, lead: int, *, is_critical: bool) -> bool:
        """Return whether the lead has reversed, or gone too far to be the same problem."""
        offset, (low, high) = window.offsets[lead], window.ranges[lead]
        max_offset = self.max_offsets[int(offset > 0)]
        has_reversed = max_offset < max(self.max_offsets) / SURPASSING_FACTOR
        is_far = abs(offset) > max(SURPASSING_FACTOR * max_offset, high - low)
        return bool((is_critical or has_reversed) and is_far)

    def advance(self, window: ScoredWindow, *, is_active: bool) -> None:
        lead = window.find_column(self.lead)
        offset = 0.0 if lead is None else float(window.offsets[lead])
        self.max_offsets = max(self.max_offsets[0], -offset), max(self.max_offsets[1], offset)
        if self.breached_metrics and not is_active and not self.quiet_count:
            is_missing = lead is None or math.isnan(window.values[lead])
            if is_missing and window.start - self.end < MAX_READING_GAP:
                return
        if is_active:
            if not self.is_event:
                max_windows = MAX_FLAPPING_FACTOR * count_resolve_windows(window.step)
                relapse_windows = min(2 * self.quiet_count, max_windows)
                self.resolve_after_windows = max(self.resolve_after_windows, relapse_windows)
            self.quiet_count = 0
            # Means echo for a while after the values are back, which is no part of the incident.
            if not self.began_outside or not self.window_count or self._is_outside(window):
                self.end = window.end
        else:
            self.quiet_count += 1
        if self.window_count % self.trace_stride == 0:
            self._extend_traces(window)
        self.window_count += 1

    def get_resolution(self, window: ScoredWindow) -> str:
        lead = window.find_column(self.lead)
        if lead is None or np.isnan(window.get_points(lead, 8)[:, 1]).all():
            return "no longer reported"
        if self.is_limit:
            return "back within its limit"
        series = window.get_series(lead)
        is_adopted = series["adoption_count"] > self.adoption_count and series["is_settling"]
        return "the new normal" if is_adopted else "back to normal"

    def _is_outside(self, window: ScoredWindow) -> bool:
        columns = np.flatnonzero(window.is_outside).tolist()
        return any(window.columns.names[column] in self.metrics for column in columns)

    def _extend_traces(self, window: ScoredWindow) -> None:
        """Add a window to the charts, which are decimated as the incident goes on."""
        for name, trace in self.traces.items():
            if (column := window.find_column(name)) is not None:
                trace.append(window.get_point(column))
        if max(map(len, self.traces.values())) >= MAX_TRACE_POINTS:
            self.traces = {name: _decimate(trace) for name, trace in self.traces.items()}
            self.trace_stride *= 2


def _decimate(trace: Trace) -> Trace:
    """Keep, of each two points, the one further from the middle of its range."""
    return [
        max(trace[index : index + 2], key=lambda point: abs(2 * point[1] - point[2] - point[3]))
        for index in range(0, len(trace), 2)
    ]
