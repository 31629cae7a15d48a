"""Counts forecast incidents on recorded streams, under bounds that they never reach.

Each metric gets an upper limit above its maximum, by a fraction of its range, so every incident is
false. The directories are those of `alert_quality.py`.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

from _markdown import print_header, print_row
from isolarm.api import Series
from isolarm.engine.detection.settings import DetectSettings
from isolarm.engine.events import WindowBatch, WindowTable
from isolarm.engine.forecast.forecaster import Forecaster
from isolarm.state import State

MARGINS = (0.02, 0.1, 0.5)
WEEK = 7 * 86400


def measure_file(path):
    """Return the weeks of all its varying series, followed by the incident count at each margin."""
    with gzip.open(path, "rt") as file:
        lines = file.readlines()[1:]
    times = np.array([line[:19] for line in lines], "datetime64[s]").astype(float)
    times, rows = np.unique(times, return_index=True)
    values = np.genfromtxt(lines, delimiter=",")[rows, 1:]
    maxima, ranges = (
        np.nanmax(values, axis=0),
        np.nanmax(values, axis=0) - np.nanmin(values, axis=0),
    )
    values, maxima, ranges = values[:, ranges > 0], maxima[ranges > 0], ranges[ranges > 0]
    metrics = tuple(Series(f"m{column}") for column in range(values.shape[1]))
    table = WindowTable.from_batches([WindowBatch((), metrics, times, values, times > 0)])
    results = [len(metrics) * np.ptp(times) / WEEK]
    for margin in MARGINS:
        limits = (maxima + margin * ranges).tolist()
        rules = {f"m{column}": {"limits": {"max": limit}} for column, limit in enumerate(limits)}
        step, settings = np.median(np.diff(times)), DetectSettings(metrics=rules)
        alerts = Forecaster("app", step, settings, State(keep=False)).score_windows(table)
        results.append(sum(alert.event == "opened" for _, alert in alerts))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory with streams/")
    paths = sorted(parser.parse_args().data.glob("streams/*/*.csv.gz"))
    weeks, *counts = np.sum([measure_file(path) for path in paths], axis=0)
    print_header("Bound above the maximum", "Series-weeks", "Incidents", "Per series and year")
    for margin, count in zip(MARGINS, counts, strict=True):
        cells = f"{weeks:,.0f}", f"{count:.0f}", f"{count / weeks * 365 / 7:.2f}"
        print_row(f"{margin:.0%} of the range", *cells)


if __name__ == "__main__":
    main()
