"""Splits a space-aligned report into words, and classifies its lines by their shape.

A line's shape is its text with single spaces, and with one digit for each run of digits. A report
has few distinct shapes, so each is classified once, in Python, and cached.
"""

import functools
import re
from typing import Literal, NamedTuple

import numpy as np

from isolarm.api import Ints
from isolarm.toolkit.spans import (
    Flags,
    as_array,
    decode_spans,
    factorize_spans,
    find_line_spans,
    parse_numbers,
)
from isolarm.toolkit.tables.layout import MISSING_VALUES
from isolarm.toolkit.timestamps.zone_names import ABBREVIATION_PATTERN, IANA_PATTERN

MAX_SHAPE_LENGTH = 4096
_ZERO, _NEWLINE, _SPACE = b"0\n "
_EPOCH_LENGTHS = (10, 13, 16, 19)
_ZONE_STEP_SECONDS = 900

# In a shape, 1 is a number that may be a Unix time, 2 is a Unix time that repeats the time next
# to it, 4 is a UTC offset such as 0530, 8 is a date such as 20270102, and 0 is any other number.
ZONE = rf"(?:{IANA_PATTERN}|{ABBREVIATION_PATTERN}|[-+](?:4|0:0)|\+0)"
_MONTH = r"[^\W\d]{3,9}\.?"
_CLOCK = rf"0:0(?::0(?:[.,]\d)?)?(?: ?[AP]M| ?[ap]m)?(?: ?{ZONE}|-0)?"
_NUMERIC_DATE = r"0(?:-0-|/0/|\.0\.)0"
_DATE = (
    rf"(?:{_NUMERIC_DATE}|8|0[-/]0|0[-/]{_MONTH}[-/]0"
    r"|(?:Jan|Feb|Ma[ry]|Apr|Ju[nl]|Aug|Sep|Oct|Nov|Dec) 0,?(?: 0)?)"
)
_WEEKDAY = r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),?"
_DATE_TIME = (
    rf"{_WEEKDAY} (?:{_MONTH} 0 {_CLOCK} 0|(?:0 {_MONTH} 0|{_DATE}) {_CLOCK})|{_DATE}[ T_]{_CLOCK}"
)
_DATED = re.compile(rf"(?<!\S)(?:2 )?\[?(?:{_DATE_TIME})\]?(?: 2)?(?!\S)|^1(?:\.\d)?:?(?!\S)")
_DATELESS = re.compile(rf"\[?{_CLOCK}\]?(?!\S)")
_TIME_LINE = re.compile(
    rf"[-=#* ]*(?:(?:Time|Date|Timestamp):? |zzz \**)?(?P<time>{_DATE_TIME}|{_CLOCK}|1)[-=#* ]*"
)
_BANNER = re.compile(rf"\S+ \S+ \(\S+\) {_NUMERIC_DATE}(?: .*)?|.*\b[Dd]ate:? {_NUMERIC_DATE}\b.*")
_SUMMARY = re.compile(r"(?:Average|Summary|Minimum|Maximum|Last|Durchschn\.|Moyenne|M[eé]dia) ?:")
_NUMBER = re.compile(r"[-+*]?(?:\d(?:[.,]\d)?|\.\d)(?:[eE][-+]?0)?")
_QUANTITY = re.compile(rf"{_NUMBER.pattern}(?:%|B|[kKmMgGtT]i?B?)")
_UPTIME = re.compile(
    rb"(?m)^(?:top -)? ?([\d:]{5,8}) up .{1,60}load averages?: (\S+\d),? (\S+\d),? (\S+) *$"
)
_NAMED_NUMBER = re.compile(rb"(\d+(?:[.,]\d+)?)[ +%]([a-z/]+(?: Mem)?)")
_SUMMARY_LINE = re.compile(
    rb"(?m)^(Tasks|Threads|%?Cpu\S{1,4}?|[KMG]iB (?:Mem|Swap)) *:"
    rb"((?: *[\d.,]+[ +%][a-z/]+[,.]){2}.*)"
)

Kind = Literal["ignored", "summary", "banner", "time", "groups", "header", "row"]


class Shape(NamedTuple):
    kind: Kind
    time_words: range = range(0)
    """The indices of the words that make up the line's time."""
    parsed_words: range = range(0)
    """Those of them to parse: the Unix time, if the line has both that and a local time."""
    has_date: bool = False
    cells: str = ""
    """A character for each other word: `n` for a number or a missing value, and `t` for text."""

    def get_word_index(self, cell: int) -> int:
        return cell if cell < self.time_words.start else cell + len(self.time_words)


class Report(NamedTuple):
    """A batch of lines, split into words."""

    data: bytes
    lines: Ints
    words: Ints
    first_words: Ints
    """For each line, the index of its first word."""
    shapes: list[Shape]
    shape_indices: Ints

    def get_shape(self, line: int) -> Shape:
        return self.shapes[int(self.shape_indices[line])]

    def get_line(self, line: int) -> str:
        return decode_spans(self.data, self.lines[line : line + 1])[0]

    def get_spans(self, lines: Ints, words: range) -> Ints:
        """Return the span of the `words` of each of `lines`."""
        first = self.first_words[lines]
        return np.column_stack([self.words[first + words[0], 0], self.words[first + words[-1], 1]])


def tabulate_summaries(data: bytes) -> bytes:
    """Rewrite the lines of named numbers that top and uptime print as a header and a row."""

    def tabulate_numbers(line: re.Match[bytes]) -> bytes:
        pairs = _NAMED_NUMBER.findall(line[2])
        names = (b"_".join((line[1] + b"." + name).split()) for _, name in pairs)
        return b" ".join(names) + b"\n" + b" ".join(number for number, _ in pairs)

    if b"load average" in data:
        data = _UPTIME.sub(rb"\1\nload1 load5 load15\n\2 \3 \4", data)
    return _SUMMARY_LINE.sub(tabulate_numbers, data)


def split_report(data: bytes) -> Report:
    text, lines = as_array(data), find_line_spans(data)
    is_word, is_digit = text > _SPACE, text - np.uint8(_ZERO) < 10
    words, runs = _find_runs(is_word), _find_runs(is_digit)
    shape_text = np.where(is_word | (text == _NEWLINE), text, np.uint8(_SPACE))
    shape_text[runs[:, 0]] = _classify_digit_runs(data, runs) + _ZERO
    is_kept = (is_word & ~is_digit) | (text == _NEWLINE)
    is_kept[runs[:, 0]] = is_kept[words[:, 1]] = True
    shape_data = shape_text[is_kept].tobytes()
    shape_indices, uniques = factorize_spans(shape_data, find_line_spans(shape_data))
    shapes = [_classify_shape(shape) for shape in decode_spans(shape_data, uniques)]
    first_words = np.searchsorted(words[:, 0], lines[:, 0])
    return Report(data, lines, words, first_words, shapes, shape_indices)


def _classify_digit_runs(data: bytes, runs: Ints) -> Ints:
    """Return the digit that stands for each run in a shape."""
    text, starts, lengths = as_array(data), runs[:, 0], runs[:, 1] - runs[:, 0]
    first_digits, digits = text[starts] - _ZERO, np.zeros(len(runs), np.int64)
    digits[(lengths == 4) & (first_digits < 2) & np.isin(text[starts - 1], list(b"+-"))] = 4
    digits[(lengths == 8) & (first_digits == 2)] = 8
    epochs = np.flatnonzero(np.isin(lengths, _EPOCH_LENGTHS) & (first_digits == 1))
    digits[epochs] = 1
    for shift in (-2, 5):  # to the minutes of a date and time before or after the Unix time
        indices = np.add.outer(epochs, np.array([0, shift, shift + 1], np.int64))
        spans = runs.take(indices.ravel(), axis=0, mode="clip")
        epoch, minute, second = parse_numbers(data, spans).reshape(-1, 3).T
        is_clock = text[spans[1::3, 1]] == ord(":")
        if shift < 0:
            is_clock &= spans[2::3, 1] + 1 == starts[epochs]
        digits[epochs[is_clock & ((epoch - 60 * minute - second) % _ZONE_STEP_SECONDS == 0)]] = 2
    return digits


def _find_runs(mask: Flags) -> Ints:
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


@functools.lru_cache(maxsize=4096)
def _classify_shape(text: str) -> Shape:
    text = text.strip(" ")
    if len(text) > MAX_SHAPE_LENGTH or not text.strip("-=+_#* ") or text.startswith('{"'):
        return Shape("ignored")
    if _SUMMARY.match(text):
        return Shape("summary")
    if match := _TIME_LINE.fullmatch(text):
        words = _find_word_range(text, *match.span("time"))
        return Shape("time", words)
    if _BANNER.fullmatch(text):
        return Shape("banner")
    match = _DATED.search(text) or _DATELESS.match(text)
    time_words = parsed_words = _find_word_range(text, *match.span()) if match else range(0)
    words_list = text.split(" ")
    if epochs := [index for index in time_words if words_list[index] == "2"]:
        parsed_words = range(epochs[0], epochs[0] + 1)
    del words_list[time_words.start : time_words.stop]
    is_number = [bool(_QUANTITY.fullmatch(w) or _NUMBER.fullmatch(w)) for w in words_list]
    cells = "".join(
        "n" if number or word.lower() in MISSING_VALUES else "t"
        for word, number in zip(words_list, is_number, strict=True)
    )
    kind: Kind = "header"
    if any(map(_NUMBER.fullmatch, words_list)) or 2 * cells.count("n") > len(cells):
        kind = "row"
    elif re.search(r"--[^\W\d]|[^\W\d]--", text):
        kind = "groups"
    return Shape(kind, time_words, parsed_words, bool(match and match.re is _DATED), cells)


def _find_word_range(text: str, start: int, end: int) -> range:
    return range(text.count(" ", 0, start), text.count(" ", 0, end) + 1)
