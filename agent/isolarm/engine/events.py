"""The data that passes between the engine's stages."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from isolarm.api import Alert, Cause, Chart, Floats, Ints, Labels, Series
from isolarm.util.arrays import Flags, compute_offsets, concatenate_ranges, group_indices
from isolarm.util.formatting import format_labeled_name


@dataclass(slots=True)
class WindowBatch:
    """Consecutive closed windows of one stream. Windows without any value are omitted."""

    labels: Labels
    metrics: tuple[Series, ...]
    """The columns, each a gauge, counter or count. The tuple is reused while they are unchanged.

    A metric is NaN before its first value, so it may be listed early or late, in any order.
    """
    starts: Floats
    """Unix seconds, increasing unless the source's clock was set back."""
    values: Floats
    """One row per window; NaN is a missing value."""
    learn: Flags
    """False for a window that must not enter the baseline, as during maintenance."""


@dataclass
class WindowTable:
    """The closed windows of many streams: a `WindowBatch` for each, end to end in flat arrays.

    Each stream occurs once, with at least one window. The `labels` and `metrics` lists are reused
    while the same streams close with the same columns, so consumers may cache by their identity.
    """

    labels: list[Labels]
    metrics: list[tuple[Series, ...]]
    window_counts: Ints
    """The number of windows of each stream."""
    starts: Floats
    """The start of each window."""
    learn: Flags
    values: Floats
    """The row of each window, with one value for each metric of its stream."""
    metric_counts: Ints
    """The length of each entry of `metrics`."""

    @classmethod
    def from_batches(cls, batches: Iterable[WindowBatch]) -> "WindowTable":
        batches = [batch for batch in batches if len(batch.starts)]
        return cls(
            [batch.labels for batch in batches],
            [batch.metrics for batch in batches],
            np.array([len(batch.starts) for batch in batches], np.int64),
            np.concatenate([np.empty(0), *(batch.starts for batch in batches)]),
            np.concatenate([np.empty(0, np.bool_), *(batch.learn for batch in batches)]),
            np.concatenate([np.empty(0), *(batch.values.ravel() for batch in batches)]),
            np.array([len(batch.metrics) for batch in batches], np.int64),
        )

    @cached_property
    def window_offsets(self) -> Ints:
        """The index of each stream's first window, followed by the number of windows."""
        return compute_offsets(self.window_counts)

    @cached_property
    def window_streams(self) -> Ints:
        """The index of each window's stream."""
        return np.repeat(np.arange(len(self.labels)), self.window_counts)

    @cached_property
    def value_offsets(self) -> Ints:
        """The index of each window's first value, followed by the number of values."""
        return compute_offsets(np.repeat(self.metric_counts, self.window_counts))

    def get_batch(self, stream: int) -> WindowBatch:
        """Return the windows of the stream at index `stream`, as views of this table's arrays."""
        first, end = self.window_offsets[stream : stream + 2]
        values = self.values[self.value_offsets[first] : self.value_offsets[end]]
        return WindowBatch(
            self.labels[stream],
            self.metrics[stream],
            self.starts[first:end],
            values.reshape(end - first, -1),
            self.learn[first:end],
        )

    def iter_batches(self) -> Iterator[WindowBatch]:
        return map(self.get_batch, range(len(self.labels)))

    def group_by_metrics(self) -> Iterator[tuple[tuple[Series, ...], Ints]]:
        """Yield each `metrics` tuple, with the indices of the streams that share that object."""
        for streams in group_indices(np.fromiter(map(id, self.metrics), np.int64)):
            yield self.metrics[streams[0]], streams

    def select_windows(self, windows: Ints) -> "WindowTable":
        """Return a copy with only the windows at the increasing indices `windows`."""
        window_streams = self.window_streams[windows]
        streams, window_counts = np.unique(window_streams, return_counts=True)
        cells = concatenate_ranges(self.value_offsets[windows], self.metric_counts[window_streams])
        indices = streams.tolist()
        return WindowTable(
            list(map(self.labels.__getitem__, indices)),
            list(map(self.metrics.__getitem__, indices)),
            window_counts,
            self.starts[windows],
            self.learn[windows],
            self.values[cells],
            self.metric_counts[streams],
        )


def resolve_alert(alert: Alert, resolution: str, end_time: float) -> Alert:
    """Return the alert that resolves the incident of `alert` at `end_time`."""
    ended_at = max(alert.started_at, datetime.fromtimestamp(int(end_time), UTC))
    return replace(
        alert, status="resolved", event="resolved", ended_at=ended_at, resolution=resolution
    )


stream_name = format_labeled_name


def sort_charts(charts: list[Chart], causes: list[Cause]) -> list[Chart]:
    """Return `charts` in the order of `causes`, which a log's explanation may have changed."""
    ranks = {cause.metric: rank for rank, cause in enumerate(causes)}
    return sorted(charts, key=lambda chart: ranks.get(chart.metric, len(ranks)))
