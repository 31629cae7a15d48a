"""The migration of a database is atomic, and waits for a writable disk."""

import resource
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from isolarm.state import Changes, State, decode
from isolarm.store.database import FILE_NAME, Database, create_backup, open_read_only
from isolarm.store.migrations import FORMAT_VERSION
from isolarm.store.row_editor import RowEditor
from support.stored_state import extract_fixture

NO_CHANGES = Changes([], {})

MIGRATE_AND_KILL = """
import os, pathlib, signal, sqlite3, sys
from isolarm.state import Changes
from isolarm.store.database import Database

def kill_at_statement(statement):
    if statement.startswith(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)

def connect_with_trace(*arguments, connect=sqlite3.connect, **options):
    connection = connect(*arguments, **options)
    connection.execute("PRAGMA cache_size = 1")  # uncommitted pages spill to the log
    connection.set_trace_callback(kill_at_statement)
    return connection

database = Database(pathlib.Path(sys.argv[1]))
sqlite3.connect = connect_with_trace
database.commit(Changes([], {}))
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def state_directory(tmp_path):
    extract_fixture("daemon", tmp_path)
    return tmp_path / "state"


def read_version(directory):
    with closing(open_read_only(directory / FILE_NAME)) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


def read_contents(database):
    incidents = database.incidents.connection.execute("SELECT * FROM incidents ORDER BY rowid")
    return sorted(database.read_rows()), incidents.fetchall()


def load_contents(directory):
    with closing(Database(directory)) as database:
        return read_contents(database)


@pytest.mark.parametrize(
    ("statement", "expected_version"),
    [("CREATE TABLE", 1), ("INSERT OR REPLACE", 1), ("COMMIT", 1), ("none", FORMAT_VERSION)],
)
def test_sigkill_during_migration_loses_nothing(state_directory, statement, expected_version):
    expected = load_contents(state_directory)
    process = subprocess.run([sys.executable, "-c", MIGRATE_AND_KILL, state_directory, statement])
    assert process.returncode == -signal.SIGKILL
    assert read_version(state_directory) == expected_version
    with closing(Database(state_directory)) as database:
        assert read_contents(database) == expected
        database.commit(NO_CHANGES)
    assert read_version(state_directory) == FORMAT_VERSION
    assert load_contents(state_directory) == expected


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("byte_count", [0, 40_000], ids=["open fails", "transaction fails"])
def test_migration_waits_for_writable_disk(state_directory, byte_count):
    expected_rows, expected_incidents = expected = load_contents(state_directory)
    state = State()
    state.get_child("sources").delete_child("app")
    state.get_child("windows file").set_value("offset", None)  # a key that the migration creates
    with limit_file_size(byte_count):
        database = Database(state_directory)
        with pytest.raises((sqlite3.Error, OSError)):
            database.commit(state.get_changes())
        assert read_contents(database) == expected
    with closing(database):
        database.commit(database.prune_changes(state.get_changes()))
    deleted_scopes = ("sources\x1fapp\x1f", "windows file\x1f")
    remaining_rows = [row for row in expected_rows if not row[0].startswith(deleted_scopes)]
    assert load_contents(state_directory) == (remaining_rows, expected_incidents)


def test_format1_backup_is_migrated_when_opened(state_directory, tmp_path):
    (tmp_path / "copy").mkdir()
    create_backup(state_directory, tmp_path / "copy" / FILE_NAME)
    assert load_contents(tmp_path / "copy") == load_contents(state_directory)


def test_row_edits_compose_in_any_order():
    state = State()
    state.get_child("sources", "a/b", "outer", "inner").set_value("key", {"old": 1, "same": 2})
    state.get_child("sources", "a/b", "outer").set_value("obsolete", 3)
    state.set_value("untouched", 4)
    rows = state.get_changes().to_rows()
    edits = [
        lambda editor: editor.rename("sources/*/outer", "first/second"),
        lambda editor: editor.rename("sources/*/outer/inner", ""),
        lambda editor: editor.rename("sources/*/outer/inner/*", str.upper),
        lambda editor: editor.rename_fields("sources/*/outer/inner/key", old="new"),
        lambda editor: editor.convert("sources/*/outer/obsolete", lambda value: None),
    ]
    for ordered_edits in (edits, edits[::-1]):
        editor = RowEditor(rows)
        for edit in ordered_edits:
            edit(editor)
        migrated = Changes([], state.get_changes().values | editor.get_changes().values)
        assert {scope + key: decode(value) for scope, key, value in migrated.to_rows()} == {
            "untouched": 4,
            "sources\x1fa/b\x1ffirst\x1fsecond\x1fKEY": {"new": 1, "same": 2},
        }
