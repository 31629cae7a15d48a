"""Compares throughput per CPU-second with the reference StatsD daemon, and with rsyslog.

Needs Linux, rsyslogd, node, and `npm install --prefix DIR statsd`, with DIR given as --statsd.
"""

import argparse
import contextlib
import csv
import json
import random
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import psutil

HOST = "127.0.0.1"
STEP = 10
DATAGRAMS_PER_SECOND = {1: 50_000, 40: 12_500}
"""By metrics per datagram. The reference daemon can sustain these rates."""
BACKEND = """
exports.init = (started, config, events) => {
  events.on("flush", (time, flushed) => {
    let hits = 0;
    for (const name in flushed.counters) if (name.endsWith(".hits")) hits += flushed.counters[name];
    console.log("hits " + hits);
  });
  return true;
};
"""
MESSAGES = [
    "sshd[{}]: Accepted publickey for deploy from 10.0.{}.{} port {} ssh2",
    "sshd[{}]: Connection closed by 10.1.{}.{} port {} [preauth]",
    "postfix/smtp[{}]: to=<user{}@example.com>, relay=none, delay={}, status=sent ({} bytes)",
    "shop[{}]: order {} of customer {} was paid after {} ms",
    "kernel: [{}.{}] eth0: link is up at {} Mbps, queue {}",
    "cron[{}]: (root) job {} finished with status {} in {} s",
]


@dataclass
class Receiver:
    """A running daemon."""

    process: psutil.Process
    port: int
    count_received: Callable[[], int]


@contextlib.contextmanager
def launch_process(command: list[object], directory: Path, port: int) -> Iterator[psutil.Process]:
    with (directory / "out").open("w") as out:
        process = psutil.Popen(list(map(str, command)), cwd=directory, stdout=out, stderr=out)
    try:
        while not any(connection.laddr.port == port for connection in process.net_connections()):
            if process.poll() is not None:
                sys.exit((directory / "out").read_text())
            time.sleep(0.1)
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()


def find_free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def start_isolarm(
    directory: Path, source_type: str, scheme: str, metric: str
) -> Iterator[Receiver]:
    port, windows = find_free_port(), directory / "windows.csv"
    source = {"type": source_type, "listen": f"{scheme}://{HOST}:{port}", "step": STEP}
    config = {"state_dir": "state", "web": False, "timezone": "UTC", "sources": {"in": source}}
    (directory / "config.yaml").write_text(json.dumps(config))

    def count_received() -> int:
        rows = csv.DictReader(windows.read_text().split("\n")[:-1])
        return round(sum(float(r["value"]) for r in rows if r["metric"].split(".")[-1] == metric))

    command = [sys.executable, "-m", "isolarm", "run", "-c", "config.yaml", "--windows", windows]
    with launch_process(command, directory, port) as process:
        yield Receiver(process, port, count_received)


@contextlib.contextmanager
def start_statsd(directory: Path, installed: Path) -> Iterator[Receiver]:
    """Start it with a backend that only counts, which is less work than any real backend."""
    port = find_free_port()
    (directory / "backend.js").write_text(BACKEND)
    config = {
        "address": HOST,
        "port": port,
        "mgmt_address": HOST,
        "mgmt_port": find_free_port(),
        "flushInterval": STEP * 1000,
        "backends": [str(directory / "backend.js")],
    }
    (directory / "config.js").write_text(json.dumps(config))

    def count_received() -> int:
        lines = (directory / "out").read_text().splitlines()
        return sum(int(line.split()[1]) for line in lines if line.startswith("hits "))

    command = ["node", installed / "node_modules/statsd/stats.js", directory / "config.js"]
    with launch_process(command, directory, port) as process:
        yield Receiver(process, port, count_received)


@contextlib.contextmanager
def start_rsyslog(directory: Path, module: str) -> Iterator[Receiver]:
    port, output = find_free_port(), directory / "messages"
    output.touch()
    (directory / "config").write_text(f"""
        module(load="{module}")
        input(type="{module}" address="{HOST}" port="{port}" ruleset="remote")
        ruleset(name="remote") {{ action(type="omfile" file="{output}") }}
        *.emerg stop""")
    program = shutil.which("rsyslogd") or "/usr/sbin/rsyslogd"
    command = [program, "-n", "-f", directory / "config", "-i", directory / "pid"]

    def count_received() -> int:
        with output.open("rb") as file:
            return sum(block.count(b"\n") for block in iter(lambda: file.read(1 << 20), b""))

    with launch_process(command, directory, port) as process:
        yield Receiver(process, port, count_received)


def generate_datagrams(metrics_per_datagram: int) -> list[bytes]:
    """Generate datagrams for 1,000 series: 50% counters, 30% timers and 20% gauges."""
    rng = random.Random(0)

    def generate_metric() -> str:
        number = rng.randrange(1000)
        name = f"shop.service{number % 20}.route{number // 20}"
        if number < 500:
            return f"{name}.hits:1|c"
        if number < 800:
            return f"{name}.took:{rng.lognormvariate(3, 0.5):.2f}|ms"
        return f"{name}.depth:{rng.randrange(100)}|g"

    return [
        "\n".join(generate_metric() for _ in range(metrics_per_datagram)).encode()
        for _ in range(5000)
    ]


def read_queued_bytes(port: int) -> int:
    sockets = (line.split() for line in Path("/proc/net/udp").read_text().splitlines()[1:])
    return next(int(row[4].split(":")[1], 16) for row in sockets if row[1].endswith(f":{port:04X}"))


def send_statsd(port: int, datagrams: list[bytes], rate: int, seconds: float) -> tuple[int, int]:
    """Send at `rate`, pausing before the socket buffer overflows. Return (hits, metrics) sent."""
    burst, started = rate // 1000, time.monotonic()
    rounds = max(1, round(rate * seconds / len(datagrams)))
    queue = datagrams * rounds
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.connect((HOST, port))
        for sent in range(0, len(queue), burst):
            time.sleep(max(0, started + sent / rate - time.monotonic()))
            while read_queued_bytes(port) > 90_000:
                time.sleep(0.0005)
            for datagram in queue[sent : sent + burst]:
                sender.send(datagram)
    payload = b"".join(datagrams)
    return rounds * payload.count(b"|c"), rounds * payload.count(b"|")


def load_syslog_messages(data: Path | None) -> list[str]:
    if data:
        lines = (data / "logs/Linux_2k.log").read_text(errors="replace").splitlines()
        return [line.split(None, 4)[4].strip() for line in lines] * 5
    rng = random.Random(0)
    numbers = ([rng.randrange(limit) for limit in (30000, 250, 250, 60000)] for _ in range(10_000))
    return [rng.choice(MESSAGES).format(*values) for values in numbers]


def send_syslog(port: int, messages: list[str], count: int) -> tuple[int, int]:
    """Send RFC 3164 messages as fast as the daemon reads them."""
    template = "".join(f"<30>\0 web-{n % 8} {text}\n" for n, text in enumerate(messages)).encode()
    rounds = max(1, count // len(messages))
    with socket.create_connection((HOST, port)) as sender:
        for _ in range(rounds):
            sender.sendall(template.replace(b"\0", f"{datetime.now(UTC):%b %e %T}".encode()))
    return rounds * len(messages), rounds * len(messages)


def measure_throughput(
    receiver: Receiver, send: Callable[[int, float], tuple[int, int]]
) -> tuple[float, int, int]:
    """Return the items per CPU-second after a warm-up, the count lost, and the RSS in MiB."""

    def count_lost(expected: int) -> int:
        deadline = time.monotonic() + 4 * STEP
        while receiver.count_received() < expected and time.monotonic() < deadline:
            time.sleep(0.5)
        return expected - receiver.count_received()

    warm_up, _ = send(receiver.port, 0.05)
    count_lost(warm_up)
    before = sum(receiver.process.cpu_times()[:2])
    expected_count, item_count = send(receiver.port, 1)
    missing = count_lost(warm_up + expected_count)
    cpu_seconds = sum(receiver.process.cpu_times()[:2]) - before
    return item_count / cpu_seconds, missing, receiver.process.memory_info().rss >> 20


def compare_daemons(
    title: str, send: Callable[[int, float], tuple[int, int]], **daemons: Callable
) -> None:
    results = {}
    for name, start in daemons.items():
        with tempfile.TemporaryDirectory() as directory, start(Path(directory)) as receiver:
            results[name] = measure_throughput(receiver, send)
    best_peer = max(rate for name, (rate, _, _) in results.items() if name != "isolarm")
    for name, (rate, lost, memory) in results.items():
        row = title, name.replace("_", " "), f"{rate:,.0f}", f"{rate / best_peer:.2f}", lost, memory
        print("|", " | ".join(map(str, row)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--statsd", type=Path, help="where npm installed statsd")
    parser.add_argument("--data", type=Path, help="holds Loghub's logs/Linux_2k.log")
    parser.add_argument("--only", choices=["statsd", "syslog"])
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    seconds, lines = (3, 2_000_000) if arguments.quick else (10, 10_000_000)

    print("| Input | Daemon | Items a CPU-second | Against the best peer | Lost | MiB |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    if arguments.statsd and arguments.only != "syslog":
        for metric_count, rate in DATAGRAMS_PER_SECOND.items():
            datagrams = generate_datagrams(metric_count)
            compare_daemons(
                f"StatsD, {metric_count} a datagram",
                lambda port, fraction, d=datagrams, r=rate: send_statsd(
                    port, d, r, seconds * fraction
                ),
                isolarm=lambda directory: start_isolarm(directory, "statsd", "udp", "hits"),
                statsd=lambda directory: start_statsd(directory, arguments.statsd.resolve()),
            )
    if arguments.only != "statsd":
        messages = load_syslog_messages(arguments.data)
        compare_daemons(
            "Syslog over TCP",
            lambda port, fraction: send_syslog(port, messages, int(lines * fraction)),
            isolarm=lambda directory: start_isolarm(directory, "syslog", "tcp", "lines"),
            rsyslog_imtcp=lambda directory: start_rsyslog(directory, "imtcp"),
            rsyslog_imptcp=lambda directory: start_rsyslog(directory, "imptcp"),
        )


if __name__ == "__main__":
    main()
