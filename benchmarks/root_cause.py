"""Grouping and root cause on recorded outages, and the time to group many incidents.

DATA/outages has a directory per system. Its labels.json maps the name of each NAME.csv.gz to
`root_service`, `fault_start`, and `seam`, the end of the normal period.
A file depends_on.json, if present, has the call graph.
"""

import argparse
import json
import time
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from msgspec.structs import replace

from _markdown import print_header, print_row
from isolarm.config.loading import Config
from isolarm.correlation import joint, metric_roles, observations, ranking, runs
from isolarm.correlation.correlator import get_event_time
from isolarm.delivery.settings import CorrelationSettings
from isolarm.delivery.test_alert import create_test_alert
from isolarm.offline.replay import Replay, TimedOutput
from isolarm.offline.source_selection import select_sources

VARIANTS = [
    (observations, "RATIO_WEIGHT", 0.0),
    (observations, "RATIO_WEIGHT", 1.0),
    (runs, "ROUTINE_WEIGHT", 0.3),
    (runs, "ROUTINE_WEIGHT", 1.0),
    (ranking, "LAG_FACTOR", 1.0),
    (ranking, "OTHER_ROLE_WEIGHT", 0.0),
    (joint, "RECORD_HALF_LIFE_SECONDS", 3 * 86400.0),
    (joint, "MIN_STREAM_STRENGTH", 0.3),
    (metric_roles, "_SIDE_LABELS", ()),
]
"""Cross-validation chooses among the defaults and these changes of one constant each."""


class Case(NamedTuple):
    system: str
    labels: dict
    config: Config
    outputs: list


def load_cases(directory):
    """Run detection once for each outage, and keep its output."""
    for name, labels in json.loads((directory / "labels.json").read_text()).items():
        overrides = {"by": ("service",), "timezone": "UTC"}
        config, specs = select_sources((str(directory / f"{name}.csv.gz"),), None, None, overrides)
        [source] = Replay(config, specs, print).sources.values()
        yield Case(directory.name, labels, config, list(source.iter_outputs(lambda *_: None)))


def correlate_outputs(config, outputs, **settings):
    alerts = []
    correlation = CorrelationSettings(**{"joint": True} | settings)
    config = config.model_copy(update={"correlation": correlation})
    Replay(config, {}, alerts.append).process_outputs(outputs)
    return [alert for alert in alerts if alert.status == "firing"]


def score_case(case, **settings):
    """Score the last suspects of the largest group after the fault, whose time is not given."""
    fault_start, seam = (datetime.fromisoformat(case.labels[k]) for k in ("fault_start", "seam"))
    alerts = correlate_outputs(case.config, case.outputs, **settings)
    after = [alert for alert in alerts if get_event_time(alert) > fault_start.timestamp()]
    counts = Counter(cases=1, false=len({a.group.id for a in alerts if a.detected_at <= seam}))
    if after:
        sizes = Counter({alert.id: alert.group.id for alert in after}.values())
        group = [alert.group for alert in after if alert.group.id == sizes.most_common(1)[0][0]][-1]
        is_root = [item.labels["service"] == case.labels["root_service"] for item in group.suspects]
        counts.update(detected=1, groups=len(sizes), first=is_root[0], top3=any(is_root[:3]))
        counts.update(likely=group.is_cause_likely, right=group.is_cause_likely and is_root[0])
    return counts


def cross_validate(cases, results, get_fold):
    """Score each fold with the variant that ranks best in the other folds."""
    for case_index, case in enumerate(cases):
        training = [index for index, item in enumerate(cases) if get_fold(item) != get_fold(case)]
        totals = [
            sum(scores[index]["first"] + scores[index]["top3"] for index in training)
            for scores in results
        ]
        # The defaults were chosen with all cases in view, so they must not win ties.
        best = [
            scores for scores, total in zip(results, totals, strict=True) if total == max(totals)
        ]
        summed = sum((scores[case_index] for scores in best), Counter())
        yield Counter({key: count / len(best) for key, count in summed.items()})


def format_row(name, scores):
    counts = sum(scores, Counter())
    rates = [f"{counts[key] / counts['cases']:.0%}" for key in ("detected", "first", "top3")]
    groups = counts["groups"] / max(counts["detected"], 1)
    likely = f"{counts['right']:.0f} of {counts['likely']:.0f}"
    false = counts["false"] / counts["cases"]
    return [name, f"{counts['cases']:.0f}", *rates, f"{groups:.2f}", f"{false:.1f}", likely]


def measure_grouping(config, batch_size):
    """Return the CPU seconds to group and route 1,000 incidents, in batches of `batch_size`."""
    now = datetime(2025, 1, 1, tzinfo=UTC).timestamp()
    template = replace(create_test_alert(now), source="app")
    outputs = [
        TimedOutput(
            now + i // batch_size / 1000, replace(template, id=str(i), labels={"host": str(i)})
        )
        for i in range(1000)
    ]
    started_at = time.process_time()
    alerts = correlate_outputs(config, outputs)
    elapsed = time.process_time() - started_at
    assert alerts[-1].group.incident_count == 1000
    return elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data_directory = parser.parse_args().data
    directories = sorted(path.parent for path in data_directory.glob("outages/*/labels.json"))
    systems = {directory: list(load_cases(directory)) for directory in directories}
    cases = [case for system_cases in systems.values() for case in system_cases]
    results = [list(map(score_case, cases))]
    rows = [format_row("All", results[0])]
    for directory, system_cases in systems.items():
        pairs = zip(cases, results[0], strict=True)
        scores = [counts for case, counts in pairs if case.system == directory.name]
        rows.append(format_row(directory.name, scores))
        if (path := directory / "depends_on.json").exists():
            graph = json.loads(path.read_text())
            scores = [score_case(case, depends_on=graph) for case in system_cases]
            rows.append(format_row(f"{directory.name}, with `depends_on`", scores))
    rows.append(
        format_row("All, `joint: false`", [score_case(case, joint=False) for case in cases])
    )
    for module, name, value in VARIANTS:
        with mock.patch.object(module, name, value):
            results.append(list(map(score_case, cases)))
        rows.append(format_row(f"All, {name} = {value}", results[-1]))
    folds = {
        "system": lambda case: case.system,
        "service": lambda case: case.labels["root_service"],
    }
    for name, get_fold in folds.items():
        rows.append(
            format_row(f"Cross-validated by {name}", cross_validate(cases, results, get_fold))
        )
    columns = (
        "Outages",
        "Detected",
        "First",
        "First three",
        "Groups",
        "False groups",
        "Likely, right",
    )
    print_header("", *columns)
    for row in rows:
        print_row(*row)
    for batch_size in (1000, 1):
        seconds = measure_grouping(cases[0].config, batch_size)
        print(f"1,000 incidents in batches of {batch_size}: {seconds:.2f} s of CPU time")


if __name__ == "__main__":
    main()
