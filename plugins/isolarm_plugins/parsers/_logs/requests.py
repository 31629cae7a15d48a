"""Finds an HTTP request in a text line of any layout: a method, a path and a nearby status."""

from http import HTTPStatus

import numpy as np

from isolarm.api import Ints
from isolarm.toolkit.log_fields import find_records_with
from isolarm.toolkit.simd import WIDTH, find_lowest_bit, match_range
from isolarm.toolkit.spans import Bytes, as_array
from isolarm.util.arrays import Array2D, Ints2D
from isolarm.util.jit import kernel_with
from isolarm_plugins.parsers._logs.columns import STANDALONE, LogRecords, add_fields

_NAMES = ("method", "path", "status")
_METHODS = np.array(
    [int.from_bytes(m) for m in b"GET POST PUT DELETE PATCH HEAD OPTIONS CONNECT PROPFIND".split()]
)
_PROXY_STATUSES = (419, 444, 460, 463, 495, 496, 497, 499, *range(520, 531), 561, 598, 599)
_IS_STATUS = np.isin(np.arange(1000), [*HTTPStatus, *_PROXY_STATUSES])
_IS_SEPARATOR = np.isin(np.arange(256), list(b" \t|\"'()[]<>,;"))
_SIZE_AND_TIME_UNITS = np.array(
    [int.from_bytes(unit) for unit in b"ms msec msecs s sec us B b bytes KB kB MB".split()]
)
_MAX_TOKENS_AFTER, _MAX_TOKENS_BEFORE = 12, 4
_A, _Z, _ZERO, _NINE, _SLASH, _QUESTION, _COLON, _POINT, _BAR = b"AZ09/?:.|"

kernel = kernel_with(_nrt=False)


def add_request_fields(records: LogRecords, lines: Ints) -> None:
    """Add `method`, `path` and `status` to the records whose span in `lines` has a request."""
    known = np.zeros((len(_NAMES), len(records)), np.bool_)
    for index, name in enumerate(_NAMES):
        known[index] = find_records_with(records, name.__eq__)
    fields = np.empty((len(_NAMES) * len(records), 4), np.int64)
    data = as_array(records.data)
    count = _scan_requests(data, lines, known, records.messages, records.roles, fields)
    add_fields(records, _NAMES, fields[:count])


@kernel
def _find_token(data: Bytes, pos: int, end: int) -> tuple[int, int, int]:
    """Return the start and end of the next token, and its last 8 bytes as an integer."""
    while pos < end and _IS_SEPARATOR[data[np.uint64(pos)]]:
        pos += 1
    start, code = pos, 0
    while pos < end and not _IS_SEPARATOR[data[np.uint64(pos)]]:
        code, pos = code << 8 | data[np.uint64(pos)], pos + 1
    return start, pos, code


@kernel
def _is_status(data: Bytes, start: int, stop: int, end: int) -> bool:
    """Return whether a token is a registered status code, with no unit after it."""
    if stop != start + 3 and not (stop == start + 4 and data[stop - 1] in (_COLON, _POINT)):
        return False
    code = 0
    for pos in range(start, start + 3):
        if not _ZERO <= data[pos] <= _NINE:
            return False
        code = code * 10 + data[pos] - _ZERO
    following = _find_token(data, stop, end)[2]
    for index in range(len(_SIZE_AND_TIME_UNITS)):
        if _SIZE_AND_TIME_UNITS[index] == following:
            return False
    return bool(_IS_STATUS[code])


@kernel
def _find_status(data: Bytes, first: int, method: int, pos: int, end: int) -> int:
    """Return the offset of the first status after `pos`, or else of one before `method`, or -1."""
    for _ in range(_MAX_TOKENS_AFTER):
        start, pos, _ = _find_token(data, pos, end)
        if _is_status(data, start, pos, end):
            return start
    start = method
    for _ in range(_MAX_TOKENS_BEFORE):
        while start > first and _IS_SEPARATOR[data[start - 1]]:
            start -= 1
        stop = start
        while start > first and not _IS_SEPARATOR[data[start - 1]]:
            start -= 1
        if _is_status(data, start, stop, end):
            return start
        if start == stop:
            break
        # A number before a level is an id, and one before prose is a count. "Not Found" is neither.
        is_level = stop > start + 2 and _A <= data[start] <= _Z and _A <= data[start + 2] <= _Z
        if is_level or (data[start] > _Z and data[stop] != _BAR):
            break
    return -1


@kernel
def _find_request(data: Bytes, first: int, end: int) -> tuple[int, int, int, int]:
    """Return the spans of the first method that a path or URL follows, and of that; or -1s."""
    for offset in range(first, end, WIDTH - 3):
        upper = match_range(data, offset, end, _A, _Z)
        starts = upper & upper >> 1 & upper >> 2 & ~(upper << 1) & (1 << WIDTH - 3) - 1
        while starts:
            pos = offset + find_lowest_bit(starts)
            starts &= starts - 1
            if pos > first and not _IS_SEPARATOR[data[pos - 1]]:
                continue
            method, method_end, code = _find_token(data, pos, min(end, pos + 9))
            for index in range(len(_METHODS)):
                if _METHODS[index] != code:
                    continue
                path, path_end, _ = _find_token(data, method_end, end)
                if path_end - path < 3 and path < end and data[path] != _SLASH:  # an arrow or dash
                    path, path_end, _ = _find_token(data, path_end, end)
                for slash in range(path, min(path + 7, path_end)):
                    if data[slash] == _SLASH and (slash == path or data[slash - 1] == _COLON):
                        return method, method_end, path, path_end
    return -1, -1, -1, -1


@kernel
def _scan_requests(
    data: Bytes,
    lines: Ints2D,
    known: Array2D[np.bool_],
    messages: Ints2D,
    roles: Bytes,
    fields: Ints2D,
) -> int:
    """Write the `fields` that are not yet `known`, and return their count."""
    count = 0
    for row in range(len(lines)):
        first, end = lines[row, 0], lines[row, 1]
        method, method_end, path, path_end = _find_request(data, first, end)
        if method < 0:
            continue
        status = -1 if known[2, row] else _find_status(data, first, method, path_end, end)
        query = path
        while query < path_end and data[query] != _QUESTION:
            query += 1
        for name in range(3 if status >= 0 else 2):
            if not known[name, row]:
                fields[count, 0], fields[count, 1] = row, name
                fields[count, 2] = (method, path, status)[name]
                fields[count, 3] = (method_end, query, status + 3)[name]
                count += 1
        if status >= 0 or known[2, row]:
            roles[row] = roles[row] or STANDALONE
            # If the line has only columns, its message is the request, as in an access log.
            if known[2, row] or messages[row, 0] > method:
                messages[row, 0], messages[row, 1] = method, query
    return count
