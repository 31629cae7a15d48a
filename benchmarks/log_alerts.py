"""False alerts on synthetic logs with chronic errors and no fault; and the cost of a sparse log.

The comparison is the rule that alerts on an ERROR line after 30 minutes without one.
"""

import argparse
import itertools
import json
import random
import string
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from logs import DAY, ISOLARM, start_process, wait_for_usage

START = 1_700_006_400
HOUR, WEEK = 3600, 7 * DAY
RULE_QUIET_SECONDS = 1800
Events = Iterator[tuple[float, str]]


def generate_times(rng: random.Random, interval: float, seconds: float) -> Iterator[float]:
    """Yield the times of a Poisson process with a mean `interval`."""
    now = 0.0
    while (now := now + rng.expovariate(1 / interval)) < seconds:
        yield now


def make_messages(rng: random.Random, count: int) -> list[str]:
    words = ("".join(rng.choices(string.ascii_lowercase[6:], k=7)) for _ in itertools.count())
    return [f"ERROR {' '.join(itertools.islice(words, 4))}" for _ in range(count)]


def generate_errors(
    rng: random.Random, seconds: float, interval: float, kinds: int, mean_lines: float = 1.0
) -> Events:
    """Yield errors of `kinds` templates with Zipf frequencies, in clusters of geometric size."""
    messages, weights = make_messages(rng, kinds), [1 / rank for rank in range(1, kinds + 1)]
    for time in generate_times(rng, interval, seconds):
        [message] = rng.choices(messages, weights)
        yield time, message
        while rng.random() > 1 / mean_lines:
            yield (time := time + rng.random()), message


def generate_exceptions(rng: random.Random, seconds: float) -> Events:
    for time, message in generate_errors(rng, seconds, HOUR, 8):
        frame = f'  File "/srv/app.py", line 9, in {message.split()[1]}'
        yield time, f"{message}\nTraceback (most recent call last):\n{frame}\nOSError: reset"


def generate_nightly_errors(rng: random.Random, seconds: float) -> Events:
    for day in range(int(seconds // DAY)):
        for line in range(rng.randrange(150, 250)):
            yield day * DAY + 3 * HOUR + line, f"ERROR backup cannot read file {line}"


SCENARIOS: dict[str, Callable[[random.Random, float], Events]] = {
    "3 kinds, 2 a minute": lambda rng, seconds: generate_errors(rng, seconds, 30, 3),
    "5 kinds, 1 an hour": lambda rng, seconds: generate_errors(rng, seconds, HOUR, 5),
    "5 kinds, 4 a day": lambda rng, seconds: generate_errors(rng, seconds, 6 * HOUR, 5),
    "300 kinds, 2 an hour": lambda rng, seconds: generate_errors(rng, seconds, HOUR / 2, 300),
    "10 kinds, 2 clusters of about 3 lines an hour": (
        lambda rng, seconds: generate_errors(rng, seconds, HOUR / 2, 10, mean_lines=3)
    ),
    "8 kinds with stack traces, 1 an hour": generate_exceptions,
    "A nightly job with 200 errors": generate_nightly_errors,
}


def write_log(path: Path, events: list[tuple[float, str]]) -> Path:
    with path.open("w") as file:
        for offset, line in sorted(events):
            file.write(f"{datetime.fromtimestamp(START + int(offset), UTC).isoformat()} {line}\n")
    return path


def replay_alert_times(log: Path) -> list[float]:
    """Return the seconds from START at which each incident opened."""
    output = subprocess.check_output([*ISOLARM, "replay", log, "--json"], stderr=subprocess.DEVNULL)
    times = {alert["id"]: alert["detected_at"] for alert in map(json.loads, output.splitlines())}
    return [datetime.fromisoformat(time).timestamp() - START for time in times.values()]


def measure_false_alerts(directory: Path, weeks: int, seeds: int) -> None:
    print("| Chronic errors | False alerts a week | After the first 3 days | The ERROR rule |")
    print("| --- | --: | --: | --: |")
    seconds = weeks * WEEK
    for name, generate in SCENARIOS.items():
        alert_times, rule_count = [], 0
        for seed in range(seeds):
            rng = random.Random(f"{name} {seed}")
            errors = sorted(generate(rng, seconds))
            routine = [(t, f"INFO served order {t:.0f}") for t in generate_times(rng, 30, seconds)]
            alert_times += replay_alert_times(write_log(directory / "app.log", errors + routine))
            times = [0.0, *(time for time, _ in errors)]
            rule_count += sum(b - a >= RULE_QUIET_SECONDS for a, b in itertools.pairwise(times))
        later_rate = sum(time > 3 * DAY for time in alert_times) / seeds / (weeks - 3 / 7)
        rates = len(alert_times) / seeds / weeks, later_rate, rule_count / seeds / weeks
        print(f"| {name} | {' | '.join(f'{rate:.2f}' for rate in rates)} |", flush=True)


def measure_sparse_log(directory: Path) -> None:
    events = [(index * DAY / 2, f"INFO backup {index} finished") for index in range(730)]
    short, year = write_log(directory / "a.log", events[:4]), write_log(directory / "b.log", events)
    # The first run fills the kernel cache.
    _, start_up, total = (
        wait_for_usage(start_process(*ISOLARM, "replay", log)).seconds
        for log in (year, short, year)
    )
    print(f"\nA year of 730 lines: {total - start_up:.1f} CPU seconds after start-up")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weeks", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", choices=["chronic", "sparse"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.only != "sparse":
            measure_false_alerts(Path(directory), arguments.weeks, arguments.seeds)
        if arguments.only != "chronic":
            measure_sparse_log(Path(directory))


if __name__ == "__main__":
    main()
