"""Find the exception and the innermost frame of the stack trace in a log record.

A trace follows the record's first line, or is in a field. Python lists the innermost frame last,
followed by the exception. Other runtimes list the exception, then the innermost frame; Java's last
`Caused by:` is the root cause.
"""

import re
from dataclasses import replace

import numpy as np

from isolarm.api import Ints, Level, Records
from isolarm.api.findings import RaisedException
from isolarm.engine.logs.excerpts import make_excerpt
from isolarm.engine.logs.record_groups import Bools
from isolarm.engine.logs.settings import MeasureSettings
from isolarm.toolkit.simd import find_byte
from isolarm.toolkit.spans import Bytes, as_array
from isolarm.util.arrays import Ints2D
from isolarm.util.jit import kernel_with

_NEWLINE, _TAB, _SPACE, _COLON, _BAR, _HASH, _PARENTHESIS, _ZERO, _NINE = b"\n\t :|#(09"
_PYTHON_FRAME, _AT, _FROM, _CAUSED_BY, _GO_FILE, _RUBY_METHOD = (
    np.frombuffer(text, np.uint8)
    for text in (b'File "', b"at ", b"from ", b"Caused by: ", b".go:", b":in ")
)
_GOROUTINE, _SIGNAL, _PHP_HEADER, _LARAVEL_HEADER = (
    np.frombuffer(text, np.uint8)
    for text in (b"goroutine ", b"[signal ", b"Stack trace:", b"[stacktrace]")
)
_MIN_TRACE_BYTES = 30
# Parts are cut by word count, so that values of different lengths give the same template.
_MAX_PART_WORDS, _MAX_PART_BYTES = 14, 300
_MAX_EXCERPT_LENGTH = 160
_TYPE_PATTERN = re.compile(
    r"(?<![\w.\\$:])(?:[\w$]+(?:[.\\]|::))*[\w$]*(?:Error|Exception)\b|^[\w.$]+(?=: )"
)

_kernel = kernel_with(_nrt=False)


def locate_exceptions(records: Records, selected: Bools | bool = True) -> tuple[Ints, Ints]:
    """Return the indices of the `selected` records with a trace, and a row of two spans for each.

    The spans are the exception's line and the frame. Info and debug records are not searched.
    """
    levels = records.levels
    candidates = (levels != Level.INFO.value) & (levels != Level.DEBUG.value) & selected
    if not candidates.any():
        return np.empty(0, np.int64), np.empty((0, 4), np.int64)
    bounds, is_found = np.empty((len(records), 4), np.int64), np.zeros(len(records), np.bool_)
    lines, fields = np.ascontiguousarray(records.lines), np.ascontiguousarray(records.fields)
    _scan_records(as_array(records.data), lines, fields, candidates, bounds, is_found)
    return np.flatnonzero(is_found), bounds[is_found]


def extend_messages(records: Records, indices: Ints, bounds: Ints) -> Records:
    """Return `records` with `message | exception | frame` as the messages of `indices`."""
    if not len(indices):
        return records
    parts = np.column_stack([records.messages[indices], bounds])
    lengths = np.minimum(parts[:, 1::2] - parts[:, ::2], _MAX_PART_BYTES) + len(" | ")
    output, joined = np.empty(lengths.sum(), np.uint8), np.empty((len(indices), 2), np.int64)
    size = _join_parts(as_array(records.data), parts, output, joined)
    messages = records.messages.copy()
    messages[indices] = joined + len(records.data)
    return replace(records, data=records.data + output[:size].tobytes(), messages=messages)


def read_exception(data: bytes, bounds: Ints, settings: MeasureSettings) -> RaisedException:
    """Return the masked exception of one row of `locate_exceptions`."""
    line = make_excerpt(data, bounds[:2], settings)
    frame = make_excerpt(data, bounds[2:], settings, _MAX_EXCERPT_LENGTH)
    match = _TYPE_PATTERN.search(line)
    # Ruby puts the type last: `divided by 0 (ZeroDivisionError)`.
    message = line[match.end() :].lstrip(":) ") or line[: match.start()] if match else line
    # Rails puts the message in parentheses.
    message = re.sub(r"^\((.*)\):$", r"\1", message)
    return RaisedException(
        match[0] if match else None, message.rstrip("( ")[:_MAX_EXCERPT_LENGTH], frame
    )


@_kernel
def _has_prefix(data: Bytes, start: int, end: int, prefix: Bytes) -> bool:
    if end - start < len(prefix):
        return False
    length = 0
    while length < len(prefix) and data[start + length] == prefix[length]:
        length += 1
    return length == len(prefix)


@_kernel
def _contains(data: Bytes, start: int, end: int, text: Bytes) -> bool:
    while start < end and not _has_prefix(data, start, end, text):
        start = find_byte(data, start + 1, end, text[0])
    return start < end


@_kernel
def _find_frame(data: Bytes, start: int, first: int, end: int) -> int:
    """Return where the frame starts in a line whose text starts at `first`, or -1 if it is none."""
    if first > start and _has_prefix(data, first, end, _AT):
        has_location = min(
            find_byte(data, first, end, _PARENTHESIS), find_byte(data, first, end, _COLON)
        )
        return first + len(_AT) if has_location < end else -1
    if first + 2 < end and data[first] == _HASH and _ZERO <= data[first + 1] <= _NINE:
        return min(find_byte(data, first, end, _SPACE) + 1, end)
    if _contains(data, first, end, _RUBY_METHOD):
        return first + len(_FROM) if _has_prefix(data, first, end, _FROM) else first
    return -1


@_kernel
def _is_trace_header(data: Bytes, start: int, end: int) -> bool:
    """Return whether the line is one that separates an exception from its frames."""
    return (
        _has_prefix(data, start, end, _GOROUTINE)
        or _has_prefix(data, start, end, _SIGNAL)
        or _has_prefix(data, start, end, _PHP_HEADER)
        or _has_prefix(data, start, end, _LARAVEL_HEADER)
    )


@_kernel
def _scan_trace(data: Bytes, start: int, stop: int, bounds: Ints) -> bool:
    """Write the two spans of the trace in `data[start:stop]` to `bounds`; False if it has none."""
    heading = heading_end = previous_heading = previous_heading_end = start
    frame = frame_end = -1
    is_found, is_first_line, needs_frame = False, True, True
    while start < stop:
        end, first = find_byte(data, start, stop, _NEWLINE), start
        while first < end and data[first] in (_SPACE, _TAB):
            first += 1
        offset = -1 if is_first_line else _find_frame(data, start, first, end)
        if first > start and _has_prefix(data, first, end, _PYTHON_FRAME):
            frame, frame_end, needs_frame = first, end, False
        elif first > start and needs_frame and _contains(data, first, end, _GO_FILE):
            # Go names the function on the line before its file.
            bounds[0], bounds[1] = previous_heading, previous_heading_end
            bounds[2], bounds[3] = heading, heading_end
            is_found, needs_frame = True, False
        elif offset >= 0:
            if needs_frame:
                bounds[0], bounds[1], bounds[2], bounds[3] = heading, heading_end, offset, end
                is_found, needs_frame = True, False
        elif first == start and start < end and frame >= 0:
            bounds[0], bounds[1], bounds[2], bounds[3] = start, end, frame, frame_end
            is_found, frame = True, -1
        elif first == start and start < end and not _is_trace_header(data, start, end):
            previous_heading, previous_heading_end = heading, heading_end
            heading, heading_end = start, end
            if _has_prefix(data, start, end, _CAUSED_BY):
                heading, needs_frame = start + len(_CAUSED_BY), True
        start, is_first_line = end + 1, False
    return is_found


@_kernel
def _scan_records(
    data: Bytes, lines: Ints2D, fields: Ints2D, candidates: Bools, bounds: Ints2D, is_found: Bools
) -> None:
    """Search the lines and then the fields of `candidates`, and fill `bounds` where `is_found`."""
    for index in range(len(lines)):
        start, end = lines[index, 0], lines[index, 1]
        if candidates[index] and find_byte(data, start, end, _NEWLINE) < end:
            is_found[index] = _scan_trace(data, start, end, bounds[index])
    for row in range(len(fields)):
        start, end = fields[row, 2], fields[row, 3]
        if end - start >= _MIN_TRACE_BYTES:
            index = fields[row, 0]
            is_open = candidates[index] and not is_found[index]
            if is_open and find_byte(data, start, end, _NEWLINE) < end:
                is_found[index] = _scan_trace(data, start, end, bounds[index])


@_kernel
def _join_parts(data: Bytes, parts: Ints2D, output: Bytes, joined: Ints2D) -> int:
    """Copy each row's three spans to `output`, write its span to `joined`, and return the size."""
    size = 0
    for row in range(len(parts)):
        joined[row, 0] = size
        for column in range(0, 6, 2):
            start, end = parts[row, column], parts[row, column + 1]
            if column == 2 and start < parts[row, 1] and parts[row, 0] < end:
                # The exception is the record's first line, and so is in its message.
                continue
            if column:
                output[size], output[size + 1], output[size + 2] = _SPACE, _BAR, _SPACE
                size += 3
            word_count = 0
            for offset in range(start, min(end, start + _MAX_PART_BYTES)):
                word_count += data[offset] == _SPACE
                if word_count == _MAX_PART_WORDS:
                    break
                output[size] = data[offset]
                size += 1
        joined[row, 1] = size
    return size
