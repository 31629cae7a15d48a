"""Builds the dense `WindowTable` of all streams from the sparse values of closed windows.

A row is one window of one stream. Rows are sorted by stream id, and then by window index.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from isolarm.api import Floats, Ints
from isolarm.engine.events import WindowTable
from isolarm.engine.windowing.catalog import SeriesCatalog
from isolarm.state import SavedArray
from isolarm.util.arrays import Flags, concatenate_ranges

Interval = tuple[float, float]
"""A start and an end, in Unix seconds."""

NEVER = -(2**62)
LAST_CLOSED, LAST_NONEMPTY = range(2)
"""The columns of a stream's progress: its last closed window, and the last that had a sample."""

_RESUME_SECONDS = 2.0
"""For this long after downtime, senders may still be delivering what they had buffered."""


class MetricEntries(NamedTuple):
    """One entry for each metric that has samples in a window."""

    windows: Ints
    aggregate_ids: Ints
    offsets: Ints
    """The index of the metric among those of its aggregate."""
    values: Floats


class ClosedWindows(NamedTuple):
    table: WindowTable
    partial_cells: Ints
    """Indices into `table.values` of the counts that downtime makes unreliable."""


class _Rows(NamedTuple):
    stream_ids: Ints
    windows: Ints


class _CountCells(NamedTuple):
    """One entry for each row of each count metric, sorted by aggregate and then by row."""

    aggregate_ids: Ints
    rows: Ints
    cells: Ints
    """Indices into the table's `values`."""


class TableBuilder:
    def __init__(
        self, catalog: SeriesCatalog, progress: SavedArray, step: float, max_empty_windows: int
    ) -> None:
        self._catalog, self._progress = catalog, progress
        self._step, self._max_empty_windows = step, max_empty_windows
        self._previous_counts = np.empty(0)
        """Each aggregate's count in its last closed window, or infinity if that is unknown."""

    def build_table(
        self,
        entries: MetricEntries,
        was_seen: Flags,
        end_window: int,
        downtimes: Sequence[Interval],
    ) -> ClosedWindows | None:
        """Close the windows before `end_window`, and advance the progress of their streams.

        `was_seen` says, by aggregate id, whether an earlier window had a sample.
        """
        metadata, progress = self._catalog.metadata, self._progress.rows
        stream_ids = metadata["stream_id"][entries.aggregate_ids]
        rows, entry_rows = _find_unique_rows(_Rows(stream_ids, entries.windows))
        count_ids = np.flatnonzero(metadata["has_count"])
        empty = self._list_empty_rows(rows, count_ids, end_window, downtimes)
        np.maximum.at(progress[:, LAST_NONEMPTY], *rows)
        if len(empty.windows):
            rows, indices = _find_unique_rows(_Rows(*np.concatenate((rows, empty), axis=1)))
            entry_rows = indices[entry_rows]
        if not len(rows.windows):
            return None
        np.maximum.at(progress[:, LAST_CLOSED], *rows)

        window_counts = np.bincount(rows.stream_ids, minlength=len(progress))
        present_ids = np.flatnonzero(window_counts)
        labels, metrics, metric_counts = self._catalog.describe_streams(present_ids)
        starts, learn = (
            rows.windows.astype(np.float64) * self._step,
            np.ones(len(rows.windows), np.bool_),
        )
        values = np.full(window_counts[present_ids] @ metric_counts, np.nan)
        table = WindowTable(
            labels, metrics, window_counts[present_ids], starts, learn, values, metric_counts
        )
        columns = metadata["first_column"][entries.aggregate_ids] + entries.offsets
        values[table.value_offsets[entry_rows] + columns] = entries.values
        if not len(count_ids):
            return ClosedWindows(table, np.empty(0, np.int64))

        count_streams = metadata["stream_id"][count_ids]
        lengths = window_counts[count_streams]
        first_rows = (np.cumsum(window_counts) - window_counts)[count_streams]
        ids, count_rows = np.repeat(count_ids, lengths), concatenate_ranges(first_rows, lengths)
        cells = table.value_offsets[count_rows] + metadata["last_column"][ids]
        # A count is missing before its first sample, and 0 in any later window without one.
        first_windows = np.where(was_seen, NEVER, end_window)
        np.minimum.at(first_windows, entries.aggregate_ids, entries.windows)
        has_started = rows.windows[count_rows] >= first_windows[ids]
        values[cells[has_started & np.isnan(values[cells])]] = 0.0
        counts = _CountCells(ids, count_rows, cells)
        return ClosedWindows(table, self._find_partial_cells(table, counts, downtimes))

    def reset_counts(self, aggregate_ids: Ints) -> None:
        """Discard the previous counts of evicted aggregates, whose ids will be reused."""
        self._previous_counts[aggregate_ids[aggregate_ids < len(self._previous_counts)]] = np.inf

    def _list_empty_rows(
        self, nonempty: _Rows, count_ids: Ints, end_window: int, downtimes: Sequence[Interval]
    ) -> _Rows:
        """Return the unclosed empty windows that follow a nonempty one, outside `downtimes`.

        Only a stream with a count has any.
        """
        if not len(count_ids):
            return _Rows(count_ids, count_ids)
        progress = self._progress.rows
        has_count = np.zeros(len(progress), np.bool_)
        has_count[self._catalog.metadata["stream_id"][count_ids]] = True
        selected, final_ids = has_count[nonempty.stream_ids], np.flatnonzero(has_count)
        # A run of empty windows ends at a nonempty one, or at `end_window`.
        stream_ids = np.concatenate((nonempty.stream_ids[selected], final_ids))
        ends = np.concatenate((nonempty.windows[selected], np.full(len(final_ids), end_window)))
        order = np.argsort(stream_ids, kind="stable")
        stream_ids, ends = stream_ids[order], ends[order]
        is_first = np.diff(stream_ids, prepend=-1) > 0
        predecessors = np.where(is_first, progress[stream_ids, LAST_NONEMPTY], np.roll(ends, 1))
        firsts = np.maximum(predecessors, progress[stream_ids, LAST_CLOSED]) + 1
        ends = np.minimum(ends, predecessors + 1 + self._max_empty_windows)
        lengths = np.where(predecessors == NEVER, 0, np.maximum(ends - firsts, 0))
        windows = concatenate_ranges(firsts, lengths)
        starts = windows.astype(np.float64) * self._step
        is_observed = ~self._find_overlaps(starts, _select_recent(downtimes, starts))
        return _Rows(np.repeat(stream_ids, lengths)[is_observed], windows[is_observed])

    def _find_partial_cells(
        self, table: WindowTable, counts: _CountCells, downtimes: Sequence[Interval]
    ) -> Ints:
        """Return the cells of the counts that `downtimes` make unreliable.

        A count over part of a window is kept only if it exceeds the previous window's. A count just
        after downtime is never kept, because it includes the senders' buffered data.
        """
        if missing_count := len(self._catalog.metadata) - len(self._previous_counts):
            self._previous_counts = np.append(self._previous_counts, np.full(missing_count, np.inf))
        downtimes = _select_recent(downtimes, table.starts)
        boundaries = [(time, time) for downtime in downtimes for time in downtime]
        resumptions = [(end, end + _RESUME_SECONDS) for start, end in downtimes if start < end]
        is_resuming = self._find_overlaps(table.starts, resumptions)
        is_affected = is_resuming | self._find_overlaps(table.starts, boundaries)
        ids, cells, values = counts.aggregate_ids, counts.cells, table.values
        indices = np.flatnonzero(is_affected[counts.rows])
        is_first = (indices == 0) | (ids[indices - 1] != ids[indices])
        previous = np.where(
            is_first, self._previous_counts[ids[indices]], values[cells[indices - 1]]
        )
        is_last = np.append(ids[1:] != ids[:-1], True)[: len(ids)]
        self._previous_counts[ids[is_last]] = values[cells[is_last]]
        return cells[
            indices[is_resuming[counts.rows[indices]] | ~(values[cells[indices]] > previous)]
        ]

    def _find_overlaps(self, starts: Floats, intervals: Sequence[Interval]) -> Flags:
        """Return a mask of the windows at `starts` that overlap any of `intervals`."""
        mask = np.zeros(len(starts), np.bool_)
        for start, end in intervals:
            mask |= (starts <= end) & (starts + self._step > start)
        return mask


def _find_unique_rows(rows: _Rows) -> tuple[_Rows, Ints]:
    """Return the sorted distinct rows, and the index of each of `rows` among them."""
    # Ranks keep the combined key from overflowing, however far apart the windows are.
    windows, ranks = np.unique(rows.windows, return_inverse=True)
    keys, indices = np.unique(rows.stream_ids * len(windows) + ranks, return_inverse=True)
    stream_ids, ranks = np.divmod(keys, max(len(windows), 1))
    return _Rows(stream_ids, windows[ranks]), indices


def _select_recent(downtimes: Sequence[Interval], starts: Floats) -> list[Interval]:
    """Return the downtimes that can affect the windows at `starts`. Most are older."""
    cutoff = float(starts.min(initial=np.inf)) - _RESUME_SECONDS
    return [downtime for downtime in downtimes if downtime[1] >= cutoff]
