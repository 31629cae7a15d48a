"""Detection for all the streams of one source. It does no I/O and reads no clock."""

import math
from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

import numpy as np
from msgspec.structs import replace

from isolarm.api import Alert, Chart, Floats, Labels
from isolarm.engine.detection.derived import DerivedMetrics
from isolarm.engine.detection.downtime import Downtime
from isolarm.engine.detection.ensemble import PluginEnsemble
from isolarm.engine.detection.feedback import FeedbackStore, Verdict
from isolarm.engine.detection.imports import import_streams
from isolarm.engine.detection.kernel.layout import DAY
from isolarm.engine.detection.model import VOTE_NAMES, Model, ModelInput
from isolarm.engine.detection.persistence import ModelStore
from isolarm.engine.detection.settings import DetectSettings
from isolarm.engine.detection.status import (
    StreamCounts,
    StreamStatus,
    StreamStatuses,
    count_streams,
)
from isolarm.engine.detection.streams import Stream, StreamIndex
from isolarm.engine.detection.thresholds import Thresholds
from isolarm.engine.detection.window import ScoredWindow
from isolarm.engine.events import WindowTable, sort_charts
from isolarm.engine.forecast.forecaster import Forecaster
from isolarm.engine.incidents.alerts import get_labels
from isolarm.engine.incidents.no_data import NoDataMonitor
from isolarm.engine.incidents.tracker import IncidentTracker
from isolarm.state import State
from isolarm.util.arrays import concatenate_ranges

ZONE_RESOLUTION = 900
"""No time zone changes its offset within a period of this many seconds."""


class Detection:
    """The same windows give the same alerts, however they are split into calls and restarts."""

    def __init__(
        self, source: str, step: float, zone: ZoneInfo, settings: DetectSettings, state: State
    ) -> None:
        self._step, self._zone, self._until = step, zone, -math.inf
        self._model = Model(step, settings.contamination, settings.get_baseline_period(zone))
        self._streams = StreamIndex(self._model, settings)
        self._thresholds = Thresholds(settings, self._streams.list_start_times)
        self._ensemble = PluginEnsemble(settings, step)
        self._downtime = Downtime(state)
        self._derived = DerivedMetrics(settings, step, self._downtime, state)
        self._feedback = FeedbackStore(step, state)
        self._incidents = IncidentTracker(source, self._feedback, state)
        self._no_data = NoDataMonitor(source, self._downtime, self._feedback, state)
        self._forecaster = Forecaster(source, step, settings, state.get_child("forecast"))
        self._store = ModelStore(self._model, self._streams, state)
        self.expected_ranges: Floats = np.empty((2, 0))
        """The low and high bound for each value of the latest table; NaN where none is known."""

        self._apply_feedback()
        self._store.load(self._downtime.to_array())
        import_streams(self._model, self._streams, state)
        self._store.save_changed_streams()
        for labels in [*self._incidents.by_stream, *self._no_data.alerts]:
            self._update_flags(self._streams.by_labels[labels])

    def score_windows(self, table: WindowTable, until: float) -> list[Alert]:
        """Score and learn `table`, and check all streams for missing data up to `until`."""
        timed_alerts = self._score_table(table)
        self._until = until
        timed_alerts += self._forecaster.remove_obsolete_tracks(until)
        rows, streams = self._model.streams.rows, self._streams.by_index
        for alert in self._no_data.check_streams(rows, streams, until):
            timed_alerts.append((alert.detected_at.timestamp(), alert))
        timed_alerts.sort(key=lambda pair: (pair[0], get_labels(pair[1])))
        return [alert for _, alert in timed_alerts]

    def share_budget(self, start_times: Floats) -> None:
        """In a cluster, set the sorted start times of all the source's streams."""
        self._thresholds.shared_start_times = start_times

    def record_downtime(self, start: float, end: float) -> None:
        self._downtime.add(start, end)

    def record_feedback(
        self, alert: Alert, verdict: Verdict | None, note: str | None
    ) -> list[Alert]:
        """Record, replace or, with None, undo a verdict. Return the incidents that it unmutes."""
        self._feedback.record(alert, verdict, note)
        self._apply_feedback()
        labels, unmuted = get_labels(alert), []
        for open_alert in self._list_stream_incidents(labels):
            if open_alert.muted:
                updated = self._feedback.apply(open_alert)
                if updated.trigger == "silence":
                    self._no_data.alerts[labels] = updated
                else:
                    self._incidents.alerts[updated.id] = updated
                if not updated.muted:
                    unmuted.append(updated)
        return unmuted

    def accept_incident(self, alert: Alert) -> list[Alert]:
        """Make the current level of an open incident's metrics normal, and return its resolution.

        Return nothing for an incident that is not open, or that reports a limit or missing data.
        """
        labels = get_labels(alert)
        if alert.trigger == "forecast":
            return self._forecaster.accept_incident(alert.id, self._until)
        incident = self._incidents.by_stream.get(labels, {}).get(alert.id)
        if incident is None or incident.breached_metrics:
            return []
        stream = self._streams.by_labels[labels]
        is_accepted = np.isin(stream.columns.names, incident.metrics)
        self._model.adopt_levels(stream.series_indices[is_accepted], incident.window_count)
        end = float(self._model.streams.rows["last_end"][stream.index])
        resolution = self._incidents.resolve(alert.id, end, "the new normal")
        self._update_flags(stream)
        self._store.save_stream(stream)
        return [resolution]

    def get_charts(self, alert: Alert) -> list[Chart]:
        """Return an open incident's charts, up to the latest window."""
        return sort_charts(self._incidents.get_charts(alert.id), alert.causes)

    def remove_stream(self, labels: Labels) -> list[Alert]:
        stream = self._streams.by_labels.get(labels)
        if stream is None:
            return []
        end = max(self._until, float(self._model.streams.rows["last_end"][stream.index]))
        alerts = self._incidents.remove_stream(labels, end, "the stream has gone")
        alerts += self._no_data.resolve(labels, end, "the stream has gone")
        alerts += self._forecaster.remove_metrics(labels, stream.columns.names, end)
        self._streams.remove(stream)
        self._derived.remove_stream(labels)
        self._store.delete_stream(labels)
        self._thresholds.invalidate()
        return alerts

    def remove_metric(self, labels: Labels, name: str) -> list[Alert]:
        stream = self._streams.by_labels.get(labels)
        if stream and name in stream.columns.names:
            metrics = tuple(metric for metric in stream.columns.metrics if metric.name != name)
            self._streams.set_metrics(stream, metrics)
            self._derived.remove_metric(labels, name)
            self._store.save_changed_streams()
        return self._forecaster.remove_metrics(labels, [name], self._until)

    def list_open_incidents(self) -> list[Alert]:
        alerts = [*self._incidents.alerts.values(), *self._no_data.alerts.values()]
        alerts += self._forecaster.list_open_incidents()
        return sorted(alerts, key=lambda alert: (alert.detected_at, alert.id))

    def end_history(self) -> list[Alert]:
        return [replace(alert, event="opened") for alert in self.list_open_incidents()]

    def count_streams(self) -> StreamCounts:
        return count_streams(self._model, self._streams, self._step)

    def get_stream_statuses(self) -> StreamStatuses:
        incidents = {
            get_labels(alert): alert.id for alert in self._forecaster.list_open_incidents()
        }
        for labels in [*self._incidents.by_stream, *self._no_data.alerts]:
            incidents[labels] = self._list_stream_incidents(labels)[0].id
        return StreamStatuses(self._model, self._streams, self._step, incidents)

    def list_streams(self) -> list[StreamStatus]:
        return list(self.get_stream_statuses())

    def _score_table(self, input_table: WindowTable) -> list[tuple[float, Alert]]:
        """Return the alerts that the windows cause, each with the time at which it became known."""
        if not input_table.labels:
            self.expected_ranges = np.empty((2, 0))
            return []
        table = self._derived.add_columns(input_table)
        forecasts = self._forecaster.score_windows(table)
        plan = self._streams.create_plan(table)
        if self._streams.changed:
            self._thresholds.invalidate()
        cells, starts = plan.find_input_cells(table), table.starts
        windows = [starts, self._to_local(starts), table.learn, self._thresholds.compute(starts)]
        values = np.append(table.values, np.nan)
        excluded_cells, excluded_amounts = plan.find_excluded_cells(table)
        values[excluded_cells] -= excluded_amounts
        model_input = ModelInput(
            plan.stream_indices,
            plan.column_counts,
            plan.series_indices,
            table.window_counts,
            np.array(windows, np.float64),
            values[cells],
        )
        ranges, timed_alerts = np.empty((2, len(cells))), forecasts
        for index in self._model.score(model_input, self._downtime.to_array(), ranges):
            stream = self._streams.by_index[index]
            window = ScoredWindow(self._model, self._ensemble, stream, self._step)
            timed_alerts += self._no_data.check_window(window)
            timed_alerts += [(window.end, alert) for alert in self._incidents.track_window(window)]
            self._update_flags(stream)
        self._store.save_windows(model_input)

        table_ranges = np.empty((2, len(table.values) + 1))
        for bounds, model_bounds in zip(table_ranges, ranges, strict=True):
            bounds[cells] = model_bounds
            bounds[excluded_cells] += excluded_amounts
        self.expected_ranges = table_ranges[:, :-1]
        if table is not input_table:
            widths = np.diff(input_table.value_offsets)
            self.expected_ranges = table_ranges[
                :, concatenate_ranges(table.value_offsets[:-1], widths)
            ]
        return timed_alerts

    def _to_local(self, starts: Floats) -> Floats:
        """Return the middle of each window, in seconds on the local clock."""
        middles = starts + self._step / 2
        periods, inverse = np.unique(middles // ZONE_RESOLUTION, return_inverse=True)
        offsets = np.array(_list_utc_offsets(self._zone, periods.tolist()))
        local_times: Floats = middles + offsets[inverse]
        return local_times

    def _apply_feedback(self) -> None:
        self._model.set_vote_offsets(self._feedback.compute_vote_offsets(VOTE_NAMES))
        self._ensemble.weight_factors = self._feedback.compute_weight_factors(self._ensemble.names)

    def _update_flags(self, stream: Stream) -> None:
        """Make the kernel pause at each window of a stream that has an open incident."""
        row = self._model.streams.rows[stream.index]
        row["has_incident"] = stream.labels in self._incidents.by_stream
        row["has_no_data"] = stream.labels in self._no_data.alerts

    def _list_stream_incidents(self, labels: Labels) -> list[Alert]:
        alerts = [self._incidents.alerts[key] for key in self._incidents.by_stream.get(labels, ())]
        return [*alerts, self._no_data.alerts[labels]] if labels in self._no_data.alerts else alerts


@lru_cache(maxsize=64)
def _get_utc_offset(zone: ZoneInfo, period: float) -> float:
    offset = datetime.fromtimestamp(period * ZONE_RESOLUTION, zone).utcoffset()
    return offset.total_seconds() if offset else 0.0


def _list_utc_offsets(zone: ZoneInfo, periods: list[float]) -> list[float]:
    """Return the offset in each of the sorted `periods`. None changes twice within a day."""
    first, last = _get_utc_offset(zone, periods[0]), _get_utc_offset(zone, periods[-1])
    if first == last and (periods[-1] - periods[0]) * ZONE_RESOLUTION <= DAY:
        return [first] * len(periods)
    middle = len(periods) // 2
    return _list_utc_offsets(zone, periods[:middle]) + _list_utc_offsets(zone, periods[middle:])
