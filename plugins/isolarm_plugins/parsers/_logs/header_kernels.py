"""Finds the level of a text line, and the offset at which its message starts.

No specific log layout is assumed. A header is distinguished from prose by the form of its tokens:
brackets, dotted names, numbers and separators.
"""

import numpy as np

from isolarm.toolkit.simd import find_byte
from isolarm.toolkit.spans import Bytes
from isolarm.util.arrays import Ints2D
from isolarm.util.jit import kernel_with
from isolarm_plugins.parsers._logs import levels as level_names

MAX_HEADER_WORDS = 10
MAX_GROUP_BYTES = 256

_SPACE, _BAR, _COLON, _DASH, _SLASH = b" |:-/"
_OPEN, _CLOSE, _BANG, _QUOTE, _EQUALS = b'[]!"='
_OPEN_BRACE, _CLOSE_BRACE = b"{}"
_UPPER, _LOWER, _DIGIT, _JOINER, _MARK, _BREAK = (1 << bit for bit in range(6))
_ALPHA = _UPPER | _LOWER
_CLASSES = np.full(256, _MARK, np.uint8)
_CLASSES[ord("A") : ord("Z") + 1] = _UPPER
_CLASSES[ord("a") : ord("z") + 1] = _CLASSES[128:] = _LOWER
_CLASSES[ord("0") : ord("9") + 1] = _DIGIT
_CLASSES[list(b"._$[")] = _JOINER
_CLASSES[list(b" \t|")] = _BREAK
_IS_SEPARATOR = np.isin(np.arange(256), list(b' \t|:-,])>"'))


def _pack_word(word: str) -> int:
    return sum((ord(char) & 31) << 5 * index for index, char in enumerate(word[:12][::-1]))


_WORDS = np.array([(_pack_word(word), level) for word, level in level_names.WORDS.items()])
_INITIAL_LEVELS = np.array([level_names.LETTERS.get(chr(byte).lower(), 0) for byte in range(256)])
_MESSAGE_SUFFIXES = (
    "error exception password passwd passphrase pwd secret token key credential credentials cookie "
    "authorization"
)
"""The endings of an exception's or a secret's name. Without its name, a secret is not masked."""
_SUFFIXES = np.array(
    [(_pack_word(word[-8:]), (1 << 5 * len(word[-8:])) - 1) for word in _MESSAGE_SUFFIXES.split()]
)

kernel = kernel_with(_nrt=False)


@kernel
def _skip_separators(data: Bytes, pos: int, end: int) -> int:
    while pos < end and _IS_SEPARATOR[data[np.uint64(pos)]]:
        pos += 1
    return pos


@kernel
def _scan_word(data: Bytes, pos: int, end: int) -> tuple[int, int]:
    """Return the end of a word or bracketed group, and its byte classes after the first."""
    if data[pos] == _OPEN:
        depth = 0
        for stop in range(pos, min(end, pos + MAX_GROUP_BYTES)):
            byte = data[np.uint64(stop)]
            depth += int(byte == _OPEN) - int(byte == _CLOSE)
            if not depth:
                return stop + 1, _MARK
    classes = 0
    pos += 1
    while pos < end and _CLASSES[data[np.uint64(pos)]] != _BREAK:
        classes |= _CLASSES[data[np.uint64(pos)]]
        pos += 1
    return pos, classes


@kernel
def _match_level(data: Bytes, start: int, end: int) -> tuple[int, int]:
    """Return the level named at `start`, or 0, and the end of the name."""
    pos = start
    while pos < end and not _CLASSES[data[pos]] & (_ALPHA | _DIGIT) and pos < start + 2:
        pos += 1
    first, code, classes = pos, 0, 0
    while pos < end and _CLASSES[data[np.uint64(pos)]] & _ALPHA:
        code = code << 5 | data[np.uint64(pos)] & 31 if pos < first + 12 else code
        classes |= _CLASSES[data[np.uint64(pos)]]
        pos += 1
    if pos < first + 3:
        return 0, pos
    after = data[pos] if pos < end else _SPACE
    padded = after == _SPACE and pos + 1 < end and _IS_SEPARATOR[data[pos + 1]]
    is_delimited = padded or (after != _SPACE and after != _DASH and _IS_SEPARATOR[after])
    if is_delimited or (classes == _UPPER and after in (_SPACE, _SLASH, _OPEN)):
        for index in range(len(_WORDS)):
            if _WORDS[index, 0] == code:
                return int(_WORDS[index, 1]), pos
    return 0, pos


@kernel
def _find_level(data: Bytes, pos: int, end: int) -> tuple[int, int]:
    """Return the first level in a header, or 0, and the offset from which to continue."""
    start = pos
    prose_words = numbers = 0
    for words in range(MAX_HEADER_WORDS):
        pos = _skip_separators(data, pos, end)
        if pos == end or prose_words == 2:
            break
        level, stop = _match_level(data, pos, end)
        first = data[pos]
        if level:
            if stop < end and data[stop] == _SLASH:  # ERROR/Worker-1
                stop, _ = _scan_word(data, stop, end)
            in_prose = prose_words or (words and _CLASSES[first] == _LOWER)
            return level, start if in_prose else stop
        stop, classes = _scan_word(data, pos, end)
        if data[stop - 1] == _CLOSE or data[stop - 1] == _COLON:
            name = stop - 1
            while name > pos and _CLASSES[data[name - 1]] & _ALPHA:
                name -= 1
            if pos < name < stop - 1 and (first == _OPEN or _CLASSES[data[stop - 2]] == _UPPER):
                level, _ = _match_level(data, name, end)  # [core:error], [main/WARN], app.ERROR:
                if level:
                    return level, stop
        mark = data[pos + 1] if stop > pos + 1 else _SPACE
        after_ids = numbers == 2 and mark in (_SPACE, _SLASH)  # logcat
        tag = mark == _SLASH and stop > pos + 4 and _CLASSES[data[pos + 3]] & _ALPHA  # not I/O
        leading = not words and (mark == _BANG or tag)
        if (after_ids or leading) and _CLASSES[first] == _UPPER and _INITIAL_LEVELS[first]:
            return int(_INITIAL_LEVELS[first]), pos + 1 + (stop > pos + 1)
        numbers += _CLASSES[first] == _DIGIT and classes <= _DIGIT and not classes & _ALPHA
        is_prose = _CLASSES[first] & _ALPHA and classes == _LOWER
        prose_words += is_prose and (stop + 1 >= end or not _IS_SEPARATOR[data[stop + 1]])
        if data[stop - 1] == _COLON:
            prose_words = max(prose_words, 1)
        pos = stop
    return 0, start


@kernel
def _starts_message(data: Bytes, start: int, stop: int) -> bool:
    code = 0
    for pos in range(max(start, stop - 8), stop):
        code = code << 5 | data[pos] & 31
    is_found = False
    for index in range(len(_SUFFIXES)):
        is_found |= code & _SUFFIXES[index, 1] == _SUFFIXES[index, 0]
    return is_found


@kernel
def _find_message_start(data: Bytes, pos: int, end: int) -> int:
    """Return the start of the message, after any thread, logger and process id."""
    header_end = pos = _skip_separators(data, pos, end)
    pending = 0  # words skipped that belong to the header only if a separator follows
    after_dash = data[pos - 2] == _DASH if pos > 1 else False
    after_prose = False
    for _ in range(MAX_HEADER_WORDS):
        if pos == end:
            break
        first = data[pos]
        stop, classes = _scan_word(data, pos, end)
        following = _skip_separators(data, stop, end)
        last = data[stop - 1]
        if following == end:
            break
        if data[following] == _EQUALS and first == _OPEN:  # `[name] => value`
            break
        is_alphabetic = _CLASSES[first] & _ALPHA != 0
        is_qualified = is_alphabetic and (classes & _JOINER != 0 or classes & _ALPHA == _ALPHA)
        numeric = _CLASSES[first] == _DIGIT and not classes & (_ALPHA | _JOINER)
        gap = data[stop + 1] if following > stop + 1 else 0
        in_column = data[stop] != _SPACE or gap == _BAR or (gap == _SPACE and following > stop + 2)
        if first == _OPEN and last == _CLOSE and not after_prose:
            if pending and not gap:
                return following
            header_end, pending = following, 0
        elif last in (_COLON, _CLOSE):
            tag = data[stop - 2] == _CLOSE or (not after_prose and (is_qualified or numeric))
            return following if tag and not _starts_message(data, pos, stop - 1) else header_end
        elif after_prose or pending == 3:
            break
        elif gap > _SPACE and gap != _BAR and not numeric:
            ends_header = is_qualified or after_dash or not is_alphabetic
            is_header = ends_header and not _starts_message(data, pos, stop)
            return following if is_header else header_end
        elif in_column or gap > _SPACE:
            header_end, pending = following, 0
        else:
            pending += 1
            after_prose = is_alphabetic and not is_qualified and not classes & _DIGIT
        pos = following
    return header_end


@kernel
def read_headers(
    data: Bytes, lines: Ints2D, times: Ints2D, messages: Ints2D, levels: Bytes
) -> None:
    """Write each line's level and, if its span in `times` is non-empty, its message start."""
    for record in range(len(lines)):
        start, end = lines[record, 0], lines[record, 1]
        time_start, time_end = times[record, 0], times[record, 1]
        level = 0
        if time_start > start or time_start == time_end:
            level, _ = _match_level(data, start, end)
        if time_start > start and not level:
            if time_start == start + 1 or _IS_SEPARATOR[data[start + 1]]:  # glog and Ruby
                level = _INITIAL_LEVELS[data[start]] if _CLASSES[data[start]] == _UPPER else 0
            elif time_start == start + 3 and data[start] == _OPEN:  # Tornado and Jupyter
                level = _INITIAL_LEVELS[data[start + 1]]
            if not level:
                level, _ = _find_level(data, start, time_start)
        if time_end > time_start:
            later_level, pos = _find_level(data, time_end, end)
            pos = pos if not level or later_level == level else time_end
            pos, level = _find_message_start(data, pos, end), level or later_level
            if data[pos - 1] == _QUOTE and data[pos - 2] == _SPACE:
                pos -= 1  # the quote belongs to the message
            messages[record, 0] = pos if pos < end else start
        levels[record] = level


@kernel
def split_objects(data: Bytes, lines: Ints2D, objects: Ints2D) -> None:
    """Move what looks like a JSON object at the end of each span of `lines` to `objects`."""
    for row in range(len(lines)):
        first, end = lines[row, 0], lines[row, 1]
        while end > first and (data[end - 1] <= _SPACE or data[end - 1] in (_OPEN, _CLOSE)):
            end -= 1  # Monolog ends with an empty list
        if end == first or data[end - 1] != _CLOSE_BRACE:
            continue
        pos = find_byte(data, first, end, _OPEN_BRACE)
        while pos + 2 < end and data[pos + 1 + (data[pos + 1] == _SPACE)] != _QUOTE:
            pos = find_byte(data, pos + 1, end, _OPEN_BRACE)
        if pos + 2 < end:
            objects[row, 0], objects[row, 1] = pos, end
            while pos > first and data[pos - 1] <= _SPACE:
                pos -= 1
            lines[row, 1] = pos
