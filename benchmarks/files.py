"""Compares the cost of following many files, and the speed of parsing a table, with peers."""

import argparse
import csv
import io
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import psutil

from isolarm.api import Lines, ParserContext
from isolarm.toolkit.textio import TextFile
from isolarm_plugins.parsers.csv import Csv

FILE_COUNT = 1000
FOLLOW_SCRIPT = """
import sys
from isolarm_plugins.sources.file import File
for batch in File(File.Options(paths=sys.argv[1])).read(None):
    pass
"""


def read_cpu_seconds(process: psutil.Process) -> float:
    """Read the scheduler's statistics, which have a finer resolution than clock ticks."""
    threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def append_lines(directory: Path, count: int) -> int:
    """Append `count` lines to each file, and return the total bytes written."""
    size = 0
    for number in range(FILE_COUNT):
        line = f"2027-01-02T10:00:00Z INFO request served by worker {number}\n"
        with (directory / f"{number}.log").open("a") as file:
            size += file.write(line * count)
    return size


def measure_follower(
    name: str, command: Sequence[str], directory: Path, seconds: float, lines: int
) -> str:
    directory.mkdir()
    append_lines(directory, 1)
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        process, memory = psutil.Process(child.pid), []
        time.sleep(5)  # mtail starts at the end of each file
        for count in lines // 10, lines - lines // 10:
            expected_bytes = process.io_counters().read_chars + append_lines(
                directory, count // FILE_COUNT
            )
            deadline = time.monotonic() + 300
            while process.io_counters().read_chars < expected_bytes:
                assert time.monotonic() < deadline, f"{name} has not read all the lines"
                time.sleep(0.2)
            time.sleep(2)
            memory.append(process.memory_info().rss / 2**20)
        time.sleep(seconds)  # files that were busy are polled more often for a while
        before = read_cpu_seconds(process)
        time.sleep(seconds)
        cpu_fraction = (read_cpu_seconds(process) - before) / seconds
        cells = (
            name,
            f"{cpu_fraction:.2%}",
            f"{memory[0]:.0f}",
            f"{memory[1]:.0f}",
            process.num_fds(),
        )
        return f"| {' | '.join(map(str, cells))} |"
    finally:
        child.kill()
        child.wait()


def compare_followers(quick: bool) -> None:
    seconds, lines = (3, 100_000) if quick else (32, 10_000_000)
    print(
        f"| {FILE_COUNT:,} files | Idle, share of a core | MiB after {lines // 10:,} lines "
        f"| MiB after {lines:,} | Descriptors |\n| --- | --- | --- | --- | --- |"
    )
    with tempfile.TemporaryDirectory() as root:
        isolarm_logs, mtail_logs = Path(root, "isolarm"), Path(root, "mtail")
        programs = Path(root, "programs")
        programs.mkdir()
        (programs / "count.mtail").write_text("counter lines\n/$/ {\n  lines++\n}\n")
        command = [sys.executable, "-c", FOLLOW_SCRIPT, f"{isolarm_logs}/*.log"]
        runs = [("isolarm `file` source", command, isolarm_logs)]
        if mtail := shutil.which("mtail"):
            flags = [f"-progs={programs}", f"-logs={mtail_logs}/*.log", f"-unix_socket={root}/sock"]
            runs.append(("mtail, counting lines", [mtail, "-logtostderr", *flags], mtail_logs))
        with ThreadPoolExecutor() as pool:  # each run mostly waits
            print(*pool.map(lambda run: measure_follower(*run, seconds, lines), runs), sep="\n")


def generate_table(rows: int = 47_000, columns: int = 38) -> list[bytes]:
    times = np.datetime64("2027-01-01T00:00:00") + 60 * np.arange(rows)
    values = np.random.default_rng(0).random((rows, columns)).round(6).tolist()
    lines = [",".join(["timestamp", *(f"m{column}" for column in range(columns))])]
    lines += [
        ",".join(map(str, [timestamp, *row])) for timestamp, row in zip(times, values, strict=True)
    ]
    return [("\n".join(lines[i : i + 3000]) + "\n").encode() for i in range(0, len(lines), 3000)]


def measure_min_cpu(function: Callable[[], object]) -> float:
    seconds = []
    for _ in range(5):
        started = time.process_time()
        function()
        seconds.append(time.process_time() - started)
    return min(seconds)


def compare_parsers(data: Path | None) -> None:
    files = data.glob("streams/smd/*.csv.gz") if data else []
    largest = max(files, key=lambda path: path.stat().st_size, default=None)
    chunks = list(TextFile(largest)) if largest else generate_table()
    text = b"".join(chunks).decode()
    rows, columns = text.count("\n") - 1, text.partition("\n")[0].count(",")

    def parse_with_isolarm() -> None:
        parser = Csv(Csv.Options(), ParserContext(ZoneInfo("UTC")))
        assert sum(parser.parse(Lines(chunk)).rows for chunk in chunks) == rows

    def parse_with_numpy() -> None:
        dtype = [("time", "datetime64[s]"), ("values", float, columns)]
        np.loadtxt(io.StringIO(text), dtype, delimiter=",", skiprows=1)

    def parse_with_csv() -> None:
        for row in csv.reader(text.splitlines()[1:]):
            list(map(float, row[1:]))

    readers = {
        "isolarm `csv` parser": parse_with_isolarm,
        "numpy.loadtxt": parse_with_numpy,
        "csv": parse_with_csv,
    }
    print(f"| {rows:,} rows of {columns} numbers | CPU ms |\n| --- | --- |")
    for name, function in readers.items():
        print(f"| {name} | {measure_min_cpu(function) * 1000:.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory with streams/smd/*.csv.gz")
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    compare_parsers(arguments.data)
    print()
    compare_followers(arguments.quick)
