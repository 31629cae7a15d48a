"""What correlation needs from a source besides its alerts: movements and changes."""

import functools
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from isolarm.api import ChangeEvent, Floats, Ints, Labels
from isolarm.engine.detection.settings import DetectSettings
from isolarm.engine.events import WindowTable

MIN_DEVIATION = 1.5
"""The smallest deviation that is a movement, in half-widths of the expected range."""
MAX_DEVIATION = 1000.0
ZERO_RANGE_DEVIATION = 10.0
"""The deviation of any value from an expected range of exactly 0, which has no scale."""
MIN_RELATIVE_HALF_WIDTH = 1e-3
MAX_WINDOW_MOVEMENTS = 64
"""Only this many movements of a source's window are reported, the largest first."""


class Movement(NamedTuple):
    """A value outside its expected range, whether or not it belongs to an incident."""

    labels: Labels
    metric: str
    value: float
    low: float
    high: float
    deviation: float


class MovementWindow(Struct, frozen=True):
    source: str
    start: float
    end: float
    movements: list[Movement]


class Signals(Struct):
    windows: list[MovementWindow] = []
    events: list[ChangeEvent] = []

    def __bool__(self) -> bool:
        return bool(self.windows or self.events)

    def extend(self, other: "Signals") -> None:
        self.windows += other.windows
        self.events += other.events


def compute_deviations(values: Floats, low: Floats, high: Floats) -> Floats:
    """Return each value's distance from the middle of its range, in half-widths of that range."""
    with np.errstate(all="ignore"):
        middle = (low + high) / 2
        distances = np.abs(values - middle)
        half_widths = np.maximum(high - middle, MIN_RELATIVE_HALF_WIDTH * np.abs(middle))
        deviations = np.minimum(distances / half_widths, MAX_DEVIATION)
        return np.where((half_widths == 0) & (distances > 0), ZERO_RANGE_DEVIATION, deviations)


class MovementFinder:
    def __init__(
        self, source: str, static_labels: dict[str, str], settings: DetectSettings
    ) -> None:
        self._source, self._static_labels = source, static_labels
        self._get_rule = functools.lru_cache(4096)(settings.get_rule)

    def find_movements(
        self, table: WindowTable, ranges: Floats, step: float
    ) -> list[MovementWindow]:
        """Return the movements in `table`, in time order. `ranges` has each value's two bounds."""
        cells = np.flatnonzero((table.values < ranges[0]) | (table.values > ranges[1]))
        if not len(cells):
            return []
        deviations = compute_deviations(table.values[cells], ranges[0, cells], ranges[1, cells])
        windows = table.value_offsets.searchsorted(cells, "right") - 1
        is_selected = (deviations >= MIN_DEVIATION) & table.learn[windows]
        cells, windows, deviations = (
            cells[is_selected],
            windows[is_selected],
            deviations[is_selected],
        )
        order = _select_largest(table.starts[windows], deviations)
        cells, windows = cells[order], windows[order]
        rows = zip(
            table.starts[windows].tolist(),
            table.window_streams[windows].tolist(),
            (cells - table.value_offsets[windows]).tolist(),
            np.column_stack([table.values[cells], *ranges[:, cells], deviations[order]]).tolist(),
            strict=True,
        )
        result = []
        for start, window_rows in groupby(rows, itemgetter(0)):
            movements = [
                movement
                for _, stream, column, numbers in window_rows
                if (movement := self._create_movement(table, stream, column, numbers))
            ]
            if movements:
                result.append(MovementWindow(self._source, start, start + step, movements))
        return result

    def _create_movement(
        self, table: WindowTable, stream: int, column: int, numbers: list[float]
    ) -> Movement | None:
        """Return None for a change that the metric's hints or the config declare harmless."""
        value, low, high, deviation = numbers
        series = table.metrics[stream][column]
        rule = self._get_rule(series)
        if rule.ignore or max(low - value, value - high) < rule.min_change:
            return None
        if rule.direction == ("down" if value > high else "up"):
            return None
        labels = table.labels[stream]
        if self._static_labels:
            labels = tuple(sorted((dict(labels) | self._static_labels).items()))
        return Movement(labels, series.name, value, low, high, deviation)


def _select_largest(starts: Floats, deviations: Floats) -> Ints:
    """Return the indices of the largest `deviations` of each start time, ordered by start."""
    order = np.lexsort((-deviations, starts))
    ranks = np.arange(len(order)) - starts[order].searchsorted(starts[order])
    return order[ranks < MAX_WINDOW_MOVEMENTS]
