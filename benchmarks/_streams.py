"""Loads labelled streams, and compares alerts with their incidents.

A directory holds NAME.csv.gz files and a labels.json, which gives each file's `scored_from` row and
its `incidents`: the `first` and `last` row, and optionally the `causes`.
"""

import gzip
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

SETS = ("nab", "smd", "smd2", "kpi", "asd", "services", "cloud")
FOLD_COUNT = 4
GRACE_SECONDS = 600
TOP_CAUSES = 3
NAB_FALSE_ALERT_COST = 0.11


@dataclass
class LabelledStream:
    path: Path
    scored_from: int
    incidents: list[dict]

    def __post_init__(self):
        with gzip.open(self.path, "rt") as lines:
            timestamps = [line[:19] for line in lines][1:]
        self.times = np.maximum.accumulate(np.array(timestamps, "datetime64[s]").astype(float))
        self.days = (self.times[-1] - self.times[self.scored_from]) / 86400
        steps = np.diff(self.times)
        self.step = float(np.median(steps[steps > 0]))
        grace = max(round(GRACE_SECONDS / self.step), 1)
        # Each row gets its incident's id, or 0. Adjacent incidents are merged.
        covered = np.zeros(len(self.times), bool)
        scored = [incident for incident in self.incidents if incident["last"] >= self.scored_from]
        for incident in scored:
            covered[max(incident["first"] - grace, 0) : incident["last"] + grace + 1] = True
        self.incident_ids = np.cumsum(np.diff(covered, prepend=False) & covered) * covered
        self.causes = {}
        for incident in scored:
            true_causes = self.causes.setdefault(self.incident_ids[incident["first"]], set())
            true_causes.update(incident.get("causes", ()))

    def read_values(self):
        """Return a row per timestamp and a column per metric; NaN is a missing value."""
        with gzip.open(self.path, "rt") as lines:
            rows = [line.rstrip().split(",")[1:] for line in lines][1:]
        return np.array([[float(cell or "nan") for cell in row] for row in rows])

    def find_row(self, time):
        """Return the index of the last row before `time`."""
        return int(self.times.searchsorted(time)) - 1

    def count_outcomes(self, alerts):
        """Return counts that can be summed over streams. `alerts` are (row, causes) pairs."""
        alerts = [(row, causes) for row, causes in alerts if row >= self.scored_from]
        incident_ids = [self.incident_ids[row] for row, _ in alerts]
        counts = Counter(
            incidents=len(self.causes),
            caught=len(set(incident_ids) - {0}),
            false=incident_ids.count(0),
        )
        counts["days"], counts["nab windows"] = self.days, len(self.incidents)
        counts["nab"] = self._score_nab([row for row, _ in alerts])
        for incident_id, (_, causes) in zip(incident_ids, alerts, strict=True):
            if true_causes := self.causes.get(incident_id):
                counts["cause slots"] += TOP_CAUSES
                counts["correct causes"] += len(true_causes.intersection(causes[:TOP_CAUSES]))
        return counts

    def _score_nab(self, rows):
        """Score by NAB's standard profile: up to 2 per window, minus false alert costs."""
        total, caught = 0.0, set()
        for row in sorted(rows):
            earlier = [incident for incident in self.incidents if incident["first"] <= row]
            if not earlier:
                total -= NAB_FALSE_ALERT_COST
                continue
            first, last = earlier[-1]["first"], earlier[-1]["last"]
            if row > last:
                total -= NAB_FALSE_ALERT_COST * np.tanh(2.5 * (row - last) / max(last - first, 1))
            elif first not in caught:
                caught.add(first)
                total += 1 + np.tanh(2.5 * (last + 1 - row) / (last + 1 - first)) / np.tanh(2.5)
        return total


def load_streams(directory):
    labels = json.loads((directory / "labels.json").read_text())
    return [
        LabelledStream(directory / f"{name}.csv.gz", entry["scored_from"], entry["incidents"])
        for name, entry in labels.items()
    ]


def sum_counts(counters):
    total = Counter()
    for counter in counters:
        total.update(counter)
    return total


def assign_folds(set_names):
    """Return a fold for each file, so that every fold has a quarter of the files of each set."""
    return [index % FOLD_COUNT for index in range(len(set_names))]


def compute_f1(counts):
    return 2 * counts["caught"] / (counts["incidents"] + counts["caught"] + counts["false"])


def compute_nab_score(counts):
    return 50 * counts["nab"] / counts["nab windows"]
