"""Files with the same columns are one series if consecutive in time, and separate otherwise."""

import csv

import pytest
from click.testing import CliRunner

from isolarm.api import Lines
from isolarm.cli import main
from support.engine import LATER, START, Harness, make_table_lines


def make_table(minutes, value, offset=0):
    return make_table_lines(
        [START + 60 * minute + offset for minute in minutes], cpu=[value] * len(minutes)
    )


@pytest.fixture
def replay_tables(tmp_path, monkeypatch):
    """Return a function that replays CSV tables, and returns the values of each stream."""
    monkeypatch.chdir(tmp_path)

    def run_replay(**tables):
        for name, lines in tables.items():
            (tmp_path / f"{name}.csv").write_text("".join(lines))
        arguments = ["replay", *(f"{name}.csv" for name in tables), "--windows", "windows"]
        assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
        values = {}
        for row in csv.DictReader((tmp_path / "windows").read_text().splitlines()):
            values.setdefault(row["stream"], []).append(float(row["value"]))
        return values

    return run_replay


@pytest.mark.parametrize("offset", [0, 7])
def test_overlapping_files_are_not_averaged(replay_tables, offset):
    values = replay_tables(a=make_table(range(50), 10), b=make_table(range(50), 90, offset))
    assert sorted(values.values()) == [[10] * 50, [90] * 50]
    assert all("path=" in stream for stream in values)


def test_consecutive_files_are_one_stream_in_any_order(replay_tables):
    months = {"a": range(50, 105), "b": range(55), "c": range(100, 150)}
    values = replay_tables(**{name: make_table(minutes, 10) for name, minutes in months.items()})
    assert values == {"a": [10] * 150}


def test_followed_files_split_from_first_row_and_across_restart(tmp_path):
    harness, tables = Harness(tmp_path, step=60), {"a": make_table(range(50), 10)}
    tables["b"] = make_table(range(50), 90, offset=7)
    for number in range(51):
        for path, lines in tables.items():
            harness.feed(Lines(lines[number].encode(), path, (("path", path),)))
        if number == 25:
            harness.restart()
    harness.finish()
    assert list(harness.values("cpu").values()) == [10] * 50
    assert list(harness.values("cpu", (("path", "b"),)).values()) == [90] * 50


def test_followed_files_with_same_start_are_never_averaged(tmp_path):
    harness = Harness(tmp_path, step=60)
    tables = {"a": make_table(range(9), 10), "b": make_table(range(9), 90)}
    for number in range(10):
        for path, lines in tables.items():
            harness.feed(Lines(lines[number].encode(), path, (("path", path),)))
    harness.finish()
    assert list(harness.values("cpu").values()) == [10] * 9
    assert list(harness.values("cpu", (("path", "b"),)).values()) == [90] * 9


def follow_tables(**tables):
    """Feed each table's header, and then the rows of all tables singly, in time order."""
    harness = Harness(step=60)
    rows = sorted((row, path) for path, lines in tables.items() for row in lines[1:])
    for line, path in [*((lines[0], path) for path, lines in tables.items()), *rows]:
        harness.feed(Lines(line.encode(), path, (("path", path),)))
        harness.tick(LATER + 5)  # flushes the parser
    return harness.finish()


@pytest.mark.parametrize(("offset", "averaged_count"), [(0, 0), (7, 0), (29, 0), (45, 1)])
def test_file_that_joins_later_leaves_first_file_its_stream(offset, averaged_count):
    harness = follow_tables(a=make_table(range(20), 10), b=make_table(range(9, 20), 90, offset))
    assert list(harness.values("cpu").values()).count(10) == 20 - averaged_count
    assert list(harness.values("cpu", (("path", "b"),)).values()) == [90] * (11 - averaged_count)


def test_rotated_table_continues_its_stream():
    harness = follow_tables(a=make_table(range(10), 10), b=make_table(range(10, 20), 10))
    assert list(harness.values("cpu").values()) == [10] * 20
