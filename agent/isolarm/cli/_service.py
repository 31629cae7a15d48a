"""Setup shared by the commands that run as systemd services."""

import os
import shutil
from pathlib import Path


def configure_service() -> None:
    """Set up the kernel cache and stderr. Call it before anything can fail or import numba."""
    from isolarm.daemon.logging_setup import configure_stderr

    configure_stderr()
    if cache := os.environ.get("CACHE_DIRECTORY"):
        _configure_cache(Path(cache.partition(":")[0]))


def _configure_cache(root: Path) -> None:
    """Cache below `root` the kernels that a read-only installation lacks. Remove older caches."""
    from importlib.metadata import version

    directory = root / f"kernels-{version('isolarm')}"
    os.environ["XDG_CACHE_HOME"] = str(directory)  # numba's fallback
    for path in {*root.glob("kernels-*"), *root.glob("numba-*")} - {directory}:
        shutil.rmtree(path, ignore_errors=True)
