"""Syslog, as it is sent and as it is written to files."""

import re

import numpy as np

from isolarm.api import Lines
from isolarm.toolkit.simd import find_byte
from isolarm.toolkit.spans import Bytes, Flags, as_array
from isolarm.util.arrays import Ints2D
from isolarm.util.jit import kernel_with
from isolarm_plugins.parsers._logs.base import LogParser, measure_match_rate
from isolarm_plugins.parsers._logs.columns import Block, LogRecords, add_fields, create_records
from isolarm_plugins.parsers._logs.levels import SEVERITIES
from isolarm_plugins.parsers._logs.mixed import parse_embedded
from isolarm_plugins.parsers._logs.pairs import add_pair_fields
from isolarm_plugins.parsers._logs.traces import hash_senders, infer_forms

_NAMES = ("host", "program", "pid", "msgid")
_HOST, _PROGRAM, _PID, _MESSAGE_ID = range(4)
_MAX_PRIORITY = 191
_MAX_WORD_BYTES = 256
_LEVELS = np.array(SEVERITIES, np.uint8)
_SPACE, _LESS_THAN, _GREATER_THAN, _ZERO, _ONE, _NINE, _DASH, _COLON = b" <>019-:"
_OPEN, _CLOSE, _QUOTE, _BACKSLASH = b'[]"\\'
_BOM = tuple("\ufeff".encode())
_LINE = re.compile(
    rb"<\d{1,3}>|[A-Z][a-z]{2} [ \d]?\d \d\d:\d\d:\d\d(?:\.\d+)? [\w.:-]+ [^\s\[]"
    rb"|(?:1 )?\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[-+][\d:]+) "
    rb"(?!(?i:trace|debug|info|notice|warn|warning|error|fatal|critical) )"
    rb"\w[\w.-]* (?:[^\s:\[]+(?:\[\d+\])?: |\S+ (?:\d+|-) \S+ [-\[])"
)

kernel = kernel_with(_nrt=False)


class Syslog(LogParser):
    """Syslog in both forms, RFC 3164 and RFC 5424. Any part of the header may be missing."""

    @classmethod
    def sniff(cls, lines: Lines) -> float:
        return 0.9 * measure_match_rate(lines, _LINE.match)

    def read(self, block: Block) -> LogRecords:
        records, data = create_records(block), as_array(block.data)
        rests, is_5424 = records.messages, np.zeros(len(records), np.bool_)
        _read_priorities(data, rests, records.parsed, records.levels, is_5424)
        times, time_spans = block._replace(lines=rests).find_times()
        records.times = np.where(time_spans[:, 0] == rests[:, 0], times, np.nan)
        has_time = ~np.isnan(records.times)
        records.parsed |= has_time
        np.copyto(rests[:, 0], time_spans[:, 1], where=has_time)

        fields = np.empty((len(records) * len(_NAMES), 4), np.int64)
        structured = np.zeros_like(rests)
        count = _read_names(data, rests, (records.parsed, has_time, is_5424), structured, fields)
        add_fields(records, _NAMES, fields[:count])
        records.senders = hash_senders(records, _NAMES)
        add_pair_fields(block, records, structured)
        rows, is_plain = np.flatnonzero(records.parsed), np.zeros(len(records), np.bool_)
        is_plain[rows] = parse_embedded(block, records, rows, self.context.zone, headers=False)
        self.parse_unmatched(block, records)
        records.forms = infer_forms(records, is_plain)
        return records


@kernel
def _read_priorities(
    data: Bytes, rests: Ints2D, parsed: Flags, levels: Bytes, is_5424: Flags
) -> None:
    """Consume `<PRI>`, and the version that marks RFC 5424, from each span of `rests`."""
    for record in range(len(rests)):
        start, end = rests[record, 0], rests[record, 1]
        if start < end and data[start] == _LESS_THAN:
            pos, priority = start + 1, 0
            while pos < min(end, start + 4) and _ZERO <= data[pos] <= _NINE:
                priority = priority * 10 + data[pos] - _ZERO
                pos += 1
            if start + 1 < pos < end and data[pos] == _GREATER_THAN and priority <= _MAX_PRIORITY:
                parsed[record], levels[record] = True, _LEVELS[priority & 7]
                start = pos + 1 + (pos + 1 < end and data[pos + 1] == _SPACE)
        if start + 3 < end and data[start] == _ONE and data[start + 1] == _SPACE:
            is_nil_time = data[start + 2] == _DASH and data[start + 3] == _SPACE
            if is_nil_time or (start + 6 < end and data[start + 6] == _DASH):
                is_5424[record] = True
                start += 2 + is_nil_time
        rests[record, 0] = start


@kernel_with(_nrt=False, forceinline=True)
def _find_word(data: Bytes, pos: int, end: int) -> tuple[int, int]:
    while pos < end and data[np.uint64(pos)] == _SPACE:
        pos += 1
    return pos, find_byte(data, pos, min(end, pos + _MAX_WORD_BYTES), _SPACE)


@kernel
def _skip_structured_data(data: Bytes, pos: int, end: int) -> int:
    quoted = False
    while pos < end:
        byte = data[pos]
        pos += 2 if byte == _BACKSLASH else 1
        quoted ^= byte == _QUOTE
        if byte == _CLOSE and not quoted and (pos == end or data[pos] != _OPEN):
            break
    return min(pos, end)


@kernel
def _read_names(
    data: Bytes,
    rests: Ints2D,
    flags: tuple[Flags, Flags, Flags],
    structured: Ints2D,
    fields: Ints2D,
) -> int:
    """Consume the host, program and pid from `rests`, leaving the messages. Count `fields`."""
    parsed, has_time, is_5424 = flags
    count = 0
    for record in range(len(rests)):
        if not parsed[record]:
            continue
        pos, end = rests[record, 0], rests[record, 1]
        name = _HOST
        while name <= (_MESSAGE_ID if is_5424[record] else _PROGRAM):
            start, stop = _find_word(data, pos, end)
            if start == stop:
                break
            if is_5424[record]:
                pos = stop
            else:
                # A tag is `program:`, `program[pid]:` or `program[pid]`.
                opening = find_byte(data, start, stop, _OPEN)
                closing = stop - 1 - (data[stop - 1] == _COLON)
                has_pid = start < opening < closing - 1 and data[closing] == _CLOSE
                if has_pid and _ZERO <= data[opening + 1] <= _NINE:
                    row = fields[count]
                    row[0], row[1], row[2], row[3] = record, _PID, opening + 1, closing
                    count += 1
                    name, pos, stop = _PROGRAM, stop, opening
                elif data[stop - 1] == _COLON:
                    name, pos, stop = _PROGRAM, stop, stop - 1
                elif name == _HOST and has_time[record] and stop < end:
                    pos = stop
                else:
                    break
            if stop > start + (data[start] == _DASH):
                row = fields[count]
                row[0], row[1], row[2], row[3] = record, name, start, stop
                count += 1
            name += 1
        pos, stop = _find_word(data, pos, end)
        if is_5424[record] and pos < end:
            if data[pos] == _OPEN:
                stop = _skip_structured_data(data, pos, end)
                structured[record, 0], structured[record, 1] = pos, stop
            if data[pos] == _OPEN or (stop == pos + 1 and data[pos] == _DASH):
                pos = min(stop + 1, end)
            if pos + 2 < end and (data[pos], data[pos + 1], data[pos + 2]) == _BOM:
                pos += 3
        rests[record, 0] = pos
    return count
