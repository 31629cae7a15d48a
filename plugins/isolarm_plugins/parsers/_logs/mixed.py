"""Parses messages inside a syslog or container envelope. Each may have its own format."""

from collections.abc import Callable
from zoneinfo import ZoneInfo

import numpy as np

from isolarm.api import Ints
from isolarm.toolkit.simd import find_byte
from isolarm.toolkit.spans import Bytes, Flags, as_array
from isolarm.toolkit.timestamps import TimeReader
from isolarm.util.arrays import Ints2D
from isolarm.util.jit import kernel_with
from isolarm_plugins.parsers._logs.columns import Block, LogRecords, merge_fields, overlay_records
from isolarm_plugins.parsers._logs.headers import read_messages, read_text
from isolarm_plugins.parsers._logs.pairs import assign_roles, scan_json, scan_logfmt
from isolarm_plugins.parsers.access import read_access

_JSON, _ACCESS, _LOGFMT = 1, 2, 4
_OPEN, _QUOTE, _EQUALS = b'{"='


def _read_json(block: Block) -> LogRecords:
    return assign_roles(block, scan_json(block))


def _read_logfmt(block: Block) -> LogRecords:
    return assign_roles(block, scan_logfmt(block))


def parse_embedded(
    block: Block, records: LogRecords, rows: Ints, zone: ZoneInfo, headers: bool
) -> Flags:
    """Parse the messages of `rows` in the first format that matches, and mark them parsed.

    With `headers`, a plain-text message may start with its own timestamp. Return a mask of the
    `rows` whose messages are plain text without a timestamp.
    """
    outer, records.fields = records.fields, records.fields[:0]  # merged once, at the end
    hints = np.empty(len(rows), np.uint8)
    _detect_formats(as_array(records.data), records.messages, rows, hints)
    remaining = np.ones(len(rows), np.bool_)

    def try_format(read: Callable[[Block], LogRecords], selected: Ints) -> None:
        if len(selected):
            selected_rows = rows[selected]
            spans = records.messages.take(selected_rows, axis=0)
            inner = read(Block(records.data, spans, TimeReader(zone), None, block.programs))
            overlay_records(records, selected_rows, inner)
            remaining[selected[inner.parsed]] = False

    for read, hint in ((_read_json, _JSON), (read_access, _ACCESS), (_read_logfmt, _LOGFMT)):
        try_format(read, np.flatnonzero(remaining & (hints & hint > 0)))
    try_format(read_text if headers else read_messages, np.flatnonzero(remaining))
    records.parsed[rows] |= ~remaining
    records.fields = merge_fields(outer, records.fields)
    return remaining


@kernel_with(_nrt=False)
def _detect_formats(data: Bytes, messages: Ints2D, rows: Ints, hints: Bytes) -> None:
    """Set a bit in `hints` for each format whose syntax characters a message contains."""
    for index in range(len(rows)):
        start, end = messages[rows[index], 0], messages[rows[index], 1]
        hints[index] = _JSON if start < end and data[start] == _OPEN else 0
        hints[index] |= _ACCESS if find_byte(data, start, end, _QUOTE) < end else 0
        hints[index] |= _LOGFMT if find_byte(data, start, end, _EQUALS) < end else 0
