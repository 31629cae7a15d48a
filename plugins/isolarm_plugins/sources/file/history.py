"""Reads files once, from start to end, for `isolarm replay`."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from isolarm.api import Batch, InputError
from isolarm.toolkit.textio import CHUNK_BYTES, TextFile
from isolarm_plugins.sources.file import rotation
from isolarm_plugins.sources.file.follower import allocate_read_sizes, create_lines


def read_history(patterns: Sequence[Path], encoding: str | None) -> Iterator[Batch]:
    """Yield the lines of the files that match `patterns`.

    InputError is raised at once for a file that cannot be opened, and at the end for a corrupt one.
    """
    queues = _open_rotated_sets(patterns, encoding)
    files = [file for queue in queues.values() for file in queue]
    backlog = {origin: _estimate_backlog(queue) for origin, queue in queues.items()}
    total_bytes = sum(backlog.values()) if all(file.remaining_bytes for file in files) else None
    has_data = False
    while backlog:
        for origin, size in allocate_read_sizes(backlog).items():
            file = queues[origin][0]
            data = file.read(size + 1 if size >= backlog[origin] else size)
            has_data = has_data or bool(data.strip())
            if file.ended:
                queues[origin].popleft()
            backlog[origin] = _estimate_backlog(queues[origin])
            if not queues[origin]:
                del backlog[origin]
            yield Batch(
                create_lines(origin, data, file.mtime),
                backlog=frozenset(backlog),
                ended=() if origin in backlog else (origin,),
                dropped=file.splitter.pop_dropped(),
                progress=total_bytes and max(1 - sum(backlog.values()) / total_bytes, 0.0),
            )
    if errors := [file.error for file in files if file.error]:
        raise InputError("; ".join(errors))
    if not has_data:
        raise InputError(f"{files[0].name} is empty" if len(files) == 1 else "the files are empty")


def _estimate_backlog(files: deque[TextFile]) -> int:
    """Return the unread bytes of `files`. A pipe, whose size is unknown, counts as one chunk."""
    return sum(file.remaining_bytes or CHUNK_BYTES for file in files)


def _open_rotated_sets(
    patterns: Sequence[Path], encoding: str | None
) -> dict[str, deque[TextFile]]:
    """Return the files by origin, oldest first. A file that matches twice is included once."""
    paths_by_id: dict[object, str] = {}
    for pattern in patterns:
        matches = rotation.expand_glob(*rotation.split_pattern(pattern))
        matches = [path for path in matches if not Path(path).is_dir()]
        if not matches and (pattern.is_dir() or "*" in str(pattern)):
            raise InputError(f"no file matches {pattern}")
        for path in matches or [str(pattern)]:
            stat = rotation.try_stat(path)
            paths_by_id.setdefault((stat.st_dev, stat.st_ino) if stat else path, path)
    all_paths = set(paths_by_id.values())
    paths = sorted(p for p in all_paths if not rotation.has_uncompressed_original(p, all_paths))
    set_sizes = Counter(map(rotation.get_live_path, paths))
    origins = {rotation.get_origin(path, ()) for path in paths}
    queues: defaultdict[str, deque[TextFile]] = defaultdict(deque)
    for path in sorted(paths, key=rotation.parse_generation):
        file, is_in_set = TextFile(path, encoding), set_sizes[rotation.get_live_path(path)] > 1
        queues[rotation.get_origin(path, origins) if is_in_set else file.name].append(file)
    return dict(sorted(queues.items()))
