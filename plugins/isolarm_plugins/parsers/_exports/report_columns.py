"""Matches the header of a space-aligned report to its rows, and gives each column a role."""

import functools
import re
from typing import NamedTuple

from isolarm.toolkit.tables import names
from isolarm_plugins.parsers._exports.report_shapes import ZONE, Shape

_TIME_TITLE = re.compile(rf"\(?(?:(?i:date|time|timestamp|datetime|epoch|clock|ts)|{ZONE})\)?")
_INDEX_NAME = re.compile(r"cpu|core|node|gpu|intr|tty|fan|temp|in|bus|[ptu]id|tgid|idx", re.I)
"""Numeric columns that identify a series, if they come before the measurements."""
_UNMEASURED_NAME = re.compile(r"CPU|P?PID|UID|TID|TGID|PR|NI|epoch")
_MAX_TIME_TITLES = 3


class Header(NamedTuple):
    text: str = ""
    """The line of names, with spaces in place of any time. Empty if the rows have no header."""
    groups: str = ""
    """The line above it that groups the columns, as in `---swap--- ---io---`."""
    is_timed: bool = False
    """Whether the line had a time of its own, where the rows have theirs."""


class Columns(NamedTuple):
    """The roles of a row's cells, each by its index among the words that are not the time."""

    metrics: dict[int, str]
    labels: dict[int, str]
    width: int
    """The number of columns. Any further words belong to the last column."""
    time_title: str


@functools.lru_cache(maxsize=4096)
def match_header(header: Header, shape: Shape, by: tuple[str, ...] = ()) -> Columns | None:
    """Return the columns of a row of `shape` below `header`, or None if the row does not fit."""
    cells, titles = shape.cells, _list_names(header)
    start = end = shape.time_words.start
    if shape.time_words and not header.is_timed and start == len(cells):
        start = end = len(titles)
        while start > max(end - _MAX_TIME_TITLES, 0) and _TIME_TITLE.fullmatch(titles[start - 1]):
            start -= 1
    elif shape.time_words and not header.is_timed:
        limit = min(start + _MAX_TIME_TITLES, len(titles))
        while end < limit and _TIME_TITLE.fullmatch(titles[end]):
            end += 1
    time_title, titles = " ".join(titles[start:end]), titles[:start] + titles[end:]
    if len(titles) == len(cells) + 1:
        if titles[0].endswith(":"):
            titles = titles[1:]  # the name of the table, as in `avg-cpu:`
        elif titles[-2:] == ["Mounted", "on"]:
            titles[-2:] = ["Mounted on"]
    elif len(cells) == len(titles) + 1 and cells == "t" + "n" * len(titles):
        titles = ["name", *titles]
    elif titles[:1] == ["total"] and re.fullmatch("tn+", cells):
        titles = ["name", *titles][: len(cells)]  # `free` ends its row for swap early
    has_trailing_text = len(cells) > len(titles) > 2 and cells[len(titles) - 1] == "t"
    if len(titles) != len(cells) and not has_trailing_text:
        return None
    return _assign_roles([title.removesuffix(":") for title in titles], cells, time_title, by)


def name_columns(title: str, shape: Shape, by: tuple[str, ...] = ()) -> Columns | None:
    """Return the columns of a row without a header, or None if it could be a line of a log."""
    if not (shape.has_date and re.fullmatch(r"n+|tt?n{5,}", shape.cells)):
        return None
    titles = [f"column_{index + 1}" for index in range(len(shape.cells))]
    return _assign_roles([title or "value"] if len(titles) == 1 else titles, shape.cells, "", by)


def _list_names(header: Header) -> list[str]:
    """Return the names in `header`, made unique by their group or else by their position."""
    words = list(
        re.finditer(r"\S+", re.sub(r"^\s*#|_\w+_$", lambda m: " " * len(m[0]), header.text))
    )
    texts = [word[0] for word in words]
    groups = list(re.finditer(r"\S+", header.groups))
    unique: list[str] = []
    for index, word in enumerate(words):
        name = word[0]
        if texts.count(name) > 1:
            covering = (group[0].strip("-") for group in groups if group.end() >= word.end())
            name = ".".join(filter(None, [next(covering, ""), name]))
        unique.append(f"{name}_{index + 1}" if name in unique else name)
    return unique


def _assign_roles(titles: list[str], cells: str, time_title: str, by: tuple[str, ...]) -> Columns:
    """Make labels of the columns that precede the measurements, and of any text that ends a row."""
    metrics: dict[int, str] = {}
    labels: dict[int, str] = {}
    for index, title in enumerate(titles):
        is_text = cells[index] == "t"
        is_index = _INDEX_NAME.fullmatch(title) and (title.isupper() or title in ("cpu", "gpu"))
        is_identifier = names.is_identifier(title) or _UNMEASURED_NAME.fullmatch(title)
        is_key = is_text or is_index or names.is_identifier(title)
        if title in by or (is_key and not metrics and title != "PR"):
            labels[index] = title
        elif is_text and (index == len(titles) - 1 or names.is_entity_name(title)):
            if not (names.is_attribute_name(title) or names.is_free_text_name(title)):
                labels[index] = title
        elif not (is_text or is_identifier):
            metrics[index] = title
    return Columns(metrics, labels, len(titles), time_title)
