"""Reads the table of known incidents for `replay --labels`."""

import re
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from isolarm.api import Floats, InputError
from isolarm.offline.evaluation import Period
from isolarm.offline.score.columns import find_label, format_cell, parse_labels
from isolarm.toolkit.tables import read_table
from isolarm.toolkit.tables.names import is_time_name, normalize_name
from isolarm.toolkit.tables.time_columns import has_times, is_clock_column, parse_times
from isolarm.toolkit.timestamps import AmbiguousDatesError

_START_NAME = re.compile(r"(^|_)(start|begin|began|from$|open)")
_END_NAME = re.compile(r"(^|_)(end(s|ed|time|date)?(_|$)|stop|until|to$|close|resolve|finish)")
_DAY_SECONDS = 86400


def read_periods(path: Path, source: str, zone: ZoneInfo) -> list[Period]:
    """Read periods from start and end columns, one time column, or rows labeled 0 and 1.

    If a `source` column contains `source`, the rows of other sources are omitted.
    """
    columns = read_table(path)
    table = {
        normalize_name(name): [" ".join(format_cell(cell).split()) for cell in column]
        for name, column in columns.items()
    }
    try:
        starts, ends = _find_start_and_end(table, zone)
        periods = _parse_periods(starts, ends, zone)
    except AmbiguousDatesError as error:
        raise InputError(f"{path}: {error.reason}; write dates as 2027-01-31") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    sources = np.array(table.get("source", [""] * len(periods)))
    is_selected = np.isin(sources, [source, ""]) | (source not in sources)
    periods = periods[is_selected]
    if label := find_label(columns):
        is_anomaly = parse_labels(columns[label])[is_selected] == 1
        periods = periods[is_anomaly] if ends else _merge_runs(periods, is_anomaly)
    return [(start, end) for start, end in periods.tolist()]


def _find_start_and_end(table: dict[str, list[str]], zone: ZoneInfo) -> tuple[list[str], list[str]]:
    """Return the start and end cells, chosen by column name or else order. Ends may be absent."""
    clocks = [name for name in table if is_clock_column(table[name])]
    dates = [n for n in table if n not in clocks and has_times(table[n], zone, _is_time_name(n))]
    start = next(filter(_START_NAME.search, [*dates, *table]), next(iter(dates or table)))
    others = [name for name in dates if name != start and start not in clocks]
    end = next((n for n in [*others, *table] if _END_NAME.search(n) and n != start), None)
    end = end or next(iter(others), None)
    if end is None and any("duration" in name for name in table):
        raise InputError("give each incident's end, not its duration")

    def join_date_and_time(name: str, name_pattern: re.Pattern[str]) -> list[str]:
        """Return column `name`, joined with its date or time-of-day column if that is separate."""
        parts = [name]
        if name in clocks:
            parts = [*dates[:1], name]
        elif not any(":" in text for text in table[name]):
            parts += [clock for clock in clocks if name_pattern.search(clock) or clock == "time"][
                :1
            ]
        rows = zip(table[name], zip(*map(table.__getitem__, parts), strict=True), strict=True)
        return [" ".join(row) if all(row) else cell for cell, row in rows]

    return join_date_and_time(start, _START_NAME), join_date_and_time(end, _END_NAME) if end else []


def _is_time_name(name: str) -> bool:
    """Return whether a numeric column called `name` may hold times. `column_N` has no header."""
    is_bound = bool(_START_NAME.search(name) or _END_NAME.search(name))
    return is_bound or is_time_name(name) or name.startswith("column")


def _parse_periods(starts: list[str], ends: list[str], zone: ZoneInfo) -> Floats:
    pairs = zip(starts, ends or starts, strict=True)
    texts = [text for start, end in pairs for text in (start, end or start)]
    times = parse_times(texts, zone, strict=True)
    if np.isnan(times).any():
        invalid_index = int(np.isnan(times).argmax())
        raise InputError(f"row {invalid_index // 2 + 1}: {texts[invalid_index]!r} is not a time")
    periods = times.reshape(-1, 2)
    # An end that is a date includes that entire day.
    periods[:, 1] += [_DAY_SECONDS if _is_date(text) else 0 for text in texts[1::2]]
    if (is_reversed := periods[:, 1] < periods[:, 0]).any():
        raise InputError(f"row {is_reversed.argmax() + 1} ends before it starts")
    return periods


def _is_date(text: str) -> bool:
    return not re.search(r":|\d{9}|\d{5}\.|T\d", text)


def _merge_runs(periods: Floats, is_anomaly: NDArray[np.bool_]) -> Floats:
    """Return one period for each run of rows, in time order, where `is_anomaly` is true."""
    order = np.argsort(periods[:, 0], kind="stable")
    edges = np.flatnonzero(np.diff(is_anomaly[order], prepend=False, append=False))
    return np.column_stack([periods[order[edges[::2]], 0], periods[order[edges[1::2] - 1], 1]])
