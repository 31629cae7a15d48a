"""Measures the daemon's resource use on an idle host, and on fleets of several sizes and shapes.

Learning weeks at a 10 s step would take hours, so a history has one window every half hour, which
fills the seasonal profile, and then `RECENT_WINDOWS` consecutive ones.
"""

import argparse
import math
import multiprocessing
import shutil
import socket
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from _markdown import print_header, print_row
from isolarm.api import Batch, Lines, Samples, Series
from isolarm.config.loading import load_config
from isolarm.daemon.logging_setup import configure_logging
from isolarm.daemon.service import TICK_PHASE
from isolarm.daemon.source_view import LocalSourceView
from isolarm.daemon.state import DaemonState
from isolarm.engine.windowing.clock import WATERMARK_MARGIN_SECONDS
from isolarm.util.formatting import format_count
from isolarm.web.backend import REFRESH_INTERVAL
from support.daemon import Daemon, find_free_port, repeat_in_background
from support.engine import format_timestamp

STEP, DAY, MIB = 10, 86400, 2**20
HISTORY_INTERVAL, RECENT_WINDOWS = 1800, 64
MAX_BATCH_SAMPLES = 1_000_000
rng = np.random.default_rng(0)


class Fleet(NamedTuple):
    stream_count: int
    metric_count: int

    def __str__(self):
        series_count = self.stream_count * self.metric_count
        return f"{series_count:,} series in {format_count(self.stream_count, 'stream')}"

    def list_series(self):
        return [
            Series(f"m{metric}", (("host", f"h{host}"),))
            for host in range(self.stream_count)
            for metric in range(self.metric_count)
        ]

    def generate_graphite(self, second):
        """Return the lines of the tenth of the hosts that report in this second."""
        hosts = range(second % STEP, self.stream_count, STEP)
        rows = generate_values(np.full(len(hosts), second), self.metric_count).tolist()
        return "".join(
            f"m{metric};host=h{host} {value:.3f} {second}\n"
            for host, row in zip(hosts, rows, strict=True)
            for metric, value in enumerate(row)
        ).encode()


def generate_values(times, metric_count):
    """Return a daily cycle with noise, shaped [time, metric]."""
    daily_cycle = 100 + 20 * np.sin(2 * np.pi * times[:, None] / DAY + np.arange(metric_count))
    return daily_cycle + rng.normal(0, 3, daily_cycle.shape)


def create_daemon(directory, sources):
    config = {"web": {"listen": f"127.0.0.1:{find_free_port()}"}, "sources": sources}
    return Daemon(directory, config | {"sinks": {"out": {"type": "console"}}}, windows=False)


def create_fleet_daemon(directory, port):
    source = {"type": "socket", "format": "graphite", "listen": f"tcp://127.0.0.1:{port}"}
    return create_daemon(directory, {"fleet": source | {"max_series": 200_000}})


def ingest_windows(state, source, catalog, times):
    """Add one sample to each series at each of `times`, and close and commit the windows."""
    series = np.tile(np.arange(len(catalog)), len(times))
    values = generate_values(times, len(catalog)).round(3).ravel()
    samples = Samples(catalog, series, times.repeat(len(catalog)), values)
    assert state.ingest(source, Batch(samples), times[-1]) is not None
    tick_time = times[-1] + STEP + WATERMARK_MARGIN_SECONDS
    state.tick(tick_time, {source: tick_time})
    state.commit()


def learn_history(config_path, source, catalog, days):
    """Write the state of a daemon that has just stopped. Return the end of its history."""
    end = time.time() // STEP * STEP - 2 * STEP
    recent = end - STEP * np.arange(RECENT_WINDOWS, 0, -1)
    times = np.r_[np.arange(end - days * DAY, recent[0], HISTORY_INTERVAL), recent]
    state = DaemonState(load_config(config_path), None, times[0])
    for batch_times in np.array_split(times, len(times) * len(catalog) // MAX_BATCH_SAMPLES + 1):
        ingest_windows(state, source, catalog, batch_times)
    state.close(end + WATERMARK_MARGIN_SECONDS)
    return int(end)


class UsageMeter:
    """Measures a process's CPU time and disk writes since construction."""

    def __init__(self, pid=None):
        self._process = psutil.Process(pid)
        self._start = self._read()

    def format_usage(self, seconds, excluded_cpu_seconds=0.0):
        cpu, write_rate = (self._read() - self._start - [excluded_cpu_seconds, 0]) / seconds
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024
        return f"{cpu:.2%}", f"{peak:,.0f} MiB", f"{write_rate / 1000:,.0f} kB/s"

    def _read(self):
        process = self._process
        return np.array([sum(process.cpu_times()[:2]), process.io_counters().write_bytes])


def measure_idle_host(directory, seconds, days):
    log = directory / "app.log"
    sources = {"host": {"type": "host"}, "app": {"type": "file", "paths": [log]}}

    def write_lines(timestamps):
        with log.open("a") as file:
            for timestamp in map(int, timestamps):
                message = f"job {timestamp % 9973} took {rng.integers(90, 140)} ms"
                file.write(f"{format_timestamp(timestamp)} INFO {message}\n")

    with create_daemon(directory, sources) as daemon:
        write_lines(np.arange(time.time() - days * DAY, time.time(), 20))
        batch = next(load_config(daemon.config_path).sources["host"].create().read(None))
        learn_history(daemon.config_path, "host", batch.data.catalog, days)
        daemon.start().wait_for(lambda: daemon.read_closed_until("app") > time.time() - 180)
        daemon.stop()
        restart_time = time.time()
        daemon.start()
        with repeat_in_background(lambda: write_lines([time.time()]), 20):
            daemon.wait_for(lambda: daemon.read_closed_until("host") > restart_time + 5)
            meter = UsageMeter(daemon.process.pid)
            time.sleep(seconds)
            return meter.format_usage(seconds)


def measure_live_fleet(directory, fleet, seconds, days):
    """Measure a real daemon, to which a tenth of the hosts report each second."""
    with create_fleet_daemon(directory, port := find_free_port()) as daemon:
        run_in_subprocess(learn_history, daemon.config_path, "fleet", fleet.list_series(), days)
        before, start_time = daemon.read_closed_until("fleet"), time.monotonic()
        process = psutil.Process(daemon.start().process.pid)

        def format_elapsed():
            cpu_seconds = sum(process.cpu_times()[:2])
            return f"{time.monotonic() - start_time:.1f} s ({cpu_seconds:.1f} s of CPU)"

        ready = format_elapsed()
        daemon.wait_for(lambda: daemon.read_closed_until("fleet") > before)
        scoring = format_elapsed()
        with socket.create_connection(("127.0.0.1", port)) as sender:
            meter, delays, pending_ends, first = (
                UsageMeter(daemon.process.pid),
                [],
                [],
                int(time.time()) + 1,
            )
            for second in range(first, first + seconds):
                while (now := time.time()) < second:
                    window_end = pending_ends[0] if pending_ends else math.inf
                    due_time = window_end + WATERMARK_MARGIN_SECONDS + TICK_PHASE
                    if now > due_time and daemon.read_closed_until("fleet") >= window_end:
                        delays.append(time.time() - due_time)
                        del pending_ends[0]
                    time.sleep(0.02)
                sender.sendall(fleet.generate_graphite(second))
                if second >= first + STEP and second % STEP == 0:
                    pending_ends.append(second)
            usage = meter.format_usage(seconds)
        size = (directory / "state/isolarm.db").stat().st_size / MIB
    times = (np.median(delays), np.quantile(delays, 0.99, method="higher"))
    delay_cells = (f"{delay:.2f} s" for delay in times)
    return usage, (ready, scoring, *delay_cells, len(delays), f"{size:.0f} MiB")


def measure_simulated_fleet(config_path, fleet, first, step_count):
    """Measure `DaemonState` and its database in simulated time, after two warm-up steps."""
    started = time.process_time()
    state = DaemonState(load_config(config_path), None, first + STEP)
    start_up = f"{time.process_time() - started:.1f} s"
    view, generation_seconds = LocalSourceView(state), 0.0
    for second in range(first + STEP, first + (step_count + 3) * STEP):
        if second == first + 3 * STEP:
            meter, generation_seconds = UsageMeter(), 0.0
        started = time.process_time()
        data = fleet.generate_graphite(second)
        generation_seconds += time.process_time() - started
        state.ingest("fleet", Batch(Lines(data)), second)
        state.tick(second + TICK_PHASE, {"fleet": second + TICK_PHASE})
        state.commit()
        if second % REFRESH_INTERVAL == 0:
            [report] = view.list_source_reports(second)
    state.close(second)  # This checkpoints SQLite's log, so that all sizes pay for it.
    assert (report.streams, report.learning, report.dropped) == (fleet.stream_count, 0, {}), report
    assert report.last_window.timestamp() > second - 5 * STEP
    return *meter.format_usage(step_count * STEP, generation_seconds), start_up


def measure_young_fleet(directory, fleet, window_count):
    """Return the CPU time per window of new streams, including their creation and all commits."""
    times = time.time() // STEP * STEP + STEP * np.arange(window_count)
    for name, catalog in (("warm-up", fleet.list_series()[:10]), ("fleet", fleet.list_series())):
        daemon = create_fleet_daemon(directory / name, find_free_port())
        state, started = (
            DaemonState(load_config(daemon.config_path), None, times[0]),
            time.process_time(),
        )
        for index in range(window_count):
            ingest_windows(state, "fleet", catalog, times[index : index + 1])
    seconds = time.process_time() - started
    return f"{seconds / fleet.stream_count / window_count * 1e6:,.1f} µs"


def create_executor():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), configure_logging)


def run_in_subprocess(function, *arguments):
    with create_executor() as process:
        return process.submit(function, *arguments).result()


def run_live(root, seconds, days):
    fleet = Fleet(1000, 10)
    print_header("Load", "CPU, of one core", "Peak memory", "Disk writes")
    with create_executor() as executor:
        host = executor.submit(measure_idle_host, root / "host", seconds, days)
        usage, timing = measure_live_fleet(root / "fleet", fleet, seconds, days)
        print_row("This host and a quiet log", *host.result())
    print_row(str(fleet), *usage)
    print_header(
        "Ready after", "Scoring after", "Delay: median", "99th centile", "Steps", "State file"
    )
    print_row(*timing)


def run_simulated(root, fleets, days, step_count):
    print_header("Load", "CPU, of one core", "Peak memory", "Disk writes", "Start-up CPU")
    for fleet in fleets:
        daemon = create_fleet_daemon(root / "simulated", find_free_port())
        path = daemon.config_path
        end = run_in_subprocess(learn_history, path, "fleet", fleet.list_series(), days)
        print_row(
            str(fleet), *run_in_subprocess(measure_simulated_fleet, path, fleet, end, step_count)
        )
        shutil.rmtree(daemon.directory)


def run_young(root, fleets):
    print_header("Load", "CPU per window, over the first 100")
    for index, fleet in enumerate(fleets):
        (directory := root / str(index)).mkdir()
        print_row(str(fleet), run_in_subprocess(measure_young_fleet, directory, fleet, 100))


def parse_fleet(text):
    return Fleet(*map(int, text.split("x")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=90, help="how long to measure for")
    parser.add_argument("--days", type=int, default=7, help="the length of the history")
    fleets = {"type": parse_fleet, "nargs": "+", "metavar": "STREAMSxMETRICS"}
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--simulated", **fleets, help="instead, run these fleets in simulated time")
    mode.add_argument("--young", **fleets, help="instead, run these fleets without a history")
    arguments = parser.parse_args()
    configure_logging()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:  # /tmp may be a tmpfs
        if arguments.simulated:
            run_simulated(
                Path(directory), arguments.simulated, arguments.days, arguments.seconds // STEP
            )
        elif arguments.young:
            run_young(Path(directory), arguments.young)
        else:
            run_live(Path(directory), arguments.seconds, arguments.days)


if __name__ == "__main__":
    main()
