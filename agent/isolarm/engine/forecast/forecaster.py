"""Opens, escalates and resolves the forecast incidents of one source."""

import functools
from collections.abc import Iterable
from itertools import repeat
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from isolarm.api import Alert, Cause, Chart, Floats, Ints, Labels
from isolarm.api.findings import Forecast
from isolarm.engine.detection.settings import DetectSettings
from isolarm.engine.events import WindowTable
from isolarm.engine.forecast import trend
from isolarm.engine.forecast.bounds import Bound, list_bounds
from isolarm.engine.incidents.alerts import create_alert, create_resolution, to_datetime
from isolarm.state import SavedArray, SavedDict, State


class _TrackKey(NamedTuple):
    labels: Labels
    metric: str
    sign: int


class _Selection(NamedTuple):
    """The tracks of the streams in a table, with one entry for each."""

    rows: Ints
    streams: Ints
    columns: Ints
    signs: Floats
    signed_bounds: Floats


class Forecaster:
    """A series without a bound has no state here."""

    def __init__(self, source: str, step: float, settings: DetectSettings, state: State) -> None:
        self._source, self._step = source, float(step)
        self._list_bounds = functools.lru_cache(2**16)(lambda name: list_bounds(name, settings))
        self._keys = SavedDict(state.get_child("tracks"), int, _TrackKey)
        self._alerts = SavedDict(state.get_child("incidents"), int, Alert)
        ring_fill = np.full((len(trend.BLOCK_SECONDS), trend.RING_BLOCKS), np.nan, np.float32)
        self._pending = SavedArray(state.get_child("pending"), np.full(2, np.nan))
        self._status = SavedArray(state.get_child("status"), np.array(trend.STATUS_FILL))
        self._rings = SavedArray(state.get_child("rings"), ring_fill)
        self._rows: dict[tuple[str, int], dict[Labels, int]] = {}
        """The row of each track, by metric and sign, and then by stream."""
        for row, key in self._keys.items():
            self._rows.setdefault((key.metric, key.sign), {})[key.labels] = row
        self._free_rows = sorted(set(range(max(self._keys, default=0))) - set(self._keys))
        self._reserve_rows()
        self._obsolete_rows = [row for row in self._keys if self._get_bound(row) is None]
        """Tracks whose bound has been removed from the config since they were stored."""
        self._cached: tuple[object, object, _Selection] | None = None

    def score_windows(self, table: WindowTable) -> list[tuple[float, Alert]]:
        """Return the alerts that the windows cause, each with the time at which it became known."""
        selection = self._select_tracks(table)
        if not len(selection.rows):
            return []
        rows, streams, columns, signs, bounds = selection
        first_windows = table.window_offsets[streams]
        first_values = table.value_offsets[first_windows] + columns
        counts, strides = table.window_counts[streams], table.metric_counts[streams]
        locations = np.column_stack((first_windows, counts, first_values, strides))
        windows = locations, table.starts, table.values, self._step
        arrays = self._pending.rows, self._status.rows, self._rings.rows
        events, has_changed = trend.update_tracks(rows, bounds, signs, *windows, *arrays)
        self._save_arrays(include_history=has_changed)
        return [
            (event[2], alert)
            for event in events
            for alert in self._apply_event(int(rows[event[0]]), event)
        ]

    def remove_obsolete_tracks(self, time: float) -> list[tuple[float, Alert]]:
        alerts = self._remove_tracks(self._obsolete_rows, "its bound was removed", time)
        return [(time, alert) for alert in alerts]

    def list_open_incidents(self) -> list[Alert]:
        return list(self._alerts.values())

    def accept_incident(self, incident_id: str, time: float) -> list[Alert]:
        """Resolve the incident, and learn its track anew from the current level."""
        rows = [row for row, alert in self._alerts.items() if alert.id == incident_id]
        return self._remove_tracks(rows, "the new normal", time)

    def remove_metrics(self, labels: Labels, names: Iterable[str], time: float) -> list[Alert]:
        tracks = (self._rows.get((name, sign), {}) for name in names for sign in (1, -1))
        rows = [by_stream[labels] for by_stream in tracks if labels in by_stream]
        return self._remove_tracks(rows, "the metric has gone", time)

    def _select_tracks(self, table: WindowTable) -> _Selection:
        if self._cached and self._cached[0] is table.labels and self._cached[1] is table.metrics:
            return self._cached[2]
        parts = [np.empty((5, 0))]
        for metrics, streams in table.group_by_metrics():
            for column, name in enumerate(map(attrgetter("name"), metrics)):
                for sign, bound, _ in self._list_bounds(name):
                    labels = list(map(table.labels.__getitem__, streams.tolist()))
                    rows = self._assign_rows(labels, name, sign)
                    parts.append(
                        np.array(
                            np.broadcast_arrays(rows, streams, column, sign, sign * bound), float
                        )
                    )
        self._reserve_rows()
        entries = np.concatenate(parts, axis=1)
        rows, streams, columns = entries[:3].astype(np.int64)
        selection = _Selection(rows, streams, columns, entries[3], entries[4])
        self._cached = table.labels, table.metrics, selection
        return selection

    def _assign_rows(self, labels: list[Labels], metric: str, sign: int) -> Ints:
        by_stream = self._rows.setdefault((metric, sign), {})
        rows = np.fromiter(map(by_stream.get, labels, repeat(-1)), np.int64)
        for index in np.flatnonzero(rows < 0).tolist():
            row = self._free_rows.pop() if self._free_rows else len(self._keys)
            self._keys[row] = _TrackKey(labels[index], metric, sign)
            rows[index] = by_stream[labels[index]] = row
        return rows

    def _remove_tracks(self, rows: list[int], resolution: str, time: float) -> list[Alert]:
        alerts = []
        for row in rows:
            labels, metric, sign = self._keys.pop(row)
            del self._rows[metric, sign][labels]
            if not self._rows[metric, sign]:
                del self._rows[metric, sign]
            for array in (self._pending, self._status, self._rings):
                array.rows[row] = array.fill_row
            self._free_rows.append(row)
            self._cached = None
            if alert := self._alerts.pop(row, None):
                end = max(time, (alert.measured_at or alert.detected_at).timestamp())
                alerts.append(create_resolution(alert, end, resolution))
        if rows:
            self._obsolete_rows = [row for row in self._obsolete_rows if row in self._keys]
            self._save_arrays(include_history=True)
        return alerts

    def _reserve_rows(self) -> None:
        for array in (self._pending, self._status, self._rings):
            array.reserve(len(self._keys) + len(self._free_rows))

    def _save_arrays(self, *, include_history: bool) -> None:
        for array in (self._pending, self._status, self._rings)[: 3 if include_history else 1]:
            array.save()

    def _get_bound(self, row: int) -> Bound | None:
        _, metric, sign = self._keys[row]
        return next((bound for bound in self._list_bounds(metric) if bound.sign == sign), None)

    def _apply_event(self, row: int, event: trend.Event) -> list[Alert]:
        _, phase, time, signed_value, time_left, slope, scale, history = event
        if phase == trend.CLOSED:
            return [
                create_resolution(self._alerts.pop(row), time, "no longer heading for its bound")
            ]
        (labels, metric, sign), bound = self._keys[row], self._get_bound(row)
        assert bound is not None
        opened, severity = self._alerts.get(row), bound.severity
        if phase != trend.URGENT:
            severity = "warning"
        if opened and opened.severity == severity:
            return []
        value = sign * signed_value
        finding = Forecast(
            metric=metric, value=value, bound=bound.value, time_left=time_left, slope=sign * slope
        )
        alert = create_alert(
            self._source,
            labels,
            f"forecast\n{metric}\n{sign}",
            time - self._step,
            time,
            severity=severity,
            trigger="forecast",
            measured_at=to_datetime(time),
            findings=[finding],
            causes=[Cause(metric, value, None, 1.0)],
            charts=[_build_chart(metric, bound, history, time - self._step, scale)],
        )
        if opened:
            times = {"started_at": opened.started_at, "detected_at": opened.detected_at}
            alert = replace(alert, id=opened.id, event="escalated", **times)
        self._alerts[row] = alert
        return [alert]


def _build_chart(
    metric: str, bound: Bound, history: trend.Rings, last_start: float, scale: int
) -> Chart:
    """Chart the block extremes in `history`. The last block contains the time `last_start`."""
    length = trend.BLOCK_SECONDS[scale]
    ends = (last_start // length + np.arange(2 - len(history), 2)) * length
    has_value = np.isfinite(history)
    times = np.minimum(ends, last_start)[has_value].tolist()
    values: list[float | None] = [float(str(value)) for value in bound.sign * history[has_value]]
    return Chart(metric, times, values, [None] * len(times), [None] * len(times))
