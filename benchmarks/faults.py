"""Long versions of the fault tests, run against the real daemon: kills, churn and overload."""

import argparse
import math
import random
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from _markdown import print_header, print_row
from support.daemon import Daemon, find_free_port, repeat_in_background
from support.kills import run_with_kills
from support.load import TableLoadGenerator, run_label_churn, scrape_metric, throttle_daemon

MIB = 2**20


def measure_kills(directory, arguments):
    baseline, killed = run_with_kills(directory, iter_with_progress(arguments.kills))
    yield "Source", "Kills", "Values in windows", "Differing", "Incidents", "Differing"
    for source, expected in baseline.items():
        actual, incidents = killed[source], expected["incidents"]
        distinct = set(actual["windows"])
        mismatch_count = (
            len(distinct ^ set(expected["windows"])) + len(actual["windows"]) - len(distinct)
        )
        ids = incidents.keys() | actual["incidents"].keys()
        changed_count = sum(incidents.get(id) != actual["incidents"].get(id) for id in ids)
        value_count = f"{len(expected['windows']):,}"
        yield source, arguments.kills, value_count, mismatch_count, len(incidents), changed_count


def iter_with_progress(total):
    for number in range(total):
        if number % 10 == 0:
            print(f"kill {number + 1} of {total}", file=sys.stderr, flush=True)
        yield number


def measure_loss(directory, arguments):
    """Measure the seconds of a steady StatsD load that each SIGKILL loses."""
    port, rng, rate = find_free_port(), random.Random(2), 100
    socket_types = {"udp": socket.SOCK_DGRAM, "tcp": socket.SOCK_STREAM}
    sources = {
        name: {"type": "statsd", "listen": f"{name}://127.0.0.1:{port}", "step": 0.5}
        for name in socket_types
    }
    sent_counts = []
    with Daemon(directory, {"sources": sources}) as daemon:
        for kill in range(max(arguments.kills // 5, 8)):
            daemon.start()
            with ExitStack() as stack:
                senders = [
                    stack.enter_context(socket.socket(type=kind)) for kind in socket_types.values()
                ]
                for sender in senders:
                    sender.connect(("127.0.0.1", port))
                    sender.send(b"warm:1|c\n")
                wait_until_caught_up(daemon, socket_types)
                start_time = time.monotonic()
                sent_counts.append(math.ceil(rng.uniform(2.5, 3.5) * rate))
                for line in range(sent_counts[-1]):
                    time.sleep(max(start_time + line / rate - time.monotonic(), 0))
                    for sender in senders:
                        sender.send(f"run{kill}:1|c\n".encode())
                daemon.kill()
        wait_until_caught_up(daemon.start(), socket_types)
    yield "Listener", "Kills", "Lost: least", "Median", "Most"
    rows = daemon.read_windows()
    for name in socket_types:
        lost = [count / rate for count in sent_counts]
        for row in rows:
            if row["stream"] == name and row["metric"] != "warm":
                lost[int(row["metric"].removeprefix("run"))] -= row["value"] / rate
        yield (
            name.upper(),
            len(lost),
            *(f"{statistic(lost):.2f} s" for statistic in (min, median, max)),
        )


def wait_until_caught_up(daemon, sources):
    now = time.time()
    daemon.wait_for(lambda: min(map(daemon.read_closed_until, sources)) >= now)


def measure_churn(directory, _):
    yield "Day", "Streams", "Memory", "Descriptors", "State file", "Saved values"
    for usage in run_label_churn(directory, days=30, days_per_round=3, pods=10, step=600):
        memory, disk = (f"{size / MIB:.1f} MiB" for size in (usage.memory, usage.disk))
        yield usage.day, usage.streams, memory, usage.descriptors, disk, f"{usage.rows:,}"


def measure_overload(directory, _):
    """Send 20,000 samples per second through both a file and TCP to a throttled daemon."""
    port, address, path = find_free_port(), f"127.0.0.1:{find_free_port()}", directory / "flood.csv"
    sources = {
        "file": {"type": "file", "paths": [path]} | TableLoadGenerator.SETTINGS,
        "tcp": {"type": "socket", "listen": f"tcp://127.0.0.1:{port}"}
        | TableLoadGenerator.SETTINGS,
    }
    config = {"sources": sources, "web": {"listen": address}}
    yield "After", "Daemon", "Lag shown: file", "TCP", "Dropped", "Memory"
    with ExitStack() as stack:
        daemon = stack.enter_context(Daemon(directory, config, windows=False)).start()
        table = stack.enter_context(path.open("ab", buffering=0))
        sender = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        for write in (table.write, sender.sendall):
            stack.enter_context(repeat_in_background(TableLoadGenerator(write).write_due_rows, 0.1))
        wait_until_caught_up(daemon, sources)
        start_time = time.monotonic()

        def scrape_values(name):
            return scrape_metric(address, f"isolarm_source_{name}").values()

        def measure_row(state, delay):
            time.sleep(delay)
            lags = [f"{lag:.0f} s" for lag in scrape_values("lag_seconds")]
            memory = f"{psutil.Process(daemon.process.pid).memory_info().rss / MIB:.0f} MiB"
            elapsed = f"{time.monotonic() - start_time:.0f} s"
            return elapsed, state, *lags, f"{sum(scrape_values('dropped_total')):.0f}", memory

        yield measure_row("running freely", delay=15)
        with throttle_daemon(daemon, 0.03):
            yield from (measure_row("stopped 97% of the time", delay=20) for _ in range(4))
        wait_until_caught_up(daemon, sources)
        yield measure_row("running freely again", delay=3)


BENCHMARKS = {
    "kills": measure_kills,
    "loss": measure_loss,
    "month": measure_churn,
    "overload": measure_overload,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=BENCHMARKS, action="append")
    parser.add_argument("--kills", type=int, default=20, help="200 take about 15 minutes")
    arguments = parser.parse_args()
    # Each benchmark mostly waits, so they run concurrently.
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(len(BENCHMARKS)) as pool:
        selected = arguments.only or BENCHMARKS
        tables = (BENCHMARKS[name](Path(directory, name), arguments) for name in selected)
        for names, *rows in pool.map(list, tables):
            print_header(*names)
            for row in rows:
                print_row(*row)


if __name__ == "__main__":
    main()
