"""The W3C extended log format, which IIS and CloudFront write."""

import functools
import re
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
import numpy as np

from isolarm.api import Ints, Lines, ParserContext
from isolarm.toolkit.spans import as_array
from isolarm_plugins.parsers._logs.base import LogParser, LogState, normalize_text
from isolarm_plugins.parsers._logs.columns import (
    Block,
    LogRecords,
    add_fields,
    create_records,
)
from isolarm_plugins.parsers._logs.patterns import PatternSet
from isolarm_plugins.parsers.access import infer_latency_unit

MAX_COLUMNS = 100

_DIRECTIVE = re.compile(rb"^#Fields:[ \t]+(.*\b(?:cs?|sc?|time)-.*)", re.MULTILINE)
_FIELD_NAMES = {
    "c-ip": "client",
    "cs-username": "user",
    "cs-method": "method",
    "cs-uri-stem": "path",
    "cs-uri": "path",
    "sc-status": "status",
    "sc-bytes": "bytes",
    "cs(Referer)": "referrer",
    "cs(User-Agent)": "agent",
    "time-taken": "latency",
    **dict.fromkeys(("cs-uri-query", "cs(Cookie)"), ""),  # these hold secrets
}


class _State(LogState):
    columns: str


class W3c(LogParser):
    """Access logs whose `#Fields:` line names the columns, such as those of IIS and CloudFront."""

    def __init__(self, options: LogParser.Options, context: ParserContext) -> None:
        super().__init__(options, context._replace(zone=ZoneInfo("UTC")))  # as the format specifies
        self._columns = ""

    @classmethod
    def sniff(cls, lines: Lines) -> float:
        return 0.97 if extract_fields_directive(normalize_text(lines.data)) else 0.0

    def create_block(self, lines: Lines) -> Block:
        """Drop the directives, but keep them in the data, where `read` finds them."""
        block = super().create_block(Lines(lines.data.replace(b"\t", b" "), written=lines.written))
        is_entry = as_array(block.data)[block.lines[:, 0]] != ord("#")
        return block._replace(lines=block.lines[is_entry])

    def read(self, block: Block) -> LogRecords:
        records = create_records(block)
        times = np.zeros_like(block.lines)
        first = 0
        has_directives = b"#Fields:" in block.data
        for directive in _DIRECTIVE.finditer(block.data) if has_directives else ():
            if (columns := directive[1].decode(errors="replace")) != self._columns:
                last = int(np.searchsorted(block.lines[:, 0], directive.start()))
                self._read_entries(records, slice(first, last), times)
                first, self._columns = last, columns
        self._read_entries(records, slice(first, len(records)), times)
        records.times = block.read_times(times)
        return records

    def _read_entries(self, records: LogRecords, rows: slice, times: Ints) -> None:
        """Read `rows` with the current columns, and write the spans of their `times`."""
        if not self._columns or rows.start == rows.stop:
            return
        pattern = _compile_columns(self._columns)
        matches, names = pattern.match(records.data, records.lines[rows]), pattern.field_names
        records.parsed[rows] = matches.patterns >= 0
        fields = matches.fields
        fields[:, 0] += rows.start
        for name, spans, sides in (
            ("time", times, slice(0, 2)),
            ("date", times, slice(0, 1)),
            ("path", records.messages, slice(0, 2)),
            ("method", records.messages, slice(0, 1)),
        ):
            if name in names and (name != "method" or "cs-method cs-uri" in self._columns):
                selected = fields.compress(fields[:, 1] == names.index(name), 0)
                spans[selected[:, 0], sides] = selected[:, 2:][:, sides]
        times[times[:, 1] < times[:, 0]] = 0
        is_field = np.array([name not in ("date", "time") for name in names], np.bool_)
        add_fields(records, names, fields.compress(is_field[fields[:, 1]], 0))
        infer_latency_unit(records, integer_unit="ms")

    def save(self) -> _State:
        return _State(**self._dump_state(), columns=self._columns)

    def restore(self, saved: Any) -> None:
        state = msgspec.convert(saved, _State)
        self._load_state(state)
        self._columns = state.columns


def extract_fields_directive(data: bytes) -> bytes:
    """Return the last `#Fields:` line, if `data` is the start of a W3C log."""
    directives = list(_DIRECTIVE.finditer(data)) if data.startswith(b"#") else []
    return directives[-1][0] + b"\n" if directives else b""


@functools.lru_cache(16)
def _compile_columns(columns: str) -> PatternSet:
    names = [_FIELD_NAMES.get(c, re.sub(r"[^\w-]+", "-", c).strip("-")) for c in columns.split()]
    return PatternSet([" ".join(f"{{{name}}}" for name in names[:MAX_COLUMNS])])
