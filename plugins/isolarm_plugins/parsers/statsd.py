import functools
import math
import re
from collections import Counter
from typing import Any, NamedTuple

import msgspec
import numpy as np

from isolarm.api import Floats, Ints, Labels, Lines, Parser, ParserContext, Samples, Series
from isolarm.api.samples import Kind
from isolarm.toolkit.spans import Bytes, Flags, as_array, parse_numbers
from isolarm.util.arrays import Floats2D, Ints2D, Ints3D
from isolarm.util.formatting import format_labeled_name
from isolarm.util.jit import kernel_with
from isolarm.util.masking import to_stored_key
from isolarm_plugins.parsers import _metrics

MAX_GAUGES = 100_000
"""The number of gauge values kept for relative changes, with LRU eviction."""

_KINDS: dict[str, Kind] = {"c": "count", "m": "count", "g": "gauge", "s": "set"}
_KINDS |= {"ms": "timer", "h": "timer", "d": "timer"}
_LINE = re.compile(rb"[^\s:|]+:[^\s|]+\|(?:[cgshdm]|ms)(?:\|.*)?")
_NEWLINE, _COLON, _BAR, _PLUS, _MINUS, _SET, _UNDERSCORE = b"\n:|+-s_"
_NAME, _VALUE, _TAIL = range(3)
_ROLE, _WEIGHT, _TIME = range(3)
_COUNT, _GAUGE, _MEMBER, _TIMING = range(4)
_ROLES = {"count": _COUNT, "gauge": _GAUGE, "set": _MEMBER, "timer": _TIMING}


class _SeriesInfo(NamedTuple):
    """Everything in a line except its value."""

    series: Series
    role: int
    weight: float
    time: float


class _SavedGauge(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    name: str
    labels: Labels
    value: float


class StatsD(Parser):
    """StatsD, with DogStatsD's tags: `name:1.5|ms|@0.1|#tag:value`."""

    class Options(Parser.Options):
        gauge_changes: bool = True
        """Whether a sign makes a gauge's value a change. Turn it off to send negative values."""

    options: Options

    def __init__(self, options: Options, context: ParserContext) -> None:
        super().__init__(options, context)
        self._cache = _metrics.SeriesCache(_parse_series)
        self._gauges: dict[Series, float] = {}
        self._changed: set[Series] = set()
        """The gauges that have received relative changes. Only their values are saved."""
        self._has_restored = False

    @classmethod
    def sniff(cls, lines: Lines) -> float:
        return 0.95 * _metrics.measure_match_rate(_LINE, lines)

    def parse(self, lines: Lines) -> Samples:
        data, text = lines.data, as_array(lines.data)
        spans = np.empty((3, np.count_nonzero(text == _COLON), 2), np.int64)
        count, malformed, events = _split_lines(text, spans)
        names, value_spans, tails = spans[:, :count]
        skipped = Counter(malformed=malformed, event=events)
        rows, infos = self._cache.lookup(data, skipped, names, tails)

        # Lines that differ in their rate or in the order of their tags are one series.
        indices: dict[Series, int] = {}
        series = [indices.setdefault(info.series, len(indices)) for info in infos]
        catalog = list(indices)
        metadata = np.array([info[1:] for info in infos]).reshape(-1, 3)
        metadata[np.isnan(metadata[:, _TIME]), _TIME] = _metrics.get_arrival_time(lines)
        if self._has_restored:
            self._restore_secret_gauges(catalog)
        gauges = np.array([self._gauges.get(key, 0.0) for key in catalog])
        changed = np.zeros(len(catalog), np.bool_)
        values = parse_numbers(data, value_spans)
        times, weights = np.empty((2, count))
        inputs = text, value_spans, np.array(series, np.int64), metadata, self.options.gauge_changes
        count, malformed = _resolve_values(*inputs, gauges, changed, (rows, values, times, weights))
        skipped["malformed"] += malformed
        self._store_gauges(catalog, gauges, changed)
        return Samples(
            catalog, rows[:count], times[:count], values[:count], weights[:count], skipped=+skipped
        )

    def _store_gauges(self, catalog: list[Series], gauges: Floats, changed: Flags) -> None:
        for series, value in zip(catalog, gauges.tolist(), strict=True):
            if series.kind == "gauge":
                self._gauges.pop(series, None)
                self._gauges[series] = value
        self._changed.update(catalog[index] for index in np.flatnonzero(changed))
        if len(self._gauges) > MAX_GAUGES:
            self._gauges = dict(list(self._gauges.items())[-MAX_GAUGES * 3 // 4 :])
            self._changed &= self._gauges.keys()

    def save(self) -> list[_SavedGauge] | None:
        keys = ((_to_stored_series(series), self._gauges[series]) for series in self._changed)
        return [_SavedGauge(key.name, key.labels, level) for key, level in keys] or None

    def restore(self, saved: Any) -> None:
        for gauge in msgspec.convert(saved or [], list[_SavedGauge]):
            self._gauges[Series(gauge.name, gauge.labels)] = gauge.value
        self._changed.update(self._gauges)
        self._has_restored = bool(self._gauges)

    def _restore_secret_gauges(self, catalog: list[Series]) -> None:
        """Move each level that was restored under a digest to its series in `catalog`."""
        for series in catalog:
            is_new = series.kind == "gauge" and series not in self._gauges
            if is_new and (key := _to_stored_series(series)) in self._gauges:
                self._gauges[series] = self._gauges.pop(key)
                self._changed ^= {key, series}


@functools.lru_cache(MAX_GAUGES)
def _to_stored_series(series: Series) -> Series:
    """Return `series` or, if it has a secret, a series that is named by its digest."""
    text = format_labeled_name(series.name, series.labels)
    return series if (key := to_stored_key(text)) == text else Series(key)


def _parse_series(head: str, tail: str) -> _SeriesInfo:
    # Telegraf's senders write `name,tag=value`, and Graphite's `name;tag=value`.
    name, *inline = re.split("[,;]", head.strip()) if "=" in head else [head.strip()]
    tags = list(map(_metrics.split_tag, inline))
    code, *sections = tail.rstrip().split("|")
    rate, time = 1.0, math.nan
    for section in sections:
        if section.startswith("@"):
            rate = float(section[1:])
        elif section.startswith("T") and section[1:].isdigit():
            time = float(section[1:])
        elif section.startswith("#"):
            parts = (tag.partition(":") for tag in section[1:].split(",") if tag)
            tags += [(tag, value if colon else "true") for tag, colon, value in parts]
    if not name or code not in _KINDS or not 1e-9 <= rate <= 1:
        raise ValueError("the name is empty, the type is unknown, or the rate is not in (0, 1]")
    series = Series(name, _metrics.build_labels(tags), _KINDS[code])
    return _SeriesInfo(series, _ROLES[series.kind], 1 / rate, time)


@kernel_with(_nrt=False)
def _split_lines(data: Bytes, spans: Ints3D) -> tuple[int, int, int]:
    """Write a row for each value. Return the counts of rows, malformed lines and events."""
    count = malformed = events = start = 0
    while start < len(data):
        colon = start
        while data[colon] != _COLON and data[colon] != _BAR and data[colon] != _NEWLINE:
            colon += 1
        bar = colon
        while data[bar] != _BAR and data[bar] != _NEWLINE:
            bar += 1
        end = bar
        while data[end] != _NEWLINE:
            end += 1
        if data[start] == _UNDERSCORE and start + 3 < end and _is_event(data, start):
            events += 1
        elif colon == bar or bar == end:
            malformed += end > start
        else:
            # A set member may contain colons. In other types they separate values.
            is_set = data[bar + 1] == _SET
            value = colon + 1
            for pos in range(value, bar + 1):
                if pos == bar or (data[pos] == _COLON and not is_set):
                    spans[_NAME, count, 0], spans[_NAME, count, 1] = start, colon
                    spans[_VALUE, count, 0], spans[_VALUE, count, 1] = value, pos
                    spans[_TAIL, count, 0], spans[_TAIL, count, 1] = bar + 1, end
                    count += 1
                    value = pos + 1
        start = end + 1
    return count, malformed, events


@kernel_with(_nrt=False)
def _is_event(data: Bytes, pos: int) -> bool:
    """Return whether a DogStatsD event (`_e{`) or service check (`_sc|`) starts at `pos`."""
    if data[pos + 1] == ord("e"):
        return bool(data[pos + 2] == ord("{"))
    return bool(data[pos + 1] == ord("s") and data[pos + 2] == ord("c") and data[pos + 3] == _BAR)


@kernel_with(_nrt=False)
def _resolve_values(
    data: Bytes,
    value_spans: Ints2D,
    series: Ints,
    metadata: Floats2D,
    gauge_changes: bool,
    gauges: Floats,
    changed: Flags,
    columns: tuple[Ints, Floats, Floats, Floats],
) -> tuple[int, int]:
    """Compute samples in place, moving valid rows first. Return (valid, malformed) counts."""
    rows, values, times, weights = columns
    count = malformed = 0
    for row in range(len(rows)):
        info = rows[row]
        if info < 0:
            continue
        role, weight, value = metadata[info, _ROLE], metadata[info, _WEIGHT], values[row]
        first = data[value_spans[row, 0]]
        if role == _MEMBER:
            code = np.uint64(0xCBF29CE484222325)
            for pos in range(value_spans[row, 0], value_spans[row, 1]):
                code = (code ^ np.uint64(data[pos])) * np.uint64(0x100000001B3)
            value = np.float64(code * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(11))
        elif role == _COUNT:
            value *= weight
        elif role == _GAUGE and gauge_changes and (first == _PLUS) | (first == _MINUS):
            value += gauges[series[info]]
            changed[series[info]] = True
            # Clients set a negative value by sending 0 and then a change. Drop that 0.
            if first == _MINUS and count and rows[count - 1] == series[info]:
                count -= values[count - 1] == 0
        if not math.isfinite(value):
            malformed += 1
            continue
        gauges[series[info]] = value
        rows[count], values[count], times[count] = series[info], value, metadata[info, _TIME]
        weights[count] = weight if role == _TIMING else 1.0
        count += 1
    return count, malformed
