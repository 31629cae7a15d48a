import random
from datetime import datetime
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import pytest
from pydantic import ValidationError

from isolarm.api import InputError
from isolarm.state import decode, encode
from isolarm.toolkit.spans import find_line_spans
from isolarm.toolkit.timestamps import (
    AmbiguousDatesError,
    TimeOptions,
    TimeReader,
    TimeState,
    parse_time,
)
from support.parsing import MTIME, UTC, as_lines, to_unix

BERLIN = ZoneInfo("Europe/Berlin")


def read_times(reader, *stamps, mtime=MTIME):
    data = as_lines("\n".join(stamps)).data
    return reader.read(data, find_line_spans(data), mtime).tolist()


def decode_state(saved):
    return msgspec.convert(decode(saved), TimeState)


TIMESTAMPS = {
    "2024-03-15 14:05:09": [
        *("2024-03-15T14:05:09Z", "2024/3/15 14:5:9", "2024.03.15_14.05.09", "20240315140509"),
        *("20240315T140509Z", "240315 140509", "15/Mar/2024:07:05:09 -0700", "1710511509"),
        *("3/15/2024 2:05:09 PM", "3/15/24 2:05:09\u202fp.m.", "15.03.2024, 14:05:09"),
        *("Fri, 15 Mar 2024 14:05:09 GMT", "Fri Mar 15 14:05:09 2024", "15-MAR-24 14:05:09"),
        *("March 15th, 2024 at 2:05:09 pm", "2024-03-15 19:35:09+05:30", "1.710511509e+09"),
        *("2024-03-15 16:05:09+02", "2024-03-15 15:05:09 CET", "2024-03-15 14:05:09 +0000 UTC"),
        *(' "2024-03-15 14:05:09" ', "2024-03-15T15:05:09+01:00[Europe/Paris]"),
        "Fri Mar 15 10:05:09 EDT 2024",
    ],
    "2024-03-15 14:05:09.25": [
        *("2024-03-15 14:05:09,250", "2024-03-15 14:05:09:250", "2024-03-15-14.05.09.250000"),
        *("1710511509.25", "1710511509250", "1710511509250000", "1710511509250000000"),
    ],
    "2024-03-15 00:00": ["2024-03-15", "20240315", "15 march 2024", "3/15/2024 12:00 AM"],
    "2024-03-01 00:00": ["2024-03", "Mar 2024", "2024-02-29 24:00:00"],
    "1998-03-15 12:30": ["15/3/98 12:30 PM"],
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [(text, expected) for expected, texts in TIMESTAMPS.items() for text in texts],
)
def test_layout_is_detected(text, expected):
    assert parse_time(text, UTC, MTIME) == to_unix(expected)


@pytest.mark.parametrize(
    "text", ["", "12.5", "45123", "1.2.3", "2023-02-29", "2024-13-01", "2024-01-01 25:00", "10:30"]
)
def test_invalid_timestamp_gives_none(text):
    assert parse_time(text, UTC) is None


@pytest.mark.parametrize(
    "name", ["UTC", "Europe/Dublin", "America/Sao_Paulo", "Australia/Lord_Howe"]
)
def test_local_times_match_zoneinfo(name):
    zone, rng = ZoneInfo(name), random.Random(name)
    seconds = sorted(rng.randrange(0, 2**31) for _ in range(2000))
    stamps = [f"{datetime.fromtimestamp(value, zone):%Y-%m-%d %H:%M:%S}" for value in seconds]
    expected = [datetime.fromisoformat(value).replace(tzinfo=zone).timestamp() for value in stamps]
    assert read_times(TimeReader(zone), *stamps) == expected


@pytest.mark.parametrize(
    ("mtime", "time_text", "expected"),
    [
        ("2027-01-01 00:00:10", "Dec 31 23:59:58", "2026-12-31 23:59:58"),
        ("2026-12-31 23:59:50", "Jan  1 00:00:02", "2027-01-01 00:00:02"),
        ("2026-12-30 12:00:00", "Jan  1 00:00:02", "2026-01-01 00:00:02"),
        ("2027-03-01 00:00:00", "Feb 29 10:00:00", "2024-02-29 10:00:00"),
    ],
)
def test_missing_year_is_latest_within_a_day_of_mtime(mtime, time_text, expected):
    assert read_times(TimeReader(UTC), time_text, mtime=to_unix(mtime)) == [to_unix(expected)]


@pytest.mark.parametrize(("step", "hosts"), [(60, 1), (1800, 3), (3600, 1), (3600, 3)])
@pytest.mark.parametrize("batch", [1, 7, 10_000])
def test_repeated_dst_hour_is_resolved_by_order(step, hosts, batch):
    seconds = np.repeat(
        np.arange(to_unix("2026-10-24 21:00"), to_unix("2026-10-25 04:00"), step), hosts
    )
    stamps = [f"{datetime.fromtimestamp(value, BERLIN):%F %T}" for value in seconds]
    reader, actual = TimeReader(BERLIN), []
    for start in range(0, len(stamps), batch):
        actual += read_times(reader, *stamps[start : start + batch])
        saved, reader = encode(reader.save()), TimeReader(BERLIN)
        reader.restore(decode_state(saved))
    assert actual == seconds.tolist()


def test_small_disorder_is_not_a_dst_transition():
    clocks = ["02:30:05", "02:30:01", "02:59:59", "02:00:00", "02:59:58", "02:00:01"]
    actual = read_times(TimeReader(BERLIN), *(f"2026-10-25 {clock}" for clock in clocks))
    hours = [datetime.fromtimestamp(value, UTC).hour for value in actual]
    assert hours == [0, 0, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("stamps", "first"),
    [
        (["01/02/2024", "13/02/2024"], "2024-02-01"),
        (["01/02/2024", "01/13/2024"], "2024-01-02"),
        (["01/02/2024 23:55", "02/02/2024 00:00"], "2024-02-01 23:55"),
        (["01/02/24 23:55", "01/03/24 00:00"], "2024-01-02 23:55"),
        (["01.02.2024"], "2024-02-01"),
        (["03/03/2024"], "2024-03-03"),
    ],
)
def test_date_order_is_inferred(stamps, first):
    assert read_times(TimeReader(UTC, strict=True), *stamps)[0] == to_unix(first)


def test_date_order_survives_restore():
    before, after = TimeReader(UTC, strict=True), TimeReader(UTC, strict=True)
    read_times(before, "31/01/2024")
    after.restore(decode_state(encode(before.save())))
    assert read_times(after, "01/02/2024") == [to_unix("2024-02-01")]


def test_strict_reader_rejects_ambiguous_dates():
    with pytest.raises(AmbiguousDatesError, match=r"'01/02/2024'.*day_first"):
        read_times(TimeReader(UTC, strict=True), "01/01/2024", "01/02/2024")
    assert read_times(TimeReader(UTC, day_first=True, strict=True), "01/02/2024") == [
        to_unix("2024-02-01")
    ]


@pytest.mark.parametrize("time_text", ["01/02/2027 10:00", "02/01/2027 10:00", "27/01/02 10:00"])
def test_ambiguous_date_resolves_nearest_to_mtime(time_text):
    assert read_times(TimeReader(UTC), time_text) == [to_unix("2027-01-02 10:00")]


@pytest.mark.parametrize(
    ("time_format", "time_text", "expected"),
    [
        ("%Hh%M on %d of %B %Y", "9h30 on 4 of July 2024", "2024-07-04 09:30"),
        ("%d%m%y-%T.%f%z", "040724-09:30:00.5+0100", "2024-07-04 08:30:00.5"),
        ("unix", "90", "1970-01-01 00:01:30"),
        ("spreadsheet", "45477.25", "2024-07-04 06:00"),
    ],
)
def test_time_format_option(time_format, time_text, expected):
    assert read_times(TimeOptions(time_format=time_format).create_time_reader(UTC), time_text) == [
        to_unix(expected)
    ]


@pytest.mark.parametrize("time_format", ["%j", "%d %d", "yyyy-MM-dd"])
def test_invalid_time_format_is_rejected(time_format):
    with pytest.raises(ValidationError, match="time_format"):
        TimeOptions(time_format=time_format)


@pytest.mark.parametrize(
    "date", ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d-%m-%Y", "%d.%m.%y"]
)
@pytest.mark.parametrize(
    "clock", ["", " %H:%M", "T%H:%M:%S", "-%H.%M.%S", "_%H-%M-%S", " %I:%M %p"]
)
def test_date_and_clock_layouts_combine(date, clock):
    rng, layout = random.Random(0), date + clock
    stamps = [f"{datetime.fromtimestamp(rng.randrange(2**31), UTC):{layout}}" for _ in range(200)]
    expected = [
        datetime.strptime(value, layout).replace(tzinfo=UTC).timestamp() for value in stamps
    ]
    assert read_times(TimeReader(UTC, strict=True), *stamps) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("14 Nov 07:01:22.5", "2026-11-14 07:01:22.5"),
        ("14/Nov/07:01:22:05", "2007-11-14 01:22:05"),
        ("15-Mar-2024::14:05:09", "2024-03-15 14:05:09"),
        ("2024年3月15日 14:05", "2024-03-15 14:05"),
        ("Fri Mar 15 2024 15:05:09 GMT+0100 (Central European Time)", "2024-03-15 14:05:09"),
        ("1.710511509E+12", "2024-03-15 14:05:09"),
        ("1,710511509E+12", "2024-03-15 14:05:09"),
        ("1,710,511,509,250", "2024-03-15 14:05:09.25"),
    ],
)
def test_application_specific_layouts(text, expected):
    assert parse_time(text, UTC, MTIME) == to_unix(expected)


def find_times(reader, *lines, mtime=MTIME):
    data = as_lines("\n".join(f"{line} ready" for line in lines)).data
    return reader.find(data, find_line_spans(data), mtime)[0].tolist()


def test_dateless_times_continue_past_midnight():
    reader = TimeReader(UTC)
    actual = find_times(reader, "09:00:00", "23:59:59", "00:00:01", "23:59:58", "11:00:00")
    saved, reader = encode(reader.save()), TimeReader(UTC)
    reader.restore(decode_state(saved))
    actual += find_times(reader, "20:00:00", "08:00:00")
    days = ["1 09:00", "1 23:59:59", "2 00:00:01", "1 23:59:58", "2 11:00", "2 20:00", "3 08:00"]
    assert actual == [to_unix(f"2027-01-0{day}") for day in days]


def test_dateless_times_follow_new_mtime():
    reader = TimeReader(UTC)
    find_times(reader, "11:59:00")
    assert find_times(reader, "12:00:00", mtime=MTIME + 3 * 86400) == [MTIME + 3 * 86400]


def test_uptimes_end_at_mtime_across_reboot():
    actual = find_times(TimeReader(UTC), "[    1.500000]", "[ 5000.000000]", "[    2.000000]")
    assert actual == [MTIME - 5000.5, MTIME - 2, MTIME]


STATED_ZONES = [
    "2026-03-14 12:00:01.000 MSK",
    "2026-03-14 16:00:01 WIB",
    "2026-03-14 19:30:01 ACDT",
    "2026-03-14 06:30:01 NDT",
    "2026-03-14 10:00:01 BST",
    "14-Mar-2026 10:00:01 Europe/Berlin",
    "2026-03-14 05:00:01 America/New_York",
    "2026-03-14 06:00:01 America/Argentina/Buenos_Aires",
    "2026-03-14 09:00:01 Etc/UTC",
    "2026-03-14 06:00:01 Etc/GMT+3",
    "2026-03-14 17:00:01 UTC+8",
    "2026-03-14 12:00:01 +0300 MSK",
    "Sat Mar 14 12:00:01 MSK 2026",
    "Sat 14 Mar 2026 11:00:01 AM SAST",
    "14. Mär 2026 10:00:01 MEZ",
    "14 mars 2026 10:00:01 CET",
    "14 марта 2026 12:00:01 MSK",
]


@pytest.mark.parametrize("text", STATED_ZONES)
def test_stated_zone_overrides_the_configured_zone(text):
    zone = ZoneInfo("Asia/Tokyo")
    assert read_times(TimeReader(zone), text) == [1773478801]
    data = f"[{text}] started\n{text} [640] LOG: started\n".encode()
    times, spans = TimeReader(zone).find(data, find_line_spans(data))
    assert times.tolist() == [1773478801] * 2
    assert [data[start:end].decode() for start, end in spans] == [text] * 2


def test_iana_name_resolves_the_repeated_hour():
    stamps = [f"2026-10-25 {clock} Europe/Berlin" for clock in ("02:30", "02:50", "02:10", "03:00")]
    times = read_times(TimeReader(ZoneInfo("UTC")), *stamps)
    assert [(time - 1792886400) / 60 for time in times] == [30, 50, 70, 120]


def test_ambiguous_abbreviation_is_resolved_by_the_configured_zone():
    for name, hours in [("Asia/Shanghai", 8), ("America/Chicago", -6)]:
        reader = TimeReader(ZoneInfo(name), strict=True)
        assert read_times(reader, "2027-01-02 00:00 CST") == [1798848000 - 3600 * hours]
    with pytest.raises(InputError, match="CST has several meanings"):
        read_times(TimeReader(BERLIN, strict=True), "2027-01-02 00:00 CST")
