"""Reads what is appended to files. Polling finds new data; file system events reduce the delay."""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import ObservedWatch

from isolarm.api import Batch, Lines
from isolarm.toolkit.textio import CHUNK_BYTES
from isolarm_plugins.sources.file.cursor import Cursor
from isolarm_plugins.sources.file.cursor_registry import CursorRegistry

MAX_OPEN_FILES = 128
MAX_WATCHED_DIRECTORIES = 16
IDLE_SECONDS = 30.0
"""After this long without data a file is closed, and a rotated file's last line is flushed."""
_BUSY_POLL_SECONDS = 0.2
_IDLE_POLL_SECONDS = 0.9
_STALE_POLL_SECONDS = 1.0
"""If the consumer delays the next poll by this long, any file may have unread data."""
_DEBOUNCE_SECONDS = 0.05
_SCAN_INTERVAL_SECONDS = 30.0
_MAX_SCAN_FRACTION = 0.1
"""The largest fraction of time spent rescanning directories that keep changing."""
_MIN_READ_BYTES = 4096
_MAX_READ_BYTES = 2 * CHUNK_BYTES
_MAX_ROUND_BYTES = 8 * CHUNK_BYTES


def allocate_read_sizes(backlog: Mapping[str, int]) -> dict[str, int]:
    """Return each origin's bytes for one round, in proportion, so that all finish together."""
    sizes = backlog.values()
    fraction = min(_MAX_READ_BYTES / max(sizes), _MAX_ROUND_BYTES / sum(sizes))
    return {name: max(round(size * fraction), _MIN_READ_BYTES) for name, size in backlog.items()}


def create_lines(origin: str, data: bytes, mtime: float | None) -> Lines:
    return Lines(data, origin, (("path", origin),), mtime)


class _FileEventHandler(events.FileSystemEventHandler):
    """Sets `changed` when a file is created, deleted or renamed.

    Writes are left to polling: an event for each would cost more than reading a busy log does.
    """

    def __init__(self) -> None:
        self.changed = threading.Event()
        self.observer = Observer()
        self._watches: dict[str, ObservedWatch | None] = {}
        self.observer.start()

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        self.changed.set()

    def watch(self, directories: Iterable[str]) -> None:
        selected = sorted(directories, key=len)[:MAX_WATCHED_DIRECTORIES]
        for path in self._watches.keys() - selected:
            if watch := self._watches.pop(path):
                self.observer.unschedule(watch)
        event_types = [events.FileCreatedEvent, events.FileMovedEvent, events.FileDeletedEvent]
        for path in selected - self._watches.keys():
            self._watches[path] = None
            with suppress(OSError):  # the inotify watch limit has been reached
                self._watches[path] = self.observer.schedule(self, path, event_filter=event_types)


class Follower:
    def __init__(self, registry: CursorRegistry) -> None:
        self._registry = registry
        self._backlog: dict[str, int] = {}
        """The unread bytes of each origin that has any."""
        self._open_cursors: dict[Cursor, str] = {}
        """The cursors that hold a descriptor, with their origins; least recently read first."""
        self._position_changed = True
        self._needs_scan = self._has_event = False
        self._last_poll_time = self._last_scan_time = time.monotonic()
        self._scan_cpu_seconds = 0.0
        self._backlog_time = time.monotonic()
        """When `_backlog` was last compared with the files."""

    def iter_batches(self) -> Iterator[Batch]:
        handler = _FileEventHandler()
        try:
            self._update_backlog(self._registry.cursors)
            while True:
                yield from self._emit_headers()
                if self._backlog:
                    yield from self._read_round()
                else:
                    yield self._create_batch()
                if not self._backlog and not self._needs_scan:
                    handler.watch(self._registry.scan.directories)
                    timeout = _BUSY_POLL_SECONDS if self._open_cursors else _IDLE_POLL_SECONDS
                    if handler.changed.wait(timeout):
                        time.sleep(_DEBOUNCE_SECONDS)  # one rotation causes several events
                        handler.changed.clear()
                        self._has_event = True
                self._poll()
                self._backlog_time = time.monotonic()
                yield from self._close_idle_cursors()
        finally:
            handler.observer.stop()
            for cursor in self._open_cursors:
                cursor.close()

    def _emit_headers(self) -> Iterator[Batch]:
        """Yield table headers without a position, so that none is committed ahead of them."""
        headers, self._registry.headers = self._registry.headers, {}
        for origin, data in headers.items():
            if data:
                yield Batch(create_lines(origin, data, None), backlog=(origin, *self._backlog))

    def _read_round(self) -> Iterator[Batch]:
        for origin, size in allocate_read_sizes(self._backlog).items():
            cursor = next(c for c in self._registry.cursors[origin] if c.remaining_bytes)
            data = self._read_cursor(origin, cursor, size)
            self._update_backlog([origin])
            if cursor.is_overwritten:
                self._refresh_registry()
                return
            if data or cursor.remaining_bytes:
                yield self._create_batch(create_lines(origin, data, cursor.mtime))
        if not self._backlog:
            yield self._create_batch()

    def _read_cursor(self, origin: str, cursor: Cursor, size: int) -> bytes:
        registry = self._registry
        if size >= cursor.remaining_bytes:
            size += 1  # so that a short read signals the end of the file
        try:
            data = cursor.read(size, registry.dropped)
        except OSError as error:
            registry.record_error(cursor.path, error)
            cursor.invalidate_stat()
            self._needs_scan |= isinstance(error, FileNotFoundError)
            return b""
        registry.errors.pop(cursor.path, None)
        registry.update_position(origin)
        self._position_changed = True
        self._open_cursors.pop(cursor, None)
        self._open_cursors[cursor] = origin
        if len(self._open_cursors) > MAX_OPEN_FILES:
            self._close_cursor(min(self._open_cursors, key=_get_eviction_key))
        return data

    def _close_cursor(self, cursor: Cursor) -> None:
        cursor.close()
        del self._open_cursors[cursor]
        self._needs_scan |= cursor.missing_since is not None

    def _close_idle_cursors(self) -> Iterator[Batch]:
        """Close the idle files, and yield the incomplete last line of each superseded one."""
        idle_cutoff = time.monotonic() - IDLE_SECONDS
        for cursor, origin in list(self._open_cursors.items()):
            cursors = self._registry.cursors.get(origin, [])
            is_superseded = cursor.missing_since is not None or cursors[-1:] != [cursor]
            is_finished = is_superseded and cursor.mtime < time.time() - IDLE_SECONDS
            needs_flush = is_finished and cursor.pending_bytes and cursor.reader
            if cursor.remaining_bytes or not (cursor.last_read_time < idle_cutoff or needs_flush):
                continue
            if is_superseded and cursor.reader and (line := cursor.flush_line()):
                self._registry.update_position(origin)
                self._position_changed = True
                yield self._create_batch(create_lines(origin, line, cursor.mtime))
            self._close_cursor(cursor)

    def _poll(self) -> None:
        """Poll the open files on every call, and all files every `_IDLE_POLL_SECONDS`."""
        registry, now = self._registry, time.monotonic()
        origins: Iterable[str] = set(self._open_cursors.values()) & registry.cursors.keys()
        if now - self._last_poll_time >= _IDLE_POLL_SECONDS:
            self._last_poll_time, origins = now, registry.cursors
        changed_origins = []
        for origin in origins:
            for cursor in registry.cursors[origin]:
                if cursor.checkpoint.compressed_size is None and not cursor.poll():
                    self._needs_scan = True
                if cursor.remaining_bytes:
                    changed_origins.append(origin)
        self._update_backlog(changed_origins)
        elapsed = now - self._last_scan_time
        is_within_budget = self._scan_cpu_seconds < elapsed * _MAX_SCAN_FRACTION
        is_due = self._needs_scan or elapsed > _SCAN_INTERVAL_SECONDS
        if is_due or (is_within_budget and (self._has_event or registry.is_outdated())):
            self._refresh_registry()

    def _refresh_registry(self) -> None:
        cpu_start, old_position = time.thread_time(), self._registry.get_position()
        self._registry.refresh()
        self._position_changed |= self._registry.get_position() != old_position
        self._needs_scan, self._has_event, self._backlog = False, False, {}
        self._update_backlog(self._registry.cursors)
        self._last_scan_time = time.monotonic()
        self._scan_cpu_seconds = time.thread_time() - cpu_start

    def _update_backlog(self, origins: Iterable[str]) -> None:
        for origin in origins:
            if size := sum(cursor.remaining_bytes for cursor in self._registry.cursors[origin]):
                self._backlog[origin] = size
            else:
                self._backlog.pop(origin, None)

    def _create_batch(self, lines: Lines | None = None) -> Batch:
        registry = self._registry
        position = registry.get_position() if self._position_changed else None
        ended, dropped, error = tuple(registry.ended), registry.dropped, registry.summarize_errors()
        self._position_changed, registry.ended, registry.dropped = False, [], Counter()
        is_stale = time.monotonic() - self._backlog_time > _STALE_POLL_SECONDS
        backlog = frozenset(registry.cursors if is_stale else self._backlog)
        return Batch(lines or (), position, backlog, ended, dropped, error)


def _get_eviction_key(cursor: Cursor) -> tuple[bool, float]:
    """Sort last a deleted file, which cannot be reopened, and a compressed one, which rewinds."""
    is_costly = cursor.missing_since is not None or cursor.checkpoint.compressed_size is not None
    return is_costly and cursor.reader is not None, cursor.last_read_time
