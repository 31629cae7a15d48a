"""Periods in which no input was read, and so no data could arrive."""

import numpy as np

from isolarm.api import Floats
from isolarm.state import Record, State

MAX_PERIODS = 64


class Downtime:
    def __init__(self, state: State) -> None:
        self._periods = Record(state, "downtime", list[tuple[float, float]], [])
        """Start and end times, sorted and disjoint."""

    def to_array(self) -> Floats:
        return np.array(self._periods.value, np.float64).reshape(-1, 2)

    def add(self, start: float, end: float) -> None:
        if end <= start:
            return
        periods = []
        for period in self._periods.value:
            if period[0] <= end and period[1] >= start:
                start, end = min(start, period[0]), max(end, period[1])
            else:
                periods.append(period)
        self._periods.save(sorted([*periods, (float(start), float(end))])[-MAX_PERIODS:])

    def compute_uptime(self, starts: Floats, ends: Floats) -> Floats:
        """Return the seconds from `starts` to `ends`, excluding downtime."""
        seconds = ends - starts
        for start, end in self._periods.value:
            seconds = seconds - np.maximum(np.minimum(ends, end) - np.maximum(starts, start), 0)
        return seconds

    def compute_deadlines(self, times: Floats, seconds: Floats) -> Floats:
        """Return the times at which `seconds` of uptime have passed since `times`."""
        deadlines = times + seconds
        for start, end in self._periods.value:
            overlap = np.maximum(end - np.maximum(start, times), 0)
            deadlines = deadlines + overlap * (start < deadlines)
        return deadlines
