"""Runs a source's pipeline in simulated time, with restarts through the real database."""

import copy
from datetime import UTC, datetime

import numpy as np

from isolarm.api import Batch, Lines
from isolarm.delivery.silencer import Silencer
from isolarm.engine.pipeline import Pipeline
from isolarm.engine.settings import SourceSettings
from isolarm.registry import get_default_registry
from isolarm.state.scopes import State
from isolarm.store.database import Database

START = 1_700_006_400  # a midnight in UTC
LATER = START + 10 * 365 * 86400  # a wall clock to which all test data is old


def format_timestamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def make_table_lines(times, **columns):
    rows = zip(times, *columns.values(), strict=True)
    body = (",".join([format_timestamp(time), *map(str, values)]) + "\n" for time, *values in rows)
    return [",".join(["timestamp", *columns]) + "\n", *body]


def make_spike_table(seed=0, rows=1500, spikes=(700, 1200), start=START, step=60):
    """Return a table of steady latency and load, with a few rows of high latency at each spike."""
    rng = np.random.default_rng(seed)
    latency = rng.normal(110, 8, rows)
    for index, row in enumerate(spikes):
        latency[row : row + 4] += 800 * (index + 1)
    times = start + step * np.arange(rows)
    return make_table_lines(
        times, latency_ms=latency.round(2), load=rng.normal(4, 1, rows).round(2)
    )


class Harness:
    def __init__(self, directory=None, rereadable=False, **settings):
        self.settings = SourceSettings.model_validate({"timezone": "UTC"} | settings)
        self.directory, self.rereadable = directory, rereadable
        self.alerts, self.announced, self.rows = [], [], []
        self.silencer = Silencer([], UTC, State(keep=False))
        self._start([])

    def feed(self, data, now=LATER, origin="", backlog=(), ended=()):
        if isinstance(data, str):
            data = Lines(data.encode(), origin)
        self.pipeline.ingest(Batch(data, backlog=backlog, ended=ended), now)

    def tick(self, now):
        self.pipeline.tick(now)

    def finish(self, now=LATER):
        list(self.pipeline.finish(now))
        return self

    def restart(self):
        self.pipeline.save()
        database = Database(self.directory)
        database.commit(self.state.get_changes())
        self._start(database.read_rows())
        database.close()

    def values(self, metric, labels=()):
        """Return a metric's values, by the seconds from START to each window's start."""
        return {
            t - START: v for t, stream, name, v in self.rows if (name, stream) == (metric, labels)
        }

    @property
    def skipped(self):
        return dict(+self.pipeline.ingestor.skipped)

    def _record_windows(self, source, table):
        for batch in table.iter_batches():
            for start, row in zip(batch.starts.tolist(), batch.values.tolist(), strict=True):
                for metric, value in zip(batch.metrics, row, strict=True):
                    if value == value:
                        self.rows.append((start, batch.labels, metric.name, value))

    def handle_alerts(self, alerts, *, announce):
        self.alerts += copy.deepcopy(alerts)
        if announce:
            self.announced += alerts

    def _start(self, rows):
        self.state = State(rows)
        self.pipeline = Pipeline(
            "app",
            self.settings,
            get_default_registry(),
            self.state,
            self,
            rereadable=self.rereadable,
            on_windows=self._record_windows,
        )
