import numpy as np
import pytest

from support.engine import LATER, Harness, make_spike_table


def run_single_batch(lines):
    harness = Harness()
    harness.feed("".join(lines))
    return harness.finish().alerts


@pytest.mark.parametrize("seed", range(4))
def test_batch_sizes_and_restarts_do_not_change_alerts(seed, tmp_path):
    rng = np.random.default_rng(seed)
    lines = make_spike_table(seed)
    harness = Harness(tmp_path)
    start, now = 0, LATER
    while start < len(lines):
        stop = start + int(rng.choice([1, 2, 7, 60, 250]))
        harness.feed("".join(lines[start:stop]), now, backlog=[""] if rng.random() < 0.5 else [])
        start, now = stop, now + float(rng.choice([0.1, 4]))
        harness.tick(now)
        if rng.random() < 0.3:
            harness.restart()
    expected = run_single_batch(lines)
    assert sum(alert.event == "opened" for alert in expected) >= 2
    assert harness.finish().alerts == expected


@pytest.mark.parametrize("rows", [703, 950, 1202])
def test_later_rows_do_not_change_earlier_alerts(rows):
    lines = make_spike_table()
    early = run_single_batch(lines[:rows])
    assert early
    assert run_single_batch(lines)[: len(early)] == early


def test_first_start_records_history_and_announces_only_open_incidents(tmp_path):
    lines = make_spike_table()
    harness = Harness(tmp_path, rereadable=True)
    harness.feed("".join(lines[:900]), backlog=[""])
    harness.restart()
    harness.feed("".join(lines[900:1204]))
    assert len({alert.id for alert in harness.alerts}) == 2
    assert [(alert.id, alert.event) for alert in harness.announced] == [
        (harness.alerts[-1].id, "opened")
    ]


def test_incident_during_downtime_is_announced(tmp_path):
    lines = make_spike_table(spikes=[700])
    harness = Harness(tmp_path, rereadable=True)
    harness.feed("".join(lines[:600]))
    harness.restart()
    harness.feed("".join(lines[600:]), backlog=[""])
    assert [alert.status for alert in harness.announced] == ["firing", "resolved"]
