"""Churn, overload and very wide sources."""

import numpy as np

from isolarm.api import Batch, Sample, Samples, Series
from isolarm.config.loading import load_config
from isolarm.daemon.state import DaemonState
from support.daemon import find_free_port, repeat_in_background
from support.engine import START, Harness
from support.load import DAY, TableLoadGenerator, run_label_churn, scrape_metric, throttle_daemon


def test_resource_usage_is_bounded_under_label_churn(tmp_path):
    first, full, latest = run_label_churn(tmp_path, days=48, days_per_round=16, pods=2, step=3600)
    assert first.streams == full.streams == latest.streams == 2 * 2 * 16
    assert latest.rows <= 1.02 * full.rows
    assert latest.disk <= 1.2 * full.disk
    assert latest.memory <= 1.05 * full.memory
    assert latest.descriptors <= full.descriptors + 1  # a deleted log stays open for 30 seconds


def test_overloaded_daemon_reports_lag_and_drops_nothing(daemon, tmp_path):
    path, address = tmp_path / "flood.csv", f"127.0.0.1:{find_free_port()}"
    sources = {"flood": {"type": "file", "paths": [path]} | TableLoadGenerator.SETTINGS}
    instance = daemon({"sources": sources, "web": {"listen": address}}, windows=False)

    def read_metric(name):
        return sum(scrape_metric(address, f"isolarm_source_{name}").values())

    with (
        path.open("ab", buffering=0) as table,
        repeat_in_background((generator := TableLoadGenerator(table.write)).write_due_rows, 0.1),
    ):
        instance.wait_for(lambda: instance.read_closed_until("flood"))
        with throttle_daemon(instance, 0.05):
            instance.wait_for(lambda: read_metric("lag_seconds") > 2)
    instance.wait_for(
        lambda: read_metric("received_total") == generator.rows and read_metric("lag_seconds") < 2
    )
    assert read_metric("dropped_total") == 0


def test_lag_alert_resolves_after_catching_up(daemon):
    config = {"sources": {"app": {"type": "statsd"}}}
    daemon_state = DaemonState(load_config(daemon(config, start=False).config_path), None, START)

    def list_problems_at(second, event_second, backlog):
        batch = Batch([Sample("x", 1, time=START + event_second)], backlog=backlog)
        daemon_state.ingest("app", batch, START + second)
        daemon_state.tick(START + second, {"app": START + second})
        return [alert.summary for alert in daemon_state.alerts.list_health_alerts()]

    assert list_problems_at(0, 0, []) == list_problems_at(100, 50, [""]) == []
    (summary,) = list_problems_at(200, 100, [""])
    assert "cannot keep up" in summary
    assert list_problems_at(300, 270, [""]) == [summary]
    assert list_problems_at(330, 330, []) == []
    daemon_state.close(START + 330)


def test_unlabeled_series_are_split_into_stable_streams(tmp_path):
    buckets = [Series("took", kind="count", bucket=(low, low + 1.0)) for low in (0.0, 1.0)]
    catalog = [buckets[0], *(Series(f"servers.h{index}.cpu") for index in range(250)), buckets[1]]
    harness = Harness(tmp_path, step=10)
    for window in range(2):
        harness.feed(
            Samples.from_values(START + 10 * window, dict.fromkeys(catalog, 1)), backlog=[""]
        )
        harness.restart()
        catalog.reverse()
    streams = harness.finish().pipeline.list_streams()
    assert [(stream.labels, stream.metrics, stream.windows) for stream in streams] == [
        ({}, 100, 2),
        ({"isolarm_part": "2"}, 100, 2),
        ({"isolarm_part": "3"}, 53, 2),
    ]
    assert harness.values("took.count") == {0: 2, 10: 2}


def test_long_downtime_does_not_expire_stream():
    harness = Harness(step=10)
    for second in np.arange(0, 100, 10):
        harness.feed([Sample("x", 1)], START + second)
    harness.tick(START + 110)
    harness.pipeline.record_downtime(START + 110, START + 40 * DAY)
    harness.tick(START + 40 * DAY + 5)
    assert [stream.windows for stream in harness.pipeline.list_streams()] == [10]
    harness.tick(START + 56 * DAY)
    assert harness.pipeline.list_streams() == []


def test_drop_reasons_are_bounded():
    harness = Harness()
    for index in range(100):
        harness.pipeline.ingest(Batch(dropped={f"reason {index}": 1}), START)
    assert (len(harness.skipped), sum(harness.skipped.values())) == (65, 100)
