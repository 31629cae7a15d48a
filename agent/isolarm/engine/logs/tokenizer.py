"""Kernels that tokenize a message and look up its template.

A token is a word, or a run of values: numbers, ids, paths, host names, dates and whatever follows
`=`. Punctuation only separates tokens. Each token has a term, a hash of its text and position,
and a message's key is the sum of its terms and its token count. The key of a template with
wildcards is therefore found by subtracting the terms at those positions. Templates and their
metric names are stored, so the hashes must not change.
"""

from collections.abc import Mapping

import numpy as np

from isolarm.api import Floats, Ints, Level
from isolarm.engine.logs import lexicon
from isolarm.toolkit.simd import WIDTH, find_lowest_bit, hash_bytes, match_range
from isolarm.toolkit.spans import Bytes
from isolarm.util.arrays import Floats2D, Ints2D
from isolarm.util.jit import kernel_with

MAX_TOKENS = 60
MAX_BYTES = 1000
CACHE_ROWS = 4096
MAX_LAYOUTS = 32
"""The maximum number of layouts (wildcard position bit masks) for templates of one length."""

TERM, START, END, IS_VALUE = range(4)
"""The columns of the `tokens` array."""
OVERFLOW_ROW, FAILURE_OVERFLOW_ROW = 0, 1
"""The template rows for unmatched messages while the template table is full."""

_HEX, _LETTER, _UPPER, _DIGIT, _DOT, _JOINER, _PATH, _NON_ASCII = (1 << bit for bit in range(8))
_ALPHABETIC = _HEX | _LETTER | _UPPER
_FAILURE, _DATE, _UNIT = 1, 2, 3
_EQUALS, _COLON, _SPACE, _COMMA, _PERIOD, _ESCAPE, _BRACKET = b"=: ,.\x1b["
_ZERO, _NINE = b"09"
_LOWER_CASE = 32
_PRIME = 1_000_003
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
_VALUE = 1
_ERROR = int(Level.ERROR)

# `_nrt=False` disables array reference counting, which would dominate the run time.
_kernel = kernel_with(_nrt=False)
_inline_kernel = kernel_with(_nrt=False, forceinline=True)


def wrap_int64(number: int) -> int:
    """Reduce `number` to a signed 64-bit integer, as overflow in a kernel does."""
    return (number + 2**63) % 2**64 - 2**63


def build_table(entries: Mapping[int, int], capacity: int) -> Ints:
    """Build a linear-probing hash table for `capacity` rows of (key, value); -1 is empty."""
    table = np.full((2 << capacity.bit_length(), 2), -1, np.int64)
    for key, value in entries.items():
        insert_entry(table, key, value)
    return table


def insert_entry(table: Ints, key: int, value: int) -> None:
    table[_find_slot(table, key)] = key, value


def remove_entry(table: Ints, key: int) -> None:
    slot = _find_slot(table, key)
    table[slot, 1] = -1
    # Reinsert the following entries, whose probe sequences may pass through this slot.
    while table[slot := (slot + 1) % len(table), 1] >= 0:
        entry = table[slot].tolist()
        table[slot, 1] = -1
        insert_entry(table, *entry)


def _find_slot(table: Ints, key: int) -> int:
    slot = (wrap_int64(key * _HASH_MULTIPLIER) >> 32) % len(table)
    while table[slot, 1] >= 0 and table[slot, 0] != key:
        slot = (slot + 1) % len(table)
    return slot


def _classify_bytes() -> Bytes:
    classes = np.zeros(256, np.uint8)
    classes[128:] = _NON_ASCII
    for members, bits in (
        (b"abcdef", _HEX),
        (b"ABCDEF", _HEX | _UPPER),
        (b"ghijklmnopqrstuvwxyz", _LETTER),
        (b"GHIJKLMNOPQRSTUVWXYZ", _LETTER | _UPPER),
        (b"0123456789", _DIGIT),
        (b".", _DOT),
        (b"-_+%$~", _JOINER),
        (b"/\\@", _PATH),
    ):
        classes[list(members)] = bits
    return classes


def _hash_word(word: str) -> int:
    code = 0
    for byte in word.encode():
        code = wrap_int64(code * _PRIME + byte)
    return code


_BYTE_CLASS = _classify_bytes()
_IN_PATH = np.array([byte > _SPACE and byte not in b"\"',;()[]{}<>|" for byte in range(256)])
VOCABULARY = build_table(
    {
        _hash_word(word): kind
        for kind, words in (
            (_FAILURE, lexicon.FAILURE_WORDS),
            (_DATE, lexicon.DATE_WORDS),
            (_UNIT, lexicon.UNIT_WORDS),
        )
        for word in words
    },
    capacity=1000,
)


@_inline_kernel
def _lookup_key(table: Ints, key: int) -> int:
    slot = key * _HASH_MULTIPLIER >> 32
    while True:
        index = np.uint64(slot & len(table) - 1)
        if table[index, 1] < 0 or table[index, 0] == key:
            return table[index, 1]  # type: ignore[no-any-return]
        slot += 1


@_kernel
def _find_failure(data: Bytes, start: int, end: int, vocabulary: Ints) -> int:
    """Return the hash of a failure word inside a token such as `job-7-failed`, or 0."""
    offset = start
    while offset < end:
        first, code, previous = offset, 0, _UPPER
        while offset < end:
            bits = _BYTE_CLASS[data[np.uint64(offset)]]
            if not bits & _ALPHABETIC:
                break
            if bits & _UPPER and offset > first:
                following = _BYTE_CLASS[data[offset + 1]] & _ALPHABETIC if offset + 1 < end else 0
                if not previous & _UPPER or following in (_HEX, _LETTER):
                    break
            code = code * _PRIME + (data[np.uint64(offset)] | _LOWER_CASE)
            offset, previous = offset + 1, bits
        # Three-letter words occur by chance in random ids, so they must be the whole token.
        if offset - first >= min(4, end - start) and _lookup_key(vocabulary, code) == _FAILURE:
            return code
        while offset < end and not _BYTE_CLASS[data[np.uint64(offset)]] & _ALPHABETIC:
            offset += 1
    return 0


@_kernel
def _hash_mixed_token(data: Bytes, start: int, end: int, vocabulary: Ints) -> int:
    """Return the hash of a token that contains non-letters, or _VALUE if it is a value."""
    code = non_ascii_hash = classes = dots = last_dot = 0
    for offset in range(start, end):
        bits = _BYTE_CLASS[data[offset]]
        classes |= bits
        code = code * _PRIME + (data[offset] | _LOWER_CASE)
        if bits & _NON_ASCII:
            non_ascii_hash = non_ascii_hash * _PRIME + data[offset]
        elif bits & _DOT:
            dots += 1
            last_dot = offset
    is_host_or_file = not classes & _UPPER and (dots > 1 or (dots == 1 and end - last_dot <= 4))
    if not (classes & _DIGIT or is_host_or_file):
        return code
    # Some writing systems put no spaces around a number: hash only the non-ASCII bytes.
    return _find_failure(data, start, end, vocabulary) or non_ascii_hash or _VALUE


@_kernel
def _tokenize(data: Bytes, first: int, end: int, vocabulary: Ints, tokens: Ints) -> int:
    """Write the tokens of `data[first:end]` to `tokens`, and return their count."""
    if end > first + MAX_BYTES:
        end = first + MAX_BYTES
        while end > first and _BYTE_CLASS[data[end]]:
            end -= 1
    offset, count, after_value = first, 0, False
    while offset < end and count < MAX_TOKENS:
        start = offset
        code = classes = 0
        while offset < end:
            byte = data[np.uint64(offset)]
            if not _BYTE_CLASS[byte]:
                break
            classes |= _BYTE_CLASS[byte]
            code = code * _PRIME + (byte | _LOWER_CASE)
            offset += 1
        if classes & _DOT and classes & _LETTER and not classes & _PATH:
            # A dot leader, as in `name....value`, ends the token.
            for dot in range(start + 1, offset - 1):
                if data[dot] == data[dot + 1] == _PERIOD and _BYTE_CLASS[data[dot - 1]] != _DOT:
                    offset, classes = dot, _JOINER | _LETTER
                    break
        stop = offset
        if not classes & ~(_DOT | _JOINER):
            offset = max(offset, start + 1)
            if data[start] == _ESCAPE and offset < end and data[offset] == _BRACKET:
                offset += 1
                while offset < end and not _BYTE_CLASS[data[offset - 1]] & _ALPHABETIC:
                    offset += 1
            is_empty_value = data[start] == _EQUALS and (
                offset == end or data[offset] in (_SPACE, _COMMA)
            )
            if not is_empty_value or start == first or data[start - 1] == _SPACE:
                continue
            code, start, stop = _VALUE, offset, offset
        elif classes & _PATH:
            while offset < end and _IN_PATH[data[np.uint64(offset)]]:
                offset += 1
            code, stop = _VALUE, offset
        elif classes & _DIGIT and not classes & _NON_ASCII:
            code = (classes & _LETTER and _find_failure(data, start, stop, vocabulary)) or _VALUE
        else:
            if classes & ~_ALPHABETIC:
                while _BYTE_CLASS[data[stop - 1]] == _DOT:
                    stop -= 1
                code = _hash_mixed_token(data, start, stop, vocabulary)
            previous = data[start - 1] if start > first else _SPACE
            kind = _lookup_key(vocabulary, code)
            if kind == _DATE or (kind == _UNIT and after_value):
                code = _VALUE
            elif previous == _EQUALS:
                code = _find_failure(data, start, stop, vocabulary) or _VALUE
            elif classes & ~_UPPER == _HEX:
                in_address = previous == _COLON or (
                    offset + 1 < end and data[offset] == _COLON and data[offset + 1] != _SPACE
                )
                if in_address or stop - start > 5 or (stop - start == 2 and after_value):
                    code = _VALUE
        if offset < end and data[np.uint64(offset)] == _SPACE:
            offset += 1
        if not (after_value and code == _VALUE):
            term = (code + count * _PRIME) * _HASH_MULTIPLIER
            tokens[count, TERM] = term ^ term >> 29
            tokens[count, START] = start
            tokens[count, IS_VALUE] = after_value = code == _VALUE
            count += 1
        tokens[count - 1, END] = stop
    return count


@_kernel
def _has_failure(data: Bytes, tokens: Ints, count: int, layout: int, vocabulary: Ints) -> bool:
    """Return whether any token selected by the bit mask `layout` has a failure word."""
    for position in range(count):
        start, end = tokens[position, START], tokens[position, END]
        is_word = layout >> position & 1 and not tokens[position, IS_VALUE]
        if is_word and _find_failure(data, start, end, vocabulary):
            return True
    return False


@_inline_kernel
def _find_template(
    data: Bytes, tokens: Ints, count: int, vocabulary: Ints, table: Ints, layouts: Ints
) -> int:
    """Return the row of the most specific template that matches `tokens`, or -1."""
    key = count
    for position in range(count):
        key += tokens[position, TERM]
    row = _lookup_key(table, key)
    for layout in layouts[count]:
        if row >= 0 or layout == 0:
            break
        wildcard_key = key
        for position in range(count):
            wildcard_key -= tokens[position, TERM] * (layout >> position & 1)
        row = _lookup_key(table, wildcard_key)
        if row >= 0 and _has_failure(data, tokens, count, layout, vocabulary):
            row = -1
    return row


@_inline_kernel
def _compute_fingerprint(data: Bytes, start: int, end: int, version: int) -> int:
    """Hash a message without its digits. Messages with equal fingerprints have equal terms."""
    code = (version + 1) * _HASH_MULTIPLIER
    while start < end:
        digits = match_range(data, start, end, _ZERO, _NINE)
        length = min(find_lowest_bit(digits), end - start)
        code = (code ^ code >> 32) * _HASH_MULTIPLIER + hash_bytes(data, start, start + length, 0)
        code += 2 * length + (digits != 0)
        start += min(length + find_lowest_bit(~(digits >> (length & WIDTH - 1))), WIDTH)
    return code


@_kernel
def match_templates(
    data: Bytes,
    messages: Ints2D,
    times: Floats,
    levels: Bytes,
    vocabulary: Ints2D,
    table: Ints2D,
    layouts: Ints2D,
    usage: Floats2D,
    tokens: Ints2D,
    cache: Ints2D,
    version: int,
    rows: Ints,
    first: int,
    full_until: float,
    failures_full_until: float,
) -> tuple[int, int]:
    """Write template rows to `rows`, from message `first` until one needs a new template.

    Return that message's index and token count; its tokens remain in `tokens`.
    `layouts[n]` lists the layouts in use for n tokens, terminated by 0. `usage` holds each
    template's line count and latest timestamp. `cache` maps fingerprints to rows, and is valid
    for one `version` of the templates. An unmatched message that is earlier than `full_until`
    (`failures_full_until` for a failure) gets an overflow row.
    """
    for index in range(first, len(messages)):
        start, end = messages[index, 0], messages[index, 1]
        fingerprint = (
            _compute_fingerprint(data, start, end, version) if end - start <= MAX_BYTES else 0
        )
        slot = np.uint64(fingerprint * _HASH_MULTIPLIER >> 32 & len(cache) - 1)
        row = cache[slot, 1]
        if cache[slot, 0] != fingerprint or not fingerprint:
            count = _tokenize(data, start, end, vocabulary, tokens)
            row = _find_template(data, tokens, count, vocabulary, table, layouts)
            if row >= 0:
                cache[slot, 0], cache[slot, 1] = fingerprint, row
            elif times[index] >= full_until:
                return index, count
            elif levels[index] < _ERROR and not _has_failure(data, tokens, count, -1, vocabulary):
                row = OVERFLOW_ROW
            elif times[index] >= failures_full_until:
                return index, count
            else:
                row = FAILURE_OVERFLOW_ROW
        rows[index] = row
        usage[row, 0] += 1
        usage[row, 1] = max(usage[row, 1], times[index])
    return len(messages), 0
