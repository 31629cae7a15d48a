"""An agent and a partition in simulated time, exchanging messages without a server."""

import time

import pytest

from isolarm.alerting.manager import AlertManager
from isolarm.api import Batch, Lines
from isolarm.cluster.agent import Agent
from isolarm.cluster.broker import Subjects
from isolarm.cluster.membership import AGENT_RETENTION, Membership
from isolarm.cluster.messages import AgentReport, NotifierMessage, WorkerHeartbeat
from isolarm.cluster.partition import ConfigChangedError, Partition
from isolarm.cluster.reader import StreamMessage
from isolarm.cluster.wire import MessageEnvelope, decode_message
from isolarm.config.loading import load_config
from isolarm.daemon.health import ERROR_GRACE_SECONDS
from isolarm.daemon.state import DaemonState
from isolarm.engine.windowing.windower import HOUR
from isolarm.state.scopes import State, merge_changes
from isolarm.store.incidents import IncidentStore
from support.daemon import Daemon
from support.engine import START

SOURCE = {"type": "socket", "listen": "tcp://127.0.0.1:1", "format": "graphite", "step": 10}
LIMITED = {"metrics": {"load": {"limits": {"max": 100}}}}
CLUSTER = {"servers": "127.0.0.1:1", "partitions": 1, "agent": "edge"}  # no socket is opened


class ClusterSimulation:
    def __init__(self, directory):
        self._directory, self.now, self.log, self._transactions = directory, START, [], []
        self.agent = None
        self.restart_partition(self.make_config())

    def make_config(self, cluster=CLUSTER, plugin_dirs=(), **source):
        sections = {
            "sources": {"app": SOURCE | source},
            "cluster": cluster,
            "plugin_dirs": plugin_dirs,
        }
        return load_config(Daemon(self._directory, sections).config_path)

    def start(self, config, state_class=Agent):
        self.stop()
        self.agent = state_class(config, None, self.now)

    def restart_partition(self, config):
        self._config = config
        self._restore_partition()

    def stop(self):
        if self.agent:
            self.agent.close(self.now)

    def ingest_windows(self, value, windows=1):
        for _ in range(windows):
            line = f"load {value} {self.now + 5}\n".encode()
            self.agent.ingest("app", Batch(Lines(line)), self.now + 5)
            self.now += 10
            self.agent.tick(self.now + 3, {"app": self.now + 3})
        self.agent.commit()

    def transfer_messages(self):
        """Deliver the agent's spooled messages to the partition, and return its alerts."""
        self.agent.commit()
        for data in pop_messages(self.agent.spool):
            self.deliver_message(data)
        self.partition.commit(self)
        self.partition.spool.release()
        envelopes = (
            decode_message(data, MessageEnvelope) for data in pop_messages(self.partition.spool)
        )
        bodies = [envelope.decode_body(NotifierMessage) for envelope in envelopes]
        self.signals = [body.signals for body in bodies if not isinstance(body, list)]
        return [event.alert for body in bodies if isinstance(body, list) for event in body]

    def deliver_message(self, data):
        self.log.append(data)
        message = StreamMessage(len(self.log), self.now, data)
        try:
            self.partition.consume(message)
        except ConfigChangedError:
            self.partition.commit(self)
            self._restore_partition()
            self.partition.consume(message)

    def commit(self, changes):
        self._transactions.append(changes)

    def get_heartbeat(self, delay=0):
        self.partition.update_heartbeat(
            heartbeat := WorkerHeartbeat(None, {}, {}), time.time() + delay
        )
        return heartbeat

    def _restore_partition(self):
        state = State(merge_changes(self._transactions).to_rows())
        self.partition = Partition(0, self._config, Subjects(self._config.cluster), state)


def pop_messages(spool):
    messages = [message for batch in spool.get_next_batch().values() for message in batch]
    spool.remove(serial for serial, _ in messages)
    return [data for _, data in messages]


@pytest.fixture
def harness(tmp_path):
    yield (simulation := ClusterSimulation(tmp_path))
    simulation.stop()


def test_duplicate_and_unreadable_messages_do_not_affect_others(harness):
    harness.start(harness.make_config())
    harness.ingest_windows(1, 5)
    harness.transfer_messages()
    for data in [*harness.log, b"not a message"]:
        harness.deliver_message(data)
    harness.ingest_windows(1, 2)
    harness.transfer_messages()
    assert (harness.partition.scored_count.value, harness.partition.dropped) == (
        7,
        {"failed_messages": 1},
    )


def test_full_spool_is_reported_at_both_ends_and_raises_no_silence_alert(harness):
    harness.start(harness.make_config(CLUSTER | {"spool_mb": 0.002}))
    for _ in range(70):
        harness.ingest_windows(1)
        harness.transfer_messages()
    harness.ingest_windows(1, 40)
    problems = {
        alert.labels["part"]: alert.labels["agent"]
        for alert in harness.agent.alerts.list_health_alerts()
    }
    assert problems == {"cluster": "edge", "spool": "edge"}
    assert harness.transfer_messages() == []
    assert harness.partition.dropped == {"gaps": 1}
    assert list(harness.get_heartbeat().problems) == ["windows"]


def test_new_agent_settings_apply_to_existing_streams(harness):
    harness.start(harness.make_config())
    harness.ingest_windows(500, 3)
    assert harness.transfer_messages() == []
    other_settings = {
        "false_alerts": "3/day",
        "baseline": {"start": "2023-11-01T00:00:00", "end": "2023-12-01T00:00:00"},
        "ratios": {"one": {"of": "load", "to": "load"}},
        "combine": "vote",
    }
    harness.agent.reconfigure(
        harness.make_config(CLUSTER | {"agent": "renamed"}, detect=LIMITED | other_settings)
    )
    harness.ingest_windows(500)
    (alert,) = harness.transfer_messages()
    assert (alert.trigger, alert.source, alert.labels) == ("limit", "app", {"agent": "renamed"})
    assert (
        harness.partition.scored_count.value,
        harness.get_heartbeat().stream_counts["app"].streams,
    ) == (4, 1)


def test_removing_source_resolves_its_incidents(harness):
    harness.start(harness.make_config(detect=LIMITED))
    harness.ingest_windows(500)
    (opened,) = harness.transfer_messages()
    harness.start(harness.make_config().model_copy(update={"sources": {}}))
    assert [(alert.id, alert.status) for alert in harness.transfer_messages()] == [
        (opened.id, "resolved")
    ]
    assert harness.get_heartbeat().stream_counts == {}


def test_incidents_of_absent_agent_are_resolved_until_it_returns(harness):
    harness.start(harness.make_config(detect=LIMITED))
    harness.ingest_windows(500)
    (opened,) = harness.transfer_messages()
    # The servers may have been unavailable for all of this first interval.
    harness.partition.expire_feeds(harness.now + 5 * HOUR)
    assert harness.transfer_messages() == []
    for hours in (6, 7):
        harness.partition.expire_feeds(harness.now + hours * HOUR)
    (ended,) = harness.transfer_messages()
    assert (ended.id, ended.resolution) == (opened.id, "its agent has gone")
    harness.ingest_windows(500)
    assert [(alert.id, alert.event) for alert in harness.transfer_messages()] == [
        (opened.id, "opened")
    ]


def test_daemon_that_becomes_agent_resolves_its_incidents(harness):
    harness.start(harness.make_config(None, detect=LIMITED), DaemonState)
    harness.ingest_windows(500)
    (opened,) = harness.agent.alerts.list_open_alerts()
    harness.start(harness.make_config(detect=LIMITED))
    assert harness.agent.database.incidents.get(opened.id).alert.status == "resolved"


def test_detector_mismatch_is_reported(harness):
    harness.start(harness.make_config(detect={"detectors": ["zscore"]}))
    harness.ingest_windows(1)
    harness.transfer_messages()
    assert "other detectors for app" in harness.get_heartbeat().problems["detectors"]


FAILING_DETECTOR = """
class Failing(Detector):
    def fit(self, rows):
        raise RuntimeError("fit failed")

    def score(self, rows):
        return np.zeros(len(rows))
"""


def test_failing_detector_is_reported(harness, plugin):
    plugin_dirs = [plugin("failing", FAILING_DETECTOR)]
    config = harness.make_config(plugin_dirs=plugin_dirs, detect={"detectors": ["failing"]})
    harness.restart_partition(config)
    harness.start(config)
    for value in range(70):
        harness.ingest_windows(value % 7)
    harness.ingest_windows(500)  # detector plugins run only on windows near the threshold
    harness.transfer_messages()
    heartbeats = [harness.get_heartbeat(delay) for delay in range(int(ERROR_GRACE_SECONDS) + 1)]
    assert heartbeats[0].problems == {}
    assert "fit failed" in heartbeats[-1].problems["detectors"]


def test_agent_timeout_alert_lasts_until_heartbeat_or_expiry(harness):
    config = harness.make_config()
    manager = AlertManager(config, {}, config.timezone, State(), IncidentStore.create_in_memory())
    membership, now = Membership(config, manager, State(), START), START

    def list_problems_after(seconds):
        nonlocal now
        for now in range(now, now + int(seconds) + 1, 10):  # noqa: B020
            membership.check_timeouts([], now)
        return [problem.summary for problem in manager.list_health_alerts()]

    for _ in range(2):
        membership.record_heartbeat(AgentReport("edge", [], []), now)
        assert list_problems_after(120) == []
        assert list_problems_after(10) == ["the agent edge has been silent for 2m"]
    assert list_problems_after(AGENT_RETENTION) == []


def test_reverted_reconfiguration_restores_feed_and_its_open_incident(harness):
    harness.start(harness.make_config(detect=LIMITED))
    harness.ingest_windows(1, 5)
    harness.ingest_windows(500, 3)
    opened = harness.transfer_messages()[-1]
    harness.start(harness.make_config(step=20))
    assert [alert.status for alert in harness.transfer_messages()] == ["resolved"]
    assert harness.get_heartbeat().stream_counts == {}
    harness.start(harness.make_config(detect=LIMITED))
    assert [(alert.id, alert.event) for alert in harness.transfer_messages()] == [
        (opened.id, "opened")
    ]
    assert harness.get_heartbeat().stream_counts["app"].streams == 1


def test_movements_and_version_changes_reach_the_notifier(harness):
    harness.start(harness.make_config())
    for index in range(61):
        name, value = f"build;version={1 + index // 50}", 1000 if index == 60 else 10 + index % 3
        harness.agent.ingest("app", Batch(Lines(f"{name} 1 {harness.now}\n".encode())), harness.now)
        harness.ingest_windows(value)
    harness.ingest_windows(10, 2)
    harness.transfer_messages()
    [event] = [event for signals in harness.signals for event in signals.events]
    assert (event.source, event.labels) == ("app", {"agent": "edge"})
    assert event.text.endswith("changed from 1 to 2")
    windows = [window for signals in harness.signals for window in signals.windows]
    assert ((("agent", "edge"),), "load", 1000) in [
        movement[:3] for window in windows for movement in window.movements
    ]
