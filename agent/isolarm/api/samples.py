"""Metric data types: series and their samples."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from isolarm.util.arrays import Floats, Ints

Labels = tuple[tuple[str, str], ...]
"""Pairs of name and value, sorted by name."""

Kind = Literal["gauge", "counter", "increase", "count", "timer", "histogram", "spread", "set"]
"""How a window aggregates the samples of a series.

gauge:     their mean.
counter:   the increase of a running total; a decrease is a counter reset.
increase:  their sum, and missing in a window without any.
count:     their sum, and 0 in a window without any.
timer:     `.count`, `.p50` and `.p99` of the observations.
histogram: the same, but `.count` is missing in a window without samples. Buckets add up to one.
spread:    `.p50` and `.p99` alone.
set:       the number of distinct values.
"""


class Series(NamedTuple):
    name: str
    labels: Labels = ()
    kind: Kind = "gauge"
    direction: Literal["both", "up", "down"] = "both"
    """The direction of change that is anomalous, unless the config overrides it."""
    min_change: float = 0.0
    """The minimum deviation from the expected range that can raise an alert."""
    limit: float | None = None
    """A fixed threshold: a window above it raises an alert regardless of the model."""
    bucket: tuple[float, float] | None = None
    """For a counter or increase that is a histogram bucket: its lower and upper bound."""


class Sample(NamedTuple):
    """One sample. High-volume plugins should use the columnar `Samples`."""

    name: str
    value: float
    labels: Mapping[str, str] = {}
    kind: Kind = "gauge"
    time: float | None = None
    """Unix seconds; by default, the time of arrival."""


@dataclass(slots=True)
class Samples:
    """Samples in columnar form, as arrays of equal length."""

    catalog: Sequence[Series]
    series: Ints
    """Each sample's index into `catalog`."""
    times: Floats
    """Unix seconds, or NaN for a sample without a time."""
    values: Floats
    """NaN and infinities are missing values."""
    weights: Floats | None = None
    """The number of observations that each sample represents; by default, one."""
    rows: int = 0
    """The number of table rows that were parsed. A table's row interval is its default step."""
    skipped: Mapping[str, int] = field(default_factory=dict)
    """Counts of input that produced no sample, by reason."""
    implied: Labels = ()
    """Labels detected after their series had started, and therefore omitted from those series."""

    def __len__(self) -> int:
        return len(self.values)

    @classmethod
    def from_values(cls, time: float, values: Mapping[Series, float]) -> "Samples":
        """Create one sample for each series in `values`, all at `time`."""
        array = np.array(list(values.values()), np.float64)
        return cls(list(values), np.arange(len(array)), np.full(len(array), time), array)

    @classmethod
    def of(cls, samples: Iterable[Sample]) -> "Samples":
        """Convert `samples` to columnar form."""
        catalog: dict[Series, int] = {}
        indices, times, values = [], [], []
        for sample in samples:
            labels = tuple(sorted((name, str(value)) for name, value in sample.labels.items()))
            series = Series(sample.name, labels, sample.kind)
            indices.append(catalog.setdefault(series, len(catalog)))
            times.append(np.nan if sample.time is None else sample.time)
            values.append(sample.value)
        series_indices = np.array(indices, np.int64)
        return cls(list(catalog), series_indices, np.array(times, float), np.array(values, float))
