"""The SQLite file: opening and verifying it, and the single transaction that writes all state.

A changed value is reinserted at the end of its table, so that a transaction fills a few new pages
instead of touching one page per stream. An index would undo that, so row ids are kept in memory.
"""

import contextlib
import fcntl
import os
import sqlite3
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import structlog

from isolarm.api import InputError
from isolarm.state.scopes import Changes, LazyRow, Row, State, merge_changes
from isolarm.store.incidents import INCIDENT_COLUMNS, IncidentStore
from isolarm.store.migrations import (
    FORMAT_VERSION,
    migrate_incidents,
    migrate_rows,
)
from isolarm.util import digests

FILE_NAME = "isolarm.db"

_SCHEMA = f"""
BEGIN;
CREATE TABLE state (
    id INTEGER PRIMARY KEY, scope TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL,
    checksum INTEGER NOT NULL
);
CREATE TABLE incidents ({INCIDENT_COLUMNS});
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_SETTINGS = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = FAST;
"""
_ENVIRONMENT_ERRORS = ("CANTOPEN", "IOERR", "FULL", "PERM", "READONLY", "BUSY", "NOMEM")
"""The SQLite errors that do not indicate a corrupt file."""
_MAX_EAGER_BYTES = 512
_MIN_WAL_PAGES, _PAGE_BYTES = 4000, 4096
_UNWRITTEN_ID = -1
"""The row id of a key that only the pending migration holds."""


class CorruptDatabaseError(Exception):
    pass


class Database:
    """The daemon's connection. It holds the lock on the state directory until it is closed.

    Nothing is written before the first commit, so a daemon can start on a full disk. A file in an
    older format is converted in memory, and rewritten by the first commit that succeeds.
    """

    def __init__(self, directory: Path) -> None:
        self.path = directory / FILE_NAME
        self.quarantine_path: Path | None = None
        """The path to which a corrupt file was moved."""
        self._row_ids: dict[str, dict[str, int]] = {}
        """By scope and key."""
        self._is_writable = False
        directory.mkdir(0o750, parents=True, exist_ok=True)
        self._lock = os.open(directory, os.O_RDONLY)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(os.close, self._lock)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._is_key_saved = digests.load_key(directory)
                self._index_rows()
                self._connection = _shadow_old_incidents(self._open_without_writing())
                self._migration = _plan_migration(self._connection)
            except BlockingIOError:
                raise InputError(f"another isolarm is already running on {directory}") from None
            except sqlite3.Error as error:
                raise InputError(f"cannot open {self.path}: {error}") from None
            on_failure.pop_all()
        self._last_id = max((max(ids.values()) for ids in self._row_ids.values()), default=0)
        for scope, key in self._migration.values if self._migration else ():
            self._row_ids.setdefault(scope, {}).setdefault(key, _UNWRITTEN_ID)
        self.incidents = IncidentStore(self._connection)

    def read_rows(self, scope: str = "") -> Iterator[Row]:
        """Yield the stored rows of `scope` and its descendants."""
        return _read_rows(self._connection, scope, self._migration)

    def read_rows_lazily(self) -> Iterator[LazyRow]:
        """Yield all rows, deferring large values so that start-up never holds them all at once."""
        if self._migration:
            yield from self.read_rows()
            return
        query = "SELECT id, scope, key, CASE WHEN length(value) <= ? THEN value END FROM state"
        for row_id, scope, key, value in self._connection.execute(query, [_MAX_EAGER_BYTES]):
            yield scope, key, partial(self._read_value, row_id) if value is None else value

    def prune_changes(self, changes: Changes) -> Changes:
        """Return `changes` without the deletions of keys and scopes that were never written."""
        values = {
            (scope, key): value
            for (scope, key), value in changes.values.items()
            if value is not None or key in self._row_ids.get(scope, ())
        }
        return Changes(self._find_scopes(changes.cleared), values)

    def commit(self, changes: Changes) -> None:
        """Write `changes` and the pending incidents, or raise sqlite3.Error or OSError."""
        if not self._is_key_saved:
            digests.save_key(self.path.parent)
            self._is_key_saved = True
        if self._migration:
            changes = merge_changes([self._migration, changes])
        ids, cleared = self._row_ids, self._find_scopes(changes.cleared)
        stale = [row_id for scope in cleared for row_id in ids[scope].values()]
        stale += [ids[scope][key] for scope, key in changes.values if key in ids.get(scope, ())]
        # Similar keys change equally often, so if they are adjacent they free whole pages together.
        rows = sorted(changes.to_rows(), key=lambda row: row[1].rstrip("0123456789"))
        inserted = [
            (row_id, *row, _compute_checksum(*row))
            for row_id, row in enumerate(rows, self._last_id + 1)
        ]
        self._write_transaction(stale, inserted)
        if self._migration:
            self._erase_free_pages()
        self._migration = None
        self.incidents.mark_committed()
        self._last_id += len(inserted)
        for scope in cleared:
            del ids[scope]
        for scope, key in changes.values:
            if ids.get(scope, {}).pop(key, None) and not ids[scope]:
                del ids[scope]
        for row_id, scope, key, *_ in inserted:
            ids.setdefault(scope, {})[sys.intern(key)] = row_id

    def close(self) -> None:
        self._connection.close()
        os.close(self._lock)

    def _read_value(self, row_id: int) -> bytes:
        cursor = self._connection.execute("SELECT value FROM state WHERE id = ?", [row_id])
        [(value,)] = cursor.fetchall()
        return bytes(value)

    def _write_transaction(self, stale_ids: list[int], rows: Sequence[Sequence[object]]) -> None:
        try:
            if not self._is_writable:
                self._open_for_writing()
            self._scale_wal()
            with self._connection as connection:
                connection.execute("BEGIN")
                if self._migration and _read_version(connection) < FORMAT_VERSION:
                    migrate_incidents(connection, "main")
                    connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                connection.executemany("DELETE FROM state WHERE id = ?", zip(sorted(stale_ids)))
                connection.executemany("INSERT OR REPLACE INTO state VALUES (?, ?, ?, ?, ?)", rows)
                self.incidents.write()
            self._is_writable = True
        except (sqlite3.Error, OSError):
            # Reconnect for the next attempt: an open connection does not notice every repair.
            self._is_writable = False
            self._connection.close()
            with contextlib.suppress(OSError):
                if self._is_file_empty() and not self._row_ids:  # The first write has failed.
                    self.path.unlink()
            self._connection = _shadow_old_incidents(self._open_without_writing())
            self.incidents.connection = self._connection
            raise

    def _scale_wal(self) -> None:
        """Let the write-ahead log grow to a quarter of the file before a checkpoint.

        A checkpoint copies a page once, however often it was written. With a fixed size, a larger
        fleet would have more frequent checkpoints, and so more writes for each series.
        """
        [(page_count,)] = self._connection.execute("PRAGMA page_count").fetchall()
        pages = max(_MIN_WAL_PAGES, page_count // 4)
        self._connection.execute(f"PRAGMA wal_autocheckpoint = {pages}").fetchall()
        self._connection.execute(
            f"PRAGMA journal_size_limit = {2 * pages * _PAGE_BYTES}"
        ).fetchall()

    def _erase_free_pages(self) -> None:
        """Rewrite the file, whose free pages and log may hold text that the migration masked."""
        try:
            self._connection.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")
        except sqlite3.Error as error:  # The migration itself is already committed.
            structlog.get_logger().warning("cannot compact the database", error=str(error))

    def _is_file_empty(self) -> bool:
        return self.path.exists() and not self.path.stat().st_size

    def _find_scopes(self, prefixes: Sequence[str]) -> list[str]:
        """Return the stored scopes that are one of `prefixes` or a descendant."""
        if not (prefixes := tuple(prefixes)):
            return []
        return [scope for scope in self._row_ids if scope.startswith(prefixes)]

    def _index_rows(self) -> None:
        """Verify the file and fill `_row_ids`. Move a corrupt file to `quarantine_path`."""
        try:
            if self._is_file_empty():  # SQLite would take it for a new database.
                raise CorruptDatabaseError("the file is empty")
            with _detect_corruption(), contextlib.closing(self._open_without_writing()) as database:
                for row_id, scope, key in _verify_rows(database):
                    self._row_ids.setdefault(scope, {})[sys.intern(key)] = row_id
        except CorruptDatabaseError:
            self._row_ids.clear()
            self.quarantine_path = self.path.with_name(f"corrupt-{time.time_ns()}.db")
            for suffix in ("-shm", "-wal", ""):
                with contextlib.suppress(FileNotFoundError):
                    Path(f"{self.path}{suffix}").rename(f"{self.quarantine_path}{suffix}")

    def _open_without_writing(self) -> sqlite3.Connection:
        """Connect without SQLite's locks and shared memory, which need a writable disk."""
        if self.path.exists():
            options = "vfs=unix-none" if Path(f"{self.path}-wal").exists() else "immutable=1"
            connection = _connect_read_only(self.path, options, "EXCLUSIVE")
            if _read_version(connection):
                return connection
            connection.close()
        connection = sqlite3.connect(":memory:")
        connection.executescript(_SCHEMA)
        return connection

    def _open_for_writing(self) -> None:
        # Close first: closing any descriptor of a file drops all of this process's locks on it.
        self._connection.close()
        os.close(os.open(self.path, os.O_CREAT | os.O_RDWR, 0o600))  # the file holds log lines
        self._connection = self.incidents.connection = sqlite3.connect(self.path)
        self._connection.executescript(_SETTINGS)
        if not _read_version(self._connection):
            self._connection.executescript(_SCHEMA)


def open_read_only(path: Path) -> sqlite3.Connection:
    """Return a read-only connection, which is safe to use while a daemon is running."""
    return _shadow_old_incidents(_connect_read_only(path))


def read_state(directory: Path) -> State:
    """Return the state that the last transaction left in `directory`."""
    with contextlib.closing(_connect_read_only(directory / FILE_NAME)) as connection:
        return State(_read_rows(connection, "", _plan_migration(connection)))


def create_backup(directory: Path, target: Path) -> None:
    """Copy one transaction's state to `target`, which appears only when complete and verified."""
    path = directory / FILE_NAME
    partial_path = target.with_name(f"{target.name}.{os.getpid()}.partial")
    if not path.exists():
        raise InputError(f"no daemon has run on {directory} yet")
    if target.exists():
        raise InputError(f"{target} already exists, and a backup never overwrites a file")
    partial_path.touch(0o600, exist_ok=False)
    try:
        with (
            _detect_corruption(),
            contextlib.closing(_connect_read_only(path)) as original,
            contextlib.closing(sqlite3.connect(partial_path)) as copy,
        ):
            original.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")
            for _ in _verify_rows(copy):
                pass
        partial_path.rename(target)
    except CorruptDatabaseError as error:
        raise InputError(f"{path} is corrupt ({error}), so no backup was made") from None
    except sqlite3.Error as error:
        raise InputError(f"cannot copy {path} to {target}: {error}") from None
    finally:
        partial_path.unlink(missing_ok=True)


def _connect_read_only(
    path: Path, options: str = "", locking_mode: str = "NORMAL"
) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&{options}", uri=True)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(connection.close)
        connection.execute(f"PRAGMA locking_mode = {locking_mode}")
        if (version := _read_version(connection)) > FORMAT_VERSION:
            raise InputError(
                f"{path} was written by a newer isolarm (format {version}; this one reads up to "
                f"{FORMAT_VERSION}): upgrade, or choose another state_dir"
            )
        on_failure.pop_all()
    return connection


def _read_version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def _plan_migration(connection: sqlite3.Connection) -> Changes | None:
    is_current = _read_version(connection) == FORMAT_VERSION
    return None if is_current else migrate_rows(_read_rows(connection, "", None))


def _shadow_old_incidents(connection: sqlite3.Connection) -> sqlite3.Connection:
    """Give `connection` an in-memory `incidents` table in the current format, if it needs one."""
    if 0 < _read_version(connection) < FORMAT_VERSION:
        connection.execute("PRAGMA temp_store = MEMORY")
        with connection:
            migrate_incidents(connection, "temp")
    return connection


def _read_rows(
    connection: sqlite3.Connection, scope: str, migration: Changes | None
) -> Iterator[Row]:
    """Yield the rows under `scope`, as they will be once `migration` has been written."""
    query = "SELECT scope, key, value FROM state WHERE instr(scope, ?) = 1"
    rows = connection.execute(query, [scope])
    if migration:
        yield from (row for row in rows if row[:2] not in migration.values)
        yield from (row for row in migration.to_rows() if row[0].startswith(scope))
    else:
        yield from rows


def _verify_rows(connection: sqlite3.Connection) -> Iterator[tuple[int, str, str]]:
    """Yield each row's id, scope and key. SQLite verifies pages, and the checksum their values."""
    if (result := connection.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
        raise CorruptDatabaseError(f"PRAGMA quick_check failed: {result}")
    query = "SELECT id, CAST(scope AS TEXT), CAST(key AS TEXT), CAST(value AS BLOB), checksum"
    for row_id, scope, key, value, checksum in connection.execute(f"{query} FROM state"):
        if checksum != _compute_checksum(scope, key, value):
            raise CorruptDatabaseError(f"row {row_id} does not match its checksum")
        yield row_id, scope, key


def _compute_checksum(scope: str, key: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(f"{scope}{key}".encode()))


@contextlib.contextmanager
def _detect_corruption() -> Iterator[None]:
    """Translate the SQLite errors that indicate a corrupt file to CorruptDatabaseError."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        name = getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_")
        if name.startswith(_ENVIRONMENT_ERRORS):
            raise
        raise CorruptDatabaseError(str(error)) from None
