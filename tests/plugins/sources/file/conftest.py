import pytest

from isolarm_plugins.sources.file import File, follower
from support.sync_source import SyncSourceHarness


@pytest.fixture
def follow_files(tmp_path, monkeypatch):
    """Return a function that starts a fast-polling `file` source on patterns in `tmp_path`."""
    for name in ("_BUSY_POLL_SECONDS", "_IDLE_POLL_SECONDS", "_DEBOUNCE_SECONDS"):
        monkeypatch.setattr(follower, name, 0.001)
    monkeypatch.setattr(follower, "_MAX_SCAN_FRACTION", 1e9)
    harnesses = []

    def start_harness(*patterns, **options):
        paths = [tmp_path / pattern for pattern in patterns or ["app.log"]]
        harnesses.append(SyncSourceHarness(File(File.Options(paths=paths, **options))))
        return harnesses[-1]

    yield start_harness
    for harness in harnesses:
        harness.stop()


@pytest.fixture
def log(tmp_path):
    return tmp_path / "app.log"
