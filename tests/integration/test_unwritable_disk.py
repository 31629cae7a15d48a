"""A disk that is full or read-only."""

import contextlib
import resource
import sqlite3
import subprocess

import pytest

from isolarm.state import Changes, State
from isolarm.store.database import Database, read_state
from support.daemon import COMMAND, find_free_port
from support.engine import make_spike_table
from support.programs import require_program

APP = {"app": {"type": "file", "paths": ["app.csv"]}}
LINES = make_spike_table(spikes=[700])


@pytest.fixture
def small_disk(tmp_path):
    directory = tmp_path / "disk"
    directory.mkdir()
    mount = [require_program("mount"), "-t", "tmpfs", "-o", "size=4m", "tmpfs", directory]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a file system needs privileges")
    yield directory
    subprocess.run(["umount", "--lazy", directory], check=True)


def fill_disk(disk):
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(5 << 20))


def append_lines(directory, lines):
    with (directory / "app.csv").open("a") as table:
        table.writelines(lines)


def get_health_statuses(receiver, part):
    alerts = receiver.get_alerts("isolarm")
    return [alert["status"] for alert in alerts if alert["labels"].get("part") == part]


def has_all_windows(instance):
    """Return whether the file has each window once, except those that wait for late rows."""
    times = [row["time"] for row in instance.read_windows("load")]
    assert times == sorted(set(times))
    return len(times) >= len(LINES) - 8


def is_history_committed(state_dir):
    with contextlib.suppress(sqlite3.OperationalError):  # The first commit creates the tables.
        return read_state(state_dir).get_child("sources", "app").pop_value("caught up")


def test_daemon_alerts_and_recovers_when_no_file_is_writable(daemon, receiver, tmp_path):
    """The file size limit blocks the state, the log, the windows file and the page's token."""
    append_lines(tmp_path, LINES[:704])
    config = {
        "sources": APP,
        "sinks": receiver.sinks,
        "web": {"listen": f"127.0.0.1:{find_free_port()}"},
    }
    command = [require_program("prlimit"), "--fsize=0:unlimited", *COMMAND]
    instance = daemon(config, command=command, start=False).start(wait=False)
    instance.wait_for(
        lambda: receiver.get_statuses() and get_health_statuses(receiver, "windows file")
    )
    instance.wait_for(lambda: get_health_statuses(receiver, "disk"))
    assert "detection goes on in memory" in instance.run_cli("status").stdout
    assert instance.log == ""

    resource.prlimit(instance.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    append_lines(tmp_path, LINES[704:])
    instance.wait_for(lambda: has_all_windows(instance) and "resolved" in receiver.get_statuses())
    for part in ("disk", "windows file"):
        instance.wait_for(
            lambda part=part: get_health_statuses(receiver, part) == ["firing", "resolved"]
        )
    instance.stop()
    assert receiver.get_statuses() == ["firing", "resolved"]
    assert is_history_committed(tmp_path / "state")


@pytest.mark.parametrize("fault", ["full", "read-only at a start"])
def test_stored_history_is_used_on_unwritable_disk(small_disk, daemon, receiver, tmp_path, fault):
    append_lines(tmp_path, LINES[:660])
    instance = daemon({"sources": APP, "sinks": receiver.sinks, "state_dir": small_disk})
    instance.wait_for(lambda: len(instance.read_windows("load")) > 650)
    instance.wait_for(lambda: is_history_committed(small_disk))  # The windows file precedes that.
    if fault == "full":
        fill_disk(small_disk)
    else:
        instance.kill()
        subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
        instance.start()
    append_lines(tmp_path, LINES[660:])
    instance.wait_for(
        lambda: "resolved" in receiver.get_statuses() and get_health_statuses(receiver, "disk")
    )

    subprocess.run(["mount", "-o", "remount,rw", small_disk], check=True)
    (small_disk / "filler").unlink(missing_ok=True)
    instance.wait_for(lambda: get_health_statuses(receiver, "disk") == ["firing", "resolved"])
    instance.wait_for(lambda: has_all_windows(instance))
    assert "latency_ms" in instance.run_cli("incidents").stdout
    instance.stop()
    assert receiver.get_statuses() == ["firing", "resolved"]


def test_cleanly_closed_database_opens_on_full_disk(small_disk):
    first, second = (Changes([], {("", key): b"value"}) for key in ("first", "second"))
    with contextlib.closing(Database(small_disk)) as database:
        database.commit(first)
    fill_disk(small_disk)
    with contextlib.closing(Database(small_disk)) as database:
        with pytest.raises(sqlite3.Error):
            database.commit(second)
        assert [key for _, key, _ in database.read_rows()] == ["first"]
        (small_disk / "filler").unlink()
        database.commit(second)
        assert [key for _, key, _ in database.read_rows()] == ["first", "second"]


def test_pending_changes_do_not_grow_with_churn(tmp_path):
    state = State()
    with contextlib.closing(Database(tmp_path)) as database:
        for name in ("retained", "deleted", "emptied"):
            state.get_child(name).set_value("key", 1)
        database.commit(state.get_changes())
        state.mark_committed()
        state.delete_child("deleted")
        state.get_child("emptied").set_value("key", None)
        for index in range(100):
            state.get_child(f"pod {index}").set_value("key", index)
            state.delete_child(f"pod {index - 1}")
            state.get_child("origins").set_value(f"connection {index}", None)
            state.retain_changes(database.prune_changes(state.get_changes()))
        cleared, values = state.get_changes()
        assert (len(cleared), len(values)) == (1, 2)
        database.commit(state.get_changes())
    assert sorted(read_state(tmp_path).list_children()) == ["pod 99", "retained"]
