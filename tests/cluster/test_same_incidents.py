"""A cluster against a daemon on the same fleet, in simulated time and without a server."""

import numpy as np
from msgspec.structs import replace

from isolarm.api import Batch, Samples, Series
from isolarm.cluster import encoded_windows
from isolarm.cluster.agent import Agent
from isolarm.cluster.broker import Subjects
from isolarm.cluster.notifier import Notifier
from isolarm.cluster.partition import Partition
from isolarm.cluster.reader import StreamMessage
from isolarm.config.loading import load_config
from isolarm.daemon.source_view import LocalSourceView
from isolarm.daemon.state import DaemonState
from isolarm.query.models import IncidentSearch
from isolarm.query.service import QueryService
from isolarm.state import State
from support.daemon import Daemon
from support.engine import START

STEP, WINDOW_COUNT, HOST_COUNT, ACCEPT_WINDOW = 300, 600, 12, 420
METRICS = ("latency", "disk_used_percent")


def generate_fleet():
    """Return values by window, host and metric."""
    values = np.random.default_rng(0).normal(50, [2, 0.1], (WINDOW_COUNT, HOST_COUNT, 2))
    values[200:206, :3, 0] += 80
    values[410:, 3, 0] += 200
    values[400:, 4, 1] += np.minimum(np.arange(200) * 0.4, 49.5)
    values[300:350, 5] = np.nan
    values[:150, 6:9] = np.nan
    values[500:503, 7, 0] -= 40
    return values


def create_config(directory, **sections):
    source = {"type": "socket", "listen": "tcp://127.0.0.1:1", "step": STEP}  # It is never opened.
    return load_config(Daemon(directory, {"sources": {"app": source}} | sections).config_path)


class Cluster:
    def __init__(self, directory):
        settings = {"servers": "127.0.0.1:1", "partitions": 3, "agent": "edge"}
        config = create_config(directory, cluster=settings)
        subjects = Subjects(config.cluster)
        self.agent = Agent(config, None, START)
        self.notifier = Notifier(config, directory / "notifier", State(), START)
        self._partitions = {
            subject: Partition(index, config, subjects, State())
            for index, subject in enumerate(subjects.partitions)
        }
        self._sequence = 0

    def commit(self, changes):
        pass

    def transfer_messages(self, now):
        for spool in (self.agent.spool, self.notifier.spool):
            for subject, message in self._pop_messages(spool, now):
                self._partitions[subject].consume(message)
        for partition in self._partitions.values():
            assert not partition.dropped
            partition.commit(self)
            for _, message in self._pop_messages(partition.spool, now):
                self.notifier.receive([message], self.notifier.extract_events([message]), now)
        self.notifier.commit(self)

    def _pop_messages(self, spool, now):
        spool.release()
        for subject, messages in spool.get_next_batch().items():
            spool.remove(serial for serial, _ in messages)
            for _, data in messages:
                self._sequence += 1
                yield subject, StreamMessage(self._sequence, now, data)


def run_fleet(state, queries, transfer_messages):
    """Return all incidents, without the fields that depend on the agent and the wall clock."""
    catalog = [
        Series(metric, (("host", f"h{host}"),)) for host in range(HOST_COUNT) for metric in METRICS
    ]
    values, search = generate_fleet(), IncidentSearch(q="app", limit=1000)
    for first in range(0, WINDOW_COUNT, 20):
        if first == ACCEPT_WINDOW:
            [step_change] = queries.search_incidents(IncidentSearch(q="h3", show="open")).items
            queries.accept_incident(step_change.alert.id)
            transfer_messages(START + first * STEP)
        times = START + STEP * np.arange(first, first + 20.0)
        series = np.tile(np.arange(len(catalog)), len(times))
        samples = Samples(catalog, series, times.repeat(len(catalog)), values[first:][:20].ravel())
        state.ingest("app", Batch(samples), times[-1])
        now = times[-1] + STEP + 5
        state.tick(now, {"app": now})
        state.commit()
        transfer_messages(now)
    alerts = [report.alert for report in queries.incidents.search(search).items]
    state.close(now)
    alerts = [
        replace(alert, id="", group=None, labels={"host": alert.labels["host"]})
        for alert in alerts
        if alert.source == "app"
    ]
    return sorted(
        alerts, key=lambda alert: (alert.detected_at, alert.labels["host"], alert.trigger)
    )


def test_cluster_gives_the_incidents_of_a_daemon(tmp_path, monkeypatch):
    monkeypatch.setattr(encoded_windows, "MAX_CHUNK_BYTES", 1000)
    daemon = DaemonState(create_config(tmp_path / "daemon"), None, START)
    queries = QueryService(daemon.alerts, LocalSourceView(daemon), START)
    expected = run_fleet(daemon, queries, lambda now: None)
    assert {alert.trigger for alert in expected} == {"ensemble", "forecast", "silence"}
    [accepted] = [alert for alert in expected if alert.labels["host"] == "h3"]
    assert accepted.resolution == "the new normal"
    assert accepted.ended_at.timestamp() <= START + ACCEPT_WINDOW * STEP

    cluster = Cluster(tmp_path / "cluster")
    queries = QueryService(cluster.notifier.alerts, cluster.notifier, START)
    assert run_fleet(cluster.agent, queries, cluster.transfer_messages) == expected
    cluster.notifier.database.close()
