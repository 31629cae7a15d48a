"""Converts each kind of series to accumulator cells, and closed cells to metric values."""

from typing import get_args

import numpy as np
from numpy.typing import NDArray

from isolarm.api import Floats, Ints
from isolarm.api.samples import Kind
from isolarm.engine.windowing.accumulators import AGGREGATE, BUCKET, TOTAL, WEIGHT, WINDOW
from isolarm.util.arrays import Floats2D
from isolarm.util.jit import kernel_with

KINDS: tuple[Kind, ...] = get_args(Kind)
GAUGE, COUNTER, INCREASE, COUNT, TIMER, HISTOGRAM, SPREAD, SET = range(len(KINDS))

METRICS_BY_KIND: dict[Kind, tuple[tuple[str, Kind], ...]] = {
    "gauge": (("", "gauge"),),
    "counter": (("", "counter"),),
    "increase": (("", "counter"),),
    "count": (("", "count"),),
    "timer": ((".p50", "gauge"), (".p99", "gauge"), (".count", "count")),
    "histogram": ((".p50", "gauge"), (".p99", "gauge"), (".count", "counter")),
    "spread": ((".p50", "gauge"), (".p99", "gauge")),
    "set": (("", "count"),),
}
"""The name suffix and the kind of each metric that a kind of series yields."""

VALUE, TIME, INTERVAL = range(3)
"""The columns of a counter's baseline: its last total, that sample's time, and the last gap."""

_SET_HASH_BITS = 18
_MANTISSA_BITS_DROPPED = 45  # Leaves 128 buckets between consecutive powers of two.
_POINTS_IN_BUCKET = (np.arange(8) + 0.5) / 8
_UNKNOWN_VALUE = -(2.0**900)
"""Represents the observations in a bucket with no finite bound. It is finite, so they count."""


@kernel_with(_nrt=False)
def to_increases(
    series_ids: Ints, times: Floats, values: Floats, baselines: Floats2D, step: float
) -> None:
    """Replace the counter totals in `values` with increases, or NaN where one is unknown."""
    for row in range(len(series_ids)):
        baseline, total = baselines[series_ids[row]], values[row]
        elapsed = times[row] - baseline[TIME]
        if elapsed < 0:
            values[row] = np.nan
            continue
        # An increase across missed samples cannot be attributed to this window.
        has_gap = elapsed > 2.5 * baseline[INTERVAL] and elapsed > 1.5 * step
        increase = total if total < baseline[VALUE] else total - baseline[VALUE]
        values[row] = np.nan if has_gap else increase
        baseline[VALUE], baseline[TIME] = total, times[row]
        if elapsed > 0:
            baseline[INTERVAL] = elapsed


def interpolate_buckets(bounds: Floats, counts: Floats) -> tuple[Floats, Floats]:
    """Return evenly spaced values, and their weights, with one row per histogram bucket."""
    bounds = np.where(np.isinf(bounds).all(axis=1, keepdims=True), _UNKNOWN_VALUE, bounds)
    low, high = bounds[:, :1], bounds[:, 1:]
    low = np.where(np.isinf(low), np.minimum(high, 0), low)
    high = np.where(np.isinf(high), low, high)
    # Empty buckets share the cell of value 0, which only records that the histogram was sampled.
    values = np.where(counts[:, None] > 0, low + (high - low) * _POINTS_IN_BUCKET, 0.0)
    return values, np.broadcast_to(counts[:, None] / len(_POINTS_IN_BUCKET), values.shape)


def compute_buckets(kinds: NDArray[np.int8], values: Floats) -> Ints | int:
    """Return the bucket of each value: ordered and under 1% wide for timers, a hash for sets.

    The other kinds have the single bucket 0.
    """
    if kinds.max(initial=0) < TIMER:
        return 0
    bits = values.view(np.int64)
    ordered = (bits ^ ((bits >> 63) & np.iinfo(np.int64).max)) >> _MANTISSA_BITS_DROPPED
    buckets = np.where(kinds >= TIMER, ordered, 0)
    set_rows = np.flatnonzero(kinds == SET)
    hashes = bits[set_rows].view(np.uint64)
    for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        hashes = (hashes ^ (hashes >> 33)) * np.uint64(multiplier)
    buckets[set_rows] = hashes >> (64 - _SET_HASH_BITS)
    return buckets


def summarize_cells(
    keys: Ints, sums: Floats, kind_by_id: NDArray[np.int8]
) -> tuple[Ints, Ints, Ints, Floats]:
    """Return the window, aggregate id, index into `METRICS_BY_KIND` and value of each metric."""
    kinds = kind_by_id[keys[:, AGGREGATE]]
    is_scalar = kinds < TIMER
    values = sums[:, TOTAL] / np.where(kinds == GAUGE, sums[:, WEIGHT], 1.0)
    if is_scalar.all():
        return keys[:, WINDOW], keys[:, AGGREGATE], np.zeros(len(keys), np.int64), values

    # A group is the buckets of one aggregate in one window.
    rows = np.flatnonzero(~is_scalar)
    rows = rows[np.lexsort([_narrow_keys(keys[rows, key]) for key in (BUCKET, AGGREGATE, WINDOW)])]
    group_keys = keys[rows, :BUCKET]
    edges = np.flatnonzero(np.r_[True, (group_keys[1:] != group_keys[:-1]).any(axis=1), True])
    first_rows = rows[edges[:-1]]
    results = np.empty((len(first_rows), 3))
    _compute_quantiles(sums[rows], edges, results)
    results[results < _UNKNOWN_VALUE / 2] = np.nan
    # Linear counting corrects the cardinality of a set for hash collisions.
    is_set, slot_count = kinds[first_rows] == SET, 1 << _SET_HASH_BITS
    filled_counts = np.minimum(np.diff(edges)[is_set], slot_count - 1)
    results[is_set, 0] = np.round(-slot_count * np.log1p(-filled_counts / slot_count))
    metric_counts = np.array([len(METRICS_BY_KIND[kind]) for kind in KINDS])[kinds[first_rows]]
    groups, metric_indices = np.nonzero(np.arange(3) < metric_counts[:, None])
    scalar_rows = np.flatnonzero(is_scalar)
    output_rows = np.r_[scalar_rows, first_rows[groups]]
    values = np.r_[values[scalar_rows], results[groups, metric_indices]]
    metric_indices = np.r_[np.zeros_like(scalar_rows), metric_indices]
    return keys[output_rows, WINDOW], keys[output_rows, AGGREGATE], metric_indices, values


def _narrow_keys(keys: Ints) -> NDArray[np.unsignedinteger]:
    """Shift `keys` into the smallest type. Up to 16 bits, numpy sorts them with a radix sort."""
    offsets = keys - keys.min()
    return np.asarray(offsets, np.min_scalar_type(offsets.max()))


@kernel_with(_nrt=False)
def _compute_quantiles(sums: Floats2D, edges: Ints, results: Floats2D) -> None:
    """Write each group's nearest-rank median, 99th percentile and count to a row of `results`."""
    for group in range(len(results)):
        start, end = edges[group], edges[group + 1]
        count = 0.0
        for cell in range(start, end):
            count += sums[cell, WEIGHT]
        results[group, 2] = count
        cell, cumulative_weight = start, sums[start, WEIGHT]
        for column, quantile in enumerate((0.5, 0.99)):
            while cumulative_weight < quantile * count and cell + 1 < end:
                cell += 1
                cumulative_weight += sums[cell, WEIGHT]
            results[group, column] = sums[cell, TOTAL] / sums[cell, WEIGHT]
