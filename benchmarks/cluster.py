"""Measures a three-server cluster on loopback: throughput, resource use and failover time.

Training every stream on weeks of history would take hours, so one stream is trained and the others
start from copies of its state. The agent runs in this process, in simulated time.
"""

import argparse
import asyncio
import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from _markdown import print_header, print_row
from isolarm.api import Batch, Samples, Series
from isolarm.cluster.agent import Agent
from isolarm.cluster.broker import Broker
from isolarm.cluster.checkpoint import Checkpoint
from isolarm.cluster.lease import Lease
from isolarm.cluster.scoring import SAVE_INTERVAL
from isolarm.cluster.spool import drain_spool
from isolarm.config.loading import load_config
from isolarm.daemon.logging_setup import configure_logging
from isolarm.engine.detection.persistence import SNAPSHOT_WINDOWS
from isolarm.engine.detection.settings import DetectSettings
from isolarm.engine.detection.source import Detection
from isolarm.engine.events import WindowBatch
from isolarm.state import Changes, State
from support.cluster import Cluster, create_three_servers
from support.daemon import Daemon

STEP, METRICS, DAY, MILLION = 10, 10, 86400, 1_000_000
rng = np.random.default_rng(0)


def generate_values(times):
    """Return a daily cycle with noise: one row for each of `times`."""
    cycle = 100 + 20 * np.sin(2 * np.pi * times[:, None] / DAY + np.arange(METRICS))
    return cycle + rng.normal(0, 3, cycle.shape)


def train_stream(days):
    """Return the end of a trained stream's history, and its rows by relative scope and key."""

    def score_times(times):
        detection.score_windows(
            [WindowBatch((), metrics, times, generate_values(times), times > 0)], times[-1]
        )
        return float(times[-1]) + STEP

    state, metrics = State(), tuple(Series(f"m{index}") for index in range(METRICS))
    detection = Detection("fleet", STEP, ZoneInfo("UTC"), DetectSettings(), state)
    end = score_times(time.time() // STEP * STEP + np.arange(-days * DAY, 0, STEP))
    (stream,) = detection._streams.values()
    while stream._head.refitted < stream.windows:  # copies refit at different times
        end = score_times(np.array([end]))
    prefix = state.get_child("streams", "[]").scope
    values = state.get_changes().values.items()
    return end, {
        (scope[len(prefix) :], key): value for (scope, key), value in values if prefix in scope
    }


class Fleet:
    def __init__(self, cluster, streams, now):
        self._cluster, self.streams = cluster, streams
        source = {"type": "otlp", "by": "host", "step": STEP, "max_series": streams * METRICS}
        config = {"cluster": cluster.section, "sources": {"fleet": source}}
        self.now = now
        self._agent = Agent(
            load_config(Daemon(cluster.directory / "agent", config).config_path), None, self.now
        )
        self._catalog = [
            Series(f"m{metric}", (("host", f"h{host}"),))
            for host in range(streams)
            for metric in range(METRICS)
        ]
        self.windows = 0

    def close_windows(self, count):
        """Close `count` windows of each stream, one at a time. Return the spool's size."""
        series = np.arange(len(self._catalog))
        for _ in range(count):
            values = generate_values(np.full(self.streams, self.now)).ravel()
            samples = Samples(self._catalog, series, np.full(len(series), self.now + 5.0), values)
            self._agent.ingest("fleet", Batch(samples), self.now + 5)
            self.now += STEP
            self._agent.tick(self.now + 3, {"fleet": self.now + 3})
            self._agent.commit()
        self.windows += count * self.streams
        return self._agent.spool.size

    def publish_spool(self):
        async def call(function):
            return function()

        self._run_with_broker(lambda broker: drain_spool(self._agent.spool, broker, call))

    def score_steps(self, steps):
        self.close_windows(steps)
        self.publish_spool()
        self._cluster.wait_until_balanced(self.windows)

    def install_history(self, saved):
        """Replace each stream's checkpoint with `saved`. Return the bucket's size in bytes."""

        async def replace_checkpoints(broker):
            for index in range(broker.settings.partitions):
                checkpoint = Checkpoint(broker.checkpoints, f"partition-{index}")
                assert await checkpoint.claim(Lease(broker.leases, 1))
                feeds = (await checkpoint.restore()).get_child("feeds")
                for feed in feeds.list_children():
                    streams = feeds.get_child(feed, "detection", "streams")
                    scopes = [streams.get_child(name).scope for name in streams.list_children()]
                    copies = {
                        (scope + subscope, key): value
                        for scope in scopes
                        for (subscope, key), value in saved.items()
                    }
                    checkpoint.commit(Changes(scopes, copies))
                    await checkpoint.flush()
                await checkpoint.release()
            return (await broker.jetstream.stream_info("KV_isolarm_checkpoints")).state.bytes

        return self._run_with_broker(replace_checkpoints)

    def _run_with_broker(self, action):
        async def connect_and_run():
            async with contextlib.aclosing(Broker(self._cluster.settings)) as broker:
                await broker.connect("benchmark")
                return await action(broker)

        return asyncio.run(connect_and_run())


def read_cpu_seconds(processes):
    return sum(sum(psutil.Process(program.process.pid).cpu_times()[:2]) for program in processes)


def read_memory_bytes(worker):
    return psutil.Process(worker.process.pid).memory_info().rss


@contextlib.contextmanager
def measure_time(cluster):
    """Yield an array that is filled on exit: wall, worker CPU and server CPU seconds."""

    def read_clocks():
        return np.array(
            [
                time.monotonic(),
                read_cpu_seconds(cluster.list_running_workers()),
                read_cpu_seconds(cluster.servers),
            ]
        )

    elapsed = -read_clocks()
    yield elapsed
    elapsed += read_clocks()


def measure_backlog(cluster, fleet, steps):
    """Return windows per second of `measure_time`, and the agent's seconds and bytes per window."""
    windows, start = steps * fleet.streams, time.process_time()
    size = fleet.close_windows(steps)
    agent = time.process_time() - start
    with measure_time(cluster) as elapsed:
        fleet.publish_spool()
        cluster.wait_until_balanced(fleet.windows)
    return windows / elapsed, (agent / windows, size / windows)


def measure_failover(cluster, fleet):
    """Kill the notifier. Return the seconds until it has a successor, and until all is scored."""
    victim = cluster.find_notifier()
    fleet.close_windows(1)
    start = time.monotonic()
    victim.kill()
    fleet.publish_spool()
    cluster.wait_for_status(bool, "a successor")
    failover_seconds = time.monotonic() - start
    cluster.wait_until_balanced(fleet.windows)
    return failover_seconds, time.monotonic() - start


def run_benchmark(cluster, arguments):
    first = cluster.add_worker()
    end, saved = train_stream(arguments.days)
    fleet = Fleet(cluster, arguments.streams, end - STEP)
    fleet.score_steps(1)
    first.stop()
    checkpoint = fleet.install_history(saved) / fleet.streams
    worker = cluster.add_worker()
    fleet.score_steps(1)  # models are built at their first window
    one_worker_rates, (agent, size) = measure_backlog(cluster, fleet, arguments.steps)
    single_worker_memory = read_memory_bytes(worker)
    time.sleep(SAVE_INTERVAL + 1)
    with measure_time(cluster) as idle_seconds:
        time.sleep(5)
    idle = idle_seconds[1:] / idle_seconds[0]

    second_worker = cluster.add_worker()
    cluster.wait_until_balanced()
    fleet.score_steps(1)
    two_worker_rates, _ = measure_backlog(cluster, fleet, arguments.steps)
    per_stream = (single_worker_memory - read_memory_bytes(second_worker)) / (fleet.streams / 2)
    print_header("Workers", "Windows a second", "Against one", "Windows a worker's CPU-second")
    for count, rates in enumerate((one_worker_rates, two_worker_rates), 1):
        print_row(
            count, f"{rates[0]:,.0f}", f"{rates[0] / one_worker_rates[0]:.2f}", f"{rates[1]:,.0f}"
        )

    times = []
    for kill in range(arguments.kills):
        if kill:
            cluster.add_worker()
            cluster.wait_until_balanced()
            fleet.score_steps(1)
        times.append(measure_failover(cluster, fleet))
    print_header(f"After each of {len(times)} kills", "Median", "Worst")
    names = "Another worker is the notifier", "Every partition has caught up"
    for name, seconds in zip(names, zip(*times, strict=True), strict=True):
        print_row(name, f"{statistics.median(seconds):.1f} s", f"{max(seconds):.1f} s")

    streams = MILLION / METRICS
    rate, keep = streams / STEP, cluster.settings.keep
    print_header("Cost", "Measured", "Estimate for a million series")
    for name, seconds in (
        ("Agents", agent),
        ("Workers", 1 / one_worker_rates[1]),
        ("Three servers", 1 / one_worker_rates[2]),
    ):
        print_row(
            f"{name}' CPU", f"{seconds * 1e6:,.0f} µs a window", f"{seconds * rate:.1f} cores"
        )
    print_row(
        "Workers' memory",
        f"{per_stream / 1e3:.0f} kB a stream",
        f"{per_stream * streams / 1e9:.0f} GB",
    )
    print_row(
        "Windows", f"{size:.0f} bytes each", f"{size * rate * keep / 1e9:.0f} GB on each server"
    )
    print_row(
        "Checkpoints",
        f"{checkpoint / 1e3:.0f} kB a stream",
        f"{checkpoint * streams / 1e9:.0f} GB on each server",
    )
    idle_memory = single_worker_memory - per_stream * fleet.streams
    print_row(
        "An idle worker",
        f"{idle[0]:.1%} of a core, {idle_memory / 1e6:.0f} MB",
        "",
    )
    print_row("Three idle servers", f"{idle[1]:.1%} of a core", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=200)
    parser.add_argument("--days", type=int, default=15, help="of history")
    # By default each stream has one snapshot in each backlog.
    parser.add_argument("--steps", type=int, default=SNAPSHOT_WINDOWS, help="in each backlog")
    parser.add_argument("--kills", type=int, default=3)
    arguments = parser.parse_args()
    configure_logging()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        directory = Path(scratch)
        with Cluster(directory, create_three_servers(directory)) as cluster:
            cluster.poll_interval = 0.2
            run_benchmark(cluster, arguments)


if __name__ == "__main__":
    main()
