"""Assigns each series of a source an id, a stream and columns in that stream.

An aggregate is a series that has accumulators of its own. Every series is one, except a histogram
bucket, which feeds the aggregate of its histogram. An aggregate yields one to three metrics.
"""

import functools
import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import count
from typing import NamedTuple

import numpy as np

from isolarm.api import Ints, Labels, Series
from isolarm.engine.settings import SourceSettings
from isolarm.engine.windowing.statistics import KINDS, METRICS_BY_KIND
from isolarm.state import SavedDict, State
from isolarm.util.formatting import format_labeled_name

EXCLUDED, OVER_LIMIT = -1, -2
"""Pseudo-ids of a series that `include` or `exclude` filters out, or that exceeds `max_series`."""
MAX_STREAM_METRICS = 100
"""A stream with this many metrics is full, because refit cost is quadratic in the metric count."""
PART_LABEL = "isolarm_part"
"""The label that numbers the overflow streams of a full stream, starting at 2."""

EvictedMetrics = list[tuple[Labels, list[str] | None]]
"""For each stream, the names of its evicted metrics, or None if the entire stream was evicted."""

StreamDescriptions = tuple[list[Labels], list[tuple[Series, ...]], Ints]
"""The labels, metrics and metric count of each stream."""

_METADATA_DTYPE = np.dtype(
    [
        ("kind", np.int8),
        ("aggregate_id", np.int64),
        ("stream_id", np.int64),
        ("first_column", np.int64),
        ("bucket_bounds", np.float64, 2),
        ("is_aggregate", np.bool_),
        # Whether its last metric is a count, which is 0 in a window without samples.
        ("has_count", np.bool_),
        ("last_column", np.int64),
        # Whether it is the `lines` metric, which counts log records.
        ("counts_records", np.bool_),
    ],
    align=True,
)


class _Entry(NamedTuple):
    """A stored series, with its location."""

    series: Series
    aggregate_id: int
    stream_id: int
    metric_name: str
    part: int
    """The value of its stream's `PART_LABEL`, or 1."""


@dataclass(slots=True)
class StreamLayout:
    """The columns of one stream."""

    id: int
    labels: Labels
    metrics_by_aggregate: dict[int, tuple[Series, ...]] = field(default_factory=dict)
    metric_names: set[str] = field(default_factory=set)


class SeriesCatalog:
    """Maps each series to a small id, which indexes `metadata` and is reused after eviction."""

    def __init__(self, settings: SourceSettings, state: State) -> None:
        self._settings = settings
        self._ids: dict[Series, int] = {}
        """The id of each stored series, without its hints."""
        self._id_cache: dict[Series, int] = {}
        """Keyed by the input's own objects, which later lookups match by identity."""
        self._entries = SavedDict(state, int, _Entry)
        self._stale_stream_ids: set[int] = set()
        self.streams: dict[int, StreamLayout] = {}
        self.streams_by_labels: dict[Labels, StreamLayout] = {}
        self._labels_by_stream: list[Labels] = []
        self._metrics_by_stream: list[tuple[Series, ...]] = []
        self._described_ids: Ints | None = None
        self._description: StreamDescriptions = [], [], np.empty(0, np.int64)
        self.metadata = np.zeros(64, _METADATA_DTYPE)
        for series_id in sorted(self._entries):
            self._register(series_id)
        self._free_ids = sorted(set(range(max(self._entries, default=0))) - set(self._entries))
        self._update_layouts()

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def stream_id_limit(self) -> int:
        """A number above every stream id."""
        return len(self._labels_by_stream)

    def assign_ids(self, catalog: Sequence[Series], *, split_full_streams: bool) -> Ints:
        """Return the id of each series in `catalog`, or `EXCLUDED` or `OVER_LIMIT`.

        Without `split_full_streams`, a stream may grow past `MAX_STREAM_METRICS`.
        """
        series_ids = list(map(self._id_cache.get, catalog))
        if None in series_ids:
            for index in [index for index, id_ in enumerate(series_ids) if id_ is None]:
                series_ids[index] = self._assign_id(catalog[index], split_full_streams)
            self._update_layouts()
        return np.array(series_ids, np.int64)

    def describe_streams(self, stream_ids: Ints) -> StreamDescriptions:
        """Return the same objects until `stream_ids` or any stream's columns change."""
        if self._described_ids is None or not np.array_equal(stream_ids, self._described_ids):
            ids = stream_ids.tolist()
            metrics = list(map(self._metrics_by_stream.__getitem__, ids))
            metric_counts = np.fromiter(map(len, metrics), np.int64, len(ids))
            labels = list(map(self._labels_by_stream.__getitem__, ids))
            self._described_ids, self._description = stream_ids, (labels, metrics, metric_counts)
        return self._description

    def evict(self, aggregate_ids: Iterable[int]) -> EvictedMetrics:
        """Remove these aggregates, the buckets that feed them, and any stream left empty."""
        evicted_ids = set(aggregate_ids)
        names_by_stream: dict[int, list[str]] = {}
        for series_id, entry in list(self._entries.items()):
            if entry.aggregate_id in evicted_ids:
                stream = self.streams[entry.stream_id]
                names = [metric.name for metric in stream.metrics_by_aggregate.pop(series_id, ())]
                stream.metric_names.difference_update(names)
                names_by_stream.setdefault(stream.id, []).extend(names)
                del self._entries[series_id]
                self._ids.pop(_strip_hints(entry.series), None)
                self.metadata[series_id] = 0
                heapq.heappush(self._free_ids, series_id)
        self._id_cache = {key: id_ for key, id_ in self._id_cache.items() if id_ in self._entries}
        evicted: EvictedMetrics = []
        for stream_id, names in names_by_stream.items():
            stream = self.streams[stream_id]
            evicted.append((stream.labels, names if stream.metrics_by_aggregate else None))
            if stream.metrics_by_aggregate:
                self._stale_stream_ids.add(stream_id)
            else:
                del self.streams[stream_id], self.streams_by_labels[stream.labels]
        self._update_layouts()
        return evicted

    def _assign_id(self, series: Series, split_full_streams: bool) -> int:
        if series in self._id_cache:
            return self._id_cache[series]
        if not self._is_included(series.name):
            # The cache of excluded series is bounded, because `max_series` does not count them.
            if len(self._id_cache) < 10 * self._settings.max_series:
                self._id_cache[series] = EXCLUDED
            return EXCLUDED
        series_id = self._ids.get(_strip_hints(series))
        if series_id is None:
            series_id = self._add_series(series, split_full_streams)
        if series_id != OVER_LIMIT:
            self._id_cache[series] = series_id
        return series_id

    def _is_included(self, name: str) -> bool:
        include, exclude = self._settings.include or ("*",), self._settings.exclude
        is_included = any(fnmatchcase(name, pattern) for pattern in include)
        return is_included and not any(fnmatchcase(name, pattern) for pattern in exclude)

    def _add_series(self, series: Series, split_full_streams: bool) -> int:
        histogram_id = None
        if series.bucket is not None:
            histogram = series._replace(kind="histogram", bucket=None)
            histogram_id = self._assign_id(histogram, split_full_streams)
        if histogram_id == OVER_LIMIT or len(self) >= self._settings.max_series:
            return OVER_LIMIT
        series_id = heapq.heappop(self._free_ids) if self._free_ids else len(self)
        labels, name = self._split_labels(series)
        part = 1
        if histogram_id is not None:
            part = self._entries[histogram_id].part
        elif split_full_streams:
            part = next(part for part in count(1) if not self._is_full(_add_part(labels, part)))
        if stream := self.streams_by_labels.get(_add_part(labels, part)):
            stream_id, metrics = stream.id, METRICS_BY_KIND[series.kind]
            while any(name + suffix in stream.metric_names for suffix, _ in metrics):
                name += f".{series.kind}"
        else:
            # Few stream ids are free at any time, so the first candidate is almost always unused.
            candidates = range(len(self.streams), -1, -1)
            stream_id = next(id_ for id_ in candidates if id_ not in self.streams)
        aggregate_id = series_id if histogram_id is None else histogram_id
        self._entries[series_id] = _Entry(series, aggregate_id, stream_id, name, part)
        self._register(series_id)
        return series_id

    def _is_full(self, labels: Labels) -> bool:
        stream = self.streams_by_labels.get(labels)
        return stream is not None and len(stream.metric_names) >= MAX_STREAM_METRICS

    def _split_labels(self, series: Series) -> tuple[Labels, str]:
        """Return the stream labels and the metric name of `series`.

        Labels outside `by` go into the metric name, so that distinct series are never averaged.
        """
        by = self._settings.by
        if by is None:
            return series.labels, series.name
        stream_labels = tuple(pair for pair in series.labels if pair[0] in by)
        metric_labels = tuple(pair for pair in series.labels if pair[0] not in by)
        return stream_labels, format_labeled_name(series.name, metric_labels)

    def _register(self, series_id: int) -> None:
        """Add the entry `series_id` to `metadata`, `_ids` and its stream."""
        series, aggregate_id, stream_id, name, part = self._entries[series_id]
        if stream_id not in self.streams:
            labels = _add_part(self._split_labels(series)[0], part)
            self.streams[stream_id] = StreamLayout(stream_id, labels)
            self.streams_by_labels[labels] = self.streams[stream_id]
            added_count = stream_id + 1 - self.stream_id_limit
            self._labels_by_stream += [()] * added_count
            self._metrics_by_stream += [()] * added_count
            self._labels_by_stream[stream_id] = labels
        while series_id >= len(self.metadata):
            self.metadata = np.concatenate((self.metadata, np.zeros_like(self.metadata)))
        bounds = series.bucket or (np.nan, np.nan)
        is_aggregate = aggregate_id == series_id
        has_count = is_aggregate and METRICS_BY_KIND[series.kind][-1][1] == "count"
        counts_records = (name, series.kind) == ("lines", "count")
        location = KINDS.index(series.kind), aggregate_id, stream_id, 0, bounds
        self.metadata[series_id] = *location, is_aggregate, has_count, 0, counts_records
        self._ids[_strip_hints(series)] = series_id
        if is_aggregate:
            metrics = _list_metrics(series._replace(name=name, labels=()))
            self.streams[stream_id].metrics_by_aggregate[series_id] = metrics
            self.streams[stream_id].metric_names.update(metric.name for metric in metrics)
            self._stale_stream_ids.add(stream_id)

    def _update_layouts(self) -> None:
        """Recompute the column order of each stream whose aggregates have changed."""
        for stream in map(self.streams.__getitem__, self._stale_stream_ids):
            metrics: list[Series] = []
            for aggregate_id, aggregate_metrics in stream.metrics_by_aggregate.items():
                self.metadata["first_column"][aggregate_id] = len(metrics)
                metrics += aggregate_metrics
                self.metadata["last_column"][aggregate_id] = len(metrics) - 1
            self._metrics_by_stream[stream.id] = _intern_metrics(tuple(metrics))
            self._described_ids = None
        self._stale_stream_ids.clear()


@functools.lru_cache(maxsize=4096)
def _list_metrics(series: Series) -> tuple[Series, ...]:
    return tuple(
        Series(series.name + suffix, (), kind)
        if suffix == ".count"  # A timer's hints apply to its durations, not to its count.
        else series._replace(name=series.name + suffix, kind=kind)
        for suffix, kind in METRICS_BY_KIND[series.kind]
    )


@functools.lru_cache(maxsize=256)
def _intern_metrics(metrics: tuple[Series, ...]) -> tuple[Series, ...]:
    """Return one tuple for all streams that have these columns."""
    return metrics


def _add_part(labels: Labels, part: int) -> Labels:
    return labels if part == 1 else tuple(sorted((*labels, (PART_LABEL, str(part)))))


def _strip_hints(series: Series) -> Series:
    """Return `series` without `direction`, `min_change` and `limit`, which do not identify it."""
    stripped = Series(series.name, series.labels, series.kind, bucket=series.bucket)
    return series if stripped == series else stripped
