"""The format 1 fixtures in tests/store/fixtures. The released version wrote them: never regenerate.

Each archive holds configs, state, the input that was read (`data`), further input (`appended`), and
what the released version made of that further input (`expected.json`). Configs name their input
through /proc/self/cwd, so that stored paths stay valid in any directory.

- daemon: file cursors (one in a gzip file), a journal cursor, listeners' positions, parser state
  including held lines, buffered and overlapping tables, templates, counters, three warm seasonal
  streams, feedback, open and resolved incidents, a silence, and outboxes with queued, refused and
  summarized alerts.
- cluster: the messages in the servers' streams and checkpoint bucket, and an agent's database.
  Windows wait in the agent's spool and in the stream; alerts in a partition's spool, in the stream
  and in an outbox; and a verdict and a silence in the notifier's spool.
"""

import json
import tarfile
from pathlib import Path

import yaml

from support.daemon import find_free_port

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "store/fixtures"


def extract_fixture(name, directory):
    """Extract the archive `name` into `directory`, and return its expected results."""
    with tarfile.open(FIXTURE_DIRECTORY / f"format1-{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return json.loads((directory / "expected.json").read_text())


def allocate_ports():
    """Return the environment variables that the daemon fixture's config refers to."""
    return {name: str(find_free_port()) for name in ("SOCKET_PORT", "STATSD_PORT", "OTLP_PORT")}


def read_config(directory):
    return yaml.safe_load((directory / "isolarm.yaml").read_text())


def append_input(directory):
    for path in (directory / "appended").rglob("*.*"):
        with (directory / "data" / path.relative_to(directory / "appended")).open("ab") as file:
            file.write(path.read_bytes())


def read_deliveries(directory, sinks):
    """Return by sink the id, source, event, severity and receipt of each alert that it got."""
    paths = {sink: directory / f"{sink}.jsonl" for sink in sinks}
    texts = {sink: path.read_text() if path.exists() else "" for sink, path in paths.items()}
    return {
        sink: [json.loads(line) for line in sorted(text.split("\n")[:-1])]
        for sink, text in texts.items()
    }
