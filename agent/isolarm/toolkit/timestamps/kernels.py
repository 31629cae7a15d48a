"""Per-timestamp kernels: locate a timestamp, extract its shape, and apply its plan."""

import math
from typing import NamedTuple

import numpy as np

from isolarm.toolkit.simd import WIDTH, hash_bytes, match_range
from isolarm.toolkit.spans import Bytes
from isolarm.util.arrays import Floats, Ints, Ints2D, Ints3D
from isolarm.util.jit import kernel_with

# A plan has a row for each field: the start and end of its digits, and a constant to add.
YEAR, MONTH, DAY, HOUR, MINUTE, SECOND, FRACTION, EPOCH, ZONE_HOURS, ZONE_MINUTES = range(10)
# These rows use only the constant.
FRACTION_SCALE, ZONE_SIGN, HALF_DAY, KIND, START, END, ZONE_NAME = range(10, 17)
PLAN_ROWS = 17
NO_TIME, DATED, YEARLESS, DATELESS, UNIX, UNIX_CANDIDATE, UPTIME = range(7)
AM, PM = 1, 2

MAX_SHAPE = 160
HEADER_BYTES = 110
HEADER_WORDS = 7
DAY_SECONDS = 86400

_ZERO, _NINE, _SPACE, _COLON, _POINT, _PLUS, _MINUS, _UNDERSCORE = b"09 :.+-_"
_A, _F, _M, _T, _Z, _SLASH = b"AFMTZ/"
_OPEN, _CLOSE = b"[]"
_LOWER = 32
_SHAPE = np.frombuffer(bytes.maketrans(b"123456789", b"000000000"), np.uint8)
_ENDS_ZONE = np.isin(np.arange(256), list(b"ABCDKTZ"))
"""For each byte, whether a zone's abbreviation can end in it."""
_MONTH_DAYS = np.array([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
_DAYS_BEFORE = np.cumsum(_MONTH_DAYS) - _MONTH_DAYS
_DAYS_TO_1970 = 719163

kernel = kernel_with(_nrt=False)


class ParsedTimes(NamedTuple):
    local_times: Floats
    offsets: Floats
    """UTC offsets in seconds; NaN for a timestamp without a zone."""
    plan_indices: Ints
    plans: Ints3D


@kernel
def extract_shapes(data: Bytes, spans: Ints2D, text: Bytes, shapes: Ints2D, runs: Ints) -> int:
    """Write one shape to `text` for each run of spans of equal shape; return the count.

    `shapes` receives the spans of the shapes in `text`, and `runs` each span's index into those.
    """
    count = used = 0
    last = text[:0]
    for index in range(len(spans)):
        span = data[spans[index, 0] : spans[index, 1]]
        length = len(span) if len(span) <= MAX_SHAPE else 0
        differences = 1
        if count and length == len(last):
            differences = 0
            for pos in range(length):
                byte = np.uint8(_ZERO) if np.uint8(span[pos] - _ZERO) < 10 else span[pos]
                differences |= byte ^ last[pos]
        if differences:
            last = text[used : used + length]
            for pos in range(length):
                last[pos] = _SHAPE[span[pos]]
            shapes[count, 0], shapes[count, 1] = used, used + length
            used += length
            count += 1
        runs[index] = count - 1
    return count


@kernel
def _read_field(data: Bytes, start: int, plans: Ints, plan: int, field: int) -> int:
    value = 0
    for pos in range(start + plans[plan, field, 0], start + plans[plan, field, 1]):
        value = value * 10 + data[np.uint64(pos)] - _ZERO
    return int(value + plans[plan, field, 2])


@kernel
def _get_midnight(year: int, month: int, day: int) -> float:
    if not (1 <= month <= 12 and 1900 <= year <= 2200):
        return np.nan
    leap = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    if not 1 <= day <= _MONTH_DAYS[month] + (leap and month == 2):
        return np.nan
    past = year - 1
    days = past * 365 + past // 4 - past // 100 + past // 400
    days += _DAYS_BEFORE[month] + (leap and month > 2) + day
    return float((days - _DAYS_TO_1970) * DAY_SECONDS)


@kernel
def apply_plans(data: Bytes, spans: Ints2D, now: float, parsed: ParsedTimes) -> None:
    """Write each span's local time and UTC offset to `parsed`. Either may be NaN."""
    local_times, offsets, plan_indices, plans = parsed
    next_year = int(1971 + now / (365.2425 * DAY_SECONDS))
    for index in range(len(spans)):
        plan, start = plan_indices[index], spans[index, 0]
        kind = plans[plan, KIND, 2]
        local_times[index] = offsets[index] = np.nan
        if kind == NO_TIME:
            continue
        fraction = _read_field(data, start, plans, plan, FRACTION) / plans[plan, FRACTION_SCALE, 2]
        if kind >= UNIX:
            seconds = _read_field(data, start, plans, plan, EPOCH)
            is_plausible = kind != UNIX_CANDIDATE or 1e9 <= seconds <= now + 2 * DAY_SECONDS
            if seconds < 7e9 and is_plausible:
                local_times[index], offsets[index] = seconds + fraction, 0.0
            continue

        hour = _read_field(data, start, plans, plan, HOUR)
        minute = _read_field(data, start, plans, plan, MINUTE)
        second = _read_field(data, start, plans, plan, SECOND)
        if plans[plan, HALF_DAY, 2] and hour <= 12:
            hour = hour % 12 + 12 * (plans[plan, HALF_DAY, 2] == PM)
        clock = hour * 3600 + minute * 60 + second
        if clock > DAY_SECONDS or minute > 59 or second > 60:
            continue
        if plans[plan, ZONE_SIGN, 2]:
            minutes = 60 * _read_field(data, start, plans, plan, ZONE_HOURS)
            minutes += _read_field(data, start, plans, plan, ZONE_MINUTES)
            if minutes > 18 * 60:
                continue
            offsets[index] = 60 * minutes * plans[plan, ZONE_SIGN, 2]

        month = _read_field(data, start, plans, plan, MONTH)
        day = _read_field(data, start, plans, plan, DAY)
        midnight = np.nan
        if kind == DATED:
            year = _read_field(data, start, plans, plan, YEAR)
            if plans[plan, YEAR, 2] and year >= 2069:
                year -= 100
            midnight = _get_midnight(year, month, day)
        elif kind == YEARLESS:
            for year in range(next_year, next_year - 10, -1):
                midnight = _get_midnight(year, month, day)
                if midnight + clock <= now + DAY_SECONDS:
                    break
        else:
            midnight = 0.0
        local_times[index] = midnight + clock + fraction


@kernel
def _count_digits(line: Bytes, start: int) -> int:
    pos = start
    while pos < len(line) and np.uint8(line[np.uint64(pos)] - _ZERO) < 10:
        pos += 1
    return pos - start


@kernel
def _find_clock(line: Bytes, pos: int) -> int:
    """Return the end of the next clock's hour, or of a number as long as a Unix time; or 0."""
    limit = min(len(line), HEADER_BYTES)
    words = 0
    while pos < limit and words <= HEADER_WORDS:
        count = _count_digits(line, pos)
        if not count:
            words += line[pos] == _SPACE and pos > 0 and line[pos - 1] != _SPACE
            pos += 1
            continue
        before = line[pos - 1] if pos else _SPACE
        pos += count
        mark = line[pos] if pos < len(line) else 0
        next_digits = _count_digits(line, pos + 1) if count <= 8 else 0
        if 10 <= count <= 19 and before != _UNDERSCORE and before != _MINUS:
            return pos
        if count <= 2 and mark == _COLON and 1 <= next_digits <= 2:
            return pos
        in_brackets = next_digits == 6 and line[0] == _OPEN and pos + 7 < len(line)
        if in_brackets and mark == _POINT and line[pos + 7] == _CLOSE:  # dmesg's uptime
            return pos
        if count == next_digits == 2 and mark == _POINT and before != _POINT:  # 15.04.05
            if pos > 10 and _count_digits(line, pos - 5) == 2:
                return pos
        elif count >= 6 and next_digits == 6 and mark in (_SPACE, _T, _MINUS, _UNDERSCORE, _COLON):
            return pos + 7
    return 0


@kernel
def _find_stamp_end(line: Bytes, pos: int) -> int:
    """Return the end of the clock at `pos`, including any zone, year, AM or PM."""
    while pos < len(line):
        mark, count = line[pos], _count_digits(line, pos + 1)
        word = end = pos + (mark == _SPACE)
        while end < len(line) and _A <= line[end] & ~_LOWER <= _Z:
            end += 1
        if count and (_PLUS <= mark <= _POINT or mark == _COLON or (word > pos and count == 4)):
            pos += 1 + count
        elif word > pos and end == word and _count_digits(line, word + 1) >= 2:
            if line[word] != _PLUS and line[word] != _MINUS:
                break
            pos = word
        elif pos < word < end - 1 < len(line) - 2 and line[end] == _SLASH and line[word] <= _Z:
            while end < len(line) and (line[end] >= _A or _PLUS <= line[end] <= _NINE):
                end += 1  # an IANA name, such as Europe/Berlin
            pos = end
        elif word < end <= word + 4 and _ENDS_ZONE[line[end - 1]]:
            pos = end
        elif end == word + 2 and line[end - 1] & ~_LOWER == _M:
            if end < len(line) and _MINUS <= line[end] <= _NINE:  # a host, such as am-web1
                break
            pos = end
        else:
            break
    return pos


@kernel
def _find_head_start(line: Bytes, clock: int) -> int:
    """Return the start of the head that ends in `clock`, or -1 if it is a sentence.

    Hexadecimal ids and prose are excluded because they would give unboundedly many shapes.
    """
    start = letters = lower_count = 0
    while letters < clock and _A <= line[letters] & ~_LOWER <= _Z:
        letters += 1
    has_word = letters > 0 and line[letters] == _SPACE and line[letters - 1] > _Z
    is_hex_id = False
    for pos in range(clock):
        byte = line[pos]
        if byte == _SPACE:
            if has_word and 4 <= lower_count < pos and line[pos - lower_count - 1] == _SPACE:
                return -1
            start = pos + 1 if is_hex_id else start
            is_hex_id, lower_count = False, 0
        elif _A <= byte ^ _LOWER <= _Z:
            lower_count += 1
            if pos > 0 and not has_word and byte ^ _LOWER <= _F:
                is_hex_id |= _count_digits(line, pos - 1) > 0
        else:
            lower_count = 0
    return start


@kernel
def extend_to_clocks(
    data: Bytes, lines: Ints2D, heads: Ints2D, run_heads: Ints2D, runs: Ints
) -> int:
    """Extend each line's head to the end of the next candidate timestamp, or empty it.

    `run_heads` receives one head for each run of equal heads, and `runs` each line's index into
    that. Return the number of runs.
    """
    count = searched = start = end = shape = text_hash = 0
    for index in range(len(lines)):
        first = lines[index, 0]
        line = data[first : lines[index, 1]]
        is_same = 0 < end < min(len(line), WIDTH) and heads[index, 1] - first == searched
        # Reuse the previous line's head if the shape is equal and the timestamp is no longer.
        is_same = is_same and _hash_shape(data, first, end) == shape
        if not is_same or _find_stamp_end(line, end) != end:
            searched = heads[index, 1] - first
            clock = _find_clock(line, searched)
            start = _find_head_start(line, clock) if clock else -1
            start, end = (start, _find_stamp_end(line, clock)) if start >= 0 else (0, 0)
            shape, is_same = _hash_shape(data, first, end) if end < len(line) else 0, False
        previous_hash, text_hash = text_hash, hash_bytes(data, first, first + end, 0)
        if not is_same or text_hash != previous_hash:
            run_heads[count, 0], run_heads[count, 1] = first + start, first + end
            count += 1
        heads[index, 0], heads[index, 1] = first + start, first + end
        runs[index] = count - 1
    return count


@kernel
def broadcast_runs(
    parsed: ParsedTimes,
    runs: Ints,
    heads: Ints2D,
    rows: Ints,
    output: tuple[Floats, Floats, Ints2D],
) -> None:
    """Copy each run's time to its `rows`, with the timestamp's span in each row's head."""
    (run_times, run_offsets, plan_indices, plans), (local_times, offsets, spans) = parsed, output
    for index in range(len(rows)):
        row, run = np.uint64(rows[index]), np.uint64(runs[index])
        local_times[row], offsets[row] = run_times[run], run_offsets[run]
        if not math.isnan(local_times[row]):
            spans[row, 0] = heads[index, 0] + plans[plan_indices[run], START, 2]
            spans[row, 1] = heads[index, 0] + plans[plan_indices[run], END, 2]


@kernel_with(_nrt=False, forceinline=True)
def _hash_shape(data: Bytes, first: int, length: int) -> int:
    """Hash the shape of a head and the byte after it."""
    digits = match_range(data, first, first + length + 1, _ZERO, _NINE)
    return hash_bytes(data, first, first + length + 1, digits) + digits
