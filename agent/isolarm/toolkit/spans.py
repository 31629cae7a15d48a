"""Vectorized operations on spans: rows of (start, end) offsets into a byte buffer."""

import numpy as np
from numpy.typing import NDArray

from isolarm.toolkit.simd import WIDTH, find_lowest_bit, match_range
from isolarm.util.arrays import Floats, Ints, Ints2D
from isolarm.util.jit import kernel_with

Bytes = NDArray[np.uint8]
Flags = NDArray[np.bool_]

_EXACT_POWERS = 10.0 ** np.arange(23)
_MANTISSA_LIMIT = 2**53
_NEWLINE, _PLUS, _MINUS, _POINT, _ZERO, _NINE, _E = b"\n+-.09e"

kernel = kernel_with(_nrt=False)


def as_array(data: bytes) -> Bytes:
    return np.frombuffer(data, np.uint8)


def find_line_spans(data: bytes) -> Ints:
    """Return the span of each line of `data`, excluding its LF."""
    text = as_array(data)
    spans = np.empty((np.count_nonzero(text == _NEWLINE), 2), np.int64)
    _find_lines(text, spans)
    return spans


def decode_spans(data: bytes, spans: Ints) -> list[str]:
    return [data[start:end].decode(errors="replace") for start, end in spans.tolist()]


def parse_numbers(data: bytes, spans: Ints) -> Floats:
    """Parse each span as a decimal number; NaN where it is not one."""
    values = np.empty(len(spans))
    _parse_numbers(as_array(data), np.ascontiguousarray(spans), values)
    for index in np.flatnonzero(np.isinf(values)).tolist():
        values[index] = float(data[spans[index, 0] : spans[index, 1]])
    return values


def factorize_spans(data: bytes, spans: Ints) -> tuple[Ints, Ints]:
    """Return a code for each span, and the first span of each distinct text.

    Equal texts share a code. Codes count from 0 in order of first appearance.
    """
    spans = np.ascontiguousarray(spans)
    slots = np.full(2 << len(spans).bit_length(), -1, np.int32)
    codes, first_rows = np.empty((2, len(spans)), np.int64)
    count = _assign_codes(as_array(data), spans, slots, codes, first_rows)
    return codes, spans[first_rows[:count]]


@kernel
def _find_lines(data: Bytes, spans: Ints2D) -> None:
    count = start = 0
    for pos in range(0, len(data), WIDTH):
        breaks = match_range(data, pos, len(data), _NEWLINE, _NEWLINE)
        while breaks:
            end = pos + find_lowest_bit(breaks)
            spans[count, 0], spans[count, 1] = start, end
            count, start, breaks = count + 1, end + 1, breaks & breaks - 1


@kernel
def _parse_numbers(data: Bytes, spans: Ints2D, values: Floats) -> None:
    """Fill `values`. Infinity marks a number that needs Python's exactly rounded `float`."""
    for index in range(len(spans)):
        pos, end = spans[index, 0], spans[index, 1]
        negative = pos < end and data[pos] == _MINUS
        if negative or (pos < end and data[pos] == _PLUS):
            pos += 1
        mantissa = digits = exponent = 0
        past_point = False
        while pos < end:
            byte = data[np.uint64(pos)]
            if _ZERO <= byte <= _NINE:
                mantissa = min(mantissa * 10 + byte - _ZERO, _MANTISSA_LIMIT)
                digits += 1
                exponent -= past_point
            elif byte == _POINT and not past_point:
                past_point = True
            else:
                break
            pos += 1
        if pos + 1 < end and data[pos] | 32 == _E:
            sign = -1 if data[pos + 1] == _MINUS else 1
            pos += 2 if pos + 2 < end and (sign < 0 or data[pos + 1] == _PLUS) else 1
            power = 0
            while pos < end and _ZERO <= data[pos] <= _NINE:
                power = min(power * 10 + data[pos] - _ZERO, 9999)
                pos += 1
            exponent += sign * power
        if pos < end or digits == 0:
            values[index] = np.nan
        elif mantissa == _MANTISSA_LIMIT or abs(exponent) >= len(_EXACT_POWERS):
            values[index] = np.inf
        else:
            scale = _EXACT_POWERS[abs(exponent)]
            value = mantissa / scale if exponent < 0 else mantissa * scale
            values[index] = -value if negative else value


@kernel
def _assign_codes(
    data: Bytes, spans: Ints2D, slots: NDArray[np.int32], codes: Ints, first_rows: Ints
) -> int:
    count = 0
    for index in range(len(spans)):
        text = data[spans[index, 0] : spans[index, 1]]
        hash_value = np.uint64(len(text))
        for pos in range(len(text)):
            hash_value = hash_value * np.uint64(257) + np.uint64(text[pos])
        slot = np.int64(hash_value * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(33))
        while True:
            slot &= len(slots) - 1
            code = slots[slot]
            if code < 0:
                slots[slot] = codes[index] = count
                first_rows[count] = index
                count += 1
                break
            existing = data[spans[first_rows[code], 0] : spans[first_rows[code], 1]]
            if len(existing) == len(text):
                differences = 0
                for pos in range(len(text)):
                    differences |= existing[pos] ^ text[pos]
                if not differences:
                    codes[index] = code
                    break
            slot += 1
    return count
