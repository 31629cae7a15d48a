"""State that the released version wrote opens completely, and gives the same results."""

import asyncio
import contextlib
import json

import msgspec

from isolarm.cluster.broker import Broker
from isolarm.store.migrations import FORMAT_VERSION
from support.cluster import Cluster, NatsServer, WorkerProcess
from support.daemon import wait_for
from support.programs import require_program
from support.stored_state import (
    allocate_ports,
    append_input,
    extract_fixture,
    read_config,
    read_deliveries,
)

# The released code lacked the first two, judged failure bursts against a baseline that included
# bursts, and left the exception out of the template of "job failed".
CHANGED_METRICS = ("lines.failure", "unusual_failures", "repeated_failures", "template.job_failed")


def select_comparable_windows(rows):
    return sorted(row for row in rows if not row[2].startswith(CHANGED_METRICS))


def list_incidents(daemon):
    lines = daemon.run_cli("incidents", "--json", "--limit=200").stdout.splitlines()
    return sorted(
        [
            *map(item["alert"].get, ("id", "source", "status", "summary")),
            item["verdict"],
            item["note"],
        ]
        for item in map(json.loads, lines)
    )


def wait_for_value(read_value, expected):
    """Wait until `read_value` returns `expected`. On a timeout, report the difference."""
    with contextlib.suppress(AssertionError):
        wait_for(lambda: read_value() == expected)
    assert read_value() == expected


def wait_for_deliveries(directory, expected):
    """Compare all deliveries, but ignore the ids of incidents that opened after the upgrade.

    An id depends on the trigger, and the released code had `record` where there is now `ensemble`.
    """
    migrated_ids = set()
    for deliveries in expected.values():
        opened_ids = {row[0] for row in deliveries if row[2] == "opened"}
        migrated_ids |= {row[0] for row in deliveries} - opened_ids

    def normalize(row):
        return json.dumps(row) if row[0] in migrated_ids else json.dumps(row).replace(row[0], "ID")

    def normalize_all(by_sink):
        return {sink: sorted(map(normalize, rows)) for sink, rows in by_sink.items()}

    wait_for_value(
        lambda: normalize_all(read_deliveries(directory, expected)), normalize_all(expected)
    )


def test_daemon_resumes_from_format1(daemon, tmp_path):
    require_program("journalctl")
    expected = extract_fixture("daemon", tmp_path)
    instance = daemon(read_config(tmp_path), env=allocate_ports(), start=False)
    instance.options = ["--windows", "/proc/self/cwd/windows.csv"]
    assert list_incidents(instance) == expected["incidents"]
    assert instance.query("PRAGMA user_version") == [(1,)]

    def read_windows():
        # The listeners' windows follow the wall clock; the files' are all in 2023.
        rows = (list(row.values()) for row in instance.read_windows() if row["time"] < "2024")
        return select_comparable_windows(rows)

    append_input(tmp_path)
    instance.start()
    wait_for_value(read_windows, select_comparable_windows(expected["windows"]))
    wait_for_deliveries(tmp_path, expected["alerts"])
    status = json.loads(instance.run_cli("status", "--json").stdout)
    assert status["silences"] == expected["silences"]
    assert status["unannounced"] == expected["unannounced"]
    assert {sink["name"]: sink["failed"] for sink in status["sinks"]} == expected["failed_counts"]
    assert not [source for source in status["sources"] if source["last_error"]]
    instance.stop()
    assert instance.query("PRAGMA user_version") == [(FORMAT_VERSION,)]

    instance.start().stop()
    assert read_windows() == select_comparable_windows(expected["windows"])
    wait_for_deliveries(tmp_path, expected["alerts"])


async def publish_messages(settings, messages):
    async with contextlib.aclosing(Broker(settings)) as broker:
        await broker.connect("test")
        await broker.create_streams()
        for subject, data in messages:
            await broker.jetstream.publish(subject, data)


def correct_cluster_deliveries(by_sink):
    """Return the released code's deliveries, as they should have been for the input's 9 spikes.

    It opened three more incidents, and had not resolved the last spike a day after its end.
    """
    false_ids, last_id = ("1fa07b33361a", "3c00e5e44b3a", "5ec235a2185c"), "afd8c3ebcd1a"
    resolution = [last_id, "fleet", "resolved", "critical", {"thread": last_id}]
    return {
        sink: [row for row in rows if row[0] not in false_ids]
        + [resolution for row in rows if row[0] == last_id]
        for sink, rows in by_sink.items()
    }


def test_cluster_resumes_from_format1(daemon, tmp_path):
    expected = extract_fixture("cluster", tmp_path)
    worker_directory, agent_directory = tmp_path / "worker", tmp_path / "agent"
    server = NatsServer(tmp_path / "server")
    env = {"NATS_ADDRESS": server.address}

    def read_progress():
        workers = cluster.wait_for_status(bool, "a notifier")["workers"]
        return [(worker["scored"], worker["dropped"]) for worker in workers]

    def check_results():
        wait_for_value(read_progress, [(expected["scored"], expected["dropped"])])
        wait_for_deliveries(worker_directory, correct_cluster_deliveries(expected["alerts"]))
        assert cluster.request_api("/api/status")["silences"] == expected["silences"]
        incidents = cluster.request_api("/api/incidents?show=judged")["items"]
        verdicts = {item["alert"]["id"]: [item["verdict"], item["note"]] for item in incidents}
        assert verdicts == expected["verdicts"]

    with Cluster(tmp_path, [server], partitions=2) as cluster:
        messages = msgspec.msgpack.decode((tmp_path / "messages.msgpack").read_bytes())
        asyncio.run(publish_messages(cluster.settings, messages))
        worker = WorkerProcess(worker_directory, read_config(worker_directory), env=env)
        cluster.workers.append(cluster.enter_context(worker).start())
        # The spooled verdict has to reach the partitions before the incident that it suppresses.
        cluster.wait_until_balanced()
        append_input(agent_directory)
        daemon(read_config(agent_directory), directory=agent_directory, env=env, windows=False)
        check_results()
        worker.stop()
        worker.start()
        check_results()
