"""Keeps one cursor for each generation of each followed log, wherever rotation moves it.

A file is identified by both its inode and its content. When they disagree the content takes
precedence: the cursor moves to the copy, and the inode gets a new cursor.
"""

import copy
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import msgspec

from isolarm.toolkit.textio import path_to_text
from isolarm_plugins.sources.file import rotation
from isolarm_plugins.sources.file.cursor import Cursor, FileCheckpoint, SeekableReader
from isolarm_plugins.sources.file.headers import extract_header
from isolarm_plugins.sources.file.rotation import FileEntry, FileId, FileScan

MISSING_RETENTION_SECONDS = 3600.0
"""How long the cursor of a missing file is kept, in case its disk is mounted again."""
_MAX_MISSING_CURSORS = 8
_MIN_IDENTIFYING_BYTES = 256
"""A shorter common prefix, such as a banner, does not show that two inodes are one file."""


class FilePosition(msgspec.Struct, forbid_unknown_fields=True):
    """The stored position of a `file` source."""

    paths: list[str]
    """The `paths` option at the time, so that added and removed patterns can be detected."""
    origins: dict[str, list[FileCheckpoint]]


class CursorRegistry:
    def __init__(
        self, patterns: Sequence[Path], from_end: bool, encoding: str | None, position: FilePosition
    ) -> None:
        self._patterns, self._encoding = patterns, encoding
        self._pattern_texts = [str(pattern) for pattern in patterns]
        self.cursors = {
            origin: [Cursor(encoding, checkpoint) for checkpoint in checkpoints]
            for origin, checkpoints in position.origins.items()
        }
        """By origin, oldest first."""
        self.headers: dict[str, bytes] = {}
        """By origin, the header lines of tables whose existing rows were skipped."""
        self.ended: list[str] = []
        self.dropped: Counter[str] = Counter()
        self.errors: dict[str, str] = {}
        """By path."""
        self._deferred: dict[str, tuple[int, int] | None] = {}
        """The size and ctime of files without a cursor: empty, unreadable, or so far a copy."""
        self._checkpoints: dict[str, list[FileCheckpoint]] = {}
        self._files_to_skip: set[FileId] = set()
        self._older_archives: set[FileId] = set()
        self.scan = self._scan_files()
        if position.paths != self._pattern_texts:
            self._apply_pattern_change(position.paths, from_end)
        self._reconcile_cursors()

    def get_position(self) -> FilePosition:
        return FilePosition(self._pattern_texts, dict(self._checkpoints))

    def update_position(self, origin: str) -> None:
        """Snapshot the checkpoints of `origin`, since a yielded position must not change."""
        self._checkpoints[origin] = [copy.copy(c.checkpoint) for c in self.cursors[origin]]

    def is_outdated(self) -> bool:
        return self.scan.is_outdated() or any(
            signature is None or _get_signature(rotation.try_stat(path)) != signature
            for path, signature in self._deferred.items()
        )

    def refresh(self) -> None:
        self.scan = self._scan_files()
        self._reconcile_cursors()

    def record_error(self, path: str, error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            self.errors[path] = f"cannot read {path_to_text(path)}: {error.strerror}"

    def summarize_errors(self) -> str | None:
        if self.errors:
            suffix = f" (and {len(self.errors) - 1} more)" if len(self.errors) > 1 else ""
            return next(iter(self.errors.values())) + suffix
        return None if self.scan.files else f"no file matches {', '.join(self._pattern_texts)}"

    def _list_cursors(self) -> list[tuple[str, Cursor]]:
        return [(origin, cursor) for origin, cursors in self.cursors.items() for cursor in cursors]

    def _scan_files(self) -> FileScan:
        pairs = self._list_cursors()
        followed = {origin: origin for origin in self.cursors}
        followed |= {cursor.path: origin for origin, cursor in pairs}
        return FileScan(self._patterns, followed, {cursor.checkpoint.inode for _, cursor in pairs})

    def _apply_pattern_change(self, old_patterns: list[str], from_end: bool) -> None:
        """End the origins of removed patterns. With `from_end`, skip the files of added ones."""
        matches = [entry for entry in self.scan.files.values() if entry.patterns]
        if set(old_patterns) - set(self._pattern_texts):
            for origin in self.cursors.keys() - {entry.origin for entry in matches}:
                del self.cursors[origin]
                self.ended.append(origin)
            self.scan = self._scan_files()
        for entry in matches:
            if from_end and not any(str(pattern) in old_patterns for pattern in entry.patterns):
                self._files_to_skip.add(entry.file_id)

    def _reconcile_cursors(self) -> None:
        """Match the cursors to the files of the latest scan, and add cursors for new files."""
        self._deferred, self.errors = {}, {}
        pairs, unclaimed = self._list_cursors(), dict(self.scan.files)
        orphans = [(origin, c) for origin, c in pairs if not self._claim_file(c, unclaimed)]
        new_files: defaultdict[str, list[FileEntry]] = defaultdict(list)
        for entry in sorted(unclaimed.values(), key=lambda e: rotation.parse_generation(e.path)):
            is_duplicate = rotation.has_uncompressed_original(entry.path, self.scan.by_path)
            if entry.origin and not is_duplicate:
                new_files[entry.origin].append(entry)
        # Cursors with more content go first: they are the least likely to match by coincidence.
        orphans.sort(key=lambda o: (o[1].checkpoint.tail_crc is None, -o[1].checkpoint.offset))
        missing = [
            (origin, c) for origin, c in orphans if not self._find_content(c, new_files[origin])
        ]
        results = [self._search_archives(c, bool(new_files[origin])) for origin, c in missing]
        if any(results):
            self.refresh()  # the scan now includes the archive directories
            return
        for origin, entries in new_files.items():
            if entries:
                self._add_cursors(origin, entries)
        self._older_archives.clear()
        present_origins = {entry.origin for entry in self.scan.files.values()}
        for origin in list(self.cursors):
            self._expire_missing_cursors(origin, origin in present_origins)

    @contextmanager
    def _defer_on_error(self, entry: FileEntry) -> Iterator[None]:
        """Suppress an OSError from reading `entry`, and schedule a retry."""
        try:
            yield
        except OSError as error:
            if entry.patterns:
                self.record_error(entry.path, error)
            always_retry = entry.patterns or isinstance(error, FileNotFoundError)
            self._deferred[entry.path] = None if always_retry else _get_signature(entry.stat)

    def _claim_file(self, cursor: Cursor, unclaimed: dict[FileId, FileEntry]) -> bool:
        """Remove the cursor's inode from `unclaimed`. Return False if it is gone or overwritten."""
        entry = unclaimed.get((cursor.checkpoint.device, cursor.checkpoint.inode))
        if entry is None or cursor.is_overwritten:
            return False
        if not cursor.is_unchanged(entry.stat) or cursor.missing_since is not None:
            with self._defer_on_error(entry), _open_entry(entry) as reader:
                cursor.is_overwritten = not cursor.matches_content(reader)
            if cursor.is_overwritten:
                return False
        del unclaimed[entry.file_id]
        cursor.checkpoint.path, cursor.missing_since = os.fsencode(entry.path), None
        cursor.update_stat(entry.stat)
        return True

    def _find_content(self, cursor: Cursor, entries: list[FileEntry]) -> bool:
        """Attach `cursor` to the entry that has its content, and remove that from `entries`.

        Return whether the cursor can still be read.
        """
        # A file that was deleted or moved elsewhere is still read through its open descriptor.
        is_draining = cursor.reader is not None and not cursor.is_overwritten
        for entry in entries:
            if not _can_continue_in(cursor, entry) or (is_draining and entry.is_rotated):
                continue
            with self._defer_on_error(entry), _open_entry(entry) as reader:
                is_match = cursor.matches_content(reader)
                if is_match or (entry.is_rotated and cursor.matches_partial_copy(reader)):
                    cursor.attach(entry.path, reader)
                    entries.remove(entry)
                    return True
        if cursor.missing_since is None:
            cursor.missing_since = time.monotonic()
        if is_draining:
            cursor.poll()
        else:
            cursor.close()
            cursor.invalidate_stat()
            cursor.is_overwritten = False
        return is_draining

    def _search_archives(self, cursor: Cursor, is_replaced: bool) -> bool:
        """Search once for a live file's content in the directories that rotation may move it to."""
        is_live = rotation.get_live_path(cursor.path) == cursor.path
        if cursor.searched_archives or not cursor.checkpoint.head_size or not is_live:
            return False
        cursor.searched_archives = True
        for entries in rotation.iter_archived_sets(Path(cursor.path), self.scan.directories):
            while entries:
                entry = entries.pop()
                with suppress(OSError), _open_entry(entry) as reader:
                    if cursor.matches_content(reader):
                        cursor.attach(entry.path, reader)
                        self._older_archives.update(older.file_id for older in entries)
                        return True
        if is_replaced and cursor.mtime <= 0:
            self.dropped["files rotated out of reach while stopped"] += 1
        return False

    def _add_cursors(self, origin: str, entries: list[FileEntry]) -> None:
        """Create cursors for the new files in `entries`, which are sorted oldest first."""
        if origin not in self.cursors:
            self._files_to_skip.update(entry.file_id for entry in entries if not entry.patterns)
        self._files_to_skip.update({entry.file_id for entry in entries} & self._older_archives)
        cursors = self.cursors.setdefault(origin, [])
        index = len(cursors)
        for entry in reversed(entries):
            self._deferred[entry.path] = _get_signature(entry.stat)
            if not entry.stat.st_size:
                self._files_to_skip.discard(entry.file_id)
                continue
            with self._defer_on_error(entry), _open_entry(entry) as reader:
                if entry.is_rotated and any(_is_possible_copy(reader, c) for c in cursors):
                    continue
                cursor = Cursor(self._encoding)
                cursor.attach(entry.path, reader)
                if entry.file_id in self._files_to_skip:
                    self._files_to_skip.remove(entry.file_id)
                    head = cursor.skip_to_end(reader)
                    if entry.patterns and origin not in self.headers:
                        self.headers[origin] = extract_header(head)
                cursors.insert(index, cursor)
                if index and cursors[index - 1].pending_bytes:
                    cursors[index - 1].invalidate_stat()  # reopen it to flush its last line
                del self._deferred[entry.path]

    def _expire_missing_cursors(self, origin: str, has_files: bool) -> None:
        cursors, now = self.cursors[origin], time.monotonic()
        missing = [c for c in cursors if c.missing_since is not None and not c.reader]
        for index, cursor in enumerate(reversed(missing)):
            missing_seconds = now - (cursor.missing_since or now)
            if index >= _MAX_MISSING_CURSORS or missing_seconds > MISSING_RETENTION_SECONDS:
                cursors.remove(cursor)
        if cursors or has_files:
            self.update_position(origin)
        else:
            del self.cursors[origin]
            self._checkpoints.pop(origin, None)
            self.ended.append(origin)


def _get_signature(stat: os.stat_result | None) -> tuple[int, int] | None:
    return stat and (stat.st_size, stat.st_ctime_ns)


@contextmanager
def _open_entry(entry: FileEntry) -> Iterator[SeekableReader]:
    """Raise FileNotFoundError if the path has changed its inode since the scan."""
    with closing(SeekableReader(entry.path)) as reader:
        if reader.get_stat().st_ino != entry.stat.st_ino:
            raise FileNotFoundError(entry.path)
        yield reader


def _can_continue_in(cursor: Cursor, entry: FileEntry) -> bool:
    """Return whether matching checksums would show that `entry` continues the cursor's file."""
    checkpoint = cursor.checkpoint
    if not entry.stat.st_size or not checkpoint.head_size:
        return False
    if checkpoint.compressed_size is not None:
        return cursor.path.startswith(entry.path)
    # The device is not compared, because a reboot can change its number.
    is_same_inode = checkpoint.inode == entry.stat.st_ino
    return entry.is_rotated or is_same_inode or checkpoint.offset >= _MIN_IDENTIFYING_BYTES


def _is_possible_copy(reader: SeekableReader, cursor: Cursor) -> bool:
    """Return whether `reader` may be a copy of the file that `cursor` reads.

    If that file has just been truncated the result is True, and the next refresh decides.
    """
    if cursor.reader and not cursor.reader.is_compressed:
        return reader.is_prefix_of(cursor.reader) or not cursor.matches_content(cursor.reader)
    if cursor.missing_since is not None or cursor.checkpoint.compressed_size is not None:
        return False
    with closing(SeekableReader(cursor.path)) as original:
        return reader.is_prefix_of(original) or not cursor.matches_content(original)
