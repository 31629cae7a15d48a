"""Conversion of local times to Unix time."""

import bisect
import functools
import itertools
from datetime import datetime, tzinfo

import numpy as np

from isolarm.util.arrays import Floats

_WEEK = 7 * 86400
_PERIOD = 52 * _WEEK
_MAX_DISORDER_SECONDS = 120.0
"""In the repeated hour, a step back by more seconds than this is the end of DST."""


def get_utc_offset(zone: tzinfo, time: float) -> float:
    offset = datetime.fromtimestamp(time, zone).utcoffset()
    return offset.total_seconds() if offset else 0.0


@functools.lru_cache(maxsize=1024)
def _list_transitions(zone: tzinfo, period: int) -> list[tuple[int, float]]:
    """Return (Unix time, UTC offset) for the start of `period` and each transition in it."""
    changes = [(period * _PERIOD, get_utc_offset(zone, period * _PERIOD))]
    for week in range(period * _PERIOD, (period + 1) * _PERIOD, _WEEK):
        offset = get_utc_offset(zone, week + _WEEK)
        if offset != changes[-1][1]:
            seconds = range(week, week + _WEEK)
            index = bisect.bisect(seconds, False, key=lambda t: get_utc_offset(zone, t) == offset)
            changes.append((week + index, offset))
    return changes


class LocalTimeConverter:
    """Converts one input's local times in order, to resolve the hour that DST repeats."""

    def __init__(self, zone: tzinfo) -> None:
        self._zone = zone
        self.recent_runs: list[tuple[float, int]] = []
        """The last two distinct times, each with its number of consecutive occurrences."""

    def to_unix(self, local_times: Floats, zone: tzinfo | None = None) -> Floats:
        """Convert times in `zone`, which defaults to the input's zone."""
        zone = zone or self._zone
        first, last = local_times.min() - _WEEK, local_times.max() + _WEEK
        periods = range(int(first // _PERIOD), int(last // _PERIOD) + 1)
        changes = [change for period in periods for change in _list_transitions(zone, period)]
        starts, offsets = np.array(changes).T
        if not ((first < starts[1:]) & (starts[1:] < last)).any():
            converted: Floats = local_times - offsets[np.searchsorted(starts[1:], first, "right")]
            self._record_runs(converted)
            return converted
        # A time in the repeated hour has two candidates; one in the skipped hour uses the old
        # offset.
        local_starts = starts[1:] + np.maximum(offsets[:-1], offsets[1:])
        times: Floats = local_times - offsets[np.searchsorted(local_starts, local_times, "right")]
        later_starts = starts[1:] + offsets[1:]
        later = local_times - offsets[np.searchsorted(later_starts, local_times, "right")]
        recorded = 0
        for index in np.flatnonzero(later > times).tolist():
            self._record_runs(times[recorded:index])
            recorded = index
            if self._is_second_pass(times[index], later[index]):
                times[index] = later[index]
        self._record_runs(times[recorded:])
        return times

    def _is_second_pass(self, early: float, late: float) -> bool:
        if not self.recent_runs:
            return False
        (previous, previous_count), (last, count) = self.recent_runs[0], self.recent_runs[-1]
        hourly = early == last and last - previous == late - early
        return count >= previous_count if hourly else early < last - _MAX_DISORDER_SECONDS

    def _record_runs(self, times: Floats) -> None:
        if not len(times):
            return
        starts = [0, *(np.flatnonzero(times[1:] != times[:-1])[-2:] + 1).tolist(), len(times)]
        for start, end in itertools.pairwise(starts):
            time, count = float(times[start]), end - start
            if self.recent_runs and self.recent_runs[-1][0] == time:
                count += self.recent_runs.pop()[1]
            self.recent_runs = [*self.recent_runs[-1:], (time, count)]
