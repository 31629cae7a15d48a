"""Measures the latency of the page and `status` with 10,000 series and a full incident table."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from datetime import timedelta
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from _markdown import print_header, print_row
from isolarm.control import SOCKET_NAME
from isolarm.delivery.test_alert import create_test_alert
from isolarm.engine.events import resolve_alert
from isolarm.state.scopes import Changes
from isolarm.store.database import Database
from isolarm.store.incidents import MAX_INCIDENTS, Incident

COMMAND = [sys.executable, "-m", "isolarm"]
STEP = 60
PERIOD, PERIODS = 10, 3
PATHS = [
    "/",
    "/streams",
    "/streams?q=host-99",
    "/incidents",
    "/incidents?q=host-99",
    "/incidents/000000000007",
    "/metrics",
]


def record_incidents(directory, count):
    now = time.time()
    sample = create_test_alert(now)
    sample = replace(sample, charts=sample.charts * 3)
    with contextlib.closing(Database(directory / "state")) as database:
        for number in range(count):
            started = sample.started_at - timedelta(minutes=number)
            labels = {"host": f"host-{number % 1000}"}
            alert = replace(sample, id=f"{number:012x}", started_at=started, labels=labels)
            database.incidents.put(Incident(resolve_alert(alert, "back to normal", now), True), now)
        database.commit(Changes([], {}))


class Fleet:
    """A table that grows by one window of every stream at a time."""

    def __init__(self, path, streams, metrics):
        self.path, self.shape = path, (streams, metrics)
        self.rng = np.random.default_rng(0)
        self.time = (time.time() // STEP - 5000) * STEP
        path.write_text(f"time,host,{','.join(f'metric_{n}' for n in range(metrics))}\n")

    def grow(self):
        self.time += STEP
        values = self.rng.normal(100, 5, self.shape).round(1).tolist()
        with self.path.open("a") as table:
            for host, row in enumerate(values):
                table.write(f"{self.time:.0f},host-{host},{','.join(map(str, row))}\n")


def measure_actions(actions, fleet):
    """Time `actions` in random order, while each stream gets a window every `PERIOD` seconds."""
    seconds = {name: [] for name in actions}
    rng = np.random.default_rng(0)
    for _ in range(PERIODS):
        fleet.grow()
        end = time.monotonic() + PERIOD
        while time.monotonic() < end:
            for name in rng.permutation(list(actions)).tolist():
                start = time.perf_counter()
                actions[name]()
                seconds[name].append(time.perf_counter() - start)
                time.sleep(0.03)
    return seconds


def measure_latencies(directory, streams, metrics, windows, incidents):
    record_incidents(directory, incidents)
    fleet = Fleet(directory / "fleet.csv", streams, metrics)
    for _ in range(windows):
        fleet.grow()
    source = {"type": "file", "paths": "fleet.csv", "by": ["host"], "step": STEP}
    config = {"web": {"listen": 0}, "sources": {"fleet": source}}
    (directory / "isolarm.yaml").write_text(json.dumps(config))

    def run_cli(*arguments):
        options = {"cwd": directory, "capture_output": True, "text": True, "check": True}
        return subprocess.run([*COMMAND, *arguments], **options).stdout.strip()

    def is_caught_up():
        if not (directory / "state" / SOCKET_NAME).exists():
            return False
        state = json.loads(run_cli("status", "--json"))["sources"][0]
        return state["series"] == streams * metrics and state["state"] != "catching up"

    daemon = subprocess.Popen([*COMMAND, "run"], cwd=directory)
    try:
        while not is_caught_up():
            assert daemon.poll() is None, "the daemon has exited"
            time.sleep(2)
        url = run_cli("link").partition("/#")[0]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.addheaders = [("Authorization", f"Bearer {run_cli('link', '--token')}")]
        actions = {
            f"isolarm {argument}": lambda argument=argument: run_cli(argument)
            for argument in ("--help", "status")
        }
        actions |= {path: lambda path=path: opener.open(url + path).read() for path in PATHS}
        for action in actions.values():
            action()
        return measure_actions(actions, fleet)
    finally:
        daemon.kill()
        daemon.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the size")
    scale = 10 if parser.parse_args().quick else 1
    columns = {}
    for streams, metrics, windows in [(1000 // scale, 10, 130), (10_000 // scale, 1, 10)]:
        with tempfile.TemporaryDirectory() as directory:
            times = measure_latencies(
                Path(directory), streams, metrics, windows, MAX_INCIDENTS // scale
            )
        columns[f"{streams:,} streams of {metrics}"] = times
    print_header("Median / slowest, ms", *columns)
    for name in times:
        runs = (1000 * np.array(column[name]) for column in columns.values())
        print_row(f"`{name}`", *(f"{np.median(ms):,.0f} / {ms.max():,.0f}" for ms in runs))


if __name__ == "__main__":
    main()
