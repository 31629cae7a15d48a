"""Measures alert quality out of fold, and with one detector plugin left out.

Each file is scored by `Detection` with the weights that `fit_weights --folds` fitted without it.
Each row is one window, whereas `isolarm replay` first aggregates the rows of irregular files.
"""

import argparse
import gzip
import json
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np

from _markdown import print_header, print_row
from _streams import SETS, assign_folds, compute_f1, compute_nab_score, load_streams, sum_counts
from isolarm.api import Series
from isolarm.engine.detection import model
from isolarm.engine.detection.settings import DEFAULT_DETECTORS, DetectSettings
from isolarm.engine.detection.source import Detection
from isolarm.engine.events import WindowBatch, WindowTable
from isolarm.state import State


def score_stream(stream, weights, settings):
    model.VOTE_WEIGHTS = weights
    with gzip.open(stream.path, "rt") as lines:
        metrics = tuple(map(Series, next(lines).rstrip().split(",")[1:]))
    is_learnable = np.ones(len(stream.times), bool)
    batch = WindowBatch((), metrics, stream.times, stream.read_values(), is_learnable)
    detection = Detection("stream", stream.step, ZoneInfo("UTC"), settings, State(keep=False))
    alerts = detection.score_windows(WindowTable.from_batches([batch]), stream.times[-1])
    return stream.count_outcomes(
        (stream.find_row(alert.detected_at.timestamp()), [cause.metric for cause in alert.causes])
        for alert in alerts
        if alert.event == "opened"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds streams/nab and the rest")
    parser.add_argument("--folds", type=Path, required=True, help="from fit_weights --folds")
    parser.add_argument("--without", help="the default detector plugin to leave out")
    options = parser.parse_args()
    fold_weights = json.loads(options.folds.read_text())
    detectors = [section for section in DEFAULT_DETECTORS if section["type"] != options.without]
    settings = DetectSettings(detectors=detectors)
    streams = [
        (name, stream) for name in SETS for stream in load_streams(options.data / "streams" / name)
    ]
    counts = {name: [] for name in SETS}
    for (name, stream), fold in zip(streams, assign_folds(streams), strict=True):
        counts[name].append(score_stream(stream, fold_weights[fold], settings))
    totals = {name: sum_counts(file_counts) for name, file_counts in counts.items()}
    print_header(
        "Data", "Incidents", "Caught", "False", "False a week", "F1", "NAB score", "Causes"
    )
    for name, total in totals.items():
        print_row(
            name,
            total["incidents"],
            total["caught"],
            total["false"],
            f"{7 * total['false'] / total['days']:.2f}",
            f"{compute_f1(total):.2f}",
            f"{compute_nab_score(total):.1f}" if name == "nab" else "",
            f"{total['correct causes'] / total['cause slots']:.2f}" if total["cause slots"] else "",
        )
    print_row("Mean", *[""] * 4, f"{np.mean(list(map(compute_f1, totals.values()))):.3f}", "", "")


if __name__ == "__main__":
    main()
