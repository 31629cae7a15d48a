"""Converts OpenTelemetry metrics to samples, and OpenTelemetry logs to records."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from isolarm.api import Level, Record, Records, Samples, Series
from isolarm.toolkit.textio import MAX_LINE_BYTES
from isolarm_plugins.parsers._metrics import MAX_SERIES_BYTES, SkipSeries, build_labels
from isolarm_plugins.sources.otlp.senders import IdleSeriesTracker, InstanceSlots, add_slot_label

MAX_CUMULATIVE_SERIES = 100_000
"""How many cumulative series are tracked for resets."""
MAX_RESOURCE_BYTES = 1024
"""The maximum size of the resource attributes that are copied to each log record."""

_DELTA, _CUMULATIVE = 1, 2
_FLAG_NO_RECORDED_VALUE = 1
_DEFAULT_UPTIME_NANOSECONDS = 300 * 10**9
"""Assumed for a sender that reports no start time."""
_MAX_SCALE = 2
"""Exponential buckets are merged to four per doubling, 19% wide, because each is a series."""
_LEVELS = (Level.DEBUG, Level.DEBUG, Level.INFO, Level.WARNING, Level.ERROR, Level.CRITICAL)
"""For each group of four severity numbers."""
_LEVEL_ALIASES = {"WARN": Level.WARNING, "FATAL": Level.CRITICAL, "TRACE": Level.DEBUG}
_LEVELS_BY_NAME = _LEVEL_ALIASES | dict(Level.__members__)

_Bounds = tuple[float, float]
_Value = tuple[Series, float]
_Sample = tuple[Series, int, float]


@dataclass(slots=True)
class _CumulativeState:
    """The state of a cumulative series since its last reset. Times are in nanoseconds."""

    start_time: int
    last_seen: int
    totals: Counter[_Bounds]
    """The accumulated increase of each exponential bucket, which a change of scale preserves."""
    counts: Counter[_Bounds] = field(default_factory=Counter)
    """The exponential buckets of the last point."""


class Translator:
    def __init__(self, ignored_patterns: Sequence[str]) -> None:
        self._ignored_patterns = ignored_patterns
        self._states: dict[Series, _CumulativeState] = {}
        self._tracking_since = time.time_ns()
        self._idle_series = IdleSeriesTracker()
        self.slots = InstanceSlots()

    def to_samples(self, resource_metrics: Iterable[Any]) -> Samples:
        catalog: dict[Series, int] = {}
        indices, times, values = [], [], []
        skipped: Counter[str] = Counter()
        for export in resource_metrics:
            for series, timestamp, value in self._convert_export(export, skipped):
                indices.append(catalog.setdefault(series, len(catalog)))
                times.append(timestamp / 1e9 or math.nan)
                values.append(value)
        columns = np.array(indices, np.int64), np.array(times, float), np.array(values, float)
        return Samples(list(catalog), *columns, skipped=skipped)

    def to_records(self, resource_logs: Iterable[Any]) -> Records:
        records: list[Record] = []
        for export in resource_logs:
            attributes = self._extract_identity(export.resource)
            while _measure_labels(attributes) > MAX_RESOURCE_BYTES:
                del attributes[max(attributes, key=lambda name: len(name) + len(attributes[name]))]
            for scope in export.scope_logs:
                records += (_convert_log_record(entry, attributes) for entry in scope.log_records)
        return Records.of(records)

    def _extract_identity(self, resource: Any) -> dict[str, str]:
        """Return the attributes of `resource` that match none of the ignored patterns."""
        return {
            name: value
            for name, value in itertools.islice(_flatten_attributes(resource.attributes), 256)
            if not any(fnmatchcase(name, pattern) for pattern in self._ignored_patterns)
        }

    def _convert_export(self, export: Any, skipped: Counter[str]) -> list[_Sample]:
        """Return one sender's samples as (series, time in nanoseconds, value)."""
        if not (points := list(_iter_points(export))):
            return []
        identity = self._extract_identity(export.resource)
        if _measure_labels(identity) > MAX_SERIES_BYTES:
            skipped["max_series_bytes"] += len(points)
            return []
        latest = max(point.time_unix_nano for *_, point in points)
        start_times = (point.start_time_unix_nano for *_, point in points)
        start_time = min(filter(None, start_times), default=latest - _DEFAULT_UPTIME_NANOSECONDS)
        identity = self.slots.normalize_attributes(identity, start_time / 1e9, latest / 1e9)
        samples = []
        for metric, kind, point in points:
            try:
                labels = identity | dict(_flatten_attributes(point.attributes))
                if len(metric.name) + _measure_labels(labels) > MAX_SERIES_BYTES:
                    raise SkipSeries("max_series_bytes")
                if not metric.name:
                    raise SkipSeries("malformed")
                gauge = Series(metric.name, build_labels(labels.items()))
                values = self._convert_point(gauge, kind, getattr(metric, kind), point)
                samples += [(series, point.time_unix_nano, value) for series, value in values]
            except SkipSeries as reason:
                skipped[str(reason)] += 1
        deltas = (series for series, _, _ in samples if series.kind == "increase")
        idle = self._idle_series.record_export(build_labels(identity.items()), deltas, latest / 1e9)
        return samples + [(series, latest, 0.0) for series in idle]

    def _convert_point(self, gauge: Series, kind: str, data: Any, point: Any) -> Iterator[_Value]:
        """Yield the values of `point`. `kind` names the OTLP metric type, and `data` holds it."""
        temporality = getattr(data, "aggregation_temporality", _CUMULATIVE)
        is_cumulative = temporality == _CUMULATIVE
        if kind == "gauge" or (kind == "sum" and is_cumulative and not data.is_monotonic):
            yield gauge, _get_number(point)
            return
        if temporality not in (_DELTA, _CUMULATIVE):
            raise SkipSeries("no_temporality")
        series = gauge._replace(kind="counter" if is_cumulative else "increase")
        if is_cumulative:
            series = self._separate_writers(series, point)
        if kind == "sum":
            values = [(series, _get_number(point))]
        elif kind == "summary":
            values = [(series._replace(name=f"{series.name}.count"), point.count)]
            for item in point.quantile_values:
                yield Series(f"{series.name}.p{item.quantile * 100:g}", series.labels), item.value
        elif kind == "exponential_histogram" and is_cumulative:
            yield from self._accumulate_buckets(series, point)
            return
        else:
            buckets = _get_buckets(point) if kind == "histogram" else _merge_buckets(point)
            values = [(series._replace(bucket=bounds), count) for bounds, count in buckets.items()]
            if list(buckets) == [(-math.inf, math.inf)] and point.HasField("sum"):
                values.append((series._replace(name=f"{series.name}.sum"), point.sum))
        # A decrease marks a counter reset, so a zero makes the whole new total an increase.
        if is_cumulative and self._update_state(series, point):
            yield from ((counter, 0.0) for counter, _ in values)
        yield from values

    def _separate_writers(self, series: Series, point: Any) -> Series:
        """Label `series` with a slot if senders with different start times both write to it."""
        start_time, state = point.start_time_unix_nano, self._states.get(series)
        key = repr((series.name, series.labels))  # stored, so part of the state format
        if not self.slots.has_service(key):
            if not state or start_time >= state.start_time:
                return series
            first_start = state.start_time
            self.slots.assign_slot(key, str(first_start), first_start / 1e9, state.last_seen / 1e9)
        now = point.time_unix_nano / 1e9
        if (slot := self.slots.assign_slot(key, str(start_time), start_time / 1e9, now)) == 1:
            return series
        labels = add_slot_label(dict(series.labels), slot)
        return series._replace(labels=build_labels(labels.items()))

    def _update_state(self, series: Series, point: Any) -> bool:
        """Record `point`, and return whether `series` has been reset since its previous point."""
        start_time, state = point.start_time_unix_nano, self._states.get(series)
        if state and start_time == state.start_time:
            state.last_seen = point.time_unix_nano
            return False
        if not state and len(self._states) >= MAX_CUMULATIVE_SERIES:
            self._states.clear()
            self._tracking_since = time.time_ns()
        totals = state.totals if state else Counter()
        self._states[series] = _CumulativeState(start_time, point.time_unix_nano, totals)
        previous_start = state.start_time if state else self._tracking_since
        # In OTLP, a start time equal to the point's time means that the true start is unknown.
        return bool(previous_start < start_time < point.time_unix_nano)

    def _accumulate_buckets(self, series: Series, point: Any) -> Iterator[_Value]:
        """Yield a counter for each bucket of a cumulative exponential histogram."""
        counts = _merge_buckets(point)
        is_reset, state = self._update_state(series, point), self._states[series]
        if not state.counts and not is_reset:
            state.counts = counts
        previous: Counter[_Bounds] = Counter()
        if counts.total() >= state.counts.total():
            # The scale only decreases, so each previous bucket lies within one current bucket.
            for old, count in state.counts.items():
                enclosing = (new for new in counts if new[0] <= old[0] < old[1] <= new[1])
                previous[old if old in counts else next(enclosing, old)] += count
        state.counts = counts
        for bounds, count in counts.items():
            if bounds not in state.totals:
                yield series._replace(bucket=bounds), 0.0
            state.totals[bounds] += max(count - previous[bounds], 0)
            yield series._replace(bucket=bounds), state.totals[bounds]


def _iter_points(export: Any) -> Iterator[tuple[Any, str, Any]]:
    """Yield (metric, the name of its type, point) for each point that has a value."""
    for metric in (metric for scope in export.scope_metrics for metric in scope.metrics):
        if kind := metric.WhichOneof("data"):
            for point in getattr(metric, kind).data_points:
                if not point.flags & _FLAG_NO_RECORDED_VALUE:
                    yield metric, kind, point


def _get_number(point: Any) -> float:
    if not (field_name := point.WhichOneof("value")):
        raise SkipSeries("malformed")
    return float(getattr(point, field_name))


def _get_buckets(point: Any) -> dict[_Bounds, int]:
    """Return the counts of a histogram with explicit bounds."""
    bounds = list(itertools.pairwise([-math.inf, *point.explicit_bounds, math.inf]))
    if len(point.bucket_counts) <= 1 and not point.explicit_bounds:
        return {bounds[0]: point.count}
    if len(bounds) != len(point.bucket_counts) or not all(low < high for low, high in bounds):
        raise SkipSeries("malformed")
    return dict(zip(bounds, point.bucket_counts, strict=True))


def _merge_buckets(point: Any) -> Counter[_Bounds]:
    """Return the counts of an exponential histogram, at a scale of at most `_MAX_SCALE`."""
    if not -10 <= point.scale <= 20:
        raise SkipSeries("malformed")
    scale = min(point.scale, _MAX_SCALE)
    counts = Counter({(0.0, 0.0): point.zero_count})
    for sign, buckets in ((1, point.positive), (-1, point.negative)):
        for index, count in enumerate(buckets.bucket_counts, buckets.offset):
            merged_index = index >> (point.scale - scale)
            exponents = (min((merged_index + edge) * 2.0**-scale, 1023) for edge in (0, 1))
            low, high = sorted(sign * 2.0**exponent for exponent in exponents)
            if count:
                counts[low, high] += count
    return counts


def _convert_log_record(entry: Any, resource_attributes: dict[str, str]) -> Record:
    fields = resource_attributes | dict(_flatten_attributes(entry.attributes))
    if entry.body.HasField("kvlist_value"):
        body = dict(_flatten_attributes(entry.body.kvlist_value.values))
        message = body.pop("message", "") or body.pop("msg", "")
        fields |= body
    else:
        message = _format_value(entry.body)
    if 1 <= entry.severity_number <= 4 * len(_LEVELS):
        level = _LEVELS[(entry.severity_number - 1) // 4]
    else:
        level = _LEVELS_BY_NAME.get(entry.severity_text.upper(), Level.UNKNOWN)
    timestamp = entry.time_unix_nano or entry.observed_time_unix_nano
    message = message or getattr(entry, "event_name", "")
    return Record(message[:MAX_LINE_BYTES], timestamp / 1e9 or None, level, fields)


def _flatten_attributes(pairs: Iterable[Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield (name, text) pairs, with dotted names for nested attributes."""
    for pair in pairs:
        if pair.value.HasField("kvlist_value"):
            children = pair.value.kvlist_value.values
            yield from _flatten_attributes(children, f"{prefix}{pair.key}."[:256])
        elif pair.key:
            yield prefix + pair.key, _format_value(pair.value)


def _format_value(value: Any) -> str:
    match field_name := value.WhichOneof("value"):
        case None:
            return ""
        case "bool_value":
            return str(value.bool_value).lower()
        case "bytes_value":
            return str(value.bytes_value.decode(errors="replace"))
        case "array_value":
            return ",".join(map(_format_value, value.array_value.values))
        case "kvlist_value":
            return " ".join(map("=".join, _flatten_attributes(value.kvlist_value.values)))
    return str(getattr(value, field_name))


def _measure_labels(labels: dict[str, str]) -> int:
    """Return the length of `labels` when written as `name="value",`."""
    return sum(len(name) + len(value) + 4 for name, value in labels.items())
