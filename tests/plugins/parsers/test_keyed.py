"""Tests of the json, logfmt and regex parsers."""

import json
import random

import pytest
from pydantic import ValidationError

from isolarm.api import InputError, Level
from support.parsing import as_lines, create_parser, parse_in_batches, parse_text, to_unix

NOON = to_unix("2027-01-02 12:00")
ALPHABET = 'ab ,:{}[]"\\/\t\x01=é€😀'


def to_json_lines(objects):
    return "\n".join(map(json.dumps, objects))


@pytest.mark.parametrize(
    "entry",
    [
        {"time": "2027-01-02T12:00:00Z", "level": "warn", "msg": "disk low"},
        {
            "@timestamp": "2027-01-02T13:00:00+01:00",
            "log": {"level": "WARN"},
            "message": "disk low",
        },
        {"time": NOON * 1000, "level": 40, "msg": "disk low"},
        {"ts": NOON, "severity": "Warning", "event": "disk low\nsecond line"},
        {"loggedAt": "x", "logged_at": "2027-01-02 12:00", "lvl": "W", "log": "disk low"},
    ],
)
def test_json_recognizes_key_aliases(entry):
    (record,) = parse_text("json", json.dumps(entry))
    assert record[:3] == (NOON, Level.WARNING, "disk low")


def test_lower_ranked_key_stays_a_field_unless_configured():
    line = json.dumps({"time": "12ms", "ts": NOON, "msg": "a", "x": {"said": "b"}})
    assert parse_text("json", line)[0][:4] == (NOON, 0, "a", {"time": "12ms", "x.said": "b"})
    assert parse_text({"type": "json", "message_key": "x.said"}, line)[0].message == "b"


def generate_text(rng):
    return "".join(rng.choices(ALPHABET, k=rng.randrange(6)))


def generate_value(rng, depth):
    match rng.randrange(6 if depth else 4):
        case 4:
            return [generate_value(rng, depth - 1) for _ in range(rng.randrange(3))]
        case 5:
            return generate_object(rng, depth - 1)
        case choice:
            return (generate_text(rng), rng.uniform(-9, 9), None, True)[choice]


def generate_object(rng, depth):
    return {generate_text(rng): generate_value(rng, depth) for _ in range(rng.randrange(5))}


def flatten_object(entry, dump, prefix=""):
    for key, value in entry.items():
        if isinstance(value, dict):
            yield from flatten_object(value, dump, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value if isinstance(value, str) else dump(value)


@pytest.mark.parametrize(("escape", "separators"), [(True, (",", ":")), (False, (" , ", " : "))])
def test_json_matches_standard_library(escape, separators):
    rng, dump = (
        random.Random(0),
        json.JSONEncoder(ensure_ascii=escape, separators=separators).encode,
    )
    entries = [generate_object(rng, 3) for _ in range(400)]
    records = parse_text("json", "\n".join(dump({"msg": "m"} | entry) for entry in entries))
    assert [record.fields for record in records] == [
        dict(flatten_object(entry, dump)) for entry in entries
    ]


def test_truncated_json_is_an_unparsed_record():
    line = json.dumps({"msg": 'a "b"', "c": {"d": [1, "]"]}, "e": 2})
    records = parse_text("json", "\n".join(line[:length] for length in range(len(line), 0, -1)))
    assert [record.parsed for record in records] == [True] + [False] * (len(line) - 1)
    assert all(record.message == record.line and not record.fields for record in records[1:])


def test_keys_over_limit_are_counted():
    text = to_json_lines({"msg": "m", f"key{number}": 1} for number in range(5000))
    records = create_parser("json").parse(as_lines(text))
    assert (len(records), records.skipped) == (5000, {"max_keys": 905})


def test_json_without_a_message_is_a_table_of_gauges():
    rows = [
        {
            "ts": NOON,
            "pump": name,
            "level": 3.5,
            "flow": {"in": "2"},
            "request_id": name,
            "on": True,
        }
        for name in "ab"
    ]
    text = to_json_lines([*rows, {"ts": "soon", "level": 1}]) + "\nnonsense"
    assert parse_text("json", text) == [
        (NOON, name, {"pump": pump}, value)
        for pump in "ab"
        for name, value in (("level", 3.5), ("flow.in", 2))
    ]
    samples = create_parser("json").parse(as_lines(text))
    assert (samples.rows, samples.skipped) == (2, {"not JSON": 1, "bad time": 1})
    assert len(parse_text({"type": "json", "table": False}, text)) == 4


def test_non_recurring_text_is_a_label_only_with_by():
    text = to_json_lines(
        {"ts": NOON + row, "id": row, "tag": f"t{row}", "mode": "ab"[row // 30], "load": 1}
        for row in range(60)
    )
    assert {(name, *labels) for _, name, labels, _ in parse_text("json", text)} == {("load",)}
    assert parse_text("json", text, by=("mode",))[-1][2] == {"mode": "b"}


def test_long_table_sorted_by_series_keeps_labels():
    text = to_json_lines(
        {"ts": NOON + row % 30 + row // 30 / 2, "q": "ab"[row // 30], "name": "load", "value": 1}
        for row in range(60)
    )
    assert {(name, labels["q"]) for _, name, labels, _ in parse_text("json", text)} == {
        ("load", "a"),
        ("load", "b"),
    }


def test_table_is_independent_of_batches_and_restarts():
    rows = ({"ts": NOON + row // 2, "sensor_id": row % 2, "load": row} for row in range(40))
    text = to_json_lines(rows)
    assert parse_in_batches("json", text, random.Random(0)) == parse_text("json", text)


def test_table_rejects_ambiguous_dates():
    with pytest.raises(InputError, match="day_first"):
        parse_text("json", to_json_lines([{"date": "01/02/2024", "load": 1}]))


def test_logfmt():
    first, bare, prose = parse_text(
        "logfmt",
        'ts=2027-01-02T12:00:00Z level=error msg="no \\"disk\\"" took=12ms url=/a?b=c,d e= fast\n'
        "a=1 b=2\n"
        "plain words with a=1",
    )
    assert first[:3] == (NOON, Level.ERROR, 'no "disk"')
    assert first.fields == {"took": "12ms", "url": "/a?b=c,d", "e": ""}
    assert (bare.message, bare.parsed, prose.parsed) == ("a=1 b=2", True, False)


def test_regex():
    section = {
        "type": "regex",
        "pattern": r"^(?<user>\w+) (?P<time>\S+) (?P<level>\w)(?: #(?P<n>\d+))? (?P<message>.*)",
        "time_format": "%d%m%Y/%H",
    }
    records = parse_text(section, "José 02012027/12 E #7 né\nAl 02012027/12 I hello\nnonsense")
    assert [record[:5] for record in records] == [
        (NOON, Level.ERROR, "né", {"user": "José", "n": "7"}, True),
        (NOON, Level.INFO, "hello", {"user": "Al"}, True),
        (None, Level.UNKNOWN, "nonsense", {}, False),
    ]


def test_regex_on_long_lines():
    section = {"type": "regex", "pattern": r"(?P<code>\S+)! (?P<message>.*)"}
    matched, other = parse_text(section, f"so far a1! {'x' * 9000}\n{'x' * 50_000}")
    assert (matched.fields, len(matched.message), other.parsed) == ({"code": "a1"}, 9000, False)


@pytest.mark.parametrize("pattern", ["(", "no groups"])
def test_invalid_pattern_is_rejected(pattern):
    with pytest.raises(ValidationError, match="pattern"):
        create_parser({"type": "regex", "pattern": pattern})
