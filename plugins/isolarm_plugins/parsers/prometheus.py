import functools
import math
import re
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from isolarm.api import Floats, Labels, Lines, Parser, ParserContext, Samples, Series
from isolarm.toolkit.spans import Bytes, as_array, find_line_spans
from isolarm.util.arrays import Ints2D, Ints3D
from isolarm.util.jit import kernel_with
from isolarm.util.masking import MASK, mask_secrets
from isolarm_plugins.parsers import _metrics

MAX_FAMILIES = 50_000
MAX_HISTOGRAM_BYTES = 4 << 20
"""The maximum size of a partial histogram that is buffered until its other buckets arrive."""

_QUOTED = r'"((?:[^"\\\n]|\\.)*+)"'
_TYPE = re.compile(rb"# TYPE(?<![^\n]# TYPE)[ \t]+(?:%s|([^\s\"]++))[ \t]+(\w+)" % _QUOTED.encode())
_KEY = re.compile(r'([^\s{}",=]*+)\s*+(?:\{(.*)\})?')
_LABEL = re.compile(rf'\s*+(?:([^\s",=]++)|{_QUOTED})\s*+(?:=\s*+{_QUOTED}\s*+)?(?:,\s*+|$)')
_LINE = re.compile(
    rb"(?:[A-Za-z_:][\w:]*+|(?=\{__name__=))(?:\{.*\})? (?:[-+\d.eE]+|NaN|[+-]Inf)(?: [\d.]+)?"
)
_BUCKET = re.compile(rb'_bucket\b|\ble="')
_SPACE, _HASH, _QUOTE, _BACKSLASH, _OPEN, _CLOSE = b' #"\\{}'
_COMPOUND = {"histogram", "gaugehistogram", "summary", "counter", "info"}
_HISTOGRAM_SUM = "histogram sum"
"""The pseudo-type of the `_sum` series of a histogram that has no finite bound."""


class _SeriesInfo(NamedTuple):
    series: Series
    bound: float = math.nan
    """The upper bound, if the line is a histogram's bucket."""


class _State(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    types: dict[str, str]
    """The declared type of each metric family."""
    pending: bytes
    """The lines of a histogram that may be incomplete."""


class Prometheus(Parser):
    """The Prometheus text format, and OpenMetrics."""

    def __init__(
        self, options: Parser.Options, context: ParserContext, labels: Labels = ()
    ) -> None:
        """Add `labels` to every series. A conflicting label is renamed to `exported_NAME`."""
        super().__init__(options, context)
        self._labels = dict(labels)
        self._cache = _metrics.SeriesCache(self._parse_series)
        self._types: dict[str, str] = {}
        self._pending = Lines(b"")

    @classmethod
    def sniff(cls, lines: Lines) -> float:
        if _TYPE.search(lines.data, 0, 4096) and lines.data.startswith(b"#"):
            return 0.98
        has_labels = b'"} ' in lines.data[:4096]
        return 0.9 * _metrics.measure_match_rate(_LINE, lines) if has_labels else 0.0

    def parse(self, lines: Lines) -> Samples:
        data = self._pending.data + lines.data
        split = _find_trailing_buckets(data)
        self._pending = replace(lines, data=data[split:])
        return self.read(replace(lines, data=data[:split]))

    def flush(self) -> Samples | None:
        pending, self._pending = self._pending, Lines(b"")
        return self.read(pending) if pending.data else None

    def save(self) -> _State:
        """Buffered lines with a secret are omitted. They are totals, so the next ones catch up."""
        lines = self._pending.data.decode(errors="replace").split("\n")[:-1]
        pending = "".join(f"{line}\n" for line in lines if not _has_secret(line.rpartition("}")[0]))
        return _State(dict(self._types), pending.encode())

    def restore(self, saved: Any) -> None:
        state = msgspec.convert(saved, _State)
        self._types, self._pending.data = state.types, state.pending

    def read(self, lines: Lines) -> Samples:
        """Parse lines among which every histogram is complete."""
        self._read_types(lines.data)
        samples = self._read_samples(lines)
        # A histogram with only `le="+Inf"` has no quantiles, so its `_sum` is kept instead.
        sum_names = {f"{s.name}_sum" for s in samples.catalog if s.bucket == (-math.inf, math.inf)}
        if new_names := sum_names - self._types.keys():
            for name in new_names:
                self._set_type(name, _HISTOGRAM_SUM)
            return self._read_samples(lines)
        return samples

    def _read_samples(self, lines: Lines) -> Samples:
        data = lines.data
        spans = find_line_spans(data)
        words = np.empty((3, len(spans), 2), np.int64)
        count, malformed = _split_lines(as_array(data), spans, words)
        keys, value_spans, time_spans = words[:, :count]
        skipped = Counter(malformed=malformed)
        series, infos = self._cache.lookup(data, skipped, keys)
        values, valid = _metrics.read_values(data, value_spans)
        catalog = [info.series for info in infos]
        samples = _metrics.build_samples(lines, catalog, series, time_spans, values, valid, skipped)
        _split_buckets(samples, np.array([info.bound for info in infos]))
        return samples

    def _read_types(self, data: bytes) -> None:
        for quoted, bare, kind in _TYPE.findall(data):
            name = (quoted or bare)[: _metrics.MAX_SERIES_BYTES].decode(errors="replace")
            self._set_type(_unescape_text(name), kind[:20].decode())

    def _set_type(self, family: str, kind: str) -> None:
        if kind in ("untyped", "unknown") or self._types.get(family) == kind:
            return
        if len(self._types) >= MAX_FAMILIES:
            del self._types[next(iter(self._types))]
        self._types[family] = kind
        self._cache.clear()

    def _parse_series(self, key: str) -> _SeriesInfo:
        name, labels = _split_key(key)
        for label, value in self._labels.items():
            labels |= {f"exported_{label}": labels.get(label, ""), label: value}
        family, _, suffix = name.rpartition("_") if "_" in name[1:] else ("", "", "")
        if suffix == "bucket" and "le" in labels and not {name, family} & self._types.keys():
            self._set_type(family, "histogram")
        kind = self._types.get(family)
        # Some clients declare `_created` as a gauge of its own.
        if kind not in _COMPOUND or (name in self._types and suffix != "created"):
            kind = None
        declared_kind = self._types.get(name)

        if suffix == "created" and (kind or f"{family}_total" in self._types):
            raise _metrics.SkipSeries
        if "info" in (kind, declared_kind):
            raise _metrics.SkipSeries
        bound = math.nan
        counter = declared_kind == "counter" or (suffix == "total" and not declared_kind)
        if kind == "histogram" and suffix == "bucket":
            name, counter, bound = family, True, float(labels.pop("le", ""))
            if math.isnan(bound):
                raise ValueError("a bucket's le label is NaN")
        elif kind == "histogram" and suffix in ("count", "sum"):
            raise _metrics.SkipSeries
        elif declared_kind == _HISTOGRAM_SUM or (kind == "summary" and suffix in ("count", "sum")):
            name, counter = f"{family}.{suffix}", True
        elif declared_kind == "summary":
            name = f"{name}.p{float(labels.pop('quantile', '')) * 100:g}"
        pairs = _metrics.build_labels(labels.items())
        return _SeriesInfo(Series(name, pairs, "counter" if counter else "gauge"), bound)


def _split_key(key: str) -> tuple[str, dict[str, str]]:
    """Parse `name{label="value"}`, `{"name",label="value"}` or `{__name__="name"}`."""
    if not (parts := _KEY.fullmatch(key)):
        raise ValueError("expected a metric name with optional labels")
    name, text = parts[1], (parts[2] or "").strip()
    labels, pos = {}, 0
    while pos < len(text):
        if not (label := _LABEL.match(text, pos)):
            raise ValueError("invalid label syntax")
        bare, quoted, value = label.groups()
        if value is not None:
            labels[bare or _unescape_text(quoted)] = _unescape_text(value)
        elif name or quoted is None:
            raise ValueError("a label has no value")
        else:
            name = _unescape_text(quoted)
        pos = label.end()
    name = name or labels.pop("__name__", "")
    if not name:
        raise ValueError("the metric name is empty")
    return name, labels


@functools.lru_cache(1 << 16)
def _has_secret(key: str) -> bool:
    return mask_secrets(key).count(MASK) > key.count(MASK)


def _unescape_text(text: str) -> str:
    return re.sub(r'\\([\\"n])', lambda escape: escape[1].replace("n", "\n"), text)


def _find_trailing_buckets(data: bytes) -> int:
    """Return the offset of the trailing bucket lines, whose histogram may be incomplete."""
    split = len(data)
    while split and len(data) - split < MAX_HISTOGRAM_BYTES:
        start = data.rfind(b"\n", 0, split - 1) + 1
        line = data[start : split - 1]
        if line.startswith(b"# ") or (_LINE.fullmatch(line) and not _BUCKET.search(line)):
            return split
        split = start
    return len(data) if split else 0


def _split_buckets(samples: Samples, bounds: Floats) -> None:
    """Convert cumulative bucket counts, in place, to the count between adjacent bounds."""
    rows = np.flatnonzero(~np.isnan(bounds[samples.series]))
    if not len(rows):
        return
    # The nth occurrence of a bucket belongs to the nth scrape of its histogram.
    seen: Counter[int] = Counter()
    scrapes: dict[tuple[Series, int], list[tuple[float, int, float]]] = {}
    columns = (rows, samples.series[rows], samples.values[rows], bounds[samples.series[rows]])
    for row, index, total, bound in zip(*(column.tolist() for column in columns), strict=True):
        seen[index] += 1
        scrapes.setdefault((samples.catalog[index], seen[index]), []).append((bound, row, total))

    catalog = list(samples.catalog)
    indices: dict[Series, int] = {}
    for (histogram, _), buckets in scrapes.items():
        low, below = -math.inf, 0.0
        for high, row, total in sorted(buckets):
            series = Series(histogram.name, histogram.labels, "counter", bucket=(low, high))
            samples.series[row] = indices.setdefault(series, len(catalog) + len(indices))
            samples.values[row] = max(total - below, 0.0)
            low, below = high, max(below, total)
    catalog += indices
    used, samples.series = np.unique(samples.series, return_inverse=True)
    samples.catalog = [catalog[index] for index in used.tolist()]


@kernel_with(_nrt=False)
def _split_lines(data: Bytes, lines: Ints2D, words: Ints3D) -> tuple[int, int]:
    """Split samples into series, value and time. Return their count, and the malformed."""
    count = malformed = 0
    for line in range(len(lines)):
        pos, end = lines[line, 0], lines[line, 1]
        while pos < end and data[pos] <= _SPACE:
            pos += 1
        if pos == end or data[pos] == _HASH:
            continue
        words[0, count, 0] = pos
        while pos < end and data[pos] > _SPACE and data[pos] != _OPEN:
            pos += 1
        words[0, count, 1] = pos
        while pos < end and data[pos] <= _SPACE:
            pos += 1
        if data[pos] == _OPEN:
            quoted = False
            while pos < end and (quoted or data[pos] != _CLOSE):
                quoted ^= data[pos] == _QUOTE
                pos += 2 if data[pos] == _BACKSLASH else 1
            pos = words[0, count, 1] = min(pos + 1, end)
        for word in range(1, 3):
            while pos < end and data[pos] <= _SPACE:
                pos += 1
            words[word, count, 0] = pos
            while pos < end and data[pos] > _SPACE and data[pos] != _HASH:
                pos += 1
            words[word, count, 1] = pos
        while pos < end and data[pos] <= _SPACE:
            pos += 1
        if pos == end or data[pos] == _HASH:  # an exemplar may follow
            count += 1
        else:
            malformed += 1
    return count, malformed
