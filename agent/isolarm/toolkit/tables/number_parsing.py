"""Parses numbers in cells, with decimal commas, thousands separators and units."""

import math
import re
import zlib
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import NamedTuple

import msgspec
import numpy as np

from isolarm.api.plugins import InputError
from isolarm.toolkit.spans import Bytes, Flags, decode_spans, factorize_spans, parse_numbers
from isolarm.toolkit.tables.cells import Cells
from isolarm.toolkit.tables.layout import MISSING_VALUES, Layout, normalize_cell
from isolarm.util.arrays import Floats, Ints, Ints2D
from isolarm.util.jit import kernel_with

_EVIDENCE_ROWS = 500
_TEXT_COLUMN_MARGIN = 1000
"""A column whose text cells outnumber its numbers by this many is no longer parsed."""
_MIN_BULK_ROWS = 50
_MAX_UNITS = 20_000
_COMMA, _POINT, _ZERO, _NINE, _MINUS, _DOLLAR = b",.09-$"
_QUANTITY = re.compile(
    r"(?P<sign>[-+(]?)[$€£¥]? ?(?P<digits>-?[.,]?\d(?:[\d.,' ]*\d)?)(?P<exponent>[eE][-+]?\d{1,3})?"
    r"(?: ?(?P<multiple>[kKM]) (?=\w))?"
    r" ?(?P<unit>[%$€£]|°?[^\W\d_]{1,5}(?:/[a-z]{1,4})?|(?:milli)?seconds)?(?P<after>[-)]?)"
)
_GROUPED = {
    ".": re.compile(r"-?(?:[1-9]\d{0,2}(?:(?:,\d\d)*(?:,\d{3})+|(?:[' ]\d{3})+)|\d*)(?:\.\d+)?"),
    ",": re.compile(r"-?(?:[1-9]\d{0,2}(?:(?:\.\d{3})+|(?:[' ]\d{3})+)|\d*)(?:,\d+)?"),
}
"""The pattern of a number's digits, for each decimal mark."""
_IP_ADDRESS = re.compile(r"(?:[12]\d\d\.){3}[12]\d\d|\d\d?(?:\.[12]\d\d){3}")
_BOOLEANS = {"true": 1.0, "false": 0.0}
_MULTIPLIERS = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "Mil": 1e6, "Bil": 1e9}
_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1.0, "sec": 1.0}
for _unit, _seconds in {"min": 60.0, "hour": 3600.0, "day": 86400.0, "week": 604800.0}.items():
    _SECONDS |= {_unit: _seconds, f"{_unit}s": _seconds}
_SECONDS |= {"h": _SECONDS["hour"], "d": _SECONDS["day"]}
_BYTES, _BITS = {"B": 1.0, "kB": 1e3}, {"b": 1.0, "kb": 1e3}
for _power, _prefix in enumerate("KMGT", 1):
    _BYTES |= {f"{_prefix}B": 1000.0**_power}
    _BYTES |= dict.fromkeys([f"{_prefix}iB", f"{_prefix}i"], 1024.0**_power)
    _BITS |= {f"{_prefix}b": 1000.0**_power, f"{_prefix}ib": 1024.0**_power}
_SCALES = [_SECONDS, _BYTES, _BITS]
_SCALES += [
    {unit + rate: scale for unit, scale in sizes.items() for rate in ("/s", "ps")}
    for sizes in (_BYTES, _BITS)
]

_TableMark = Callable[[], str | None]
"""Returns the decimal mark that the table's columns agree on, if there is one."""


class AmbiguousNumbersError(InputError):
    def __init__(self, text: str, column: str) -> None:
        self.reason = f"cannot tell whether the comma in {text!r} (column {column}) is decimal"
        super().__init__(f'{self.reason}; set decimal to "," or "." in the format\'s options')


class _Column(NamedTuple):
    position: int
    mark: Callable[[str], str]
    """Returns the decimal mark, given an example text with an ambiguous comma, or ""."""
    metric: int = 0
    """A checksum of the metric's name: in a long table, each metric has its own unit."""


class NumberState(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """The saved state of a `NumberReader`. The lists have one item for each column."""

    marks: list[str | None]
    units: dict[str, str]
    number_counts: list[int]
    text_counts: list[int]


class NumberReader:
    """Parses one table's rows in order, learning each column's decimal mark and unit."""

    def __init__(self, layout: Layout, decimal: str | None = None) -> None:
        self._layout = layout
        width = len(layout.names)
        self._marks: list[str | None] = [decimal] * width
        self._units: dict[str, str] = {}
        """The first unit of each column and metric, to which later ones are converted."""
        self._number_counts, self._text_counts = np.zeros((2, width), np.int64)

    @property
    def is_text(self) -> Flags:
        """For each column, whether it has had more text cells than numbers."""
        return self._text_counts > self._number_counts

    @property
    def is_numeric(self) -> Flags:
        return (self._number_counts > 0) & ~self.is_text

    def save(self) -> NumberState:
        counts = self._number_counts.tolist(), self._text_counts.tolist()
        return NumberState(list(self._marks), dict(self._units), *counts)

    def restore(self, state: NumberState) -> None:
        """Continue from `state`. A configured decimal mark overrides the saved ones."""
        self._marks = [mark or saved for mark, saved in zip(self._marks, state.marks, strict=True)]
        self._units = state.units
        self._number_counts[:], self._text_counts[:] = state.number_counts, state.text_counts

    def read(
        self, cells: Cells, ignored: Iterable[int] = (), metric_column: int | None = None
    ) -> tuple[Floats, Ints]:
        """Return each cell's value or NaN, and each column's count of text cells.

        `ignored` columns are neither counted nor searched for formatted numbers. In a long table,
        `metric_column` holds the metric names.
        """
        data, spans = cells.data, cells.spans
        has_commas = (b'"' if self._layout.delimiter == "," else b",") in data
        with_points = data.replace(b",", b".") if has_commas else data
        values = parse_numbers(with_points, spans.reshape(-1, 2)).reshape(spans.shape[:2])
        active = self._text_counts < self._number_counts + _TEXT_COLUMN_MARGIN
        active[list(ignored)] = False
        table_mark = cache(partial(self._infer_table_mark, cells))
        if has_commas or "," in self._marks:
            self._scale_thousands(cells, values, active, table_mark)
        text_counts = np.zeros(len(active), np.int64)
        nan_counts = np.count_nonzero(np.isnan(values), axis=0)
        for column in np.flatnonzero(active & (nan_counts > 0)).tolist():
            starts, ends = spans[:, column].T
            rows = np.flatnonzero(np.isnan(values[:, column]) & (ends > starts))
            if len(rows):
                mark = cache(partial(self._infer_mark, cells, column, table_mark))
                for metric, metric_rows in _group_by_metric(cells, rows, metric_column):
                    target = _Column(column, mark, metric)
                    if len(metric_rows) >= _MIN_BULK_ROWS:
                        metric_rows = self._parse_bulk(cells, metric_rows, target, values)
                    text_counts[column] += self._parse_distinct(cells, metric_rows, target, values)
                nan_counts[column] = np.count_nonzero(np.isnan(values[:, column]))
        self._number_counts += np.where(active, len(values) - nan_counts, 0)
        self._text_counts += text_counts
        return values, text_counts

    def _scale_thousands(
        self, cells: Cells, values: Floats, active: Flags, table_mark: _TableMark
    ) -> None:
        """Correct values such as 1,234 or 1.234, whose mark the first pass took as decimal."""
        data, sizes = np.frombuffer(cells.data, np.uint8), np.abs(values)
        starts, ends = cells.spans[..., 0], cells.spans[..., 1]
        ambiguous = (sizes >= 1) & (sizes < 1000) & (ends - starts >= 5) & active
        rows, columns = np.nonzero(ambiguous)
        marks, cell_ends = data[ends[rows, columns] - 4], ends[rows, columns]
        grouped = (marks == _COMMA) | (marks == _POINT)
        grouped &= (data[cell_ends - 2] - _ZERO < 10) & (data[cell_ends - 3] - _ZERO < 10)
        for column in np.unique(columns[grouped]).tolist():
            in_column = grouped & (columns == column)
            with_comma = rows[in_column & (marks == _COMMA)]
            example = cells.get_texts(column, with_comma[:1]) or [""]
            decimal = self._infer_mark(cells, column, table_mark, example[0])
            thousands = rows[in_column & (marks != ord(decimal))]
            values[thousands, column] = np.round(values[thousands, column] * 1000)

    def _parse_bulk(self, cells: Cells, rows: Ints, column: _Column, values: Floats) -> Ints:
        """Parse numbers with at most thousands separators and a unit. Return the other rows."""
        decimal = ord(column.mark(""))
        thousands = _COMMA + _POINT - decimal if self._marks[column.position] else -1
        units, numbers = cells.spans[rows, column.position], np.empty(len(rows))
        _parse_prefixes(np.frombuffer(cells.data, np.uint8), units, decimal, thousands, numbers)
        codes, uniques = factorize_spans(cells.data, units)
        scales = [self._parse_cell(f"1{u}", column) for u in decode_spans(cells.data, uniques)]
        numbers *= np.array(scales, np.float64)[codes]
        values[rows, column.position] = numbers
        return rows.compress(np.isnan(numbers))

    def _parse_distinct(self, cells: Cells, rows: Ints, column: _Column, values: Floats) -> int:
        """Parse each distinct text in Python. Return the number of non-numeric cells."""
        codes, uniques = factorize_spans(cells.data, cells.spans[rows, column.position])
        numbers = [self._parse_cell(text, column) for text in decode_spans(cells.data, uniques)]
        values[rows, column.position] = np.array(numbers, np.float64)[codes]
        return int(np.array([value is None for value in numbers], np.bool_)[codes].sum())

    def _parse_cell(self, text: str, column: _Column) -> float | None:
        """Return the value of `text`: NaN if it is missing, or None if it is not a number."""
        text = normalize_cell(text)
        if text.lower() in MISSING_VALUES:
            return math.nan
        quantity = _QUANTITY.fullmatch(text)
        if quantity is None:
            return _BOOLEANS.get(text.lower())
        digits, marks = quantity["digits"], _list_valid_marks(quantity["digits"])
        if not marks or (quantity["sign"] == "(") != (quantity["after"] == ")"):
            return None
        ambiguous = len(marks) == 2 and ("," in digits or "." in digits)
        decimal = column.mark(text if "," in digits else "") if ambiguous else marks[0]
        canonical = re.sub(rf"[^-\d{decimal}]", "", digits).replace(",", ".")
        value = float(canonical + (quantity["exponent"] or ""))
        value *= _MULTIPLIERS.get(quantity["multiple"], 1)
        scale = self._get_scale(quantity["unit"], column)
        negative = quantity["sign"] == "-" or quantity["after"]
        return None if scale is None else value * (-scale if negative else scale)

    def _get_scale(self, unit: str | None, column: _Column) -> float | None:
        if unit is None or unit in _MULTIPLIERS:
            return _MULTIPLIERS.get(unit or "", 1.0)
        key = f"{column.position} {column.metric}"
        if len(self._units) < _MAX_UNITS:
            self._units.setdefault(key, unit)
        first = self._units.get(key, unit)
        for scales in _SCALES:
            if unit in scales and first in scales:
                return scales[unit] / scales[first]
        return 1.0 if unit == first else None

    def _infer_mark(self, cells: Cells, column: int, table_mark: _TableMark, example: str) -> str:
        """Return the decimal mark that the column's numbers imply, or else the table's."""
        mark = self._marks[column] = self._marks[column] or _detect_mark(cells, column)
        if mark or self._layout.delimiter == ",":
            return mark or "."
        mark = table_mark()
        if mark is None and example:
            raise AmbiguousNumbersError(example, self._layout.names[column])
        return mark or "."

    def _infer_table_mark(self, cells: Cells) -> str | None:
        for column, mark in enumerate(self._marks):
            self._marks[column] = mark or _detect_mark(cells, column)
        marks = set(self._marks) - {None}
        return marks.pop() if len(marks) == 1 else None


def _group_by_metric(cells: Cells, rows: Ints, column: int | None) -> Iterable[tuple[int, Ints]]:
    """Group `rows` by the CRC of the metric name in `column`; cell text must not be saved."""
    if column is None:
        return [(0, rows)]
    codes, uniques = factorize_spans(cells.data, cells.spans[rows, column])
    parts = np.split(rows[np.argsort(codes, kind="stable")], np.bincount(codes).cumsum())
    names = (zlib.crc32(cells.data[start:end]) for start, end in uniques.tolist())
    return zip(names, parts, strict=False)


@kernel_with(_nrt=False)
def _parse_prefixes(
    data: Bytes, spans: Ints2D, decimal: int, thousands: int, values: Floats
) -> None:
    """Parse each span's leading number, and narrow the span to the unit that follows.

    An invalid number gives NaN and an empty span.
    """
    for row in range(len(spans)):
        pos, end = spans[row, 0], spans[row, 1]
        sign = -1.0 if data[pos] == _MINUS else 1.0
        pos += sign < 0
        pos += data[pos] == _DOLLAR
        first, digits, run_length, grouped, scale = data[pos], 0.0, 0, False, 0.0
        valid = _ZERO <= first <= _NINE and end - pos <= 22
        while pos < end:
            if _ZERO <= data[pos] <= _NINE:
                digits, scale = digits * 10 + (data[pos] - _ZERO), scale * 10
                run_length += 1
            elif not scale and data[pos] == thousands:
                valid &= run_length == 3 if grouped else run_length <= 3 and first != _ZERO
                run_length, grouped = 0, True
            elif not scale and data[pos] == decimal:
                valid &= run_length == 3 or not grouped
                run_length, grouped, scale = 0, False, 1.0
            else:
                break
            pos += 1
        valid &= run_length == 3 if grouped else run_length > 0
        for rest in range(pos, end):
            valid &= data[rest] != _MINUS and not _ZERO <= data[rest] <= _NINE
        values[row] = sign * digits / max(scale, 1.0) if valid else np.nan
        spans[row, 0] = pos if valid else end


def _list_valid_marks(digits: str) -> list[str]:
    marks = [mark for mark, pattern in _GROUPED.items() if pattern.fullmatch(digits)]
    return [] if _IP_ADDRESS.fullmatch(digits) else marks


def _detect_mark(cells: Cells, column: int) -> str | None:
    step = len(cells) // _EVIDENCE_ROWS + 1
    for text in cells.get_texts(column, slice(None, None, step)):
        quantity = _QUANTITY.fullmatch(normalize_cell(text))
        if quantity and len(marks := _list_valid_marks(quantity["digits"])) == 1:
            return marks[0]
    return None
