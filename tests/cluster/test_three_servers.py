"""One cluster goes through a series of failures, while a reference daemon reads the same files."""

import json
import random
import signal
import sqlite3
import time
from contextlib import ExitStack, closing
from functools import partial

import pytest

from support import services
from support.cluster import Cluster, create_three_servers
from support.daemon import Daemon, wait_for
from support.engine import START, format_timestamp
from support.fleet import HIGH, NORMAL, Fleet
from support.receiver import Receiver

HOSTS = [f"web-{number:02}" for number in range(30)]
PAGED_HOST, FEEDBACK_HOST, *OTHER_HOSTS = HOSTS
STEP = 600


class GrowingInputs:
    """A table of hosts and a log, which grow together with timestamps in the past."""

    def __init__(self, directory):
        self._table, self._log = directory / "fleet.csv", directory / "shop.log"
        self._table.write_text("time,host,latency_ms,load\n")
        self._random, self._healthy, self.windows = random.Random(0), list(OTHER_HOSTS), 0
        file = {"type": "file", "step": STEP, "lateness": 0}
        overrides = {"labels": {"team": "shop"}, "detect": {"false_alerts": "1/day"}}
        self.sources = {
            "fleet": file | overrides | {"paths": [self._table], "by": "host"},
            "shop": file | {"paths": [self._log]},
        }

    def append_windows(self, windows, anomalous=()):
        gauss, rows, lines = self._random.gauss, [], []
        for window in range(self.windows, self.windows + windows):
            start = START + window * STEP
            for host in HOSTS:
                latency = gauss(110, 8) * (9 if host in anomalous else 1)
                rows.append(f"{format_timestamp(start)},{host},{latency:.2f},{gauss(4, 1):.2f}\n")
            text = "ERROR payment gateway refused" if "shop" in anomalous else "INFO placed"
            lines += [
                f"{format_timestamp(start + n)} {text} order {n}\n"
                for n in range(round(gauss(20, 2)))
            ]
        for path, new_lines in ((self._table, rows), (self._log, lines)):
            with path.open("a") as file:
                file.write("".join(new_lines))
        self.windows += windows

    def inject_anomalies(self, *anomalous):
        """End earlier anomalies and start new ones, by default on hosts that have had none."""
        anomalous = anomalous or (self._healthy.pop(), self._healthy.pop())
        self.append_windows(32)
        self.append_windows(4, anomalous)
        return anomalous


class ClusterHarness:
    def __init__(self, directory, stack):
        self.cluster_receiver, self.reference_receiver = receivers = Receiver(), Receiver()
        for receiver in receivers:
            stack.enter_context(receiver)
            stack.callback(receiver.shutdown)
        self.chat = stack.enter_context(services.MockServer(services.handle_slack_webhook))
        self.pager = stack.enter_context(services.MockServer(services.handle_webhook))
        sinks = {
            "chat": services.build_sink_config("slack_webhook", self.chat.url),
            "pager": services.build_sink_config("webhook", self.pager.url),
        }
        routes = [
            {"source": "app", "sinks": "chat"},
            {"labels": {"host": PAGED_HOST}, "sinks": "pager"},
        ]
        config = {"sinks": self.cluster_receiver.sinks | sinks, "routes": routes, "group_wait": 0.2}
        self.cluster = Cluster(
            directory, create_three_servers(directory), config, partitions=6, lease=2
        )
        stack.enter_context(self.cluster)
        for _ in range(3):
            self.cluster.add_worker()

        self.inputs = GrowingInputs(directory)
        self.inputs.append_windows(100)
        self.inputs.inject_anomalies()  # resolved before the first start: not announced
        still_open = self.inputs.inject_anomalies()
        (directory / "app").mkdir()
        self.app = Fleet(directory / "app", 12, step=60)
        self.app.source |= {"lateness": 0}
        self.agent = self.cluster.add_agent("edge", self.inputs.sources | {"app": self.app.source})
        config = {"sources": self.inputs.sources, "sinks": self.reference_receiver.sinks}
        self.reference = stack.enter_context(Daemon(directory / "reference", config, windows=False))
        self.reference.start()
        self._checks_passed = True
        self.check_alerts(still_open)

    def check_alerts(self, anomalous):
        """Assert that the cluster scored each window once, and sent the reference alerts."""
        assert self._checks_passed, "an earlier check failed, so this one would only time out"
        self._checks_passed = False
        status = self.cluster.wait_until_balanced((self.inputs.windows - 1) * (len(HOSTS) + 1))

        def has_caught_up():
            firing = {
                get_host(alert)
                for alert in self.reference_receiver.alerts
                if alert["status"] == "firing"
            }
            return firing >= {*anomalous} and list_notifications(
                self.cluster_receiver
            ) == list_notifications(self.reference_receiver)

        try:
            wait_for(has_caught_up, "the same alerts", 60)
        finally:
            assert list_notifications(self.cluster_receiver) == list_notifications(
                self.reference_receiver
            )
        assert not any(worker["dropped"] for worker in status["workers"])
        # A killed process reports its restart.
        assert {problem["labels"].get("part") for problem in status["problems"]} <= {"restart"}
        self.wait_until_sent()
        self._checks_passed = True
        return status

    def wait_until_sent(self):
        """Wait until the outboxes are empty: a kill before a send is recorded would repeat it."""
        self.cluster.wait_for_status(
            lambda status: not any(sink["queued"] for sink in status["sinks"]), "empty outboxes"
        )


def get_host(alert):
    return alert["labels"].get("host", alert["source"])


def list_notifications(receiver):
    alerts = receiver.get_alerts("fleet") + receiver.get_alerts("shop")
    return sorted(map(normalize_alert, drop_suspect_updates(alerts)))


def drop_suspect_updates(alerts):
    """Drop the `escalated` alerts that repeat a severity: they report a new first suspect."""
    seen = set()
    for alert in alerts:
        key = alert["id"], alert["severity"]
        if alert["event"] != "escalated" or key not in seen:
            yield alert
        seen.add(key)


def normalize_alert(alert):
    """Drop the ids, which depend on the agent, and what depends on the time of arrival.

    Remarks may say that an alert is late, and `group` has what the partitions had reported by then.
    """
    labels = {name: value for name, value in alert["labels"].items() if name != "agent"}
    differing = dict.fromkeys(["id", "muted_by", "remarks", "group"])
    differing |= {"muted": bool(alert["muted"]), "labels": labels}
    return json.dumps(alert | differing, sort_keys=True)


def list_incidents(process):
    lines = process.run_cli("incidents", "--json", "--limit=100").stdout.splitlines()
    return [json.loads(line)["alert"] for line in lines]


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with ExitStack() as stack:
        yield ClusterHarness(tmp_path_factory.mktemp("cluster"), stack)


def test_three_workers_give_same_incidents_as_one_daemon(harness):
    status = harness.check_alerts(harness.inputs.inject_anomalies("shop"))
    assert all(worker["scored"] for worker in status["workers"])
    assert {alert["labels"]["agent"] for alert in harness.cluster_receiver.alerts} == {"edge"}
    assert (
        "payment gateway refused" in harness.cluster_receiver.get_alerts("shop")[0]["evidence"][0]
    )
    assert "resolved" in harness.cluster_receiver.get_statuses("fleet")
    daemon, cluster = list_incidents(harness.reference), list_incidents(harness.agent)
    assert sorted(map(normalize_alert, cluster)) == sorted(map(normalize_alert, daemon))
    assert len(cluster) > len({alert["id"] for alert in harness.cluster_receiver.alerts})


def test_verdict_suppresses_similar_incident_and_reweights_every_partition(harness):
    harness.check_alerts(harness.inputs.inject_anomalies(FEEDBACK_HOST))
    harness.check_alerts(harness.inputs.inject_anomalies())
    for process, receiver in (
        (harness.reference, harness.reference_receiver),
        (harness.agent, harness.cluster_receiver),
    ):
        alert = next(sent for sent in receiver.alerts if get_host(sent) == FEEDBACK_HOST)
        process.run_cli("feedback", alert["id"], "false")
    harness.inputs.inject_anomalies(FEEDBACK_HOST)
    harness.check_alerts(harness.inputs.inject_anomalies())  # equal scores show equal weights
    wait_for(
        lambda: harness.cluster.request_api(f"/api/incidents?stopped_by={alert['id']}")["items"]
    )
    assert {
        sent["id"] for sent in harness.cluster_receiver.alerts if get_host(sent) == FEEDBACK_HOST
    } == {alert["id"]}


def test_killed_worker_is_replaced_and_new_worker_gets_its_share(harness):
    notifier = harness.cluster.find_notifier()
    notifier.kill()
    status = harness.check_alerts(harness.inputs.inject_anomalies())
    assert [len(worker["partitions"]) for worker in status["workers"]] == [3, 3]

    new_worker = harness.cluster.add_worker()
    status = harness.check_alerts(harness.inputs.inject_anomalies())
    shares = {worker["pid"]: len(worker["partitions"]) for worker in status["workers"]}
    assert shares[new_worker.process.pid] == 2


def test_worker_with_lost_lease_sends_nothing(harness):
    notifier, pager = harness.cluster.find_notifier(), harness.pager
    pager.script += [(429, "", {"Retry-After": 1})] * 100
    harness.inputs.inject_anomalies(PAGED_HOST)
    wait_for(
        lambda: (
            pager.requests
            and list_notifications(harness.cluster_receiver)
            == list_notifications(harness.reference_receiver)
        )
    )
    request_count, lease_loss_count = len(pager.requests), len(notifier.read_events("lease lost"))
    wait_for(lambda: len(pager.requests) > request_count)
    notifier.process.send_signal(signal.SIGSTOP)  # with a saved alert that is due in a second
    pager.script.clear()
    wait_for(lambda: pager.accepted, "a successor to send it")
    notifier.process.send_signal(signal.SIGCONT)
    notifier.wait_for(lambda: len(notifier.read_events("lease lost")) > lease_loss_count)
    harness.check_alerts([PAGED_HOST])
    sent = drop_suspect_updates(request.json["data"] for request in pager.accepted)
    assert [alert["event"] for alert in sent] == [
        alert["event"]
        for alert in drop_suspect_updates(harness.reference_receiver.alerts)
        if get_host(alert) == PAGED_HOST
    ]


def test_killed_server_loses_nothing(harness):
    servers = harness.cluster.servers
    leader = wait_for(
        lambda: [server for server in servers if server.is_leader("isolarm_windows")]
    )[0]
    anomalous = harness.inputs.inject_anomalies()
    leader.kill()
    harness.check_alerts(anomalous + harness.inputs.inject_anomalies())
    # It stays down for the next test: a lagging server prolongs the others' elections.


def test_agent_spool_survives_server_outage_and_kill(harness):
    def read_spooled_keys():
        with closing(sqlite3.connect(harness.agent.directory / "state/isolarm.db")) as database:
            return database.execute(
                "SELECT key FROM state WHERE scope LIKE '%messages%'"
            ).fetchall()

    def are_replicas_in_sync(name):
        replicas = [server.get_streams().get(name) for server in harness.cluster.servers]
        return all(replicas) and len({replica["state"]["last_seq"] for replica in replicas}) == 1

    wait_for(lambda: not read_spooled_keys())
    live_servers = [server for server in harness.cluster.servers if server.process.poll() is None]
    for server in live_servers:
        server.kill()
    anomalous = harness.inputs.inject_anomalies()
    wait_for(read_spooled_keys)
    harness.agent.kill()
    harness.agent.start()
    for server in live_servers:
        server.start()
    harness.check_alerts(anomalous)
    for server in {*harness.cluster.servers} - {*live_servers}:
        server.start()
    for name in ("isolarm_windows", "isolarm_alerts", "KV_isolarm_checkpoints"):
        wait_for(partial(are_replicas_in_sync, name), f"the replicas of {name} to agree")


def test_silence_applies_on_every_worker_and_incidents_are_grouped(harness):
    """This test runs last: its windows are ahead of the clock, inside the silence."""
    cluster, app = harness.cluster, harness.app
    silence = json.loads(
        harness.agent.run_cli("silence", "add", "--source=app", "--for=1d", "--json").stdout
    )
    app.next_window = int(time.time()) // 60 * 60 + 60
    app.write(NORMAL, 110)
    app.write(HIGH, 4)

    def get_counts_if_suppressed(status):
        counts = {
            source["name"]: (source["streams"], source["learning"]) for source in status["sources"]
        }
        return status["open"]["held"] == 12 and counts.get("app") == (12, 12) and counts

    status = cluster.wait_for_status(
        get_counts_if_suppressed, "incidents that are suppressed, with nothing learned"
    )
    assert get_counts_if_suppressed(status)["fleet"] == (30, 0)
    assert not harness.chat.requests
    cluster.request_api(f"/api/silences/{silence['id']}", "DELETE")
    wait_for(
        lambda: len(harness.cluster_receiver.get_alerts("app")) == 12 and harness.chat.accepted
    )
    harness.wait_until_sent()
    (message,) = harness.chat.accepted
    assert all(host.encode() in message.body for host in app.hosts)
