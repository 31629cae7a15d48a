"""Load generators: weeks of label churn, and more input than the daemon can process."""

import itertools
import json
import random
import signal
import socket
import time
import urllib.request
from datetime import datetime
from typing import NamedTuple

import psutil

from support.daemon import Daemon, find_free_port, repeat_in_background
from support.engine import START, format_timestamp

DAY = 86400


class ResourceUsage(NamedTuple):
    day: int
    streams: int
    memory: int
    descriptors: int
    disk: int
    """The size of the database in bytes, including the pages in its write-ahead log."""
    rows: int


def run_label_churn(directory, days, days_per_round, pods, step):
    """Yield the resource usage after each round.

    Each day has new pods. Each round has a new connection for metrics and a new log file.
    """
    port, rng = find_free_port(), random.Random(0)
    sources = {
        "metrics": {"type": "socket", "format": "graphite", "listen": f"tcp://127.0.0.1:{port}"},
        "logs": {"type": "file", "paths": ["*.log"], "by": "pod"},
    }
    config = {"sources": {name: source | {"step": step} for name, source in sources.items()}}
    with Daemon(directory, config, windows=False) as daemon:
        process = psutil.Process(daemon.start().process.pid)
        for day in range(0, days, days_per_round):
            times = range(START + day * DAY, START + (day + days_per_round) * DAY, step)
            events = [
                (second, f"p{second // DAY}-{pod}") for second in times for pod in range(pods)
            ]
            with socket.create_connection(("127.0.0.1", port)) as sender:
                for (second, pod), name in itertools.product(events, ("cpu", "memory", "requests")):
                    sender.sendall(f"{name};pod={pod} {rng.gauss(50, 5):.2f} {second}\n".encode())
            log = directory / f"day-{day}.log"
            log.write_text(
                "".join(
                    f"time={format_timestamp(start)} level=info pod={pod}"
                    f" msg=served ms={rng.randint(9, 30)}\n"
                    for start, pod in events
                )
            )
            daemon.wait_for(
                lambda end=times[-2]: min(map(daemon.read_closed_until, sources)) >= end
            )
            log.unlink()
            status = _read_current_status(daemon)
            assert not any(source["dropped"] for source in status["sources"]), status["sources"]
            size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ((disk, rows),) = daemon.query(f"SELECT ({size}), count(*) FROM state")
            streams = sum(source["streams"] for source in status["sources"])
            memory = process.memory_info().rss
            yield ResourceUsage(
                day + days_per_round, streams, memory, process.num_fds(), disk, rows
            )


def _read_current_status(daemon):
    """Skip the cached status, which the daemon returns while its engine is busy."""
    requested_at = time.time()

    def read_if_current():
        status = json.loads(daemon.run_cli("status", "--json").stdout)
        return datetime.fromisoformat(status["as_of"]).timestamp() >= requested_at and status

    return daemon.wait_for(read_if_current, "a current status")


class TableLoadGenerator:
    """A table of 2,000 series, with rows for each tenth of a second on the wall clock."""

    STEP, HOSTS, METRICS = 0.1, 20, 100
    HEADER = f"time,host,{','.join(f'm{n}' for n in range(METRICS))}\n".encode()
    SETTINGS = {"format": "csv", "by": "host", "step": STEP}

    def __init__(self, write):
        self._write = write
        self._next_window = int(time.time() / self.STEP)
        self._random = random.Random(0)
        self.rows = 0
        write(self.HEADER)

    def write_due_rows(self):
        """Write the rows that are due, up to a second's worth."""
        due = range(self._next_window, min(self._next_window + 10, int(time.time() / self.STEP)))
        for timestamp in ((window + 0.5) * self.STEP for window in due):
            cells = ",".join(map(str, self._random.choices(range(90, 111), k=self.METRICS)))
            rows = (f"{timestamp:.2f},h{host},{cells}\n" for host in range(self.HOSTS))
            self._write("".join(rows).encode())
            self._next_window, self.rows = self._next_window + 1, self.rows + self.HOSTS


def scrape_metric(address, name):
    """Return the values of the daemon's metric `name`, by the text of their labels."""
    with urllib.request.urlopen(f"http://{address}/metrics") as page:
        lines = [line.rsplit(" ", 1) for line in page.read().decode().splitlines()]
    return {key[len(name) :]: float(value) for key, value in lines if key.startswith(name + "{")}


def throttle_daemon(daemon, fraction):
    """Let `daemon` run for `fraction` of the time, with pauses too short to count as downtime."""

    def suspend_daemon():
        daemon.process.send_signal(signal.SIGSTOP)
        time.sleep(0.2 * (1 - fraction))
        daemon.process.send_signal(signal.SIGCONT)

    return repeat_in_background(suspend_daemon, 0.2 * fraction)
