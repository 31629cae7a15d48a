"""Measures the accuracy of `isolarm replay`, with default options, on labelled streams."""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import numpy as np

from _markdown import print_header, print_row
from _streams import SETS, compute_f1, compute_nab_score, load_streams, sum_counts

RESAMPLES = 1000


def replay_stream(stream):
    command = [Path(sys.executable).with_name("isolarm"), "replay", stream.path, "--json"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return stream.count_outcomes(
        (
            stream.find_row(datetime.fromisoformat(alert["detected_at"]).timestamp()),
            [cause["metric"] for cause in alert["causes"]],
        )
        for alert in map(json.loads, output.splitlines())
        if alert["event"] == "opened"
    )


def format_with_interval(metric, file_counts, digits):
    """Format `metric` with its 90% bootstrap interval over the files."""
    draws = np.random.default_rng(0).integers(len(file_counts), size=(RESAMPLES, len(file_counts)))
    estimates = [metric(sum_counts(file_counts[index] for index in draw)) for draw in draws]
    low, high = np.quantile(estimates, [0.05, 0.95])
    return f"{metric(sum_counts(file_counts)):.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds streams/nab and the rest")
    data = parser.parse_args().data / "streams"
    print_header(
        "Data", "Files", "Incidents", "Caught", "False a week", "F1", "NAB score", "Causes"
    )
    for group in SETS:
        streams = load_streams(data / group)
        with ThreadPoolExecutor(2) as pool:
            file_counts = list(pool.map(replay_stream, streams))
        total = sum_counts(file_counts)
        print_row(
            group,
            len(streams),
            total["incidents"],
            total["caught"],
            f"{7 * total['false'] / total['days']:.2f}",
            format_with_interval(compute_f1, file_counts, 2),
            format_with_interval(compute_nab_score, file_counts, 1) if group == "nab" else "",
            f"{total['correct causes'] / total['cause slots']:.2f}" if total["cause slots"] else "",
        )


if __name__ == "__main__":
    main()
