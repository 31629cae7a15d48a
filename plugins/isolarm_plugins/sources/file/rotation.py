"""Expands path patterns, and groups the matching files into the generations of rotated logs."""

import functools
import glob
import os
import re
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from stat import S_ISLNK, S_ISREG
from typing import NamedTuple

from isolarm.toolkit.textio import path_to_text

_COMPRESSION_SUFFIX = re.compile(r"\.(?:gz|bz2|xz|zst|lz4)$", re.IGNORECASE)
_NUMBER_SUFFIX = re.compile(r"(?<=.)\.(?:(\d{1,3})|old|bak|prev)$")
_DATE_SUFFIX = re.compile(
    r"[-._]?(?<!\d)(20\d\d[-_.]?[01]\d[-_.]?[0-3]\d(?:[-_.:T]?\d)*|1\d{9})(?=(?:\.[A-Za-z]+)?$)"
)
_EXTENSION = re.compile(r"\.[A-Za-z]+$")
_NO_DATE = "~"
"""Sorts after every date."""

FileId = tuple[int, int]
"""Device and inode."""


class Generation(NamedTuple):
    """The sort key of a file in a rotated set: the oldest is first, and the live file last."""

    date: str
    recency: int
    live_name: str


@functools.lru_cache(maxsize=8192)
def parse_generation(path: str) -> Generation:
    """Parse the rotation suffixes in the file name of `path`."""
    live_name, suffix_count = _COMPRESSION_SUFFIX.subn("", path.rpartition("/")[2])
    date, recency = _NO_DATE, -suffix_count
    if match := _NUMBER_SUFFIX.search(live_name):
        live_name, recency = live_name[: match.start()], -2 - int(match[1] or 1)
    if match := _DATE_SUFFIX.search(live_name):
        date = re.sub(r"\D", "", match[1])
        live_name = (live_name[: match.start()] or "DATE") + live_name[match.end() :]
    return Generation(date, recency, live_name)


def get_live_path(path: str) -> str:
    """Return `path` without its rotation suffixes."""
    directory, slash, _ = path.rpartition("/")
    return directory + slash + parse_generation(path).live_name


def has_uncompressed_original(path: str, paths: Container[str]) -> bool:
    """Return whether `paths` holds the original of `path`, which is then partial or a duplicate."""
    original = _COMPRESSION_SUFFIX.sub("", path)
    return original != path and original in paths


def get_origin(path: str, known_paths: Container[str]) -> str:
    """Return the live path of the rotated set that contains `path`.

    A name such as `node.1` is an origin of its own, unless `node` is in `known_paths`.
    """
    live_path, is_dated = get_live_path(path), parse_generation(path).date != _NO_DATE
    is_in_set = live_path in known_paths or _EXTENSION.search(live_path) or is_dated
    return path_to_text(live_path if is_in_set or not _NUMBER_SUFFIX.search(path) else path)


def split_pattern(pattern: Path) -> tuple[Path, str]:
    """Split `pattern` into its deepest existing directory, taken literally, and a relative glob."""
    if pattern.is_dir():
        return pattern, "*"
    root = next(parent for parent in pattern.parents if os.path.isdir(parent))  # noqa: PTH112
    relative_glob = str(pattern.relative_to(root))
    return root, glob.escape(relative_glob) if os.path.lexists(pattern) else relative_glob


def expand_glob(root: Path, relative_glob: str) -> list[str]:
    prefix = str(root).rstrip("/")
    matches = glob.iglob(relative_glob, root_dir=root, recursive=True)  # noqa: PTH207
    return sorted(f"{prefix}/{path}".rstrip("/") for path in matches)


@dataclass(slots=True)
class FileEntry:
    path: str
    """With symbolic links resolved."""
    stat: os.stat_result
    origin: str | None
    """None for a followed file that was found by its inode, under an unrelated name."""
    patterns: list[Path] = field(default_factory=list)
    """The patterns that match it. Empty for a rotated file that is only a sibling of a match."""

    @property
    def file_id(self) -> FileId:
        return self.stat.st_dev, self.stat.st_ino

    @property
    def is_rotated(self) -> bool:
        return get_live_path(self.path) != self.path


def iter_archived_sets(live_path: Path, scanned: Container[str]) -> Iterator[list[FileEntry]]:
    """Yield the generations of `live_path`, oldest first, in each possible logrotate `olddir`.

    A directory is skipped if it is in `scanned`, or has a live file of the same name.
    """
    parent, name = live_path.parent, live_path.name
    directories = expand_glob(parent, "*/") + expand_glob(parent.parent, "*/")
    for directory in directories + expand_glob(parent.parent, f"*/{glob.escape(parent.name)}/"):
        if directory in scanned or try_stat(f"{directory}/{name}"):
            continue
        paths = expand_glob(Path(directory), glob.escape(live_path.stem) + "*")
        yield [
            FileEntry(path, stat, None)
            for path in sorted(paths, key=parse_generation)
            if parse_generation(path).live_name == name
            if (stat := try_stat(path)) and S_ISREG(stat.st_mode)
        ]


class FileScan:
    """A snapshot of the files that match `patterns`, and of their rotated siblings."""

    def __init__(
        self, patterns: Iterable[Path], followed: Mapping[str, str], inodes: Collection[int]
    ) -> None:
        """`followed` maps the paths being read to their origins; `inodes` are those paths'."""
        self.files: dict[FileId, FileEntry] = {}
        self.by_path: dict[str, FileEntry] = {}
        self.directories: dict[str, int | None] = {}
        """The ctime of each directory in which a file could appear."""
        self._origins = {get_live_path(path): origin for path, origin in followed.items()}
        for pattern in patterns:
            self._add_matches(pattern)
        for directory in {path.rpartition("/")[0] or "/" for path in self._origins}:
            self._add_siblings(directory, inodes)

    def is_outdated(self) -> bool:
        return any(_get_ctime(path) != ctime for path, ctime in self.directories.items())

    def _add_matches(self, pattern: Path) -> None:
        root, relative_glob = split_pattern(pattern)
        parent_glob, slash, name = relative_glob.rpartition("/")
        directory_glob = f"{relative_glob if name == '**' else parent_glob}/"
        for directory in [str(root), *(expand_glob(root, directory_glob) if slash else [])]:
            self.directories.setdefault(directory, _get_ctime(directory))
        paths = expand_glob(root, relative_glob)
        known_paths = {*paths, *self._origins}
        for path in paths:
            if entry := self._add_file(path, get_origin(path, known_paths)):
                entry.patterns.append(pattern)
                self._origins.setdefault(get_live_path(entry.path), entry.origin or path)

    def _add_siblings(self, directory: str, inodes: Collection[int]) -> None:
        self.directories.setdefault(directory, _get_ctime(directory))
        with suppress(OSError), os.scandir(directory) as listing:
            for sibling in listing:
                if sibling.path not in self.by_path:
                    origin = self._origins.get(get_live_path(sibling.path))
                    if origin or sibling.inode() in inodes:
                        self._add_file(sibling.path, origin)

    def _add_file(self, path: str, origin: str | None) -> FileEntry | None:
        """Return the entry for `path`, or None unless it resolves to a regular file."""
        with suppress(OSError):
            stat = os.lstat(path)
            if S_ISLNK(stat.st_mode):
                path = os.path.realpath(path)
                stat = os.lstat(path)
            if S_ISREG(stat.st_mode):
                entry = FileEntry(path, stat, origin)
                self.by_path[path] = self.files.setdefault(entry.file_id, entry)
                return self.by_path[path]
        return None


def try_stat(path: str | bytes) -> os.stat_result | None:
    try:
        return os.stat(path)  # noqa: PTH116 (a Path would double the cost of polling an idle file)
    except OSError:
        return None


def _get_ctime(path: str) -> int | None:
    stat = try_stat(path)
    return stat and stat.st_ctime_ns
