"""Detects a table's delimiter, header and first data row from its first lines."""

import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from isolarm.toolkit.tables.names import (
    TIME_NAMES,
    has_date_fields,
    is_identifier,
    is_time_name,
    normalize_name,
)
from isolarm.toolkit.textio import MAX_LINE_BYTES
from isolarm.toolkit.timestamps.zone_names import IANA_PATTERN

MAX_HEAD_LINES = 120
_DELIMITERS = "\t;|,"
_HEADER_ROWS = 3

MISSING_VALUES = frozenset(
    {"", "-", "--", "?", ".", "\u2013", "\u2014", "\\n", "na", "n/a", "n.a.", "<na>", "nan", "-nan"}
    | {"nat", "null", "nil", "none", "undefined", "missing", "no data", "inf", "+inf", "-inf"}
    | {"infinity", "-infinity", "\u221e", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?"}
)
"""The spellings of a missing number, in lower case."""

_UNIT = re.compile(
    r"[\[(].*[\])]|units?|utc|date|text|count|-|%|°?[cf]|[nu\u03bcµm]?s|sec\w*|[kmgt]?i?b(/s)?|\w+/\w+|",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+($€£]{0,2}[.,]?\d[\d.,'\s]*(?:[eE][-+]?\d+)?\s?(\D{0,6})")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = re.compile(
    rf"(?:[a-z]{{3,9}},? )?(?:\d{{1,4}}([-/.])\d\d?\1\d{{1,4}}|\d\d?[-/ ]{_MONTH}[-/ ]\d+"
    rf"|{_MONTH} +\d\d?|\d{{8}}T\d+|\d\d?:\d\d)"
    rf"(?:[-+\d\s:.,/TZ@]|[ap]m|[A-Z]{{3,4}}$|(?:UTC|GMT)(?=[-+])|\[?{IANA_PATTERN}\]?$)*",
    re.IGNORECASE,
)
_LEVEL = re.compile(r"trace|debug|info|notice|warn\w*|err\w*|fatal|crit\w*|log", re.IGNORECASE)
_LOG_COLUMNS = ({"level", "severity", "loglevel"}, {"message", "msg", "content", "log"})

Kind = Literal["missing", "time", "number", "text"]


class Layout(NamedTuple):
    delimiter: str
    names: Sequence[str]
    """Column names: unique and non-empty."""
    header: Sequence[str]
    """The header's cells as written; empty if the table has no header."""
    start: int
    """The offset of the first row."""
    ends_in_text: bool
    confidence: float
    """The confidence, from 0 to 1, that this is a table of numbers rather than a log."""


class _Row(NamedTuple):
    cells: list[str]
    start: int
    end: int


def normalize_cell(cell: str) -> str:
    """Replace typographic spaces, digits and signs with ASCII ones, and strip the cell."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").replace("\u2019", "'")
    return cell.strip()


def classify_cell(cell: str) -> Kind:
    if cell.replace(".", "", 1).isdecimal():
        return "number"
    cell = normalize_cell(cell)
    if cell.lower() in MISSING_VALUES:
        return "missing"
    if _TIME.fullmatch(cell):
        return "time"
    return "number" if _NUMBER.fullmatch(cell) else "text"


def find_layout(data: bytes, delimiter: str | None = None) -> Layout | None:
    """Return the layout of the table that `data` starts with, or None if there is none."""
    lines = data[: 3 * MAX_LINE_BYTES].split(b"\n", MAX_HEAD_LINES)[:-1]
    skip = 0
    if lines and (declared := re.fullmatch(rb'"?sep=(.)"?[\s,;]*', lines[0], re.IGNORECASE)):
        delimiter, skip = delimiter or declared[1].decode(errors="replace"), 1
    if next((line for line in lines if line.strip()), b"{").lstrip().startswith(b"{"):
        return None
    head = b"\n".join(lines)
    candidates = delimiter or [candidate for candidate in _DELIMITERS if candidate.encode() in head]
    splits = {candidate: _split_rows(lines, skip, candidate) for candidate in candidates}
    delimiter = max(splits, key=lambda candidate: _score_delimiter(splits[candidate]), default=",")
    rows = splits.get(delimiter) or _split_rows(lines, skip, delimiter)
    if rows and _find_modal_width(rows) == 1:
        spaced = _split_rows(lines, skip, " ")
        if len({len(row.cells) for row in spaced}) == 1 and _find_modal_width(spaced) > 1:
            layout = _build_layout(spaced, " ")  # a log can be as regular, but has no time header
            return layout if _is_time_header(list(layout.header)) else layout._replace(confidence=0)
    return _build_layout(rows, delimiter) if rows else None


def _split_rows(lines: list[bytes], skip: int, delimiter: str) -> list[_Row]:
    """Split `lines[skip:]` into rows, omitting blank rows and Markdown rules and fences."""
    offsets = list(itertools.accumulate((len(line) + 1 for line in lines), initial=0))
    texts = (line.decode(errors="replace").replace("\r", " ").strip(" ") for line in lines[skip:])
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True)
    rows, first = [], skip
    with suppress(csv.Error):  # a cell exceeds the csv module's size limit
        for cells in reader:
            last = skip + reader.line_num
            cells = [cell.strip() for cell in cells]
            if any(cell.strip("-:") for cell in cells) and not cells[0].startswith("```"):
                rows.append(_Row(cells, offsets[first], offsets[last]))
            first = last
    return rows


def _find_modal_width(rows: list[_Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width] * width, width), default=0)


def _score_delimiter(rows: list[_Row]) -> tuple[bool, int]:
    """Rank a delimiter. A wrong one leaves the real one in the first cell, making it text."""
    width = _find_modal_width(rows)
    regular = [row for row in rows if len(row.cells) == width > 1]
    has_values = any(classify_cell(row.cells[0]) != "text" for row in regular[-3:])
    return has_values and 2 * len(regular) > len(rows), len(regular)


def _build_layout(rows: list[_Row], delimiter: str) -> Layout:
    rows = _select_first_table(rows)
    width = _find_modal_width(rows)
    regular = [row for row in rows if len(row.cells) == width]
    kinds = _classify_columns(regular, width)
    first = next((index for index, row in enumerate(rows) if _is_data(row.cells, kinds)), None)
    if first is None:  # no row has numbers or times yet
        first = rows.index(regular[0]) + 1
    elif first == 0 and _has_index_header(rows):
        first = 1
    header: list[str] = []
    if (index := _find_header(rows[:first], width)) is not None:
        header = [re.sub(r"^#+\s*(?=\S)", "", rows[index].cells[0]), *rows[index].cells[1:]]
        kinds = _classify_columns(rows[first:], len(header))
        # Skip rows of units, but keep a malformed first row so that it is counted.
        first = next((i for i in range(index + 1, first) if _has_values(rows[i].cells)), first)
    start = rows[first - 1].end if first else rows[0].start
    confidence = _estimate_confidence(header, kinds, rows[first:], first)
    names = _make_names(header or [""] * width)
    return Layout(delimiter, names, header, start, kinds[-1] in ("text", "missing"), confidence)


def _select_first_table(rows: list[_Row]) -> list[_Row]:
    """Return the rows before a second header, which writers add when columns change."""
    headers = [index for index, row in enumerate(rows) if _is_time_header(row.cells)]
    for first, second in itertools.pairwise(headers):
        if second > first + 1 and _has_values(rows[first + 1].cells):
            return rows[:second]
    return rows


def _is_time_header(cells: list[str]) -> bool:
    timed = len(cells) > 1 and not set(map(str.lower, cells)).isdisjoint(TIME_NAMES)
    return (timed or has_date_fields(cells[:3])) and "time" not in map(classify_cell, cells)


def _has_values(cells: list[str]) -> bool:
    non_units = itertools.filterfalse(_UNIT.fullmatch, cells)
    return any(classify_cell(cell) in ("time", "number") for cell in non_units)


def _has_index_header(rows: list[_Row]) -> bool:
    """Detect the header 0, 1, 2..., which pandas writes for unnamed columns."""
    cells = rows[0].cells
    min_width = 2 if any("." in cell for row in rows[1:3] for cell in row.cells) else 4
    return len(cells) >= min_width and cells == [str(index) for index in range(len(cells))]


def _classify_columns(body: list[_Row], width: int) -> list[Kind]:
    padded = [(cells + [""] * width)[:width] for cells in _sample_rows(body)] or [[""] * width]
    return [_classify_column(cells) for cells in zip(*padded, strict=True)]


def _sample_rows(body: list[_Row]) -> list[list[str]]:
    """Return up to 7 rows from the second half of `body`, which has no titles."""
    later = body[len(body) // 2 :]
    return [row.cells for row in later[:: len(later) // 7 + 1]]


def _classify_column(cells: Sequence[str]) -> Kind:
    kinds = Counter(classify_cell(cell) for cell in cells)
    del kinds["missing"]
    return max(kinds, key=lambda kind: (kinds[kind], kind != "text"), default="missing")


def _is_data(cells: list[str], kinds: list[Kind]) -> bool:
    votes = []
    for cell, expected in zip(cells, kinds, strict=False):
        if expected in ("time", "number"):
            kind = classify_cell(cell)
            if kind == "text" and (expected == "time" or is_time_name(cell)):
                return False
            if kind != "missing":
                votes.append(kind == expected)
            if kind == expected == "time" and 2 * len(cells) > len(kinds) and len(votes) == 1:
                return not cells[0].endswith(":") and (cell is cells[0] or len(cells) > 2)
    return 2 * sum(votes) > len(votes) and 2 * len(cells) > len(kinds)


def _find_header(rows: list[_Row], width: int) -> int | None:
    """Return the index of the row of names, as opposed to titles, column groups or units."""

    def rank_row(index: int) -> tuple[bool, bool, bool, int, int]:
        cells = rows[index].cells
        has_few_units = 2 * sum(bool(_UNIT.fullmatch(cell)) for cell in cells) < len(cells)
        is_text = _is_time_header(cells) or not _has_values(cells)
        is_near = len(rows) - index <= _HEADER_ROWS or _is_time_header(cells)
        return is_near, is_text, has_few_units, min(len(set(cells) - {""}), width), index

    def is_filled(index: int) -> bool:
        cells = rows[index].cells
        return 2 * sum(map(bool, cells)) >= width and len(cells) >= min(width, 2)

    return max(filter(is_filled, range(len(rows))), key=rank_row, default=None)


def _make_names(header: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for column, cell in enumerate(header):
        unnamed = "index" if column == 0 and any(header) else f"column_{column + 1}"
        name = " ".join(cell.split()) or unnamed
        while name in names:
            name = f"{name}_{column + 1}"
        names[name] = None
    return list(names)


def _estimate_confidence(header: list[str], kinds: list[Kind], body: list[_Row], top: int) -> float:
    """Return `Layout.confidence`. `top` is the number of rows above `body`."""
    names = {normalize_name(cell) for cell in header}
    # Column names are short and, unlike log lines, contain no timestamps.
    is_log_line = any(len(cell) > 200 or re.search(r"\d:\d\d:\d\d", cell) for cell in header)
    has_names = bool(header) and not is_log_line
    has_time = has_names and (not names.isdisjoint(TIME_NAMES) or has_date_fields(header[:3]))
    # Ragged rows are tolerated below a header that names a time column.
    widths = [len(row.cells) for row in body]
    regular_count = len(widths) - widths.count(1) if has_time else widths.count(len(kinds))
    if len(kinds) < 2 or regular_count < (0.5 if has_time else 0.9) * len(body):
        return 0.0
    if all(not names.isdisjoint(columns) for columns in _LOG_COLUMNS):
        return 0.2
    if not body:
        return 0.9 if has_time else 0.0
    if header:
        named_kinds = zip(header, kinds, strict=True)
        kinds = ["text" if name and is_identifier(name) else kind for name, kind in named_kinds]
    if has_time and ("number" in kinds or "missing" in kinds):
        return 0.98
    cells = [cell for row in _sample_rows(body) for cell in row]
    number_count = sum(bool(match and not match[1]) for match in map(_NUMBER.fullmatch, cells))
    if top > len(body):
        return 0.0
    if has_names and "number" in kinds and (number_count or "time" in kinds):
        return 0.95 if "time" in kinds or "text" not in kinds else 0.6
    has_prose = any(classify_cell(cell) == "text" and re.search(r"[\s=]", cell) for cell in cells)
    # Constant text, such as a unit, is no evidence of a log, unless it is a level.
    texts = {cell for cell in cells if classify_cell(cell) == "text"}
    is_constant = len(body) > 1 and len(texts) == kinds.count("text") == 2 and "time" in kinds
    is_constant = is_constant and not any(map(_LEVEL.fullmatch, texts))
    mostly_numbers = number_count and (is_constant or kinds.count("number") >= kinds.count("text"))
    return 0.8 if not header and mostly_numbers and not has_prose else 0.0
