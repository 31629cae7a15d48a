"""Measures the CPU time of `replay`, `parse` and `score` on tiny inputs and on unusual ones."""

import gzip
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

RNG = np.random.default_rng(0)


def generate_times(count: int, step: int = 60) -> list[str]:
    return [
        str(timestamp)
        for timestamp in np.datetime64("2026-03-13T00:00:00") + step * np.arange(count)
    ]


def generate_table(rows: int, columns: int) -> Iterator[str]:
    yield ",".join(["time", *(f"m{column}" for column in range(columns))])
    for timestamp, row in zip(
        generate_times(rows), RNG.random((rows, columns)).round(3).tolist(), strict=True
    ):
        yield ",".join([timestamp, *map(str, row)])


def generate_log(count: int, step: int = 60, suffix: str = "") -> Iterator[str]:
    for number, timestamp in enumerate(generate_times(count, step)):
        message = f"user {number} paid n={number % 9} in {number % 500} ms{suffix}"
        yield f"{timestamp} INFO shop.Cart: {message}"


def generate_spreadsheet(rows: int) -> Iterator[str]:
    yield "date;time;sales;wait"
    for timestamp, fraction in zip(generate_times(rows, 1), RNG.random(rows).tolist(), strict=True):
        cells = f"{fraction * 1e4:,.2f};{fraction * 900:.1f} {'ms' if fraction > 0.5 else 'us'}"
        yield f"{timestamp.replace('T', ';')};{cells.translate(str.maketrans(',.', '.,'))}"


def generate_irregular_table(rows: int) -> Iterator[str]:
    yield "time,value"
    for timestamp in (1.7e9 + np.cumsum(RNG.lognormal(4, 2, rows))).tolist():
        yield f"{timestamp:.0f},{RNG.random():.3f}"


def generate_nested_object(depth: int) -> object:
    return (
        {key: generate_nested_object(depth - 1) for key in "ab"}
        if depth
        else round(RNG.random(), 2)
    )


def write_lines(path: Path, lines: Iterable[str]) -> Path:
    path.parent.mkdir(exist_ok=True)
    data = "".join(f"{line}\n" for line in lines).encode()
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)
    return path


def generate_cases(directory: Path) -> Iterator[tuple[str, Path, list[str]]]:
    """Yield the name and path of each input, with the commands to run on it."""
    logs, tables = ["replay", "parse"], ["replay", "parse", "score"]
    yield (
        "Table, 40 rows of 3 numbers",
        write_lines(directory / "tiny.csv", generate_table(40, 3)),
        tables,
    )
    yield "Log, 40 lines", write_lines(directory / "tiny.log", generate_log(40)), logs
    yield (
        "Table, 100 rows of 5,000",
        write_lines(directory / "wide.csv", generate_table(100, 5000)),
        tables,
    )
    yield (
        "Spreadsheet with `1.234,5` and units, 200,000 rows, `--step 1h`",
        write_lines(directory / "sheet.csv", generate_spreadsheet(200_000)),
        ["replay --step 1h", "parse", "score"],
    )
    yield (
        "Table, 5,000 irregular times",
        write_lines(directory / "odd.csv", generate_irregular_table(5000)),
        tables,
    )
    yield (
        "Log in gzip, 100,000 lines",
        write_lines(directory / "app.log.gz", generate_log(100_000, 1)),
        logs,
    )
    yield (
        "Log, 500 lines of 50 kB",
        write_lines(directory / "long.log", generate_log(500, 60, " word" * 10**4)),
        logs,
    )
    entries = (
        json.dumps({"time": timestamp, "msg": "ready", "a": generate_nested_object(7)})
        for timestamp in generate_times(4000, 1)
    )
    yield (
        "JSON, 4,000 lines of 128 keys, 8 deep",
        write_lines(directory / "deep.json", entries),
        logs,
    )
    for number in range(1000):
        write_lines(directory / f"many/{number}x.log.gz", generate_log(100))
    yield "1,000 logs in gzip, 100 lines each", directory / "many", logs


def measure_cpu_seconds(command: str, path: Path) -> float:
    """Return the process's CPU time."""
    arguments = [sys.executable, "-m", "isolarm", *command.split(), str(path)]
    before = sum(os.times()[2:4])
    with tempfile.TemporaryFile() as output:
        subprocess.run(arguments, stdout=output, stderr=output, check=True)
    return sum(os.times()[2:4]) - before


if __name__ == "__main__":
    print("| CPU seconds | `replay` | `parse` | `score` |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        for name, path, commands in generate_cases(Path(scratch)):
            cells = [f"{measure_cpu_seconds(command, path):.1f}" for command in commands]
            print(f"| {' | '.join([name, *cells, ''][:4])} |", flush=True)
