"""Web servers' access logs."""

import re

import numpy as np

from isolarm.api import Ints, Lines, Records
from isolarm.toolkit.simd import find_byte
from isolarm.toolkit.spans import Bytes, Flags, as_array
from isolarm.util.arrays import Ints2D
from isolarm.util.jit import kernel_with
from isolarm_plugins.parsers._logs.base import LogParser, measure_match_rate
from isolarm_plugins.parsers._logs.columns import Block, LogRecords, add_fields, create_records
from isolarm_plugins.parsers._logs.pairs import add_pair_fields

_NAMES = (
    *("host", "client", "user", "method", "path", "status", "bytes", "referrer", "agent"),
    *("forwarded_for", "latency", "upstream_latency"),
)
_HOST, _CLIENT, _USER, _METHOD, _PATH, _STATUS, _BYTES, _REFERRER, _AGENT = range(9)
_FORWARDED_FOR, _LATENCY, _UPSTREAM_LATENCY = range(9, 12)
_MAX_PREFIX_BYTES = 300
_UUID_BYTES = 36
_MAX_INSPECTED_FIELDS = 1000
_SPACE, _QUOTE, _BACKSLASH, _DASH, _OPEN, _CLOSE, _QUESTION, _EQUALS = b' "\\-[]?='
_COMMA, _POINT, _ZERO, _NINE, _M, _S = b",.09ms"
_LINE = re.compile(rb'(?:\S+ ){2,8}\[\d[^\]]{15,40}\] (?:\S+ )?"(?:[^"\\]|\\.)*+" \d{3} [\d-]')

kernel = kernel_with(_nrt=False)


class Access(LogParser):
    """The common and combined logs of nginx and Apache, with any further fields at the end."""

    @classmethod
    def sniff(cls, lines: Lines) -> float:
        return 0.95 * measure_match_rate(lines, _LINE.match)

    def read(self, block: Block) -> LogRecords:
        return read_access(block)


def read_access(block: Block) -> LogRecords:
    records = create_records(block)
    times, tails = np.zeros((2, len(records), 2), np.int64)
    fields = np.empty((len(records) * len(_NAMES), 4), np.int64)
    data = as_array(block.data)
    count = _scan_lines(data, block.lines, records.parsed, times, records.messages, tails, fields)
    add_fields(records, _NAMES, fields[:count])
    records.times = block.read_times(times)
    infer_latency_unit(records)
    add_pair_fields(block, records, tails)
    return records


def infer_latency_unit(records: Records, integer_unit: str | None = None) -> None:
    """Set the unit of `latency` from its first value: seconds if it has a decimal point."""
    if "latency" in records.field_names:
        fields = records.fields[:_MAX_INSPECTED_FIELDS]
        for start, end in fields[fields[:, 1] == records.field_names.index("latency")][:1, 2:]:
            if unit := "s" if _POINT in records.data[start:end] else integer_unit:
                records.units = {"latency": unit, "upstream_latency": unit}


@kernel
def _find_closing_quote(data: Bytes, pos: int, end: int) -> int:
    while True:
        first = pos
        pos = slashes = find_byte(data, pos, end, _QUOTE)
        while slashes > first and data[slashes - 1] == _BACKSLASH:
            slashes -= 1
        if pos == end or (pos - slashes) % 2 == 0:
            return pos
        pos += 1


@kernel
def _add_field(
    data: Bytes, fields: Ints, count: int, record: int, name: int, start: int, end: int
) -> int:
    """Append a field at index `count` unless it is empty or `-`. Return the new count."""
    if end <= start or (end == start + 1 and data[start] == _DASH):
        return count
    row = fields[np.uint64(count)]
    row[0], row[1], row[2], row[3] = record, name, start, end
    return count + 1


@kernel
def _scan_lines(
    data: Bytes,
    lines: Ints2D,
    parsed: Flags,
    times: Ints2D,
    messages: Ints2D,
    tails: Ints2D,
    fields: Ints2D,
) -> int:
    """Write `fields` and return their count. `tails` gets each line's key=value suffix."""
    count = 0
    for record in range(len(lines)):
        start, end = lines[record, 0], lines[record, 1]
        limit = min(end, start + _MAX_PREFIX_BYTES)
        if find_byte(data, start, limit, _QUOTE) == limit:
            continue
        first_end = second_end = user = opening = find_byte(data, start, limit, _SPACE)
        words = 1
        while opening + 1 < limit and data[opening + 1] != _OPEN:
            user, opening = opening + 1, find_byte(data, opening + 1, limit, _SPACE)
            words += 1
            second_end = opening if words == 2 else second_end
        closing = find_byte(data, opening, limit, _CLOSE)
        request = find_byte(data, closing, limit, _QUOTE) + 1
        if words < 2 or request > limit:
            continue
        request_end = _find_closing_quote(data, request, end)
        status = request_end + 2
        pos = find_byte(data, status, end, _SPACE)
        if pos != status + 3 or pos + 1 >= end or not _ZERO <= data[status] <= _NINE:
            continue

        parsed[record] = True
        times[record, 0], times[record, 1] = opening + 2, closing
        forwarded = data[first_end - 1] == _COMMA
        if words > 3 and not forwarded and data[first_end + 1] != _DASH:
            count = _add_field(data, fields, count, record, _HOST, start, first_end)
            start, first_end = first_end + 1, second_end
        count = _add_field(data, fields, count, record, _CLIENT, start, first_end - forwarded)
        count = _add_field(data, fields, count, record, _USER, user, opening)
        path = path_end = find_byte(data, request, request_end, _SPACE) + 1
        while path_end < request_end and data[path_end] != _SPACE and data[path_end] != _QUESTION:
            path_end += 1
        if path < request_end:
            count = _add_field(data, fields, count, record, _METHOD, request, path - 1)
            count = _add_field(data, fields, count, record, _PATH, path, path_end)
        messages[record, 0], messages[record, 1] = request, min(path_end, request_end)
        count = _add_field(data, fields, count, record, _STATUS, status, pos)
        start, pos = pos + 1, find_byte(data, pos + 1, end, _SPACE)
        name = _LATENCY if data[pos - 1] == _S else _BYTES  # some replace the size: `200 24ms`
        count = _add_field(data, fields, count, record, name, start, pos)

        next_text, next_number, extras = _REFERRER, _LATENCY, 0
        while pos + 1 < end:
            start = pos + 1
            quoted = data[start] == _QUOTE
            if quoted:
                start += 1
                stop = _find_closing_quote(data, start, end)
            else:
                stop = find_byte(data, start, end, _SPACE)
                if stop + 3 == end and data[stop + 1] == _M and data[stop + 2] == _S:
                    stop = end  # `24 ms`
            pos = stop + quoted
            if quoted and next_text <= _AGENT:
                count = _add_field(data, fields, count, record, next_text, start, stop)
                next_text += 1
                continue
            points = non_digits = 0
            for index in range(start, stop):
                points += data[index] == _POINT
                non_digits += not _ZERO <= data[index] <= _NINE
            extras += 1
            # An integer is Apache's %D only if it is the sole extra; others are sizes or ports.
            has_unit = (
                0 < non_digits - points <= 3
                and data[stop - 1] == _S
                and _ZERO <= data[start] <= _NINE
            )
            is_sole = extras == 1 and pos >= end
            if stop - start == _UUID_BYTES and data[start + 8] == _DASH and not quoted:
                extras -= 1  # a request id
            if has_unit or (non_digits == points and (points == 1 or (not points and is_sole))):
                if next_number <= _UPSTREAM_LATENCY:
                    count = _add_field(data, fields, count, record, next_number, start, stop)
                next_number += 1
            elif quoted and next_text == _FORWARDED_FOR and extras == 1:
                count = _add_field(data, fields, count, record, next_text, start, stop)
            elif not quoted and find_byte(data, start, stop, _EQUALS) < stop:
                tails[record, 0], tails[record, 1] = start, end
                break
    return count
