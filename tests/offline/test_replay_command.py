"""The windows and the summary that `isolarm replay` produces for a file."""

import csv
import os

import pytest
from click.testing import CliRunner

from isolarm.cli import main

START = 1_798_884_000


@pytest.fixture
def replay(tmp_path):
    """A function that replays text, and returns the summary and values by (stream, metric)."""

    def run_replay(text, *options, name="t"):
        path, windows = tmp_path / name, tmp_path / "windows.csv"
        path.write_text(text)
        arguments = ["replay", str(path), "--windows", str(windows), *options]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        values = {}
        for row in csv.DictReader(windows.read_text().splitlines()):
            values.setdefault((row["stream"], row["metric"]), []).append(float(row["value"]))
        return result.stderr, values

    return run_replay


def test_label_detected_late_applies_to_earlier_rows(replay):
    padding = " " * 60_000
    rows = [
        f"{START + 60 * minute},cpu,{q},{v}{padding}"
        for q, v in ("a1", "b2")
        for minute in range(20)
    ]
    _, values = replay("\n".join(["time,metric,q,value", *rows]))
    assert values == {("t{q=a}", "cpu"): [1] * 20, ("t{q=b}", "cpu"): [2] * 20}


def test_step_is_inferred_per_series(replay):
    rows = [
        f"{START + 60 * minute + 7 * host},h{host},1" for minute in range(9) for host in range(3)
    ]
    assert "27 windows of 1m in 3 streams" in replay("\n".join(["time,host,v", *rows]))[0]


def test_windows_file_can_be_replayed(replay, tmp_path):
    rows = [f"{START + 60 * minute},{host},{minute},0.5" for minute in range(5) for host in "ab"]
    _, first = replay("\n".join(["time,host,x,y", *rows]))
    _, second = replay((tmp_path / "windows.csv").read_text())
    assert second == {(f"t{{stream={stream}}}", name): x for (stream, name), x in first.items()}


def test_truncated_line_is_not_reported_as_skipped(replay):
    summary, values = replay(f"2027-01-02 10:00:00 {'x' * 300_000}\n")
    assert "as text; reached max_line_bytes 1 time." in summary
    assert values["t", "lines"] == [1]


def test_log_without_timestamps_is_reported(replay):
    assert "No time was found" in replay("just words\n" * 3)[0]


def test_non_utf8_file_name_is_accepted(replay):
    name = os.fsdecode(b"caf\xe9.log")
    assert replay("2027-01-02 10:00:00 ready\n", "--by", "path", name=name)[1]
