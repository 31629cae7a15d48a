"""Kills a daemon repeatedly, while a reference daemon reads the same growing input."""

import json
import random
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from support.daemon import Daemon, repeat_in_background
from support.engine import START, format_timestamp
from support.journal import Journal

STEP, NORMAL_TAIL_WINDOWS = 30, 80
WINDOWS_PER_ROUND = 25


def is_anomalous(window):
    return window % 150 in (130, 131, 132)


class GrowingInputs:
    """A table, a rotating log and a journal, which grow together with timestamps in the past."""

    def __init__(self, directory):
        (directory / "journal").mkdir(parents=True)
        self._table, self._log = directory / "hosts.csv", directory / "app.log"
        self._table.write_text("time,host,latency_ms,load\n")
        self._journal = Journal(directory / "journal", START)
        self._random = random.Random(0)
        self.window_count = 0
        self.sources = {
            "table": {"type": "file", "paths": [self._table], "by": "host"},
            "log": {"type": "file", "paths": [f"{self._log}*"], "step": STEP},
            "journal": {"type": "journald", "directory": directory / "journal", "step": STEP},
        }

    def append_windows(self, count=WINDOWS_PER_ROUND, normal_only=False):
        rng, rows, lines, messages = self._random, [], [], []
        for window in range(self.window_count, self.window_count + count):
            factor, start = (
                9 if is_anomalous(window) and not normal_only else 1,
                START + window * STEP,
            )
            for host in "abcde":
                latency = rng.gauss(110, 8) * (factor if host == "abcde"[window // 150 % 5] else 1)
                rows.append(
                    f"{format_timestamp(start)},{host},{latency:.2f},{rng.gauss(4, 1):.2f}\n"
                )
            for second in range(STEP):
                text = f"ERROR job {window} failed" if factor > 1 else f"INFO job {window} done"
                messages.append(f"{text} in {rng.randint(80, 140) * factor} ms")
                lines.append(f"{format_timestamp(start + second)} {messages[-1]}\n")
        if self.window_count and self.window_count % 250 == 0:
            self._log.rename(f"{self._log}-{START + self.window_count * STEP}")
        for path, new_lines in ((self._table, rows), (self._log, lines)):
            with path.open("a") as file:
                file.writelines(new_lines)
        self._journal.add(*messages)
        self.window_count += count


class MockPrometheus(ThreadingHTTPServer):
    """A mock that answers range queries about one series, which started 400 seconds ago."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _QueryHandler)
        self.started_at, self.timeout = int(time.time()) - 400, 0.05
        url = f"http://127.0.0.1:{self.server_port}"
        self.source = {"type": "prometheus", "url": url, "queries": {"up": "up"}}
        self.source |= {"step": 1, "backfill": "1h"}

    def handle_error(self, *_):
        """Ignore errors: clients are killed during requests."""


class _QueryHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        query, started_at = dict(parse_qsl(urlsplit(self.path).query)), self.server.started_at
        values = [
            [
                second,
                str(random.Random(second).gauss(50, 2) + 400 * is_anomalous(second - started_at)),
            ]
            for second in range(
                max(int(float(query["start"])), started_at), int(float(query["end"])) + 1
            )
        ]
        result = [{"metric": {}, "values": values}]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"status": "success", "data": {"result": result}}).encode())

    def log_message(self, *_):
        pass


def run_with_kills(directory, kills):
    """Return the reference daemon's and the killed daemon's windows and incidents, by source.

    `kills` is an iterable with one item for each kill.
    """
    inputs, rng = GrowingInputs(directory / "inputs"), random.Random(1)
    inputs.append_windows(200)
    with MockPrometheus() as prometheus, ExitStack() as stack:
        stack.enter_context(repeat_in_background(prometheus.handle_request, 0))
        sources = inputs.sources | {"prometheus": prometheus.source}
        reference, killed = daemons = [
            stack.enter_context(Daemon(directory / name, {"sources": sources}))
            for name in ("reference", "killed")
        ]
        reference.start(wait=False)
        for _ in kills:
            inputs.append_windows()
            _kill_at_random(killed, inputs, rng)
        inputs.append_windows(NORMAL_TAIL_WINDOWS, normal_only=True)
        ends = dict.fromkeys(inputs.sources, START + (inputs.window_count - 15) * STEP)
        ends["prometheus"] = int(time.time()) - 1
        killed.start()
        for daemon in daemons:
            for name, end in ends.items():
                daemon.wait_for(lambda: daemon.read_closed_until(name) >= end, name)  # noqa: B023
            daemon.stop()
    return [_read_results(daemon, ends) for daemon in daemons]


def _kill_at_random(killed, inputs, rng):
    """Kill `killed`: one time in four during start-up, otherwise once it is closing windows."""
    closed_until = killed.read_closed_until("table")
    killed.start(wait=False)
    if rng.random() > 0.25:
        killed.wait_for(lambda: killed.read_closed_until("table") > closed_until, "progress")
    with repeat_in_background(inputs.append_windows, 0.3):
        time.sleep(rng.uniform(0, 1.5))
        assert killed.process.poll() is None, killed.log
        killed.kill()


def _read_results(daemon, ends):
    results = {source: {"windows": [], "incidents": {}} for source in ends}
    cutoffs = {source: format_timestamp(end) for source, end in ends.items()}
    for row in sorted(tuple(row.values()) for row in daemon.read_windows()):
        if row[0] < cutoffs[source := row[1].partition("{")[0]]:
            results[source]["windows"].append(row)
    # That series has no anomaly-free tail, and an incident resolves up to 60 windows after its end.
    cutoffs["prometheus"] = format_timestamp(ends["prometheus"] - 90)
    for source, body in daemon.query("SELECT source, body FROM incidents"):
        if (alert := json.loads(body)["alert"])["started_at"] < cutoffs[source]:
            del alert["group"]  # It depends on the order in which the sources are read.
            results[source]["incidents"][alert["id"]] = alert
    return results
