"""Matches lines against the patterns of the program table.

One pass over a line finds the patterns whose anchor, three of their literal bytes, occurs in it.
Only those are tried, so the cost hardly grows with the size of the table.
"""

import string
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isolarm.api import Ints
from isolarm.toolkit.programs.syntax import BLANKS, END, INTEGER, LITERAL, NUMBER, SKIP, TEXT, WORD
from isolarm.toolkit.simd import find_byte
from isolarm.toolkit.spans import Bytes
from isolarm.util.arrays import Array2D, Ints2D
from isolarm.util.jit import kernel_with

MAX_SEARCHED_BYTES = 2048
"""A pattern's anchor, and whatever follows `...`, must start within this many bytes."""
MAX_WORD_BYTES = 4096
ANCHOR_SLOTS = 1 << 14
OPERATION, TEXT_START, TEXT_END, FIELD = range(4)
"""The columns of `Automaton.steps`. A placeholder's text is the delimiter that ends it."""

BYTE_BITS = np.zeros(256, np.int64)
BYTE_BITS[list((string.ascii_uppercase + string.punctuation).encode())] = 1 << np.arange(58)
"""A bit for each byte that many lines lack."""

_SPACE, _PLUS, _MINUS, _POINT, _ZERO, _NINE = b" +-.09"

kernel = kernel_with(_nrt=False)
inlined_kernel = kernel_with(_nrt=False, forceinline=True)


class Automaton(NamedTuple):
    steps: Ints2D
    literals: Bytes
    step_bounds: Ints
    """Pattern `i` has the steps from `step_bounds[i]` to `step_bounds[i + 1]`."""
    groups: NDArray[np.uint16]
    """The group of patterns for each anchor hash. Group 0 has those without an anchor."""
    group_bounds: Ints
    group_patterns: Ints
    required_bits: Ints
    """The `BYTE_BITS` of each pattern's literals."""
    initials: Array2D[np.bool_]
    """Whether a match can start with a byte, by byte and pattern."""


@inlined_kernel
def hash_anchor(window: int) -> int:
    """Return the slot of the three lowest bytes of `window`."""
    return (window & 0xFFFFFF) * 0x9E3779B1 >> 18 & ANCHOR_SLOTS - 1


@inlined_kernel
def _match_step(data: Bytes, pos: int, end: int, steps: Ints, literals: Bytes, step: int) -> int:
    """Return the end of the text that `step` matches at `pos`, or -1."""
    operation, text = steps[step, OPERATION], steps[step, TEXT_START]
    start, length = pos, steps[step, TEXT_END] - text
    if operation in (LITERAL, TEXT):
        if operation == TEXT and not length:
            return end
        if operation == TEXT and step + 2 < len(steps) and steps[step + 2, OPERATION] == END:
            start = pos = max(pos, end - length)  # its delimiter ends the line
        while pos + length <= end:
            matched = 0
            while matched < length and data[pos + matched] == literals[text + matched]:
                matched += 1
            if matched == length:
                return pos + length if operation == LITERAL else pos
            if operation == LITERAL or pos > start + MAX_WORD_BYTES:
                break
            pos = find_byte(data, pos + 1, end, literals[text])
        return -1
    limit = min(end, pos + MAX_WORD_BYTES)
    if operation in (BLANKS, END):
        while pos < limit and data[pos] <= _SPACE:
            pos += 1
        if operation == END:
            return pos if pos == end else -1
    elif operation == WORD:
        delimiter = literals[text] if length else np.uint8(_SPACE)
        while pos < limit and data[pos] > _SPACE and data[pos] != delimiter:
            pos += 1
    else:
        pos += pos < limit and data[pos] in (_MINUS, _PLUS)
        start = pos
        while pos < limit and (
            _ZERO <= data[pos] <= _NINE or (operation == NUMBER and data[pos] == _POINT)
        ):
            pos += 1
    return pos if pos > start else -1


@inlined_kernel
def _match_pattern(
    data: Bytes, first: int, end: int, automaton: Automaton, pattern: int, offsets: Ints
) -> bool:
    """Match `pattern` at `first`, and write the start and end of each step to `offsets`."""
    steps, literals = automaton.steps, automaton.literals
    step, pos = automaton.step_bounds[pattern], first
    retry_step = retry_pos = -1
    limit = min(end, first + MAX_SEARCHED_BYTES)
    while step < automaton.step_bounds[pattern + 1]:
        if steps[step, OPERATION] == SKIP:
            step += 1
            retry_step, retry_pos = step, pos
            continue
        stop = _match_step(data, pos, end, steps, literals, step)
        if stop >= 0:
            offsets[step, 0], offsets[step, 1] = pos, stop
            step, pos = step + 1, stop
            continue
        if retry_step < 0 or retry_pos >= limit:
            return False
        operation = steps[retry_step, OPERATION]
        if operation == LITERAL:
            retry_pos = find_byte(data, retry_pos + 1, limit, literals[steps[retry_step, 1]])
        elif operation in (WORD, INTEGER, NUMBER, TEXT):  # these start after a space
            retry_pos = min(find_byte(data, retry_pos, limit, _SPACE) + 1, limit)
        else:
            retry_pos = find_byte(data, retry_pos + 1, limit, _SPACE)
        step, pos = retry_step, retry_pos
    return True


@kernel
def match_lines(
    data: Bytes,
    lines: Ints2D,
    automaton: Automaton,
    scratch: tuple[Ints, Ints, Ints2D, Ints2D],
    out: Ints2D,
) -> int:
    """Write each line's first matching pattern (or -1) and match end, and return the field count.

    `scratch` has each group's last line, one line's groups, each step's offsets, and the fields.
    """
    last_tried, found, offsets, fields = scratch
    groups, steps, count = automaton.groups, automaton.steps, 0
    for row in range(len(lines)):
        first, end = lines[row, 0], lines[row, 1]
        window = bits = 0
        found[0], found_count = 0, int(first < end)
        for pos in range(first, min(end, first + MAX_SEARCHED_BYTES)):
            byte = data[np.uint64(pos)]
            window, bits = window << 8 | byte, bits | BYTE_BITS[byte]
            found[np.uint64(found_count)] = group = groups[np.uint64(hash_anchor(window))]
            found_count += group != 0
        bits = bits if end - first <= MAX_SEARCHED_BYTES else -1
        best = len(automaton.step_bounds)
        for group in found[:found_count]:
            if last_tried[group] == row:
                continue
            last_tried[group] = row
            for index in range(automaton.group_bounds[group], automaton.group_bounds[group + 1]):
                pattern = automaton.group_patterns[np.uint64(index)]
                if (
                    not automaton.required_bits[np.uint64(pattern)] & ~bits
                    and automaton.initials[data[first], np.uint64(pattern)]
                    and pattern < best
                    and _match_pattern(data, first, end, automaton, pattern, offsets)
                ):
                    best = pattern
        out[row, 0], out[row, 1] = -1, first
        if best < len(automaton.step_bounds):
            last_step = automaton.step_bounds[best + 1] - 1
            out[row, 0], out[row, 1] = best, offsets[last_step, 0]
            for step in range(automaton.step_bounds[best], last_step + 1):
                if steps[step, FIELD] < 0:
                    continue
                start, stop = offsets[step, 0], offsets[step, 1]
                is_null = steps[step, OPERATION] not in (LITERAL, TEXT) and (
                    data[start] == _MINUS and stop - start <= 2
                )
                if not is_null:
                    fields[count, 0], fields[count, 1] = row, steps[step, FIELD]
                    fields[count, 2], fields[count, 3] = start, stop
                    count += 1
    return count
