"""Converts journal entries to records, and parses each message in its own format."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from isolarm.api import Ints, Level, Records
from isolarm.toolkit.programs import Program
from isolarm.toolkit.textio import MAX_LINE_BYTES
from isolarm.toolkit.timestamps import TimeReader
from isolarm_plugins.parsers._logs import traces
from isolarm_plugins.parsers._logs.base import normalize_text
from isolarm_plugins.parsers._logs.columns import Block, LogRecords, select_records
from isolarm_plugins.parsers._logs.levels import SEVERITIES
from isolarm_plugins.parsers._logs.mixed import parse_embedded
from isolarm_plugins.parsers._logs.programs import get_program_table

Entry = dict[str, Any]
_Writer = tuple[str, ...]
"""Unit, program and host."""

_FIELD_SOURCES = {
    "unit": ("UNIT", "_SYSTEMD_UNIT"),
    "program": ("SYSLOG_IDENTIFIER", "_COMM"),
    "host": ("_HOSTNAME",),
}
"""The journal fields behind each record field. `UNIT` is set in systemd's messages about a unit."""
JOURNAL_FIELDS = ["MESSAGE", "PRIORITY", *(key for keys in _FIELD_SOURCES.values() for key in keys)]
_LEVELS = {str(priority): level for priority, level in enumerate(SEVERITIES)}
_OWN_PROGRAM = "isolarm"


class EntryParser:
    """Recovers levels and stack traces: journald gives each line of output one fixed priority."""

    def __init__(self, programs: Mapping[str, Program]) -> None:
        self._programs = get_program_table(programs)
        self._trace_states: dict[_Writer, Ints] = {}

    def parse(self, entries: Sequence[Entry]) -> Records | None:
        writers = [_get_writer(entry) for entry in entries]
        # Exclude the daemon's own log, whose alerts would trigger further alerts.
        order = [index for index, (_, program, _) in enumerate(writers) if program != _OWN_PROGRAM]
        if not order:
            return None
        order.sort(key=writers.__getitem__)
        grouped, counts = [entries[i] for i in order], Counter(writers[i] for i in order)
        records = _create_unparsed_records(grouped, counts)
        zone = ZoneInfo("UTC")
        block = Block(records.data, records.lines, TimeReader(zone), None, self._programs)
        parse_embedded(block, records, np.arange(len(order)), zone, headers=True)

        states = {w: self._trace_states.get(w, traces.create_trace_state()) for w in counts}
        self._trace_states = states
        parts = traces.classify_groups(records, counts.values(), states.values())
        records.times = np.array([int(entry["__REALTIME_TIMESTAMP"]) / 1e6 for entry in grouped])
        records.parsed[:] = True
        positions = np.array(order)[parts == traces.FIRST]
        return select_records(traces.join_lines(records, parts), np.argsort(positions))


def _create_unparsed_records(entries: Sequence[Entry], counts: Mapping[_Writer, int]) -> LogRecords:
    """Store the messages as consecutive lines, so that those of a stack trace can be joined.

    `entries` is grouped by writer, and `counts` has the size of each group, in order.
    """
    raw_texts = (_to_text(entry.get("MESSAGE"))[:MAX_LINE_BYTES] for entry in entries)
    texts = [normalize_text(text.rstrip().encode()) for text in raw_texts]
    names = [name.encode() for writer in counts for name in writer]
    lengths = np.array([len(text) for text in texts + names])
    ends = np.cumsum(lengths + 1) - 1
    spans = np.column_stack([ends - lengths, ends])
    lines, messages = spans[: len(texts)], spans[: len(texts)].copy()
    messages[:, 1] = messages[:, 0] + [len(text.partition(b"\n")[0]) for text in texts]
    values = spans[len(texts) :].reshape(len(counts), -1, 2).repeat(list(counts.values()), axis=0)
    rows, keys = np.nonzero(values[..., 1] > values[..., 0])
    levels = [_LEVELS.get(_to_text(entry.get("PRIORITY")), Level.UNKNOWN) for entry in entries]
    return LogRecords(
        b"\n".join([*texts, *names, b""]),
        times=np.full(len(texts), np.nan),
        lines=lines,
        messages=messages,
        levels=np.array(levels, np.uint8),
        parsed=np.zeros(len(texts), np.bool_),
        field_names=list(_FIELD_SOURCES),
        fields=np.column_stack([rows, keys, values[rows, keys]]),
        roles=np.zeros(len(texts), np.uint8),
    )


def _get_writer(entry: Entry) -> _Writer:
    values = (entry.get(keys[0]) or entry.get(keys[-1]) for keys in _FIELD_SOURCES.values())
    return tuple(map(_to_text, values))


def _to_text(value: Any) -> str:
    """Convert a JSON field: a string, a list of bytes if unprintable, or a list of such values."""
    if not value or isinstance(value, str):
        return value or ""
    if isinstance(value[0], int):
        return bytes(value).decode(errors="replace")
    return " ".join(map(_to_text, value))
