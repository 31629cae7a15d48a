"""The metrics that the config derives from others: ratios, and the time since an event."""

from dataclasses import replace

import numpy as np

from isolarm.api import Floats, Labels, Series
from isolarm.engine.detection.downtime import Downtime
from isolarm.engine.detection.settings import DetectSettings, matches_glob
from isolarm.engine.events import WindowBatch, WindowTable
from isolarm.state import SavedDict, State

SINCE_SUFFIX = ".since"


class DerivedMetrics:
    def __init__(
        self, settings: DetectSettings, step: float, downtime: Downtime, state: State
    ) -> None:
        self._settings, self._step, self._downtime = settings, step, downtime
        self._event_times = SavedDict(state.get_child("event times"), Labels, dict[str, float])
        """The start of the latest window in which each `time_since` count was above zero."""

    def add_columns(self, table: WindowTable) -> WindowTable:
        """Return `table` with each stream's derived metrics after its own."""
        if not self._settings.ratios and not self._settings.time_since:
            return table
        return WindowTable.from_batches(map(self._derive, table.iter_batches()))

    def remove_stream(self, labels: Labels) -> None:
        self._event_times.pop(labels, None)

    def remove_metric(self, labels: Labels, name: str) -> None:
        if self._event_times.get(labels, {}).pop(name.removesuffix(SINCE_SUFFIX), None) is not None:
            self._event_times.mark_changed(labels)

    def _derive(self, batch: WindowBatch) -> WindowBatch:
        values = np.where(np.isfinite(batch.values), batch.values, np.nan)
        columns = {metric.name: values[:, index] for index, metric in enumerate(batch.metrics)}
        derived: dict[Series, Floats] = {}
        for name, ratio in self._settings.ratios.items():
            if ratio.of in columns and ratio.to in columns and name not in columns:
                with np.errstate(all="ignore"):
                    derived[Series(name)] = columns[ratio.of] / columns[ratio.to]
        missing = np.full(len(values), np.nan)
        for name in sorted(columns.keys() | self._event_times.get(batch.labels, {}).keys()):
            if any(matches_glob(name, pattern) for pattern in self._settings.time_since):
                metric = Series(name + SINCE_SUFFIX, direction="up", min_change=self._step)
                derived[metric] = self._compute_time_since(batch, name, columns.get(name, missing))
        values = np.column_stack([values, *derived.values()])
        return replace(batch, metrics=(*batch.metrics, *derived), values=values)

    def _compute_time_since(self, batch: WindowBatch, name: str, counts: Floats) -> Floats:
        event_times = self._event_times.get(batch.labels, {})
        times = np.concatenate([[event_times.get(name, np.nan)], batch.starts[counts > 0]])
        if len(times) > 1:
            self._event_times[batch.labels] = event_times | {name: float(times[-1])}
        latest_times = times[np.cumsum(counts > 0)]
        return np.maximum(self._downtime.compute_uptime(latest_times, batch.starts), 0)
