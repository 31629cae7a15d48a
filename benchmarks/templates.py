"""Template grouping accuracy and speed, beside Drain3.

    python benchmarks/templates.py --data DIR [--quick]

DIR/logs holds loghub's *_structured.csv files. A line is correct when the lines that share its
template are exactly those that share its EventId.
"""

import argparse
import csv
import json
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

from drain3 import TemplateMiner
from drain3.masking import MaskingInstruction
from drain3.template_miner_config import TemplateMinerConfig

LINES_PER_SECOND = 20


def run_isolarm(*arguments):
    """Run the command; return its output and CPU time."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-m", "isolarm", *arguments]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return output, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def make_drain():
    config = TemplateMinerConfig()
    config.masking_instructions = [
        MaskingInstruction(r"\b\d{1,3}(?:\.\d{1,3}){3}\b", "IP"),
        MaskingInstruction(r"\b0x[0-9a-fA-F]+\b", "HEX"),
        MaskingInstruction(r"(?<![A-Za-z0-9])[-+]?\d+(?![A-Za-z0-9])", "NUMBER"),
    ]
    return TemplateMiner(config=config)


def compute_accuracy(predicted, expected):
    pairs = Counter(zip(predicted, expected, strict=True))
    sizes, expected_sizes = Counter(predicted), Counter(expected)
    correct = (count for (a, b), count in pairs.items() if sizes[a] == count == expected_sizes[b])
    return sum(correct) / len(expected)


def compare_accuracy(systems, path):
    print("| System | isolarm | Drain3 |\n| --- | --- | --- |")
    scores = []
    for name, rows in systems.items():
        messages, expected = [row["Content"] for row in rows], [row["EventId"] for row in rows]
        path.write_text("".join(f"{message}\n" for message in messages))
        output, _ = run_isolarm("parse", path, "--json")
        isolarm_result = [json.loads(line)["template_id"] for line in output.splitlines()]
        drain = make_drain()
        drain_result = [drain.add_log_message(message)["cluster_id"] for message in messages]
        scores.append(
            (compute_accuracy(isolarm_result, expected), compute_accuracy(drain_result, expected))
        )
        print(f"| {name} | {scores[-1][0]:.3f} | {scores[-1][1]:.3f} |")
    isolarm_result, drain_result = (
        sum(column) / len(scores) for column in zip(*scores, strict=True)
    )
    print(f"| Mean | {isolarm_result:.3f} | {drain_result:.3f} |")


def generate_messages(systems, count):
    """Sample `count` messages from all systems, randomizing numbers of 3 or more digits."""
    rng = random.Random(0)
    layouts = [re.split(r"\b\d{3,}\b", row["Content"]) for rows in systems.values() for row in rows]
    return [
        first + "".join(f"{rng.randrange(100, 99_999)}{part}" for part in rest)
        for first, *rest in rng.choices(layouts, k=count)
    ]


def time_replay(messages, path):
    with path.open("w") as log:
        for index, message in enumerate(messages):
            timestamp = datetime.fromtimestamp(1_700_000_000 + index / LINES_PER_SECOND, UTC)
            log.write(f"{timestamp.isoformat(timespec='milliseconds')} INFO {message}\n")
    return min(run_isolarm("replay", path, "--json")[1] for _ in range(3))


def compare_speed(systems, path, count):
    messages = generate_messages(systems, count)
    small_count = count // 100
    start_up = time_replay(messages[:small_count], path)
    isolarm_result = (count - small_count) / (time_replay(messages, path) - start_up)
    drain, started_at = make_drain(), time.process_time()
    for message in messages[: count // 5]:
        drain.add_log_message(message)
    drain_result = count // 5 / (time.process_time() - started_at)
    print("\n| Lines a CPU-second | isolarm replay | Drain3 | Ratio |\n| --- | --- | --- | --- |")
    ratio = isolarm_result / drain_result
    print(f"| {count:,} lines | {isolarm_result:,.0f} | {drain_result:,.0f} | {ratio:.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds logs/")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    systems = {
        file.name.split("_")[0]: list(csv.DictReader(file.read_text().splitlines()))
        for file in sorted(options.data.glob("logs/*_structured.csv"))
    }
    if not systems:
        parser.error(f"no logs/*_structured.csv in {options.data}")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "sample.log")
        compare_accuracy(systems, path)
        compare_speed(systems, path, 200_000 if options.quick else 1_000_000)


if __name__ == "__main__":
    main()
