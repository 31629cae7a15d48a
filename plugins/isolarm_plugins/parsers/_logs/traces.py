"""Joins the lines of a multi-line record, such as a stack trace, to its first line.

A record is emitted at its first line. Later lines extend its span, or are skipped if they arrive in
a later batch, so no count depends on batch boundaries. The exception is an incomplete record: see
`is_incomplete`.
"""

from collections.abc import Collection, Iterable

import numpy as np

from isolarm.api import Floats, Ints, Level
from isolarm.toolkit.spans import Bytes, Flags, as_array
from isolarm.util.arrays import Ints2D
from isolarm.util.jit import kernel_with
from isolarm_plugins.parsers._logs.columns import (
    CONTINUATION,
    EXCEPTION,
    PREAMBLE,
    STRUCTURED,
    WRAPPER,
    LogRecords,
    gather_spans,
    select_records,
)

MAX_RECORD_LINES = 1000

BARE, WRAPPED, HEADED = range(3)
"""The forms of a line. A WRAPPED one has a header that its writer adds to every line of a trace."""
FIRST, MERGED, JOINED, BLANK = range(4)
"""What a line is to its record. A MERGED line adds its fields, and a JOINED one only its text."""

# States: what the open record ends with. They are saved, so new ones go last.
_NOTHING, _BARE, _HEADER, _FRAMES, _PYTHON, _PYTHON_ERROR, _PYTHON_CHAIN, _GO = range(8)
_PREAMBLE, _BODY, _BARE_BODY, _BARE_FRAMES, _STRUCTURED = range(8, 13)
# A record that starts without a time is _BARE, and so are its later states. Text does not join it,
# since nothing would end it in a log without times.
# Classes of line without a header.
_PROSE, _FRAME, _TRACEBACK, _CHAIN, _CAUSE, _THROWN, _PANIC, _GOROUTINE, _GO_NOTE, _CALL = range(10)
_PREFIXES = {
    _FRAME: (b"at ", b'File "', b"from ", b"... ", b"#011"),  # rsyslog writes a tab as #011
    _TRACEBACK: (b"Traceback (most recent call last)",),
    _CHAIN: (b"During handling of the above exception", b"The above exception was the"),
    _CAUSE: (b"Caused by: ", b"Stack trace:", b"[stacktrace]", b"stack backtrace:"),
    _THROWN: (b"Exception in thread ",),
    _PANIC: (b"panic: ", b"fatal error: "),
    _GOROUTINE: (b"goroutine ",),
    _GO_NOTE: (b"created by ", b"[signal ", b"exit status ", b"runtime stack:"),
}
_PHRASES = [b"Exception", b"Error", *(prefix for texts in _PREFIXES.values() for prefix in texts)]
_KINDS = np.array([_THROWN, _THROWN, *(kind for kind in _PREFIXES for _ in _PREFIXES[kind])])
_LENGTHS = np.array([len(phrase) for phrase in _PHRASES])
_TEXTS = np.array([list(phrase.ljust(_LENGTHS.max())) for phrase in _PHRASES], np.uint8)
_SUFFIX_COUNT = 2
_IS_INITIAL = np.isin(np.arange(256), _TEXTS[_SUFFIX_COUNT:, 0])
_SPACE, _COLON, _CLOSE, _HASH = b" :)#"
_UNKNOWN, _DEBUG, _INFO, _WARNING, _ERROR, _CRITICAL = map(int, Level)

_Columns = tuple[Floats, Bytes, Ints2D, Bytes, Bytes, Ints]
"""The times, levels, messages, roles, forms and senders of some lines."""

kernel = kernel_with(_nrt=False)


def create_trace_state() -> Ints:
    """Return the initial state: what the open record ends with, its level, length and sender."""
    return np.zeros(4, np.int64)


def is_incomplete(state: Ints) -> bool:
    """Return whether the open record still lacks its message or its exception."""
    return state[0] in (_PREAMBLE, _PYTHON, _PYTHON_CHAIN) and state[2] < MAX_RECORD_LINES


def infer_forms(records: LogRecords, is_wrapped: Flags | bool = False) -> Bytes:
    """Return BARE for each line that is unparsed and has no time, else WRAPPED or HEADED."""
    has_header = records.parsed | ~np.isnan(records.times)
    is_headed = has_header & ~(is_wrapped | (records.roles == WRAPPER))
    return np.asarray(has_header.view(np.uint8) + is_headed.view(np.uint8))


def hash_senders(records: LogRecords, names: Collection[str]) -> Ints:
    """Return a hash of each record's fields in `names`, or 0 if it has none of them."""
    hashes = np.zeros(len(records), np.int64)
    selected = np.array([name in names for name in records.field_names], np.bool_)
    _hash_fields(as_array(records.data), records.fields, selected, hashes)
    return hashes


@kernel
def _hash_fields(data: Bytes, fields: Ints2D, selected: Flags, hashes: Ints) -> None:
    for row in range(len(fields)):
        if selected[fields[row, 1]]:
            code = hashes[fields[row, 0]]
            for pos in range(fields[row, 2], fields[row, 3]):
                code = code * 131 + data[np.uint64(pos)] & 0xFFFFFFFFFFFF
            hashes[fields[row, 0]] = code


def classify_lines(records: LogRecords, rows: slice, state: Ints) -> Bytes:
    """Return FIRST, MERGED, JOINED or BLANK for each of `rows`. Only one sender's lines join."""
    forms = infer_forms(records) if records.forms is None else records.forms
    senders = np.zeros(len(records), np.int64) if records.senders is None else records.senders
    own = records.times[rows], records.levels[rows], records.messages[rows], records.roles[rows]
    parts = np.empty(len(forms[rows]), np.uint8)
    _classify_lines(as_array(records.data), (*own, forms[rows], senders[rows]), state, parts)
    return parts


def classify_groups(records: LogRecords, sizes: Iterable[int], states: Iterable[Ints]) -> Bytes:
    """Like `classify_lines`, for consecutive groups of rows that each have their own state."""
    groups, start = [], 0
    for size, state in zip(sizes, states, strict=True):
        parts = classify_lines(records, slice(start, start + size), state)
        parts[np.cumsum(parts == FIRST) == 0] = BLANK  # these continue a record already emitted
        groups.append(parts)
        start += size
    return np.concatenate(groups)


def join_lines(records: LogRecords, parts: Bytes) -> LogRecords:
    """Return a record for each FIRST line in `parts`, extended over the lines that continue it."""
    if not parts.any():
        return records
    is_first = parts == FIRST
    firsts, owners = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    if len(merged := np.flatnonzero((parts == MERGED) & (owners >= 0))):
        targets = np.arange(len(parts))
        targets[merged] = firsts[owners[merged]]
        records.fields[:, 0] = targets[records.fields[:, 0]]
    joined = select_records(records, firsts)
    joined.parsed |= ~np.isnan(joined.times) & (joined.roles == PREAMBLE)
    rows = np.flatnonzero((parts != BLANK) & (owners >= 0))
    joined.lines[owners[rows], 1] = records.lines[rows, 1]

    # Copy the records whose later lines have envelopes, to leave those out of the text.
    has_envelope = (parts == JOINED) & (records.messages[:, 0] != records.lines[:, 0])
    has_envelope &= records.roles != CONTINUATION
    rows = rows[np.isin(owners[rows], owners[has_envelope])]
    if len(rows):
        spans = np.where(has_envelope[rows, None], records.messages[rows], records.lines[rows])
        text, ends = gather_spans(records.data, spans, np.ones(len(rows), np.bool_))
        ends += len(records.data) - 1
        joined.lines[owners[rows], 1] = ends
        starts = ends - (spans[:, 1] - spans[:, 0])
        joined.lines[owners[rows[is_first[rows]]], 0] = starts[is_first[rows]]
        joined.data = records.data + text.data
    return joined


@kernel
def _has_phrase(data: Bytes, pos: int, end: int, phrase: int) -> bool:
    if pos + _LENGTHS[phrase] > end:
        return False
    matched = 0
    while matched < _LENGTHS[phrase] and data[pos + matched] == _TEXTS[phrase, matched]:
        matched += 1
    return bool(matched == _LENGTHS[phrase])


@kernel
def _classify_text(data: Bytes, start: int, end: int) -> int:
    for phrase in range(_SUFFIX_COUNT, len(_KINDS) if _IS_INITIAL[data[start]] else 0):
        if _has_phrase(data, start, end, phrase):
            return int(_KINDS[phrase])
    pos = start
    while pos < end and data[pos] != _SPACE and data[pos] != _COLON:
        pos += 1
    for phrase in range(_SUFFIX_COUNT if pos == end or data[pos] == _COLON else 0):
        suffix_start = pos - _LENGTHS[phrase]
        if suffix_start >= start and _has_phrase(data, suffix_start, pos, phrase):
            return _THROWN
    return _CALL if data[end - 1] == _CLOSE else _PROSE


@kernel
def _continue_record(kind: int, is_indented: bool, is_bare: bool, current: int, level: int) -> int:
    """Return the state after a line of `kind` joins the open record; _NOTHING if it does not."""
    # A trace after a line below warning level is a separate record.
    is_expected = level >= _WARNING or (is_bare and level == _UNKNOWN and current == _HEADER)
    has_message = current in (_BARE, _HEADER, _BODY, _BARE_BODY)
    if kind == _TRACEBACK and not is_indented:
        return _PYTHON if current == _PYTHON_CHAIN or (has_message and is_expected) else _NOTHING
    if is_indented:
        if current > _HEADER or (kind != _FRAME and current == _HEADER and is_bare):
            return current
        return _NOTHING if kind != _FRAME else _FRAMES if current == _HEADER else _BARE_FRAMES
    if current == _PYTHON:
        return _PYTHON_ERROR
    if kind == _CHAIN and current == _PYTHON_ERROR:
        return _PYTHON_CHAIN
    if kind == _CAUSE and current in (_FRAMES, _HEADER, _BARE_FRAMES, _BARE_BODY):
        return _FRAMES if current == _HEADER else current
    if kind == _THROWN and has_message and current != _BARE and is_expected:
        return _BARE_FRAMES if current == _BARE_BODY else _FRAMES
    return _GO if kind >= _GOROUTINE and current == _GO else _NOTHING


@kernel
def _classify_lines(data: Bytes, columns: _Columns, state: Ints, parts: Bytes) -> None:
    times, levels, messages, roles, forms, senders = columns
    current, level, length, sender = state[0], state[1], state[2], state[3]
    first = -1
    for row in range(len(parts)):
        role, is_bare = roles[row], forms[row] == BARE
        if senders[row] not in (sender, 0):
            current, sender = _NOTHING, senders[row]
        if length >= MAX_RECORD_LINES:
            current = _NOTHING
        part, joined, opened = JOINED, _NOTHING, _BARE if is_bare else _HEADER
        opened = _STRUCTURED if role == STRUCTURED else opened
        # A structured record is a header to a trace, but no other text continues it.
        context = _HEADER if current == _STRUCTURED else current
        start, end = messages[row, 0], messages[row, 1]
        pos = start
        while forms[row] != HEADED and pos < end and data[pos] <= _SPACE:
            pos += 1
        if pos == end and (is_bare or (forms[row] == WRAPPED and context > _HEADER)):
            parts[row] = BLANK
            continue
        if role == PREAMBLE or current == _PREAMBLE:
            part, opened = MERGED, _PREAMBLE
            if current == _PREAMBLE:
                is_timed = first >= 0 and not np.isnan(times[first])
                joined = _PREAMBLE if role == PREAMBLE else _BODY if is_timed else _BARE_BODY
        elif role == CONTINUATION:
            joined = current
        elif forms[row] != HEADED and pos < end:
            # An envelope ends in one space, and any more are the line's indentation.
            while not is_bare and start > 1 and data[start - 1] == data[start - 2] == _SPACE:
                start -= 1
            kind = _THROWN if role == EXCEPTION else _classify_text(data, pos, end)
            is_indented = pos > start or (kind == _FRAME and data[pos] == _HASH)
            joined = _continue_record(kind, is_indented, is_bare, context, level)
            if kind == _GOROUTINE and data[end - 1] == _COLON:
                joined = _GO
            elif kind == _PANIC and not joined:
                opened, levels[row] = _GO, _CRITICAL
            elif kind in (_TRACEBACK, _THROWN) and not is_indented:
                levels[row] = max(levels[row], _ERROR)
                is_plain = is_bare and role != EXCEPTION  # only a frame shows that it is a trace
                opened = _PYTHON if kind == _TRACEBACK else _BARE if is_plain else _BARE_FRAMES
            elif is_bare and not (joined or role or levels[row]):
                # Any text without a header of its own continues a warning or an error.
                is_failure = level >= _WARNING and current in (_HEADER, _FRAMES)
                joined = current if is_failure or current == _BODY else _NOTHING
            if joined and current:
                messages[row, 0] = start
        if not (joined and current):
            parts[row] = FIRST
            first, current, level, length = row, joined or opened, levels[row], 1
            continue
        parts[row], current, length = part, joined, length + 1
        if part == MERGED:
            level = level or levels[row]
            if first >= 0:
                levels[first], messages[first, 0], messages[first, 1] = level, pos, end
                times[first] = times[row] if np.isnan(times[first]) else times[first]
    state[0], state[1], state[2], state[3] = current, level, length, sender
