"""Measures the cost of an empty kernel cache, for a daemon and for a first replay."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from _markdown import print_header, print_row

SOURCES = {
    "host metrics": {"host": {"type": "host"}},
    "host metrics and a log of any format": {
        "host": {"type": "host"},
        "app": {"type": "file", "paths": "app.log"},
    },
}


def start_command(directory: Path, *arguments: str) -> subprocess.Popen[bytes]:
    environment = os.environ | {"NUMBA_CACHE_DIR": str(directory / "cache")}
    with (directory / "output").open("w") as output:
        command = [sys.executable, "-m", "isolarm", *arguments]
        return subprocess.Popen(
            command, cwd=directory, env=environment, stdout=output, stderr=output
        )


def run_daemon(directory: Path, sources: dict) -> str:
    """Run until the daemon is ready, and return the page's slowest response time meanwhile."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = {"web": {"listen": port}, "sources": sources}
    (directory / "isolarm.yaml").write_text(json.dumps(config))
    (directory / "app.log").touch()
    process, slowest = start_command(directory, "run", "-c", "isolarm.yaml"), 0.0
    try:
        while '"ready"' not in (output := (directory / "output").read_text()):
            assert process.poll() is None, output
            if "compiling kernels" in output:
                token = (directory / "state/token").read_text().strip()
                headers = {"Authorization": f"Bearer {token}"}
                request = urllib.request.Request(f"http://127.0.0.1:{port}/", headers=headers)
                started_at = time.monotonic()
                urllib.request.urlopen(request).read()
                slowest = max(slowest, time.monotonic() - started_at)
            time.sleep(0.5)
    finally:
        process.terminate()
        process.wait()
    return f"{slowest:.2f} s" if slowest else ""


def run_replay(directory: Path, name: str) -> str:
    (directory / "app.log").write_text(
        "".join(f"2026-01-01T{row // 60:02}:{row % 60:02}:00Z INFO served\n" for row in range(600))
    )
    (directory / "load.csv").write_text(
        "time,load\n" + "".join(f"{1767225600 + 60 * row},{row % 7}\n" for row in range(600))
    )
    assert start_command(directory, "replay", name).wait() == 0
    return ""


def main() -> None:
    cases = [(f"`run`: {title}", run_daemon, sources) for title, sources in SOURCES.items()]
    cases += [(f"`replay {name}`", run_replay, name) for name in ("app.log", "load.csv")]
    print_header("Command", "CPU, empty cache", "CPU, full cache", "Slowest page while compiling")
    for title, run_case, argument in cases:
        seconds, responses = [], []
        with tempfile.TemporaryDirectory() as directory:
            for _ in range(2):
                before = sum(os.times()[2:4])
                responses.append(run_case(Path(directory), argument))
                seconds.append(f"{sum(os.times()[2:4]) - before:.1f} s")
        print_row(title, *seconds, responses[0])


if __name__ == "__main__":
    main()
