"""Corrupt, newer, copied and older state."""

import gzip
import sqlite3
import time
from contextlib import closing
from random import Random

import msgspec
import pytest

from isolarm.api import Batch, InputError, Lines
from isolarm.config.loading import load_config
from isolarm.daemon.state import DaemonState
from isolarm.state import Changes, State
from isolarm.store import incidents
from isolarm.store.database import Database
from isolarm.store.migrations import FORMAT_VERSION
from isolarm.store.windows_file import WindowsFile
from support.alerts import make_firing_alert
from support.daemon import Daemon, find_free_port
from support.engine import START, format_timestamp
from support.stored_state import FIXTURE_DIRECTORY


def create_database(directory):
    state = State()
    for index in range(50):
        state.get_child("scope").set_value(str(index), f"value {index} " * 100)
    with closing(Database(directory)) as database:
        database.commit(state.get_changes())
    return directory / "isolarm.db"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


CORRUPTIONS = {
    "not a database": lambda data: b"hello\n" * 2000,
    "truncated": lambda data: data[: len(data) // 2],
    "a page of zeros": lambda data: data[:20480] + bytes(4096) + data[24576:],
    "one changed byte": lambda data: data.replace(b"value 7 ", b"value 8 ", 1),
    "invalid UTF-8 in a scope": lambda data: data.replace(b"scope\x1f", b"sc\xffpe\x1f", 1),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_file_is_quarantined_unchanged(tmp_path, corruption):
    path = create_database(tmp_path)
    path.write_bytes(corrupted := CORRUPTIONS[corruption](path.read_bytes()))
    with closing(Database(tmp_path)) as database:
        assert list(database.read_rows()) == []
        database.commit(Changes([], {("", "key"): b"new"}))
        assert database.quarantine_path.read_bytes() == corrupted


def test_corruption_is_reported_and_never_backed_up(daemon, receiver, tmp_path):
    path = create_database(tmp_path / "state")
    path.write_bytes(CORRUPTIONS["one changed byte"](path.read_bytes()))
    instance = daemon({"sinks": receiver.sinks}, start=False)
    assert "is corrupt" in instance.run_cli("backup", tmp_path / "copy.db", code=1).stderr
    assert not list(tmp_path.glob("copy*"))
    (alert,) = instance.start().wait_for(lambda: receiver.alerts)
    (quarantine_path,) = path.parent.glob("corrupt-*.db")
    assert str(quarantine_path) in alert["summary"]


def test_newer_format_is_rejected_and_not_modified(daemon, tmp_path):
    with closing(sqlite3.connect(create_database(tmp_path / "state"))) as database:
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    before = read_files(tmp_path / "state")
    assert "newer isolarm" in daemon({}, start=False).run_cli("run", code=1).stderr
    assert read_files(tmp_path / "state") == before


def test_newer_format_is_detected_in_write_ahead_log(tmp_path):
    with closing(sqlite3.connect(create_database(tmp_path))) as database:
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
        before = read_files(tmp_path)
        with pytest.raises(InputError, match="newer isolarm"):
            Database(tmp_path)
        assert read_files(tmp_path) == before


FIXTURE_MINUTES = 404
"""The minutes of input that format1-sockets.db.gz has read."""


def extract_socket_fixture(directory):
    """Extract a format 1 database that has learned a metric and a log. Return its config.

    It also holds open windows, a resolved and an open incident, a silence and an unsent alert.
    """
    (directory / "state").mkdir()
    compressed = (FIXTURE_DIRECTORY / "format1-sockets.db.gz").read_bytes()
    (directory / "state/isolarm.db").write_bytes(gzip.decompress(compressed))
    sources = {
        name: {
            "type": "socket",
            "format": parser,
            "step": "1m",
            "listen": f"tcp://127.0.0.1:{find_free_port()}",
        }
        for name, parser in (("metrics", "graphite"), ("logs", "logfmt"))
    }
    return {"sources": sources, "sinks": {"terminal": {"type": "console"}}}


def open_daemon_state(directory, config):
    config_path = Daemon(directory, config).config_path
    return DaemonState(load_config(config_path), None, START + 60 * FIXTURE_MINUTES)


def simulate_minutes(daemon_state, minutes, spike_start):
    for minute in minutes:
        now = START + 60 * minute + 5
        latency = Random(minute).gauss(110, 8) + (3600 if minute >= spike_start else 0)
        metrics = f"latency_ms {latency:.0f} {now}\n"
        logs = f"time={format_timestamp(now)} level=info msg=served\n" * 5
        for name, text in (("metrics", metrics), ("logs", logs)):
            daemon_state.ingest(name, Batch(Lines(text.encode())), now)
        daemon_state.tick(now + 1, dict.fromkeys(daemon_state.pipelines, now + 1))


def test_format1_socket_state_resumes(tmp_path):
    daemon_state = open_daemon_state(tmp_path, extract_socket_fixture(tmp_path))
    for pipeline in daemon_state.pipelines.values():
        (stream,) = pipeline.list_streams()
        assert (stream.windows, stream.warm_up) == (FIXTURE_MINUTES - 1, 1)
    (silence,) = daemon_state.alerts.silencer.list_silences(daemon_state.started_at)
    assert silence.comment == "kept for the tests"
    assert daemon_state.alerts.dispatcher.list_sink_statuses()[0].queued
    (was_open,) = daemon_state.alerts.list_open_alerts()
    assert daemon_state.database.incidents.search("", "resolved", None, 1, 0)[1] == 1

    # A stream that had lost its history would still be warming up at this spike.
    simulate_minutes(daemon_state, range(FIXTURE_MINUTES, 464), spike_start=460)
    assert daemon_state.database.incidents.get(was_open.id).alert.status == "resolved"
    (alert,) = daemon_state.alerts.list_open_alerts()
    # The spike an hour earlier may delay the detection of this one by a window.
    assert alert.started_at.timestamp() in (START + 60 * 460, START + 60 * 461)
    assert [health.last_error for health in daemon_state.health.values()] == [None, None]
    assert daemon_state.pipelines["logs"].list_streams()[0].windows == 463
    daemon_state.close(START + 60 * 464)


def test_daemon_starts_from_backup_of_running_daemon(daemon, tmp_path):
    config = extract_socket_fixture(tmp_path)
    instance, copy = daemon(config), tmp_path / "copy"
    instance.run_cli("silence", "add", "--all", "--comment", "only in the write-ahead log")
    (copy / "state").mkdir(parents=True)
    instance.run_cli("backup", copy / "state")
    assert "already exists" in instance.run_cli("backup", copy / "state", code=1).stderr
    assert [path.stat().st_mode & 0o777 for path in (copy / "state").iterdir()] == [0o600]

    daemon_state = open_daemon_state(copy, config)
    comments = [
        silence.comment for silence in daemon_state.alerts.silencer.list_silences(time.time())
    ]
    assert comments == ["only in the write-ahead log"]
    assert daemon_state.database.incidents.search("", None, None, 1, 0)[1] >= 2
    daemon_state.close(daemon_state.started_at)


def test_incident_count_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(incidents, "MAX_INCIDENTS", 30)
    still_open = make_firing_alert()
    resolved_alert = msgspec.structs.replace(still_open, status="resolved")
    with closing(Database(tmp_path)) as database:

        def store_and_count(alerts, day):
            for alert in alerts:
                database.incidents.put(incidents.Incident(alert, True), day * 86400)
            database.commit(Changes([], {}))
            return database.incidents.search("", None, None, 1, 0)[1]

        def make_resolved_alerts(day):
            return [
                msgspec.structs.replace(resolved_alert, id=f"{day}-{index}") for index in range(10)
            ]

        store_and_count([still_open], 0)
        assert [store_and_count(make_resolved_alerts(day), day) for day in range(1, 6)] == [
            11,
            21,
            31,
            31,
            31,
        ]
        assert store_and_count(make_resolved_alerts(100), 100) == 11
        assert database.incidents.get(still_open.id)


def test_truncated_windows_file_is_continued(tmp_path):
    path, state = tmp_path / "windows.csv", State()
    path.write_text("what a rotation left\n")
    state.set_value("offset", (str(path), 1000))
    WindowsFile(path, State(state.get_changes().to_rows())).close()
    assert path.read_text() == "what a rotation left\n"


def test_undeclared_key_stops_start_and_leaves_file_unchanged(daemon, tmp_path):
    create_database(tmp_path / "state")
    before = read_files(tmp_path / "state")
    assert "'scope/0': unknown key" in daemon({}, start=False).run_cli("run", code=1).stderr
    assert read_files(tmp_path / "state") == before
