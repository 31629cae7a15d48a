"""Detects a worker's crash, by a locked file that only a clean shutdown removes.

Several workers may share a directory. The kernel releases a lock when its process ends, so a
marker that can be locked belongs to a worker that crashed.
"""

import contextlib
import fcntl
import os
import secrets
import socket
import time
from datetime import tzinfo
from pathlib import Path

from isolarm.daemon.crash_notice import NOTICE_SECONDS, describe_crash


class RunMarker:
    """A directory that cannot be written disables the detection, and does not stop the worker."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / f"worker-{secrets.token_hex(4)}.running"
        self._started_at = time.monotonic()
        self._crashed_at = max(_remove_stale_markers(directory), default=None)
        self._descriptor: int | None = None
        with contextlib.suppress(OSError):
            directory.mkdir(0o700, parents=True, exist_ok=True)
            unlocked_path = self._path.with_suffix(".new")
            self._descriptor = os.open(unlocked_path, os.O_CREAT | os.O_WRONLY, 0o600)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            unlocked_path.rename(self._path)

    def record_alive(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._path)

    def get_problem(self, zone: tzinfo) -> str | None:
        if self._crashed_at is None or time.monotonic() - self._started_at >= NOTICE_SECONDS:
            return None
        return describe_crash(f"a worker on {socket.gethostname()}", self._crashed_at, zone)

    def record_shutdown(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
        if self._descriptor is not None:
            os.close(self._descriptor)


def _remove_stale_markers(directory: Path) -> list[float]:
    """Return the modification time of each marker that was removed."""
    times = []
    for path in directory.glob("worker-*.running"):
        with contextlib.suppress(OSError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
            times.append(os.fstat(file.fileno()).st_mtime)
    return times
