import csv
import gzip
import json
import random

import pytest

from support.engine import START, format_timestamp, make_spike_table, make_table_lines


def parse_alerts(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_table_gives_explained_alerts_and_summary(cli, tmp_path):
    lines = make_spike_table(spikes=[700])
    path = tmp_path / "app.csv.gz"
    path.write_bytes(gzip.compress("".join([*lines[:50], "soon,1,2\n", *lines[50:]]).encode()))
    result = cli("replay", path, "--json")
    firing, resolved = parse_alerts(result)
    assert (firing["status"], resolved["status"], firing["source"]) == ("firing", "resolved", "app")
    assert (firing["id"], firing["detected_at"]) == (
        resolved["id"],
        format_timestamp(START + 701 * 60),
    )
    cause = firing["causes"][0]
    assert cause["metric"] == "latency_ms"
    assert cause["expected"][0] < 110 < cause["expected"][1] < cause["value"]
    assert firing["path_length"]["mean"] < firing["path_length"]["typical"]
    assert "iforest" in firing["votes"]
    for expected in ("1,500 rows as csv", "skipped 1 (", "windows of 1m", "1 incident."):
        assert expected in result.stderr
    text = cli("replay", path).stdout
    assert "latency_ms is 9" in text
    assert "splits; normal windows take" in text


def test_row_order_does_not_change_alerts(cli):
    header, *rows = make_spike_table()
    shuffled = random.Random(0).sample(rows, len(rows))
    results = [
        parse_alerts(cli("replay", "-", "--json", input="".join([header, *order])))
        for order in (rows, rows[::-1], shuffled)
    ]
    assert results[0]
    assert results[0] == results[1] == results[2]


def test_windows_file_is_split_by_stream_and_escapes_formulas(cli, tmp_path):
    times = [START, START, START + 30, START + 30]
    lines = make_table_lines(times, host="abab", **{"=cmd()": [1, 10, 3, 30]})
    output_path = tmp_path / "windows.csv"
    cli(
        "replay",
        "-",
        "--step",
        "1m",
        "--by",
        "host",
        "--windows",
        output_path,
        input="".join(lines),
    )
    assert list(csv.reader(output_path.read_text().splitlines())) == [
        ["time", "stream", "metric", "value"],
        [format_timestamp(START), "input{host=a}", "'=cmd()", "2"],
        [format_timestamp(START), "input{host=b}", "'=cmd()", "20"],
    ]


def test_config_settings_apply_and_state_is_untouched(cli, tmp_path):
    (tmp_path / "data.csv").write_text("".join(make_spike_table(spikes=[700])))
    config = tmp_path / "isolarm.yaml"
    config.write_text("sources: {shop: {type: file, paths: [data.csv], labels: {team: web}}}")
    by_config = parse_alerts(cli("replay", "-c", config, "--json"))
    assert (by_config[0]["source"], by_config[0]["labels"]) == ("shop", {"team": "web"})
    assert parse_alerts(cli("replay", tmp_path / "data.csv", "-c", config, "--json")) == by_config
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize(
    "content", [None, b"", b"\n\n", bytes(range(256)) * 9, b"\x1f\x8b\x08junk", b"time,value\n"]
)
def test_unreadable_or_empty_file_gives_one_line_error(cli, tmp_path, content):
    path = tmp_path / "data.csv"
    if content is not None:
        path.write_bytes(content)
    result = cli("replay", path, code=1)
    assert (result.stdout, len(result.stderr.splitlines())) == ("", 1)
    assert "data" in result.stderr


@pytest.mark.parametrize(
    "arguments", [["--step", "soon"], ["--format", "x"], ["--timezone", "Mars"]]
)
def test_invalid_option_is_named(cli, arguments):
    assert arguments[0] in cli("replay", "x.csv", *arguments, code=2).stderr


@pytest.mark.parametrize(
    "labels",
    [
        "start,end\n2023-11-15T11:38:00Z,2023-11-15T11:50:00Z\n2023-11-15T16:00:00Z,\n",
        "What;Ended;Began\r\nslow;15.11.2023 11:50;15.11.2023 11:38\r\nx;;15.11.2023 16:00\r\n",
        f"{START + 698 * 60},{START + 710 * 60}\n{START + 960 * 60},{START + 960 * 60}\n",
    ],
)
def test_labels_report_results_for_each_budget(cli, tmp_path, labels):
    (tmp_path / "known.csv").write_text(labels)
    table = "".join(make_spike_table())
    report = cli("replay", "-", "--labels", tmp_path / "known.csv", input=table).stdout
    assert "Caught 1 of 2, missed 1, false 1, median delay 3m." in report
    assert "missed  2023-11-15 16:00" in report
    assert "false   2023-11-15 20:01  latency_ms is" in report
    assert ["1/week", "1", "1", "1", "3m"] in [line.split() for line in report.splitlines()]


def test_invalid_label_time_is_named(cli, tmp_path):
    (tmp_path / "known.csv").write_text("start,end\n2023-11-15 11:38,later\n")
    result = cli("replay", "x.csv", "--labels", tmp_path / "known.csv", code=1)
    assert "row 1: 'later' is not a time" in result.stderr


def replay_config(cli, directory, spikes_by_source, **config):
    """Replay one table per source, and return the source, event and start of each alert."""
    sources = {name: {"type": "file", "paths": [f"{name}.csv"]} for name in spikes_by_source}
    for name, spikes in spikes_by_source.items():
        (directory / f"{name}.csv").write_text("".join(make_spike_table(spikes=spikes)))
    path = directory / "isolarm.yaml"
    path.write_text(json.dumps({"sources": sources, "timezone": "UTC", **config}))
    alerts = parse_alerts(cli("replay", "-c", path, "--json"))
    return [(alert["source"], alert["event"], alert["started_at"][11:16]) for alert in alerts]


def test_sources_are_merged_by_event_time(cli, tmp_path):
    alerts = replay_config(cli, tmp_path, {"app": [600, 1200], "db": [900]})
    sources = [source for source, event, _ in alerts if event != "escalated"]
    assert sources == ["app", "app", "db", "db", "app", "app"]


def test_maintenance_suppresses_incidents_within_it(cli, tmp_path):
    maintenance = [{"source": "app", "start": "09:30", "duration": "2h"}]
    alerts = replay_config(
        cli, tmp_path, {"app": [600, 1200], "db": [600]}, maintenance=maintenance
    )
    opened = [(source, time) for source, event, time in alerts if event == "opened"]
    assert opened == [("db", "10:00"), ("app", "20:00")]


def test_incident_that_outlasts_maintenance_is_reported(cli, tmp_path):
    maintenance = [{"start": "09:30", "duration": "32m"}]
    alerts = replay_config(cli, tmp_path, {"app": [600]}, maintenance=maintenance)
    assert alerts == [("app", "opened", "10:00"), ("app", "resolved", "10:00")]
