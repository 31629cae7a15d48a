"""Tokenizers for JSON, LTSV and key=value text.

All write `pairs`: rows of record, key, and the start and end of the value. A key is an index into
`keys`, whose rows hold the parent key, the start and end of the key's text, and its hash.
"""

import numpy as np

from isolarm.api import Ints
from isolarm.toolkit.simd import find_byte, find_lowest_bit, match_range
from isolarm.toolkit.spans import Bytes, Flags
from isolarm.util.arrays import Ints2D, Ints3D
from isolarm.util.jit import kernel_with

MAX_KEYS = 4096
MAX_KEY_BYTES = 128
MAX_DEPTH = 8
SLOTS = 2 * MAX_KEYS
PARENT, KEY_START, KEY_END, HASH = range(4)
KEYS, PAIRS, ESCAPED, DROPPED = range(4)
"""Indices into `counts`."""
MESSAGE, TIME, LEVEL = range(3)

_SPACE, _QUOTE, _BACKSLASH, _COLON, _COMMA, _EQUALS, _NEWLINE, _POINT = b' "\\:,=\n.'
_OPEN, _CLOSE, _OPEN_LIST, _CLOSE_LIST, _ZERO, _NINE = b"{}[]09"
_APOSTROPHE, _TAB, _M, _N, _S, _U = b"'\tmnsu"


def _build_byte_set(members: bytes) -> Flags:
    return np.isin(np.arange(256), list(members))


_LETTERS = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
_IN_WORD = _build_byte_set(_LETTERS + b"0123456789_")
_IN_KEY = _build_byte_set(_LETTERS + b"0123456789_.-@")
_BEFORE_KEY = _build_byte_set(b" \t,;([{|")
_AFTER_VALUE = _build_byte_set(b",;)]}.")
_AFTER_SCALAR = _build_byte_set(b" \t\r,}")
_ESCAPES = np.zeros(256, np.uint8)
_ESCAPES[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX = np.array([int(chr(b), 16) if b in b"0123456789abcdefABCDEF" else -1 for b in range(256)])

_Output = tuple[Ints2D, Ints, Ints, Ints2D, Ints]
"""`pairs`, `escapes`, the hash table `slots`, `keys` and `counts`."""

kernel = kernel_with(_nrt=False)


@kernel
def _skip_blanks(data: Bytes, pos: int, end: int) -> int:
    while pos < end and data[np.uint64(pos)] <= _SPACE:
        pos += 1
    return pos


@kernel
def _find_closing_quote(data: Bytes, pos: int, end: int) -> tuple[int, bool]:
    """Return the closing quote's offset (at least `end` if absent), and if it has escapes."""
    escaped = False
    while pos < end:
        marks = match_range(data, pos, end, _QUOTE, _QUOTE)
        marks |= match_range(data, pos, end, _BACKSLASH, _BACKSLASH)
        pos = min(pos + find_lowest_bit(marks), end)
        if marks:
            if data[np.uint64(pos)] == _QUOTE:
                break
            pos, escaped = pos + 2, True
    return pos, escaped


@kernel
def _intern_key(
    data: Bytes, start: int, end: int, parent: int, slots: Ints, keys: Ints, counts: Ints
) -> int:
    """Return the index of a key, adding it if new; -1 if it is too long or `keys` is full."""
    code = parent * 0x1E3779B97F4A7C15 + 0x4BF29CE484222325
    for pos in range(start, end):
        code = (code ^ data[np.uint64(pos)]) * 0x100000001B3
    slot = code >> 20 ^ code
    while True:
        slot &= SLOTS - 1
        key = int(slots[slot])
        if key < 0:
            break
        if keys[key, HASH] == code and keys[key, PARENT] == parent:
            return key
        slot += 1
    key = int(counts[KEYS])
    if key == MAX_KEYS or end - start > MAX_KEY_BYTES:
        counts[DROPPED] += 1
        return -1
    slots[slot], counts[KEYS] = key, key + 1
    keys[key, PARENT], keys[key, HASH] = parent, code
    keys[key, KEY_START], keys[key, KEY_END] = start, end
    return key


@kernel
def _skip_nested(data: Bytes, pos: int, end: int) -> int:
    depth = 0
    while pos < end:
        byte = data[pos]
        if byte == _QUOTE:
            pos, _ = _find_closing_quote(data, pos + 1, end)
        depth += int(byte | 32 == _OPEN) - int(byte | 32 == _CLOSE)  # braces and brackets alike
        pos += 1
        if not depth:
            break
    return min(pos, end)


@kernel
def scan_json(data: Bytes, lines: Ints2D, parsed: Flags, output: _Output) -> None:
    """Parse each line as an object. `escapes` receives the pairs that need unescaping."""
    pairs, escapes, slots, keys, counts = output
    for record in range(len(lines)):
        end = lines[record, 1]
        pos = _skip_blanks(data, lines[record, 0], end)
        if pos < end and data[pos] == _OPEN_LIST:  # an array with one object on each line
            pos += 1
        count, escaped_count = counts[PAIRS], counts[ESCAPED]
        parent, depth = -1, int(pos < end and data[pos] == _OPEN)
        is_complete = False
        pos += 1
        while depth and pos < end:
            byte = data[np.uint64(pos)]
            pos += 1
            if byte != _QUOTE:
                if byte == _CLOSE:
                    depth -= 1
                    is_complete = depth == 0
                    parent = keys[parent, PARENT] if depth else -1
                elif byte != _COMMA and byte > _SPACE:
                    break
                continue
            key_start = pos
            key_end, _ = _find_closing_quote(data, pos, end)
            pos = _skip_blanks(data, key_end + 1, end)
            if pos >= end or data[np.uint64(pos)] != _COLON:
                break
            start = pos = _skip_blanks(data, pos + 1, end)
            if pos == end:
                break
            key = _intern_key(data, key_start, key_end, parent, slots, keys, counts)
            byte = data[np.uint64(pos)]
            escaped = False
            if byte == _QUOTE:
                start += 1
                stop, escaped = _find_closing_quote(data, start, end)
                pos = stop + 1
            elif byte == _OPEN and key >= 0 and depth < MAX_DEPTH:
                parent, depth, pos = key, depth + 1, pos + 1
                continue
            elif byte | 32 == _OPEN:
                stop = pos = _skip_nested(data, pos, end)
            else:
                while pos < end and not _AFTER_SCALAR[data[np.uint64(pos)]]:
                    pos += 1
                stop = pos
                if byte == _N:  # null
                    continue
            if key >= 0:
                if escaped:
                    escapes[escaped_count] = count
                    escaped_count += 1
                row = pairs[np.uint64(count)]
                row[0], row[1], row[2], row[3] = record, key, start, stop
                count += 1
        while pos < end and (_AFTER_SCALAR[data[pos]] or data[pos] == _CLOSE_LIST):
            pos += 1
        parsed[record] = is_complete and pos == end
        if parsed[record]:
            counts[PAIRS], counts[ESCAPED] = count, escaped_count


@kernel
def _find_next_key(data: Bytes, first: int, end: int) -> int:
    """Return the start of the next word that precedes `=`, or `end`."""
    start = find_byte(data, first, end, _EQUALS)
    while first < start < end and _IN_KEY[data[np.uint64(start - 1)]]:
        start -= 1
    return start


@kernel
def _find_unit_end(data: Bytes, pos: int, end: int) -> int:
    """Return the end of ` s` or ` ms` if that follows a number that ends at `pos`; else `pos`."""
    if pos + 1 >= end or data[pos] != _SPACE or np.uint8(data[pos - 1] - _ZERO) >= 10:
        return pos
    last = pos + 1 + (data[pos + 1] == _M)
    if last < end and data[last] == _S:
        after = data[last + 1] if last + 1 < end else _SPACE
        return last + 1 if after == _SPACE or _AFTER_VALUE[after] else pos
    return pos


@kernel
def scan_equals(data: Bytes, lines: Ints2D, parsed: Flags, output: _Output, prose: bool) -> None:
    """Parse key=value pairs. A line matches if it starts with one and they outnumber words.

    With `prose`, pairs are accepted anywhere.
    """
    pairs, escapes, slots, keys, counts = output
    for record in range(len(lines)):
        first, end = lines[record, 0], lines[record, 1]
        count, escaped_count = counts[PAIRS], counts[ESCAPED]
        pos, words = _skip_blanks(data, first, end), 0
        while pos < end and (prose or not words or count > counts[PAIRS]):
            key_start = pos = _find_next_key(data, pos, end) if prose else pos
            while pos < end and _IN_KEY[data[np.uint64(pos)]]:
                pos += 1
            key_end, escaped = pos, False
            if pos == key_start:
                pos += 1
                continue
            is_separate = key_start == first or _BEFORE_KEY[data[key_start - 1]]
            if not (pos < end and data[pos] == _EQUALS and is_separate):
                words += 1
                continue
            start = stop = pos = pos + 1
            if pos < end and data[pos] == _QUOTE:
                stop, escaped = _find_closing_quote(data, start + 1, end)
            elif pos < end and data[pos] == _APOSTROPHE:
                stop = find_byte(data, start + 1, end, _APOSTROPHE)
                while stop + 1 < end and _IN_WORD[data[stop + 1]]:  # as in "can't"
                    stop = find_byte(data, stop + 1, end, _APOSTROPHE)
                stop = stop if stop < end else start
            if stop > start:
                start, stop = start + 1, min(stop, end)
                pos = stop + 1
            else:
                while pos < end and data[np.uint64(pos)] > _SPACE:
                    pos += 1
                    if prose and data[pos - 1] == _COMMA:
                        break
                stop = pos = _find_unit_end(data, pos, end)
                while prose and stop > start and _AFTER_VALUE[data[stop - 1]]:
                    stop -= 1
            key = _intern_key(data, key_start, key_end, -1, slots, keys, counts)
            if key >= 0:
                if escaped:
                    escapes[escaped_count] = count
                    escaped_count += 1
                row = pairs[np.uint64(count)]
                row[0], row[1], row[2], row[3] = record, key, start, stop
                count += 1
        parsed[record] = count - counts[PAIRS] > (0 if prose else words)
        if parsed[record]:
            counts[PAIRS], counts[ESCAPED] = count, escaped_count


@kernel
def scan_ltsv(data: Bytes, lines: Ints2D, parsed: Flags, output: _Output) -> None:
    """Parse tab-separated key:value pairs. A line matches if it consists of two or more."""
    pairs, _, slots, keys, counts = output
    for record in range(len(lines)):
        pos, end, count = lines[record, 0], lines[record, 1], counts[PAIRS]
        while pos < end:
            colon = pos
            while colon < end and _IN_KEY[data[np.uint64(colon)]]:
                colon += 1
            if colon in (pos, end) or data[colon] != _COLON:
                break
            stop = find_byte(data, colon, end, _TAB)
            key = _intern_key(data, pos, colon, -1, slots, keys, counts)
            if key >= 0:
                row = pairs[np.uint64(count)]
                row[0], row[1], row[2], row[3] = record, key, colon + 1, stop
                count += 1
            pos = stop + 1
        parsed[record] = pos >= end and count > counts[PAIRS] + 1
        if parsed[record]:
            counts[PAIRS] = count


@kernel
def _parse_code_unit(data: Bytes, pos: int, end: int) -> int:
    """Return the value of the \\uXXXX escape at `pos`, or a negative number."""
    if pos + 6 > end or data[pos] != _BACKSLASH or data[pos + 1] != _U:
        return -1
    code = 0
    for digit in range(pos + 2, pos + 6):
        code = code << 4 | _HEX[data[digit]]
    return code


@kernel
def unescape_values(data: Bytes, pairs: Ints2D, escapes: Ints, extra: Bytes) -> int:
    """Unescape values into `extra`, and point their pairs at it, as if appended to `data`."""
    used = 0
    for pair in escapes:
        pos, end = pairs[pair, 2], pairs[pair, 3]
        pairs[pair, 2] = len(data) + used
        while pos < end:
            byte = data[np.uint64(pos)]
            code = _parse_code_unit(data, pos, end) if byte == _BACKSLASH else -1
            if code < 0:
                if byte == _BACKSLASH and pos + 1 < end and _ESCAPES[data[pos + 1]]:
                    pos += 1
                    byte = _ESCAPES[data[pos]]
                extra[np.uint64(used)] = byte
                pos, used = pos + 1, used + 1
                continue
            pos += 6
            if 0xD800 <= code < 0xE000:
                low = _parse_code_unit(data, pos, end)
                if code < 0xDC00 <= low < 0xE000:
                    code = 0x10000 + ((code & 0x3FF) << 10 | low & 0x3FF)
                    pos += 6
                else:
                    code = 0xFFFD
            extra_bytes = int(code >= 0x80) + int(code >= 0x800) + int(code >= 0x10000)
            prefix = 0xFF80 >> extra_bytes & 0xFF if extra_bytes else 0
            extra[used] = prefix | code >> 6 * extra_bytes
            for index in range(1, extra_bytes + 1):
                extra[used + index] = 0x80 | code >> 6 * (extra_bytes - index) & 0x3F
            used += extra_bytes + 1
        pairs[pair, 3] = len(data) + used
    return used


@kernel
def extract_roles(
    data: Bytes, raw_bytes: int, pairs: Ints2D, roles: Ints2D, winners: Ints2D, columns: Ints3D
) -> int:
    """Move each record's message, time and level to `columns`; return the pairs remaining.

    `roles` holds each key's role, or -1, and its rank. The lowest rank wins a contested role.
    """
    remaining = first = 0
    while first < len(pairs):
        record = pairs[first, 0]
        winners[0, 0] = winners[1, 0] = winners[2, 0] = -1
        last = first
        while last < len(pairs) and pairs[last, 0] == record:
            role, rank = roles[pairs[last, 1], 0], roles[pairs[last, 1], 1]
            if role >= 0 and (winners[role, 0] < 0 or rank < winners[role, 1]):
                winners[role, 0], winners[role, 1] = last, rank
            last += 1
        for pair in range(first, last):
            key, start, end = pairs[pair, 1], pairs[pair, 2], pairs[pair, 3]
            role = roles[key, 0]
            is_winner, stop = role >= 0 and winners[role, 0] == pair, end
            if is_winner:
                if role == MESSAGE and start >= raw_bytes:  # only an escape can hold a line break
                    stop = find_byte(data, min(start + 1, end), end, _NEWLINE)
                columns[role, record, 0], columns[role, record, 1] = start, stop
            if not is_winner or stop + 1 < end:  # a multi-line message also stays, as a field
                row = pairs[np.uint64(remaining)]
                row[0], row[1], row[2], row[3] = record, key, start, end
                remaining += 1
        first = last
    return remaining
