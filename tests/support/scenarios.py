"""Runs `Detection` over generated streams."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import msgspec
import numpy as np

from isolarm.api import Alert, Series
from isolarm.engine.detection.settings import DetectSettings
from isolarm.engine.detection.source import Detection
from isolarm.engine.events import WindowBatch, WindowTable
from isolarm.state.scopes import State

HOUR, DAY, WEEK = 3600, 86400, 604800
MONDAY = datetime(2024, 1, 1, tzinfo=UTC).timestamp()


def generate_noise(rows, seed=0, mean=100.0, deviation=5.0):
    return np.random.default_rng(seed).normal(mean, deviation, rows)


def create_batch(columns, step=60, starts=None, labels=(), learn=None):
    """`columns` maps each metric, a name or a `Series`, to its values."""
    metrics = tuple(Series(each) if isinstance(each, str) else each for each in columns)
    values = np.column_stack(list(columns.values())).astype(float)
    starts = MONDAY + step * np.arange(len(values)) if starts is None else starts
    learn = np.ones(len(values), bool) if learn is None else learn
    return WindowBatch(labels, metrics, np.asarray(starts, float), values, learn)


def slice_batch(batch, rows):
    return WindowBatch(
        batch.labels, batch.metrics, batch.starts[rows], batch.values[rows], batch.learn[rows]
    )


def create_detection(step=60, zone="UTC", state=None, **settings):
    state = State(keep=False) if state is None else state
    return Detection("app", step, ZoneInfo(zone), DetectSettings(**settings), state)


def score_batches(detection, batches, until=0):
    return detection.score_windows(WindowTable.from_batches(batches), until)


def run_detection(columns, step=60, starts=None, learn=None, **settings):
    """Return every alert that one stream raises, after checking that it survives JSON."""
    stream = create_batch(columns, step, starts, learn=learn)
    alerts = score_batches(create_detection(step, **settings), [stream], stream.starts[-1] + step)
    assert msgspec.json.decode(msgspec.json.encode(alerts), type=list[Alert]) == alerts
    return alerts


def filter_opened(alerts):
    return [alert for alert in alerts if alert.event == "opened"]


def filter_resolved(alerts):
    return [alert for alert in alerts if alert.event == "resolved"]


def list_start_rows(alerts, step=60):
    """Return the window in which each incident opened."""
    return [
        round((alert.started_at.timestamp() - MONDAY) / step) for alert in filter_opened(alerts)
    ]


class MemoryBackend:
    """Keeps what a `State` would have written."""

    def __init__(self):
        self.rows = {}
        self.state = State()

    def commit(self):
        """Return the bytes written."""
        cleared, values = self.state.get_changes()
        self.state.mark_committed()
        for scope in cleared:
            self.rows = {
                at: value for at, value in self.rows.items() if not at[0].startswith(scope)
            }
        self.rows = {at: value for at, value in (self.rows | values).items() if value is not None}
        return sum(len(value or b"") for value in values.values())

    def restart(self):
        self.commit()
        self.state = State((*at, value) for at, value in self.rows.items())
        return self.state
