"""Finds the column, or the columns, that hold a table's time."""

import re
from collections.abc import Sequence
from datetime import UTC, timedelta, timezone, tzinfo
from typing import NamedTuple

import numpy as np

from isolarm.api.plugins import InputError
from isolarm.toolkit.spans import as_array, parse_numbers
from isolarm.toolkit.tables.cells import Cells, encode_spans
from isolarm.toolkit.tables.layout import Layout, classify_cell
from isolarm.toolkit.tables.names import (
    TIME_NAMES,
    ZONE_NAMES,
    is_identifier,
    is_time_name,
    normalize_name,
)
from isolarm.toolkit.timestamps import SPREADSHEET_DAYS, TimeReader
from isolarm.toolkit.timestamps.kernels import DAY_SECONDS
from isolarm.toolkit.timestamps.zone_names import (
    ABBREVIATION_PATTERN,
    IANA_PATTERN,
    find_stated_zone,
)
from isolarm.util.arrays import Floats, Ints
from isolarm.util.validation import suggest_name

SAMPLE_ROWS = 25
"""The number of rows from which a column's content is inferred."""

ZONE = re.compile(rf"{IANA_PATTERN}|{ABBREVIATION_PATTERN}|(?:UTC|GMT)?[-+]\d\d?(?::?[034][05])?")
_CLOCK = re.compile(rf"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]m)? ?(?:{ZONE.pattern})?", re.I)
_ZONE_SETTING = re.compile(r"(?:time ?_?zone|\btz|\btimes? (?:are |is )?in)\b\W*(.{1,60})", re.I)
_ROUNDED_EPOCH = re.compile(r"1[.,]\d{1,6}E\+(?:09|1[258])")
_DATE_FIELDS = (
    (("year", "yr", "yyyy", "yy", "jahr"), r"(?:19|20)?\d\d"),
    (("month", "mon", "mo", "mm", "monat"), r"0?[1-9]|1[0-2]|[^\W\d]{3,9}"),
    (("day", "dd", "dy", "da", "dom", "day_of_month", "tag"), r"[0-3]?\d"),
)
_CLOCK_FIELDS = (
    (("hour", "hours", "hr", "hh", "h", "stunde"), r"[0-2]?\d(?:[0-5]\d)?"),
    (("minute", "minutes", "min", "mins", "mi", "mn", "mm", "m"), r"[0-5]?\d"),
    (("second", "seconds", "sec", "secs", "ss", "s", "sekunde"), r"[0-6]?\d(?:[.,]\d+)?"),
)
"""For each field of a time that is split over columns: its names, and the pattern of its cells."""


class TimeColumns(NamedTuple):
    columns: list[int]
    """One column, or one for each field of the time."""
    format: str | None


def is_majority(flags: Sequence[object], total: int | None = None) -> bool:
    """Return whether at least half of `total` (by default, all `flags`) are true; false if none."""
    return 2 * sum(map(bool, flags)) >= max(len(flags) if total is None else total, 1)


def is_clock_column(texts: Sequence[str]) -> bool:
    """Return whether most non-empty `texts` are a time of day without a date."""
    return is_majority([_CLOCK.fullmatch(text) for text in texts if text])


def has_times(texts: Sequence[str], zone: tzinfo, has_time_name: bool) -> bool:
    """Return whether any of the first `texts` is a time. Numbers count only if `has_time_name`."""
    if not has_time_name and classify_cell(max(texts[:50], key=len)) == "number":
        return False
    return not np.isnan(parse_times(texts[:50], zone)).all()


def parse_times(texts: Sequence[str], zone: tzinfo, strict: bool = False) -> Floats:
    """Parse timestamps, and spreadsheet serial dates from 2001 to 2100; NaN for other text."""
    data, spans = encode_spans(texts)
    times = TimeReader(zone, strict=strict).read(data, spans)
    serial = TimeReader(zone, "spreadsheet").read(data, spans)
    plausible = (serial > 1e9) & (serial < np.ptp(SPREADSHEET_DAYS) * DAY_SECONDS)
    return np.where(np.isnan(times) & plausible, serial, times)


def join_time_cells(cells: Cells, columns: Sequence[int]) -> tuple[bytes, Ints]:
    """Return a buffer, and for each row the span of its `columns` joined by spaces."""
    if len(columns) == 1:
        return cells.data, cells.spans[:, columns[0]]
    return join_spans(cells.data, cells.spans[:, columns])


def join_spans(data: bytes, spans: Ints) -> tuple[bytes, Ints]:
    """Join each row of `spans` by spaces. `data` must have a byte after each span."""
    width = spans.shape[1]
    starts, ends = spans.reshape(-1, 2).T
    lengths = ends - starts + 1
    stops = np.cumsum(lengths)
    joined = as_array(data)[np.repeat(ends + 1 - stops, lengths) + np.arange(lengths.sum())]
    joined[stops - 1] = ord(" ")
    row_stops = stops[width - 1 :: width]
    return joined.tobytes(), np.column_stack([np.append(0, row_stops)[:-1], row_stops - 1])


def find_preamble_zone(preamble: bytes) -> str | None:
    """Return the text that states a zone above a table's header, as in `# Timezone: CET`."""
    settings = _ZONE_SETTING.findall(preamble.decode(errors="replace"))
    return next((text for text in settings if find_stated_zone(text)), None)


def find_header_zone(layout: Layout, columns: Sequence[int]) -> tzinfo | None:
    """Return the zone that the names of the time `columns` state."""
    return find_stated_zone(" ".join(layout.names[column] for column in columns))


def find_time_columns(
    layout: Layout, cells: Cells, configured: str | None, format: str | None
) -> TimeColumns:
    """Find the time by content first and name second, or raise InputError.

    `configured` and `format` are the options `time_column` and `time_format`.
    """
    cells = cells.select_rows(slice(SAMPLE_ROWS))
    names = [normalize_name(name) for name in layout.names]
    if configured and normalize_name(configured) not in names:
        hint = suggest_name(configured, layout.names)
        raise InputError(f"there is no column {configured}; {hint}")
    time = None if configured else _find_split_date(names, cells)
    time = time or _find_whole_date(layout, cells, configured, format)
    for column, name in enumerate(names):
        if name in ZONE_NAMES and _match_column(cells, column, ZONE.pattern):
            if find_header_zone(layout, time.columns) or _has_offsets(cells, time):
                break
            extended = TimeColumns([*time.columns, column], time.format)
            if _can_parse(cells, extended):
                return extended
    return time


def _match_column(cells: Cells, column: int, pattern: str) -> bool:
    return is_majority([re.fullmatch(pattern, text) for text in cells.get_texts(column) if text])


def _can_parse(cells: Cells, time: TimeColumns) -> bool:
    times = TimeReader(UTC, time.format).read(*join_time_cells(cells, time.columns))
    return is_majority(list(~np.isnan(times)), sum(map(bool, cells.get_texts(time.columns[0]))))


def _has_offsets(cells: Cells, time: TimeColumns) -> bool:
    """Return whether the times are the same in any zone, as those with an offset are."""
    data, spans = join_time_cells(cells, time.columns)
    zones = UTC, timezone(timedelta(hours=1))
    first, second = (TimeReader(zone, time.format).read(data, spans) for zone in zones)
    return bool((first == second).any())


def _find_fields(
    names: list[str], cells: Cells, fields: Sequence[tuple[Sequence[str], str]], used: list[int]
) -> list[int]:
    """Return the columns of the first `fields`, up to one that is absent. Skip those in `used`."""
    columns: list[int] = []
    for aliases, pattern in fields:
        matches = [
            column
            for column, name in enumerate(names)
            if re.sub(rf"_(?:{column + 1}|utc|gmt)$", "", name) in aliases  # `MM,mm` is `mm,mm_5`
            and column not in used + columns
            and not (name == "min" and "max" in names and "sec" not in names)
            and _match_column(cells, column, pattern)
        ]
        if not matches:
            break
        columns.append(matches[0])
    return columns


def _find_clock_columns(names: list[str], cells: Cells, date_columns: list[int]) -> list[int]:
    """Return a column with the time of day, or else the columns of its fields, if any."""
    clocks = [column for column in range(len(names)) if is_clock_column(cells.get_texts(column))]
    clocks.sort(key=lambda column: not is_time_name(names[column]))
    if "time" in names and _match_column(cells, names.index("time"), r"[0-2]\d(?:[0-5]\d){1,2}"):
        clocks.append(names.index("time"))  # HHMM or HHMMSS
    return clocks[:1] or _find_fields(names, cells, _CLOCK_FIELDS, date_columns)


def _find_split_date(names: list[str], cells: Cells) -> TimeColumns | None:
    """Find a time that has a column for each of the year, the month and the day."""
    date = _find_fields(names, cells, _DATE_FIELDS, [])
    if len(date) < len(_DATE_FIELDS):
        return None
    clock = _find_clock_columns(names, cells, date)
    if any(name in TIME_NAMES and column not in clock for column, name in enumerate(names)):
        return None  # the fields are derived from a column that holds the whole time
    short_format = " ".join(["%y %m %d", *["%H", "%M", "%S"][: len(clock)]])
    candidates = (TimeColumns(date + clock, format) for format in (None, short_format))
    return next((time for time in candidates if _can_parse(cells, time)), None)


def _find_whole_date(
    layout: Layout, cells: Cells, configured: str | None, format: str | None
) -> TimeColumns:
    """Find the column with the date, and any further columns with the time of day."""
    names = [normalize_name(name) for name in layout.names]

    def rank_column(column: int) -> tuple[bool, int, bool]:
        name = names[column]
        preference = TIME_NAMES.index(name) if name in TIME_NAMES else len(TIME_NAMES)
        return name != normalize_name(configured or "?"), preference, not is_time_name(name)

    def can_parse(*columns: int) -> bool:
        return _can_parse(cells, TimeColumns(list(columns), format))

    columns = sorted(range(len(names)), key=rank_column)
    texts = {column: [text for text in cells.get_texts(column) if text] for column in columns}
    clocks = [column for column in columns if is_clock_column(texts[column])]
    best, examples = columns[0], texts[columns[0]]
    if 2 * len(set(examples)) < len(examples) and all(map(_ROUNDED_EPOCH.fullmatch, examples)):
        raise InputError(
            f"a spreadsheet has rounded the times in column {layout.names[best]} to "
            f"{examples[0]}; format that column as a number, and save the table again"
        )
    numeric = []
    for column in [best] if configured else columns:
        if is_majority([classify_cell(text) == "number" for text in texts[column]]):
            numeric.append(column)
        is_eligible = configured or is_time_name(names[column]) or column not in numeric
        if is_eligible and texts[column] and column not in clocks:
            has_clock = any(":" in text for text in texts[column])
            clock = [] if has_clock else clocks[:1] or _find_clock_columns(names, cells, [column])
            if clock and can_parse(column, *clock):
                return TimeColumns([column, *clock], format)
            if can_parse(column):
                return TimeColumns([column], format)
    for column in numeric:
        values = parse_numbers(*encode_spans([text.replace(",", ".") for text in texts[column]]))
        values = values[np.isfinite(values)]
        steps = np.diff(values)
        if not configured and max(np.sum(steps >= 0), np.sum(steps <= 0)) < 0.8 * len(steps):
            continue
        if can_parse(column) and not is_identifier(names[column]):
            return TimeColumns([column], format)
        if (configured or names[column] in TIME_NAMES) and len(values):
            in_range = SPREADSHEET_DAYS[0] < values.min() < SPREADSHEET_DAYS[1]
            is_serial = in_range and ("date" in names[column] or (values % 1 > 0).any())
            return TimeColumns([column], "spreadsheet" if is_serial else "unix")
    if best in clocks and (configured or is_time_name(names[best])):
        return TimeColumns([best], format or "clock")
    if examples and (configured or names[best] in TIME_NAMES):
        cell = f"{examples[0][:40]!r} in column {layout.names[best]}"
        raise InputError(f"{cell} is not a date and time; set time_format")
    listed = ", ".join(layout.names[:6]) + (", ..." if len(names) > 6 else "")
    raise InputError(
        f"the table has no time column (it has {listed}); `isolarm score` ranks rows without one"
    )
