"""Parses durations that state their unit, such as `24ms`, `1m2.5s` and `3 seconds`."""

import itertools

import numpy as np

from isolarm.toolkit.simd import WIDTH, find_lowest_bit, match_range
from isolarm.toolkit.spans import Bytes, Flags, as_array
from isolarm.util.arrays import Floats, Ints, Ints2D
from isolarm.util.jit import kernel_with

_MILLISECONDS = {
    "ms msec msecs millis millisecond milliseconds": 1.0,
    "s sec secs second seconds": 1e3,
    "us usec usecs micros microsecond microseconds": 1e-3,
    "ns nsec nsecs nanos nanosecond nanoseconds": 1e-6,
    "m min mins minute minutes": 6e4,
    "h hr hrs hour hours": 3.6e6,
}
# The word before a duration in prose tells a measurement from a setting.
_MEASURING, _CONFIGURING = 1, 2
_CUES = {
    "in took taken duration elapsed time latency spent cost lasted total stopped": _MEASURING,
    "timeout every interval ttl within limit threshold than of to backoff sleep sleeping retry "
    "retrying again reconnecting restarting expires last": _CONFIGURING,
}
# `5m` may be a size and `09:00:05` a time; `5 s` is more often a setting than `5.2 s` or `5 ms`.
_INVALID, _AMBIGUOUS, _COARSE, _PRECISE = range(4)
_SPACE, _POINT, _COMMA, _COLON, _EQUALS, _ZERO, _NINE, _H, _M, _U, _P, _T = b" .,:=09hmuPT"
_OPEN, _CLOSE = b"[]"
_MICRO_SIGN, _GREEK_MU = (int.from_bytes(sign.encode()) for sign in "\u00b5\u03bc")
_BEFORE_NUMBER = np.isin(np.arange(256), list(b" \t([<:=|\"'"))


def _pack_word(word: str) -> int:
    """Return a code for `word`, with 5 bits for each letter."""
    return sum((ord(char) & 31) << 5 * index for index, char in enumerate(word[::-1]))


def _build_hash_table(table: dict[str, float] | dict[str, int]) -> tuple[Ints, Floats]:
    """Return the codes and values of the words of `table`, each at its code modulo the size."""
    entries = {_pack_word(word): value for words, value in table.items() for word in words.split()}
    sizes = itertools.count(len(entries))
    size = next(size for size in sizes if len({code % size for code in entries}) == len(entries))
    codes, values = np.zeros(size, np.int64), np.zeros(size)
    for code, value in entries.items():
        codes[code % size], values[code % size] = code, value
    return codes, values


_UNITS, _SCALES = _build_hash_table(_MILLISECONDS)
_CUE_WORDS, _CUE_KINDS = _build_hash_table(_CUES)
_IN, _TIME = map(_pack_word, ("in", "time"))

kernel = kernel_with(_nrt=False)


def fill_durations(data: bytes, spans: Ints, is_duration: Flags, values: Floats) -> None:
    """Replace each NaN in `values` whose span is a duration with its milliseconds.

    The forms `5m`, `2h` and `00:00:05` are accepted only where `is_duration` is set.
    """
    _fill_durations(as_array(data), np.ascontiguousarray(spans), is_duration, values)


def find_durations(data: bytes, lines: Ints) -> Ints:
    """Return the span of the measured duration in each line of prose, or (0, 0).

    It is the first that follows a word such as "took", or else the first that is precise.
    """
    spans = np.zeros((len(lines), 2), np.int64)
    _find_durations(as_array(data), np.ascontiguousarray(lines), spans)
    return spans


@kernel
def _scan_duration(data: Bytes, pos: int, end: int) -> tuple[float, int, int]:
    """Return the milliseconds, the end and the form of the duration that starts at `pos`."""
    is_iso = pos + 3 < end and data[pos] == _P and data[pos + 1] == _T  # PT1M2.5S
    pos += 2 * is_iso
    total, clock, stop, form = 0.0, -1.0, pos, _INVALID
    while pos < end and _ZERO <= data[pos] <= _NINE:
        number = divisor = 0.0
        while pos < end:
            byte = data[pos]
            if _ZERO <= byte <= _NINE:
                number, divisor = number * 10 + (byte - _ZERO), divisor * 10
            elif divisor or pos + 1 == end or not _ZERO <= data[pos + 1] <= _NINE:
                break
            elif byte == _POINT:
                divisor = 1.0
            elif byte == _COMMA:  # groups thousands if three digits follow
                divisor = 0.0 if pos + 3 < end and _ZERO <= data[pos + 3] <= _NINE else 1.0
            else:
                break
            pos += 1
        number /= max(divisor, 1.0)
        if pos < end and data[pos] == _COLON and not form:
            clock, pos = (max(clock, 0.0) + number) * 60, pos + 1
            continue
        if clock >= 0:
            return (clock + number) * 1e3, pos, _AMBIGUOUS
        pos += pos < end and data[pos] == _SPACE
        unit = 0
        if pos + 2 < end and data[pos] * 256 + data[pos + 1] in (_MICRO_SIGN, _GREEK_MU):
            unit, pos = _U & 31, pos + 2
        while pos < end and np.uint8((data[pos] | 32 * is_iso) - 97) < 26:
            unit, pos = unit << 5 | data[pos] & 31, pos + 1
        slot = unit % len(_UNITS)
        scale = _SCALES[slot] if _UNITS[slot] == unit else 0.0
        if not scale:
            break
        if unit < 32 and scale > 1e3 and not (form or is_iso):
            form = _AMBIGUOUS
        else:
            form = _PRECISE if divisor or scale < 1e3 or form else _COARSE
        total, stop = total + number * scale, pos
        if scale <= 1e3:
            break
        pos += pos < end and data[pos] == _SPACE
    return total, stop, form


@kernel
def _fill_durations(data: Bytes, spans: Ints2D, is_duration: Flags, values: Floats) -> None:
    for row in range(len(spans)):
        if np.isnan(values[row]):
            milliseconds, stop, form = _scan_duration(data, spans[row, 0], spans[row, 1])
            if stop == spans[row, 1] and form + is_duration[row] > _AMBIGUOUS:
                values[row] = milliseconds


@kernel
def _read_cue(data: Bytes, first: int, pos: int) -> tuple[int, int, int]:
    """Return the code, the kind of cue (or 0) and the start of the word before `pos`."""
    while pos > first and _BEFORE_NUMBER[data[pos - 1]]:
        pos -= 1
    word = shift = 0
    while pos > first and shift < 60 and np.uint8((data[pos - 1] | 32) - 97) < 26:
        word, shift, pos = word | (data[pos - 1] & 31) << shift, shift + 5, pos - 1
    slot = word % len(_CUE_WORDS)
    return word, int(_CUE_KINDS[slot]) if _CUE_WORDS[slot] == word else 0, pos


@kernel
def _find_durations(data: Bytes, lines: Ints2D, spans: Ints2D) -> None:
    for row in range(len(lines)):
        first, end, has_cue = lines[row, 0], lines[row, 1], False
        for offset in range(first, end, WIDTH - 3):
            # The last digits of the numbers that the initial of a unit follows.
            initials = match_range(data, offset, end, _M, _U)
            initials |= match_range(data, offset, end, _H, _H)
            initials |= match_range(data, offset, end, _MICRO_SIGN >> 8, _GREEK_MU >> 8)
            initials |= match_range(data, offset, end, _SPACE, _SPACE) & initials >> 1
            candidates = match_range(data, offset, end, _ZERO, _NINE) & initials >> 1
            candidates &= (1 << WIDTH - 3) - 1
            while candidates and not has_cue:
                start = offset + find_lowest_bit(candidates)
                candidates &= candidates - 1
                while start > first and (
                    _ZERO <= data[start - 1] <= _NINE or data[start - 1] in (_POINT, _COMMA)
                ):
                    start -= 1
                if start > first and not _BEFORE_NUMBER[data[start - 1]]:
                    continue
                _, stop, form = _scan_duration(data, start, end)
                if form <= _AMBIGUOUS or (stop < end and _ZERO <= data[stop] <= _NINE):
                    continue
                if stop + 1 < end and data[stop] == _CLOSE and data[stop + 1] == _OPEN:
                    continue  # an uptime in a header: [12.345s][info]
                word, cue, word_start = _read_cue(data, first, start)
                if word == _IN:  # "retrying in 5 s"
                    cue = max(cue, _read_cue(data, first, word_start)[1])
                is_pair = start > first + 1 and _EQUALS in (data[start - 1], data[start - 2])
                if is_pair and word != _TIME:  # the value is a field of its own
                    continue
                if cue == _MEASURING or (form == _PRECISE and not (cue or spans[row, 1])):
                    spans[row, 0], spans[row, 1], has_cue = start, stop, cue == _MEASURING
