"""Which changes of a `version` label or field become events."""

import numpy as np
import pytest

from isolarm.api import Record, Records, Series
from isolarm.engine.events import WindowBatch, WindowTable
from isolarm.engine.versions import VersionTracker
from isolarm.state import State


def list_changes(tracker):
    return [(event.time.timestamp(), event.text) for event in tracker.pop_events("app", {})]


@pytest.mark.parametrize(
    ("windows", "changes"),
    [
        (["1"] * 5 + ["12"] * 5 + ["2"] * 5, [(5, "1 to 2")]),
        (["1"] * 5 + ["2"] * 25 + ["1"], [(5, "1 to 2"), (30, "2 to 1")]),
        (["12", "1", "2", "12"], []),
        (["1234", "15", "26"], []),
    ],
    ids=["rolling deploy", "rollback", "two at once", "client versions"],
)
@pytest.mark.parametrize("batch_size", [1, 1000])
def test_field_changes(windows, changes, batch_size):
    tracker = VersionTracker(1.0, str, State())
    records = [
        Record("done", index, fields={"version": version})
        for index, versions in enumerate(windows)
        for version in versions
    ]
    for start in range(0, len(records), batch_size):
        batch = Records.of(records[start : start + batch_size])
        tracker.add_records(batch, [()], np.zeros(len(batch), np.int64))
    assert list_changes(tracker) == [
        (time, f"version changed from {text}") for time, text in changes
    ]


def test_label_changes_of_streams_and_metrics():
    def make_batch(labels, names, starts, rows):
        metrics, learn = tuple(map(Series, names)), np.ones(len(starts), bool)
        return WindowBatch(labels, metrics, np.array(starts, float), np.array(rows, float), learn)

    tracker = VersionTracker(1.0, str, State())
    names = ["build_info{version=7}", "build_info{version=8}"]
    batches = [
        make_batch((("host", "a"), ("version", "1")), ["load"], [0, 1], [[0], [0]]),
        make_batch((("host", "a"), ("version", "2")), ["load"], [2], [[0]]),
        make_batch((("host", "b"), ("version", "2")), ["load"], [3], [[0]]),
        make_batch((), names, [0, 4], [[1, np.nan], [np.nan, 1]]),
    ]
    tracker.add_table(WindowTable.from_batches(batches))
    assert list_changes(tracker) == [
        (2, "version changed from 1 to 2"),
        (4, "the version of build_info changed from 7 to 8"),
    ]
