"""Code shared by the metric parsers, including a cache that parses each series once."""

import re
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from types import NoneType
from typing import Any, Generic, TypeVar

import numpy as np

from isolarm.api import Floats, Ints, Labels, Lines, Parser, ParserContext, Samples, Series
from isolarm.toolkit.spans import Flags, factorize_spans, parse_numbers

MAX_SERIES_BYTES = 4096
"""The maximum length of a series' name and labels."""
MAX_CACHED_BYTES = 32 << 20
"""Enough for 100,000 series of 230 bytes each. With more, series are parsed repeatedly."""
_IGNORED = "ignored"
"""The cache entry of a series that is skipped without being counted."""
_ENTRY_BYTES = 100
_SNIFFED_BYTES = 16384
_NOT_A_NUMBER = re.compile(rb"[+-]?(?:nan|inf(?:inity)?)", re.IGNORECASE)
_KNOWN_COUNTERS = re.compile(
    r"(?:^|\.)(?:net\.(?:(?:bytes|packets)_(?:sent|recv)|(?:err|drop)_(?:in|out))"
    r"|diskio\.(?:(?:merged_)?(?:reads|writes)|(?:read|write)_(?:bytes|time)|(?:weighted_)?io_time)"
    r"|kernel\.(?:context_switches|interrupts|processes_forked|disk_pages_(?:in|out))"
    r"|swap\.(?:in|out)|system\.uptime|cpu\.time_\w+|nginx\.(?:accepts|handled|requests)"
    r"|docker_container_net\.[rt]x_\w+|prometheus\.\w+_total|\w+_total\.counter)$"
)
"""The counters of Telegraf's common inputs. A `_total` suffix alone is as often a size."""

Entry = TypeVar("Entry")


class SkipSeries(Exception):
    """Raised for a series that gives no samples. An argument is counted as the drop reason."""


class SeriesCache(Generic[Entry]):
    """Maps the texts that name a series to their parsed form. It is cleared when full."""

    def __init__(self, describe: Callable[..., Entry]) -> None:
        """`describe` takes one text for each column, and raises SkipSeries or ValueError."""
        self._describe = describe
        self._entries: dict[tuple[bytes, ...], Entry | str] = {}
        self._size = 0

    def clear(self) -> None:
        self._entries.clear()
        self._size = 0

    def lookup(
        self, data: bytes, skipped: Counter[str], *columns: Ints
    ) -> tuple[Ints, list[Entry]]:
        """Return each row's index into the distinct entries, and those entries.

        Rejected rows get the index -1, and are counted in `skipped`.
        """
        codes, examples = _factorize_rows(data, columns)
        keys = list(zip(*(_slice_texts(data, column[examples]) for column in columns), strict=True))
        results: list[Any] = list(map(self._entries.get, keys))
        types = set(map(type, results))
        if NoneType in types:
            pairs = zip(results, keys, strict=True)
            results = [entry or self._add_entry(key) for entry, key in pairs]
            types = set(map(type, results))
        if str not in types:
            return codes, results
        entries = [entry for entry in results if not isinstance(entry, str)]
        for entry, rows in zip(results, np.bincount(codes).tolist(), strict=True):
            if isinstance(entry, str) and entry != _IGNORED:
                skipped[entry] += rows
        usable = np.array([not isinstance(entry, str) for entry in results])
        return np.where(usable, usable.cumsum() - 1, -1)[codes], entries

    def _add_entry(self, key: tuple[bytes, ...]) -> Entry | str:
        size = sum(map(len, key))
        if size > MAX_SERIES_BYTES:
            return "max_series_bytes"
        entry: Entry | str
        try:
            entry = self._describe(*(text.decode(errors="replace") for text in key))
        except SkipSeries as skip:
            entry = str(skip) or _IGNORED
        except ValueError:
            entry = "malformed"
        if self._size > MAX_CACHED_BYTES:
            self.clear()
        self._size += size + _ENTRY_BYTES
        self._entries[key] = entry
        return entry


class UntypedParser(Parser):
    """The base of formats that do not declare which metrics are counters."""

    class Options(Parser.Options):
        counters: list[str] = []
        """Patterns, such as `*.requests`, for running totals other than Telegraf's usual ones."""

    options: Options

    def __init__(self, options: Options, context: ParserContext) -> None:
        super().__init__(options, context)
        self.cache = SeriesCache(self._build_series)

    @abstractmethod
    def describe(self, *texts: str) -> tuple[str, Labels]:
        """Return the name and labels of a series. Raise ValueError if `texts` are malformed."""

    def _build_series(self, *texts: str) -> Series:
        name, labels = self.describe(*texts)
        is_listed = any(fnmatchcase(name, pattern) for pattern in self.options.counters)
        is_counter = is_listed or _KNOWN_COUNTERS.search(name)
        return Series(name, labels, "counter" if is_counter else "gauge")


def _slice_texts(data: bytes, spans: Ints) -> Iterator[bytes]:
    """Return the text of each span, truncated to one byte over `MAX_SERIES_BYTES`."""
    ends = np.minimum(spans[:, 1], spans[:, 0] + MAX_SERIES_BYTES + 1)
    return map(data.__getitem__, map(slice, spans[:, 0].tolist(), ends.tolist()))


def _factorize_rows(data: bytes, columns: tuple[Ints, ...]) -> tuple[Ints, Ints]:
    """Return a code for each row by its texts in `columns`, and one row of each code."""
    codes, uniques = factorize_spans(data, columns[0])
    for column in columns[1:]:
        other_codes, other_uniques = factorize_spans(data, column)
        pairs = codes * len(other_uniques) + other_codes
        starts = np.arange(0, pairs.nbytes, pairs.itemsize)
        spans = np.stack([starts, starts + pairs.itemsize], 1)
        codes, uniques = factorize_spans(pairs.tobytes(), spans)
    examples = np.empty(len(uniques), np.int64)
    examples[codes] = np.arange(len(codes))
    return codes, examples


def build_labels(pairs: Iterable[tuple[str, str]]) -> Labels:
    """Sort `pairs`, dropping empty values and joining the values of a repeated name."""
    values = defaultdict(set)
    for name, value in pairs:
        if not name:
            raise ValueError("a label has no name")
        if value:
            values[name].add(value)
    return tuple((name, ",".join(sorted(values[name]))) for name in sorted(values))


def split_tag(tag: str) -> tuple[str, str]:
    name, value = tag.split("=", 1)
    return name, value


def read_values(data: bytes, spans: Ints) -> tuple[Floats, Flags]:
    """Return the values and a validity mask. `NaN` and `Inf` are valid missing values."""
    values = parse_numbers(data, spans)
    valid = ~np.isnan(values)
    for row in np.flatnonzero(~valid).tolist():
        valid[row] = bool(_NOT_A_NUMBER.fullmatch(data, *spans[row]))
    return values, valid


def get_arrival_time(lines: Lines) -> float:
    """Return the time for samples without one, which never inherit a previous sample's."""
    return np.nan if lines.written is None else lines.written


def build_samples(
    lines: Lines,
    catalog: list[Series],
    series: Ints,
    time_spans: Ints,
    values: Floats,
    valid: Flags,
    skipped: Counter[str],
) -> Samples:
    """Return the rows that have a series, a `valid` value and a valid time; count the malformed.

    An empty time span, or -1, is the arrival time. The unit of a timestamp is inferred from its
    magnitude, which is unambiguous for any time after 1973.
    """
    stamps = parse_numbers(lines.data, time_spans)
    units = np.array([1, 1e3, 1e6, 1e9])[np.searchsorted([1e11, 1e14, 1e17], stamps)]
    times = np.where(stamps >= 0, stamps / units, get_arrival_time(lines))
    valid = valid & (np.isfinite(stamps) | (time_spans[:, 0] == time_spans[:, 1]))
    has_series = series >= 0
    skipped["malformed"] += int(np.count_nonzero(has_series & ~valid))
    if not (selected := has_series & valid).all():
        series, times, values = series[selected], times[selected], values[selected]
    return Samples(catalog, series, times, values, skipped=+skipped)


def measure_match_rate(pattern: re.Pattern[bytes], lines: Lines) -> float:
    """Return the fraction of the first lines that match, ignoring comments and blank lines."""
    head = lines.data[:_SNIFFED_BYTES].split(b"\n")[:-1]
    candidates = [line.strip() for line in head if line.strip() and not line.startswith(b"#")]
    return sum(bool(pattern.fullmatch(line)) for line in candidates) / max(len(candidates), 1)
