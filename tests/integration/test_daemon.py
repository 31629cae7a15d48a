import json
import shutil
import socket
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from isolarm.delivery.outbox import load_queues
from isolarm.store.database import read_state
from support.engine import make_spike_table

ROOT = Path(__file__).parents[2]
APP = {"app": {"type": "file", "paths": ["app.csv"]}}


@pytest.fixture
def append_rows(tmp_path):
    def append_lines(lines):
        with (tmp_path / "app.csv").open("a") as table:
            table.writelines(lines)

    return append_lines


def wait_for_rows(process, count):
    process.wait_for(lambda: len(process.read_windows("load")) >= count - 1, f"{count} rows")


def is_outbox_empty(directory):
    state = read_state(directory / "state")
    queues = load_queues(state.get_child("delivery", "sinks", "hook"))
    return not any(queue.entries for queue in queues.values())


def test_kill_during_incident_sends_one_firing_and_one_resolved_alert(
    daemon, receiver, append_rows, tmp_path
):
    lines = make_spike_table(spikes=[700])
    append_rows(lines[:600])
    process = daemon({"sources": APP, "sinks": receiver.sinks})
    wait_for_rows(process, 599)
    append_rows(lines[600:704])
    process.wait_for(lambda: receiver.alerts and is_outbox_empty(tmp_path))
    process.kill()
    append_rows(lines[704:])
    wait_for_rows(process.start(), 1500)
    process.wait_for(lambda: "resolved" in receiver.get_statuses())
    process.stop()
    assert receiver.get_statuses() == ["firing", "resolved"]
    assert len({alert["id"] for alert in receiver.get_alerts("app")}) == 1
    times = [row["time"] for row in process.read_windows("load")]
    assert times == sorted(set(times))


def test_growing_file_gives_same_alerts_as_replay(daemon, receiver, append_rows, cli, tmp_path):
    lines = make_spike_table()
    append_rows(lines[:1])
    process = daemon({"sources": APP, "sinks": receiver.sinks})
    for start in range(1, len(lines), 97):
        time.sleep(0.05)
        append_rows(lines[start : start + 97])
        if start == 1:
            wait_for_rows(process, 97)
    replayed = cli("replay", tmp_path / "app.csv", "--json").stdout.splitlines()
    process.wait_for(lambda: len(receiver.alerts) >= len(replayed))
    by_incident = sorted(receiver.alerts, key=lambda alert: alert["started_at"])
    assert len(replayed) >= 4
    assert by_incident == [json.loads(line) for line in replayed]


def test_incidents_resolved_in_history_are_stored_without_alerts(
    daemon, receiver, append_rows, tmp_path
):
    append_rows(make_spike_table())
    process = daemon({"sources": APP, "sinks": receiver.sinks})
    wait_for_rows(process, 1500)
    process.stop()
    with closing(sqlite3.connect(tmp_path / "state/isolarm.db")) as database:
        statuses = database.execute("SELECT status FROM incidents").fetchall()
    assert (statuses, receiver.alerts) == ([("resolved",)] * 2, [])


def test_second_daemon_on_same_state_is_rejected(daemon):
    process = daemon({})
    assert "already running" in process.run_cli("run", code=1).stderr
    process.run_cli("silence", "list")


def test_systemd_receives_ready_watchdog_reload_and_stop(daemon, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{tmp_path.name}-{time.time_ns()}")
        systemd.settimeout(60)
        address = "@" + systemd.getsockname()[1:].decode()
        process = daemon({}, env={"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "30000000"})

        def receive_state_change():
            while (message := systemd.recv(999)) == b"WATCHDOG=1":
                pass
            return message

        assert receive_state_change().startswith(b"READY=1")
        assert systemd.recv(999) == b"WATCHDOG=1"
        assert process.reload({})
        assert receive_state_change().startswith(b"RELOADING=1\nMONOTONIC_USEC=")
        assert receive_state_change() == b"READY=1"
        process.stop()
        assert receive_state_change() == b"STOPPING=1"


def test_host_source_reports_local_metrics(daemon):
    process = daemon({"sources": {"host": {"type": "host", "step": "0.5s"}}})
    process.wait_for(lambda: len(process.read_windows("cpu_percent")) >= 2)
    latest = {row["metric"]: row["value"] for row in process.read_windows()}
    assert {row["stream"] for row in process.read_windows()} == {"host"}
    assert 0 < latest["memory_used_percent"] < 100
    assert {"load_per_core", "network_in_mb_per_s", "disk_used_percent{mount=/}"} <= set(latest)
    usage = shutil.disk_usage("/")
    expected = 100 * usage.used / (usage.used + usage.free)
    assert latest["disk_used_percent{mount=/}"] == pytest.approx(expected, abs=1)


def test_demo_prints_explained_alert_marked_as_generated(daemon):
    config = yaml.safe_load((ROOT / "config/demo.yaml").read_text())
    process = daemon(config | {"state_dir": "state", "web": False})
    process.wait_for(lambda: "normal windows take" in process.output)
    for expected in ("demo", "generated", "latency_ms is", "usually"):
        assert expected in process.output
