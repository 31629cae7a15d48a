"""Tests of the state that the built-in parsers save."""

import math

import msgspec
import pytest

from isolarm.state import decode, encode
from isolarm.store.format1.log_parsers import convert_parser_state
from support.parsing import as_lines, create_parser, to_tuples

ORDERS, NO_DATELESS = ["mdy", "dmy", "ymd"], [None, None, 0.0]
CSV_HEADER = ["time", "host", "q", "v"]
CSV_ROLES = {
    **{"times": [0], "time_format": None, "labels": {"host": 1}, "metric": None},
    **{"unmeasured": [0, 1], "implied": {}},
    "watch": {
        **{"key": ["a"], "firsts": {2: "x"}, "descriptive": [], "measured": 3},
        **{"shares_times": False, "span": [1798884000.0, 1798884120.0], "last": 1798884120.0},
    },
}
# Each case has a parser, some input, the state that release 0.1.0 (format 1) saved after that
# input, and further input whose result depends on the state.
CASES = [
    (
        "text",
        "2026-10-25 02:30:00 ERROR failed\n"
        "10:00:00 ERROR again\n"
        "Traceback (most recent call last):",
        {
            "times": [
                *(ORDERS, False, 5, [[1792895400.0, 1], [1798884000.0, 1]]),
                [1798891200.0, 36000.0, 1798848000.0],
            ],
            "trace": [4, 4, 2],
            "dated": True,
        },
        "KeyError: 1\n02:00:00 INFO next day",
    ),
    (
        "logfmt",
        "time=01/02/2027 level=warn msg=a",
        {
            "times": [["mdy", "ymd", "dmy"], True, 0, [[1798848000.0, 1]], NO_DATELESS],
            "trace": [2, 3, 1],
        },
        "time=02/01/2027 level=warn msg=b",
    ),
    (
        "json",
        '{"ts": 1798884000, "host": "a", "load": 1.5}',
        {
            "times": [ORDERS, False, 0, [], NO_DATELESS],
            "trace": [0, 0, 0],
            "is_table": True,
            "table": {"uses": {"host": "label", "load": "gauge"}, "dated": True},
        },
        '{"ts": 1798884060, "host": "7", "load": 2}',
    ),
    (
        "cri",
        "2027-01-02T10:00:00Z stderr P hel",
        [["", "hel", ""], [math.nan, 1798884000.0, math.nan], [[0, 0, 0]] * 3],
        "2027-01-02T10:00:00Z stderr F lo",
    ),
    ("csv", "time;q;v", {"held": b"time;q;v\n"}, "2027-01-02 10:00;x;1"),
    (
        "csv",
        "time;host;q;v\n"
        "2027-01-02 10:00;a;x;1,5 s\n"
        "2027-01-02 10:01;a;x;2 s\n"
        "2027-01-02 10:02;a;x;3 s",
        {
            "held": b"",
            "table": [
                [";", CSV_HEADER, CSV_HEADER, 14, False, 0.98],
                CSV_ROLES,
                [[None] * 4, {"3 0": "s"}, [0, 0, 0, 3], [0, 0, 3, 0]],
                [ORDERS, False, 0, [[1798884060.0, 1], [1798884120.0, 1]], NO_DATELESS],
            ],
        },
        "2027-01-02 10:02;a;y;500 ms",
    ),
    (
        "prometheus",
        '# TYPE took histogram\ntook_bucket{le="1"} 2',
        [{"took": "histogram"}, b'took_bucket{le="1"} 2\n'],
        'took_bucket{le="+Inf"} 5',
    ),
    ("statsd", "load:+5|g|#host:a", [["load", [["host", "a"]], 5.0]], "load:+1|g|#host:a"),
]
for_each_case = pytest.mark.parametrize(
    ("name", "text", "state", "next_text"), CASES, ids=[case[0] for case in CASES]
)


def parse_to_end(parser, text):
    return to_tuples(parser.parse(as_lines(text))) + to_tuples(parser.flush())


def iter_invalid_records(record):
    """Yield copies of `record` with an extra field, and without each required field."""
    if isinstance(record, list):
        yield from (record[:-1], [*record, 0])
        return
    yield record | {"unknown": 0}
    for key in record:
        if (key, "held" in record) != ("table", True):  # csv omits it until it has a header
            yield {other: value for other, value in record.items() if other != key}


@for_each_case
def test_saved_state_matches_converted_format_1(name, text, state, next_text):
    parser = create_parser(name)
    parser.parse(as_lines(text))
    saved, expected = decode(encode(parser.save())), convert_parser_state(name, state)
    if name == "text":  # format 1 had already emitted the incomplete record
        expected |= {"trace": [0, 0, 0], "incomplete": text.partition("\n")[2] + "\n"}
    if name == "logfmt":  # format 1 had one state for structured records and text
        expected["trace"] = [12, 3, 1]
    if isinstance(saved, dict):
        expected = {key: expected[key] for key in sorted(expected, key=list(saved).index)}
    assert encode(saved) == encode(expected)


@for_each_case
def test_format_1_state_resumes_parsing(name, text, state, next_text):
    uninterrupted, restored = create_parser(name), create_parser(name)
    uninterrupted.parse(as_lines(text))
    restored.restore(decode(encode(convert_parser_state(name, state))))
    expected = parse_to_end(uninterrupted, next_text)
    if name == "text":  # format 1 had already emitted the incomplete record
        assert expected.pop(0).message == "again"
    assert parse_to_end(restored, next_text) == expected
    assert parse_to_end(create_parser(name), next_text) != expected


@for_each_case
def test_missing_or_unknown_field_is_rejected(name, text, state, next_text):
    state = convert_parser_state(name, state)
    for record in iter_invalid_records(state[0] if name == "statsd" else state):
        with pytest.raises(msgspec.ValidationError):
            create_parser(name).restore([record] if name == "statsd" else record)


@pytest.mark.parametrize("path", [[0], [1], [1, "watch"], [2], [3], [3, 4]], ids=str)
def test_nested_csv_records_are_strict(path):
    state = decode(encode(CASES[5][2]))
    parent = state["table"]
    for key in path[:-1]:
        parent = parent[key]
    for record in iter_invalid_records(parent[path[-1]]):
        parent[path[-1]] = record
        with pytest.raises(msgspec.ValidationError):
            create_parser("csv").restore(state)
