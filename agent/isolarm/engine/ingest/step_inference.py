"""Buffers the rows of a table until their interval, which is the default step, can be inferred."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from isolarm.api import Floats, Ints, Samples, Series
from isolarm.state import Record, State
from isolarm.toolkit.samples import concatenate_samples

STEP_INFERENCE_ROWS = 32
DEFAULT_LOG_STEP, DEFAULT_METRIC_STEP = 60.0, 10.0

_ROUND_STEPS = np.array(
    [0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 20, 30]
    + [60 * minutes for minutes in (1, 2, 5, 10, 15, 20, 30)]
    + [3600 * hours for hours in (1, 2, 3, 4, 6, 8, 12, 24, 168)]
)
_CHUNK_SAMPLES = 1 << 16
_MAX_BUFFERED_TIMES = 4096


class _StoredSamples(NamedTuple):
    catalog: Sequence[Series]
    series: Ints
    times: Floats
    values: Floats
    weights: Floats | None


class RowBuffer:
    def __init__(self, state: State) -> None:
        self._record = Record(state, "buffered rows", list[_StoredSamples], [])
        self._parts = [("", Samples(*stored)) for stored in self._record.value]
        """Pairs of origin and samples."""

    def __bool__(self) -> bool:
        return bool(self._parts)

    def add(self, samples: Samples, origin: str) -> None:
        self._parts.append((origin, samples))
        self._record.save_lazily(self._dump)

    def get_times(self, *, final: bool = False) -> Floats:
        """Return the sorted distinct timestamps of the series with the most samples.

        Series need not share timestamps. If no series has two, return the timestamps of all rows,
        but only when the input is `final` or exceeds `_MAX_BUFFERED_TIMES`.
        """
        rows = self._merge_parts()
        series_times = _find_distinct(rows.times[rows.series == np.bincount(rows.series).argmax()])
        if len(series_times) > 1:
            return series_times
        all_times = _find_distinct(rows.times)
        return all_times if final or len(all_times) > _MAX_BUFFERED_TIMES else series_times

    def infer_step(self) -> float:
        """Return the median gap of the first timestamps, snapped to a nearby round step."""
        gaps = np.diff(self.get_times(final=True)[:STEP_INFERENCE_ROWS])
        if not len(gaps):
            return DEFAULT_METRIC_STEP
        # Ignore the tiny gaps between the rows that one scrape wrote.
        gap = float(np.median(gaps[gaps > np.quantile(gaps, 0.9, method="lower") / 100]))
        nearest = float(_ROUND_STEPS[np.abs(np.log(_ROUND_STEPS / gap)).argmin()])
        return nearest if gap < 1 or abs(nearest / gap - 1) < 0.1 else float(round(gap))

    def apply_late_labels(self, labels_by_origin: dict[str, dict[str, str]]) -> None:
        """Add each origin's last `Samples.implied`, and `labels_by_origin`, to all its rows."""
        implied = {origin: part.implied for origin, part in self._parts if part.implied}
        for index, (origin, part) in enumerate(self._parts):
            labels = dict(implied.get(origin, ())) | labels_by_origin.get(origin, {})
            self._parts[index] = origin, add_labels(part, labels)

    def drain(self) -> Iterator[tuple[Samples, float]]:
        """Remove and yield all rows in time order, in chunks, each with the fraction done."""
        rows, self._parts = self._merge_parts(), []
        self._record.save([])
        order = np.argsort(rows.times, kind="stable")
        for start in range(0, len(order), _CHUNK_SAMPLES):
            chunk = order[start : start + _CHUNK_SAMPLES]
            series, times, values = rows.series[chunk], rows.times[chunk], rows.values[chunk]
            weights = None if rows.weights is None else rows.weights[chunk]
            fraction = (start + len(chunk)) / len(order)
            yield Samples(rows.catalog, series, times, values, weights), fraction

    def _merge_parts(self) -> Samples:
        merged = concatenate_samples([part for _, part in self._parts])
        self._parts = [("", merged)]
        return merged

    def _dump(self) -> list[_StoredSamples]:
        parts = (part for _, part in self._parts)
        return [_StoredSamples(p.catalog, p.series, p.times, p.values, p.weights) for p in parts]


def add_labels(samples: Samples, labels: dict[str, str]) -> Samples:
    """Return `samples` with `labels` on every series. A series' own label takes precedence."""
    if not labels:
        return samples
    catalog = [
        series._replace(labels=tuple(sorted((labels | dict(series.labels)).items())))
        for series in samples.catalog
    ]
    return replace(samples, catalog=catalog)


def _find_distinct(times: Floats) -> Floats:
    return np.unique(times[np.r_[True, times[1:] != times[:-1]] & np.isfinite(times)])
