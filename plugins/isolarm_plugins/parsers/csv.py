"""The `csv` parser."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import tzinfo
from typing import Annotated, Any, Literal
from unicodedata import normalize

import msgspec
import numpy as np
from pydantic import Field

from isolarm.api import Floats, InputError, Lines, Parser, ParserContext, Samples, Series
from isolarm.toolkit.samples import concatenate_samples
from isolarm.toolkit.tables.cells import Cells, split_cells
from isolarm.toolkit.tables.late_labels import LabelDetector
from isolarm.toolkit.tables.layout import MAX_HEAD_LINES, Layout, classify_cell, find_layout
from isolarm.toolkit.tables.names import VALUE_NAMES, normalize_name
from isolarm.toolkit.tables.number_parsing import AmbiguousNumbersError, NumberReader, NumberState
from isolarm.toolkit.tables.roles import ColumnRoles, infer_roles
from isolarm.toolkit.tables.time_columns import (
    find_header_zone,
    find_preamble_zone,
    find_time_columns,
    join_time_cells,
)
from isolarm.toolkit.timestamps import AmbiguousDatesError, TimeOptions, TimeReader, TimeState
from isolarm.toolkit.timestamps.zone_names import find_stated_zone
from isolarm.util.masking import mask_secrets, to_printable

MAX_PENDING_BYTES = 16 * 1024 * 1024
MAX_PENDING_BATCHES = 200
"""The limits on buffering rows until later ones resolve their dates, numbers or roles."""
_MIN_DISTINCT_TIMES = 3
"""The number of distinct times that is needed to infer a table's series."""
_MAX_CACHED_SERIES = 100_000
_TABLE_HINT = re.compile(rb"[\t,;|]|\A[^\d\n]")
"""A delimiter, or a first line that may be a space-separated header."""
_CELL = re.compile(rb'(?<![^\t\n,;|"])[^\t\n,;|"a-zA-Z]*+[a-zA-Z][^\t\n,;|"]{3,}')
"""A cell that contains letters, with any delimiter."""


class _TableState(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    layout: Layout
    roles: ColumnRoles
    numbers: NumberState
    times: TimeState


class _State(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    pending: bytes = msgspec.field(name="held")
    """The buffered lines, with secrets masked."""
    table: _TableState | None = None
    """Omitted until a header has been read."""
    preamble_zone: str = ""
    """The text that states a time zone above the header."""


class _Table:
    """Parses the rows below one header."""

    def __init__(
        self,
        layout: Layout,
        roles: ColumnRoles,
        options: "Csv.Options",
        zone: tzinfo,
        mask_name: Callable[[str], str],
    ) -> None:
        self.layout, self.roles = layout, roles
        self._masked_names = {name: mask_name(name) for name in layout.names}
        self.numbers = NumberReader(layout, options.decimal)
        zone, day_first = find_header_zone(layout, roles.times) or zone, options.day_first
        if day_first is None and layout.names[0].startswith("(PDH-"):
            day_first = False  # Windows Performance Monitor writes the month first in any locale
        self.times = TimeReader(zone, roles.time_format, day_first, strict=True)
        self._catalogs: dict[tuple[str, ...], list[Series]] = {}
        self._measured: list[int] = []
        self._label_detector = LabelDetector(roles.candidates)

    def save(self) -> _TableState:
        """Return the state, with the column names masked as they are in metrics and labels."""
        masked, layout, roles = self._masked_names, self.layout, self.roles
        names = [masked[name] for name in layout.names]
        header = [
            cell if masked[name] == name else masked[name]
            for cell, name in zip(layout.header, layout.names, strict=False)
        ]
        roles = msgspec.structs.replace(
            roles,
            labels={masked.get(name, name): column for name, column in roles.labels.items()},
            implied={masked.get(name, name): text for name, text in roles.implied.items()},
        )
        layout = layout._replace(names=names, header=header)
        return _TableState(layout, roles, self.numbers.save(), self.times.save())

    def read_times(self, cells: Cells, mtime: float | None) -> Floats:
        data, spans = join_time_cells(cells, self.roles.times)
        if self.roles.time_format in ("unix", "spreadsheet"):
            data = data.replace(b",", b".")
        return self.times.read(data, spans, mtime)

    def is_header(self, cells: Cells, row: int) -> bool:
        """Return whether `row`, which has no time, is a header that names the time column."""
        line = cells.data[cells.starts[row] : cells.data.index(b"\n", cells.starts[row]) + 1]
        layout = find_layout(line, self.layout.delimiter)
        names = {normalize_name(name) for name in layout.header} if layout else set()
        time_name = normalize_name(self.layout.names[self.roles.times[0]])
        return len(names) > 1 and time_name in names

    def to_samples(self, cells: Cells, times: Floats, skipped: Counter[str]) -> Samples:
        if not len(cells):
            return Samples.of([])
        roles = self.roles
        self._find_late_labels(cells, times)
        values, text_counts = self.numbers.read(cells, roles.unmeasured, roles.metric)
        measured = np.flatnonzero(self.numbers.is_numeric)
        skipped["cells that are not numbers"] += int(text_counts[measured].sum())
        if not len(measured):
            skipped["rows with no number"] += len(cells)
            return Samples.of([])
        is_cache_full = len(self._catalogs) * len(measured) > _MAX_CACHED_SERIES
        if is_cache_full or measured.tolist() != self._measured:
            self._catalogs, self._measured = {}, measured.tolist()
        codes, rows = cells.group_rows(roles.keys)
        texts = [cells.get_texts(column, rows) for column in roles.keys]
        keys = zip(*texts, strict=True) if texts else [()]
        return Samples(
            [series for key in keys for series in self._get_catalog(key)],
            (codes[:, None] * len(measured) + np.arange(len(measured))).ravel(),
            np.repeat(times, len(measured)),
            values.take(measured, axis=1).ravel(),
            rows=len(cells),
            implied=tuple(roles.implied.items()),
        )

    def _find_late_labels(self, cells: Cells, times: Floats) -> None:
        roles = self.roles
        while roles.candidates.first_texts:
            if not (label := self._label_detector.find_label(cells, times, roles.keys)):
                break
            column, first = label
            name = self.layout.names[column]
            roles.labels = {name: column} | roles.labels
            roles.unmeasured.append(column)
            if self.numbers.is_numeric.any():  # samples were already emitted without this label
                roles.implied[name] = _normalize_label(first)
            self._catalogs = {}

    def _get_catalog(self, key: tuple[str, ...]) -> list[Series]:
        if key not in self._catalogs:
            texts = [_normalize_label(text) for text in key]
            pairs = set(zip(self.roles.labels, texts, strict=False)) - self.roles.implied.items()
            labels = tuple(sorted(pair for pair in pairs if pair[1]))
            names = [self.layout.names[column] for column in self._measured]
            if self.roles.metric is not None and (metric := texts[-1]):
                is_value = [len(names) == 1 or normalize_name(n) in VALUE_NAMES for n in names]
                names = [metric if is_value[i] else f"{metric}.{n}" for i, n in enumerate(names)]
            self._catalogs[key] = [Series(name, labels) for name in names]
        return self._catalogs[key]


class Csv(Parser):
    """Tables of numbers, with commas, tabs, semicolons or pipes between the cells."""

    class Options(Parser.Options, TimeOptions):
        time_column: str | None = None
        """The column that holds the time; by default, found by its content and name."""
        delimiter: Annotated[str, Field(pattern=r"^[\t -!#-~]$")] | None = None
        """The character between cells; by default, found from the first rows."""
        decimal: Literal[".", ","] | None = None
        """The decimal mark, for a table whose numbers all look like 1,234."""

    options: Options

    def __init__(self, options: Options, context: ParserContext) -> None:
        super().__init__(options, context)
        self._table: _Table | None = None
        self._pending = b""
        self._pending_batches = 0
        self._mtime: float | None = None
        self._preamble_zone = ""

    @classmethod
    def sniff(cls, lines: Lines) -> float:
        layout = find_layout(lines.data) if _TABLE_HINT.search(lines.data) else None
        return layout.confidence if layout else 0.0

    def parse(self, lines: Lines) -> Samples:
        self._pending += lines.data
        self._mtime = lines.written
        is_overdue = self._pending_batches >= MAX_PENDING_BATCHES
        return self._read(final=is_overdue or len(self._pending) > MAX_PENDING_BYTES)

    def flush(self) -> Samples | None:
        return self._read(final=True) if self._pending else None

    def save(self) -> _State:
        table = self._table.save() if self._table else None
        return _State(_CELL.sub(_mask_cell, self._pending), table, self._preamble_zone)

    def restore(self, saved: Any) -> None:
        state = msgspec.convert(saved, _State)
        self._pending, self._preamble_zone = state.pending, state.preamble_zone
        if table := state.table:
            self._table = self._create_table(table.layout, table.roles)
            self._table.numbers.restore(table.numbers)
            self._table.times.restore(table.times)

    def _create_table(self, layout: Layout, roles: ColumnRoles) -> _Table:
        zone = find_stated_zone(self._preamble_zone) or self.context.zone
        return _Table(layout, roles, self.options, zone, self.context.mask_name)

    def _read(self, final: bool) -> Samples:
        """Parse the buffered rows. Unless `final`, ambiguous rows stay in the buffer."""
        parts: list[Samples] = []
        skipped: Counter[str] = Counter()
        try:
            while self._pending and (table := self._table or self._start_table(final)):
                parts.append(self._read_rows(table, final, skipped))
                if self._table:
                    break
        except InputError as error:
            is_ambiguous = isinstance(error, AmbiguousDatesError | AmbiguousNumbersError)
            if not parts and (final or not is_ambiguous):
                self._discard_rows()
                raise
        self._pending_batches = self._pending_batches + 1 if self._pending and not final else 0
        return replace(concatenate_samples(parts), skipped=+skipped)

    def _discard_rows(self) -> None:
        """Discard the unreadable rows in the buffer, but keep their header."""
        layout = None if self._table else find_layout(self._pending, self.options.delimiter)
        self._pending, self._pending_batches = self._pending[: layout.start if layout else 0], 0

    def _start_table(self, final: bool) -> _Table | None:
        options, data = self.options, self._pending
        layout = find_layout(data, options.delimiter)
        if layout is None or len(layout.names) < 2:
            if data.count(b"\n") > MAX_HEAD_LINES or len(data) > MAX_PENDING_BYTES:
                raise InputError("these lines are not a table with a time and numbers")
            return None
        cells = split_cells(data[layout.start :], layout, final)
        if not len(cells):
            return None
        try:
            time = find_time_columns(layout, cells, options.time_column, options.time_format)
        except InputError:
            if final or len(cells) > MAX_HEAD_LINES:
                raise
            return None  # these lines may still be a preamble
        if not final and len(cells.group_rows(time.columns)[1]) < _MIN_DISTINCT_TIMES:
            return None
        roles = infer_roles(layout, cells, time, self.context.by)
        self._preamble_zone = find_preamble_zone(data[: layout.start]) or self._preamble_zone
        self._table, self._pending = self._create_table(layout, roles), cells.data
        return self._table

    def _read_rows(self, table: _Table, final: bool, skipped: Counter[str]) -> Samples:
        """Parse the buffered rows up to the header of another table, if there is one."""
        cells = split_cells(self._pending, table.layout, final)
        time_state = table.times.save()
        times = table.read_times(cells, self._mtime)
        row_counts: Counter[str] = Counter()
        end, has_new_table = cells.end, False
        for row in np.flatnonzero(np.isnan(times)).tolist():
            texts = cells.get_row(row)
            if texts[1:] == list(table.layout.header[1:]) and not cells.overfull[row]:
                row_counts["repeated headers"] += 1
            elif "number" not in map(classify_cell, texts) and table.is_header(cells, row):
                end, has_new_table = int(cells.starts[row]), True
                cells, times = cells.select_rows(slice(row)), times[:row]
                break
            elif not cells.overfull[row] and not texts[0].startswith("```"):
                row_counts["rows with no readable time"] += 1
        row_counts["rows with more cells than the header"] = int(cells.overfull.sum())
        row_counts["rows with too few cells"] = cells.short_row_count
        unusable = np.isnan(times) | cells.overfull
        try:
            samples = table.to_samples(cells.drop_rows(unusable), times[~unusable], row_counts)
        except AmbiguousNumbersError:
            table.times.restore(time_state)
            raise
        skipped.update(row_counts)
        self._pending, self._table = self._pending[end:], None if has_new_table else table
        return samples


def _normalize_label(text: str) -> str:
    return " ".join(normalize("NFC", to_printable(text)).split())


def _mask_cell(cell: re.Match[bytes]) -> bytes:
    return mask_secrets(cell[0].decode(errors="replace")).encode()
