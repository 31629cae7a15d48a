"""Joins a time that is split over keys, as in `date=2027-01-02 time=10:00:00 tz=+0100`."""

import re

import numpy as np

from isolarm.api import Ints, Records
from isolarm.toolkit.spans import decode_spans
from isolarm.toolkit.tables.names import ZONE_NAMES, normalize_name
from isolarm.toolkit.tables.time_columns import ZONE, join_spans

_DATE_NAMES = ("date", "day", "log_date")
_DATE = re.compile(r"\d{8}|\d{1,4}[-/. ]\w{1,3}[-/. ]\d{1,4}")
_CLOCK = re.compile(r"\d\d?:\d\d[\d:.,]*(?: ?[AP]M)?")
_LOCAL_TIME = re.compile(rf"(?:.*[ T])?{_CLOCK.pattern}")


def join_time_fields(records: Records, times: Ints) -> tuple[bytes, Ints]:
    """Return a buffer, and the spans `times` joined with each record's date and zone keys."""
    dates = _find_field(records, _DATE_NAMES, _DATE)
    zones = _find_field(records, ZONE_NAMES, ZONE)
    if dates is None and zones is None:
        return records.data, times
    first = "".join(decode_spans(records.data, times[times[:, 1] > times[:, 0]][:1]))
    parts = [
        dates if _CLOCK.match(first) else None,
        times,
        zones if _LOCAL_TIME.fullmatch(first) else None,
    ]
    return join_spans(records.data + b" ", np.stack([p for p in parts if p is not None], axis=1))


def _find_field(records: Records, names: tuple[str, ...], pattern: re.Pattern[str]) -> Ints | None:
    """Return each record's span of a key in `names` whose first value matches `pattern`.

    A nested key counts only below a time, as `datetime.timezone` does, but not `user.timezone`.
    """
    for key, name in enumerate(records.field_names):
        if normalize_name(name).removeprefix("datetime_").removeprefix("timestamp_") in names:
            fields = records.fields[records.fields[:, 1] == key]
            if any(map(pattern.fullmatch, decode_spans(records.data, fields[:1, 2:]))):
                spans = np.zeros((len(records), 2), np.int64)
                spans[fields[:, 0]] = fields[:, 2:]
                return spans
    return None
