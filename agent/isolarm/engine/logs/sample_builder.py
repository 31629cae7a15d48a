"""Collect a batch's metric values into `Samples`. A cell is one window of one stream."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from isolarm.api import Floats, Ints, Labels, Samples, Series
from isolarm.engine.logs.record_groups import Bools, RecordGroups, factorize_keys

Numbers = Floats | Ints


class SampleBuilder:
    def __init__(self, streams: list[Labels], groups: RecordGroups, step: float) -> None:
        self._streams, self._groups, self._step = streams, groups, step
        first_window = groups.windows.min()
        group_keys = (groups.windows - first_window) * len(streams) + groups.streams
        keys, self._cell_by_group = factorize_keys(group_keys)
        self._cell_windows = keys // len(streams) + first_window
        self._cell_streams = keys % len(streams)
        self._metrics: list[Series] = []
        self._chunks: list[tuple[Ints, Ints, Floats, Floats]] = []

    def get_cell_keys(self, cells: Ints) -> list[tuple[Labels, int]]:
        """Return the stream labels and window number of each of `cells`."""
        streams = (self._streams[index] for index in self._cell_streams[cells].tolist())
        return list(zip(streams, self._cell_windows[cells].tolist(), strict=True))

    def get_record_cells(self, record_indices: Ints) -> Ints:
        return self._cell_by_group[self._groups.group_by_record[record_indices]]

    def count_records(self, selected: Bools | bool = True) -> Ints:
        """Return each cell's number of records in the `selected` groups."""
        return np.bincount(self._cell_by_group, self._groups.sizes * selected).astype(np.int64)

    def add_counts_by_key(
        self, selected: Bools, keys: Ints, make_series: Callable[[int], Series]
    ) -> None:
        """Count the records of the `selected` groups, in one metric for each distinct key."""
        if selected.any():
            unique_keys, codes = factorize_keys(keys[selected])
            pairs, bins = factorize_keys(self._cell_by_group[selected] * len(unique_keys) + codes)
            cells, codes = np.divmod(pairs, len(unique_keys))
            counts = np.bincount(bins, self._groups.sizes[selected])
            self.add_metrics(list(map(make_series, unique_keys.tolist())), codes, cells, counts)

    def add_class_counts(
        self, metrics: Mapping[int, Series], classes: NDArray[np.integer], zero_fill_from: int
    ) -> None:
        """Count records by level or status. Classes from `zero_fill_from` up also report 0."""
        if classes.any():
            classified_cells = np.flatnonzero(self.count_records(classes > 0))
            for code, metric in metrics.items():
                counts = self.count_records(classes == code)
                cells = classified_cells if code >= zero_fill_from else np.flatnonzero(counts)
                self.add_values(metric, cells, counts[cells])

    def add_counts(self, metric: Series, counts: Ints) -> None:
        """Add a metric that has a count for every cell."""
        self.add_values(metric, np.arange(len(counts)), counts)

    def add_values(
        self, metric: Series, cells: Ints, values: Numbers, weights: Ints | None = None
    ) -> None:
        self.add_metrics([metric], np.zeros(len(cells), np.int64), cells, values, weights)

    def add_metrics(
        self,
        metrics: Sequence[Series],
        codes: Ints,
        cells: Ints,
        values: Numbers,
        weights: Ints | None = None,
    ) -> None:
        """Add `values` to `cells`. `codes` holds each value's index into `metrics`."""
        float_weights = np.ones(len(cells)) if weights is None else weights.astype(np.float64)
        codes = codes + len(self._metrics)
        self._chunks.append((codes, cells, values.astype(np.float64), float_weights))
        self._metrics += metrics

    def build_samples(self, skipped: Mapping[str, int]) -> Samples:
        codes, cells, values, weights = map(np.concatenate, zip(*self._chunks, strict=True))
        keys, series = factorize_keys(codes * len(self._streams) + self._cell_streams[cells])
        catalog = [
            _add_labels(self._metrics[metric], self._streams[stream])
            for metric, stream in (divmod(key, len(self._streams)) for key in keys.tolist())
        ]
        starts = self._cell_windows * self._step
        # With a step such as 0.1, rounding can put a window's start in the previous window.
        too_early = np.floor(starts / self._step) < self._cell_windows
        starts[too_early] = np.nextafter(starts[too_early], np.inf)
        return Samples(catalog, series, starts[cells], values, weights, skipped=skipped)


def _add_labels(metric: Series, labels: Labels) -> Series:
    return Series(metric.name, labels, *metric[2:]) if labels else metric
