"""Lines per CPU-second through the whole process, beside mtail and Drain3; and peak memory.

Needs Debian's `mtail`, and `pip install drain3`.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

from log_lines import FORMATS, generate_lines

DAY = 86400
START_UP_LINES = 500
ISOLARM = [sys.executable, "-m", "isolarm"]
MTAIL_PROGRAMS = {
    "access": r"""
counter requests by status
counter bytes_sent
/^(?P<client>\S+) \S+ \S+ \[(?P<date>[^\]]+)\] "(?P<method>[A-Z]+) (?P<path>\S+) [^"]*" (?P<status>\d{3}) (?P<bytes>\d+) "[^"]*" "[^"]*" (?P<latency>\d+\.\d+)$/ {
  requests[$status]++
  bytes_sent += $bytes
}
""",  # noqa: E501
    "json": r"""
counter records by level
gauge latency
/"level": "(?P<level>\w+)"/ {
  records[$level]++
}
/"latency_ms": (?P<latency>\d+\.\d+)/ {
  latency = $latency
}
""",
}
DRAIN3 = r"""
import sys
from drain3 import TemplateMiner
from drain3.masking import MaskingInstruction
from drain3.template_miner_config import TemplateMinerConfig

lean = sys.argv[2] == "lean"
masks = [r"\d+"] if lean else [r"\b\d+(\.\d+){3}\b", r"\b[0-9a-f]{8,}\b", r"\b\d+\b"]
config = TemplateMinerConfig()
config.masking_instructions = [MaskingInstruction(mask, "*") for mask in masks]
miner = TemplateMiner(config=config)
for line in open(sys.argv[1]):
    miner.add_log_message(line.partition(": ")[2] if lean else line)
"""


class ResourceUsage(NamedTuple):
    seconds: float
    peak_mib: float


def start_process(*command: object) -> subprocess.Popen[bytes]:
    devnull = subprocess.DEVNULL
    return subprocess.Popen(list(map(str, command)), stdout=devnull, stderr=devnull)


def wait_for_usage(process: subprocess.Popen[bytes]) -> ResourceUsage:
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{process.args!r} exited with status {process.returncode}")
    return ResourceUsage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def read_line_count(windows: Path) -> float:
    rows = csv.reader(windows.read_text().split("\n")[:-1] if windows.exists() else [])
    return sum(float(value) for _, _, metric, value in rows if metric == "lines")


def run_replay(log: Path, count: int) -> ResourceUsage:
    windows = log.with_suffix(".csv")
    usage = wait_for_usage(
        start_process(*ISOLARM, "replay", log, "--timezone", "UTC", "--windows", windows)
    )
    assert read_line_count(windows) == count
    return usage


def run_daemon(log: Path, count: int) -> ResourceUsage:
    with tempfile.TemporaryDirectory() as directory:
        config, windows = Path(directory, "isolarm.yaml"), Path(directory, "windows.csv")
        sources = {"app": {"type": "file", "paths": [str(log)]}}
        config.write_text(json.dumps({"web": False, "timezone": "UTC", "sources": sources}))
        process = start_process(*ISOLARM, "run", "-c", config, "--windows", windows)
        deadline = time.monotonic() + 600
        while read_line_count(windows) < count and time.monotonic() < deadline:
            time.sleep(0.5)
        process.terminate()
        usage = wait_for_usage(process)
        assert read_line_count(windows) == count
        return usage


def run_drain3(log: Path, _count: int) -> ResourceUsage:
    """Run Drain3 on whole lines, with masks for addresses, hex ids and numbers."""
    return wait_for_usage(start_process(sys.executable, "-c", DRAIN3, log, "whole"))


def run_drain3_lean(log: Path, _count: int) -> ResourceUsage:
    """Run Drain3 on messages only, with one mask for digits."""
    return wait_for_usage(start_process(sys.executable, "-c", DRAIN3, log, "lean"))


def run_mtail(log: Path, _count: int) -> ResourceUsage:
    program = log.with_suffix(".mtail")
    program.write_text(MTAIL_PROGRAMS[log.stem])
    loopback_flags = ["-address", "127.0.0.1", "-port", "0", "-logtostderr"]
    return wait_for_usage(
        start_process("mtail", "-one_shot", *loopback_flags, "-progs", program, "-logs", log)
    )


def write_log(directory: Path, log_format: str, count: int, seconds: float) -> Path:
    directory.mkdir(exist_ok=True)
    end = time.time() - 300
    with (log := directory / f"{log_format}.log").open("w") as file:
        file.writelines(generate_lines(log_format, count, end - seconds, end))
    return log


def repeat_over_days(log: Path, days: int) -> Path:
    """Write `days` date-shifted copies of `log`, in chunks: a child's peak RSS includes ours."""
    with (output_path := log.with_stem("days")).open("wb") as out:
        for days_back in reversed(range(days)):
            with log.open("rb") as file:
                while lines := file.readlines(1 << 20):
                    text = b"".join(lines)
                    for day in sorted({lines[0][:10], lines[-1][:10]}):
                        earlier = date.fromisoformat(day.decode()) - timedelta(days_back)
                        text = text.replace(day, earlier.isoformat().encode())
                    out.write(text)
    return output_path


def measure_speed(directory: Path, log_formats: list[str], count: int, repeats: int) -> None:
    print("| Lines | Bytes | replay | daemon | Peer | Peer's rate | replay/peer | daemon/peer |")
    print("| --- | --: | --: | --: | --- | --: | --: | --: |")
    for log_format in log_formats:
        small = write_log(directory / "small", log_format, START_UP_LINES, 120)
        fifth = write_log(directory / "fifth", log_format, count // 5, DAY / 5)
        large = write_log(directory, log_format, count, DAY)
        run_replay(fifth, count // 5)  # warms the numba cache

        peers = [run_mtail] if log_format in MTAIL_PROGRAMS else []
        peers += [run_drain3, run_drain3_lean] if log_format == "text" else []
        rates = {}
        for run in (run_replay, run_daemon, *peers):
            log, lines = (fifth, count // 5) if run in peers else (large, count)
            start_up = min(run(small, START_UP_LINES).seconds for _ in range(repeats))
            total = min(run(log, lines).seconds for _ in range(repeats))
            rates[run] = (lines - START_UP_LINES) / (total - start_up)
        own = [rates[run_replay], rates[run_daemon]]
        for peer in peers or [None]:
            cells = [log_format, large.stat().st_size // count, *(f"{rate:,.0f}" for rate in own)]
            if peer:
                cells += [peer.__name__.removeprefix("run_"), f"{rates[peer]:,.0f}"]
                cells += [f"{rate / rates[peer]:.1f}" for rate in own]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


def measure_memory(directory: Path, count: int) -> None:
    print("\n| Lines | Days | replay, MiB | daemon, MiB |\n| --: | --: | --: | --: |")
    day = write_log(directory, "text", count, DAY)
    for days in (1, 10):
        log = repeat_over_days(day, days)
        peaks = (f"{run(log, count * days).peak_mib:.0f}" for run in (run_replay, run_daemon))
        print(f"| {count * days:,} | {days} | {' | '.join(peaks)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--repeats", type=int, default=1, help="report the fastest of this many runs"
    )
    parser.add_argument("--only", choices=[*FORMATS, "memory"], action="append")
    arguments = parser.parse_args()
    selected, count = arguments.only or [*FORMATS, "memory"], 1_000_000
    with tempfile.TemporaryDirectory() as directory:
        if log_formats := [name for name in selected if name in FORMATS]:
            measure_speed(Path(directory), log_formats, count, arguments.repeats)
        if "memory" in selected:
            measure_memory(Path(directory), count)


if __name__ == "__main__":
    main()
