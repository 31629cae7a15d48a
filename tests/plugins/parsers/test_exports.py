"""Tests of metric exports: space-aligned reports, JSON documents of series, and nmon."""

import json
import math
import os
import random
from collections import defaultdict
from zoneinfo import ZoneInfo

import pytest

from isolarm.api import InputError, Lines
from isolarm.registry import get_default_registry
from isolarm.toolkit.textio import TextFile
from support.metric_exports import BANNER, DOCUMENTS, EPOCHS, NMON, REPORTS, START, TABLES, VALUES
from support.parsing import (
    as_lines,
    create_parser,
    parse_in_batches,
    parse_text,
    to_tuples,
    to_unix,
)

EXPECTED = list(zip(EPOCHS, VALUES, strict=True))
CASES = {
    f"{parser}: {name}": (parser, export)
    for parser, exports in [
        ("report", REPORTS),
        ("json_series", DOCUMENTS),
        ("csv", TABLES),
        ("nmon", {"nmon": NMON}),
    ]
    for name, export in exports.items()
}


def detect_format(data):
    registry, head = get_default_registry(), as_lines(b"\n".join(data.split(b"\n", 60)[:-1]))
    return max(sorted(registry.list_plugins("parser")), key=lambda name: registry.sniff(name, head))


def group_samples(samples):
    """Return the sorted (time, value) pairs of each series, without missing values."""
    series = defaultdict(list)
    for time, name, labels, value in samples:
        if math.isfinite(value):
            key = " ".join([name, *(f"{label}={text}" for label, text in labels.items())])
            series[key].append((time, value))
    return {key: sorted(points) for key, points in series.items()}


def read_file(path, text):
    """Write `text` to `path`, and read it as `replay` does. Return the format and the series."""
    path.write_text(text)
    os.utime(path, (START + 600, START + 600))
    file = TextFile(path)
    data = b"".join(file)
    parser = create_parser(name := detect_format(data))
    samples = to_tuples(parser.parse(Lines(data, written=file.mtime))) + to_tuples(parser.flush())
    return name, group_samples(samples)


@pytest.mark.parametrize("case", CASES)
def test_export_is_detected_and_read(case, tmp_path):
    expected_format, export = CASES[case]
    assert detect_format(export.text.encode()) == expected_format or export.text.startswith("[")
    name, series = read_file(tmp_path / "export", export.text)
    assert name == expected_format
    assert series.get(export.series) == EXPECTED, series
    assert len(series) == export.series_count, series


@pytest.mark.parametrize("case", CASES)
def test_batches_and_restarts_do_not_change_the_result(case):
    name, export = CASES[case]
    text = json.dumps(json.loads(export.text), indent=1) if name == "json_series" else export.text
    expected = group_samples(parse_text(name, export.text))
    assert group_samples(parse_in_batches(name, text, random.Random(case))) == expected


@pytest.mark.parametrize("case", CASES)
def test_corrupt_export_raises_only_input_error(case):
    (name, export), rng = CASES[case], random.Random(case)
    fragments = ["", " ", "\n", "0", "-", ":", ",", "[]", "{}", "null", '"a"', "é", "9" * 30]
    for _ in range(20):
        text = export.text
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(text))
            text = text[:start] + rng.choice(fragments) + text[start + rng.randint(0, 9) :]
        assert 0 <= get_default_registry().sniff(name, as_lines(text)) <= 1
        try:
            samples = parse_text(name, text)
        except InputError:
            continue
        assert all(time is not None for time, *_ in samples)


@pytest.mark.parametrize("name", DOCUMENTS)
def test_document_with_replaced_nodes_raises_only_input_error(name):
    rng = random.Random(name)
    replacements = [
        None,
        [],
        {},
        [[]],
        [{}],
        "a",
        1,
        True,
        START,
        [START],
        [[START], 1],
        {"a": [1]},
    ]

    def replace_nodes(node):
        if rng.random() < 0.1:
            return rng.choice(replacements)
        if isinstance(node, dict):
            return {key: replace_nodes(value) for key, value in node.items()}
        return list(map(replace_nodes, node)) if isinstance(node, list) else node

    for _ in range(40):
        text = json.dumps(replace_nodes(json.loads(DOCUMENTS[name].text)))
        assert all(time is not None for time, *_ in parse_text("json_series", text))


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"2026-03-14 09:00:0{n} INFO processed {n} items\n" for n in range(9)),
        "2026-03-14 09:00:00 INFO server started\n"
        + "".join(f"2026-03-14 09:00:0{n} INFO retry {n}\n" for n in range(9)),
        "worker is ready\n" + "".join(f"09:00:0{n} job {n} done\n" for n in range(9)),
        '{"time": 1773478800, "msg": "done", "spans": [{"time": 1773478800, "ms": 3}]}\n',
        '{"time": 1773478800, "load": 1.5, "disks": [{"name": "sda", "used": 3}]}\n',
        '{"events": [{"timestamp": 1773478800000, "message": "failed", "size": 3}]}\n',
        '{"data": {"result": [{"stream": {}, "values": [["1773478800000000000", "failed"]]}]}}\n',
    ],
)
def test_log_is_not_detected_as_an_export(text):
    assert detect_format(text.encode()) not in ("report", "json_series")


def test_each_table_of_a_report_crosses_midnight():
    tables = (f"23:50:00 {name}\n00:00:00 1\n00:10:00 2\n\n" for name in ("tps", "load"))
    series = group_samples(parse_text("report", BANNER + "".join(tables), zone=ZoneInfo("CET")))
    midnight = to_unix("2026-03-15 00:00+01:00")
    assert list(series.values()) == [[(midnight, 1), (midnight + 600, 2)]] * 2


def test_each_banner_sets_the_date():
    table = "09:00:00 tps\n09:10:00 1\n"
    samples = parse_text("report", BANNER + table + BANNER.replace("/14/", "/20/") + table)
    assert [time for time, *_ in samples] == [START + 600, START + 600 + 6 * 86400]


def test_ambiguous_date_must_be_recent_or_configured():
    text = BANNER.replace("03/14/2026", "{}") + "09:00:00 tps\n09:10:00 1\n"
    assert parse_text("report", text.format("02/01/27"))[0][0] == to_unix("2027-01-02 09:10")
    with pytest.raises(InputError, match="set day_first"):
        parse_text("report", text.format("03/04/2026"))
    samples = parse_text({"type": "report", "day_first": True}, text.format("03/04/2026"))
    assert samples[0][0] == to_unix("2026-04-03 09:10")


def test_report_without_times_is_an_error():
    text = "procs --memory--\n r  b  swpd  free\n 1  0     0  8123\n 2  0     0  8124\n"
    assert detect_format(text.encode()) == "report"
    with pytest.raises(InputError, match="vmstat -t"):
        parse_text("report", text)


def test_size_suffixes_are_powers_of_1024():
    samples = parse_text("report", "time a b c\n2026-03-14 09:00:00 100B 1.5k 2Gi\n")
    assert [value for *_, value in samples] == [100, 1536, 2**31]


def test_series_with_equal_names_are_not_averaged():
    text = json.dumps({"series": [{"name": "a", "data": [[START, value]]} for value in (1, 2)]})
    series = group_samples(parse_text("json_series", text))
    assert series == {"a": [(START, 1)], "a series=2": [(START, 2)]}


def test_values_that_resemble_unix_times_are_values():
    points = [[1500000000 + index**2, time] for index, time in enumerate(EPOCHS)]
    samples = parse_text("json_series", json.dumps({"target": "bytes", "datapoints": points}))
    assert [[value, time] for time, _, _, value in samples] == points


def test_truncated_document_is_an_error():
    text = json.dumps(json.loads(DOCUMENTS["prometheus"].text), indent=1)[:-20]
    with pytest.raises(InputError, match="ends before its last closing bracket"):
        parse_text("json_series", text)


def test_document_may_be_longer_than_a_line(tmp_path):
    points = [[START + index, "1.5"] for index in range(30_000)]
    text = json.dumps({"metric": {"__name__": "load"}, "values": points})
    for variant in (text, f"[{text}]"):
        name, series = read_file(tmp_path / "export", variant)
        assert (name, len(series["load"])) == ("json_series", len(points))


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("logfmt", 'date=2026-03-14 time=10:00:00 tz="+0100" msg=a'),
        ("logfmt", "date=2026-03-14 time=09:00:00 msg=a"),
        ("json", '{"datetime": {"date": "2026-03-14 10:00:00.000", "timezone": "Europe/Berlin"}}'),
        ("json", '{"date": "2026-03-14", "time": "09:00:00", "load": 1.5}'),
        ("json", '{"time": "2026-03-14T09:00:00Z", "tz": "+01:00", "msg": "a"}'),
        ("json", '{"time": "2026-03-14 09:00:00", "user": {"tz": "CET"}, "msg": "a"}'),
    ],
)
def test_time_split_over_keys_is_joined(name, line):
    assert [record[0] for record in parse_text(name, line)] == [START]


def test_millicores_are_not_mebibytes():
    text = "2026-03-14 09:00:00\nNAME CPU(cores) MEMORY(bytes)\nweb-1 250m 2Mi\n"
    assert [value for *_, value in parse_text("report", text)] == [0.25, 2**21]


def test_k6_points_are_samples(tmp_path):
    point = {"time": "2026-03-14T09:00:00Z", "value": 1.5, "tags": {"method": "GET"}}
    lines = [{"metric": "duration", "data": data} for data in ({"type": "trend"}, point)]
    result = read_file(tmp_path / "k6", "\n".join(map(json.dumps, lines)))
    assert result == ("json_series", {"duration method=GET": [(START, 1.5)]})


def test_invalid_document_is_an_error_and_not_a_log(tmp_path):
    text = DOCUMENTS["cloudwatch statistics"].text
    with pytest.raises(InputError, match="invalid JSON"):
        read_file(tmp_path / "export", text.replace("}]}", "},]}"))
    _, series = read_file(tmp_path / "export", f"# exported\n{text}")
    assert series == {"CPU.Average": EXPECTED}
