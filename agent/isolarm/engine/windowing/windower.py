"""Aggregates the samples of a source into event-time windows, and closes those windows.

The window with index n starts at n times the step.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from isolarm.api import Floats, Ints, Samples
from isolarm.engine.settings import SourceSettings
from isolarm.engine.windowing import statistics
from isolarm.engine.windowing.accumulators import AGGREGATE, BUCKET, WINDOW, AccumulatorTable
from isolarm.engine.windowing.catalog import OVER_LIMIT, EvictedMetrics, SeriesCatalog
from isolarm.engine.windowing.table_builder import (
    LAST_CLOSED,
    NEVER,
    ClosedWindows,
    Interval,
    MetricEntries,
    TableBuilder,
)
from isolarm.state import SavedArray, State

HOUR, DAY = 3600.0, 86400.0


class Windower:
    def __init__(
        self, settings: SourceSettings, step: float, state: State, skipped: Counter[str]
    ) -> None:
        self.step = step
        self.catalog = SeriesCatalog(settings, state.get_child("series"))
        self._skipped = skipped
        self._cells = AccumulatorTable(state.get_child("cells"))
        self._baselines = SavedArray(state.get_child("baselines"), np.full(3, np.nan))
        # The resolution is one hour, so that the array is seldom written.
        self._last_seen_hours = SavedArray(state.get_child("last seen"), np.array(NEVER))
        self._progress = SavedArray(state.get_child("progress"), np.full(2, NEVER))
        self._end_window = self._oldest_open_window = NEVER
        # After this many consecutive empty windows, a stream's counts are missing instead of 0.
        max_empty_windows = int(np.clip(DAY / step, 32, 8640))
        self._builder = TableBuilder(self.catalog, self._progress, step, max_empty_windows)
        self._reserve_rows()

    def add(self, samples: Samples, *, split_full_streams: bool) -> None:
        ids = self.catalog.assign_ids(samples.catalog, split_full_streams=split_full_streams)
        self._reserve_rows()
        ids, times, values = ids[samples.series], samples.times, samples.values
        weights = np.ones(len(values)) if samples.weights is None else samples.weights
        if rejected_count := np.count_nonzero(ids == OVER_LIMIT):
            self._skipped["max_series"] += int(rejected_count)
        is_valid = (ids >= 0) & np.isfinite(values) & np.isfinite(times) & (weights > 0)
        if not is_valid.all():
            ids, times = ids[is_valid], times[is_valid]
            values, weights = values[is_valid], weights[is_valid]
        metadata = self.catalog.metadata
        counter_rows = np.flatnonzero(metadata["kind"][ids] == statistics.COUNTER)
        if len(counter_rows):
            increases, values = values[counter_rows], values.copy()
            counters = ids[counter_rows], times[counter_rows], increases
            statistics.to_increases(*counters, self._baselines.rows, self.step)
            values[counter_rows] = increases
        aggregate_ids = metadata["aggregate_id"][ids]
        is_bucket = aggregate_ids != ids
        if is_bucket.any():
            bounds = metadata["bucket_bounds"][ids[is_bucket]]
            points, fractions = statistics.interpolate_buckets(bounds, values[is_bucket])
            rows = np.repeat(np.flatnonzero(is_bucket), points.shape[1])
            self._accumulate(aggregate_ids[rows], times[rows], points.ravel(), fractions.ravel())
            weights = np.where(is_bucket, np.nan, weights)
        self._accumulate(aggregate_ids, times, values, weights)

    def close(self, watermark: float, downtimes: Sequence[Interval]) -> ClosedWindows | None:
        """Close every window that ends at or before `watermark`. Return None if there is none."""
        end_window = int(watermark // self.step)
        if end_window == self._end_window and self._oldest_open_window >= end_window:
            return None
        keys, sums = self._cells.pop(self._cells.keys[:, WINDOW] < end_window)
        self._end_window = self._oldest_open_window = end_window
        kinds = self.catalog.metadata["kind"]
        windows, ids, offsets, values = statistics.summarize_cells(keys, sums, kinds)
        values[np.isinf(values)] = np.nan
        entries = MetricEntries(windows, ids, offsets, values)
        was_seen = self._last_seen_hours.rows != NEVER
        closed = self._builder.build_table(entries, was_seen, end_window, downtimes)
        hours = (windows * (self.step / HOUR)).astype(np.int64)
        np.maximum.at(self._last_seen_hours.rows, ids, hours)
        return closed

    def discard(self, time: float) -> None:
        """Remove the cells of the window that contains `time`."""
        self._cells.pop(self._cells.keys[:, WINDOW] == time // self.step)

    def get_flush_watermark(self) -> float | None:
        """Return a watermark that closes every open window, or None if none is open."""
        windows = self._cells.keys[:, WINDOW]
        # The midpoint of the next window is safe from rounding errors.
        return (windows.max() + 1.5) * self.step if len(windows) else None

    def rewind(self) -> None:
        """Accept earlier timestamps again, after the source's clock was set back."""
        self._progress.rows[:] = NEVER
        self._baselines.rows[:] = np.nan

    def evict_idle_series(self, cutoff: float) -> EvictedMetrics:
        """Remove the series that have had no sample since `cutoff`."""
        aggregate_by_id, hours = self.catalog.metadata["aggregate_id"], self._last_seen_hours.rows
        # A timestamp from before a rewind is in the future, and must not retain a series forever.
        np.minimum(hours, int(self._end_window * self.step // HOUR), out=hours)
        all_ids = np.flatnonzero(self.catalog.metadata["is_aggregate"])
        # A counter with a single sample has a baseline, but has never been in a window.
        baseline_times = self._baselines.rows[: len(aggregate_by_id), statistics.TIME]
        counter_ids = aggregate_by_id[baseline_times >= cutoff]
        active_ids = np.concatenate((self._cells.keys[:, AGGREGATE], counter_ids))
        idle_ids = np.setdiff1d(all_ids[hours[all_ids] + 1 <= cutoff // HOUR], active_ids)
        if not len(idle_ids):
            return []
        hours[idle_ids] = NEVER
        self._builder.reset_counts(idle_ids)
        self._baselines.rows[np.flatnonzero(np.isin(aggregate_by_id, idle_ids))] = np.nan
        old_stream_ids = set(self.catalog.streams)
        evicted = self.catalog.evict(idle_ids.tolist())
        for stream_id in old_stream_ids - set(self.catalog.streams):
            self._progress.rows[stream_id] = NEVER
        return evicted

    def save(self) -> None:
        for table in (self._cells, self._baselines, self._last_seen_hours, self._progress):
            table.save()

    def _reserve_rows(self) -> None:
        for array in (self._baselines, self._last_seen_hours):
            array.reserve(len(self.catalog.metadata))
        self._progress.reserve(self.catalog.stream_id_limit)

    def _accumulate(self, ids: Ints, times: Floats, values: Floats, weights: Floats) -> None:
        """Add samples to the cells of the aggregates `ids`, and count those that are late."""
        metadata = self.catalog.metadata
        keys = np.empty((len(times), 3), np.int64)
        keys[:, WINDOW] = np.floor(times / self.step)
        keys[:, AGGREGATE] = ids
        keys[:, BUCKET] = statistics.compute_buckets(metadata["kind"][ids], values)
        sums = np.stack((values * weights, weights), axis=1)
        is_valid = np.isfinite(sums[:, 0]) & (weights >= 0)
        last_closed = self._progress.rows[:, LAST_CLOSED]
        if len(keys) and keys[:, WINDOW].min() <= last_closed.max():
            is_late = is_valid & (keys[:, WINDOW] <= last_closed[metadata["stream_id"][ids]])
            if late_count := int(np.count_nonzero(is_late)):
                # A log record yields several samples, but counts as late only once.
                is_line = metadata["counts_records"][ids[is_late]]
                self._skipped["late"] += int(values[is_late][is_line].sum()) or late_count
            is_valid &= ~is_late
        if not is_valid.all():
            keys, sums = keys[is_valid], sums[is_valid]
        if len(keys):
            self._oldest_open_window = min(self._oldest_open_window, int(keys[:, WINDOW].min()))
            if rejected_count := self._cells.add(keys, sums):
                self._skipped["max_open_cells"] += rejected_count
