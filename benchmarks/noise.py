"""Counts false alerts on stationary noise, against the default budget of one a week."""

import argparse
from zoneinfo import ZoneInfo

import numpy as np

from _markdown import print_header, print_row
from _scenarios import NOISES
from isolarm.api import Series
from isolarm.engine.detection.settings import DetectSettings
from isolarm.engine.detection.source import Detection
from isolarm.engine.events import WindowBatch, WindowTable
from isolarm.state.scopes import State

DAY, WARM_UP_DAYS = 86400, 2
SHAPES = {
    "10 s": (10, 9, 1, 1, 2),
    "1 min": (60, 16, 1, 1, 4),
    "5 min": (300, 23, 1, 1, 8),
    "1 min, 10 metrics": (60, 9, 10, 1, 4),
    "5 min, 50 streams": (300, 5, 1, 50, 1),
}
"""The step, days, metrics per stream, streams per source, and number of sources."""


def simulate_source(sample_noise, step, days, metrics, streams, seed):
    """Return the start, in days, and the stream of each incident that one source opens."""
    rng = np.random.default_rng([seed, step, metrics])
    starts = step * np.arange(days * DAY // step, dtype=float)
    names = tuple(Series(f"m{index}") for index in range(metrics))
    closed = [
        WindowBatch(
            (("host", str(host)),),
            names,
            starts,
            sample_noise(rng, (len(starts), metrics)).astype(float),
            np.ones(len(starts), bool),
        )
        for host in range(streams)
    ]
    detection = Detection("noise", step, ZoneInfo("UTC"), DetectSettings(), State(keep=False))
    opened = (
        alert
        for alert in detection.score_windows(WindowTable.from_batches(closed), days * DAY)
        if alert.event == "opened"
    )
    return [(alert.started_at.timestamp() / DAY, alert.labels["host"]) for alert in opened]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=1, help="multiplies the number of sources")
    repeat = parser.parse_args().repeat
    print_header("Noise", *SHAPES, "Streams that alert in warm-up")
    for name, sample_noise in NOISES.items():
        cells, early, total = [], 0, 0
        for step, days, metrics, streams, sources in SHAPES.values():
            seeds = range(sources * repeat)
            runs = [
                simulate_source(sample_noise, step, days, metrics, streams, seed) for seed in seeds
            ]
            late = sum(day >= WARM_UP_DAYS for run in runs for day, _ in run)
            cells.append(f"{late} in {len(runs) * (days - WARM_UP_DAYS) / 7:.2g}")
            if streams == 1:
                early += sum(any(day < WARM_UP_DAYS for day, _ in run) for run in runs)
                total += len(runs)
        print_row(name, *cells, f"{early} of {total}")


if __name__ == "__main__":
    main()
