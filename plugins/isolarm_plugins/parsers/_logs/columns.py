"""Creating, combining and filtering batches of records."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from isolarm.api import Floats, Ints, Records
from isolarm.toolkit.spans import Bytes, Flags, as_array
from isolarm.toolkit.timestamps import TimeReader
from isolarm.util.arrays import Ints2D
from isolarm.util.jit import kernel_with

if TYPE_CHECKING:
    from isolarm_plugins.parsers._logs.programs import ProgramTable

STANDALONE, PREAMBLE, CONTINUATION, EXCEPTION, WRAPPER, STRUCTURED = range(1, 7)
"""The roles of lines. STRUCTURED is JSON or logfmt; the program table gives the others."""
_NEWLINE = ord("\n")

_Columns = tuple[Floats, Bytes, Ints2D]
"""The times, levels and messages of some records."""

kernel = kernel_with(_nrt=False)


@dataclass(slots=True, kw_only=True)
class LogRecords(Records):
    """Records with what is needed to join lines. Before that, there is a record for each line."""

    roles: Bytes
    """Each line's role, or 0."""
    forms: Bytes | None = None
    """See `traces.BARE`. By default, `traces.infer_forms` gives them."""
    senders: Ints | None = None
    """A hash of each line's writer, in an input that several share; 0 if it is unknown."""


class Block(NamedTuple):
    """The spans of some lines, with the reader of their timestamps."""

    data: bytes
    lines: Ints
    time_reader: TimeReader
    mtime: float | None
    programs: "ProgramTable"

    def read_times(self, spans: Ints) -> Floats:
        return self.time_reader.read(self.data, spans, self.mtime)

    def find_times(self) -> tuple[Floats, Ints]:
        return self.time_reader.find(self.data, self.lines, self.mtime)


def create_records(block: Block) -> LogRecords:
    """Return an unparsed record for each line of `block`."""
    lines, count = block.lines, len(block.lines)
    times, fields = np.full(count, np.nan), np.empty((0, 4), np.int64)
    (levels, roles), parsed = np.zeros((2, count), np.uint8), np.zeros(count, np.bool_)
    columns = times, lines, lines.copy(), levels, parsed
    return LogRecords(block.data, *columns, [], fields, roles=roles)


def add_fields(records: Records, names: Sequence[str], fields: Ints) -> None:
    """Add `fields`, whose keys are indices into `names`, keeping them in record order."""
    if not len(fields):
        return
    indices = {name: index for index, name in enumerate(records.field_names)}
    keys = [indices.setdefault(name, len(indices)) for name in names]
    if keys != list(range(len(names))):
        fields[:, 1] = np.array(keys)[fields[:, 1]]
    records.field_names, records.fields = list(indices), merge_fields(records.fields, fields)


def merge_fields(existing: Ints, added: Ints) -> Ints:
    """Merge two arrays of field rows that are each sorted by record."""
    if not (len(existing) and len(added)):
        return existing if len(existing) else added
    fields = np.empty((len(existing) + len(added), 4), np.int64)
    _merge_sorted(np.ascontiguousarray(existing), np.ascontiguousarray(added), fields)
    return fields


@kernel
def _merge_sorted(existing: Ints2D, added: Ints2D, fields: Ints2D) -> None:
    left = right = 0
    for row in fields:
        is_done = right == len(added)
        first = is_done or (left < len(existing) and existing[left, 0] <= added[right, 0])
        source = existing[np.uint64(left)] if first else added[np.uint64(right)]
        row[0], row[1], row[2], row[3] = source[0], source[1], source[2], source[3]
        left, right = left + first, right + (not first)


def add_span_field(records: Records, name: str, spans: Ints) -> None:
    """Add the field `name` to each record whose row of `spans` is not (0, 0)."""
    rows = np.flatnonzero(spans[:, 1])
    add_fields(records, [name], np.column_stack([rows, np.zeros_like(rows), spans.take(rows, 0)]))


def add_skipped(records: Records, **counts: int) -> None:
    records.skipped = dict(Counter(records.skipped) + Counter(counts))


def overlay_records(records: LogRecords, rows: Ints, inner: LogRecords) -> None:
    """Apply `inner`, parsed from the messages of `rows`. Existing times take precedence."""
    records.data = inner.data  # a parser only appends to the data that it is given
    outer = records.times, records.levels, records.messages
    _overlay_columns(rows, outer, (inner.times, inner.levels, inner.messages))
    records.roles[rows] = inner.roles
    records.units = {**inner.units, **records.units}
    records.id_names |= inner.id_names
    inner.fields[:, 0] = rows[inner.fields[:, 0]]
    add_fields(records, inner.field_names, inner.fields)
    add_skipped(records, **inner.skipped)


@kernel
def _overlay_columns(rows: Ints, outer: _Columns, inner: _Columns) -> None:
    (times, levels, messages), (new_times, new_levels, new_messages) = outer, inner
    for index in range(len(rows)):
        row = np.uint64(rows[index])
        times[row] = new_times[index] if math.isnan(times[row]) else times[row]
        levels[row] = new_levels[index] or levels[row]
        messages[row, 0], messages[row, 1] = new_messages[index, 0], new_messages[index, 1]


def select_records(records: LogRecords, rows: Ints) -> LogRecords:
    """Return the records at `rows`, in that order."""
    new_indices = np.full(len(records), -1)
    new_indices[rows] = np.arange(len(rows))
    owners = new_indices[records.fields[:, 0]]
    order = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]
    fields = records.fields.take(order, axis=0)
    fields[:, 0] = owners[order]
    return replace(
        records,
        times=records.times[rows],
        lines=records.lines.take(rows, axis=0),
        messages=records.messages.take(rows, axis=0),
        levels=records.levels[rows],
        parsed=records.parsed[rows],
        fields=fields,
        roles=records.roles[rows],
        forms=None,
        senders=None,
    )


def gather_spans(data: bytes, spans: Ints, ends_line: Flags) -> tuple[Bytes, Ints]:
    """Concatenate `spans`, with an LF after those in `ends_line`. Also return where each ends."""
    ends = np.cumsum(spans[:, 1] - spans[:, 0] + ends_line)
    joined = np.empty(ends[-1], np.uint8)
    _gather_spans(as_array(data), spans, ends_line, joined)
    return joined, ends


@kernel
def _gather_spans(data: Bytes, spans: Ints2D, ends_line: Flags, joined: Bytes) -> None:
    used = 0
    for row in range(len(spans)):
        text = data[spans[row, 0] : spans[row, 1]]
        for pos in range(len(text)):
            joined[np.uint64(used + pos)] = text[pos]
        used += len(text)
        if ends_line[row]:
            joined[used] = _NEWLINE
            used += 1
