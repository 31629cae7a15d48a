"""Health alerts, with the daemon's state driven in simulated time."""

import pytest
import yaml

from isolarm.api import Batch, DeliveryError, Lines, Sample
from isolarm.config.loading import load_config
from isolarm.daemon.state import DaemonState
from support.engine import START


class HealthHarness:
    def __init__(self, directory, **source):
        self.path, self.now = directory / "isolarm.yaml", START
        self.delivered, self.failing_sinks = [], set()
        self.state = DaemonState(self.build_config(**source), None, self.now)

    def build_config(self, **source):
        sources = {"app": {"type": "host", **source}} if source.get("type", True) else {}
        sinks = {"first": "console", "second": "console"}
        self.path.write_text(yaml.safe_dump({"sources": sources, "sinks": sinks}))
        return load_config(self.path)

    def run(self, seconds, batch=None):
        dispatcher = self.state.alerts.dispatcher
        for _ in range(seconds):
            self.now += 1
            if batch:
                self.state.ingest("app", batch, self.now)
            self.state.tick(self.now, {"app": self.now})
            for sink in dispatcher.release(True, self.now):
                send_batch = dispatcher.pop_batch(sink, self.now)
                if sink in self.failing_sinks:
                    dispatcher.record_failure(sink, send_batch, DeliveryError("HTTP 503"), self.now)
                else:
                    self.delivered += [(sink, alert) for alert in send_batch.alerts]
                    dispatcher.record_success(sink, send_batch, None)

    def pop_summaries(self, sink="second"):
        """Return a summary, or "resolved", for each alert sent to `sink` since the last call."""
        alerts, self.delivered = [alert for name, alert in self.delivered if name == sink], []
        return [alert.summary if alert.status == "firing" else "resolved" for alert in alerts]

    def restart(self):
        self.state.close(self.now)
        self.state = DaemonState(load_config(self.path), None, self.now)


@pytest.fixture
def harness(tmp_path):
    instance = HealthHarness(tmp_path, max_series=2)
    yield instance
    instance.state.close(instance.now)


ERROR_BATCH = Batch(error="no such file")
FOUR_SERIES = Batch([Sample(name, 1) for name in "abcd"])


def test_brief_failure_is_ignored_and_lasting_failure_is_reported_once(harness):
    harness.run(10, ERROR_BATCH)
    harness.run(30)
    assert harness.pop_summaries() == []
    harness.run(30, ERROR_BATCH)
    assert harness.pop_summaries() == ["the source app is failing: no such file"]
    harness.restart()
    harness.run(60, ERROR_BATCH)
    assert harness.pop_summaries() == []
    harness.run(15)
    assert harness.pop_summaries() == ["resolved"]


def test_removing_failing_source_resolves_its_alert(harness):
    harness.run(30, ERROR_BATCH)
    harness.state.reconfigure(harness.build_config(type=None))
    harness.run(3)
    assert harness.pop_summaries()[1:] == ["resolved"]


def test_one_unreadable_connection_does_not_keep_source_failing(harness):
    harness.state.reconfigure(harness.build_config(format="csv"))
    harness.run(1, Batch(Lines(b"a,b\n" + b"x,y\n" * 200, "sender 1"), ended=["sender 1"]))
    harness.run(60)
    assert "sender 1" in harness.state.health["app"].last_error
    assert harness.pop_summaries() == []


def test_limit_alert_names_limit_and_resolves_after_an_hour(harness):
    harness.run(5, FOUR_SERIES)
    assert harness.pop_summaries() == [
        "the source app has reached its limit max_series, and is losing data"
    ]
    harness.now += 3500
    harness.run(5)
    assert harness.pop_summaries() == []
    harness.run(100)
    assert harness.pop_summaries() == ["resolved"]


def test_limit_alert_resolves_after_limit_is_raised_but_not_after_other_changes(harness):
    harness.run(5, FOUR_SERIES)
    harness.state.reconfigure(harness.build_config(max_series=2, labels={"team": "ops"}))
    harness.run(150, FOUR_SERIES)
    assert len(harness.pop_summaries()) == 1
    harness.state.reconfigure(harness.build_config(max_series=10))
    harness.run(150, FOUR_SERIES)
    assert harness.pop_summaries() == ["resolved"]


def test_failing_sink_is_reported_to_other_sinks(harness):
    harness.failing_sinks.add("first")
    harness.run(200, ERROR_BATCH)
    assert harness.pop_summaries()[1:] == ["alerts to first are delayed: HTTP 503"]
    harness.failing_sinks.clear()
    harness.run(400, ERROR_BATCH)
    assert [alert.labels["part"] for name, alert in harness.delivered if name == "first"] == [
        "health"
    ]
    assert harness.pop_summaries() == ["resolved"]


def test_new_cause_updates_open_alert_but_new_number_does_not(harness):
    harness.run(5, Batch(dropped={"max_fields": 1}))
    harness.run(5, Batch(dropped={"max_frame": 1}))
    assert [summary.split("limit ")[1] for summary in harness.pop_summaries()] == [
        "max_fields, and is losing data",
        "max_fields, max_frame, and is losing data",
    ]
    for index in range(40):
        harness.run(1, Batch(error=f"no response for {index * 1.5} s"))
    harness.restart()
    harness.run(40, Batch(error="no response for 99 s"))
    assert len(harness.pop_summaries()) == 1
    assert any(item.summary.endswith("99 s") for item in harness.state.alerts.list_health_alerts())


def test_updates_of_ever_changing_cause_are_rate_limited(harness):
    for index in range(700):
        harness.run(1, Batch(error="x" * (index + 1)))
    assert len(harness.pop_summaries()) == 5


def test_lasting_late_loss_raises_alert_but_one_burst_does_not(harness):
    harness.run(2, Batch(dropped={"late": 500}))
    harness.run(700)
    assert harness.pop_summaries() == []
    harness.run(30, Batch(dropped={"late": 1}))
    (summary,) = harness.pop_summaries()
    assert "keeps dropping records whose windows have closed" in summary
    harness.run(610)
    assert harness.pop_summaries() == ["resolved"]
