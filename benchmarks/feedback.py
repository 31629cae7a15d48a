"""Measures the effect of feedback, given from the labels as each incident resolves."""

import argparse
import time
from dataclasses import replace
from datetime import UTC
from functools import partial
from pathlib import Path

from _markdown import print_header, print_row
from _streams import SETS, load_streams, sum_counts
from isolarm.delivery.silencer import Silencer
from isolarm.engine.detection.source import Detection
from isolarm.engine.events import WindowTable
from isolarm.engine.pipeline import Pipeline
from isolarm.engine.settings import SourceSettings
from isolarm.registry import get_default_registry
from isolarm.state.scopes import State

FEEDBACK_INTERVAL = 32
"""Feedback is delayed by at most this many windows."""


class LabelledDetection(Detection):
    """Gives feedback from the labels, and records each incident's first sent row in `sent`."""

    def __init__(self, stream, use_feedback, context):
        source, settings, step, state, _ = context
        super().__init__(source, step, settings.zone, settings.detect, state)
        self.stream, self.use_feedback = stream, use_feedback
        self.step, self.sent = step, {}

    def score_windows(self, table, until):
        for batch in table.iter_batches():
            size = FEEDBACK_INTERVAL if self.use_feedback else len(batch.starts)
            for start in range(0, len(batch.starts), size):
                rows = slice(start, start + size)
                columns = {key: getattr(batch, key)[rows] for key in ("starts", "values", "learn")}
                part = replace(batch, **columns)
                self.handle_alerts(
                    super().score_windows(
                        WindowTable.from_batches([part]), part.starts[-1] + self.step
                    )
                )
        self.handle_alerts(super().score_windows(WindowTable.from_batches([]), until))
        return []

    def handle_alerts(self, alerts):
        for alert in alerts:
            if alert.muted:
                continue
            # A muted incident that escalates is sent at the last window of its chart.
            escalated_at = alert.event == "escalated" and alert.charts[0].times[-1] + self.step
            row = self.stream.find_row(escalated_at or alert.detected_at.timestamp())
            row = self.sent.setdefault(alert.id, row)
            if self.use_feedback and alert.event == "resolved" and row >= self.stream.scored_from:
                self.record_feedback(
                    alert, "real" if self.stream.incident_ids[row] else "false", None
                )


class NullHandler:
    silencer = Silencer([], UTC, State(keep=False))

    def handle_alerts(self, alerts, *, announce):
        pass


def evaluate_stream(stream, use_feedback):
    section = {"type": "file", "paths": [str(stream.path)], "timezone": "UTC"}
    spec, now = get_default_registry().create_spec("source", section, SourceSettings), time.time()
    arguments = "stream", spec.options, get_default_registry(), State(keep=False), NullHandler()
    pipeline = Pipeline(
        *arguments, sort_tables=True, create_scorer=partial(LabelledDetection, stream, use_feedback)
    )
    for batch in spec.create().history():
        pipeline.ingest(batch, now)
    list(pipeline.finish(now))
    return stream.count_outcomes((row, []) for row in pipeline.scorer.sent.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds streams/nab and the rest")
    data = parser.parse_args().data / "streams"
    print_header("Data", "False alerts", "With verdicts", "Fewer", "Recall", "With verdicts")
    totals = {}
    for group in SETS:
        streams = load_streams(data / group)
        totals[group] = [
            sum_counts(evaluate_stream(stream, flag) for stream in streams)
            for flag in (False, True)
        ]
    totals["All"] = [sum_counts(column) for column in zip(*totals.values(), strict=True)]
    for group, (before, after) in totals.items():
        recalls = (f"{counts['caught'] / counts['incidents']:.3f}" for counts in (before, after))
        reduction = f"{1 - after['false'] / max(before['false'], 1):.0%}"
        print_row(group, before["false"], after["false"], reduction, *recalls)


if __name__ == "__main__":
    main()
